"""A parked message is found from the sagas that it has to do with, and by its id."""

from dataclasses import dataclass
from datetime import UTC, datetime

import pytest

from servicebus import Bus
from servicebus.dsl import define_saga
from servicebus.messages.envelope import Envelope
from servicebus.operations.connections import Connections
from servicebus.operations.parked import PoisonQueues
from servicebus.operations.poison_entries import Selection
from servicebus.operations.poison_sagas import RelatedSaga
from servicebus.pipeline.poison import Failure, poison_copy
from tests.operations.parking import park

ADDRESS = "saga:i-1:orders.Order:42"


@dataclass
class Paid:
    order_id: str
    cents: int


def parked(id, type_name, queue, body, handler=None, key=None, **headers):
    envelope = Envelope(body, {"MessageId": id, "TypeName": type_name, **headers})
    failure = Failure(ValueError("no"), handler, key)
    return poison_copy(envelope, failure, queue=queue, attempts=1, now=datetime(2030, 1, 2, tzinfo=UTC))


@pytest.fixture(params=["order_id", lambda message: message.order_id], ids=["field", "function"])
async def site(request, tmp_path):
    bus = Bus("orders", transport=f"sqlite:///{tmp_path}/bus.db", store=f"sqlite:///{tmp_path}/bus.db")
    bus.include(define_saga("Order").state({}).correlate(request.param).on(Paid, lambda *_: []).build())
    connections = Connections([bus])
    async with bus.transport.connect() as connection:
        yield connection, PoisonQueues(connections)
    await connections.aclose()


async def test_a_key_finds_what_its_saga_sent_was_sent_and_could_not_read(site):
    connection, queues = site
    await park(
        connection,
        parked("request", "Charge", "payments", b"{}", "charge", RequestMessageId=ADDRESS),
        parked("reply", "Charged", "orders", b"not JSON", ResponseMessageId=ADDRESS),
        parked("command", "Charge", "payments", b'{"order_id": "42"}', "charge", SourceAddress="orders"),
        parked("unreadable", "Paid", "orders", b'{"OrderId": 42, "cents": "many"}'),
        parked("another order's", "Paid", "orders", b'{"order_id": "43", "cents": 42}'),
        parked("another service's", "Charge", "payments", b'{"order_id": "42"}', SourceAddress="web"),
        parked("a plain handler's", "Paid", "orders", b'{"order_id": "42", "cents": 1}', "thank"),
    )

    page = await queues.find(Selection(related_key="42"), limit=50)

    assert {it.message_id: it.sagas for it in page.entries} == {
        "request": (RelatedSaga("orders.Order", "42", "sent_by", "i-1"),),
        "reply": (RelatedSaga("orders.Order", "42", "addressed_to", "i-1"),),
        "command": (RelatedSaga("orders.Order", "42", "names_key"),),
        "unreadable": (RelatedSaga("orders.Order", "42", "names_key"),),
    }
    assert (await queues.find(Selection(saga_key="42"), limit=50)).entries == []
    assert (await queues.show("reply")).sagas == (RelatedSaga("orders.Order", "42", "addressed_to", "i-1"),)


async def test_ids_find_each_subscribers_entry_until_it_leaves(site):
    connection, queues = site
    copies = (parked("a", "Paid", queue, b"{}") for queue in ("orders", "stock"))
    await park(connection, *copies, parked("b", "Paid", "orders", b"{}", "paid", key="a"))

    found = (await queues.with_ids({"a", "unknown"})).entries
    assert [(it.message_id, it.queue) for it in found] == [("a", "orders"), ("a", "stock")]

    await queues.retry_one(found[0].entry, None, "ops")
    assert (await queues.with_ids({"a"})).entries == found[1:]
