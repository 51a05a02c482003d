"""Tools learn from notes what became of the messages that did not succeed at once."""

from contextlib import aclosing
from dataclasses import dataclass
from datetime import timedelta

from servicebus import (
    Bus,
    ConcurrencyError,
    Process,
    ProcessData,
    RetryPolicy,
    StoreUnavailableError,
    TerminalError,
)
from servicebus.operations.connections import Connections
from servicebus.operations.deliveries import (
    read_deliveries,
    recent_deliveries,
    record_deliveries,
    saga_deliveries,
)
from servicebus.testing import Harness

SECOND = timedelta(seconds=1)


@dataclass
class Pay:
    key: str


def failing_bus(errors, **options):
    """Its saga raises each of the errors in turn."""
    process = Process("Order", ProcessData, correlate_by="key")

    @process.starts_with
    async def pay(message: Pay, data, context):
        if errors:
            raise errors.pop(0)

    bus = Bus("orders", retry=RetryPolicy(attempts=3), **options)
    bus.include(process)
    return bus


async def states(connections, id="m"):
    return [(it.state, it.attempt) for it in (await read_deliveries(connections, [id])).get(id, ())]


async def test_a_message_is_followed_from_its_failure_to_its_success():
    bus = failing_bus([ValueError("no funds")])
    async with Harness(bus, raise_errors=False) as harness:
        connections = Connections([bus])
        await harness.deliver(Pay("42"), message_id="m")

        [failing] = await saga_deliveries(connections, "orders.Order", "42")
        assert (failing.state, failing.error_type, failing.reason) == ("retrying", "ValueError", "no funds")
        assert failing.next_try == harness.now + SECOND
        assert await recent_deliveries(connections) == [failing]

        await harness.advance(SECOND)
        assert await states(connections) == [("handled", 2)]
        assert await saga_deliveries(connections, "orders.Order", "42") == []
        assert await recent_deliveries(connections) == []
        await connections.aclose()


def note_rows(harness):
    return harness._shared.notes.list_sagas(limit=10_000)


async def test_success_and_conflicts_leave_no_note():
    async with Harness(failing_bus([ConcurrencyError("lost")] * 12), raise_errors=False) as harness:
        await harness.deliver(Pay("42"))
        await harness.advance(60 * SECOND)
        await harness.deliver(Pay("43"))
        assert (await note_rows(harness), harness.poisoned) == ([], [])


async def test_a_workers_news_of_a_retry_stands_over_the_tools_later_write():
    bus = failing_bus([TerminalError("no")])
    async with Harness(bus, raise_errors=False) as harness, aclosing(Connections([bus])) as connections:
        await harness.deliver(Pay("42"), message_id="m")
        [entry] = harness.poisoned
        await harness.advance(SECOND)
        began = harness.now
        await record_deliveries(connections, "sent_back", [entry.envelope], at=began)
        assert await states(connections) == [("sent_back", 1)]

        async with harness._transport.connect() as connection:
            await connection.send("orders", entry.revived())
        await harness.settle()
        await record_deliveries(connections, "sent_back", [entry.envelope], at=began)
        assert await states(connections) == [("handled", 1)]


async def test_one_handlers_success_does_not_hide_anothers_failure():
    bus, errors = Bus("orders"), [ValueError("once")]

    @bus.handler
    async def bill(message: Pay, context):
        raise TerminalError("never")

    @bus.handler
    async def thank(message: Pay, context):
        if errors:
            raise errors.pop()

    async with Harness(bus, raise_errors=False) as harness, aclosing(Connections([bus])) as connections:
        await harness.deliver(Pay("42"), message_id="m")
        await harness.advance(SECOND)
        found = (await read_deliveries(connections, ["m"]))["m"]
        assert {it.handler: it.state for it in found} == {"bill": "parked", "thank": "handled"}


async def test_a_message_that_is_let_go_is_not_called_handled():
    bus, errors = Bus("orders"), [ValueError("once")]

    @bus.handler
    async def bill(message: Pay, context): ...

    @bus.incoming
    async def screen(message, context, proceed):
        if errors:
            raise errors.pop()

    async with Harness(bus, raise_errors=False) as harness, aclosing(Connections([bus])) as connections:
        await harness.deliver(Pay("42"), message_id="m")
        await harness.advance(SECOND)
        assert await states(connections) == [("dropped", 2)]


async def test_a_store_that_refuses_notes_costs_the_message_nothing_and_gets_them_later():
    async def refuse(*_):
        raise StoreUnavailableError("It is full.")

    bus = failing_bus([ValueError("once")])
    async with Harness(bus, raise_errors=False) as harness, aclosing(Connections([bus])) as connections:
        harness._shared.notes.insert = refuse
        await harness.deliver(Pay("42"), message_id="m")
        await harness.advance(SECOND)
        assert await harness.store.find_by_correlation_id("orders.Order", "42")
        assert await states(connections) == []

        del harness._shared.notes.insert
        await harness.settle()
        assert await states(connections) == [("handled", 2)]


async def test_only_some_of_a_large_backlog_are_noted():
    bus = failing_bus([])
    async with Harness(bus) as harness:
        await bus.pause(Pay, actor="ops")
        for key in range(700):
            await bus.send(Pay(str(key)))
        await harness.settle()
        assert 0 < len(await note_rows(harness)) <= 501


async def test_notes_expire():
    async with Harness(failing_bus([ValueError("once")]), raise_errors=False) as harness:
        await harness.deliver(Pay("42"))
        await harness.advance(timedelta(days=2))
        assert len(await note_rows(harness)) == 2
        await harness.advance(timedelta(days=3))
        assert await note_rows(harness) == []
