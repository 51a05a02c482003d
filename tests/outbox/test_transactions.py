"""A message leaves if and only if the caller's rows commit, whichever library wrote them."""

import asyncio
import sqlite3
import subprocess
import sys
from contextlib import asynccontextmanager, closing, suppress

import psycopg
import pytest
from psycopg_pool import AsyncConnectionPool
from pymongo import AsyncMongoClient

from servicebus import Bus, ConfigurationError, StoredFormatError, UsageError
from servicebus.stores import MongoSagaStore, PostgresSagaStore
from tests.outbox.callers import KINDS, Placed, Undo, and_pooled, orders, path_of, query, waiting
from tests.outbox.shop import relay_all, shop
from tests.servers.mongodb import ReplicaSet
from tests.servers.programs import free_port


def kinds(*names):
    return pytest.mark.parametrize("kind", and_pooled(names), indirect=True)


def placing(id):
    async def script(app):
        async with app.transaction():
            await app.place(id)

    return script


async def test_only_what_commits_leaves(kind, url):
    async def script(app):
        # No worker has ever run, so this one finds no tables, and may take its own away again.
        with suppress(Undo):
            async with app.transaction():
                await app.place("rolled back")
                raise Undo
        async with app.transaction():
            await app.send("sent first")
            await app.save("sent first")
        with suppress(Undo):
            async with app.transaction():
                await app.send("sent first, rolled back")
                raise Undo
        async with app.transaction():
            await app.place("kept")
            if app.savepoint:
                with suppress(Undo):
                    async with app.nested():
                        await app.place("savepoint")
                        raise Undo
            assert len(waiting(url)) == 1

    await kind.run(shop(url, f"amqp://127.0.0.1:{free_port()}")[0], url, script)

    bus, got = shop(url)
    await relay_all(bus, url)
    assert sorted(got) == orders(url) == ["kept", "sent first"]


async def test_autocommit_is_refused(kind, url):
    bus, got = shop(url)

    with pytest.raises(UsageError, match="no transaction open"):
        await kind.run(bus, url, lambda app: app.send("A"), autocommit=True)

    await relay_all(bus, url)
    assert got == []


@kinds("sqlite3", "django-sqlite", "psycopg", "async-session-postgres")
async def test_another_database_is_refused_and_its_transaction_goes_on(kind, url, new_database):
    await kind.run(shop(url)[0], url, placing("tables are here too"))

    async def script(app):
        async with app.transaction():
            await app.save("A")
            with pytest.raises(ConfigurationError, match="would never leave"):
                await app.send("A")

    await kind.run(shop(new_database(kind.server))[0], url, script)

    assert (len(orders(url)), len(waiting(url))) == (2, 1)


@kinds("pymongo", "motor")
async def test_another_replica_set_is_refused(kind, url, other_replicas):
    with pytest.raises(ConfigurationError, match=other_replicas.members[0].address):
        await kind.run(shop(other_replicas.url("shop"))[0], url, placing("A"))

    assert waiting(url) == []


@pytest.fixture(scope="module")
def other_replicas(replicas):
    with ReplicaSet() as servers:
        yield servers


@pytest.mark.parametrize(("kind", "other"), [("sqlite3", "mongo"), ("pymongo", "sqlite")], indirect=["kind"])
async def test_another_kind_of_database_is_refused(kind, url, other, new_database):
    with pytest.raises(ConfigurationError, match=r"SQLite.*MongoDB|MongoDB.*SQLite"):
        await kind.run(shop(new_database(other))[0], url, placing("A"))


async def test_a_standalone_mongodb_is_refused_on_connecting(mongo_url):
    with pytest.raises(ConfigurationError, match="replica set"):
        await shop(mongo_url)[0].__aenter__()


@pytest.mark.parametrize("kind", [name for name, kind in KINDS.items() if not kind.blocking], indirect=True)
async def test_the_blocking_sender_refuses_what_must_be_awaited(kind, url):
    with pytest.raises(UsageError, match=r"await bus\.send"):
        await kind.run(shop(url)[0], url, placing("A"), blocking=True)


@kinds("django-sqlite")
async def test_django_is_pointed_to_the_blocking_sender(kind, url):
    with pytest.raises(UsageError, match="sync_to_async"):
        await kind.run(shop(url)[0], url, placing("A"), blocking=False)


@kinds("sqlite3", "psycopg", "pymongo")
async def test_async_code_may_pass_a_blocking_connection(kind, url):
    bus, got = shop(url)
    async with kind.open(url, False) as app:
        app.bus = bus
        await placing("A")(app)

    await relay_all(bus, url)
    assert got == ["A"]


