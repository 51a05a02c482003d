"""A worker whose clock is far from that of the store's server."""

import asyncio
import os
from datetime import UTC, datetime, timedelta
from pathlib import Path
from unittest.mock import AsyncMock

import pytest

from servicebus import StoreUnavailableError
from servicebus.ports.clock import from_millis
from servicebus.stores import InMemorySagaStore, store_from_url
from servicebus.timers.clock import CheckedClock, clock_is_right
from servicebus.transports import InMemoryTransport
from tests.core.counting import Add, Close, FailingStore, Open, books_of, bus_with, counter
from tests.field.site import ClockAhead, consuming, open_site, saga
from tests.field.test_bad_effects import ringing
from tests.hosting.project import project_in
from tests.servers.programs import skip_or_fail
from tests.waiting import eventually, wait_until

DAY = timedelta(days=1)

APP = """
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

from servicebus import Bus, Process, ProcessData

@dataclass
class Start:
    key: str

@dataclass
class Late: ...

order = Process("Order", ProcessData, correlate_by="key")

def note(text):
    with Path("done").open("a") as done:
        print(text, file=done)

@order.starts_with
async def start(message: Start, data, context):
    note(message.key)
    if message.key == "ended":
        context.mark_complete()
    else:
        context.request_timeout(Late(), after=timedelta(days=3))

@order.on_timeout
async def late(message: Late, data, context):
    note("timeout")

bus = Bus("orders")
bus.include(order)
"""


