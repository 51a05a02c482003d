"""Several workers make the same queues at once, when services are first deployed.

The races are narrow, so the tests force the order of events, or give RabbitMQ's answer in its place.
"""

from datetime import timedelta

import amqp
import pytest
from amqp.exceptions import InternalError, NotFound

from servicebus.errors import BrokerUnavailableError
from servicebus.messages.envelope import Envelope
from servicebus.transports.rabbitmq import RabbitMqTransport, canary, ladder, topology
from servicebus.transports.rabbitmq import consuming as consuming_module
from servicebus.transports.rabbitmq.connection import Channel
from tests.servers.rabbitmq_clients import Relay, consuming, plain_channel

HELLO = Envelope(b"{}", {"MessageId": "m-1"})


def node_down(queue):
    return NotFound(f"NOT_FOUND - home node 'rabbit@host' of durable queue '{queue}' is down or inaccessible")


def misanswer(monkeypatch, method, error, *, times=1):
    """Each queue gets the error first, for each kind of request. Returns the requests that got it."""
    real, refused = getattr(Channel, method), []

    def answer(channel, queue, *arguments, **options):
        request = (queue, options.get("passive", False))
        if refused.count(request) < times:
            refused.append(request)
            raise error(queue)
        return real(channel, queue, *arguments, **options)

    monkeypatch.setattr(Channel, method, answer)
    return refused


async def test_a_worker_starts_though_another_makes_each_queue_just_as_it_asks(amqp_url, monkeypatch):
    refused = misanswer(monkeypatch, "queue_declare", node_down)
    async with RabbitMqTransport(amqp_url).connect() as connection:
        await connection.declare("orders", error_queue="errors")
        await connection._check_for_worker("orders")
        await connection.send("orders", HELLO, delay=timedelta(milliseconds=10))
        async with consuming(connection, "orders") as consumer:
            assert (await consumer.next()).envelope == HELLO
    assert {("servicebus.delay.v2.256s", True), ("servicebus.delay.v2.256s", False)} < set(refused)


async def test_a_worker_waits_for_a_new_queue_to_start(amqp_url, monkeypatch):
    async with RabbitMqTransport(amqp_url, queue_type="quorum").connect() as connection:
        await connection.declare("orders")
        await connection.send("orders", HELLO)
        refused = misanswer(monkeypatch, "basic_consume", lambda _: InternalError("INTERNAL_ERROR"), times=2)
        async with consuming(connection, "orders") as consumer:
            assert (await consumer.next()).envelope == HELLO
    assert len(refused) == 2


async def test_a_queue_whose_node_stays_down_is_reported(amqp_url, monkeypatch):
    monkeypatch.setattr(consuming_module, "_QUEUE_STARTS_WITHIN", 0.2)
    misanswer(monkeypatch, "queue_declare", node_down, times=100)
    misanswer(monkeypatch, "basic_consume", node_down, times=100)
    async with RabbitMqTransport(amqp_url).connect() as connection:
        with pytest.raises(BrokerUnavailableError, match="'orders' is down"):
            await connection.declare("orders")
        with pytest.raises(BrokerUnavailableError, match="'orders' is out of reach"):
            async with consuming(connection, "orders"):
                pass


async def test_a_delay_queue_that_another_worker_just_made_is_not_trusted_at_once(amqp_url, monkeypatch):
    monkeypatch.setattr(ladder, "_INFANCY", 60)
    with Relay(amqp_url) as relay:
        async with (
            RabbitMqTransport(amqp_url).connect() as first,
            RabbitMqTransport(relay.url).connect() as second,
        ):
            for connection in (first, second):
                await connection.declare("orders")
                await connection._check_for_worker("orders")
            async with consuming(first, "orders") as consumer:
                sending = second.send("orders", HELLO, delay=timedelta(milliseconds=100))
                await consumer.next()
                relay.cut()
                with pytest.raises(BrokerUnavailableError):
                    await sending


async def test_a_canary_that_another_worker_is_placing_is_not_taken_for_dropped(amqp_url, monkeypatch):
    has_exchange = topology.has_exchange

    def once_the_other_has_placed_it(broker, name):
        with plain_channel(amqp_url) as other:
            other.queue_declare(name, durable=True, auto_delete=False, arguments={"x-queue-type": "classic"})
            other.basic_publish(amqp.Message(b"{}"), routing_key=name)
            other.exchange_declare(name, "fanout", durable=True, auto_delete=False)
        return has_exchange(broker, name)

    monkeypatch.setattr(topology, "has_exchange", once_the_other_has_placed_it)
    async with RabbitMqTransport(amqp_url).connect() as connection:
        assert await connection._publishing.call(canary.look) == "well"
