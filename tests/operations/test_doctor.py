import asyncio
import sqlite3
from contextlib import closing
from dataclasses import dataclass
from datetime import timedelta

import psycopg
import pytest
from pymongo import WriteConcern

from servicebus import Bus, Process, ProcessContext, ProcessData
from servicebus.operations.doctor import examine_bus, examine_store, examine_transport
from servicebus.stores import store_from_url
from servicebus.stores.mongodb import MongoSagaStore
from servicebus.transports import transport_from_url
from tests.operations.parking import failed
from tests.operations.records import saga
from tests.servers.mongodb import ReplicaSet
from tests.servers.postgres import Postgres
from tests.servers.programs import free_port
from tests.servers.rabbitmq_clients import plain_channel
from tests.waiting import eventually


@dataclass
class Placed:
    correlation_id: str


@dataclass
class Charge:
    pass


@dataclass
class Data(ProcessData):
    pass


async def placed(message: Placed, data: Data, context: ProcessContext) -> None:
    pass


def orders(transport, store, **options):
    order = Process("Order", Data, **options)
    order.starts_with(placed)
    bus = Bus("orders", transport=transport, store=store, routes={Charge: "payments"})
    bus.include(order)
    return bus


def faults(findings):
    """Those about where the tests keep their files depend on the machine."""
    wrong = [it for it in findings if it.level in ("warning", "error") and "tmpfs" not in it.text]
    return [f"{it.level}: {it.text} {it.advice}" for it in wrong]


def assert_faults(findings, *expected):
    found = faults(findings)
    assert len(found) == len(expected), found
    assert all(part in line for part, line in zip(expected, found, strict=True)), found


@pytest.fixture
def sqlite_url(tmp_path):
    return f"sqlite:///{tmp_path}/bus.db"


@pytest.mark.parametrize("broker", ["sqlite_url", "postgres_url", "redis_url", "amqp_url"])
async def test_each_fault_of_topology_is_found_and_goes_when_it_is_mended(request, broker, sqlite_url):
    bus = orders(request.getfixturevalue(broker), sqlite_url)
    async with bus.store, bus.transport.connect() as connection:
        for _ in range(2):
            missing = ("Queue 'orders' does not exist", "error: The route of Charge", "'errors' does not")
            assert_faults(await examine_bus(bus), *missing)

        await connection.declare("orders", error_queue="errors")
        await connection.declare("payments")
        await asyncio.gather(*(connection.send(it, failed("a")) for it in ("errors", "orders", "payments")))
        assert_faults(
            await examine_bus(bus),
            "does not get what is published as Placed",
            "'orders' has no consumer, and 1 waiting",
            "'payments', which has no consumer",
            "'errors' has 1 waiting",
        )

        for queue in ("errors", "orders"):
            async with connection.browse(queue) as deliveries:
                async for delivery in deliveries:
                    delivery.ack()
        async with bus.consuming(), connection.consume("payments", lambda _: None, prefetch=1):

            async def is_well():
                return not faults(await examine_bus(bus))

            await eventually(is_well)


@pytest.mark.parametrize(
    ("declared", "expected"),
    [
        ({"arguments": {"x-queue-type": "quorum"}}, ["after 20 redeliveries"]),
        ({"arguments": {"x-queue-type": "quorum", "x-delivery-limit": 5}}, ["after 5 redeliveries"]),
        ({"arguments": {"x-queue-type": "quorum", "x-delivery-limit": -1}}, ["A policy"]),
        ({"arguments": {"x-message-ttl": 5000, "x-max-length": 9}}, ["5000 ms", "beyond 9", "Classic"]),
        ({"durable": False, "auto_delete": True}, ["not durable", "last consumer", "Classic"]),
    ],
)
async def test_rabbitmq_queues_that_lose_messages(amqp_url, declared, expected):
    with plain_channel(amqp_url) as other:
        other.queue_declare("errors", **{"durable": True, "auto_delete": False} | declared)

        findings = await examine_transport(transport_from_url(f"{amqp_url}?queue_type=quorum"), "errors")

    assert_faults(findings, *expected)


