"""An index is built beside running workers, and a build that fails or stalls shows by name."""

import asyncio
from contextlib import AsyncExitStack

import psycopg
import pytest

from servicebus import ConfigurationError, StoreUnavailableError
from servicebus.endpoint import search, watchdog
from servicebus.operations.doctor import examine_bus
from servicebus.stores import store_from_url
from servicebus.stores.postgres import fields as postgres_fields
from servicebus.stores.sqlite import fields as sqlite_fields
from tests.drivers import sqlite_probes
from tests.search.billing import TYPE, Open, billing, build, built, insert, saved
from tests.servers.mongodb import failing
from tests.stores.postgres_support import grant_as_documented, new_role, sql
from tests.waiting import eventually

TENANT = ("tenant",)
INDEXES = "SELECT indisvalid FROM pg_index WHERE indexrelid::regclass::text LIKE 'servicebus_search%'"
BUILDERS = "SELECT pid FROM pg_stat_progress_create_index WHERE datname = current_database()"


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(watchdog, "STALLED_AFTER", 0.2)
    monkeypatch.setattr("servicebus.endpoint.assembly.ROUND_SECONDS", 0.05)
    monkeypatch.setattr(search, "_INDEX_SECONDS", (0.1, 0.1))
    monkeypatch.setattr(postgres_fields, "_POLL_SECONDS", 0.05)


async def stall(bus, saying=""):
    """Waits until the health checks name the tenant's index, and gives what they say of it."""

    async def shown():
        health = (await bus.health()).get("stalled")
        stalls = health.data["stalls"] if health else ()
        named = (it["detail"] for it in stalls if it["name"] == f"index:{TYPE}.tenant")
        return next((detail for detail in named if saying in detail), None)

    return await eventually(shown)


async def handles_messages(bus, process, key):
    await bus.send(Open(key, "acme"))
    await eventually(lambda: bus.find(process, key))
    assert [name for name, it in (await bus.health()).items() if it.status == "unhealthy"] == []


@pytest.mark.parametrize("pooled", [False, True])
async def test_postgres_workers_outlive_a_build_that_is_held_up_and_then_killed(
    postgres_url, pgbouncer, pooled
):
    url = pgbouncer.before(postgres_url) if pooled else postgres_url
    async with AsyncExitStack() as stack:
        store = await stack.enter_async_context(store_from_url(url))
        await insert(store, saved("before", tenant="acme"))
        # A concurrent build waits for every transaction that has written.
        report = stack.enter_context(psycopg.connect(postgres_url))
        report.execute("UPDATE servicebus_sagas SET token = token WHERE false")
        workers = [billing(url) for _ in range(3)]
        await asyncio.gather(*(stack.enter_async_context(bus.consuming()) for bus, _ in workers[:2]))
        [(builder,)] = await eventually(lambda: sql(postgres_url, BUILDERS))
        bus, process = workers[2]
        await stack.enter_async_context(bus.consuming())

        await handles_messages(bus, process, "during")
        await stall(bus)
        assert (sql(postgres_url, BUILDERS), sql(postgres_url, INDEXES)) == ([(builder,)], [(False,)])
        sql(postgres_url, "SELECT pg_terminate_backend(%s)", builder)
        report.rollback()

        await eventually(lambda: built(bus))
        assert sql(postgres_url, INDEXES) == [(True,), (True,)]
        assert await store.find_keys(TYPE, TENANT, ["acme"]) == ["before", "during"]


async def test_a_postgres_role_that_may_not_index_works_on_and_gives_the_statement(postgres_url):
    async with store_from_url(postgres_url) as store:
        await insert(store, saved("before", tenant="acme"))
    role, url = new_role(postgres_url)
    grant_as_documented(postgres_url, "postgresql.md", role, "worker")
    bus, process = billing(url)
    async with bus.consuming():
        detail = await stall(bus, "must be owner")
        await handles_messages(bus, process, "during")
        assert f"The search index {TYPE}.tenant is not built." in [it.text for it in await examine_bus(bus)]

        # It waits for the worker's open transactions, so it must not block their event loop.
        await asyncio.to_thread(sql, postgres_url, detail.partition("as the table's owner: ")[2])

        assert await bus.saga_stores[TYPE].find_keys(TYPE, TENANT, ["acme"]) == ["before", "during"]


async def test_a_postgres_index_of_any_name_is_used_before_there_are_statistics(postgres_url):
    odd, path = "it's 100%s servicebus_sagas \\", ("größe-1",)
    async with store_from_url(postgres_url) as store:
        await store.build_index(odd, path)
        sql(
            postgres_url,
            """INSERT INTO servicebus_sagas (data_type, correlation_id, token, status, effects, document)
            SELECT %s, n, 't', 'running', 0, '{"größe-1": "common"}'
            FROM generate_series(10000, 29999) AS n""",
            odd,
        )
        assert await store.find_keys(odd, path, ["common"], start="2", limit=2) == ["20000", "20001"]
    reads = "SELECT idx_tup_read FROM pg_stat_user_indexes WHERE indexrelname LIKE 'servicebus_search%'"
    assert await eventually(lambda: sql(postgres_url, reads)[0][0]) == 2


