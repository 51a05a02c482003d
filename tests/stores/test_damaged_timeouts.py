"""A damaged timeout stops no other, and is claimed, so that it is fired or parked."""

import math
from datetime import UTC, datetime, timedelta

import pytest
from bson import Code, DatetimeMS, Decimal128, MaxKey
from mongomock_motor import AsyncMongoMockClient

from servicebus.ports.store import TimeoutRecord
from servicebus.stores import InMemorySagaStore, MongoSagaStore, SqliteSagaStore, store_from_url
from tests.stores.postgres_support import sql

NOW = datetime(2030, 1, 1, tzinfo=UTC)
LEASE = timedelta(seconds=30)
PAYLOAD = '{"a": 1}'
MISSING = object()
NO_TIMES = [
    *(MISSING, None, "soon", True, {"a": 1}, [], [1], b"\xff", NOW, DatetimeMS(2**62), MaxKey()),
    *(math.nan, Decimal128("NaN")),
]
OUT_OF_RANGE = [2**63 - 1, -(2**63), math.inf, -math.inf]


async def check(timeouts, damage, payload_is_right):
    later = NOW + timedelta(days=1)
    for id, due_at in {"first": NOW - LEASE, "damaged": NOW, "last": NOW, "later": later}.items():
        await timeouts.schedule(TimeoutRecord(id, "orders", due_at, PAYLOAD))
    await damage()

    assert await timeouts.next_due("orders") <= NOW - LEASE
    claimed = {it.id: it for it in await timeouts.claim_due("orders", NOW, 10, LEASE)}
    assert sorted(claimed) == ["damaged", "first", "last"]
    assert payload_is_right(claimed["damaged"].payload), claimed
    for id in ("first", "last"):
        assert (claimed[id].payload, claimed[id].claims) == (PAYLOAD, 1)
        assert await timeouts.settle(claimed[id])

    # It is leased like any other, and comes back the same if its worker dies.
    assert await timeouts.next_due("orders") == NOW + LEASE
    assert await timeouts.claim_due("orders", NOW, 10, LEASE) == []
    [again] = await timeouts.claim_due("orders", NOW + LEASE, 10, LEASE)
    assert again.payload == claimed["damaged"].payload
    assert not await timeouts.settle(claimed["damaged"])
    assert await timeouts.settle(again)
    assert await timeouts.next_due("orders") == later
    await timeouts.delete("later")


def is_whole(payload):
    return payload == PAYLOAD


def is_to_be_parked(payload):
    return payload.startswith("available") and payload.endswith(f": {PAYLOAD}")


def on_mongodb(store, field, value):
    change = {"$unset": {field: 1}} if value is MISSING else {"$set": {field: value}}
    return lambda: store._connector.current().timeouts.update_one({"_id": "damaged"}, change)


@pytest.mark.parametrize(
    ("field", "values", "payload_is_right"),
    [
        ("dueAt", [*NO_TIMES, *OUT_OF_RANGE], is_whole),
        ("claims", [*NO_TIMES, *OUT_OF_RANGE, -1, 1.5, 2**31 - 1, 2.0**60], is_whole),
        ("availableAt", NO_TIMES, is_to_be_parked),
        ("availableAt", [-(2**63), -math.inf, 1.5, Decimal128("7")], is_whole),
        ("payload", [PAYLOAD.encode(), {"a": 1}], is_whole),
        ("payload", [*NO_TIMES, Code("a")], lambda payload: type(payload) is str and payload.encode()),
    ],
)
async def test_a_damaged_row_on_mongodb(mongo_url, field, values, payload_is_right):
    async with MongoSagaStore(mongo_url) as store:
        for value in values:
            await check(store.timeouts, on_mongodb(store, field, value), payload_is_right)


@pytest.mark.parametrize(
    ("change", "payload_is_right"),
    [
        (f"due_at = {2**63 - 1}", is_whole),
        (f"due_at = {-(2**63)}, available_at = {-(2**63)}", is_whole),
        (f"claims = {2**31 - 1}", is_whole),
        (f"claims = {-(2**31)}", is_whole),
        ("payload = chr(1)", lambda payload: payload == "\1"),
    ],
)
async def test_a_damaged_row_on_postgres(postgres_url, change, payload_is_right):
    async def damage():
        sql(postgres_url, f"UPDATE servicebus_timeouts SET {change} WHERE id = 'damaged'")

    async with store_from_url(postgres_url) as store:
        await check(store.timeouts, damage, payload_is_right)


@pytest.fixture(params=["memory", "sqlite", "mongomock", "mongo_url", "postgres_url"])
def store(request, tmp_path):
    match request.param:
        case "memory":
            return InMemorySagaStore()
        case "sqlite":
            return SqliteSagaStore(tmp_path / "sagas.db")
        case "mongomock":
            return MongoSagaStore(AsyncMongoMockClient()["shop"])
    return store_from_url(request.getfixturevalue(request.param))


@pytest.fixture
async def timeouts(store):
    if isinstance(store, InMemorySagaStore):
        yield store.timeouts
        return
    async with store:
        yield store.timeouts


async def test_a_row_can_be_due_at_the_calendars_end(timeouts):
    end = datetime.fromisoformat("9999-12-31T23:59:59.999Z")

    await timeouts.schedule(TimeoutRecord("t", "orders", end, PAYLOAD))

    assert not await timeouts.claim_due("orders", NOW, 10, LEASE)
    assert await timeouts.next_due("orders") == end
    await timeouts.delete("t")
    assert await timeouts.next_due("orders") is None


@pytest.mark.parametrize("value", [None, "soon", math.nan])
async def test_a_row_with_no_time_is_forecast_as_due_beside_one_that_is_not(mongo_url, value):
    async with MongoSagaStore(mongo_url) as store:
        for id in ("damaged", "later"):
            await store.timeouts.schedule(TimeoutRecord(id, "orders", NOW + LEASE, PAYLOAD))
        await on_mongodb(store, "availableAt", value)()

        assert await store.timeouts.next_due("orders") <= NOW


@pytest.mark.parametrize("value", [2**63 - 1, math.inf])
async def test_a_time_past_the_calendars_end_counts_as_its_end(mongo_url, value):
    async with MongoSagaStore(mongo_url) as store:
        await store.timeouts.schedule(TimeoutRecord("damaged", "orders", NOW, PAYLOAD))
        await on_mongodb(store, "availableAt", value)()

        assert (await store.timeouts.next_due("orders")).year == 9999
