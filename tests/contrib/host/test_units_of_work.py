"""What a handler sets belongs to its message, and is there when the failure is reported."""

import asyncio
import logging
import threading
from collections.abc import AsyncIterator
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import timedelta

import pytest
import sentry_sdk
from sentry_sdk.transport import Transport
from structlog.contextvars import bind_contextvars, clear_contextvars

from servicebus import Bus, Process, RetryPolicy, TerminalError, message
from servicebus.testing import Harness
from servicebus.transports import InMemoryTransport
from tests.core.counting import Add, Counted, Open, Tally, bus_with, counter
from tests.dsl.commands import Placed, shop


@message("Open")
@dataclass
class Unreadable:
    key: list[str]


@dataclass
class Late: ...


tenant = ContextVar("tenant", default=None)
ONCE = RetryPolicy(attempts=1)


@pytest.fixture
def events():
    kept = []

    class Keeper(Transport):
        def capture_envelope(self, envelope):
            if (event := envelope.get_event()) is not None:
                kept.append(event)

    sentry_sdk.init("http://key@127.0.0.1/1", transport=Keeper, auto_enabling_integrations=False)
    # As in a program that has done something before its worker starts.
    with sentry_sdk.isolation_scope() as scope:
        scope.set_tag("service", "shop")
        sentry_sdk.add_breadcrumb(category="test", message="starting")
        yield kept
    sentry_sdk.get_client().close()
    sentry_sdk.get_global_scope().set_client(None)


def become(name):
    tenant.set(name)
    bind_contextvars(**{f"by_{name}": True})
    sentry_sdk.set_user({"id": name})
    sentry_sdk.set_tag(name, "yes")
    sentry_sdk.get_current_scope().set_tag(f"current-{name}", "yes")
    sentry_sdk.add_breadcrumb(category="test", message=name)


def work_as(name):
    become(name)
    if name == "bad":
        raise ValueError("declined")


def assert_only_bad(events, caplog, text="poison queue"):
    [line] = [record for record in caplog.records if text in record.getMessage()]
    assert [name for name in vars(line) if name.startswith("by_")] == ["by_bad"]
    [event] = events
    assert event["user"] == {"id": "bad"}
    assert event["tags"] == {"service": "shop", "bad": "yes", "current-bad": "yes"}
    assert [it["message"] for it in event["breadcrumbs"]["values"] if it["category"] == "test"] == ["bad"]
    assert "declined" in [it["value"] for it in event["exception"]["values"]]
    assert tenant.get() is None
    return line, event


@pytest.mark.parametrize("kind", ["async", "def", "saga"])
async def test_a_failure_among_concurrent_messages_is_reported_with_its_own_scope(kind, events, caplog):
    bus, names = Bus("counting", retry=ONCE), ["first", "bad", "last"]
    together = asyncio.Barrier(3)

    async def handle(message: Open, *_):
        become(message.key)
        await together.wait()
        if message.key == "bad":
            raise ValueError("declined")

    def handle_in_thread(message: Open, context):
        work_as(message.key)

    if kind == "saga":
        bus.include(counter(hook=handle))
    else:
        bus.handler(handle if kind == "async" else handle_in_thread)
    async with Harness(bus, raise_errors=False) as harness:
        await asyncio.gather(*(harness.deliver(Open(name), message_id=name) for name in names))

    line, event = assert_only_bad(events, caplog)
    assert line.message_id == event["extra"]["message_id"] == "bad"


@pytest.mark.parametrize("names", [["bad", "b", "c"], ["a", "bad", "c"]])
async def test_messages_that_share_a_sagas_batch_share_nothing_else(names, events, caplog):
    async def hook(message, data, context):
        if isinstance(message, Add):
            assert tenant.get() is None
            work_as(names[message.amount])

    async with Harness(bus_with(counter(hook=hook), retry=ONCE), raise_errors=False) as harness:
        await harness.deliver(Open("one"))
        await asyncio.gather(*(harness.deliver(Add("one", place)) for place in range(3)))

    assert_only_bad(events, caplog)


async def test_the_handlers_of_one_message_share_nothing(events, caplog):
    bus, seen = Bus("counting", retry=ONCE), []
    for name in ("first", "bad", "last"):

        async def handle(message: Open, context, name=name):
            seen.append(tenant.get())
            await asyncio.sleep(0)
            work_as(name)

        handle.__name__ = handle.__qualname__ = name
        bus.handler(handle)
    async with Harness(bus, raise_errors=False) as harness:
        await harness.deliver(Open("one"))

    assert seen == [None] * 3
    assert_only_bad(events, caplog)


