import asyncio
import sys
from datetime import timedelta
from types import SimpleNamespace

import pytest

from servicebus import Bus
from servicebus.bus import view_of
from tests.schedules.ticking import Tick, tick

BUS = ("--bus", "nightly:bus")


@pytest.fixture
def bus(cli, monkeypatch):
    bus = Bus("app")
    bus.schedule("nightly", tick, cron="0 2 * * *", timezone="Europe/Berlin")

    @bus.handler
    async def handle(message: Tick, context): ...

    async def deploy():
        async with view_of(bus).working_without_jobs() as worker:
            await worker.schedules.look()

    asyncio.run(deploy())
    monkeypatch.setitem(sys.modules, "nightly", SimpleNamespace(bus=bus))
    return bus


def test_an_operator_pauses_runs_and_resumes(cli, bus):
    paused = cli("schedules", "pause", "nightly", *BUS, "--actor", "ada", "--reason", "The bank\nis down")
    assert paused.stdout == "Schedule 'nightly' is paused by ada (The bank is down).\n"
    assert "warning  Schedule 'nightly' was paused by ada" in cli("doctor", "nightly:bus").stdout
    assert "0 2 * * * in Europe/Berlin  latest  paused by ada" in cli("schedules", "list", *BUS).stdout

    sent = cli.json("schedules", "run", "nightly", *BUS, "--actor", "bo", "--at", "2024-01-31T02:00+01:00")
    assert (sent["type"], sent["to"], sent["tick"]) == ("Tick", "app", "2024-01-31T01:00:00Z")
    assert "Its next tick is at" in cli("schedules", "resume", "nightly", *BUS, "--actor", "cy").stdout

    bus.schedule("weekly", tick, every=timedelta(weeks=1))
    nightly, weekly = cli.json("schedules", "list", *BUS)
    assert (nightly["status"], nightly["last_tick"], weekly["status"]) == ("active", None, "undeployed")
    assert [it["actor"] for it in nightly["actions"]] == ["ada", "bo", "cy"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["pause", "nighty"], "It has: nightly"),
        (["run", "nighty"], "It has: nightly"),
        (["run", "nightly", "--at", "2024-01-31T02:00"], "has no zone"),
        (["run", "nightly", "--at", "2024-01-31T02:00Z"], "The next from there is 2024-02-01T01:00"),
        (["run", "nightly", "--at", "9999-01-31T01:00Z"], "has had no tick"),
        (["run", "nightly", "--at", "yesterday"], "is not a time"),
        (["pause", "nightly", "--actor", ""], "The actor must be"),
    ],
)
def test_a_wrong_command_says_why_and_changes_nothing(cli, bus, arguments, cause):
    result = cli("schedules", *arguments, *BUS)

    assert (result.returncode != 0, cause in result.stderr) == (True, True), result
    assert cli.json("schedules", "list", *BUS)[0]["actions"] == []
