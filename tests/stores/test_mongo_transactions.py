"""Who pays when MongoDB ends a handler's transaction."""

import asyncio
from contextlib import contextmanager, suppress
from datetime import timedelta

import pytest
from bson import MaxKey, MinKey
from pymongo import errors

from servicebus.errors import ConcurrencyError, StoreUnavailableError, UsageError
from servicebus.stores import MongoSagaStore
from servicebus.testing.store_contract.documents import ORDER, record
from servicebus.transports import InMemoryTransport
from tests.field.site import open_site, quickly
from tests.servers.mongodb import ReplicaSet, failing, fresh_name
from tests.transactional.ledger import Post, entries, ledger
from tests.waiting import eventually

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def replica_set(mongodb):
    with ReplicaSet(1) as servers:
        yield servers


@pytest.fixture(params=["replica set", "sharded"])
def place(request):
    """A URL, and the server that holds the handler's rows. When sharded, the sagas are on the other shard."""
    if request.param == "replica set":
        servers = request.getfixturevalue("replica_set")
        url, member = servers.url(fresh_name()), servers.members[0]
    else:
        cluster = request.getfixturevalue("sharded_mongodb")
        name = cluster.database()
        cluster.shard_by_hand(f"{name}.serviceconnect.sagas", {"_id": 1}, fragile=(MinKey(), MaxKey()))
        url, member = cluster.url(name), cluster.steady.members[0]
    entries(url, create=True)
    return url, member


@contextmanager
def short_lifetime(member):
    member.command("setParameter", transactionLifetimeLimitSeconds=1)
    try:
        yield
    finally:
        member.command("setParameter", transactionLifetimeLimitSeconds=60)


def rows(session):
    return session.client.get_default_database().entries


async def parked_after_two_runs(url, work):
    runs = []

    async def hook(message, context):
        runs.append(context.attempt)
        await work(context.transaction)

    async with open_site(InMemoryTransport(), url) as site:
        bus, _ = ledger(hook, transport=site.transport, store=url, retry=quickly(2))
        async with bus.consuming():
            await bus.send(Post("a"))
            await eventually(lambda: len(runs) > 2 or site.poisoned(), within=60)
            assert runs == [1, 2]
            [parked] = await site.poisoned()
            assert await site.events() == {}
    assert entries(url) == []
    return parked


@pytest.mark.parametrize("when", ["between statements", "in a statement"])
async def test_a_handler_that_outlasts_the_limit_spends_its_attempts(place, when):
    url, member = place

    async def dawdle(session):
        if when == "in a statement":
            await rows(session).find_one({"$where": "sleep(20000) || true"}, session=session)
        else:
            await eventually(lambda: not member.command("serverStatus")["transactions"]["currentOpen"])

    with short_lifetime(member):
        parked = await parked_after_two_runs(url, dawdle)

    assert "outlasted transactionLifetimeLimitSeconds" in parked.reason


async def test_a_handler_that_carries_on_after_a_failed_write_spends_its_attempts(replica_set):
    async def carry_on(session):
        with suppress(errors.DuplicateKeyError):
            for _ in range(2):
                await rows(session).insert_one({"_id": 1}, session=session)

    entries(url := replica_set.url(fresh_name()), create=True)

    assert "carried on after a failed write" in (await parked_after_two_runs(url, carry_on)).reason


async def test_a_transaction_that_is_too_large_spends_its_attempts(replica_set):
    async def flood(session):
        for _ in range(400):
            await rows(session).insert_one({"name": "x" * 1_000_000}, session=session)

    entries(url := replica_set.url(fresh_name()), create=True)

    assert "transaction is too large for MongoDB" in (await parked_after_two_runs(url, flood)).reason


@pytest.mark.parametrize(
    ("slow", "expected"), [(["find"], errors.NetworkTimeout), (["find", "ping"], StoreUnavailableError)]
)
async def test_a_socket_timeout_is_the_handlers_own_if_the_server_answers(replica_set, slow, expected):
    async def read():
        async with store.transaction() as session:
            await rows(session).find_one(session=session)

    url = f"{replica_set.url(fresh_name())}&socketTimeoutMS=300&appName=slow"
    hang = {"failCommands": slow, "appName": "slow", "blockConnection": True, "blockTimeMS": 3000}
    async with MongoSagaStore(url, timeout=timedelta(seconds=1)) as store:
        with failing(replica_set.members, "failCommand", **hang), pytest.raises(expected):
            await read()


@pytest.mark.parametrize("first", ["fragile", "steady"], ids=["coordinator", "participant"])
async def test_a_shards_election_under_a_transaction_is_not_the_handlers_fault(sharded_mongodb, first):
    cluster = sharded_mongodb
    name = cluster.database("serviceconnect.sagas")
    async with MongoSagaStore(cluster.url(name)) as store:
        keys = [str(number) for number in range(20)]
        tokens = {key: await store.insert(ORDER, record(key)) for key in keys}
        with getattr(cluster, first).client() as client:
            keys.sort(
                key=lambda key: not client[name]["serviceconnect.sagas"].find_one({"_id.correlationId": key})
            )

        async def save_all(count, *before_the_commit):
            async with store.transaction():
                for key in keys:
                    await store.update(ORDER, record(key, count=count), tokens[key])
                for call in before_the_commit:
                    await asyncio.to_thread(call)

        with pytest.raises(ConcurrencyError):
            await save_all(1, cluster.fragile.step_down, cluster.fragile.primary)

        await save_all(2)
        assert [saga.data["count"] for saga in await store.list_sagas()] == [2] * 20


async def test_a_commit_that_one_shard_aborted_leaves_no_locks_on_the_other(sharded_mongodb):
    cluster, name = sharded_mongodb, sharded_mongodb.database()
    cluster.shard_by_hand(f"{name}.serviceconnect.sagas", {"_id": 1}, fragile=(MinKey(), MaxKey()))
    entries(url := cluster.url(name), create=True)

    def open_on(shard):
        return shard.primary().command("serverStatus")["transactions"]["currentOpen"]

    async def outlast_the_limit():
        async with store.transaction() as session:
            await rows(session).insert_one({"name": "a"}, session=session)
            await eventually(lambda: not open_on(cluster.steady))
            await store.insert(ORDER, record("a"))
            assert open_on(cluster.fragile) == 1

    async with MongoSagaStore(url) as store:
        with short_lifetime(cluster.steady.members[0]), pytest.raises(UsageError, match="outlasted"):
            await outlast_the_limit()

        await eventually(lambda: not open_on(cluster.fragile))