async def test_mongodb_workers_start_and_work_while_a_build_hangs(mongodb, mongo_url):
    async with store_from_url(mongo_url) as store, AsyncExitStack() as stack:
        await insert(store, saved("before", tenant="acme"))
        (first, _), (second, process) = billing(mongo_url), billing(mongo_url)
        with failing([mongodb], "hangAfterStartingIndexBuildUnlocked"):
            async with first.consuming():
                await stall(first)
                await stack.enter_async_context(second.consuming())
            await handles_messages(second, process, "during")
            assert await store.find_keys(TYPE, TENANT, ["acme"]) is None

        await eventually(lambda: built(second))
        assert await store.find_keys(TYPE, TENANT, ["acme"]) == ["before", "during"]


async def test_a_full_mongodb_collection_says_so_until_there_is_room(mongodb, mongo_url):
    bus, process = billing(mongo_url)
    async with store_from_url(mongo_url) as store:
        sagas = store._connector.current().sagas
        spare = range(64 - len(await sagas.index_information()))
        await sagas.database.command(
            "createIndexes", sagas.name, indexes=[{"key": {f"n{n}": 1}, "name": f"n{n}"} for n in spare]
        )
        async with bus.consuming():
            await stall(bus, "at most 64 indexes")
            await handles_messages(bus, process, "during")
            await sagas.database.command("dropIndexes", sagas.name, index=["n0", "n1"])
            await eventually(lambda: built(bus))


async def test_a_sqlite_build_lets_saves_in_and_another_worker_finishes_it(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite_fields, "_ROWS_IN_A_COMMIT", 2)
    url, keys = f"sqlite:///{tmp_path}/sagas.db", [f"{number:03}" for number in range(200)]
    async with store_from_url(url) as store:
        await insert(store, *(saved(key, tenant="acme") for key in keys))
        building = asyncio.create_task(store.build_index(TYPE, TENANT))
        while await store._database.query(lambda db: not _has_terms(db)):
            pass
        await store.delete(TYPE, keys[0])
        await store.delete(TYPE, keys[-1])
        await insert(store, saved("0", tenant="acme"))
        assert building.cancel()
        assert await store.find_keys(TYPE, TENANT, ["acme"]) is None
        sqlite_probes.sql(
            store.path, "UPDATE servicebus_sagas SET document = '{' WHERE correlation_id = '198'"
        )

    async with store_from_url(url) as store:
        await store.build_index(TYPE, TENANT)
        assert await store.find_keys(TYPE, TENANT, ["acme"], limit=500) == ["0", *keys[1:-2]]


def _has_terms(db):
    tables = db.execute("SELECT 1 FROM sqlite_master WHERE name = 'servicebus_search_terms'").fetchall()
    return tables and db.execute("SELECT 1 FROM servicebus_search_terms").fetchall()


async def test_a_file_with_no_searchable_saga_has_no_triggers(tmp_path):
    bus, process = billing(f"sqlite:///{tmp_path}/sagas.db", ())
    async with bus.consuming():
        await handles_messages(bus, process, "1")
    assert not sqlite_probes.sql(
        tmp_path / "sagas.db", "SELECT 1 FROM sqlite_master WHERE name LIKE '%search%'"
    )


async def test_a_store_that_is_away_fails_the_build_by_name(monkeypatch):
    bus, _ = billing("memory://")

    async def away(*_):
        raise StoreUnavailableError("It is away.")

    monkeypatch.setattr(bus.saga_stores[TYPE], "build_index", away)
    with pytest.raises(ConfigurationError, match=rf"index {TYPE}\.\S+ could not be built. It is away."):
        await build(bus)


async def test_a_sqlite_save_costs_the_same_however_many_sagas_are_indexed(tmp_path):
    async with store_from_url(f"sqlite:///{tmp_path}/sagas.db") as store:
        await store.build_index(TYPE, TENANT)

        async def steps_with(count):
            await insert(store, *(saved(f"{count}-{number}", tenant="acme") for number in range(count)))
            steps = []
            await store._database.change(lambda db: db.set_progress_handler(lambda: steps.append(1), 1))
            token = await store.insert(TYPE, saved("1", tenant="acme"))
            await store.update(TYPE, saved("1", tenant="zeta"), token)
            await store.delete(TYPE, "1")
            await store._database.change(lambda db: db.set_progress_handler(None, 1))
            return len(steps)

        assert await steps_with(10) * 1.2 > await steps_with(500)
