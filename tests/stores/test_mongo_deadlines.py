"""Connections to MongoDB that go silent."""

import asyncio
from contextlib import suppress
from datetime import timedelta

import pytest

from servicebus import RetryPolicy, StoreUnavailableError
from servicebus.stores import MongoSagaStore
from servicebus.testing.store_contract.documents import ORDER, record
from servicebus.transports import InMemoryTransport
from tests.servers.mongodb import ReplicaSet, fresh_name
from tests.servers.rabbitmq_clients import Relay
from tests.transactional.ledger import Post, entries, ledger, write
from tests.waiting import eventually

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def member(mongodb):
    with ReplicaSet(1) as servers:
        yield servers.members[0]


@pytest.fixture
def url(member):
    url = f"mongodb://{member.address}/{fresh_name()}?directConnection=true&heartbeatFrequencyMS=500"
    entries(url, create=True)
    yield url
    # A transaction that was left in silence would hold its locks for a minute.
    member.command("killAllSessions", [])


async def test_handlers_whose_connections_die_in_a_statement_run_again(url):
    arrived, dead = [], asyncio.Event()

    async def read_into_silence(message, context):
        arrived.append(message.name)
        await dead.wait()
        session = context.transaction
        await session.client.get_default_database().entries.find_one(session=session)

    with Relay(url) as relay:
        store = MongoSagaStore(relay.url, timeout=timedelta(seconds=1))
        bus, _ = ledger(
            read_into_silence, transport=InMemoryTransport(), store=store, retry=RetryPolicy(attempts=1)
        )
        async with bus.consuming():
            for name in "abcdefg":
                await bus.send(Post(name))
            await eventually(lambda: len(arrived) == 7)
            relay.partition()
            relay.heal()
            dead.set()

            await eventually(lambda: entries(url) == list("abcdefg"), within=15)


async def test_a_call_does_not_queue_behind_connections_that_a_partition_left_half_open(url):
    with Relay(url) as relay:
        # With the monitor and the deadlines out of reach, nothing ends the dead connections.
        store = MongoSagaStore(relay.url.replace("MS=500", "MS=600000"), timeout=timedelta(seconds=60))
        async with store:
            ask = store._connector.current().server_time
            before = len(relay._peers)
            relay.partition()
            calls = [asyncio.create_task(ask()) for _ in range(12)]
            try:
                await eventually(lambda: len(relay._dead) >= before + 8, within=10)
                relay.heal()
                assert await asyncio.wait_for(ask(), 10)
            finally:
                relay.heal()
                for call in calls:
                    call.cancel()
                await asyncio.gather(*calls, return_exceptions=True)


async def test_rolling_back_and_closing_do_not_wait_for_a_silent_server(url):
    async def fail_in_silence():
        async with store, store.transaction() as session:
            await write(session, "a")
            relay.partition()
            raise LookupError

    with Relay(url) as relay:
        # The driver's own deadlines are put out of reach.
        store = MongoSagaStore(f"{relay.url}&connectTimeoutMS=600000", timeout=timedelta(seconds=1))
        with pytest.raises(LookupError):
            await asyncio.wait_for(fail_in_silence(), 20)


async def test_a_locked_server_is_left_with_none_of_the_writes_that_timed_out(url, member):
    def waiting():
        return member.command("currentOp", 1, waitingForLock=True, appName="locked")["inprog"]

    async with MongoSagaStore(f"{url}&appName=locked", timeout=timedelta(seconds=1)) as store:
        member.command("fsync", 1, lock=True)
        try:
            for key in "ab":
                with pytest.raises(StoreUnavailableError):
                    await store.insert(ORDER, record(key))
            await eventually(lambda: not waiting())
        finally:
            member.command("fsyncUnlock")


async def test_a_pool_of_connections_that_died_in_silence_fails_few_calls(url):
    with Relay(url) as relay:
        # The monitor is kept from noticing, as when the partition ends between two of its heartbeats.
        quiet = relay.url.replace("heartbeatFrequencyMS=500", "heartbeatFrequencyMS=600000")
        async with MongoSagaStore(quiet, timeout=timedelta(seconds=1)) as store:
            client = store._connector.current().sagas.database.client
            slowly = {"$where": "sleep(200) || true"}
            await store.insert(ORDER, record("a"))
            await asyncio.gather(*(store._connector.current().sagas.find_one(slowly) for _ in range(10)))
            assert len(next(iter(client._topology._servers.values())).pool.conns) > 3
            relay.partition()
            relay.heal()

            for _ in range(2):
                with suppress(StoreUnavailableError):
                    await store.find_by_correlation_id(ORDER, "a")

            assert await store.find_by_correlation_id(ORDER, "a") is not None
