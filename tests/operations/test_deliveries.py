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
from servicebus.bus import view_of
from servicebus.formats.heartbeats import HEARTBEATS
from servicebus.messages.envelope import Envelope
from servicebus.operations.connections import Connections
from servicebus.operations.deliveries import (
    read_deliveries,
    recent_deliveries,
    saga_deliveries,
)
from servicebus.operations.poison_entries import Selection
from servicebus.operations.poison_queue import PoisonQueue
from servicebus.operations.recording import Recorder, record_deliveries
from servicebus.stores.sqlite import SqliteSagaStore
from servicebus.testing import Harness
from tests.operations.parking import failed

SECOND = timedelta(seconds=1)


@dataclass
class Pay:
    key: str
    cents: int = 0


def order():
    return Process("Order", ProcessData, correlate_by="key")


def failing_bus(errors, process=None, **options):
    """Its saga raises each of the errors in turn."""
    process = process or order()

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


async def test_while_the_store_is_down_a_message_keeps_only_its_last_attempt_in_memory():
    async def refuse(*_):
        raise StoreUnavailableError("It is full.")

    bus = failing_bus([ValueError("first"), ValueError("second"), ValueError("last")])
    async with Harness(bus, raise_errors=False) as harness:
        harness._shared.notes.insert = refuse
        await harness.deliver(Pay("42"), message_id="m")
        await harness.advance(10 * SECOND)
        kept = view_of(bus).session().sender.notes.unwritten["m"]
        assert (len(kept), kept[-1].note.state, kept[-1].note.reason) == (2, "parked", "last")


async def test_a_retry_is_whole_whatever_the_store_raises():
    async def refuse(*_):
        raise PermissionError("It is read-only.")

    bus = failing_bus([TerminalError("no")])
    async with Harness(bus, raise_errors=False) as harness, aclosing(Connections([bus])) as connections:
        await harness.deliver(Pay("42"), message_id="m")
        await harness.advance(SECOND)
        harness._shared.notes.insert = harness._shared.notes.update = refuse
        recorder = Recorder(connections, "ops")
        async with harness._transport.connect() as connection:
            outcome = await PoisonQueue(connection, "errors").retry(Selection(), recorder=recorder)
        await recorder.end()
        assert [it.message_id for it in outcome.done] == ["m"]


async def test_a_tools_note_has_no_text_of_the_error_which_no_erasure_might_find():
    bus = failing_bus([])
    async with Harness(bus) as harness, aclosing(Connections([bus])) as connections:
        entry = failed("m", error=ValueError("card 4242"))
        await record_deliveries(connections, "discarded", [entry], at=harness.now)
        assert await states(connections) == [("discarded", 10)]
        assert "card 4242" not in str(await note_rows(harness))


async def test_an_erasure_takes_the_note_on_a_message_that_could_not_be_read():
    bus = failing_bus([], process := order())
    async with Harness(bus, raise_errors=False) as harness:
        await harness.deliver(Pay("42"))
        body = b'{"key": "42", "cents": "many"}'
        async with harness._transport.connect() as connection:
            await connection.send(
                "orders", Envelope(body, {"MessageId": "m", "TypeName": "Pay", "CorrelationKey": "42"})
            )
        await harness.settle()
        assert await note_rows(harness)

        assert (await bus.erase(process, "42")).removed["parked_messages"] == 1
        assert await note_rows(harness) == []


async def test_an_erasure_takes_the_sagas_stalls_from_a_killed_workers_heartbeat(tmp_path):
    store = SqliteSagaStore(tmp_path / "bus.db")
    bus = failing_bus([], process := order(), transport="memory://", store=store)
    stall = {"kind": "put_back", "name": "pay", "since": 1}
    other = stall | {"detail": "It hangs.", "key": "43"}
    own = [stall | {"detail": "Card 4242 failed.", "key": "42"}, stall | {"detail": "It waits for '42'."}]
    async with store, bus:
        await store.insert(HEARTBEATS, {"correlationId": "orders:1", "pid": 7, "stalls": [*own, other]})
        await store.insert(HEARTBEATS, {"correlationId": "orders:2", "stalls": "damaged"})

        assert (await bus.erase(process, "42")).removed == {"stalls": 1}

        left = (await store.find_by_correlation_id(HEARTBEATS, "orders:1")).data
        assert (left["pid"], left["stalls"]) == (7, [other])
