"""The due rows of one saga or one sink hold up no others."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import pytest

from servicebus import Bus, Process, ProcessContext, ProcessData, RetryPolicy
from servicebus.dsl import define_saga, schedule, send
from servicebus.pipeline.sender import Sender
from servicebus.testing import Harness
from tests.dsl.commands import SECOND, Media, Placed, job, receipt, shop
from tests.waiting import eventually

PAST = datetime(2020, 1, 1, tzinfo=UTC)


@dataclass
class Ask:
    key: str
    count: int
    to: str = ""


@dataclass
class Tick:
    pass


@dataclass
class Plain(ProcessData):
    pass


async def test_a_timeout_passes_the_flood_of_another_saga(store_site):
    process, fired, other_fired = Process("Ticker", Plain, correlate_by="key"), [], asyncio.Event()

    @process.starts_with
    async def ask(message: Ask, data: Plain, context: ProcessContext):
        for _ in range(message.count):
            context.request_timeout(Tick(), at=PAST if message.count > 1 else context.now)

    @process.on_timeout
    async def tick(message: Tick, data: Plain, context: ProcessContext):
        fired.append(data.correlation_id)
        if data.correlation_id == "other":
            other_fired.set()
        with suppress(TimeoutError):  # The flood makes progress, but slowly.
            await asyncio.wait_for(other_fired.wait(), 0.1)

    async with store_site.bus(process, concurrency=16) as bus, bus.consuming():
        await bus.send(Ask("100% [flood]", 200))
        await eventually(lambda: fired)
        await bus.send(Ask("other", 1))
        await eventually(lambda: len(fired) == 201)

    assert fired.index("other") < 100


async def test_a_hung_sink_holds_up_no_other(store_site):
    def ask(saga, message, context):
        return [job(destination=message.to)] * message.count

    async def hang(command):
        hung.append(command)
        await go_on.wait()
        return receipt()

    hung, go_on, healthy = [], asyncio.Event(), Media()
    saga = define_saga("order").state({}).correlate("key").durable_worker_commands().on(Ask, ask).build()
    bus = store_site.bus(saga)
    bus.command_sink("a_%(hung", hang, timeout=50 * SECOND)
    bus.command_sink("healthy", healthy)
    async with bus, bus.consuming():
        await asyncio.gather(*(bus.send(Ask(f"order-{n}", 5, "a_%(hung")) for n in range(30)))
        await eventually(lambda: len(hung) == 64)
        await bus.send(Ask("other", 100, "healthy"))
        await eventually(lambda: len(healthy.got) == 100)

        assert len(hung) == 64
        go_on.set()
        await eventually(lambda: len(hung) == 150)


@pytest.mark.parametrize("store", ["sqlite"], indirect=True)
async def test_a_scheduled_message_passes_those_for_a_slow_destination(store_site, monkeypatch):
    def ask(saga, message, context):
        return [schedule(send(Tick(), to=message.to), timedelta(milliseconds=1))] * message.count

    async def deliver_slowly(sender, messages):
        if messages and messages[0].to == "slow":
            waiting.append(messages)
            await go_on.wait()
        else:
            await deliver(sender, messages)

    waiting, go_on, deliver = [], asyncio.Event(), Sender.deliver
    monkeypatch.setattr(Sender, "deliver", deliver_slowly)
    saga = define_saga("order").state({}).correlate("key").on(Ask, ask).build()
    async with store_site.bus(saga) as bus, bus.consuming():
        await asyncio.gather(*(bus.send(Ask(f"order-{n}", 40, "slow")) for n in range(20)))
        await eventually(lambda: len(waiting) == 500)
        await bus.send(Ask("other", 1, "events"))
        await store_site.holds("events", 1)

        assert len(waiting) == 500
        go_on.set()


@pytest.mark.parametrize(
    "error", [SystemExit(1), KeyboardInterrupt(), GeneratorExit(), BaseExceptionGroup("", [SystemExit()])]
)
async def test_whatever_a_sink_raises_fails_that_command_only(error):
    media = Media(error)
    async with Harness(shop(media, retry=RetryPolicy(attempts=1))) as harness:
        await harness.deliver(Placed("1"))
        await harness.deliver(Placed("2"))
        await harness.advance(timedelta(minutes=5))

        assert [it.reason.partition(":")[0] for it in harness.poisoned] == ["unavailable"]
        assert len(media.got) == 2


async def test_a_sink_that_will_not_be_cancelled_times_out_and_has_a_bounded_number_of_calls():
    async def stubborn(command):
        calls.append(command)
        while not go_on.is_set():
            with suppress(asyncio.CancelledError):
                await go_on.wait()

    def ask(saga, message, context):
        return [job()] * message.count

    calls, go_on, bus = [], asyncio.Event(), Bus("orders")
    bus.include(
        define_saga("order").state({}).correlate("key").durable_worker_commands().on(Ask, ask).build()
    )
    bus.command_sink("media", stubborn, timeout=SECOND / 100, retry=RetryPolicy(attempts=1))
    async with Harness(bus) as harness:
        try:
            await harness.deliver(Ask("1", 200))
            await harness.advance(SECOND)
        finally:
            go_on.set()

        assert [it.reason.partition(":")[0] for it in harness.poisoned] == ["timeout"] * 200
        assert 64 <= len(calls) <= 128
