"""The poison queue on each real transport."""

import asyncio
import signal
import sys

import pytest

from servicebus.errors import ConfigurationError
from servicebus.operations.poison_index import PoisonIndex
from servicebus.operations.poison_queue import PoisonQueue, Selection
from servicebus.transports import transport_from_url
from tests.operations.parking import failed, park, waiting_in
from tests.servers.rabbitmq import USER
from tests.servers.rabbitmq_clients import plain_channel
from tests.waiting import eventually

pytestmark = pytest.mark.slow

IDS = [str(number) for number in range(1600)]
DIES_WHILE_RETRYING = """
import asyncio, os, signal, sys
from servicebus.operations.poison_queue import PoisonQueue, Selection
from servicebus.transports import transport_from_url, turns

turns.LEASE_SECONDS = 1

def die(progress):
    if progress.read >= 750:  # One batch is confirmed, and the next is on its way.
        os.kill(os.getpid(), signal.SIGKILL)

async def main():
    async with transport_from_url(sys.argv[1]).connect() as connection:
        await PoisonQueue(connection, "errors").retry(Selection(), progress=die)

asyncio.run(main())
"""


@pytest.fixture(params=["sqlite", "postgres", "redis", "classic", "quorum"])
def url(request, tmp_path):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/bus.db"
    if request.param in ("postgres", "redis"):
        return request.getfixturevalue(f"{request.param}_url")
    return f"{request.getfixturevalue('amqp_url')}?queue_type={request.param}&delivery_limit=lifted"


@pytest.fixture
async def connection(url):
    async with transport_from_url(url).connect() as connection:
        await park(connection, *map(failed, IDS))
        yield connection


def ids(listing):
    return [entry.message_id for entry in listing.entries]


async def test_a_retry_that_is_killed_loses_nothing(url, connection):
    process = await asyncio.create_subprocess_exec(sys.executable, "-c", DIES_WHILE_RETRYING, url)
    assert await process.wait() == -signal.SIGKILL

    async def all_are_back():
        return await connection.depth("errors") >= len(IDS) - 750

    await eventually(all_are_back)
    assert 0 < await connection.depth("orders") < len(IDS)
    await PoisonQueue(connection, "errors").retry(Selection())

    assert {it.message_id for it in await waiting_in(connection, "orders")} == set(IDS)
    assert await waiting_in(connection, "errors") == []


async def test_readers_at_the_same_moment_each_see_the_whole_queue_in_order(url, connection):
    async with transport_from_url(url).connect() as other, PoisonIndex(other, "errors") as dashboard:
        command = PoisonQueue(connection, "errors")

        listings = await asyncio.gather(*(it.find(Selection()) for it in (dashboard, command) * 2))

        assert list(map(ids, listings)) == [IDS] * 4
        assert await connection.depth("errors") == len(IDS)


async def test_stopping_at_one_entry_keeps_the_order_and_the_names_of_the_rest(connection):
    parked = PoisonQueue(connection, "errors")
    before = (await parked.find(Selection())).entries

    await parked.show(before[2].entry)
    await parked.edit_and_retry(before[0].entry, b"{}")

    assert (await parked.find(Selection())).entries == before[1:]
    async with connection.browse("orders") as deliveries:
        assert [(it.envelope.message_id, it.redelivered) async for it in deliveries] == [("0", False)]


async def test_a_queue_that_reading_would_drain_is_not_read(amqp_url):
    with plain_channel(amqp_url) as other:
        other.queue_declare("errors", durable=True, auto_delete=False, arguments={"x-queue-type": "quorum"})
    async with transport_from_url(amqp_url).connect() as connection:
        await park(connection, failed("a"))
        for _ in range(25):
            with pytest.raises(ConfigurationError, match="after 20 redeliveries"):
                await PoisonQueue(connection, "errors").find(Selection())

    async with transport_from_url(f"{amqp_url}?delivery_limit=lifted").connect() as connection:
        assert ids(await PoisonQueue(connection, "errors").find(Selection())) == ["a"]


async def test_a_limit_that_a_policy_sets_drops_nothing_however_often_it_is_asked(rabbitmq, amqp_url):
    policy = f"policies/{amqp_url.rpartition('/')[2]}/limit"
    rabbitmq.api("PUT", policy, {"pattern": ".*", "definition": {"delivery-limit": 1}, "apply-to": "queues"})
    async with transport_from_url(f"{amqp_url}?queue_type=quorum").connect() as connection:
        await park(connection, failed("a"))
        async with PoisonIndex(connection, "errors") as dashboard:
            for _ in range(4):
                dashboard.invalidate()
                with pytest.raises(ConfigurationError, match="effective_policy_definition"):
                    await dashboard.groups()

    async with transport_from_url(f"{amqp_url}?delivery_limit=lifted").connect() as connection:
        assert ids(await PoisonQueue(connection, "errors").find(Selection())) == ["a"]


async def test_a_declared_limit_is_not_lifted_by_saying_so(amqp_url):
    with plain_channel(amqp_url) as other:
        arguments = {"x-queue-type": "quorum", "x-delivery-limit": 2}
        other.queue_declare("errors", durable=True, auto_delete=False, arguments=arguments)
    async with transport_from_url(f"{amqp_url}?delivery_limit=lifted").connect() as connection:
        with pytest.raises(ConfigurationError, match="No policy lifts"):
            await PoisonQueue(connection, "errors").find(Selection())


async def test_a_user_who_cannot_see_a_queues_type_must_vouch_for_it(rabbitmq, amqp_url):
    async with transport_from_url(amqp_url).connect() as connection:
        await park(connection, failed("a"))
    rights = {"configure": "^$", "write": ".*", "read": ".*"}
    rabbitmq.api("PUT", f"permissions/{amqp_url.rpartition('/')[2]}/{USER}", rights)

    async with transport_from_url(amqp_url).connect() as connection:
        with pytest.raises(ConfigurationError, match="cannot see how"):
            await PoisonQueue(connection, "errors").find(Selection())
    async with transport_from_url(f"{amqp_url}?delivery_limit=lifted").connect() as connection:
        assert ids(await PoisonQueue(connection, "errors").find(Selection())) == ["a"]
