"""A timer, a scheduled message or a history entry costs the same, however many its saga has."""

import json
import random
import sys
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta

import pytest

from servicebus import Aggregator, Bus, Process, ProcessContext, ProcessData
from servicebus.dsl import define_saga, schedule, send
from servicebus.formats import history as stored
from servicebus.stores import InMemorySagaStore
from servicebus.testing import Harness
from tests.costs.test_calls_per_message import CountingStore

HOUR = timedelta(hours=1)
TIMERS = ("engine/draft.py", "processes/context.py", "formats/live_timeouts.py", "dsl/emitting.py")


@dataclass
class Fill:
    key: str
    count: int


@dataclass
class Take:
    key: str
    number: int


@dataclass
class Tick:
    number: int


@dataclass
class Stock(ProcessData):
    ids: set[str] = field(default_factory=set)
    ticks: int = 0


def bus_of(saga):
    bus = Bus("stock")
    bus.include(saga)
    return bus


async def take_each(bus, harness, numbers):
    for number in numbers:
        await bus.send(Take("a", number), to="stock")
    await harness.settle()


def with_timeouts():
    process = Process("Stock", Stock, correlate_by="key")

    @process.starts_with
    async def fill(message: Fill, data: Stock, context: ProcessContext):
        for number in range(message.count):
            context.request_timeout(Tick(number), after=HOUR, name=f"tick-{number}")

    @process.on_timeout
    async def tick(message: Tick, data: Stock, context: ProcessContext):
        data.ticks += 1
        context.request_timeout(message, after=100 * HOUR, name=f"tick-{message.number}")

    return process


def with_scheduled_messages():
    def fill(saga, message, context):
        return [
            schedule(send(Tick(n), to="there"), HOUR + n * timedelta(milliseconds=0.1))
            for n in range(message.count)
        ]

    def take(saga, message, context):
        return [schedule(send(Tick(0), to="there"), HOUR)]

    return define_saga("stock").state({}).correlate("key").on(Fill, fill).on(Take, take).build()


@contextmanager
def lines_run(ours=TIMERS):
    """Count the lines that run in the files whose paths have one of these parts."""
    lines, before = [0], sys.gettrace()

    def count(frame, event, argument):
        lines[0] += 1
        return count

    def enter(frame, event, argument):
        return count if any(part in frame.f_code.co_filename for part in ours) else None

    sys.settrace(enter)
    try:
        yield lines
    finally:
        sys.settrace(before)


async def test_asking_for_a_timeout_and_firing_it_cost_the_same_among_ten_times_as_many():
    async def cost(count):
        async with Harness(bus_of(process := with_timeouts())) as harness:
            with lines_run() as lines:
                await harness.deliver(Fill("a", count))
                await harness.advance(HOUR)
            assert (await harness.find(process, "a")).ticks == count
        return lines[0] / count

    assert 0 < await cost(300) < 1.1 * await cost(30)


async def test_a_saga_with_many_timeouts_shares_each_save_among_more_messages():
    async def saves(count):
        process, store = with_timeouts(), CountingStore()

        @process.handles
        async def take(message: Take, data: Stock, context: ProcessContext):
            harness._clock.time += timedelta(milliseconds=20)

        async with Harness(bus := bus_of(process), store=store) as harness:
            await harness.deliver(Fill("a", count))
            store.calls.clear()
            await take_each(bus, harness, range(30))
        return store.calls["update"]

    assert 0 < await saves(3000) <= await saves(10) / 2


async def test_scheduling_a_message_costs_the_same_among_ten_times_as_many():
    async def cost(count):
        async with Harness(bus := bus_of(with_scheduled_messages())) as harness:
            await harness.deliver(Fill("a", count))
            with lines_run() as lines:
                await take_each(bus, harness, range(count))
        return lines[0] / count

    assert 0 < await cost(300) < 1.1 * await cost(30)


async def test_scheduled_messages_share_a_load_of_their_saga_though_they_fall_due_apart():
    store = CountingStore()
    async with Harness(bus_of(with_scheduled_messages()), store=store) as harness:
        await harness.deliver(Fill("a", 600))
        await harness.advance(HOUR / 2)
        store.calls.clear()
        await harness.advance(HOUR)

        assert len(harness.sent_of(Tick)) == 600
        assert store.calls == {"find_by_correlation_id": 1}


