"""The pump's rules, whatever the kind of timer."""

import asyncio
from datetime import UTC, datetime

import pytest

from servicebus import StoreUnavailableError
from servicebus.ports.store import TimeoutRecord
from servicebus.stores import InMemorySagaStore
from servicebus.testing.virtual_time import VirtualClock
from servicebus.timers.kinds import Reschedule
from tests.timers import MESSAGE, PAYLOAD, pump_of, work_off

NOW = datetime(2030, 1, 1, tzinfo=UTC)


@pytest.fixture
def store():
    return InMemorySagaStore().timeouts


def row(id):
    return TimeoutRecord(id, "queue", NOW, PAYLOAD)


async def test_a_row_that_another_process_wrote_is_seen_while_the_clock_stands_still(store):
    fired = []

    async def fire(row):
        fired.append(row.id)

    pump = pump_of(store, fire, VirtualClock(NOW))
    await work_off(pump)
    await store.schedule(row("a"))
    await work_off(pump)

    assert fired == ["a"]


async def test_a_row_that_is_claimed_again_before_its_release_is_answered_fires_again(store):
    fired, release = [], store.release

    async def fire(row):
        fired.append(row.id)
        return Reschedule(NOW, MESSAGE) if len(fired) == 1 else None

    async def answer_late(*arguments):
        counted = await release(*arguments)
        await pump.poll()
        return counted

    pump, store.release = pump_of(store, fire, VirtualClock(NOW)), answer_late
    await store.schedule(row("a"))
    await work_off(pump)

    assert fired == ["a", "a"]
    assert await store.next_due("queue") is None


async def test_an_outage_that_a_row_meets_stops_the_claims_and_is_raised(store):
    fired = []

    async def fire(row):
        fired.append(row.id)
        await asyncio.sleep(0)
        raise StoreUnavailableError("down")

    for id in range(100):
        await store.schedule(row(str(id)))

    with pytest.raises(StoreUnavailableError):
        await pump_of(store, fire, VirtualClock(NOW), most_at_once=10).poll()
    assert len(fired) == 10


async def test_rows_that_hang_leave_the_other_places_in_use_and_claims_stay_in_batches(store):
    fired, limits, go_on, claim_due = [], [], asyncio.Event(), store.claim_due

    async def fire(row):
        if int(row.id) < 70:
            await go_on.wait()
        fired.append(row.id)

    async def counted(queue, now, limit, lease):
        limits.append(limit)
        return await claim_due(queue, now, limit, lease)

    for id in range(390):
        await store.schedule(row(str(id)))
    pump, store.claim_due = pump_of(store, fire, VirtualClock(NOW), most_at_once=100), counted
    async with asyncio.timeout(20):
        await pump.poll()
    go_on.set()
    await work_off(pump)

    assert limits[:11] == [100] + [30] * 10
    assert len(fired) == 390