async def test_a_redis_that_forgets_and_one_of_another_format(start_redis):
    server = start_redis({"appendonly": "no", "appendfsync": "everysec"})
    transport = transport_from_url(server.url)

    findings = await examine_transport(transport, "errors")

    assert_faults(findings, "Set appendonly yes", "Set appendfsync always", "does not exist")
    assert server.client.keys() == []
    server.client.set("servicebus:format", "2")
    assert [(it.level, it.check) for it in await examine_transport(transport, "errors")] == [
        ("error", "format")
    ]


async def test_a_postgres_that_forgets_is_left_without_tables(postgres):
    with Postgres() as server:
        for setting in ("fsync", "full_page_writes", "synchronous_commit"):
            server.execute(f"ALTER SYSTEM SET {setting} = off")
        server.stop()
        server.start()

        findings = await examine_store(store_from_url(server.url()), {})

        assert_faults(findings, "Set fsync = on", "Set full_page_writes = on", "no saga tables")
        assert any("synchronous_commit is off" in it.text for it in findings)
        with psycopg.connect(server.url()) as db:
            assert not db.execute("SELECT FROM pg_tables WHERE schemaname = 'public'").fetchall()


async def test_a_mongodb_store_that_does_not_wait_is_left_without_collections(mongodb, mongo_url):
    findings = await examine_store(MongoSagaStore(mongo_url, write_concern=WriteConcern(w=1)), {})

    assert_faults(findings, "do not wait for the journal", "No worker has used")
    assert any("standalone" in it.text for it in findings)
    with mongodb.client() as client:
        assert mongo_url.rpartition("/")[2] not in client.list_database_names()


async def test_a_replica_set_that_confirms_before_its_journal(mongodb):
    with ReplicaSet() as servers, servers.client() as client:
        config = client.admin.command("replSetGetConfig")["config"]
        changes = {"version": config["version"] + 1, "writeConcernMajorityJournalDefault": False}
        client.admin.command("replSetReconfig", config | changes)

        findings = await examine_store(MongoSagaStore(servers.url("shop")), {})

    assert_faults(findings, "Set writeConcernMajorityJournalDefault", "No worker has used")
    assert not any("standalone" in it.text for it in findings)


@pytest.mark.parametrize("where", ["sqlite_url", "postgres_url", "mongo_url"])
async def test_sagas_that_newer_code_wrote(request, where):
    store = store_from_url(request.getfixturevalue(where))
    newer_state, newer_format = saga("b"), saga("c")
    newer_state["_saga"]["stateVersion"] = newer_format["_saga"]["format"] = 2
    async with store:
        await store.insert("orders.Order", saga("a"))
        await store.insert("node.Order", {"correlationId": "n"})
        assert_faults(await examine_store(store, {"orders.Order": 1}))

        await store.insert("orders.Order", newer_state)
        await store.insert("stock.Item", newer_format)

    found = sorted(faults(await examine_store(store, {"orders.Order": 1})))
    assert len(found) == 2
    assert "'b' has state of version 2" in found[0]
    assert "'c' is stored in format 2" in found[1]


async def test_a_sqlite_file_is_neither_made_nor_changed(tmp_path, sqlite_url):
    store, path = store_from_url(sqlite_url), tmp_path / "bus.db"
    assert_faults(await examine_store(store, {}), "There is no file")
    assert not path.exists()
    async with store:
        pass
    with closing(sqlite3.connect(path, isolation_level=None)) as db:
        db.execute("PRAGMA journal_mode = DELETE")
        before = path.read_bytes()
        assert_faults(await examine_store(store, {}), "journal mode is delete")
        assert path.read_bytes() == before
        db.execute("UPDATE servicebus_schema SET version = 9")
    assert_faults(await examine_store(store, {}), "in format 9")
    path.write_text("Not a database, and long enough to have been one.")
    assert_faults(await examine_store(store, {}), "cannot be read")


async def test_servers_that_are_away_are_each_reported_without_their_passwords():
    login = f"me:s3cret@127.0.0.1:{free_port()}"

    findings = await examine_bus(orders(f"amqp://{login}", f"postgresql://{login}/shop"))

    assert [it.check for it in findings if it.level == "error"] == ["connection", "connection"]
    assert "s3cret" not in repr(findings)


async def test_sagas_that_are_deleted_at_completion_or_kept_in_memory():
    findings = await examine_bus(orders("memory://", "memory://", keep_completed=timedelta(0)))

    assert_faults(findings, "orders.Order is deleted as it completes", "memory", "memory")
