import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from datetime import timedelta

import pytest
import structlog

from servicebus import Bus, ConfigurationError, LimitExceededError, QueueNotFoundError, UsageError
from servicebus.messages import limits
from servicebus.stores import InMemorySagaStore
from servicebus.testing import Harness
from servicebus.transports import InMemoryTransport
from tests.core.counting import Add, Close, Counted, Open, books_of, bus_with, counter
from tests.waiting import eventually


def with_handler(function, name="plain", **options):
    bus = Bus(name, **options)

    @bus.handler
    async def handle(message: Open, context):
        if asyncio.iscoroutine(result := function(bus, context)):
            await result

    return bus


async def test_a_send_goes_to_to_else_the_route_else_here_else_fails():
    bus = with_handler(lambda *_: None, routes={Add: "routed"})
    async with Harness(bus) as harness:
        await bus.send(Add("a"), to="chosen")
        await bus.send(Add("b"))
        await bus.send(Open("c"))
        with pytest.raises(ConfigurationError, match="where to send Close"):
            await bus.send(Close("d"))

        assert harness.sent_of(Add, to="chosen") == [Add("a")]
        assert harness.sent_of(Add, to="routed") == [Add("b")]
        assert harness.sent_of(Open, to="plain") == [Open("c")]


async def test_a_connected_bus_declares_its_queue_and_does_not_consume():
    transport = InMemoryTransport()
    async with bus_with(counter(), transport=transport, store="memory://") as bus:
        await bus.publish(Open("a"))
        with pytest.raises(QueueNotFoundError, match="nowhere"):
            await bus.send(Open("a"), to="nowhere")

        assert not bus.ready
    assert len(transport.peek("counting")) == 1


async def test_each_subscribing_endpoint_applies_an_event_though_they_share_a_store():
    first, second = counter(), counter()
    buses = bus_with(first, name="first"), bus_with(second, name="second")
    async with Harness(*buses) as harness:
        await buses[0].publish(Open("a"))
        await harness.settle()

        assert [(await harness.find(it, "a")).seen for it in (first, second)] == [["Open"], ["Open"]]


async def test_an_unconnected_bus_says_how_to_connect():
    with pytest.raises(UsageError, match="async with bus"):
        await Bus("idle").publish(Open("a"))


async def test_the_connection_lasts_until_the_last_block_ends():
    bus = Bus("nested", transport="memory://")
    async with bus:
        async with bus:
            pass
        await bus.publish(Open("a"))
    with pytest.raises(UsageError):
        await bus.publish(Open("a"))


def test_settings_come_from_the_environment_and_construction_touches_no_file(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    bus = bus_with(counter())
    monkeypatch.setenv("SERVICEBUS_TRANSPORT", "memory://")
    monkeypatch.delenv("SERVICEBUS_STORE", raising=False)
    bus.check()

    assert (type(bus.transport).__name__, type(bus.store).__name__) == (
        "InMemoryTransport",
        "SqliteSagaStore",
    )
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("sender", [lambda bus: bus, Bus.blocking])
async def test_sending_past_the_context_needs_immediate(sender):
    async with Harness(with_handler(lambda bus, _: sender(bus).publish(Close("a")))) as harness:
        with pytest.raises(UsageError, match=r"context\.publish"):
            await harness.deliver(Open("a"))
        assert harness.sent == []

    async with Harness(
        with_handler(lambda bus, _: sender(bus).publish(Close("a"), immediate=True))
    ) as harness:
        await harness.deliver(Open("a"))
        assert harness.sent == [Close("a")]


async def test_a_context_refuses_work_once_its_handler_has_returned():
    kept = []

    async def keep(message, data, context):
        kept.append(context)

    async with Harness(bus_with(counter(hook=keep))) as harness:
        await harness.deliver(Open("a"))

    with pytest.raises(UsageError, match="has returned"):
        await asyncio.to_thread(kept[0].publish, Close("a"))
    with pytest.raises(UsageError, match="has returned"):
        kept[0].mark_complete()


async def test_a_message_is_sent_as_it_was_when_queued():
    def send_then_change(_, context):
        context.publish(message := Add("a", 1))
        message.amount = 2

    async with Harness(with_handler(send_then_change)) as harness:
        await harness.deliver(Open("a"))

        assert harness.sent == [Add("a", 1)]


@pytest.mark.parametrize(
    ("headers", "text"),
    [({"MessageId": "x"}, "belongs to the bus"), ({"CC": "q"}, "belongs"), ({"N": 1}, "as a str")],
)
async def test_wrong_headers_are_refused(headers, text):
    async with Bus("headers", transport="memory://") as bus:
        with pytest.raises(UsageError, match=text):
            await bus.publish(Open("a"), headers=headers)


async def test_too_many_effects_fail_the_message_and_send_none():
    def flood(_, context):
        for n in range(limits.EFFECTS + 1):
            context.publish(Counted("a", n))

    async with Harness(with_handler(flood)) as harness:
        with pytest.raises(LimitExceededError, match="10,000"):
            await harness.deliver(Open("a"))

        assert harness.sent == []


async def test_a_plain_def_runs_in_a_bounded_pool_with_its_log_context():
    bus, seen, running = Bus("threads", threads=2), [], set()
    both = threading.Barrier(2, timeout=30)

    @bus.handler
    def block(message: Open, context):
        running.add(context.message_id)
        both.wait()
        seen.append((len(running), structlog.contextvars.get_contextvars()["message_id"]))
        both.wait()
        running.remove(context.message_id)

    async with Harness(bus) as harness:
        for n in range(6):
            await bus.send(Open("a"), message_id=str(n))
        await harness.settle()

    # Which threads they are is the pool's affair. It may start a spare one just before another is idle.
    assert {at_once for at_once, _ in seen} == {2}
    assert sorted(id for _, id in seen) == list("012345")


async def test_the_blocking_sender_serves_many_threads():
    transport = InMemoryTransport()
    bus = with_handler(lambda *_: None, transport=transport)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: bus.blocking().send(Open(str(n))), range(100)))
    bus.blocking().close()
    bus.blocking().send(Open("again"))
    bus.blocking().close()

    assert len(transport.peek("plain")) == 101


