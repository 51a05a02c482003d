"""What other programs see on the broker, and what we make of their messages."""

import asyncio
import struct
import time
import uuid
import zlib
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import amqp
import pytest

from servicebus.errors import ConfigurationError, MessageRefusedError, QueueNotFoundError
from servicebus.messages.envelope import Envelope
from servicebus.transports.rabbitmq import RabbitMqTransport, delays, properties
from tests.servers.rabbitmq_clients import consuming, plain_channel
from tests.waiting import eventually

HELLO = Envelope(b"{}", {"MessageId": "m-1"})


@pytest.fixture
def other(amqp_url):
    with plain_channel(amqp_url) as channel:
        yield channel


@pytest.fixture
async def connection(amqp_url):
    async with RabbitMqTransport(amqp_url).connect() as connection:
        await connection.declare("orders", subscriptions=["Shop.Placed"], error_queue="errors")
        yield connection


class RawMessage(amqp.Message):
    def __init__(self, body, raw_properties):
        super().__init__(body)
        self._serialize_properties = lambda: raw_properties


def with_table(fields):
    return struct.pack(">HI", 0x2000, len(fields)) + fields


def nested(levels):
    value = b"V"
    for _ in range(levels):
        value = b"A" + struct.pack(">I", len(value)) + value
    return value


async def test_serviceconnect_can_declare_the_same_topology(connection, other):
    other.exchange_declare("ShopPlaced", "fanout", passive=True)
    other.exchange_declare("ShopPlaced", "fanout", durable=True, auto_delete=False)
    other.exchange_declare("errors", "direct", durable=False, auto_delete=False)
    for queue in ("orders", "errors"):
        other.queue_declare(queue, durable=True, auto_delete=False)
    other.basic_publish(amqp.Message(b"failed"), "errors", "")
    async with connection.browse("errors") as waiting:
        assert [(d.envelope.body, d.published) async for d in waiting] == [(b"failed", False)]
    with pytest.raises(QueueNotFoundError):
        await connection.depth("orders.Retries")


async def test_a_message_has_the_properties_that_serviceconnect_expects(connection, other):
    await connection.send("orders", HELLO.with_headers({"RetryCount": 2}))
    found = other.basic_get("orders").properties
    assert abs(found.pop("timestamp") - time.time()) < 60
    assert found == {
        "content_type": "application/json",
        "content_encoding": "identity",
        "delivery_mode": 2,
        "message_id": "m-1",
        "application_headers": {"MessageId": "m-1", "RetryCount": 2, "ConsumerType": "RabbitMQ"},
    }


@pytest.mark.parametrize("count", [2, "2"])
def test_the_retry_count_is_an_int32(count):
    assert b"RetryCountI\0\0\0\2" in properties.encode(HELLO.with_headers({"RetryCount": count}))


async def test_a_queue_with_other_arguments_is_used_as_it_is(connection, other):
    other.queue_declare("theirs", durable=True, auto_delete=False, arguments={"x-max-length": 5})
    other.exchange_declare("their-errors", "direct", durable=True, auto_delete=False)
    await connection.declare("theirs", subscriptions=["Shop.Paid"], error_queue="their-errors")
    await connection.publish("Shop.Paid", HELLO)
    assert other.basic_get("theirs").body == HELLO.body


async def test_a_type_whose_exchange_is_something_else_is_refused(connection):
    with pytest.raises(MessageRefusedError, match="exchange 'errors'"):
        await connection.publish("errors", HELLO)
    with pytest.raises(ConfigurationError, match="exchange 'errors'"):
        await connection.declare("orders", subscriptions=["errors"])


async def test_a_retry_from_node_is_not_taken_for_a_publish(connection, other):
    other.exchange_declare("orders.Retries.DeadLetter", "direct")
    other.queue_bind("orders", "orders.Retries.DeadLetter", "orders.Retries")
    other.basic_publish(amqp.Message(b"{}"), "orders.Retries.DeadLetter", "orders.Retries")
    async with consuming(connection, "orders") as consumer:
        assert not (await consumer.next()).published


async def test_the_message_id_property_stands_in_for_the_header(connection, other):
    sent = amqp.Message(b"{}", message_id="m-7", priority=1, correlation_id=b"\xff", reply_to="r")
    other.basic_publish(sent, "", "orders")
    async with consuming(connection, "orders") as consumer:
        assert (await consumer.next()).envelope == Envelope(b"{}", {"MessageId": "m-7"}, None, None)


