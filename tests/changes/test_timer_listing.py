from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest

from servicebus import TimeoutRecord
from servicebus.ports.timers import all_timers
from servicebus.stores import store_from_url

NOW, HOUR = datetime(2030, 1, 1, tzinfo=UTC), timedelta(hours=1)
ROWS = [
    TimeoutRecord("a", "orders", NOW + HOUR, '{"to": "100%_x"}'),
    TimeoutRecord("b", "orders", NOW, '{"to": "100 ax"}'),
    TimeoutRecord("c", "servicebus.outbox:orders", NOW + 2 * HOUR, "damaged \0"),
]


@pytest.fixture
async def timers(store):
    store = store_from_url(store) if isinstance(store, str) else store
    async with store if isinstance(store, AbstractAsyncContextManager) else nullcontext():
        for row in ROWS:
            await store.timeouts.schedule(row)
        yield store.timeouts


async def test_rows_are_listed_without_being_claimed(timers):
    assert await timers._queues() == {"orders": NOW, "servicebus.outbox:orders": NOW + 2 * HOUR}
    assert list(await timers._first("orders", 5)) == [ROWS[1], ROWS[0]]
    assert [row async for page in all_timers(timers) for row in page] == ROWS
    assert [row async for page in all_timers(timers, ["0%_", "dam.ged"]) for row in page] == ROWS[:1]
    rows, last_id = await timers._scan("a", 1, ["nothing"])
    assert (list(rows), last_id) == ([], "b")


async def test_a_row_moves_only_if_it_is_as_it_was_read(timers):
    await timers.claim_due("orders", NOW, 1, 3 * HOUR)

    assert [await timers._move(row, "shop", "new") for row in (ROWS[0], ROWS[0], ROWS[1])] == [
        True,
        False,
        False,
    ]

    moved = replace(ROWS[0], endpoint="shop", payload="new", claims=1)
    assert list(await timers.claim_due("shop", NOW, 5, HOUR)) == []
    assert list(await timers.claim_due("shop", NOW + HOUR, 5, HOUR)) == [moved]
