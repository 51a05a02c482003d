"""Limits and pauses, while something else goes wrong."""

import asyncio
import threading
from datetime import timedelta

import pytest

from servicebus import Bus, Limit, Process, RetryPolicy, StoreUnavailableError
from servicebus.formats.waiting import PAUSES, limit_type
from servicebus.stores import InMemorySagaStore
from servicebus.testing import Harness
from tests.core.counting import Add, Open, Tally, bus_with
from tests.limits.provider import Call, Other, Provider, send_all
from tests.waiting import eventually

MINUTE, HOUR = timedelta(minutes=1), timedelta(hours=1)


@pytest.mark.parametrize("hold", ["pause", "limit"])
async def test_a_message_is_not_parked_while_the_one_that_starts_its_saga_is_held(hold):
    process = Process("Tally", Tally, correlate_by="key")

    @process.starts_with(limit=Limit("provider", rate=1, per=2 * HOUR if hold == "limit" else MINUTE))
    async def opened(message: Open, data, context): ...

    @process.handles
    async def added(message: Add, data, context):
        data.count += 1

    async with Harness(bus := bus_with(process), raise_errors=False) as harness:
        await (bus.pause(Open, actor="on-call") if hold == "pause" else harness.deliver(Open("first")))
        for message in (Open("a"), Add("a"), Add("never opened")):
            await harness.deliver(message)
        await harness.advance(HOUR)
        await bus.resume(Open, actor="on-call")
        await harness.advance(4 * HOUR)

        assert (await harness.find(process, "a")).count == 1
        assert ["never opened" in it.reason for it in harness.poisoned] == [True]


async def test_a_thread_that_outlasts_its_timeout_keeps_its_share_of_a_concurrency():
    bus = Bus("billing", transport="memory://", store="memory://", retry=RetryPolicy(attempts=1))
    answer, begun = threading.Event(), []

    @bus.handler(limit=Limit("provider", concurrency=1), timeout=timedelta(milliseconds=50))
    def call(message: Call, context):
        begun.append(message.number)
        answer.wait(20)

    def held():
        return any(it.metric.name == "servicebus.held" for it in bus._registry.tally.counts())

    async with bus.consuming():
        try:
            await bus.send(Call(0))
            await eventually(lambda: bus.transport.peek("errors"))
            await bus.send(Call(1))
            await eventually(lambda: held() or len(begun) == 2)
            assert begun == [0]
        finally:
            answer.set()
        await eventually(lambda: begun == [0, 1])


async def test_paused_messages_that_the_store_cannot_take_hold_up_no_others(monkeypatch):
    monkeypatch.setattr("servicebus.pipeline.failures._LOOK_AGAIN", timedelta(milliseconds=100))

    async def down(_):
        raise StoreUnavailableError("It is down.")

    provider, store = Provider(), InMemorySagaStore()
    bus = provider.on(Bus("billing", transport="memory://", store=store, concurrency=4))
    async with bus.consuming():
        await bus.pause(Call, actor="on-call")
        with monkeypatch.context() as patch:
            patch.setattr(store.timeouts, "schedule", down)
            await send_all(bus, map(Call, range(20)))
            await bus.send(Other())
            await eventually(lambda: provider.others, within=5)
        assert provider.calls == []

        await bus.resume(Call, actor="on-call")
        await eventually(lambda: len(provider.done) == 20)


@pytest.mark.parametrize(
    ("data_type", "key", "field"), [(limit_type("provider"), "*", "running"), (PAUSES, "billing", "pauses")]
)
async def test_a_damaged_row_parks_nothing_and_its_list_goes_on_once_it_is_deleted(data_type, key, field):
    provider = Provider()
    async with Harness(bus := provider.on(limit=Limit("provider", rate=1, per=MINUTE))) as harness:
        if data_type == PAUSES:
            await bus.pause(Call, actor="on-call")
        await send_all(bus, map(Call, range(3)))
        await harness.settle()
        found = await harness.store.find_by_correlation_id(data_type, key)
        await harness.store.update(data_type, found.data | {field: 7}, found.concurrency_token)
        async with asyncio.timeout(10):
            await harness.advance(24 * HOUR + MINUTE if data_type == PAUSES else 2 * MINUTE)
        assert (harness.poisoned, len(provider.done) <= 1) == ([], True)

        await harness.store.delete(data_type, key)
        for _ in range(4):
            await harness.advance(MINUTE)

        assert provider.done == [0, 1, 2]


async def test_a_worker_that_stops_gives_back_its_share_at_once():
    provider, store = Provider(), InMemorySagaStore()
    provider.gate = asyncio.Event()
    bus = provider.on(
        Bus("billing", transport="memory://", store=store), limit=Limit("provider", concurrency=1)
    )
    async with bus.consuming():
        await send_all(bus, [Call(0), Call(1)])
        await eventually(
            lambda: any(it.metric.name == "servicebus.held" for it in bus._registry.tally.counts())
        )
        provider.gate.set()
        await eventually(lambda: len(provider.done) == 2)

    assert "running" not in (await store.find_by_correlation_id(limit_type("provider"), "*")).data


@pytest.mark.parametrize(
    "few", [{"threads": 2, "concurrency": 32}, {"concurrency": 1}], ids=["threads", "slots"]
)
async def test_a_backlog_leaves_the_queue_to_others_on_a_worker_with_few_places(few):
    bus, calls, before_other = Bus("billing", transport="memory://", store="memory://", **few), [], []

    @bus.handler(limit=Limit("provider", rate=20))
    def call(message: Call, context):
        calls.append(message.number)

    @bus.handler
    async def other(message: Other, context):
        before_other.append(len(calls))

    async with bus.consuming():
        await send_all(bus, map(Call, range(500)))
        await bus.send(Other())
        await eventually(lambda: before_other)

    assert before_other[0] < 100