@pytest.mark.parametrize("compression", ["application/x-gzip", "unheard-of"])
async def test_a_body_is_never_inflated_or_decoded(connection, other, compression):
    body, headers = zlib.compress(bytes(1_000_000)), {"compression": compression}
    other.basic_publish(
        amqp.Message(body, application_headers=headers, content_encoding="latin-1"), "", "orders"
    )
    async with consuming(connection, "orders") as consumer:
        assert (await consumer.next()).envelope == Envelope(body, headers, None, "latin-1")


@pytest.mark.parametrize(
    "field",
    [b"\4WhenT" + b"\x7f" * 8, b"\2\xff\xfeS\0\0\0\0", b"\4Deep" + nested(600), b"\4Deep" + nested(3000)],
    ids=["timestamp out of range", "name not UTF-8", "too deep to write", "too deep to read"],
)
async def test_an_unreadable_header_spares_the_rest_and_the_connection(connection, other, field):
    other.basic_publish(RawMessage(b"odd", with_table(field + b"\4KeptS\0\0\0\3yes")), "", "orders")
    await connection.send("orders", HELLO)
    async with consuming(connection, "orders") as consumer:
        odd, good = await consumer.next(), await consumer.next()
        assert (odd.envelope.body, odd.envelope.headers["Kept"]) == (b"odd", "yes")
        assert "cannot be read" in odd.envelope.headers["UnreadableProperties"]
        assert (good.envelope, good.redelivered) == (HELLO, False)
        await connection.send("errors", odd.envelope)


async def test_whatever_is_received_can_be_sent_again(connection, other):
    headers = {
        "bytes": b"\xff",
        "float": 1.5,
        "big": -(2**63),
        "decimal": Decimal("-12.50"),
        "time": datetime(2026, 1, 2, tzinfo=UTC).replace(tzinfo=None),
        "nothing": None,
        "table": {b"\xff": [1, True, {"a": None}]},
        "MessageId": "é" * 200,
    }
    other.basic_publish(amqp.Message(b"1", application_headers={**headers, "CC": ["errors"]}), "", "orders")
    small = b"\1ab\xff\1bB\xff\1cs\xff\xff\1du\xff\xff\1ei\xff\xff\xff\xff\1ff\x3f\x80\0\0\1gx\0\0\0\1\0"
    other.basic_publish(RawMessage(b"2", with_table(small)), "", "orders")
    numbers = {"a": -1, "b": 255, "c": -1, "d": 65535, "e": 2**32 - 1, "f": 1.0, "g": b"\0"}
    async with consuming(connection, "orders") as consumer:
        first, second = await consumer.next(), await consumer.next()
        assert (first.envelope.headers, second.envelope.headers) == (headers, numbers)
        await connection.send("orders", first.envelope)
        await connection.send("orders", second.envelope)
        assert (await consumer.next()).envelope == first.envelope
        assert (await consumer.next()).envelope.headers == {**numbers, "g": "\0"}
    assert await connection.depth("errors") == 1


@pytest.mark.parametrize(
    ("queue", "envelope", "reason"),
    [
        ("orders", Envelope(b"", {"Id": uuid.UUID(int=1)}), "'Id' holds a UUID"),
        ("orders", Envelope(b"", {"Count": 2**64}), "'Count'"),
        ("orders", Envelope(b"", {"n" * 256: ""}), "255 bytes"),
        ("orders", Envelope(b"", {"Trace": "x" * 140_000}), "headers take 140,"),
        ("orders", Envelope(b"", {"CC": "ann@example.com"}), "named CC"),
        ("orders", Envelope(bytes(17 * 2**20), {}), "larger than"),
        ("q" * 256, HELLO, "255 bytes"),
    ],
    ids=["UUID", "huge number", "long name", "huge headers", "CC", "huge body", "long queue"],
)
async def test_a_message_that_cannot_travel_fails_alone(connection, queue, envelope, reason):
    await connection.send("orders", HELLO)
    sends = [connection.send("orders", HELLO) for _ in range(20)]
    refused = connection.send(queue, envelope)
    sends += [connection.send("orders", HELLO) for _ in range(20)]
    await asyncio.gather(*sends)
    with pytest.raises(MessageRefusedError, match=reason):
        await refused
    assert await connection.depth("orders") == 41


