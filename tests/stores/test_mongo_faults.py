"""Crashes, outages and elections, on servers that these tests start for themselves."""

import asyncio
from contextlib import suppress
from datetime import timedelta

import pytest

from servicebus.errors import ConcurrencyError, DuplicateSagaError, StoreUnavailableError
from servicebus.ports.store import TimeoutRecord
from servicebus.stores import MongoSagaStore
from servicebus.stores.mongodb import connection
from servicebus.testing.store_contract.documents import ORDER, at, load, record
from tests.servers.mongodb import MongoDb, ReplicaSet, failing, fresh_name
from tests.waiting import eventually

# For its skip, where there is no mongod.
pytestmark = pytest.mark.usefixtures("mongodb")

IMPATIENT = timedelta(seconds=1)


@pytest.fixture(scope="module")
def server(mongodb):
    with MongoDb() as server:
        yield server


@pytest.fixture(scope="module")
def replica_set(mongodb):
    with ReplicaSet(3) as servers:
        yield servers


@pytest.fixture(params=["one command", "a call each"])
def either_way(request, monkeypatch):
    if request.param == "a call each":
        monkeypatch.setattr(connection, "_MONGODB_8", 1000)


async def when_available(call):
    async def attempt():
        with suppress(StoreUnavailableError):
            return [await call()]

    return (await eventually(attempt))[0]


async def test_confirmed_writes_survive_kill_9(server):
    confirmed = {}

    async def count_up(key):
        token = await store.insert(ORDER, record(key, count=0))
        for count in range(1, 10_000):
            token = await store.update(ORDER, record(key, count=count), token)
            confirmed[key] = count
            if count == 10:
                server.kill()

    async with MongoSagaStore(server.url(fresh_name()), timeout=IMPATIENT) as store:
        await store.timeouts.schedule(TimeoutRecord("t", "orders", at(0), ""))
        endings = await asyncio.gather(*(count_up(str(key)) for key in range(50)), return_exceptions=True)
        assert {type(ending) for ending in endings} == {StoreUnavailableError}

        server.start()

        await when_available(lambda: load(store, "0"))
        assert len(confirmed) == 50
        for key, count in confirmed.items():
            assert (await load(store, key)).data["count"] >= count
        assert await store.timeouts.claim_due("orders", at(0), 1, IMPATIENT)


async def test_opening_fails_during_an_outage_and_works_after_it(server):
    store = MongoSagaStore(server.url(fresh_name()), timeout=IMPATIENT)
    server.kill()

    with pytest.raises(StoreUnavailableError, match=server.address):
        await store.__aenter__()
    server.start()

    async with store:
        assert await store.find_by_correlation_id(ORDER, "1") is None


@pytest.mark.usefixtures("either_way")
async def test_nothing_is_confirmed_or_shown_before_it_is_in_the_journal(server):
    async with MongoSagaStore(server.url(fresh_name()), timeout=IMPATIENT) as store:
        token = await store.insert(ORDER, record("1"))
        await store.timeouts.schedule(TimeoutRecord("due", "orders", at(0), ""))

        with failing([server], "pauseJournalFlusherBeforeFlush"):
            writes = await asyncio.gather(
                store.insert(ORDER, record("2")),
                store.update(ORDER, record("1"), token),
                store.add_marks("record", ["a"]),
                store.timeouts.schedule(TimeoutRecord("new", "stock", at(0), "")),
                store.timeouts.claim_due("orders", at(0), 1, IMPATIENT),
                return_exceptions=True,
            )
            with pytest.raises(StoreUnavailableError):
                await load(store, "2")

        assert [type(verdict) for verdict in writes] == [StoreUnavailableError] * 5


async def test_what_a_load_has_shown_survives_kill_9(server):
    name = fresh_name()
    server.command("setParameter", journalCommitInterval=500)
    async with MongoSagaStore(server.url(name)) as store:
        await store.insert(ORDER, record("1", count=0))

        with server.client(w=1) as unjournalled:
            unjournalled[name]["serviceconnect.sagas"].update_one({}, {"$set": {"data.count": 1}})
        shown = await load(store, "1")
        server.kill()
        server.start()

        assert shown.data["count"] == 1
        assert await when_available(lambda: load(store, "1")) == shown