async def test_a_resource_opens_before_intake_and_closes_after_draining():
    events, started, release = [], asyncio.Event(), asyncio.Event()

    @asynccontextmanager
    async def client():
        events.append("open")
        yield "client"
        events.append("close")

    async def use(*_):
        started.set()
        await release.wait()
        events.append(handle.get())

    bus = with_handler(use, transport="memory://")
    handle = bus.resource(client)
    running = asyncio.create_task(bus.run())
    await eventually(lambda: bus.ready)
    await bus.send(Open("a"))
    await started.wait()
    running.cancel()
    await eventually(lambda: not bus.ready)
    release.set()
    await asyncio.wait([running])

    assert events == ["open", "client", "close"]
    assert bus.transport.peek("plain") == []
    with pytest.raises(UsageError, match="not open"):
        handle.get()


async def test_the_harness_replaces_a_resource():
    seen = []
    bus = with_handler(lambda *_: seen.append(handle.get()))
    handle = bus.resource(lambda: 1 / 0)
    async with Harness(bus, resources={handle: "fake"}) as harness:
        await harness.deliver(Open("a"))

    assert seen == ["fake"]


async def test_work_that_outlasts_the_shutdown_timeout_returns_to_the_queue_uncounted():
    started = asyncio.Event()

    async def hang(message, data, context):
        started.set()
        await asyncio.Event().wait()

    transport = InMemoryTransport()
    bus = bus_with(counter(hook=hang), transport=transport, store="memory://", shutdown_timeout=timedelta(0))
    async with bus:
        await bus.send(Open("a"))
        await bus.send(Add("a"))
        for _ in range(8):
            started.clear()
            async with bus.consuming():
                await started.wait()

    assert [envelope.type_name for envelope in transport.peek("counting")] == ["Open", "Add"]
    assert transport.peek("errors") == []


async def test_a_clean_stop_leaves_no_effect_to_be_sent_again():
    store = InMemorySagaStore()
    tally = counter()
    bus = bus_with(tally, transport="memory://", store=store)
    async with bus.consuming():
        await bus.send(Open("a"))
        await bus.send(Add("a"))
        await eventually(lambda: bus.find(tally, "a"))

    assert not (await books_of(store, "a")).get("effects")


async def test_run_raises_when_intake_dies(monkeypatch):
    bus = with_handler(lambda *_: 1 / 0, transport="memory://")
    monkeypatch.setattr("servicebus.pipeline.failures.decide", None)
    async with bus:
        await bus.send(Open("a"))
        with pytest.raises(TypeError):
            await bus.run()

    assert len(bus.transport.peek("plain")) == 1