async def test_each_of_many_sends_gets_its_own_verdict(connection, other):
    full = {"x-max-length": 0, "x-overflow": "reject-publish"}
    other.queue_declare("full", durable=True, auto_delete=False, arguments=full)
    expected = {"orders": type(None), "full": MessageRefusedError, "missing": QueueNotFoundError}
    queues = [*expected] * 300
    verdicts = await asyncio.gather(*[connection.send(q, HELLO) for q in queues], return_exceptions=True)
    assert [type(verdict) for verdict in verdicts] == [expected[queue] for queue in queues]


async def test_acks_out_of_order_remove_just_those_messages(connection):
    await asyncio.gather(*[connection.send("orders", Envelope(b"%d" % n, {})) for n in range(10)])
    async with consuming(connection, "orders") as consumer:
        held = [await consumer.next() for _ in range(10)]
        for batch in ([1, 0, 4, 9], [2, 6], [3]):
            for index in batch:
                held[index].ack()
            await connection.depth("orders")
        assert held[5].held
    async with connection.browse("orders") as waiting:
        assert [d.envelope.body async for d in waiting] == [b"5", b"7", b"8"]


async def test_a_quorum_queue_never_drops_a_message_for_being_redelivered(amqp_url):
    async with RabbitMqTransport(amqp_url, queue_type="quorum").connect() as connection:
        await connection.declare("orders")
        await connection.send("orders", HELLO)
        for _ in range(25):
            async with consuming(connection, "orders") as consumer:
                assert (await consumer.next()).envelope == HELLO


@pytest.mark.parametrize("queue_type", ["classic", "quorum"])
async def test_a_long_queue_is_browsed_in_order_again_and_again(amqp_url, queue_type):
    bodies = [b"%d" % number for number in range(2500)]
    async with RabbitMqTransport(
        amqp_url, queue_type=queue_type, delivery_limit="lifted"
    ).connect() as connection:
        await connection.declare("errors")
        await asyncio.gather(*[connection.send("errors", Envelope(body, {})) for body in bodies])
        for _ in range(2):
            await eventually(lambda: has_depth(connection, "errors", len(bodies)))
            async with connection.browse("errors") as waiting:
                assert [d.envelope.body async for d in waiting] == bodies


async def test_browsing_ends_when_others_have_taken_the_rest(connection, other):
    await asyncio.gather(*[connection.send("orders", HELLO) for _ in range(3)])
    async with connection.browse("orders") as waiting:
        other.basic_get("orders")
        assert len([delivery async for delivery in waiting]) == 2


async def test_a_delayed_message_reaches_only_its_own_queue(connection):
    await connection.declare("eu.orders")
    await connection.send("orders", HELLO, delay=timedelta(days=3))
    started = time.monotonic()
    await connection.send("eu.orders", HELLO, delay=timedelta(milliseconds=150))
    await eventually(lambda: connection.depth("eu.orders"))
    assert time.monotonic() - started >= 0.15
    assert await connection.depth("orders") == 0


async def test_delayed_messages_for_a_deleted_queue_are_kept_and_jam_nothing(connection, other):
    await connection.declare("retired")
    await connection.send("retired", HELLO, delay=timedelta(hours=1))
    other.queue_delete("retired")
    delay = timedelta(milliseconds=10)
    await asyncio.gather(*[connection.send("retired", HELLO, delay=delay) for _ in range(100)])
    await connection.send("orders", HELLO, delay=delay)
    await eventually(lambda: connection.depth("orders"))
    await eventually(lambda: has_depth(connection, delays.UNDELIVERABLE, 100))


async def has_depth(connection, queue, expected):
    return await connection.depth(queue) == expected


async def test_a_copy_for_a_base_class_says_so_to_a_worker_that_has_not_subscribed_to_it(
    amqp_url, connection
):
    headers = {"TypeName": "Shop.Placed", "MessageType": "Publish"}
    async with RabbitMqTransport(amqp_url).connect() as newer:
        await newer.declare("orders", subscriptions=["Shop.Event"])
        await newer.publish("Shop.Event", Envelope(b"{}", headers | {"PublishedAs": "Shop.Event"}))

    async with consuming(connection, "orders") as consumer:
        assert (await consumer.next()).envelope.headers == headers | {"PublishedAs": "ShopEvent"}
