"""A Node service's recorded rows, taken over on real MongoDB."""

import asyncio
import json
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest
from bson import ObjectId
from pymongo import MongoClient

from servicebus import StoreUnavailableError
from servicebus.bus import view_of
from servicebus.endpoint.takeover.stored import import_timeouts
from servicebus.stores import MongoSagaStore
from servicebus.stores.mongodb.timeouts import MongoTimeoutStore
from servicebus.testing import Harness
from tests.cli.conftest import cli  # noqa: F401
from tests.compat.orders import OrderState, StartOrder, make_bus, order
from tests.compat.recordings import document

KEY = document("saga")["_id"]["correlationId"]
DUE = document("timeout")["runAt"].replace(tzinfo=UTC)
MINUTE = timedelta(minutes=1)


@pytest.fixture
def database(mongo_url):
    with MongoClient(mongo_url) as client:
        database = client.get_default_database()
        database["serviceconnect.sagas"].insert_one(document("saga"))
        yield database


@pytest.fixture
def command(cli, mongo_url):  # noqa: F811
    line = ["sagas", "import-timeouts", "--bus", "tests.compat.orders:bus", "--store", mongo_url]
    return lambda *more: cli(*line, *more)


def pending(database, recording="timeout", **changes):
    row = document(recording) | ({"_id": ObjectId(), **changes} if changes else {})
    database["serviceconnect.timeouts"].insert_one(row)


def rows(database):
    return {
        name: found for name in database.list_collection_names() if (found := list(database[name].find()))
    }


def harness_on(url):
    return Harness(make_bus(), store=MongoSagaStore(url), start=DUE - MINUTE)


async def test_a_row_is_opened_changed_and_keeps_the_fields_that_python_does_not_know(database, mongo_url):
    added = {"data.customerName": "Ann", "data.couponCode": "x"}
    database["serviceconnect.sagas"].update_one({}, {"$set": added})
    async with harness_on(mongo_url) as harness:
        expected = OrderState("pending", Decimal("42.5"), "Ann", correlation_id=KEY)
        assert await harness.find(order, KEY) == expected
        await harness.deliver(StartOrder(KEY))

    (row,) = database["serviceconnect.sagas"].find()
    assert (row["_id"], row["version"]) == (document("saga")["_id"], 2)
    kept = [row["data"][name] for name in ("status", "customer_name", "couponCode")]
    assert kept == ["started again", "Ann", "x"]


async def test_the_blank_row_of_a_start_that_never_finished_has_the_defaults(database, mongo_url):
    database["serviceconnect.sagas"].replace_one({}, document("saga_inserted"))
    async with harness_on(mongo_url) as harness:
        assert await harness.find(order, KEY) == OrderState(correlation_id=KEY)


@pytest.mark.parametrize("recording", ["timeout", "timeout_claimed"])
def test_an_imported_timeout_fires_on_time_and_once(database, mongo_url, command, recording):
    async def reasons_after(minutes):
        async with harness_on(mongo_url) as harness:
            await harness.advance(minutes * MINUTE)
            return (await harness.find(order, KEY)).reasons

    pending(database, recording)
    assert command().stdout == "Imported 1 timeout.\n"
    assert command().stdout == "Imported 0 timeouts.\nSkipped 1 imported before.\n"
    assert len(database["serviceconnect.sagas"].find_one()["data"]["_saga"]["timeouts"]) == 1

    assert asyncio.run(reasons_after(0.99)) == []
    assert asyncio.run(fire(mongo_url)) == ["unpaid"]
    assert json.loads(command("--json").stdout)["already_imported"] == 1
    assert asyncio.run(fire(mongo_url)) == ["unpaid"]


async def fire(url):
    async with Harness(make_bus(), store=MongoSagaStore(url), start=DUE) as harness:
        await harness.settle()
        return (await harness.find(order, KEY)).reasons


def test_a_dry_run_writes_nothing_and_no_run_touches_the_shared_collection(database, command):
    pending(database)
    pending(database, sagaDataType="AnotherServicesState")
    pending(database, sagaCorrelationId="completed long ago")
    before = rows(database)
    expected = {
        "saga_types": ["OrderState"],
        "imported": 1,
        "already_imported": 0,
        "orphaned": 1,
        "refused": [],
    }

    assert json.loads(command("--dry-run", "--json").stdout) == {"dry_run": True, **expected}
    assert rows(database) == before
    assert json.loads(command("--json").stdout) == {"dry_run": False, **expected}
    assert rows(database)["serviceconnect.timeouts"] == before["serviceconnect.timeouts"]
    assert len(rows(database)["servicebus.timeouts"]) == 1


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"name": "Shop.Unknown"}, "no handler for the timeout 'Shop.Unknown'"),
        ({"payload": {}}, "PaymentTimeout.reason"),
        ({"payload": 7}, "not an object"),
        ({"runAt": "soon"}, "not a date"),
        ({"sagaCorrelationId": {"$ne": ""}}, "sagaCorrelationId is a dict"),
    ],
)
def test_a_timeout_that_could_not_fire_is_named_and_stops_no_other(database, command, changes, reason):
    pending(database, **changes)
    pending(database)

    result = command()

    assert (result.returncode, result.stdout.splitlines()[0]) == (1, "Imported 1 timeout.")
    assert reason in result.stdout


def test_finding_none_says_what_was_looked_for(database, command):
    assert "serviceconnect.timeouts has none for OrderState" in command().stdout


async def test_an_interrupted_import_is_finished_by_the_next(database, mongo_url, monkeypatch):
    async def fail(*_):
        raise StoreUnavailableError("gone")

    pending(database)
    bus = make_bus(transport="memory://", store=mongo_url)
    with monkeypatch.context() as patch:
        patch.setattr(MongoTimeoutStore, "schedule", fail)
        with pytest.raises(StoreUnavailableError):
            await import_timeouts(bus.name, view_of(bus).adapters())

    assert (await import_timeouts(bus.name, view_of(bus).adapters())).already_imported == 1
    assert database["servicebus.timeouts"].count_documents({}) == 1
    assert await fire(mongo_url) == ["unpaid"]


async def test_two_imports_at_once_share_several_pages_of_timeouts(database, mongo_url):
    ids = [{"dataType": "OrderState", "correlationId": f"k-{n}"} for n in range(600)]
    database["serviceconnect.sagas"].insert_many(document("saga") | {"_id": id} for id in ids)
    later = {"runAt": datetime(2040, 1, 1, tzinfo=UTC)}
    database["serviceconnect.timeouts"].insert_many(
        document("timeout") | {"_id": ObjectId(), "sagaCorrelationId": id["correlationId"], **later}
        for id in ids * 2
    )
    bus = make_bus(transport="memory://", store=mongo_url)

    results = await asyncio.gather(
        import_timeouts(bus.name, view_of(bus).adapters()), import_timeouts(bus.name, view_of(bus).adapters())
    )

    assert (sum(it.imported for it in results), [it.refused for it in results]) == (1200, [[], []])
    assert database["servicebus.timeouts"].count_documents({}) == 1200
    assert database["serviceconnect.sagas"].count_documents({"data._saga.timeouts": {"$size": 2}}) == 600
