"""A saga's view says what became of each message and timer, and what the saga is waiting for."""

from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import pytest

from servicebus import Bus, Limit, Postpone, TerminalError, message
from servicebus.bus import view_of
from servicebus.dsl import define_saga, schedule, send
from servicebus.operations.connections import Connections
from servicebus.operations.instances import instance
from servicebus.operations.parked import PoisonQueues
from servicebus.operations.recording import record_deliveries
from servicebus.testing import Harness
from servicebus.testing.virtual_time import VirtualClock
from tests.core.counting import bus_with
from tests.operations.orders import QUARTER, ChargeCard, OrderPlaced, Shop
from tests.processes.albums import Upload, albums, images
from tests.waiting import eventually

MINUTE = timedelta(minutes=1)


@asynccontextmanager
async def running(*buses, shown=None):
    async with (
        Harness(*buses, raise_errors=False) as harness,
        aclosing(Connections(shown or buses)) as connections,
    ):
        for bus in buses:  # Tools go by what a bus was given, and not by what a harness runs it on.
            bus._wiring.choose(harness._transport, harness.store)
            bus._wiring.clock = harness._clock

        async def look(key="42", saga="Order", parked=True):
            async with aclosing(Connections(shown or buses)) as fresh:
                queues = PoisonQueues(fresh) if parked else None
                return await instance(fresh, queues, fresh.catalog.find(saga), key)

        harness.look, harness.connections = look, connections
        yield harness


@asynccontextmanager
async def ordered(shop, **options):
    async with running(*shop.buses, **options) as harness:
        await harness.deliver(OrderPlaced("42", 100))
        yield harness


async def take_from_poison_queue(harness, state):
    bus = harness.connections.buses[0]
    async with bus.transport.connect() as connection, connection.browse("errors") as deliveries:
        async for it in deliveries:
            it.ack()
            if state:
                await record_deliveries(
                    harness.connections, state, [it.envelope], at=harness.now, actor="ops"
                )


def sent(saga):
    return [(it.type, it.state) for it in saga.messages.sent]


def arrows(saga):
    it = saga.messages.conversation
    return [(it.lanes[a.source].name, a.type, it.lanes[a.target].name, a.state) for a in it.arrows]


async def test_a_request_is_followed_through_its_retries_into_the_poison_queue():
    async with ordered(Shop(errors={"charge": ValueError("declined")})) as harness:
        order = await harness.look()
        assert order.waiting_for == (
            "It is waiting on ChargeCard, which failed at payments in charge on attempt 1 "
            "(ValueError: declined), and its next try is at 2030-01-01 00:01:00 UTC."
        )
        assert order.messages.failing == order.messages.sent

        await harness.advance(3 * MINUTE)
        order = await harness.look()
        assert (
            order.waiting_for
            == "It is waiting on ChargeCard, which is parked at payments (ValueError: declined)."
        )
        assert order.messages.own_entries == [it.entry for it in order.poisoned.entries] != []
        assert (sent(order), order.messages.failing) == ([("ChargeCard", "parked")], [])
        assert "was parked at payments in charge at 2030" in (await harness.look(parked=False)).waiting_for


async def test_a_saga_with_no_history_still_shows_its_failing_request():
    async with ordered(Shop(errors={"charge": ValueError("declined")}, history=False)) as harness:
        await harness.advance(MINUTE)
        assert (
            "ChargeCard, which failed at payments in charge on attempt 2"
            in (await harness.look()).waiting_for
        )


async def test_a_note_that_nobody_has_followed_up_is_not_given_as_a_fact():
    async with ordered(Shop(errors={"charge": ValueError("declined")})) as harness:
        harness._clock.time += 5 * MINUTE  # No worker runs meanwhile.
        assert (
            "next try was due at 2030-01-01 00:01:00 UTC, with no news since"
            in (await harness.look()).waiting_for
        )


async def test_an_entry_that_left_the_poison_queue_unnoted_is_not_called_parked():
    async with ordered(Shop(errors={"charge": TerminalError("declined")})) as harness:
        await take_from_poison_queue(harness, None)
        await harness.advance(MINUTE)
        assert sent(await harness.look()) == [("ChargeCard", "unknown")]


