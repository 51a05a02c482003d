import asyncio
import json
import shlex
import sys
from dataclasses import dataclass
from datetime import timedelta
from types import SimpleNamespace

import pytest

from servicebus import Bus, RetryPolicy, message
from servicebus.errors import QueueNotFoundError
from servicebus.messages.envelope import Envelope
from servicebus.transports import InMemoryTransport, transport_from_url
from tests.waiting import eventually

UNSUBSCRIBE = ("endpoints", "unsubscribe")


@message("Shop.Placed")
@dataclass
class Placed:
    pass


@pytest.fixture(params=["sqlite", "postgres_url", "redis_url", "amqp_url"])
def url(request, tmp_path):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/queues.db"
    return request.getfixturevalue(request.param)


@pytest.fixture
def with_bus(monkeypatch):
    """Gives the option for a bus `orders` that handles `Placed`."""

    def option(transport):
        bus = Bus("orders", transport=transport, store="memory://")

        @bus.handler
        async def placed(message: Placed, context) -> None: ...

        monkeypatch.setitem(sys.modules, "subscriber", SimpleNamespace(bus=bus))
        return "--bus", "subscriber:bus"

    return option


async def subscribe(transport):
    async with transport.connect() as connection:
        for queue in ("orders", "billing"):
            await connection.declare(queue, subscriptions=["Shop.Placed", "Paid"])


async def depths_after_publishing(transport, type_name):
    async with transport.connect() as connection:
        await connection.publish(type_name, Envelope(b"{}", {}))
        return [await connection.depth(queue) for queue in ("orders", "billing")]


@pytest.fixture
def publish(url):
    transport = transport_from_url(url)
    asyncio.run(subscribe(transport))
    return lambda type_name: asyncio.run(depths_after_publishing(transport, type_name))


def test_one_subscription_goes_and_all_else_stays(cli, url, publish):
    assert publish("Shop.Placed") == [1, 1]

    result = cli(*UNSUBSCRIBE, "orders", "Shop.Placed", "--transport", url)

    assert result.returncode == 0
    assert ("does not say whether" if "amqp" in url else "Unsubscribed 'orders' from") in result.stdout
    assert publish("Shop.Placed") == [1, 2]
    assert publish("Paid") == [2, 3]

    again = cli(*UNSUBSCRIBE, "orders", "Shop.Placed", "--transport", url, "--json")
    code, removed = (0, None) if "amqp" in url else (5, False)
    assert again.returncode == code
    assert json.loads(again.stdout) == {"endpoint": "orders", "type": "Shop.Placed", "removed": removed}

    asyncio.run(subscribe(transport_from_url(url)))
    assert publish("Shop.Placed") == [3, 4]


def test_it_says_what_is_missing(cli, url, publish):
    for _ in range(2):  # The first try made neither.
        queue = cli(*UNSUBSCRIBE, "odrers", "Paid", "--transport", url)
        assert (queue.returncode, queue.stdout) == (5, "")
        assert "Queue 'odrers' does not exist" in queue.stderr

        subscription = cli(*UNSUBSCRIBE, "orders", "orders", "--transport", url)
        assert (subscription.returncode, subscription.stdout) == (5, "")
        assert "has no subscription to 'orders'" in subscription.stderr
    assert publish("Paid") == [1, 1]


def test_a_type_that_the_bus_handles_is_refused_for_its_endpoint_only(cli, url, publish, with_bus):
    bus = with_bus(url)

    refused = cli(*UNSUBSCRIBE, "orders", "Shop.Placed", *bus)
    assert refused.returncode == 2
    assert "still handles 'Shop.Placed'" in refused.stderr
    assert cli(*UNSUBSCRIBE, "orders", "ShopPlaced", *bus).returncode == (2 if "amqp" in url else 5)
    assert cli(*UNSUBSCRIBE, "billing", "Shop.Placed", *bus).returncode == 0
    assert cli(*UNSUBSCRIBE, "orders", "Paid", *bus).returncode == 0

    assert publish("Shop.Placed") == [1, 0]
    assert publish("Paid") == [1, 1]


def test_the_command_in_a_parked_events_reason_works(cli, url, publish):
    async def park():
        retry = RetryPolicy(wait_for_saga=timedelta(milliseconds=1))
        bus = Bus("orders", transport=url, store="memory://", retry=retry)

        @bus.handler
        async def placed(message: Placed, context) -> None: ...

        async with bus.consuming(), bus.transport.connect() as connection:
            await eventually(lambda: connection.depth("errors"))

    assert cli("send", "Paid", "{}", "--publish", "--transport", url).returncode == 0
    asyncio.run(park())
    [entry] = cli.json("errors", "list", "--transport", url)["entries"]

    assert cli(*shlex.split(entry["reason"].split("`")[1])[1:], "--transport", url).returncode == 0
    assert publish("Paid") == [0, 2]


def test_on_a_transport_of_the_users_it_says_what_to_do(cli, with_bus):
    class Pigeons:
        networked = True
        connect = InMemoryTransport().connect

    result = cli(*UNSUBSCRIBE, "orders", "Paid", *with_bus(Pigeons()))

    assert result.returncode == 3
    assert "Pigeons" in result.stderr
    assert "with that broker's own tools" in result.stderr


@pytest.mark.parametrize("name", ["", " ", "a\nb", "\udcff"], ids=ascii)
def test_a_name_that_cannot_be_one_is_refused(cli, name):
    assert cli(*UNSUBSCRIBE, name, "Paid").returncode == cli(*UNSUBSCRIBE, "orders", name).returncode == 2


def test_it_makes_no_database(cli, tmp_path):
    assert cli(*UNSUBSCRIBE, "orders", "Paid").returncode == 3
    assert list(tmp_path.iterdir()) == []


async def test_the_memory_transport_unsubscribes_too():
    transport = InMemoryTransport(create_queues=True)
    await subscribe(transport)
    await depths_after_publishing(transport, "Paid")

    assert [await transport._unsubscribe("orders", "Paid") for _ in range(2)] == [True, False]

    assert await depths_after_publishing(transport, "Paid") == [1, 2]
    assert await depths_after_publishing(transport, "Shop.Placed") == [2, 3]
    with pytest.raises(QueueNotFoundError):
        await transport._unsubscribe("odrers", "Paid")
