"""A worker gives each saga its messages in the order in which they came."""

import asyncio
from dataclasses import dataclass

import pytest

from servicebus import Process, ProcessData
from servicebus.dsl import define_saga
from servicebus.stores import InMemorySagaStore
from servicebus.testing import Harness
from tests.core.counting import Open, Tally, bus_with
from tests.waiting import eventually


@dataclass
class First:
    key: str
    tenant: str = "one"


@dataclass
class Second:
    key: str
    tenant: str = "two"


def slow_process(gate):
    process = Process("Slow", ProcessData, correlate_by="key")

    @process.starts_with
    async def first(message: First, data, context):
        await gate.wait()

    return process


def note(saga, message, context):
    saga.state["seen"].append(type(message).__name__)


async def test_a_saga_with_a_concurrency_policy_does_not_wait_for_another_handler():
    builder = define_saga("Pure").state({"seen": []}).correlate("key").concurrency(100)
    saga, gate = builder.on(First, note).on(Second, note).build(), asyncio.Event()
    async with Harness(bus := bus_with(slow_process(gate), saga)):
        await bus.send(First("a"))
        await bus.send(Second("a"))

        async def seen():
            state = await bus.find(saga, "a")
            return state and "Second" in state["seen"] and state["seen"]

        try:
            assert await eventually(seen) == ["First", "Second"]
        finally:
            gate.set()


async def test_a_message_with_a_free_slot_does_not_overtake_one_that_waits():
    builder = define_saga("Pure").state({"seen": []}).correlate("key").concurrency(1, lambda it: it.tenant)
    saga = builder.on(First, note).on(Second, note).build()
    async with Harness(bus := bus_with(saga)) as harness:
        await asyncio.gather(bus.send(First("other")), bus.send(First("a")), bus.send(Second("a")))
        await harness.settle()

        assert (await bus.find(saga, "a"))["seen"] == ["First", "Second"]


class SlowFirstLink(InMemorySagaStore):
    turns = 0

    async def find_by_correlation_id(self, data_type, key):
        if data_type.startswith("servicebus:link"):
            turns, self.turns = self.turns, 0
            for _ in range(turns):
                await asyncio.sleep(0)
        return await super().find_by_correlation_id(data_type, key)


@pytest.mark.parametrize("second", [{"linked_by": "alias"}, {}], ids=["linked", "keyed"])
async def test_no_message_overtakes_one_whose_link_is_being_read(second):
    process, store = Process("Tally", Tally, correlate_by="key"), SlowFirstLink()

    @process.starts_with
    async def opened(message: Open, data, context):
        context.link("alias", message.key)

    @process.handles(linked_by="alias", correlate_by="key")
    async def first(message: First, data, context):
        data.seen.append("First")

    @process.handles(correlate_by="key", **second)
    async def then(message: Second, data, context):
        data.seen.append("Second")

    async with Harness(bus := bus_with(process), store=store) as harness:
        await harness.deliver(Open("a"))
        store.turns = 50
        await asyncio.gather(bus.send(First("a")), bus.send(Second("a")))
        await harness.settle()

        assert (await harness.find(process, "a")).seen == ["First", "Second"]


async def test_a_link_that_cannot_be_read_holds_up_no_other_saga():
    process, store, gate = Process("Tally", Tally, correlate_by="key"), InMemorySagaStore(), asyncio.Event()
    find = store.find_by_correlation_id

    async def hang_on_links(data_type, key):
        if data_type.startswith("servicebus:link"):
            await gate.wait()
        return await find(data_type, key)

    @process.starts_with
    async def opened(message: Open, data, context): ...

    @process.handles(linked_by="key")
    async def first(message: First, data, context): ...

    store.find_by_correlation_id = hang_on_links
    async with Harness(bus := bus_with(process), store=store):
        await asyncio.gather(bus.send(First("a")), bus.send(Open("b")))
        try:
            await eventually(lambda: bus.find(process, "b"))
        finally:
            gate.set()