async def test_a_failing_timeout_has_nothing_of_the_handler_that_asked_for_it(events, caplog):
    async def hook(message, data, context):
        become("asker")
        context.request_timeout(Late(), after=timedelta(hours=1))

    process = counter(hook=hook)

    @process.on_timeout
    async def late(message: Late, data, context):
        work_as("bad")

    async with Harness(bus_with(process, retry=ONCE), raise_errors=False) as harness:
        await harness.deliver(Open("one"))
        await harness.advance(timedelta(hours=2))

    assert_only_bad(events, caplog)


async def test_a_failing_stream_handler_is_reported_with_its_own_scope(events, caplog):
    bus = Bus("counting")

    @bus.handler
    async def read(stream: AsyncIterator[Open], context):
        async for chunk in stream:
            work_as(chunk.key)

    async with Harness(bus, raise_errors=False) as harness:
        for name in ("first", "bad", "last"):
            await bus.stream(Open, [Open(name)], to="counting")
        await harness.settle()

    assert_only_bad(events, caplog)


async def test_a_failing_sink_is_reported_with_its_own_scope(events, caplog):
    async def sink(command):
        work_as("bad")

    async with Harness(shop(sink, retry=ONCE), raise_errors=False) as harness:
        await harness.deliver(Placed("one"))
        await harness.advance(timedelta(seconds=5))
        assert harness.poisoned

    assert_only_bad(events, caplog, "did not take a command")


async def test_a_message_that_the_bus_refuses_is_one_event_and_a_retry_is_none(events):
    bus = Bus("counting")

    @bus.handler
    async def fail(message: Open, context):
        raise ValueError("not yet")

    async with Harness(bus, raise_errors=False) as harness:
        await harness.deliver(Open("retried"))
        assert events == []
        await harness.deliver(Unreadable(["no text"]))

    [event] = events
    assert event["exception"]["values"]


async def test_a_retrys_log_line_has_what_the_handler_bound_and_still_names_the_message(caplog):
    async def hook(message, data, context):
        clear_contextvars()
        bind_contextvars(customer="ada")
        raise ValueError("not yet")

    async with Harness(bus_with(counter(hook=hook)), raise_errors=False) as harness:
        await harness.deliver(Open("one"), message_id="m-1")

    [line] = [record for record in caplog.records if record.levelno == logging.WARNING]
    assert (line.customer, line.message_id) == ("ada", "m-1")


@pytest.mark.parametrize("fails", [False, True])
async def test_middleware_and_a_def_handler_see_each_others_variables(fails):
    bus, seen = Bus("counting"), []

    @bus.incoming
    async def around(message, context, proceed):
        tenant.set("from middleware")
        try:
            await proceed()
        finally:
            seen.append(tenant.get())

    @bus.handler
    def handle(message: Open, context):
        seen.append(tenant.get())
        tenant.set("from the thread")
        if fails:
            raise TerminalError("no")

    async with Harness(bus, raise_errors=False) as harness:
        await harness.deliver(Open("one"))

    assert seen == ["from middleware", "from the thread"]


async def test_a_sagas_handler_sees_what_its_key_function_set():
    def key_of(message):
        tenant.set(message.key)
        return "shared"

    process, seen = Process("Tally", Tally, correlate_by=key_of), []

    @process.starts_with
    async def opened(message: Open, data, context):
        seen.append(tenant.get())

    async with Harness(bus_with(process)) as harness:
        await asyncio.gather(harness.deliver(Open("a")), harness.deliver(Open("b")))

    assert seen == ["a", "b"]


async def test_a_direct_call_sees_its_callers_variables_and_leaves_them_as_they_were(events):
    process, seen = counter(), []

    @process.on_cancel
    async def cancelled(reason, data, context):
        seen.append(tenant.get())
        become("handler")

    async def cancel_as(name):
        become(name)
        await bus.cancel(process, name, "no longer wanted")
        sentry_sdk.capture_message("cancelled")
        return tenant.get()

    async with Harness(bus := bus_with(process)) as harness:
        for name in ("a", "b"):
            await harness.deliver(Open(name))
            assert await asyncio.create_task(cancel_as(name)) == name

    assert seen == ["a", "b"]
    assert [event["user"]["id"] for event in events] == ["a", "b"]


def test_outgoing_middleware_of_a_blocking_send_runs_as_its_caller():
    bus, seen = Bus("web", transport=InMemoryTransport(), store="memory://"), []

    @bus.outgoing
    def stamp(message, context, proceed):
        seen.append((tenant.get(), threading.current_thread().name))
        proceed()

    def request(name):
        tenant.set(name)
        bus.blocking().send(Counted("one", 1), to="web")
        bus.blocking().publish(Counted("one", 1))

    for name in ("a", "b"):
        thread = threading.Thread(target=request, args=[name], name=name)
        thread.start()
        thread.join()
    bus.blocking().close()

    assert seen == [("a", "a"), ("a", "a"), ("b", "b"), ("b", "b")]
