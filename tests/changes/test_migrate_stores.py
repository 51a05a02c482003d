"""The copy between stores."""

import sqlite3
from contextlib import asynccontextmanager, closing
from dataclasses import replace
from datetime import UTC, datetime

import pytest
from bson import ObjectId
from pymongo import MongoClient

from servicebus import Bus, Limit, Process
from servicebus.errors import ConfigurationError, ServiceBusError, StoredFormatError, UsageError
from servicebus.formats.endpoints import ENDPOINTS
from servicebus.formats.timers import write_payload
from servicebus.formats.waiting import PAUSES, WaitingList
from servicebus.messages.outgoing import Outgoing
from servicebus.operations.migrate.reading import Side
from servicebus.operations.migrate.stores import StoreMigration
from servicebus.operations.migrate.workers import WorkerWatch
from servicebus.pipeline.shared_store import SharedStore
from servicebus.ports.store import TimeoutRecord
from servicebus.stores import store_from_url
from tests.changes import moving_shop as shop
from tests.field.site import saga

LATER = datetime(2040, 1, 1, tzinfo=UTC)


def make_bus(store, transport="memory://", **options):
    bus = Bus("shop", transport=transport, store=store, **options)
    bus.include(shop.order)

    @bus.handler(limit=Limit("bank", concurrency=1))
    async def credited(message: shop.Credited, context): ...

    return bus


@asynccontextmanager
async def opened(source_url, target_url):
    async with store_from_url(source_url) as source, store_from_url(target_url) as target:
        yield source, target


@pytest.fixture
async def stores(sqlite_url, tmp_path):
    async with opened(sqlite_url, f"sqlite:///{tmp_path}/new.db") as both:
        yield both


async def half_migrate(source, target):
    migration = StoreMigration(make_bus(source), target)
    survey = await migration.survey()
    await migration.copy(lambda _: None)
    return migration, survey


async def migrate(source, target):
    migration, survey = await half_migrate(source, target)
    await migration.verify()
    await migration.finish()
    return survey


async def contents(store):
    side = Side.of(store)
    rows = {(it, key): row for it in await side.data_types() async for key, row in side.rows_of(it)}
    return rows | {id: timer async for id, timer in side.timers_where(bool)}


def timer(id, queue, data_type=None):
    headers = {"SagaTimeout": f"saga:i-1:{data_type}:k"} if data_type else {}
    message = Outgoing(id=id, type="T", body="{}", source="x", created_at=1, headers=headers, due_at=2**41)
    return TimeoutRecord(id, queue, LATER, write_payload(message), claims=3)


async def put(store, data_type, key="k", **fields):
    await store.insert(data_type, {"correlationId": key, **fields})


