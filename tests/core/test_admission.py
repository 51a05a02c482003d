"""What hangs, floods or was interrupted holds up nothing else. Time is virtual, so the bounds are exact."""

import asyncio
import threading
from contextlib import AsyncExitStack
from dataclasses import dataclass
from datetime import timedelta
from functools import wraps

import pytest

from servicebus import Process, RetryPolicy
from servicebus.dsl import define_saga
from servicebus.messages import headers as h
from servicebus.messages.addresses import write_slip
from servicebus.stores import InMemorySagaStore
from servicebus.transports import InMemoryTransport
from tests.core.counting import Add, Open, Tally
from tests.field.site import open_site
from tests.simulation.loop import VirtualLoop
from tests.waiting import eventually


@dataclass
class Note:
    key: str


def in_virtual_time(test):
    @wraps(test)
    def run(**arguments):
        with VirtualLoop() as loop:
            task = loop.create_task(test(**arguments))
            try:
                while not task.done():
                    loop.run_for(1)
                    assert loop.time() < 3600, "The test hangs."
                task.result()
            finally:
                loop.unwind()

    return run


class Shop:
    """A saga for each key. The handler waits for `mended` if the key is in `hung`, or else for `seconds`."""

    def __init__(self, *hung, seconds=0.0, timeout=None, **options):
        self.applied = []
        self.mended = asyncio.Event()
        self._options = {"retry": RetryPolicy(), **options}
        self.process = Process("Tally", Tally, correlate_by="key")

        @self.process.starts_with(timeout=timeout)
        async def added(message: Add, data, context):
            await (self.mended.wait() if message.key in hung else asyncio.sleep(seconds))
            data.count += 1
            self.applied.append((message.key, message.amount))

    async def __aenter__(self):
        clock, self._stack = asyncio.get_running_loop(), AsyncExitStack()
        self.transport = InMemoryTransport(clock=clock)
        self.site = await self._stack.enter_async_context(open_site(self.transport, InMemorySagaStore()))
        self.bus = self.site.bus(self.process, clock=clock, **self._options)
        for queue in ("counting", "counting.Suspects"):
            await self.site.connection.declare(queue)
        return self

    async def __aexit__(self, *_):
        self.mended.set()
        await self._stack.aclose()

    async def start(self):
        return await self._stack.enter_async_context(self.bus._working())

    async def send(self, keys, headers=None, to="counting"):
        for number, key in enumerate(keys):
            body = f'{{"Key": "{key}", "Amount": {number}}}'.encode()
            named = {h.MESSAGE_ID: f"{key} {number}", **(headers or {})}
            await self.site.send_raw("Add", body, named, to=to)

    async def crash(self):
        """As a worker does that dies with the whole queue in hand."""
        await asyncio.sleep(1)
        async with self.transport.connect() as dying, dying.consume("counting", lambda _: None, prefetch=512):
            await asyncio.sleep(0.1)

    def count(self, prefix):
        return sum(key.startswith(prefix) for key, _ in self.applied)

    @property
    def parked(self):
        return self.transport.peek("errors")


def keys(prefix, count):
    return [f"{prefix} {number}" for number in range(count)]


@pytest.mark.parametrize(("backlog", "timeout"), [(600, None), (600, timedelta(seconds=1)), (3000, None)])
@in_virtual_time
async def test_a_hung_saga_with_a_backlog_holds_up_no_other_and_loses_nothing(backlog, timeout, caplog):
    async with Shop("hung", timeout=timeout) as shop:
        await shop.send(["hung"] * backlog)
        await shop.send(keys("healthy", 20))

        worker = await shop.start()
        await asyncio.sleep(5)

        assert shop.count("healthy") == 20
        assert len(worker.receiver.in_hand) < 64
        assert "saga counting.Tally 'hung'" in [getattr(it, "waiting_for", None) for it in caplog.records]
        shop.mended.set()
        await asyncio.sleep(60)
        assert (await shop.bus.find(shop.process, "hung")).count == backlog
        assert shop.parked == []


