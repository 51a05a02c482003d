"""What old and new code make of each other's sagas, and the commands that tell of it."""

# ruff: noqa: F811

import asyncio
import sys
from dataclasses import dataclass
from datetime import timedelta
from itertools import pairwise

import pytest

from servicebus import Bus, NewerStateError, Process, ProcessData
from servicebus.testing import Harness
from tests.changes.test_check import MONTH, Join, Leave, memory, named, plans, run, takes  # noqa: F401
from tests.cli.conftest import cli  # noqa: F401
from tests.field.site import open_site, saga
from tests.test_docs import ROOT, examples_of


async def test_a_renamed_timeouts_error_speaks_of_a_timeout(memory):
    await memory.fill(plans(), Join("ann"))

    bus = memory.bus(plans(due=named("Renewal")))
    async with Harness(bus, store=memory.store, raise_errors=False) as harness:
        await harness.advance(MONTH + timedelta(days=2))

        [parked] = harness.poisoned
    assert "the timeout 'Due' of saga 'billing.Plan'" in parked.reason
    assert "@message('Due')" in parked.reason
    assert "sender" not in parked.reason


async def test_a_renamed_replys_error_speaks_of_a_reply(memory):
    process = Process("Plan", named("Plan"), correlate_by="customer")
    process.on_reply(takes(named("Receipt")))

    @process.starts_with
    async def joined(message: Join, data, context):
        context.send(Leave("ann"), to="others")

    async with Harness(memory.bus(process), raise_errors=False) as harness:
        await harness.deliver(Join("ann"))
        await harness.reply(named("Paid")(), to=Leave("ann"))
        await harness.advance(timedelta(days=2))

        [parked] = harness.poisoned
    assert "the reply 'Paid' of saga 'billing.Plan'" in parked.reason
    assert "@message('Paid')" in parked.reason


async def test_old_code_cannot_find_a_saga_of_a_higher_version(memory):
    await memory.fill(plans(version=2, upgrade=lambda it, _: it), Join("ann"))

    async with memory.bus(old := plans()) as web:
        with pytest.raises(NewerStateError):
            await web.find(old, "ann")


@dataclass
class Move:
    customer: str
    seat: str


@dataclass
class FirstReservation(ProcessData):
    seat: str = ""

    def all_seats(self):
        return [self.seat]

    def move_to(self, seat):
        self.seat = seat


def release(number):
    """Releases 1 and 2 are the manual's own class."""
    data = FirstReservation
    if number:
        [example] = (
            it
            for page in ROOT.glob("docs/changing*.md")
            for it in examples_of(page)
            if "WRITE_SEATS" in it.co_names
        )
        exec(example, names := {"__name__": __name__})
        names["WRITE_SEATS"], data = number == 2, names["Reservation"]
    process = Process("Reservation", data, correlate_by="customer")

    @process.starts_with
    async def moved(message: Move, data, context):
        data.move_to(message.seat)

    return process


async def test_the_manuals_two_deploys_survive_old_code_and_rollbacks(memory):
    order = [0, 1, 0, 1, 2, 1, 2]
    for step, (number, following) in enumerate(pairwise(order)):
        await memory.fill(release(number), Move("ann", f"A{step}"), Move(f"idle{step}", "B1"))

        process = release(following)
        assert (await memory.check(process)).breaks == []
        async with memory.bus(process) as web:
            assert (await web.find(process, "ann")).all_seats() == [f"A{step}"]
            assert (await web.find(process, "idle0")).all_seats() == ["B1"]


@pytest.fixture
def billing(cli, tmp_path, monkeypatch):
    """Gives a function that writes the module `billing`, whose saga is already stored."""

    async def fill():
        bus = Bus("billing")
        bus.include(process := plans())
        async with bus.consuming():
            await bus.send(Join("ann"))
            await saga(bus, process, "ann")

    def write(arguments):
        sys.modules.pop("billing", None)
        (tmp_path / "billing.py").write_text(
            f"from tests.changes.test_check import *\nbus = Bus('billing')\nbus.include(plans({arguments}))\n"
        )

    asyncio.run(fill())
    monkeypatch.syspath_prepend(tmp_path)
    yield write
    sys.modules.pop("billing", None)


def test_the_command_passes_and_fails(cli, billing):
    billing("")
    passed = cli("check", "billing:bus", "--strict")
    billing("named('Plan', price=(int, 0))")
    failed = cli("check", "billing:bus")
    report = cli.json("check", "billing:bus", "--all")

    assert (passed.returncode, failed.returncode) == (0, 1)
    assert "Read the open sagas of billing.Plan: all 1." in passed.stdout
    assert "break    billing.Plan: 1, such as 'ann'" in failed.stdout
    assert [(it["kind"], it["count"], it["example"]) for it in report["breaks"]] == [("field", 1, "ann")]


def test_strict_fails_on_a_store_that_nobody_has_used(cli, billing):
    billing("")
    elsewhere = ("check", "billing:bus", "--store", "sqlite:///typo.db")

    assert (cli(*elsewhere).returncode, cli(*elsewhere, "--strict").returncode) == (0, 1)


@pytest.mark.parametrize("more", [(), ("--bus", "billing:bus", "--key", "a")])
def test_a_status_of_the_sagas_own_points_to_where(cli, billing, more):
    billing("")

    result = cli("sagas", "list", "--status", "past_due", *more)

    assert result.returncode == 2
    assert "--where status=past_due" in result.stderr
    assert cli("sagas", "list", "--status", "compensated", *more).returncode == 0


def test_unsubscribing_clears_the_break_on_rabbitmq(cli, billing, tmp_path, amqp_url, sqlite_url):
    async def old_worker():
        async with open_site(amqp_url, sqlite_url) as site:
            await run(site, plans())

    asyncio.run(old_worker())
    (tmp_path / "billing.py").write_text(
        f"from servicebus import Bus\nbus = Bus('billing', transport={amqp_url!r}, store={sqlite_url!r})"
    )
    assert cli("check", "billing:bus").returncode == 1

    cli("endpoints", "unsubscribe", "billing", "Join", "--bus", "billing:bus")

    assert cli("check", "billing:bus").returncode == 0