@pytest.mark.parametrize("shown", [1, 3], ids=["without the code of payments", "with it"])
async def test_a_reply_outdates_a_note_even_if_its_worker_wrote_none(shown):
    shop = Shop(errors={"charge": ValueError("declined")}, ships=True)
    async with ordered(shop, shown=shop.buses[:shown]) as harness:
        view_of(shop.payments).session().sender.notes.kept = False
        shop.errors.clear()
        await harness.advance(MINUTE)

        order = await harness.look()
        assert (sent(order)[-1], order.messages.failing) == (("ChargeCard", "answered"), [])


async def test_silence_is_told_as_silence_with_what_the_broker_knows():
    shop = Shop()
    async with running(shop.orders) as harness:
        await harness.deliver(OrderPlaced("42", 100))
        await harness.advance(MINUTE)

        order = await harness.look()
        assert sent(order) == [("ChargeCard", "sent")]
        assert order.waiting_for.startswith(
            "It is waiting for its next message or for its timeout PaymentOverdue at "
            "2030-01-01 00:15:00 UTC; nothing has come from payments since ChargeCard "
            "(1 message waits in payments"
        )


async def test_a_postponed_request_says_when_it_comes_again():
    async with ordered(Shop(errors={"charge": Postpone(2 * MINUTE)})) as harness:
        assert (
            "postponed at payments in charge, and its next try is at 2030-01-01 00:02:00"
            in (await harness.look()).waiting_for
        )


async def test_a_limit_and_a_pause_are_named():
    shop = Shop(limit=Limit("provider", rate=1, per=5 * MINUTE), reply=None)
    async with ordered(shop) as harness:
        await harness.deliver(OrderPlaced("43", 100))
        assert (
            "ChargeCard, which waits for the limit 'provider' at payments"
            in (await harness.look("43")).waiting_for
        )
        await harness.advance(6 * MINUTE)
        assert sent(await harness.look("43")) == [("ChargeCard", "handled")]

        await shop.payments.pause(ChargeCard, actor="ops")
        await harness.deliver(OrderPlaced("44", 100))
        assert "the pause of the type 'ChargeCard'" in (await harness.look("44")).waiting_for


async def test_a_reply_that_cannot_be_read_is_the_sagas_own_trouble():
    @message("CardCharged")
    @dataclass
    class Unreadable:
        receipt: str

    async with ordered(Shop(reply=Unreadable("none"))) as harness:
        order = await harness.look()
        assert order.waiting_for.startswith(
            "It is waiting on CardCharged, which is parked at orders (InvalidMessageError"
        )
        assert arrows(order)[1:] == [
            ("orders.Order 42", "ChargeCard", "payments", "answered"),
            ("payments", "CardCharged", "orders.Order 42", "parked"),
        ]


async def test_a_reply_whose_handler_fails_shows_between_its_tries():
    async with ordered(Shop(errors={"paid": KeyError("receipt")})) as harness:
        [reply] = (await harness.look()).messages.failing
        assert (reply.type, reply.error_type, reply.attempt) == ("CardCharged", "KeyError", 1)
        assert reply.next_try == harness.now + MINUTE


async def test_a_timeout_shows_each_of_its_states():
    async def state():
        [timer] = (await harness.look()).messages.timers
        return timer.state

    async with ordered(Shop(errors={"overdue": ValueError("no")}, reply=None)) as harness:
        await harness.advance(MINUTE)
        assert await state() == "scheduled"
        harness._clock.time += QUARTER + MINUTE
        assert await state() == "due"
        assert (await harness.look()).waiting_for.endswith("has not been taken by any worker.")
        await harness.settle()
        assert await state() == "retrying"
        await harness.advance(3 * MINUTE)
        assert await state() == "parked"
        await take_from_poison_queue(harness, "discarded")
        assert await state() == "discarded"
        assert (
            "PaymentOverdue was discarded from the poison queue by ops" in (await harness.look()).waiting_for
        )


async def test_an_overdue_delayed_message_is_listed_until_it_leaves():
    bus = Bus("orders")
    later = lambda *_: [schedule(send(ChargeCard(1), to="payments"), MINUTE)]  # noqa: E731
    bus.include(define_saga("Order").state({}).correlate("order_id").on(OrderPlaced, later).build())
    async with running(bus) as harness:
        await harness.deliver(OrderPlaced("42", 100))
        harness._clock.time += 2 * MINUTE

        order = await harness.look()
        assert [(it.type, it.state) for it in order.messages.timers] == [("ChargeCard", "due")]
        assert len(order.delayed) == 1

        await harness.settle()
        order = await harness.look()
        assert (order.messages.timers, order.delayed, sent(order)) == ([], [], [("ChargeCard", "sent")])


