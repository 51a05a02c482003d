from urllib.parse import urlsplit

from servicebus.ports.transport import broker_of
from servicebus.transports import RabbitMqTransport
from tests.core.counting import Open, bus_with, counter
from tests.waiting import eventually


async def test_messaging_metrics_name_the_broker(amqp_url, measured, spans):
    bus = bus_with(counter(), transport=amqp_url, store="memory://")
    async with bus.consuming():
        await bus.send(Open("a"))
        await eventually(lambda: spans.named("process"))

    points = [found[0] for name, found in measured().items() if name.startswith("messaging.")]
    servers = [(it.attributes["server.address"], it.attributes["server.port"]) for it in points]
    assert servers == [(urlsplit(amqp_url).hostname, urlsplit(amqp_url).port)] * 4


def test_of_several_addresses_the_first_is_named():
    transport = RabbitMqTransport("amqps://one.invalid;amqps://two.invalid:1")

    assert broker_of(transport).server == ("one.invalid", 5671)
