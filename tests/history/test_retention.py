import asyncio
import json
from datetime import timedelta

import pytest

from servicebus import StoreUnavailableError
from servicebus.endpoint.assembly import RETENTION_SECONDS
from servicebus.endpoint.jobs import BackgroundJob
from servicebus.engine import paging, retention
from servicebus.messages.identity import mark_of
from servicebus.stores import InMemorySagaStore
from servicebus.testing import Harness
from servicebus.transports import InMemoryTransport
from tests.core.counting import Add, Close, Open, books_of, bus_with, counter
from tests.field.site import saga
from tests.history.trips import DAY, MOMENT, Ring, Step, bell, drops_of, retention_of, rows_in, trips
from tests.waiting import eventually

TRIP, PAGES = "counting.Trip", "servicebus:history:counting.Trip"


async def age(harness, bus, key):
    """Until it has marks and history in side rows."""
    for steps in (range(64), range(64, 65)):
        for number in steps:
            await bus.send(Step(key), message_id=f"{key}{number}")
        await harness.settle()


async def timers_in(store, harness):
    line = "servicebus.delayed:counting"
    return await store.timeouts.claim_due(line, harness.now + 1000 * DAY, 100, timedelta(seconds=1))


async def test_an_open_saga_keeps_everything_for_400_days(store):
    async with Harness(bus := bus_with(trip := trips().build(), bell), store=store) as harness:
        await age(harness, bus, "a")
        await harness.deliver(Step("a", timers=[401]))
        await harness.advance(400 * DAY)
        await harness.deliver(Step("a"), message_id="a0")
        await harness.advance(DAY)

        assert len(await bus.history(trip, "a")) == (await bus.find(trip, "a")).count == 66
        assert harness.sent_of(Ring) == [Ring(401)]


@pytest.mark.parametrize("status", ["completed", "failed", "compensated", "cancelled"])
async def test_an_ended_saga_is_whole_until_day_7_and_then_wholly_gone(store, status):
    async with Harness(bus := bus_with(trip := trips().build(), bell), store=store) as harness:
        await age(harness, bus, "a")
        await harness.deliver(Step("a", timers=[30]))
        if status == "cancelled":
            await bus.cancel(trip, "a", "enough")
        else:
            await harness.deliver(Step("a", undos=1) if status == "compensated" else Step("a", ends=status))
        history, marks = await bus.history(trip, "a"), [(await books_of(store, "a", TRIP))["id"]]
        marks.append([mark_of("a0", "Step")])
        await harness.advance(7 * DAY - MOMENT)
        await harness.deliver(Step("a"))

        assert (await bus.instance(trip, "a")).status == status
        assert await bus.history(trip, "a") == history
        assert (await rows_in(store), len(await store.find_marks(*marks))) == ({TRIP: 1, PAGES: 1}, 1)

        await harness.advance(MOMENT)
        assert (await rows_in(store), len(await store.find_marks(*marks))) == ({}, 0)
        assert list(await timers_in(store, harness)) == []


async def test_timers_fire_until_the_deadline_and_a_later_one_is_dropped_and_counted(store):
    async with Harness(bus := bus_with(trips().build(), bell), store=store) as harness:
        await harness.deliver(Step("a", ends="completed", timers=[1, 8]))
        await harness.advance(7 * DAY - MOMENT)
        assert drops_of(bus) == 0
        await harness.advance(MOMENT)
        await harness.advance(2 * DAY)

        assert (await bus.find(bell, "a"), drops_of(bus)) == ({"days": [1]}, 1)


async def test_a_timer_that_falls_due_before_the_sweep_comes_is_dropped_too(store):
    async with Harness(bus_with(trips().build(), bell), store=store) as first:
        await first.deliver(Step("a", ends="completed", timers=[8]))
    async with Harness(
        bus := bus_with(trips().build(), bell), store=store, start=first.now + 9 * DAY
    ) as late:
        await late.settle()

        assert (late.sent_of(Ring), drops_of(bus), list(await timers_in(store, late))) == ([], 1, [])


