"""A sharded cluster, where each shard has its own majority and its own elections."""

import asyncio
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import timedelta

import pytest
from bson import Int64, MaxKey, MinKey
from motor.motor_asyncio import AsyncIOMotorClient
from pymongo import WriteConcern

from servicebus import ConfigurationError, Process, ProcessData
from servicebus.errors import DuplicateSagaError, StoreUnavailableError
from servicebus.formats.endpoints import ENDPOINTS
from servicebus.formats.heartbeats import HEARTBEATS
from servicebus.ports.store import TimeoutRecord
from servicebus.stores import MongoSagaStore
from servicebus.stores.mongodb import connection
from servicebus.testing.store_contract.documents import ORDER, at, load, record
from servicebus.transports import InMemoryTransport
from tests.field.site import open_site
from tests.servers.mongodb import failing
from tests.transactional.ledger import Counted
from tests.waiting import eventually

SAGAS, TIMEOUTS = "serviceconnect.sagas", "servicebus.timeouts"
IMPATIENT = timedelta(seconds=1)
KEYS = [str(number) for number in range(20)]


@pytest.fixture
def cluster(sharded_mongodb):
    return sharded_mongodb


@pytest.fixture(params=["one command", "a call each"])
def either_way(request, monkeypatch):
    if request.param == "a call each":
        monkeypatch.setattr(connection, "_MONGODB_8", 1000)


async def opened_once(cluster, home="config"):
    """A new database with sharded sagas. It has its indexes, which an impatient store has no time to make."""
    name = cluster.database(home=home)
    # The id that confirms loads on a replica set must belong to the other shard, or that would do here too.
    with cluster.client() as client:
        hashing = [{"$documents": [{"hash": {"$toHashedIndexKey": "no row has this id"}}]}]
        [hashed] = client[name].aggregate(hashing)
    halves = [(MinKey(), Int64(0)), (Int64(0), MaxKey())]
    steady, fragile = halves if hashed["hash"] < 0 else reversed(halves)
    cluster.shard_by_hand(f"{name}.{SAGAS}", {"_id": "hashed"}, config=steady, fragile=fragile)
    async with MongoSagaStore(cluster.url(name)):
        return name


def without_a_majority(shard):
    primary = shard.primary()
    return failing([member for member in shard.members if member != primary], "stopReplProducer")


def rows_on(shard, name, query=None):
    with shard.client() as client:
        return list(
            client[name][SAGAS].find({"_id.dataType": {"$nin": [ENDPOINTS, HEARTBEATS]}, **(query or {})})
        )


def a_key_on(shard, name):
    return rows_on(shard, name)[0]["_id"]["correlationId"]


@dataclass
class Step:
    key: str
    count: int


async def test_nothing_is_sent_for_a_save_that_its_shards_majority_lacks(cluster):
    name = await opened_once(cluster)
    store, order = (
        MongoSagaStore(cluster.url(name), timeout=IMPATIENT),
        Process("Order", ProcessData, correlate_by="key"),
    )
    find, answers = store.find_by_correlation_id, []

    async def watched_find(*arguments):
        try:
            return await find(*arguments)
        finally:
            answers.append(arguments)

    @order.starts_with
    async def step(message: Step, data, context):
        if message.count:
            context.publish(Counted(message.count))

    store.find_by_correlation_id = watched_find
    async with open_site(InMemoryTransport(), store) as site, (bus := site.bus(order)).consuming():
        for key in KEYS:
            await bus.send(Step(key, 0))
        await eventually(lambda: len(rows_on(cluster, name)) == len(KEYS))
        await eventually(lambda: find(*rows_on(cluster.fragile, name)[0]["_id"].values()))
        key = a_key_on(cluster.fragile, name)
        stall, primary = ExitStack(), cluster.fragile.primary()

        async def stall_then_save(*arguments):
            stall.enter_context(without_a_majority(cluster.fragile))
            del store.update
            return await store.update(*arguments)

        store.update = stall_then_save
        with stall:
            await bus.send(Step(key, 1))
            await eventually(lambda: rows_on(primary, name, {"data._saga.effects.0": {"$exists": True}}))
            answers.clear()
            # By its second load after the save, the worker has acted on the first.
            await eventually(lambda: len(answers) >= 2 or site.events())
            assert await site.events() == {}

        assert await site.counts(1) == [1]
        assert await site.poisoned() == []