@in_virtual_time
async def test_waiting_behind_a_hung_saga_spends_no_attempt():
    async with Shop("hung", concurrency=16, retry=RetryPolicy(attempts=1)) as shop:
        await shop.send(["hung"] * 40)
        await shop.start()

        await asyncio.sleep(900)
        shop.mended.set()
        await asyncio.sleep(60)

        assert (shop.count("hung"), shop.parked) == (40, [])


@in_virtual_time
async def test_a_busy_saga_that_makes_progress_keeps_its_order_and_its_speed():
    async with Shop(seconds=0.1, concurrency=32) as shop:
        await shop.send(["busy"] * 300)
        await shop.start()

        await asyncio.sleep(30.5)

        assert shop.applied == [("busy", number) for number in range(300)]


@in_virtual_time
async def test_a_handler_that_hangs_for_every_message_holds_up_no_other_handler():
    async with Shop(concurrency=64) as shop:

        @shop.bus.handler
        async def hang(message: Note, context):
            await shop.mended.wait()

        for key in keys("note", 500):
            await shop.site.send_raw("Note", f'{{"Key": "{key}"}}'.encode())
        await shop.send(keys("healthy", 20))
        worker = await shop.start()

        await asyncio.sleep(5)

        assert shop.count("healthy") == 20
        assert "hang" in [stall.name for stall in worker.reviewer.stalls()]


@pytest.mark.parametrize("crashes", [2, 3])
@in_virtual_time
async def test_after_crashes_new_work_flows_and_the_interrupted_work_ends_soon(crashes):
    async with Shop(seconds=0.5) as shop:
        await shop.send(keys("old", 500), {h.INTERRUPTION_COUNT: crashes - 1})
        await shop.crash()
        await shop.start()
        await shop.send(keys("new", 20))

        await asyncio.sleep(3)
        assert shop.count("new") == 20
        # A third crash in a row makes suspects of them, and those run one at a time.
        await asyncio.sleep(3 if crashes == 2 else 260)
        assert (shop.count("old"), shop.parked) == (500, [])


@pytest.mark.parametrize("interruptions", [3, 4])
@in_virtual_time
async def test_a_suspect_that_hangs_holds_up_neither_the_other_suspects_nor_new_work(interruptions):
    async with Shop("hung") as shop:
        counted = {h.INTERRUPTION_COUNT: interruptions}
        await shop.send(["hung", *keys("neighbour", 20)], counted, to="counting.Suspects")
        await shop.start()
        await shop.send(keys("new", 20))

        await asyncio.sleep(3 if interruptions == 3 else 61)

        assert (shop.count("neighbour"), shop.count("new")) == (20, 20)


class Odd(BaseException): ...


@pytest.mark.parametrize("style", ["saga", "plain"])
@pytest.mark.parametrize(
    "error",
    [
        GeneratorExit(),
        SystemExit(3),
        KeyboardInterrupt(),
        asyncio.CancelledError(),
        Odd(),
        BaseExceptionGroup("several", [Odd()]),
        StopAsyncIteration(),
    ],
    ids=lambda error: type(error).__name__,
)
@in_virtual_time
async def test_whatever_a_handler_raises_fails_only_its_own_message(style, error):
    async def raises(message, *_):
        await asyncio.sleep(0)
        raise error

    async with Shop(retry=RetryPolicy(attempts=2)) as shop:
        if style == "saga":

            @shop.process.starts_with
            async def opened(message: Open, data, context):
                await raises(message)

        else:

            @shop.bus.handler
            async def opened(message: Open, context):
                await raises(message)

        await shop.site.send_raw("Open", b'{"Key": "a"}')
        await shop.send(["a", "a", "b"])
        worker = await shop.start()

        await asyncio.sleep(10)

        assert [envelope.type_name for envelope in shop.parked] == ["Open"]
        assert (len(shop.applied), worker.ready) == (3, True)


