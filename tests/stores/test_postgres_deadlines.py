"""Connections that go silent, statements that are slow, and tables that stay locked."""

import asyncio
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from datetime import timedelta

import psycopg
import pytest
from psycopg_pool import AsyncConnectionPool

from servicebus import RetryPolicy, StoreUnavailableError
from servicebus.stores import PostgresSagaStore
from servicebus.testing.store_contract.documents import ORDER, load, record
from servicebus.transports import InMemoryTransport
from tests.servers.postgres import Postgres
from tests.servers.rabbitmq_clients import Relay
from tests.stores.postgres_support import new_role, sql
from tests.transactional.ledger import Post, entries, ledger
from tests.waiting import eventually

pytestmark = pytest.mark.slow

BRIEF = timedelta(seconds=0.4)
BACKENDS = """
    SELECT count(*) FROM pg_stat_activity
    WHERE datname = current_database() AND backend_type = 'client backend' AND pid <> pg_backend_pid()"""
WAITING = f"{BACKENDS} AND wait_event_type = 'Lock'"


@pytest.fixture(params=["direct", "pooled"])
def url(request, postgres_url):
    if request.param == "direct":
        return postgres_url
    return request.getfixturevalue("pgbouncer").before(postgres_url)


@asynccontextmanager
async def started(make):
    """These stores' deadlines are so short that a busy machine can miss one while it starts."""
    async with AsyncExitStack() as stack:

        async def start():
            with suppress(StoreUnavailableError):
                return [await stack.enter_async_context(make())]

        [entered] = await eventually(start)
        yield entered


async def test_handlers_whose_connections_die_in_a_statement_run_again_and_find_their_locks_free(
    url, postgres_url
):
    async def pass_the_gate(message, context):
        await context.transaction.execute("SELECT pg_advisory_xact_lock_shared(1)")

    # A second run waits for the first one's row, for as long as that backend lives.
    sql(postgres_url, "CREATE TABLE entries (name TEXT PRIMARY KEY)")
    names = [f"{number:02}" for number in range(17)]
    with Relay(url) as relay, psycopg.connect(postgres_url, autocommit=True) as gate:
        gate.execute("SELECT pg_advisory_lock(1)")
        store = PostgresSagaStore(relay.url, timeout=timedelta(seconds=1))
        bus, _ = ledger(
            pass_the_gate, transport=InMemoryTransport(), store=store, retry=RetryPolicy(attempts=1)
        )
        async with started(bus.consuming):
            for name in names:
                await bus.send(Post(name))
            await eventually(lambda: sql(postgres_url, WAITING) == [(7,)])
            relay.partition()
            relay.heal()
            gate.execute("SELECT pg_advisory_unlock(1)")

            await eventually(lambda: entries(postgres_url) == names)


async def test_a_handler_that_is_only_slow_is_not_cut(url):
    async def in_a_statement():
        async with store.transaction() as connection:
            await connection.execute("SELECT pg_sleep(2)")
            await store.insert(ORDER, record("statement"))

    async def between_statements():
        async with store.transaction():
            await asyncio.sleep(2)
            await store.insert(ORDER, record("between"))

    async def taking_its_rows():
        async with store.transaction() as connection:
            async for _ in connection.cursor().stream("SELECT generate_series(1, 2)"):
                await asyncio.sleep(1)
            await store.insert(ORDER, record("rows"))

    async with started(lambda: PostgresSagaStore(url, timeout=timedelta(seconds=0.5))) as store:
        await asyncio.gather(in_a_statement(), between_statements(), taking_its_rows())
        assert len(await store.list_sagas()) == 3


async def test_a_slow_statement_is_not_cut_where_the_login_takes_on_another_role(postgres_url):
    login, url = new_role(postgres_url)
    sql(postgres_url, f"CREATE ROLE {login}_owner ROLE {login}")
    sql(postgres_url, f"GRANT ALL ON SCHEMA public TO {login}_owner")
    sql(postgres_url, f"ALTER ROLE {login} SET role = {login}_owner")

    async with started(lambda: PostgresSagaStore(url, timeout=timedelta(seconds=0.5))) as store:
        async with store.transaction() as connection:
            await connection.execute("SELECT pg_sleep(2)")
            await store.insert(ORDER, record("1"))
        assert await load(store, "1")


async def test_a_worker_never_draws_more_backends_than_its_limit_while_an_index_is_built(url, postgres_url):
    runs, counts = [], []

    async def note(message, context):
        runs.append(message.name)

    def has_tried_thrice():
        # A pooler's idle sessions are its own affair, and one of the others builds the index.
        [(backends,)] = watcher.execute(f"SELECT ({BACKENDS}) - 1" if url == postgres_url else WAITING)
        counts.append(backends)
        return len(runs) > 2 * 7

    entries(postgres_url, create=True)
    names = [f"{number:02}" for number in range(20)]
    store = PostgresSagaStore(url, timeout=BRIEF)
    bus, _ = ledger(note, transport=InMemoryTransport(), store=store, retry=RetryPolicy(attempts=1))
    async with started(bus.consuming):
        with (
            psycopg.connect(postgres_url) as index,
            psycopg.connect(postgres_url, autocommit=True) as watcher,
        ):
            index.execute("CREATE INDEX ON servicebus_sagas (token)")
            for name in names:
                await bus.send(Post(name))
            await eventually(has_tried_thrice)
            assert entries(postgres_url) == []
        await eventually(lambda: entries(postgres_url) == names)
    assert 7 <= max(counts) <= 10


async def test_a_blocked_statement_of_the_stores_own_leaves_no_backend_waiting(url, postgres_url):
    with psycopg.connect(postgres_url) as index:
        async with started(lambda: PostgresSagaStore(url, timeout=BRIEF)) as store:
            index.execute("CREATE INDEX ON servicebus_sagas (token)")
            with pytest.raises(StoreUnavailableError, match="no answer"):
                await store.insert(ORDER, record("1"))
        await eventually(lambda: sql(postgres_url, WAITING) == [(0,)])


async def test_a_commit_that_waits_for_a_standby_is_not_ended_and_so_stays_unseen(postgres):
    waiting = "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'SyncRep'"
    with Postgres() as server:
        async with started(
            lambda: PostgresSagaStore(server.url(), max_connections=4, timeout=BRIEF)
        ) as store:
            server.execute("ALTER SYSTEM SET synchronous_standby_names = 'away'")
            server.stop()
            server.start()
            for key in "abcdef":
                with pytest.raises(StoreUnavailableError):
                    await store.insert(ORDER, record(key))
            assert sql(server.url(), waiting) == [(3,)]
            assert sql(server.url(), "SELECT count(*) FROM servicebus_sagas") == [(0,)]

            server.execute("ALTER SYSTEM RESET synchronous_standby_names")
            server.execute("SELECT pg_reload_conf()")

            async def seen():
                with suppress(StoreUnavailableError):
                    return await load(store, "a")

            await eventually(seen)


async def test_a_callers_pool_that_checks_a_dead_connection_keeps_nobody_waiting(postgres_url):
    with Relay(postgres_url) as relay:
        pool = AsyncConnectionPool(
            relay.url, min_size=1, open=False, check=AsyncConnectionPool.check_connection
        )
        async with pool, started(lambda: PostgresSagaStore(pool, timeout=BRIEF)) as store:
            relay.silence()
            with pytest.raises(StoreUnavailableError):
                await store.backlog()
