import pytest

from servicebus import Bus
from servicebus.ports.transport import broker_of
from servicebus.transports import InMemoryTransport, transport_from_url
from tests.core.counting import Open


class Carrier:
    """A user's own transport, which states no name and hands all that it lacks to a shipped one."""

    networked = False

    def __init__(self):
        self.inner = InMemoryTransport()

    def __getattr__(self, name):
        return getattr(self.inner, name)

    def __repr__(self):
        return "Carrier()"

    def connect(self):
        return self.inner.connect()


class Tuned(InMemoryTransport):
    pass


@pytest.mark.parametrize(
    ("url", "system", "server"),
    [
        ("memory://", "memory", ()),
        ("sqlite:///bus.db", "sqlite", ()),
        ("amqp://broker.invalid", "rabbitmq", ("broker.invalid", 5672)),
        ("redis://broker.invalid", "redis", ("broker.invalid", 6379)),
    ],
)
def test_a_shipped_transport_states_its_name_and_server(url, system, server):
    broker = broker_of(transport_from_url(url))

    assert (broker.system, broker.server) == (system, server)


@pytest.mark.parametrize(("transport", "system"), [(Carrier, "Carrier"), (Tuned, "memory")])
async def test_a_users_transport_goes_by_its_class_unless_it_extends_a_shipped_one(
    transport, system, measured
):
    async with Bus("shop", transport=transport(), store="memory://") as bus:
        await bus.publish(Open("a"))

    assert {it.attributes["messaging.system"] for found in measured().values() for it in found} == {system}


@pytest.mark.parametrize("url", ["sqlite:///bus", "amqp://broker.invalid/", "redis://broker.invalid/"])
def test_transports_share_a_broker_only_if_they_lead_to_the_same_queues(url):
    one, again, other = (broker_of(transport_from_url(url + place)) for place in "112")

    assert one == again != other


def test_transports_that_only_print_alike_share_no_broker():
    one, other = Carrier(), Carrier()

    assert broker_of(one) == broker_of(one) != broker_of(other)
