"""What is particular to MongoDB: the rows, round trips, indexes and set-up."""

import asyncio
import multiprocessing
from datetime import UTC, datetime, timedelta

import bson
import pytest
from mongomock_motor import AsyncMongoMockClient
from pymongo import AsyncMongoClient, MongoClient, WriteConcern

from servicebus.errors import (
    ConcurrencyError,
    ConfigurationError,
    InvalidMessageError,
    LimitExceededError,
    UsageError,
)
from servicebus.ports.clock import to_millis
from servicebus.ports.store import Place, SagaKey, TimeoutRecord
from servicebus.stores import MongoSagaStore, store_from_url
from servicebus.testing.store_contract.documents import ORDER, at, exactly, load, record
from tests.servers.mongodb import MongoDb
from tests.stores.commands import Commands

LEASE = timedelta(seconds=30)
KEYS = [f"{number:03}" for number in range(250)]


@pytest.fixture
def commands():
    return Commands()


@pytest.fixture
async def database(mongo_url, commands):
    careless = {"w": 1, "journal": False, "readPreference": "secondaryPreferred"}
    async with AsyncMongoClient(mongo_url, event_listeners=[commands], **careless) as client:
        yield client.get_default_database()


@pytest.fixture
async def store(database):
    async with MongoSagaStore(database) as store:
        yield store


@pytest.fixture
def sagas(database):
    return database["serviceconnect.sagas"]


def row_id(key):
    return {"dataType": ORDER, "correlationId": key}


def nested(depth):
    value = 1
    for _ in range(depth):
        value = {"in": value}
    return value


async def test_rows_keep_serviceconnects_shape(store, sagas):
    token = await store.insert(ORDER, record("1"))
    assert (await sagas.find_one())["version"] == 0
    document = record("1", price="$5", lines=[{"sku": 3} for _ in range(200)])

    await store.update(ORDER, document, token)

    row = await sagas.find_one({"_id": row_id("1")})
    assert row == {"_id": row_id("1"), "data": document, "version": 1, "token": row["token"]}


async def test_a_row_written_by_serviceconnect_is_read_as_json_and_updated_once(store, sagas):
    data = {"correlationId": "1", "at": datetime(2030, 1, 1, tzinfo=UTC), "price": bson.Decimal128("1.50")}
    await sagas.insert_one({"_id": row_id("1"), "data": data, "version": 4})

    found = await load(store, "1")
    await store.update(ORDER, record("1"), found.concurrency_token)

    assert found.data == {"correlationId": "1", "at": "2030-01-01T00:00:00Z", "price": "1.50"}
    assert (await sagas.find_one())["version"] == 5
    with pytest.raises(ConcurrencyError):
        await store.update(ORDER, record("1"), found.concurrency_token)


async def test_an_update_by_serviceconnect_spends_our_token(store, sagas):
    token = await store.insert(ORDER, record("1"))

    await sagas.update_one({"version": 0}, {"$set": {"data.total": 1}, "$inc": {"version": 1}})

    with pytest.raises(ConcurrencyError):
        await store.update(ORDER, record("1"), token)


async def test_names_that_look_escaped_and_the_deepest_nesting_come_back(store):
    document = record("1", deep=nested(149), odd={"~": "1", "~%24": {"~": 2**64}, "$%00": 1})
    token = await store.insert(ORDER, record("1", plain={"~": "1"}))
    assert (await load(store, "1")).data["plain"] == {"~": "1"}

    await store.update(ORDER, document, token)

    assert exactly((await load(store, "1")).data) == exactly(document)


async def test_a_bad_call_fails_alone(store):
    bad = [
        (InvalidMessageError, store.insert(ORDER, record("a", value={1, 2}))),
        (InvalidMessageError, store.insert(ORDER, record("b", value="\ud800"))),
        (InvalidMessageError, store.insert(ORDER, record("c", value={1: 2}))),
        (LimitExceededError, store.insert(ORDER, record("d", value="x" * 17_000_000))),
        (LimitExceededError, store.insert(ORDER, record("e", value=nested(250)))),
        (LimitExceededError, store.insert(ORDER, record("f", value=nested(5000)))),
        (InvalidMessageError, store.find_by_correlation_id(ORDER, "\ud800")),
        (InvalidMessageError, store.find_by_correlation_id(ORDER, {"$ne": None})),
        (LimitExceededError, store.find_by_correlation_id(ORDER, "k" * 17_000_000)),
        (InvalidMessageError, store.timeouts.delete({"$ne": None})),
        (InvalidMessageError, store.timeouts.schedule(TimeoutRecord("t", "orders", at(0), "\ud800"))),
    ]

    token, missing, *verdicts = await asyncio.gather(
        store.insert(ORDER, record("good")),
        store.find_by_correlation_id(ORDER, "missing"),
        *(call for _, call in bad),
        return_exceptions=True,
    )

    assert [type(verdict) for verdict in verdicts] == [error for error, _ in bad]
    assert missing is None
    assert (await load(store, "good")).concurrency_token == token


