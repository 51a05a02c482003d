"""A partition leaves a broker's old connections dead, and nobody is told."""

import asyncio
from contextlib import suppress

import pytest

from servicebus import BrokerUnavailableError
from servicebus.testing.transport_contract.support import numbered
from servicebus.transports import transport_from_url
from servicebus.transports.rabbitmq.settings import read_settings
from tests.servers.rabbitmq_clients import Relay, consuming
from tests.waiting import eventually

BRIEFLY = "confirm_timeout=1&connect_timeout=1"


@pytest.fixture(params=[("amqp_url", "heartbeat=1"), ("redis_url", "lease=1")], ids=["rabbitmq", "redis"])
def relay(request):
    fixture, option = request.param
    with Relay(f"{request.getfixturevalue(fixture)}?{option}&{BRIEFLY}") as relay:
        yield relay


@pytest.mark.slow
async def test_intake_and_sending_resume(relay):
    async def sent():
        with suppress(BrokerUnavailableError):
            await connection.send("q", numbered(1))
            return True

    async with transport_from_url(relay.url).connect() as connection:
        await connection.declare("q")
        async with consuming(connection, "q") as consumer:
            relay.partition()
            await eventually(lambda: not consumer.active, within=10)
            relay.heal()
            await eventually(sent, within=10)
            assert (await consumer.next()).envelope.body == numbered(1).body


@pytest.mark.slow
async def test_stopping_and_closing_do_not_wait_for_it_to_heal(relay):
    async with asyncio.timeout(20), transport_from_url(relay.url).connect() as connection:
        await connection.declare("q")
        await connection.send("q", numbered(1))
        async with connection.temporary_queue("replies"), consuming(connection, "q") as consumer:
            delivery = await consumer.next()
            relay.partition()
            delivery.ack()
            sending = connection.send("q", numbered(2))
            await consumer.stop()
    with pytest.raises(BrokerUnavailableError):
        await sending


def test_by_default_a_dead_connection_to_rabbitmq_is_replaced_within_half_a_minute():
    settings = read_settings("amqp://localhost", {})

    assert 2 * settings.heartbeat + settings.connect_timeout < 30
    # The broker takes up to three heartbeats to take back what it sent to the dead one.
    assert 3 * settings.heartbeat < 30


async def test_sends_that_rabbitmq_never_confirms_are_not_kept_without_end(amqp_url, monkeypatch):
    monkeypatch.setattr("servicebus.transports.rabbitmq.publishing._MOST_OVERDUE", 50)
    with Relay(f"{amqp_url}?heartbeat=0&confirm_timeout=1") as relay:
        async with transport_from_url(relay.url).connect() as connection:
            await connection.declare("q")
            await connection.send("q", numbered(0))
            relay.silence()
            for _ in range(2):
                sends = [connection.send("q", numbered(number)) for number in range(60)]
                await asyncio.gather(*sends, return_exceptions=True)
            assert relay.connections == 2
