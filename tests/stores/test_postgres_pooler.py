"""Behind PgBouncer, where each transaction may get another session."""

import asyncio
from contextlib import AsyncExitStack
from dataclasses import dataclass
from datetime import timedelta
from urllib.parse import quote

import psycopg
import pytest
from psycopg_pool import AsyncConnectionPool

from servicebus import Bus, ConfigurationError, RetryPolicy, StoreUnavailableError
from servicebus.stores import PostgresSagaStore
from servicebus.testing.store_contract.documents import ORDER, load, record
from tests.servers.pgbouncer import PgBouncer
from tests.stores.postgres_support import new_role, sql
from tests.waiting import eventually

SCHEMAS = "SELECT schemaname FROM pg_tables WHERE tablename = 'servicebus_sagas' ORDER BY 1"


@dataclass
class Debit:
    number: int


@dataclass
class Credit:
    number: int


@pytest.fixture
def url(pgbouncer, postgres_url):
    return pgbouncer.before(postgres_url)


@pytest.fixture
def one_session(postgres, postgres_url):
    """What one client sets, the next one finds."""
    with PgBouncer(postgres, default_pool_size=1, server_idle_timeout=0) as pooler:
        yield pooler.before(postgres_url)


@pytest.mark.parametrize("callers_pool", [False, True])
async def test_each_handlers_rows_reach_its_own_table(url, callers_pool):
    sql(url, "CREATE TABLE debits (n int); CREATE TABLE credits (n int)")
    async with AsyncExitStack() as stack:
        pool = AsyncConnectionPool(url, max_size=10, open=False)
        store = PostgresSagaStore(await stack.enter_async_context(pool) if callers_pool else url)
        bus = Bus("ledger", transport="memory://", store=store, retry=RetryPolicy(attempts=1))

        @bus.handler(transactional=True)
        async def debit(message: Debit, context):
            await context.transaction.execute("INSERT INTO debits VALUES (%s)", [message.number])

        @bus.handler(transactional=True)
        async def credit(message: Credit, context):
            await context.transaction.cursor().executemany(
                "INSERT INTO credits VALUES (%s)", [[message.number]]
            )

        async def settled():
            [(rows,)] = sql(url, "SELECT (SELECT count(*) FROM debits) + (SELECT count(*) FROM credits)")
            return rows + await wire.depth("errors") >= 600

        async with bus.consuming(), bus.transport.connect() as wire:
            for number in range(600):
                await bus.send((Credit if number % 2 else Debit)(number))
            await eventually(settled)

    assert sql(url, "SELECT n FROM debits ORDER BY n") == [(n,) for n in range(0, 600, 2)]
    assert sql(url, "SELECT n FROM credits ORDER BY n") == [(n,) for n in range(1, 600, 2)]


@pytest.mark.parametrize(("pooled", "prepared"), [(False, 1), (True, 0)])
async def test_a_handlers_statements_are_prepared_only_on_a_direct_connection(
    url, postgres_url, pooled, prepared
):
    pool = AsyncConnectionPool(url if pooled else postgres_url, min_size=2, open=False)
    async with pool, PostgresSagaStore(pool) as store:
        async with store.transaction() as connection:
            await connection.execute("SELECT 1", prepare=True)
            found = await connection.execute("SELECT count(*) FROM pg_prepared_statements")
            assert await found.fetchall() == [(prepared,)]

        assert connection.prepare_threshold == 5


@pytest.mark.parametrize("ignored", ["", "options"], ids=["refused", "dropped"])
async def test_the_urls_options_hold_though_the_pooler_does_not_pass_them_on(postgres, postgres_url, ignored):
    sql(postgres_url, 'CREATE SCHEMA "My bus%"; CREATE SCHEMA shop; CREATE TABLE shop.orders (id text)')
    options = (
        r'-c search_path="My\ bus%",shop --statement-timeout=7s -cdefault_transaction_isolation=serializable'
    )
    with PgBouncer(postgres, ignore_startup_parameters=ignored, default_pool_size=1) as pooler:
        url = pooler.before(postgres_url)
        async with PostgresSagaStore(f"{url}?options={quote(options)}") as store:
            await store._check_for_worker("orders")
            await store.insert(ORDER, record("1"))
            async with store.transaction() as connection:
                await connection.execute(
                    """INSERT INTO orders
                    SELECT current_setting(unnest(ARRAY['statement_timeout', 'transaction_isolation']))"""
                )
                await store.insert(ORDER, record("2"))
            assert len(await store.list_sagas()) == 2
            assert await store.count_by_status(ORDER) == {"open": 2}

        assert (
            sql(url, "SELECT name FROM pg_settings WHERE source = 'session' AND name ~ 'path|timeout'") == []
        )
    assert sql(postgres_url, SCHEMAS) == [("My bus%",)]
    assert sql(postgres_url, "SELECT id FROM shop.orders") == [("7s",), ("serializable",)]