async def test_a_row_that_the_server_refuses_fails_alone(store, database):
    await database.command("collMod", "serviceconnect.sagas", validator={"data.total": {"$gte": 0}})

    refused, token = await asyncio.gather(
        store.insert(ORDER, record("1", total=-1)),
        store.insert(ORDER, record("2", total=1)),
        return_exceptions=True,
    )

    assert isinstance(refused, InvalidMessageError)
    assert (await load(store, "2")).concurrency_token == token


async def test_concurrent_calls_share_their_round_trips(store, commands):
    tokens, sent = await commands.during(store.insert(ORDER, record(key)) for key in KEYS)
    assert sent == ["bulkWrite"]

    _, sent = await commands.during(load(store, key) for key in KEYS)
    assert sent == ["find", "delete"]

    _, sent = await commands.during(
        [
            *(store.update(ORDER, record(key), token) for key, token in zip(KEYS, tokens, strict=True)),
            *(store.clear_effects(ORDER, key, ["a"]) for key in KEYS),
            *(store.timeouts.schedule(TimeoutRecord(key, "orders", at(1), "")) for key in KEYS),
        ]
    )
    assert sent == ["bulkWrite"]

    _, sent = await commands.during([store.timeouts.claim_due("orders", at(0), 500, LEASE)])
    assert sent == ["find"]

    (claimed,), sent = await commands.during([store.timeouts.claim_due("orders", at(1), 500, LEASE)])
    assert (len(claimed), sent) == (250, ["find", "update", "find"])

    _, sent = await commands.during(store.delete(ORDER, key) for key in KEYS)
    assert sent == ["find", "delete", "bulkWrite", "bulkWrite"]


async def test_only_a_row_that_is_just_as_this_store_saved_it_is_loaded_in_one_round_trip(
    store, database, sagas, commands
):
    async def round_trips(store):
        return (await commands.during([load(store, "1")]))[1]

    token = await store.insert(ORDER, record("1", count=0, nested={"b": [1.5, 2**40], "a": None}))
    assert await round_trips(store) == ["find"]
    await store.update(ORDER, record("1", count=1), token)
    assert await round_trips(store) == ["find"]

    async with MongoSagaStore(database) as another:
        assert await round_trips(another) == ["find", "delete"]
    await sagas.update_one({}, {"$set": {"data.count": 2}})
    assert await round_trips(store) == ["find", "delete"]


async def test_writes_are_journalled_whatever_the_client_says(store, commands):
    await store.timeouts.schedule(TimeoutRecord("t", "orders", at(1), ""))
    await store.timeouts.claim_due("orders", at(1), 1, LEASE)

    writes = [command for command in commands if "bulkWrite" in command or "update" in command]
    assert [write["writeConcern"] for write in writes] == [{"w": 1, "j": True}] * 2


async def test_a_weaker_write_concern_can_be_asked_for(database, commands):
    async with MongoSagaStore(database, write_concern=WriteConcern(w=1)) as store:
        await store.insert(ORDER, record("1"))
        assert commands[-1]["writeConcern"] == {"w": 1}
        assert (await commands.during([load(store, "1")]))[1] == ["find"]


async def test_no_query_reads_rows_that_it_does_not_need(store, database, commands):
    await asyncio.gather(
        *(store.insert(ORDER, record(key, expires=99)) for key in KEYS),
        *(store.timeouts.schedule(TimeoutRecord(key, "orders", at(99), "")) for key in KEYS),
        *(store.add_marks(f"record-{key}", ["a"]) for key in KEYS),
        store.insert(ORDER, record("stranded", status="stuck", effects={"a": 1})),
        store.insert(ORDER, record("expired", expires=1)),
        store.insert("z.Last", record("1")),
        store.timeouts.schedule(TimeoutRecord("due", "orders", at(1), "")),
    )
    await database.command("profile", 2)

    await store.update(ORDER, record("100"), (await load(store, "100")).concurrency_token)
    await store.clear_effects(ORDER, "100", ["a"])
    await store.find_marks("record-100", ["a"])
    await store.delete(ORDER, "100")
    assert await store.find_stranded(ORDER, at(5), 100) == ["stranded"]
    assert await store.find_expired(ORDER, at(5), 100) == ["expired"]
    assert await store.timeouts.next_due("orders") == at(1)
    assert len(await store.timeouts.claim_due("orders", at(5), 100, LEASE)) == 1
    assert (await store.backlog()).effects == (await store.backlog(ORDER)).effects == 1
    for query in ({}, {"status": "stuck"}, {"data_type": "z.Last"}, {"after": SagaKey(ORDER, "200")}):
        assert await store.list_sagas(limit=2, **query)
    assert await store.list_sagas(data_type=ORDER, status="open", after=SagaKey(ORDER, "200"), limit=2)
    middle = Place(to_millis(at(0)), "200")
    for query in (
        {},
        {"statuses": ["stuck"]},
        {"before": middle},
        {"before": middle._replace(created_at=2**50)},
    ):
        assert await store.newest_sagas(ORDER, limit=1, **query)
    assert await store.count_started(ORDER, to_millis(at(1))) == 0

    await database.command("profile", 0)
    plans = await database["system.profile"].find({"planSummary": {"$exists": True}}).to_list()
    assert len(plans) >= 20
    for plan in plans:
        assert plan["planSummary"] != "COLLSCAN", plan["command"]
        assert max(plan["keysExamined"], plan["docsExamined"]) <= 4, plan["command"]