async def test_a_load_waits_for_the_majority_of_its_own_shard_only(cluster):
    name = await opened_once(cluster, home="fragile")
    async with MongoSagaStore(cluster.url(name), timeout=IMPATIENT) as store:
        await asyncio.gather(*(store.insert(ORDER, record(key, count=0)) for key in KEYS))
        key, elsewhere = a_key_on(cluster.fragile, name), a_key_on(cluster.steady, name)
        token = (await load(store, key)).concurrency_token

        with without_a_majority(cluster.fragile):
            with pytest.raises(StoreUnavailableError):
                await store.update(ORDER, record(key, count=1), token)
            with pytest.raises(StoreUnavailableError):
                await load(store, key)
            async with MongoSagaStore(cluster.url(name), write_concern=WriteConcern(w=1, j=True)) as weaker:
                assert (await load(weaker, key)).data["count"] == 1
            assert (await load(store, elsewhere)).data["count"] == 0


async def test_a_load_never_shows_a_save_that_its_shards_election_rolls_back(cluster):
    name, shard = await opened_once(cluster), cluster.fragile
    async with MongoSagaStore(cluster.url(name), timeout=timedelta(seconds=40)) as store:
        await asyncio.gather(*(store.insert(ORDER, record(key, count=0)) for key in KEYS))
        key, primary = a_key_on(shard, name), shard.primary()

        def is_being_read():
            return primary.command("currentOp", ns=f"{name}.{SAGAS}", op="query")["inprog"]

        with without_a_majority(shard):
            with cluster.client(w=1, journal=True) as unconfirmed:
                unconfirmed[name][SAGAS].update_one({"_id.correlationId": key}, {"$set": {"data.count": 1}})
            loading = asyncio.create_task(load(store, key))
            await eventually(lambda: loading.done() or is_being_read())
            primary.kill()
        try:
            shown = await loading
        finally:
            await asyncio.to_thread(shard.primary)
            primary.start()
            await eventually(lambda: primary.command("hello")["secondary"], within=60)

        assert shown.data["count"] == 0
        assert await load(store, key) == shown


@pytest.mark.usefixtures("either_way")
async def test_marks_and_timeouts_on_another_shard_wait_for_its_majority(cluster):
    name, timeout = await opened_once(cluster, home="fragile"), TimeoutRecord("t", "orders", at(0), "")
    async with MongoSagaStore(cluster.url(name), timeout=IMPATIENT) as store:
        with without_a_majority(cluster.fragile):
            # The second time, each finds the row that the first left unconfirmed.
            for _ in range(2):
                verdicts = await asyncio.gather(
                    store.add_marks("record", ["a"]),
                    store.timeouts.schedule(timeout),
                    store.find_marks("record", ["b"]),
                    return_exceptions=True,
                )
                assert [type(verdict) for verdict in verdicts] == [StoreUnavailableError] * 3


@pytest.mark.parametrize(
    ("collection", "key"),
    [(SAGAS, {"data.tenant": 1}), (SAGAS, {"data.tenant": 1, "_id": 1}), (TIMEOUTS, {"availableAt": 1})],
)
async def test_a_shard_key_that_the_id_does_not_decide_is_refused(cluster, collection, key):
    async with MongoSagaStore(cluster.url(cluster.database(collection, key=key))) as store:
        refusal = rf"{collection} is sharded on {', '.join(key)}, .*reshardCollection"
        with pytest.raises(ConfigurationError, match=refusal):
            await store._check_for_worker("orders")

        cannot_read_config = {"failCommands": ["find"], "namespace": "config.collections", "errorCode": 13}
        with (
            failing([cluster.router], "failCommand", **cannot_read_config),
            pytest.raises(ConfigurationError, match=refusal),
        ):
            await store._check_for_worker("orders")


@pytest.mark.parametrize("field", ["_id", "_id.correlationId", "data.correlationId"])
async def test_a_shard_key_that_the_id_decides_is_accepted_and_works(cluster, field):
    client = AsyncIOMotorClient(cluster.url(cluster.database(SAGAS, key={field: "hashed"})))
    try:
        async with MongoSagaStore(client.get_default_database()) as store:
            await store._check_for_worker("orders")

            token = await store.insert(ORDER, record("1", count=0))
            await store.update(ORDER, record("1", count=1), token)
            with pytest.raises(DuplicateSagaError):
                await store.insert(ORDER, record("1"))
            assert [saga.data["count"] for saga in await store.list_sagas()] == [1]
    finally:
        client.close()
