"""What a message costs, counted in calls to the store. The benchmarks measure the time."""

import asyncio
import inspect
from collections import Counter
from datetime import timedelta

import pytest

from servicebus import ConcurrencyError
from servicebus.engine import sweeper
from servicebus.stores import InMemorySagaStore
from servicebus.testing import Harness
from tests.core.counting import Add, Close, Counted, Open, books_of, bus_with, counter

KEYS = [f"order-{number}" for number in range(50)]


class CountingStore(InMemorySagaStore):
    def __init__(self):
        super().__init__()
        self.calls = Counter()

    def __getattribute__(self, name):
        found = super().__getattribute__(name)
        if inspect.iscoroutinefunction(found) and not name.startswith(("_", "find_stranded", "find_expired")):
            self.calls[name] += 1
        return found


async def test_a_message_costs_one_load_and_one_save_and_the_next_save_clears_its_effects():
    store = CountingStore()
    async with Harness(bus_with(counter()), store=store) as harness:
        await harness.settle()  # A worker reads its retention policy once, as it starts.
        store.calls.clear()
        for message in (Open, Add, Add, Close):
            await asyncio.gather(*(harness.deliver(message(key)) for key in KEYS))
        await harness.advance(timedelta(minutes=1))

        assert store.calls == {"find_by_correlation_id": 200, "insert": 50, "update": 150}


async def test_the_last_effects_of_a_quiet_saga_cost_one_more_write():
    store = CountingStore()
    async with Harness(bus_with(counter()), store=store) as harness:
        for message in (Open, Add, Add):
            await harness.deliver(message("quiet"))
        store.calls.clear()
        await harness.advance(timedelta(minutes=1))

        assert store.calls == {"clear_effects": 1}


async def test_a_repeat_costs_a_load_and_no_write():
    store = CountingStore()
    async with Harness(bus_with(counter()), store=store) as harness:
        await harness.deliver(Open("one"), message_id="again")
        store.calls.clear()
        await harness.deliver(Open("one"), message_id="again")

        assert store.calls == {"find_by_correlation_id": 1}


@pytest.mark.parametrize(("history", "page"), [(True, {"insert": 1}), (False, {})])
async def test_a_burst_for_an_old_saga_costs_what_it_did_when_the_saga_was_young(history, page):
    store, costs = CountingStore(), []
    async with Harness(bus_with(counter(history=history)), store=store) as harness:
        await harness.deliver(Open("hot"))
        for _ in range(10):
            store.calls.clear()
            await asyncio.gather(*(harness.deliver(Add("hot")) for _ in range(100)))
            costs.append(dict(store.calls))

    once = {"find_by_correlation_id": 1, "find_marks": 1, "add_marks": 1, "update": 1}
    assert costs[2:] == [once | page] * 8


async def test_under_load_only_the_oldest_effects_are_cleared_early(monkeypatch):
    monkeypatch.setattr(sweeper, "_MOST_UNCLEARED", 10)
    store = InMemorySagaStore()
    async with Harness(bus_with(counter()), store=store) as harness:
        for key in KEYS:
            await harness.deliver(Open(key))
            await harness.deliver(Add(key))
        await harness.advance(timedelta(seconds=2))

        assert [key for key in KEYS if (await books_of(store, key)).get("effects")] == KEYS[-10:]
        assert len(harness.sent_of(Counted)) == len(KEYS)


async def test_after_a_lost_save_one_message_goes_first_and_the_rest_share_a_save():
    offered = []

    class LosesOnce(InMemorySagaStore):
        async def update(self, data_type, data, expected_token):
            offered.append(data["count"])
            if len(offered) == 1:
                raise ConcurrencyError("lost")
            return await super().update(data_type, data, expected_token)

    async with Harness(bus_with(counter()), store=LosesOnce()) as harness:
        await harness.deliver(Open("hot"))
        await asyncio.gather(*(harness.deliver(Add("hot")) for _ in range(20)))
        await harness.advance(timedelta(seconds=1))

        assert offered == [20, 1, 20]
        assert sorted(sent.count for sent in harness.sent_of(Counted)) == list(range(1, 21))