async def test_two_sweepers_count_a_dropped_timer_once(store):
    async with Harness(bus_with(trips().build(), bell), store=store) as first:
        await first.deliver(Step("a", ends="completed", timers=[30]))
    buses, start = [bus_with(trips().build(), bell) for _ in range(2)], first.now + 7 * DAY
    async with (
        Harness(buses[0], store=store, start=start) as a,
        Harness(buses[1], store=store, start=start) as b,
    ):
        await asyncio.gather(a.settle(), b.settle())

        assert (sum(map(drops_of, buses)), await rows_in(store)) == (1, {})


async def test_a_keyed_timer_saved_twice_is_one_record_and_unkeyed_ones_are_two(store):
    async with Harness(bus_with(trips().build(), bell), store=store) as first:
        await first.deliver(Step("keyed", timers=[1, 1], timer_key="k"))
        await first.deliver(Step("keyed", timers=[1, 2], timer_key="k"))
        await first.deliver(Step("other", timers=[1], timer_key="k"))
        await first.deliver(Step("unkeyed", timers=[1, 1]))
    # Another worker, which remembers none of those.
    async with Harness(bus := bus_with(trip := trips().build(), bell), store=store) as harness:
        await harness.deliver(Step("keyed", timers=[1], timer_key="k"))
        keys = [
            json.loads(row.payload)["headers"]["CorrelationKey"] for row in await timers_in(store, harness)
        ]

        assert sorted(keys) == ["keyed", "keyed", "other", "unkeyed", "unkeyed"]
        assert len((await books_of(store, "keyed", TRIP))["delayed"]) == 2
        assert await bus.replay(trip, await bus.history(trip, "keyed")) is None


async def test_a_sweep_works_in_pages_and_another_worker_finishes_it(store, monkeypatch):
    for module in (retention, paging):
        monkeypatch.setattr(module, "PAGE", 10)
    async with Harness(bus := bus_with(trips().build()), store=store) as first:
        for number in range(275):
            await bus.send(Step(f"{number:03}", ends=None if number < 250 else "completed"))
        await first.advance(DAY)

    left = []
    for _ in range(3):
        async with Harness(bus_with(trips().build()), store=store, start=first.now + 6 * DAY) as restarted:
            more = await retention_of(restarted).sweep_page()
            left.append(((await rows_in(store))[TRIP], more))

    assert left == [(265, True), (255, True), (250, False)]
    assert len(await store.list_sagas(data_type=TRIP, status="running", limit=1000)) == 250


async def test_idle_and_failing_sweeps_back_off_and_a_backlog_does_not_wait():
    script, pauses = [*[False] * 11, True, True, False, OSError, OSError, OSError, False, OSError], []

    async def sweep():
        if not script:
            job.cancel()
            await asyncio.Event().wait()
        if (result := script.pop(0)) is OSError:
            raise result
        return result

    class Clock:
        async def sleep(self, seconds):
            pauses.append(round(seconds * 1000))

    job = asyncio.create_task(BackgroundJob("retention", sweep, *RETENTION_SECONDS).repeat(Clock(), None))
    with pytest.raises(asyncio.CancelledError):
        await job

    assert pauses[:11] == [100, 200, 400, 800, 1600, 3200, 6400, 12_800, 25_600, 30_000, 30_000]
    assert pauses[11:] == [0, 0, 100, 100, 200, 400, 200, 100]


async def test_a_failing_sweep_stops_neither_the_start_nor_messages():
    class Broken(InMemorySagaStore):
        sweeps = 0

        async def find_expired(self, *arguments):
            self.sweeps += 1
            raise OSError("no index")

    bus = bus_with(tally := counter(), transport=InMemoryTransport(), store=(store := Broken()))
    async with bus.consuming():
        await eventually(lambda: store.sweeps > 1)
        await bus.send(Open("a"))

        assert await saga(bus, tally, "a")