async def test_a_roles_search_path_picks_the_schema(postgres, postgres_url):
    role, as_role = new_role(postgres_url)
    sql(postgres_url, f"CREATE SCHEMA bus AUTHORIZATION {role}; ALTER ROLE {role} SET search_path = bus")
    async with PostgresSagaStore(postgres_url):
        sql(postgres_url, f"GRANT SELECT ON servicebus_schema TO {role}")

    with PgBouncer(postgres, users=[role]) as pooler:
        pool = AsyncConnectionPool(pooler.before(as_role), open=False)
        async with pool, PostgresSagaStore(pool) as store:
            await store.insert(ORDER, record("1"))

    assert sql(postgres_url, "SELECT correlation_id FROM bus.servicebus_sagas") == [("1",)]


async def test_what_another_client_left_in_the_session_leads_no_write_astray(one_session, postgres_url):
    sql(
        postgres_url,
        "CREATE SCHEMA tenant; CREATE TABLE tenant.orders (id text); CREATE TABLE orders (id text)",
    )
    sql(one_session, "SET search_path = tenant")

    async with PostgresSagaStore(one_session) as store:
        await store.insert(ORDER, record("1"))
        async with store.transaction() as connection:
            await connection.execute("INSERT INTO orders VALUES ('2')")
            await store.insert(ORDER, record("2"))
        assert (await load(store, "2")).data == record("2")

    assert sql(postgres_url, SCHEMAS) == [("public",)]
    assert sql(postgres_url, "SELECT id FROM public.orders") == [("2",)]


async def test_a_schema_that_the_callers_pool_set_is_kept_and_never_doubled(one_session, postgres_url):
    async def configure(connection):
        await connection.execute("SET search_path = bus")
        await connection.commit()

    sql(postgres_url, "CREATE SCHEMA bus")
    async with AsyncConnectionPool(one_session, configure=configure, open=False) as pool:
        await pool.wait()
        async with PostgresSagaStore(pool) as store:
            sql(one_session, "RESET search_path")
            await store.insert(ORDER, record("1"))

        with pytest.raises(ConfigurationError, match=r"schema bus.*ALTER ROLE"):
            await PostgresSagaStore(pool).__aenter__()

    assert sql(postgres_url, SCHEMAS) == [("bus",)]
    assert sql(postgres_url, "SELECT correlation_id FROM bus.servicebus_sagas") == [("1",)]


async def test_many_workers_make_the_schema_at_once(url):
    async def work(key):
        async with PostgresSagaStore(url) as store:
            await store.insert(ORDER, record(key))

    await asyncio.gather(*(work(str(number)) for number in range(12)))

    assert sql(url, "SELECT count(*) FROM servicebus_sagas") == [(12,)]
    assert sql(url, "SELECT FROM pg_locks WHERE locktype = 'advisory'") == []


async def test_statement_mode_is_refused_only_for_what_needs_a_transaction(postgres, postgres_url):
    with PgBouncer(postgres, pool_mode="statement") as pooler:
        store = PostgresSagaStore(pooler.before(postgres_url))
        with pytest.raises(ConfigurationError, match="pool_mode = transaction"):
            await store.__aenter__()

        async with PostgresSagaStore(postgres_url), store:
            await store._check_for_worker("ledger")
            await store.insert(ORDER, record("1"))
            bus = Bus("ledger", transport="memory://", store=store)

            @bus.handler(transactional=True)
            async def debit(message: Debit, context): ...

            with pytest.raises(ConfigurationError, match="pool_mode = transaction"):
                await bus.consuming().__aenter__()


@pytest.mark.parametrize(
    ("databases", "user", "reason"),
    [
        ("shop", "postgres", "no such database: shoq"),
        ("*", "postgres", 'database "shoq" does not exist'),
        ("*", "stranger", "authentication failed"),
    ],
)
async def test_a_wrong_name_is_a_wrong_setting_and_no_outage(postgres, databases, user, reason):
    with PgBouncer(postgres, databases=databases, server_login_retry=3600) as pooler:
        url = pooler.before(postgres.url("shoq")).replace("postgres@", f"{user}@")
        with pytest.raises(ConfigurationError, match=reason):
            await PostgresSagaStore(url, timeout=timedelta(hours=1)).__aenter__()


def test_the_pooler_of_these_tests_does_mix_up_prepared_statements(one_session):
    with psycopg.connect(one_session, autocommit=True) as first, psycopg.connect(one_session) as second:
        first.execute("SELECT 1", prepare=True)
        with pytest.raises(psycopg.errors.DuplicatePreparedStatement):
            second.execute("SELECT 2", prepare=True)
        second.rollback()


async def test_a_pooler_that_first_met_a_read_only_server_is_used_once_it_takes_writes(
    url, postgres_url, postgres
):
    name = postgres_url.rpartition("/")[2]
    postgres.execute(f"ALTER DATABASE {name} SET default_transaction_read_only = on")
    with pytest.raises(StoreUnavailableError, match="read-only"):
        await PostgresSagaStore(url).__aenter__()

    postgres.execute(f"ALTER DATABASE {name} RESET ALL")
    postgres.execute(
        f"SELECT pg_terminate_backend(pid, 30000) FROM pg_stat_activity WHERE datname = '{name}'"
    )

    async with PostgresSagaStore(url) as store:
        await store.insert(ORDER, record("1"))
        assert (await load(store, "1")).data == record("1")
