"""The contracts, on every way of reaching MongoDB."""

from contextlib import asynccontextmanager

import pytest
from mongomock_motor import AsyncMongoMockClient
from motor.motor_asyncio import AsyncIOMotorClient
from pymongo import AsyncMongoClient

from servicebus.stores import MongoSagaStore
from servicebus.stores.mongodb import connection
from servicebus.testing import store_contract as contract
from tests.servers.mongodb import ReplicaSet, fresh_name

# One database, emptied between tests: making its indexes takes longer than most tests do.
DATABASE = fresh_name()


@pytest.fixture(scope="module")
def replica_set(mongodb):
    with ReplicaSet(1) as servers:
        yield servers


@asynccontextmanager
async def emptied(database):
    async with MongoSagaStore(database) as store:
        opened = store._connector.current()
        for collection in (opened.sagas, opened.timeouts, opened.marks):
            await collection.delete_many({})
        yield store


class Contracts(
    contract.SagaStoreContract,
    contract.TimeoutStoreContract,
    contract.HousekeepingContract,
    contract.SagaListingContract,
    contract.SagaSearchContract,
    contract.FieldIndexContract,
):
    pass


class TestUrl(Contracts):
    @pytest.fixture
    async def store(self, mongodb):
        async with emptied(mongodb.url(DATABASE)) as store:
            yield store


class TestPymongoDatabase(Contracts):
    @pytest.fixture
    async def store(self, mongodb):
        async with AsyncMongoClient(mongodb.url()) as client, emptied(client[DATABASE]) as store:
            yield store


class TestMotorDatabase(Contracts):
    @pytest.fixture
    async def store(self, mongodb):
        client = AsyncIOMotorClient(mongodb.url())
        async with emptied(client[DATABASE]) as store:
            yield store
        client.close()


class TestWithoutBulkWrite(Contracts):
    @pytest.fixture
    async def store(self, mongodb, monkeypatch):
        monkeypatch.setattr(connection, "_MONGODB_8", 1000)
        async with emptied(mongodb.url(DATABASE)) as store:
            yield store


class TestReplicaSet(Contracts):
    @pytest.fixture
    async def store(self, replica_set):
        async with emptied(replica_set.url(DATABASE)) as store:
            yield store


@pytest.fixture(scope="module")
def sharded_url(sharded_mongodb):
    collections = ("serviceconnect.sagas", "servicebus.marks", "servicebus.timeouts")
    return sharded_mongodb.url(sharded_mongodb.database(*collections))


class TestSharded(Contracts):
    @pytest.fixture
    async def store(self, sharded_url):
        async with emptied(sharded_url) as store:
            yield store


class TestShardedWithoutBulkWrite(Contracts):
    @pytest.fixture
    async def store(self, sharded_url, monkeypatch):
        monkeypatch.setattr(connection, "_MONGODB_8", 1000)
        async with emptied(sharded_url) as store:
            yield store


class TestMongomock(Contracts):
    @pytest.fixture
    async def store(self):
        async with MongoSagaStore(AsyncMongoMockClient()["shop"]) as store:
            yield store