@in_virtual_time
async def test_a_handler_that_cancels_its_own_task_fails_only_its_own_message():
    async with Shop(retry=RetryPolicy(attempts=1)) as shop:

        @shop.process.starts_with
        async def opened(message: Open, data, context):
            asyncio.current_task().cancel()
            await asyncio.sleep(1)

        await shop.site.send_raw("Open", b'{"Key": "a"}')
        await shop.send(["a", "a"])
        worker = await shop.start()

        await asyncio.sleep(10)

        assert [envelope.type_name for envelope in shop.parked] == ["Open"]
        assert (len(shop.applied), worker.ready) == (2, True)


@in_virtual_time
async def test_hung_sagas_that_nearly_fill_the_worker_keep_no_healthy_one_out():
    hung = keys("hung", 60)
    async with Shop(*hung, concurrency=64) as shop:
        await shop.send([key for key in hung for _ in range(3)])
        await shop.send(keys("healthy", 20))
        await shop.start()

        await asyncio.sleep(15)

        assert shop.count("healthy") == 20


@in_virtual_time
async def test_the_backlog_of_a_hung_saga_gives_up_the_slots_of_its_concurrency_limit():
    def count(saga, message, context):
        saga.state["count"] += 1

    saga = define_saga("Pure").state({"count": 0}).correlate("key").concurrency(4).on(Note, count).build()
    async with Shop() as shop:
        shop.bus.include(saga)

        @shop.bus.incoming
        async def hang(message, context, proceed):
            if message.key == "hung":
                await shop.mended.wait()
            await proceed()

        for key in [*["hung"] * 20, "healthy"]:
            await shop.site.send_raw("Note", f'{{"Key": "{key}"}}'.encode())
        await shop.start()

        await asyncio.sleep(5)
        assert await shop.bus.find(saga, "healthy") == {"count": 1}
        shop.mended.set()
        await asyncio.sleep(10)
        assert await shop.bus.find(saga, "hung") == {"count": 20}


@in_virtual_time
async def test_a_handler_that_hangs_holds_up_no_other_of_the_same_name():
    opened = []
    async with Shop(concurrency=16) as shop:

        @shop.bus.handler
        async def handle(message: Note, context):
            await shop.mended.wait()

        @shop.bus.handler
        async def handle(message: Open, context):  # noqa: F811
            opened.append(message.key)

        for type_name in [*["Note"] * 40, "Open"]:
            await shop.site.send_raw(type_name, b'{"Key": "a"}')
        await shop.start()

        await asyncio.sleep(5)

        assert opened == ["a"]


@in_virtual_time
async def test_a_failure_on_a_routing_slip_is_charged_although_another_handler_was_put_off():
    runs = []
    async with Shop("hung", concurrency=8, retry=RetryPolicy(attempts=1)) as shop:
        failing = Process("Failing", Tally, correlate_by="key", data_type="failing")
        shop.bus.include(failing)

        @failing.starts_with
        async def fail(message: Add, data, context):
            if h.ROUTING_SLIP in context.headers:
                runs.append(message)
                raise ValueError("No.")

        await shop.send(["hung"] * 20)
        await shop.start()
        await asyncio.sleep(5)
        slip = {h.ROUTING_SLIP: write_slip(["next"])}
        await shop.site.send_raw("Add", b'{"Key": "hung"}', slip)

        await asyncio.sleep(20)

        assert (len(runs), len(shop.parked)) == (1, 1)


async def test_with_one_thread_different_handlers_run_in_the_order_of_their_messages():
    seen, all_in_hand = [], threading.Event()
    async with open_site(InMemoryTransport(), InMemorySagaStore()) as site:
        bus = site.bus(threads=1)

        @bus.handler
        def noted(message: Note, context):
            all_in_hand.wait(10)
            seen.append(message.key)

        @bus.handler
        def opened(message: Open, context):
            seen.append(message.key)

        @bus.handler
        async def last(message: Add, context):
            all_in_hand.set()

        async with bus._working():
            for key, type_name in enumerate([*["Note"] * 4, "Open", "Add"]):
                await site.send_raw(type_name, f'{{"Key": "{key}"}}'.encode())

            async def all_ran():
                return len(seen) == 5

            await eventually(all_ran)

    assert seen == list("01234")