@pytest.mark.parametrize(
    "urls",
    [("sqlite_url", "postgres_url"), ("postgres_url", "mongo_url"), ("mongo_url", "sqlite_url")],
    ids="-".join,
)
async def test_all_of_an_endpoint_is_copied_and_nothing_of_another(request, urls):
    waiting = WaitingList("limit", "bank")
    marks = {f"mark-{number}" for number in range(1100)}
    async with opened(*map(request.getfixturevalue, urls)) as (source, target):
        for key in ("", "a\0", "a\1", "Z", "\N{SNOWMAN}", "\U0010ffff!", *map(str, range(250))):
            await put(source, "shop.Order", key, big=2**70, nested={"$b": 1e16, "a": [-0.0]})
        await put(source, "shop.Order", "busy", _saga={"id": "r", "spilled": True, "format": "damaged"})
        await source.add_marks("r", marks)
        for mark in sorted(marks)[:20]:
            await source.add_marks("r", [mark])
        for name in ("shop.Dropped", "legacy.Refund", "servicebus:limit:bank", "servicebus:schedules:shop"):
            await put(source, name)
        for kind in (
            "history:shop.Order",
            "page:shop.Order",
            "retention:shop.Order",
            "link:legacy.Refund:a:b",
        ):
            await put(source, f"servicebus:{kind}")
        await put(source, PAUSES, "shop", changes=1)
        await put(source, ENDPOINTS, "shop", had=["legacy.Refund", "shop.Moved"])
        queues = ["shop", "servicebus.schedules:shop:v1", waiting.queue("shop")]
        queues += [f"servicebus.{kind}:shop" for kind in ("delayed", "commands", "outbox", "waiting")]
        for queue in queues:
            await source.timeouts.schedule(timer(queue, queue))
        await source.timeouts.schedule(timer("renamed", "old-name", "shop.Order"))
        await source.timeouts.schedule(replace(timer("unreadable", "shop"), payload="{"))
        ours = await contents(source)
        for name in ("shopping.Cart", "shop.eu.Order", "shop.Moved", "servicebus:history:shop.Moved"):
            await put(source, name)
        await put(source, "servicebus:limit:other")
        await put(source, PAUSES, "billing")
        await put(source, ENDPOINTS, "billing", sagas={"shop.Moved": {"name": "Moved", "types": []}})
        for queue in ("shop.eu", "servicebus.outbox:shopping", waiting.queue("shop:2")):
            await source.timeouts.schedule(timer(queue, queue))
        await source.timeouts.schedule(timer("moved away", "shop", "shop.Moved"))
        await put(target, "billing.Invoice")
        await target.timeouts.schedule(timer("billing", "billing"))
        before, already = await contents(source), await contents(target)

        survey = await migrate(source, target)

        assert await contents(target) == ours | already
        assert set(await target.find_marks("r", marks)) == marks
        assert await contents(source) == before
        assert sum(survey.counts.values()) == len(ours)
        assert "The data of other services stays: shop.Moved, shop.eu.Order, shopping.Cart." in survey.notes


async def test_a_row_that_node_wrote_is_copied_as_the_engine_reads_it(mongo_url, sqlite_url):
    row = {"_id": {"dataType": "shop.Order", "correlationId": "n"}, "version": 4}
    with MongoClient(mongo_url) as client:
        sagas = client.get_database()["serviceconnect.sagas"]
        sagas.insert_one(row | {"data": {"items": float("nan"), "at": LATER, "customer": ObjectId()}})
        async with opened(mongo_url, sqlite_url) as (source, target):
            with pytest.raises(
                StoredFormatError, match=r"shop.Order 'n' \(it has a number that is not finite"
            ):
                await migrate(source, target)
            sagas.update_one(row, {"$set": {"data.items": 2}})

            survey = await migrate(source, target)

            old, new = [await it.find_by_correlation_id("shop.Order", "n") for it in (source, target)]
    assert new.data == old.data | {"correlationId": "n"}
    assert any("import-timeouts" in it for it in survey.notes)


@pytest.mark.parametrize(
    ("damage", "named"),
    [
        ("servicebus_sagas SET document = '{\"items'", "shop.Order 'k'"),
        ("servicebus_sagas SET document = CAST(x'7bff' AS TEXT)", "shop.Order 'k'"),
        ("""servicebus_sagas SET document = '{"_saga": {"effects": 7}}'""", "shop.Order 'k'"),
        ("""servicebus_sagas SET document = '{"_saga": {"expiresAt": "soon"}}'""", "shop.Order 'k'"),
        ("servicebus_timeouts SET due_at = '2040-01-01'", "the timer 't'"),
    ],
)
async def test_a_row_that_cannot_be_copied_is_named_before_anything_is(stores, damage, named):
    source, target = stores
    await put(source, "shop.Order", items=1)
    await source.timeouts.schedule(timer("t", "shop"))
    with closing(sqlite3.connect(source.path)) as db, db:
        db.execute(f"UPDATE {damage}")

    with pytest.raises(StoredFormatError, match=named):
        await migrate(source, target)

    assert await contents(target) == {}