async def test_a_shared_load_still_finds_that_the_saga_was_deleted():
    store = CountingStore()
    async with Harness(bus_of(with_scheduled_messages()), store=store) as harness:
        await harness.deliver(Fill("a", 10))
        await harness.advance(HOUR / 2)
        await store.delete("stock.stock", "a")
        store.calls.clear()
        await harness.advance(HOUR)

        assert len(harness.poisoned) == 10
        # One falls due first. The other nine share a load, and then one that began after all had asked.
        assert store.calls["find_by_correlation_id"] == 3


async def test_gathering_a_message_costs_the_same_in_a_batch_ten_times_as_large():
    async def cost(size):
        aggregator, batches = Aggregator("Takes", Take, size=size), []

        @aggregator.handler
        async def keep(messages, context):
            batches.append([it.number for it in messages])

        async with Harness(bus := bus_of(aggregator)) as harness:
            with lines_run(["messages/codec/"]) as lines:
                await take_each(bus, harness, range(size))
        assert batches == [list(range(size))]
        return lines[0] / size

    assert 0 < await cost(100) < 1.1 * await cost(10)


async def emptied(count):
    """The history of a saga that takes the ids out of a set one by one, and its stored entries."""
    process, store = Process("Stock", Stock, correlate_by="key"), InMemorySagaStore()

    @process.starts_with
    async def fill(message: Fill, data: Stock, context: ProcessContext):
        data.ids = {f"id-{number:04}" for number in range(message.count)}

    @process.handles
    async def take(message: Take, data: Stock, context: ProcessContext):
        data.ids.remove(f"id-{message.number:04}")

    async with Harness(bus := bus_of(process), store=store) as harness:
        await harness.deliver(Fill("a", count))
        await take_each(bus, harness, (n * 7 % count for n in range(count)))
        history = await bus.history(process, "a")
        assert await bus.replay(process, history, allow_io=True) is None
    found = await store.find_by_correlation_id("stock.Stock", "a")
    return history, found.data["_saga"]["history"]


async def test_taking_an_id_from_a_set_adds_no_more_history_when_the_set_is_ten_times_as_large():
    (_, few), (history, many) = await emptied(40), await emptied(400)

    assert len("".join(many)) / 400 < 1.1 * len("".join(few)) / 40
    assert [len(entry.after["ids"]) for entry in history] == list(range(400, -1, -1))
    assert [(it.path, it.old) for it in history[2].changes] == [(("ids", 6), "id-0007")]


async def test_the_first_release_finds_no_changes_where_it_would_misread_them():
    _, texts = await emptied(40)

    entries = [json.loads(text) for text in texts]
    assert [entry["changes"] is None for entry in entries] == [0] + [1] * 8 + [0] * 32


@pytest.mark.parametrize(
    ("edit", "changes"),
    [
        (lambda items: items[1:], 1),
        (lambda items: [-1, *items], 1),
        (lambda items: [*items[1:], -1], 2),
        (lambda items: [*items[1:], items[0]], 2),
        (lambda items: [items[-1], *items[:-1]], 2),
        (lambda items: [it for it in items if it % 30], 4),
        (lambda items: [], 1),
    ],
)
def test_a_long_list_keeps_only_the_items_that_came_or_went(edit, changes):
    items = list(range(100))

    assert len(stored.changes_between({"a": items}, {"a": edit(items)})) == changes


def test_any_changes_to_a_long_list_lead_both_ways():
    dice = random.Random(1)
    for _ in range(500):
        kinds = dice.choice([2, 10, 1000])
        new = (old := [{"n": dice.randrange(kinds)} for _ in range(dice.randrange(30, 60))]).copy()
        for _ in range(dice.randrange(5)):
            place = dice.randrange(len(new) + 1)
            new[place : place + dice.randrange(3)] = [{"n": dice.randrange(kinds)}] * dice.randrange(3)
        changes = stored.changes_between({"a": old}, {"a": new})

        assert stored.before({"a": new}, changes) == {"a": old}
        assert stored.after({"a": old}, changes) == {"a": new}