@pytest.mark.parametrize("server", ["postgres_url", "mongo_url"])
def test_a_worker_whose_clock_jumps_ahead_fires_and_expires_nothing(server, request, tmp_path):
    library = next(Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1"), None)
    if library is None:
        skip_or_fail("libfaketime is not installed")
    url, offset = request.getfixturevalue(server), tmp_path / "offset"

    def set_offset(text):
        offset.with_suffix(".new").write_text(text)
        os.replace(offset.with_suffix(".new"), offset)

    async def stored(key):
        async with store_from_url(url) as store:
            return await books_of(store, key, "orders.Order")

    set_offset("+0")
    with project_in(tmp_path) as project:
        (tmp_path / "app.py").write_text(APP)
        project.env["SERVICEBUS_STORE"] = url
        usual = dict(project.env)
        project.env |= {"LD_PRELOAD": str(library), "FAKETIME_TIMESTAMP_FILE": str(offset)}
        project.env |= {"FAKETIME_NO_CACHE": "1", "FAKETIME_DONT_FAKE_MONOTONIC": "1"}
        service, project.env = project.start(), usual
        for key in ("ended", "open"):
            project.send("Start", key=key)
        wait_until(lambda: asyncio.run(stored("open")) and asyncio.run(stored("ended")))

        set_offset("+8d")
        wait_until(lambda: service.status("/ready") == 503 and "clockSkew" in service.workers()[0]["checks"])
        assert "ahead of" in service.logged("The clock is off")[0]["reason"]
        set_offset("+0")
        service.wait_ready()

        assert sorted(project.done()) == ["ended", "open"]
        assert asyncio.run(stored("ended"))["status"] == "completed"


class StoreWithAClock(InMemorySagaStore):
    def __init__(self, worker_ahead):
        super().__init__()
        self.worker_ahead = worker_ahead

    async def _server_time(self):
        return datetime.now(UTC) - self.worker_ahead


@pytest.mark.parametrize("ahead", [8 * DAY, -8 * DAY])
async def test_a_worker_that_is_far_off_saves_the_servers_time(ahead):
    async with open_site(InMemoryTransport(), store := StoreWithAClock(ahead)) as site:
        bus = site.bus(process := ringing(after=DAY))
        async with consuming(bus):
            await bus.send(Open("a"))
            await saga(bus, process, "a")

            assert (await bus.health())["clockSkew"].status == "unhealthy"
    due_at = from_millis((await books_of(store, "a"))["timeouts"][0]["dueAt"])
    assert abs(due_at - await store._server_time() - DAY) < DAY / 24


async def test_a_worker_that_is_far_off_leaves_what_is_due_to_the_others():
    async with open_site(InMemoryTransport(), store := StoreWithAClock(8 * DAY)) as site:
        timed, ended = ringing(after=timedelta(0)), counter(keep_completed=timedelta(milliseconds=1))
        for process, name, messages in (
            (timed, "timed", [Open("a")]),
            (ended, "ended", [Open("a"), Close("a")]),
        ):
            async with (bus := site.bus(process, name=name))._working(jobs=False) as worker:
                for message in messages:
                    await bus.send(message)
                await saga(
                    bus, process, "a", lambda data, last=messages[-1]: isinstance(last, Open) or data.seen[1:]
                )
                await worker.finish()
                await worker.session.sagas.runners["Tally"].sweeper.clear_confirmed(older_than_ms=0)
                for job in worker.jobs * 3:
                    await job.work()
                await worker.finish()

                assert "Ring" not in (await bus.find(process, "a", include_completed=True)).seen

        store.worker_ahead = timedelta(0)
        async with consuming(bus := site.bus(timed, name="timed")):
            await saga(bus, timed, "a", lambda data: data.seen == ["Ring"])


@pytest.mark.parametrize(
    ("ahead", "options", "status"),
    [(timedelta(seconds=20), {}, "degraded"), (8 * DAY, {"clock": ClockAhead(DAY)}, None)],
    ids=["a little off", "an injected clock"],
)
async def test_timeouts_still_fire(ahead, options, status):
    async with open_site(InMemoryTransport(), StoreWithAClock(ahead)) as site:
        bus = site.bus(process := ringing(after=timedelta(0)), **options)
        async with consuming(bus):
            await bus.send(Open("a"))
            await saga(bus, process, "a", lambda data: data.seen == ["Ring"])

            assert getattr((await bus.health()).get("clockSkew"), "status", None) == status


async def test_the_last_comparison_stands_through_an_outage_unless_the_clock_has_jumped():
    clock = CheckedClock(server := StoreWithAClock(timedelta(0)))
    assert await clock_is_right(clock)
    server._server_time = AsyncMock(side_effect=StoreUnavailableError("down"))

    clock._compared_at -= DAY
    with pytest.raises(StoreUnavailableError):
        await clock_is_right(clock)
    clock._steady_at -= DAY.total_seconds()
    assert await clock_is_right(clock)


@pytest.fixture
def machine(monkeypatch):
    """Set its `ahead` to make the time of day jump, for the checked clock alone."""

    class Machine(datetime):
        ahead = timedelta(0)

        @classmethod
        def now(cls, tz=None):
            return datetime.now(tz) + cls.ahead

    monkeypatch.setattr("servicebus.timers.clock.datetime", Machine)
    return Machine


JUMPS = [(0, 8), (0, -8), (8, -8), (8, 0), (-8, 0)]


@pytest.mark.parametrize(("before", "after"), JUMPS)
async def test_a_jump_between_two_messages_that_share_a_save_does_not_reach_the_store(machine, before, after):
    async def jump(message, data, context):
        machine.ahead = after * DAY

    machine.ahead = before * DAY
    async with open_site(InMemoryTransport(), store := StoreWithAClock(timedelta(0))) as site:
        bus = site.bus(counter(hook=jump))
        async with bus._working(jobs=False):
            await asyncio.gather(bus.send(Open("a")), bus.send(Close("a")))

            async def closed_books():
                books = await books_of(store, "a")
                return books and books.get("closedAt") and books

            books = await eventually(closed_books)

    assert abs(from_millis(books["updatedAt"]) - datetime.now(UTC)) < DAY / 24


@pytest.mark.parametrize(("before", "after"), JUMPS)
@pytest.mark.parametrize("while_asking", [False, True])
async def test_the_time_is_right_between_a_jump_and_the_next_comparison(machine, before, after, while_asking):
    class Server:
        async def _server_time(self):
            machine.ahead = (after if while_asking else before) * DAY
            return datetime.now(UTC)

    machine.ahead = before * DAY
    await (clock := CheckedClock(Server())).compare()
    machine.ahead = after * DAY

    assert abs(clock.now() - datetime.now(UTC)) < DAY / 24


def test_a_clock_that_nothing_compares_follows_the_machine(machine):
    clock = CheckedClock(StoreWithAClock(timedelta(0)))
    machine.ahead = DAY

    assert abs(clock.now() - datetime.now(UTC) - DAY) < DAY / 24


async def test_the_clock_is_not_compared_with_an_archive():
    bus = bus_with(counter(archive=StoreWithAClock(DAY)), transport="memory://", store="memory://")
    async with bus.consuming():
        assert "clockSkew" not in await bus.health()


async def test_an_outage_is_named_in_the_health_checks():
    async with open_site(InMemoryTransport(), store := FailingStore()) as site:
        bus = site.bus(process := counter())
        async with consuming(bus):
            store.fail(StoreUnavailableError("postgresql://app:hunter2@db refused the login."))
            await bus.send(Open("a"))
            await bus.send(Add("a"))

            async def named():
                check = (await bus.health()).get("serverOutage")
                return check and "refused" in check.description and check

            check = await eventually(named)
            assert (check.status, check.description) == (
                "unhealthy",
                "postgresql://app:***@db refused the login.",
            )
            store.fail(None, 0)
            await saga(bus, process, "a", lambda data: data.count == 1)
            assert "serverOutage" not in await bus.health()