@pytest.mark.parametrize(("old", "new"), [(7, 2), (7, 30), (None, 2), (2, 7), (2, None)])
async def test_a_changed_policy_reaches_sagas_that_ended_before(store, old, new, monkeypatch):
    for module in (retention, paging):
        monkeypatch.setattr(module, "PAGE", 2)
    async with Harness(bus_with(trips().retention(old and old * DAY).build()), store=store) as first:
        for key in "abcde":
            await first.deliver(Step(key, ends=None if key == "c" else "completed"))
    async with Harness(bus_with(trips().retention(new and new * DAY).build()), store=store) as harness:
        await harness.advance((new or 400) * DAY - MOMENT)
        assert await rows_in(store) == {TRIP: 5}

        await harness.advance(MOMENT)
        assert await rows_in(store) == {TRIP: 1 if new else 5}


async def test_workers_with_two_policies_both_finish_their_pass(monkeypatch):
    for module in (retention, paging):
        monkeypatch.setattr(module, "PAGE", 2)
    buses, store = [bus_with(trips().retention(days * DAY).build()) for days in (1, 2)], InMemorySagaStore()
    async with Harness(bus_with(trips().build()), store=store) as first:
        for key in "abcde":
            await first.deliver(Step(key, ends="completed"))
    async with Harness(buses[0], store=store) as a, Harness(buses[1], store=store) as b:
        sweeps = [retention_of(harness).sweep_page for harness in (a, b)]

        assert [await sweep() for _ in range(3) for sweep in sweeps] == [True] * 4 + [False] * 2


async def link(message, data, context):
    context.link("ticket", 7)


async def end_a_long_tally(harness):
    for message in (Open, *[Add] * 30, Close):
        await harness.deliver(message("a"))
    await harness.advance(DAY)


@pytest.mark.parametrize(("before", "entries"), [("update", 33), ("delete", 1), ("delete_if_unchanged", 1)])
async def test_a_message_that_races_expiry_finds_all_of_the_saga_or_none(store, before, entries, monkeypatch):
    bus, real = bus_with(tally := counter(hook=link)), getattr(store, before)
    async with Harness(bus, store=store) as harness:
        await end_a_long_tally(harness)

        async def raced(data_type, *arguments):
            monkeypatch.undo()
            await bus.send(Open("a"), message_id="late")
            await harness._workers[0].finish()
            await eventually(lambda: bus.find(tally, "a"))
            return await real(data_type, *arguments)

        monkeypatch.setattr(store, before, raced)
        await harness.advance(6 * DAY)

        assert len(await bus.history(tally, "a")) == entries
        assert (await bus.find(tally, 7, linked_by="ticket")).seen == ["Open"]
        assert (await rows_in(store))["servicebus:history:counting.Tally"] == entries // 16


async def test_a_page_that_is_written_just_as_its_saga_expires_is_taken_back(store, monkeypatch):
    bus, insert = bus_with(counter()), store.insert
    async with Harness(bus, store=store) as harness:
        await end_a_long_tally(harness)

        async def overtaken(*arguments):
            monkeypatch.undo()
            harness._clock.time += 6 * DAY
            await retention_of(harness).sweep_page()
            return await insert(*arguments)

        monkeypatch.setattr(store, "insert", overtaken)
        await harness.deliver(Open("a"))

        assert await rows_in(store) == {"counting.Tally": 1}


async def test_a_sweep_that_dies_half_way_is_finished_whatever_the_policy_then_is(store, monkeypatch):
    async def die(*arguments):
        raise StoreUnavailableError("gone")

    async with Harness(bus_with(counter(hook=link)), store=store) as first:
        await end_a_long_tally(first)
        monkeypatch.setattr(store, "delete", die)
        await first.advance(6 * DAY)
        monkeypatch.undo()
    assert (await books_of(store, "a"))["expired"]
    async with Harness(bus_with(counter(keep_completed=None)), store=store, start=first.now) as harness:
        await harness.settle()

        assert await rows_in(store) == {}