async def test_a_write_halfway_fails_the_verification_and_the_next_run_takes_it_along(stores):
    source, target = stores
    for key in ("changed", "deleted"):
        await put(source, "shop.Order", key, _saga={"id": key, "spilled": True})
        await source.add_marks(key, ["old"])
    await put(source, "shop.Order", "marked", _saga={"id": "marked", "spilled": True})
    await source.timeouts.schedule(timer("fired", "shop"))
    migration, _ = await half_migrate(source, target)
    found = await source.find_by_correlation_id("shop.Order", "changed")
    await source.update("shop.Order", found.data | {"items": 1}, found.concurrency_token)
    await source.delete("shop.Order", "deleted")
    await source.add_marks("marked", ["new"])
    await source.timeouts.delete("fired")
    await target.timeouts.schedule(early := timer("from the new web process", "servicebus.outbox:shop"))

    with pytest.raises(ServiceBusError, match=r"'changed'.*'deleted'.*marks of shop.Order 'marked'.*'fired'"):
        await migration.verify()
    await migrate(source, target)

    assert await contents(target) == await contents(source) | {early.id: early}
    assert [set(await target.find_marks(key, ["old"])) for key in ("changed", "deleted")] == [{"old"}, set()]


async def test_nothing_uses_a_half_copied_store(stores, tmp_path):
    source, target = stores
    migration, _ = await half_migrate(source, target)
    remedy = "Run the same `servicebus migrate` again"

    with pytest.raises(ConfigurationError, match=remedy):
        await make_bus(target).run()
    async with make_bus(target) as web:
        with pytest.raises(ConfigurationError, match=remedy):
            await web.find(shop.order, "k")
    async with store_from_url(f"sqlite:///{tmp_path}/third.db") as third:
        with pytest.raises(ConfigurationError, match=remedy):
            await migrate(target, third)
        with pytest.raises(ConfigurationError, match="has a part of a migration from"):
            await migrate(third, target)

    await migration.finish()
    async with make_bus(target).consuming() as bus:
        assert bus.ready


async def test_a_second_run_changes_nothing_and_never_undoes_work_on_the_target(stores):
    source, target = stores
    await put(source, "shop.Order")
    await source.timeouts.schedule(timer("t", "shop"))
    await migrate(source, target)
    await migrate(source, target)
    await target.timeouts.delete("t")

    with pytest.raises(ConfigurationError, match="already has other data of 'shop'"):
        await migrate(source, target)

    assert list(await contents(target)) == [("shop.Order", "k")]


async def test_one_database_under_two_urls_is_refused(postgres_url):
    async with opened(postgres_url, f"{postgres_url}?application_name=other") as (source, target):
        with pytest.raises(UsageError, match="is the store that the bus has now"):
            await migrate(source, target)
        assert await contents(source) == {}


async def test_it_says_what_it_leaves(stores, tmp_path):
    source, target = stores
    elsewhere = f"sqlite:///{tmp_path}/elsewhere.db"
    bus = shop.make_shop(transport="memory://", store=source, outbox=elsewhere, timeout_store=elsewhere)
    for name, options in {"Own": {"store": elsewhere}, "Kept": {"archive": elsewhere}}.items():
        process = Process(name, shop.Order, correlate_by="order_id", searchable=["items"], **options)
        process.starts_with(shop.added)
        bus.include(process)

    said = " ".join((await StoreMigration(bus, target).survey()).notes)

    for words in ("shop.Own has a store=", "archive of shop.Kept", "indexes of shop.Kept", "timeout_store="):
        assert words in said
    assert "outbox in the application's database" in said
    assert "context.transaction" in said


@pytest.mark.slow
async def test_workers_are_seen_when_they_start_halfway_and_when_they_are_paused(sqlite_url):
    bus = make_bus(sqlite_url, sqlite_url)
    async with bus, bus.store:
        watch = WorkerWatch(bus, SharedStore.of(bus.store))
        await watch.start()
        async with make_bus(sqlite_url, sqlite_url).consuming():
            await bus.send(shop.Placed("k"))
            await saga(bus, shop.order, "k")
            with pytest.raises(ServiceBusError, match=r"has workers running\. Stop"):
                await watch.check()
        await bus.pause(actor="test")
        async with make_bus(sqlite_url, sqlite_url).consuming():
            for look in (watch.check, watch.start):
                with pytest.raises(ServiceBusError, match="though it is paused"):
                    await look()
