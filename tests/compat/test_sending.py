"""What a Python endpoint puts on real RabbitMQ, beside what Node was recorded putting there."""

import asyncio
import json
import re
from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal
from uuid import UUID

import amqp
import pytest

from tests.compat import shop
from tests.compat.recordings import MESSAGES, TOPOLOGY, declare, replay
from tests.compat.shop import listen
from tests.waiting import eventually

IDS = {"MessageId", "RequestMessageId", "StreamId"}
TIMES = {"TimeSent", "TimeProcessed"}
BILLING = [shop.OrderPlaced, shop.ChargeCard, shop.OrderEvent, shop.Failing, shop.GetQuote, shop.Parcel]


@pytest.fixture
async def bus(endpoint, node):
    declare(node, "billing")
    async with endpoint("shop") as bus:
        yield bus


def id_in(name):
    return json.loads(MESSAGES[name]["body"])["CorrelationId"]


async def matches(node, queue, name, *, differing=("Language",), added=(), **instead):
    """Take the queue's next message, and hold it against a recording."""
    ours, theirs = await eventually(lambda: node.basic_get(queue, no_ack=True)), MESSAGES[name] | instead
    assert [ours.delivery_info[key] for key in ("exchange", "routing_key")] == [
        theirs["exchange"],
        theirs["routing_key"],
    ]
    assert (ours.body.decode() if ours.body else "") == theirs["body"]
    # .NET sets a message_id too.
    assert ours.properties.keys() - {"application_headers", "message_id"} == theirs["properties"].keys()
    assert all(ours.properties[key] == it for key, it in theirs["properties"].items() if key != "timestamp")
    assert ours.headers.keys() == {*theirs["headers"], *added}
    for key, recorded in theirs["headers"].items():
        assert recorded["type"] == "longstr"
        assert bytes([len(key)]) + key.encode() + b"S" in ours.raw
        if key in IDS:
            assert str(UUID(ours.headers[key])) == ours.headers[key]
        elif key in TIMES:
            assert re.fullmatch(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}Z", ours.headers[key])
        elif key not in differing:
            assert (key, ours.headers[key]) == (key, recorded["value"])
    return ours.headers


async def test_a_publish(bus, node):
    at = datetime(2026, 1, 2, 3, 4, 5, 678000, tzinfo=UTC)
    tags = {"En-gb": "café", "Snake_key": 1}
    placed = shop.OrderPlaced(id_in("publish"), "o-1", Decimal("42.5"), at, [shop.Line("a-1", 2)], tags)
    await bus.publish(placed, headers={"tenant": "acme"})

    # Python's times have microseconds.
    body = MESSAGES["publish"]["body"].replace(".678Z", ".678000Z")
    assert (await matches(node, "billing", "publish", body=body))["Language"] == "Python"


async def test_a_send(bus, node):
    await bus.send(shop.ChargeCard(id_in("send"), 10), to="billing")

    await matches(node, "billing", "send")


async def test_a_polymorphic_publish(bus, node):
    node.exchange_declare("ShopMessagesOrderShipped", "fanout", durable=True, auto_delete=False)
    node.queue_declare("shipping", durable=True, auto_delete=False)
    node.queue_bind("shipping", "ShopMessagesOrderShipped")
    await bus.publish(shop.OrderShipped(id_in("polymorphic_own_exchange"), "post"))

    own = await matches(node, "shipping", "polymorphic_own_exchange")
    # Our own workers need the one extra header, to know this copy while a deploy adds its handler.
    parents = await matches(node, "billing", "polymorphic_parent_exchange", added={"servicebus.ancestor"})
    assert own["MessageId"] == parents["MessageId"]


@pytest.mark.parametrize("name", ["request", "scatter_request"])
async def test_a_request(bus, node, name):
    question = shop.GetQuote(id_in(name), "a-1")
    asking = asyncio.create_task(
        bus.request(question, to="billing") if name == "request" else bus.gather(question)
    )

    # The source is a queue of this process's own, so that no other on the endpoint takes the reply.
    headers = await matches(node, "billing", name, differing=("Language", "SourceAddress"))
    assert headers["RequestMessageId"] == headers["MessageId"]
    asking.cancel()
    await asyncio.wait([asking])


@pytest.mark.parametrize(("asked", "reply"), [("request", "reply"), ("scatter_request", "scatter_reply_1")])
async def test_a_reply(endpoint, node, asked, reply):
    listen(bus := endpoint("billing"), shop.GetQuote, reply=shop.Quote(id_in(reply), Decimal(10)))
    node.queue_declare("shop", durable=True, auto_delete=False)
    async with bus.consuming():
        replay(node, asked)

        await matches(node, "shop", reply)


async def test_a_routing_slip(bus, node):
    await bus.send(shop.Parcel(id_in("routing_slip_hop_1"), 3), to="billing", then=["shipping", "orders"])

    await matches(node, "billing", "routing_slip_hop_1")


async def test_a_stream_and_its_fault(bus, node):
    def broken():
        yield from ()
        raise OSError("disk full")

    chunks = [shop.FileChunk(id_in("stream_chunk_0"), data) for data in ("hello ", "world")]
    await bus.stream(shop.FileChunk, chunks, to="billing")
    with suppress(OSError):
        await bus.stream(shop.FileChunk, broken(), to="billing")

    names = ("stream_chunk_0", "stream_chunk_1", "stream_end", "stream_fault")
    ids = [(await matches(node, "billing", name))["StreamId"] for name in names]
    assert ids[0] == ids[1] == ids[2] != ids[3]


async def test_an_audit_copy(endpoint, node):
    listen(bus := endpoint("audited", audit_queue="audit"), shop.Audited)
    async with bus.consuming():
        replay(node, "audit_original")

        # Straight to the queue, as the npm client does.
        await matches(node, "audit", "audit", differing=(), exchange="", routing_key="audit")


@pytest.mark.parametrize("first", ["node", "python"])
@pytest.mark.parametrize(
    ("name", "types", "audit"), [("billing", BILLING, None), ("audited", [shop.Audited], "audit")]
)
async def test_the_topologies_can_be_declared_in_either_order(endpoint, node, first, name, types, audit):
    bus = endpoint(name, audit_queue=audit)
    seen = [listen(bus, cls) for cls in types]
    if first == "node":
        declare(node, name)
    async with bus.consuming():
        # The broker closes the channel of a declaration that differs from what it has.
        declare(node, name)
        replay(node, "publish" if name == "billing" else "audit_original")

        await eventually(lambda: seen[0])


@pytest.mark.parametrize(
    ("name", "types", "audit"), [("billing", BILLING, None), ("audited", [shop.Audited], "audit")]
)
async def test_we_make_each_recorded_binding_but_that_of_nodes_retries(endpoint, node, name, types, audit):
    bus = endpoint(name, audit_queue=audit)
    for cls in types:
        listen(bus, cls)
    async with bus.consuming():
        pass

    for step in TOPOLOGY[name]:
        if step["op"] == "queue.bind" and ".Retries" not in step["exchange"]:
            node.basic_publish(amqp.Message(b"{}"), step["exchange"], step["routing_key"])
            assert node.basic_get(step["queue"], no_ack=True), step
