import asyncio
from dataclasses import dataclass
from datetime import UTC, datetime

import pytest

from servicebus.errors import BrokerUnavailableError, InvalidMessageError, UsageError
from servicebus.messages.envelope import Envelope
from servicebus.operations.poison_queue import Entry, PoisonQueue, Selection
from servicebus.operations.views import Body, NotFoundError
from servicebus.transports import InMemoryTransport
from tests.operations.parking import failed, park, waiting_in
from tests.waiting import eventually


@pytest.fixture
async def connection():
    async with InMemoryTransport().connect() as connection:
        yield connection


@pytest.fixture
def parked(connection):
    return PoisonQueue(connection, "errors")


async def ids_in(connection, queue):
    return [envelope.message_id for envelope in await waiting_in(connection, queue)]


@pytest.mark.parametrize(
    ("selection", "expected"),
    [
        (Selection(), "abc"),
        (Selection(set()), ""),
        (Selection({"a", "c"}), "ac"),
        (Selection(queue="stock"), "b"),
        (Selection(type="Paid"), "ab"),
        (Selection(error="keyerror"), "c"),
        (Selection(queue="orders", error="SUCH CARD"), "a"),
        (Selection(error_type="KeyError"), "c"),
        (Selection(error_type="Key"), ""),
        (Selection(handler="paid", saga_key="A-17"), "abc"),
        (Selection(handler=""), ""),
        (Selection(saga_key="A-1"), ""),
        (Selection(failed_before=datetime(2030, 1, 1, tzinfo=UTC)), ""),
        (Selection(failed_after=datetime(2030, 1, 1, tzinfo=UTC)), "abc"),
        (Selection(failed_after=datetime(2030, 1, 3, tzinfo=UTC)), ""),
    ],
)
async def test_a_purge_takes_what_is_selected_and_nothing_else(connection, parked, selection, expected):
    await park(
        connection, failed("a"), failed("b", queue="stock"), failed("c", type_name="Sent", error=KeyError(1))
    )

    outcome = await parked.discard(selection)

    assert [entry.message_id for entry in outcome.done] == list(expected)
    assert await ids_in(connection, "errors") == [name for name in "abc" if name not in expected]


async def test_a_listing_counts_beyond_its_limit_and_takes_nothing(connection, parked):
    await park(connection, failed("a"), failed("b"), failed("c", queue="stock"))

    listing = await parked.find(Selection(), limit=1)

    assert (listing.total, listing.by_queue) == (3, {"orders": 2, "stock": 1})
    assert [(e.message_id, e.attempts, e.reason) for e in listing.entries] == [("a", 10, "no such card")]
    assert await ids_in(connection, "errors") == ["a", "b", "c"]


async def test_entries_that_share_an_id_go_back_to_their_own_queues_with_their_attempts(connection, parked):
    await park(connection, failed("a", Tenant="north"), failed("a", queue="stock"), failed("b"))

    outcome = await parked.retry(Selection({"a", "gone"}))

    assert (len(outcome.done), outcome.missing) == (2, ["gone"])
    (revived,) = await waiting_in(connection, "orders")
    assert revived.headers == {
        "MessageId": "a",
        "TypeName": "Paid",
        "Tenant": "north",
        "DeliveryNoted": "true",
        "ParkedAs": f"4934119e {outcome.done[0].entry}",
    }
    assert await ids_in(connection, "stock") == ["a"]
    assert await ids_in(connection, "errors") == ["b"]


async def test_another_programs_entry_with_no_id_is_shown_and_retried_by_its_name(connection, parked):
    await park(connection, Envelope(b"\xff\x00", {"Table": {"x": b"\xfe"}}), Envelope(b"other", {}))
    name = (await parked.find(Selection())).entries[0].entry

    (shown,) = await parked.show(name)
    assert (shown.body, shown.headers) == (Body("base64", "/wA="), {"Table": {"x": r"\xfe"}})
    assert len((await parked.retry(Selection({name}))).kept) == 1
    await parked.retry(Selection({name}), to="orders")

    assert [envelope.body for envelope in await waiting_in(connection, "orders")] == [b"\xff\x00"]
    assert [envelope.body for envelope in await waiting_in(connection, "errors")] == [b"other"]