async def test_a_load_never_shows_a_write_that_a_majority_lacks(replica_set):
    async with MongoSagaStore(replica_set.url(fresh_name()), timeout=IMPATIENT) as store:
        token = await when_available(lambda: store.insert(ORDER, record("1", count=0)))
        primary = replica_set.primary()

        with failing([member for member in replica_set.members if member != primary], "stopReplProducer"):
            with pytest.raises(StoreUnavailableError):
                await store.update(ORDER, record("1", count=1), token)
            with pytest.raises(StoreUnavailableError):
                await load(store, "1")

        assert (await when_available(lambda: load(store, "1"))).data["count"] == 1


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize(
    "fault",
    [
        {"closeConnection": True},
        {"errorCode": 189},
        {"writeConcernError": {"code": 64, "errmsg": "waiting for replication timed out"}},
    ],
    ids=["dropped", "stepped down", "unconfirmed"],
)
async def test_a_write_without_confirmation_gets_no_verdict(server, fault):
    async with MongoSagaStore(server.url(fresh_name())) as store:
        token = await store.insert(ORDER, record("1"))

        with failing([server], "failCommand", failCommands=["bulkWrite", "insert", "update"], **fault):
            verdicts = await asyncio.gather(
                store.insert(ORDER, record("2")),
                store.update(ORDER, record("1"), token),
                store.update(ORDER, record("1"), "0:stale"),
                return_exceptions=True,
            )

    assert [type(verdict) for verdict in verdicts] == [StoreUnavailableError] * 3


@pytest.mark.usefixtures("either_way")
async def test_an_unconfirmed_duplicate_is_not_reported_as_one(server):
    unconfirmed = {"code": 64, "errmsg": "waiting for replication timed out"}
    async with MongoSagaStore(server.url(fresh_name())) as store:
        await store.add_marks("record", ["a"])

        with (
            failing(
                [server],
                "failCommand",
                failCommands=["bulkWrite", "insert", "delete"],
                writeConcernError=unconfirmed,
            ),
            pytest.raises(StoreUnavailableError),
        ):
            await store.add_marks("record", ["a"])


async def test_a_duplicate_that_is_gone_before_it_is_confirmed_is_not_taken_as_stored(server, monkeypatch):
    monkeypatch.setattr(connection, "_MONGODB_8", 1000)
    name, timeout = fresh_name(), TimeoutRecord("t", "orders", at(0), "")
    side_by_side = connection.writes.side_by_side

    async def then_roll_back(*arguments):
        verdicts = await side_by_side(*arguments)
        with server.client() as client:
            client[name]["servicebus.timeouts"].delete_many({})
        return verdicts

    async with MongoSagaStore(server.url(name)) as store:
        await store.timeouts.schedule(timeout)
        monkeypatch.setattr(connection.writes, "side_by_side", then_roll_back)

        with pytest.raises(StoreUnavailableError):
            await store.timeouts.schedule(timeout)


async def test_a_batch_that_the_driver_sends_twice_keeps_its_verdicts(replica_set):
    async with MongoSagaStore(replica_set.url(fresh_name())) as store:
        token = await store.insert(ORDER, record("1"))
        applied_but_in_doubt = {
            "failCommands": ["bulkWrite"],
            "writeConcernError": {"code": 91, "errmsg": "shutting down"},
            "errorLabels": ["RetryableWriteError"],
        }

        with failing([replica_set.primary()], "failCommand", {"times": 1}, **applied_but_in_doubt):
            verdicts = await asyncio.gather(
                store.insert(ORDER, record("2")),
                store.insert(ORDER, record("2")),
                store.update(ORDER, record("1"), token),
                store.update(ORDER, record("1"), token),
                return_exceptions=True,
            )

        assert [type(verdict) for verdict in verdicts] == [str, DuplicateSagaError, str, ConcurrencyError]


async def test_elections_neither_lose_nor_repeat_an_update(replica_set):
    finished = asyncio.Event()
    confirmed = []

    async def append_until_finished(writer):
        key, number = str(writer % 10), 0
        while not finished.is_set():
            number += 1
            entry = f"{writer}-{number}"
            try:
                found = await load(store, key)
                found.data["entries"].append(entry)
                await store.update(ORDER, found.data, found.concurrency_token)
                confirmed.append(entry)
            except ConcurrencyError:
                refused.append(entry)
            except StoreUnavailableError:
                pass

    async def progress():
        before = len(confirmed)
        await eventually(lambda: len(confirmed) > before + 50, within=60)

    refused = []
    async with MongoSagaStore(replica_set.url(fresh_name())) as store:
        await asyncio.gather(*(store.insert(ORDER, record(str(key), entries=[])) for key in range(10)))
        async with asyncio.TaskGroup() as writers:
            for writer in range(20):
                writers.create_task(append_until_finished(writer))
            await progress()
            await asyncio.to_thread(replica_set.step_down)
            await progress()
            killed = await asyncio.to_thread(replica_set.primary)
            killed.kill()
            await progress()
            finished.set()

        stored = [entry for saga in await store.list_sagas() for entry in saga.data["entries"]]
    killed.start()

    assert len(stored) == len(set(stored))
    assert set(confirmed) <= set(stored)
    assert refused
    assert not set(refused) & set(stored)
