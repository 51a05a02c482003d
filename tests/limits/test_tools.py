"""The command line and the metrics."""

import asyncio
from datetime import timedelta

import pytest

from servicebus import Limit
from servicebus.stores import SqliteSagaStore
from servicebus.testing import Harness
from tests.cli.conftest import cli  # noqa: F401
from tests.hosting.project import assert_one_line
from tests.limits import provider as module
from tests.limits.provider import Call, Provider
from tests.waiting import eventually

BUS = ("--bus", "tests.limits.provider:bus")


@pytest.fixture
def provider(cli, monkeypatch):  # noqa: F811
    monkeypatch.setattr(module, "bus", (provider := Provider()).on(), raising=False)

    async def start():
        async with module.bus.consuming():
            pass

    asyncio.run(start())
    return provider


def test_an_operator_pauses_sees_it_in_doctor_and_resumes(cli, provider):  # noqa: F811
    paused = cli("pause", *BUS, "--type", "Call", "--actor", "on-call", "--reason", "Down\x1b[2J")
    assert (paused.returncode, "The type 'Call' was paused by on-call" in paused.stdout) == (0, True)
    assert "\x1b" not in paused.stdout
    assert "already paused" in cli("pause", *BUS, "--type", "Call").stdout
    assert_one_line(cli("pause", *BUS, "--handler", "cal"), 2, "Did you mean 'call'")

    async def work(until):
        async with module.bus.consuming() as bus:
            await bus.send(Call(len(provider.done)))
            await eventually(lambda: until(bus))

    def one_is_held(bus):
        return any(it.metric.name == "servicebus.held" for it in bus._registry.tally.counts())

    asyncio.run(work(one_is_held))
    for arguments in (BUS[1:], ()):
        held = [it for it in cli.json("doctor", *arguments)["findings"] if it["check"] == "held"]
        assert [(it["level"], "wait for it in the store: 1." in it["text"]) for it in held] == [
            ("warning", True)
        ]

    wrong = cli.json("resume", *BUS)
    assert (wrong["changed"], [it["name"] for it in wrong["pauses"]]) == (False, ["Call"])
    assert "Nothing is paused" in cli("resume", *BUS, "--type", "Call").stdout
    asyncio.run(work(lambda _: len(provider.done) == 2))


async def test_limits_pauses_and_postponements_are_measured(tmp_path):
    provider = Provider()
    bus = provider.on(limit=Limit("provider", rate=1, trip_after=1))
    async with Harness(bus, store=SqliteSagaStore(tmp_path / "sagas.db"), raise_errors=False) as harness:
        provider.postponed, provider.bad = {0: timedelta(days=1)}, {1}
        for number in range(4):
            await harness.deliver(Call(number))
        await harness.advance(timedelta(seconds=1))
        await bus.pause("Other", actor="on-call")

        series = [*bus._registry.tally.counts(), *await harness._workers[0].session.telemetry.read_gauges()]

    found = {(it.metric.name.removeprefix("servicebus."), it.labels[-1]): it.values[-1] for it in series}
    assert found.items() >= {
        (("postponed", "billing"), 1),
        (("limit.runs", "provider"), 2),
        (("limit.tripped", "provider"), 1),
        (("held", "provider"), 4),
        (("waiting", "provider"), 3),
        (("waited", "provider"), 1),
        (("paused", "billing"), 1),
        (("waiting", "Other"), 0),
    }