async def test_a_message_whose_queue_is_gone_stays_parked_while_the_rest_leave(connection, parked):
    await park(connection, failed("lost", queue="gone"), *(failed(str(n)) for n in range(600)))

    outcome = await parked.retry(Selection())

    assert "'gone' does not exist" in outcome.kept[0].why
    assert await ids_in(connection, "errors") == ["lost"]
    assert await ids_in(connection, "orders") == [str(n) for n in range(600)]


async def test_retries_are_sent_together_and_only_the_confirmed_leave(connection):
    await park(connection, failed("a"), failed("b"), failed("c"))
    confirms = []

    class SlowBroker:
        browse, depth = connection.browse, connection.depth

        def send(self, queue, envelope):
            confirms.append(asyncio.get_running_loop().create_future())
            return confirms[-1]

    retrying = asyncio.create_task(PoisonQueue(SlowBroker(), "errors").retry(Selection()))
    await eventually(lambda: len(confirms) == 3)
    confirms[0].set_result(None)
    confirms[1].set_exception(BrokerUnavailableError("No confirm."))
    confirms[2].set_result(None)

    with pytest.raises(BrokerUnavailableError, match="2 were sent back"):
        await retrying
    assert await ids_in(connection, "errors") == ["b"]


async def test_a_mistyped_poison_queue_is_not_taken_for_an_empty_one(connection):
    with pytest.raises(NotFoundError, match="no poison queue 'erors'"):
        await PoisonQueue(connection, "erors").find(Selection())


async def test_each_group_selects_just_its_own_entries(connection, parked):
    foreign = Envelope(b"", {"TimeFailed": "yesterday"})
    await park(connection, failed("c", error=KeyError(1)), failed("a"), failed("b", queue="stock"), foreign)

    groups = (await parked.groups()).groups

    assert [(g.error_type, g.handler, g.count, g.queues) for g in groups] == [
        ("ValueError", "paid", 2, ["orders", "stock"]),
        ("KeyError", "paid", 1, ["orders"]),
        (None, None, 1, []),
    ]
    selections = [Selection(error_type=it.error_type or "", handler=it.handler or "") for it in groups]
    assert [(await parked.find(it)).total for it in selections] == [2, 1, 1]
    assert (await parked.find(Selection(failed_before=datetime(2040, 1, 1, tzinfo=UTC)))).total == 3


async def test_progress_rises_to_the_whole_queue(connection, parked):
    await park(connection, *(failed(str(n), queue="stock" if n % 2 else "gone") for n in range(1200)))
    reports = []

    await parked.retry(Selection(), progress=reports.append)

    assert any(0 < it.done < 600 and it.read < it.total == 1200 for it in reports)
    assert (reports[-1].read, reports[-1].done, reports[-1].kept) == (1200, 600, 600)


@dataclass
class Paid:
    cents: int


async def test_an_edit_keeps_the_id_and_headers_and_is_checked_against_its_class(connection):
    parked = PoisonQueue(connection, "errors", types={"Paid": Paid})
    await park(connection, failed("a", Tenant="north"), failed("b", type_name="Unknown"))

    for name, body in [("a", b'{"cents": "many"}'), ("a", b"{}"), ("b", b"[1]"), ("b", b"\xff")]:
        with pytest.raises(InvalidMessageError):
            await parked.edit_and_retry(name, body)
    assert (await parked.edit_and_retry("a", b'{"cents": 1}', to="gone")).kept
    assert [it.body for it in await waiting_in(connection, "errors")] == [b"{}", b"{}"]
    outcome = await parked.edit_and_retry("a", b'\xef\xbb\xbf{"cents": 5}')

    headers = {"MessageId": "a", "TypeName": "Paid", "Tenant": "north", "DeliveryNoted": "true"}
    headers["ParkedAs"] = f"4934119e {outcome.done[0].entry}"
    assert await waiting_in(connection, "orders") == [Envelope(b'{"cents": 5}', headers)]
    assert await ids_in(connection, "errors") == ["b"]


async def test_an_edit_of_an_id_that_two_entries_share_asks_which(connection, parked):
    await park(connection, failed("a"), failed("a", queue="stock"))

    with pytest.raises(UsageError, match=r"\(orders\), \w+ \(stock\)"):
        await parked.edit_and_retry("a", b"{}")

    assert await ids_in(connection, "errors") == ["a", "a"]


@pytest.mark.parametrize("blank", ["", " "])
def test_a_blank_error_selects_only_entries_that_have_none(blank):
    entries = [Entry.of(failed("a")), Entry.of(Envelope(b"{}", {}))]

    assert list(map(Selection(error=blank).matches, entries)) == [False, True]