async def test_an_unopened_or_closed_store_says_how_to_open_it(mongo_url):
    store = store_from_url(mongo_url)

    with pytest.raises(UsageError, match="async with store"):
        await store.find_by_correlation_id(ORDER, "1")
    async with store:
        pass
    with pytest.raises(UsageError, match="async with store"):
        await store.timeouts.delete("t")


async def test_a_shared_store_stays_open_until_its_last_user_leaves(mongo_url):
    store = MongoSagaStore(mongo_url)
    await asyncio.gather(store.__aenter__(), store.__aenter__())

    await store.__aexit__()
    insert = asyncio.create_task(store.insert(ORDER, record("1")))
    await asyncio.sleep(0)
    await store.__aexit__()

    async with store:
        assert (await load(store, "1")).concurrency_token == await insert


async def test_the_servers_time_is_in_utc_and_mongomock_has_none(store):
    before = datetime.now(UTC) - timedelta(milliseconds=1)
    assert before <= await store._server_time() <= datetime.now(UTC)

    async with MongoSagaStore(AsyncMongoMockClient()["shop"]) as mocked:
        assert await mocked._server_time() is None


async def test_a_callers_client_is_left_open(database):
    async with MongoSagaStore(database):
        pass

    assert await database.command("ping")


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_store_opens_again_on_another_loop_and_after_a_fork(mongo_url):
    store = MongoSagaStore(mongo_url)

    async def insert(key):
        async with store:
            await store.insert(ORDER, record(key))

    async def fork_while_open():
        async with store:
            child = multiprocessing.get_context("fork").Process(target=lambda: asyncio.run(insert("child")))
            child.start()
            child.join()
            return [saga.key.correlation_id for saga in await store.list_sagas()]

    asyncio.run(insert("parent"))

    assert asyncio.run(fork_while_open()) == ["child", "parent"]


async def test_the_database_and_collections_can_be_left_out_or_named(mongodb):
    async with MongoSagaStore(mongodb.url(), sagas_collection="mine") as store:
        await store.insert(ORDER, record("1"))

    with mongodb.client() as client:
        assert client["servicebus"]["mine"].count_documents({}) == 1
        client.drop_database("servicebus")


@pytest.mark.parametrize(
    "url",
    [
        "mongodb://app:hunter2@x@{server}/shop",
        "mongodb://{server}/hunter2@{server}/shop",
        "mongodb://{server}?hunter2@{server}/shop",
        "mongodb://app:hunter2%@{server}/shop",
        "mongodb://app:hunter2@{server}x/shop",
        "mongodb://app:hunter2@{server}/my$shop",
        "mongodb://app:hunter2@",
        "mongo://app:hunter2@{server}/shop",
    ],
)
async def test_a_malformed_url_is_explained_without_its_password(mongodb, url):
    with pytest.raises(ConfigurationError, match="URL is not valid") as raised:
        async with MongoSagaStore(url.format(server=mongodb.address)):
            pass

    assert "hunter2" not in str(raised.value)
    assert raised.value.__cause__ is None


def test_the_repr_holds_no_secret():
    store = MongoSagaStore("mongodb://app:hunter2@127.0.0.1:1/shop?tlsCertificateKeyFilePassword=hunter2")

    assert repr(store) == "MongoSagaStore('mongodb://127.0.0.1:1/shop')"


def test_a_client_or_a_blocking_database_is_refused(mongodb):
    with MongoClient(mongodb.url(), connect=False) as client:
        for wrong in (client, client["shop"], AsyncMongoClient(mongodb.url()), None):
            with pytest.raises(ConfigurationError, match="asyncio database"):
                MongoSagaStore(wrong)


def test_unacknowledged_writes_are_refused(mongodb):
    with pytest.raises(ConfigurationError, match="w=1 or more"):
        MongoSagaStore(mongodb.url(), write_concern=WriteConcern(w=0))


@pytest.mark.usefixtures("mongodb")
async def test_a_wrong_or_missing_password_is_a_configuration_error():
    with MongoDb(user="app", password="p@ss/word") as server:
        for login in ("app:hunter2@", ""):
            with pytest.raises(ConfigurationError, match="refused access") as raised:
                async with MongoSagaStore(f"mongodb://{login}{server.address}/shop?authSource=admin"):
                    pass
            assert "hunter2" not in str(raised.value)

        async with MongoSagaStore(server.url("shop")) as store:
            await store.insert(ORDER, record("1"))
            await load(store, "1")