async def test_an_earlier_sagas_parked_messages_are_not_the_new_ones():
    shop = Shop(errors={"charge": TerminalError("declined")}, reply=None)
    async with ordered(shop) as harness:
        await harness.advance(QUARTER + MINUTE)
        shop.errors.clear()
        await harness.deliver(OrderPlaced("42", 200))

        order = await harness.look()
        assert (order.messages.own_entries, len(order.messages.earlier_entries)) == ([], 1)
        assert order.waiting_for.startswith("It is waiting for its next message")
        assert [it.state for it in order.messages.timeouts] == ["scheduled", "handled"]
        assert [type for _, type, _, _ in arrows(order)] == ["OrderPlaced", "ChargeCard"]


async def test_sagas_with_different_keys_lead_to_each_other_and_share_a_conversation():
    async with ordered(Shop(ships=True)) as harness:
        order, parcel = await harness.look(), await harness.look("P-42", "Parcel")

        assert [(it.saga, it.key) for it in order.related] == [("shipping.Parcel", "P-42")]
        assert [(it.saga, it.key) for it in parcel.related] == [("orders.Order", "42")]
        assert order.messages.sent[0].text == "It reached shipping.Parcel P-42, which answered with Shipped."
        assert arrows(order) == arrows(parcel)
        assert [it[:3] for it in arrows(order)[1:]] == [
            ("orders.Order 42", "ChargeCard", "payments"),
            ("payments", "CardCharged", "orders.Order 42"),
            ("orders.Order 42", "Ship", "shipping.Parcel P-42"),
            ("shipping.Parcel P-42", "Shipped", "orders.Order 42"),
        ]


async def test_a_large_scatter_costs_few_reads_and_few_arrows():
    bus = images(bus_with(albums(), name="images"), silent={0})
    async with running(bus) as harness:
        await harness.deliver(Upload("a", 1500))
        reads = []
        for store in (harness.store, harness._shared.notes):
            find = store.find_by_correlation_id
            store.find_by_correlation_id = lambda *key, find=find: reads.append(key) or find(*key)

        album = await harness.look("a", "Album")

        assert album.waiting_for.startswith("It is waiting for 1 of the 1,500 answers to its scatter resize")
        assert (len(album.messages.conversation.arrows), album.messages.conversation.complete) == (1, False)
        assert len(reads) < 400


async def test_erasing_a_saga_removes_its_notes_and_no_others():
    shop = Shop(errors={"charge": ValueError("Ada's card")})
    async with ordered(shop) as harness:
        await harness.deliver(OrderPlaced("43", 100))

        assert (await shop.orders.erase(shop.order, "42")).removed["message_notes"] == 1

        assert len(await harness._shared.notes.list_sagas()) == 2
        erased = await harness.look()
        assert (erased.status, erased.waiting_for, erased.messages.failing) == ("erased", None, [])
        assert len((await harness.look("43")).messages.failing) == 1


async def test_a_service_with_no_store_or_no_worker_is_said_to_have_none(tmp_path):
    url = f"sqlite:///{tmp_path}/bus.db"
    shop = Shop(options={"transport": url, "store": url, "clock": (clock := VirtualClock(datetime.now(UTC)))})
    async with (
        Bus("payments", transport=url) as payments,
        shop.orders._working(jobs=False),
        aclosing(Connections([shop.orders, payments])) as connections,
    ):
        await shop.orders.send(OrderPlaced("42", 100))

        async def charge():
            await eventually(lambda: shop.orders.find(shop.order, "42"))
            order = await instance(connections, None, connections.catalog.find("Order"), "42")
            return order.messages.sent[0].text

        async def waits():
            return "1 message waits in payments" in await charge()

        await eventually(waits)
        clock.time += MINUTE
        assert (await charge()).endswith(
            "Now 1 message waits in payments, which has no worker. "
            "Retries may not show, since payments has no store."
        )