@kinds("psycopg")
async def test_the_applications_search_path_does_not_matter_and_lost_tables_come_back(kind, url):
    bus, got = shop(url)
    await kind.run(bus, url, placing("A"))
    query(url, "DROP SCHEMA public CASCADE; CREATE SCHEMA public")

    with psycopg.connect(url) as connection:
        connection.isolation_level = psycopg.IsolationLevel.SERIALIZABLE
        connection.execute("SET LOCAL search_path = tenant")
        await bus.send(Placed("B"), transaction=connection)

    await relay_all(bus, url)
    assert got == ["B"]


@kinds("django-sqlite", "session-sqlite")
async def test_a_send_that_opens_the_transaction_waits_for_a_busy_file(kind, url):
    bus, got = shop(url)

    async def script(app):
        for number in range(25):
            async with app.transaction():
                await app.send(str(number))

    async with bus.consuming():
        await asyncio.gather(*(kind.run(bus, url, script) for _ in range(4)))
    await relay_all(bus, url)
    assert len(got) == 100


@kinds("sqlite3")
async def test_tables_of_a_later_release_are_left_alone(kind, url):
    bus, _ = shop(url)
    await kind.run(bus, url, placing("A"))
    query(url, "UPDATE servicebus_schema SET version = 99")

    with pytest.raises(StoredFormatError, match="format 99"):
        await kind.run(bus, url, placing("B"))


@kinds("sqlite3")
async def test_wrong_settings_and_objects_are_named(url):
    with closing(sqlite3.connect(path_of(url))) as db:
        with pytest.raises(ConfigurationError, match="outbox=True"):
            await Bus("shop").send(Placed("A"), to="shop", transaction=db)
        with pytest.raises(UsageError, match=r"sqlite3\.Cursor"):
            await shop(url)[0].send(Placed("A"), transaction=db.cursor())
    with closing(sqlite3.connect(":memory:")) as db, pytest.raises(ConfigurationError, match="in memory"):
        await shop(url)[0].send(Placed("A"), transaction=db)
    with pytest.raises(ConfigurationError, match="InMemorySagaStore"):
        shop(True, store="memory://")[0].check()


def test_no_library_is_loaded_that_the_caller_has_not(tmp_path):
    program = """
import dataclasses, sqlite3, sys, servicebus
bus = servicebus.Bus("shop", outbox="sqlite:///app.db")
with sqlite3.connect("app.db") as db:
    bus.blocking().publish(dataclasses.make_dataclass("Ping", [])(), transaction=db)
print([*{"django", "sqlalchemy", "psycopg", "pymongo", "motor", "kombu"} & sys.modules.keys()])
"""
    assert subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True) == "[]\n"
    assert len(waiting(f"sqlite:///{tmp_path}/app.db")) == 1


@kinds("django-sqlite")
async def test_the_none_that_atomic_gives_is_not_taken_for_no_transaction(kind, url):
    bus, _ = shop(url)

    async def script(app):
        async with app.transaction() as given:
            for call in (app.bus.send, app.bus.publish):
                with pytest.raises(UsageError, match=r"django\.db\.connection"):
                    call(Placed("A"), transaction=given)

    await kind.run(bus, url, script)
    async with bus, bus.transport.connect() as wire:
        for call in (bus.send, bus.publish):
            with pytest.raises(UsageError, match="is None"):
                await call(Placed("A"), transaction=None)
        assert await wire.depth("shop") == 0


@asynccontextmanager
async def store_on_own_connections(url):
    if url.startswith("mongodb"):
        async with AsyncMongoClient(url) as client:
            yield MongoSagaStore(client.get_default_database())
    else:
        async with AsyncConnectionPool(url, min_size=1, open=False) as pool:
            yield PostgresSagaStore(pool)


@kinds("psycopg", "pymongo")
async def test_the_blocking_sender_never_uses_the_callers_pool_off_its_loop(kind, url, new_database, request):
    other = request.getfixturevalue("other_replicas").url("shop") if kind.server == "mongo" else None
    async with store_on_own_connections(url) as store:
        bus, got = shop(store)
        with pytest.raises(ConfigurationError, match=r"URL, or first enter `async with bus:`"):
            await kind.run(bus, url, placing("too soon"))

        async with bus:
            await kind.run(bus, url, placing("A"))
            with pytest.raises(ConfigurationError, match="would never leave"):
                await kind.run(bus, other or new_database(kind.server), placing("elsewhere"))
        await relay_all(bus, url)

    assert got == orders(url) == ["A"]


@kinds("psycopg")
async def test_an_outbox_needs_only_one_connection(kind, url):
    bus, got = shop(PostgresSagaStore(url, max_connections=1))
    await kind.run(bus, url, placing("A"))

    await relay_all(bus, url)
    assert got == ["A"]
