"""`session_of` on the store's pooled connections, through races and outages."""

import asyncio
from contextlib import suppress
from datetime import timedelta

import pytest
from psycopg import ProgrammingError
from psycopg.rows import dict_row
from psycopg_pool import AsyncConnectionPool
from sqlalchemy import select, text, update
from sqlalchemy.dialects.postgresql import HSTORE, JSONB, array
from sqlalchemy.exc import DBAPIError
from sqlalchemy.sql import literal

from servicebus import RetryPolicy
from servicebus.stores import PostgresSagaStore
from servicebus.testing import Harness
from tests.contrib.sqlalchemy.books import Entry, Post, Tag, books, connected, names, with_tables
from tests.waiting import eventually


@pytest.fixture
def url(postgres_url):
    return with_tables(postgres_url)


async def handle_all(url, then, posted, *, through=None):
    """With one attempt, a message that spent it would never be written."""
    bus = books(then, transport="memory://", store=through or url, retry=RetryPolicy(attempts=1))
    async with bus.consuming():
        for name in posted:
            await bus.send(Post(name))
        await eventually(lambda: len(names(url)) >= len(posted))
    assert names(url) == sorted(posted)


@pytest.mark.parametrize("where", ["statement", "flush"])
async def test_a_deadlock_spends_no_attempt(url, where):
    runs, both = [], asyncio.Barrier(2)

    async def cross(session, context):
        runs.append(context.attempt)
        first, second = ("taken", "other") if (run := len(runs)) == 1 else ("other", "taken")
        await session.execute(text("SET LOCAL deadlock_timeout = '50ms'"))
        await session.execute(update(Tag).where(Tag.name == first).values(uses=Tag.uses + 1))
        if run <= 2:
            await both.wait()
        if where == "statement":
            await session.execute(update(Tag).where(Tag.name == second).values(uses=Tag.uses + 1))
        else:
            (await session.get(Tag, second)).uses = Tag.uses + 1

    await handle_all(url, cross, "ab")

    assert len(runs) > 2
    with connected(url) as connection:
        assert list(connection.scalars(select(Tag.uses))) == [2, 2]


@pytest.mark.parametrize("handler", ["returns", "queries", "swallows", "rolls back"])
async def test_a_lost_connection_spends_no_attempt(url, postgres, handler):
    runs = []

    async def lose(session, context):
        runs.append(context.attempt)
        if len(runs) == 1:
            pid = await session.scalar(text("SELECT pg_backend_pid()"))
            postgres.execute(f"SELECT pg_terminate_backend({pid}, 10000)")
            if handler != "returns":
                with suppress(() if handler == "queries" else DBAPIError):
                    await session.scalar(select(Entry))
            if handler == "rolls back":
                await session.rollback()

    await handle_all(url, lose, "a")

    assert runs == [1, 1]


async def test_the_timeout_covers_a_flush_that_waits_for_a_lock(url):
    async with Harness(books(timeout=timedelta(seconds=0.2)), store=PostgresSagaStore(url)) as harness:
        with connected(url) as other:
            other.execute(text("LOCK entries"))
            with pytest.raises(TimeoutError, match="ran past its timeout"):
                await harness.deliver(Post("a"))
    assert names(url) == []


async def test_behind_pgbouncer_nothing_is_prepared(url, pgbouncer):
    prepared = []

    async def repeat(session, context):
        for _ in range(7):
            await session.scalar(select(Tag.uses).where(Tag.name == "taken"))
        prepared.append(await session.scalar(text("SELECT count(*) FROM pg_prepared_statements")))

    await handle_all(url, repeat, "abcdefghijkl", through=pgbouncer.before(url))

    assert set(prepared) == {0}


async def test_a_pool_of_the_users_works_and_is_left_as_it_was(url):
    with connected(url) as connection:
        connection.execute(text("CREATE EXTENSION hstore"))
    values, read, lent, streams = ({"a": "1"}, {"b": [2]}, [3]), [], [], []

    def set_up_of(it):
        modes = it.isolation_level, it.read_only, it.prepare_threshold, it.row_factory
        return *modes, len(it._notice_handlers), it.adapters.types.get("hstore")

    async def use(session, context):
        lent.append((context.transaction, set_up_of(context.transaction)))
        columns = literal(values[0], HSTORE).cast(HSTORE), literal(values[1], JSONB), array(values[2])
        read.extend(await session.execute(select(*columns)))
        streams.append(await session.stream(text("SELECT generate_series(1, 10000)")))

    async with (
        AsyncConnectionPool(url, kwargs={"row_factory": dict_row}, open=False) as pool,
        Harness(books(use), store=PostgresSagaStore(pool)) as harness,
    ):
        await harness.deliver(Post("a"))

        [(connection, before)] = lent
        assert (set_up_of(connection), connection.closed) == (before, False)
        with pytest.raises(DBAPIError, match="cursor is closed"):
            await streams[0].all()
    assert (read, names(url)) == ([values], ["a"])


async def test_autocommit_cannot_be_turned_on(url):
    async def escape(session, context):
        await session.connection(execution_options={"isolation_level": "AUTOCOMMIT"})

    async with Harness(books(escape), store=PostgresSagaStore(url)) as harness:
        with pytest.raises(ProgrammingError, match="autocommit"):
            await harness.deliver(Post("a"))
    assert names(url) == []
