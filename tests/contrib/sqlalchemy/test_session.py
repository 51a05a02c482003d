"""`session_of`: a handler's rows commit with its message, whatever its code does with the session."""

import asyncio
import enum
import sqlite3
import subprocess
import sys
import threading
from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from uuid import UUID, uuid4

import pytest
from sqlalchemy import JSON, DateTime, Numeric, event, func, insert, select, text
from sqlalchemy.exc import IntegrityError, InvalidRequestError, PendingRollbackError
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Mapped, mapped_column

from servicebus import Bus, Process, ProcessData, RetryPolicy, StoreUnavailableError, UsageError
from servicebus.contrib.sqlalchemy import session_of
from servicebus.stores import store_from_url
from servicebus.testing import Harness
from servicebus.workflows import (
    Compensation,
    Participant,
    StepDefinition,
    StepHandler,
    Succeeded,
    WorkflowDefinition,
)
from tests.contrib.sqlalchemy.books import Base, Entry, Post, Posted, Tag, books, names, with_tables


@pytest.fixture(params=["sqlite", "postgresql"])
def url(request, tmp_path):
    sqlite = request.param == "sqlite"
    return with_tables(
        f"sqlite:///{tmp_path}/books.db" if sqlite else request.getfixturevalue("postgres_url")
    )


def on(url, *buses, **options):
    return Harness(*buses, store=store_from_url(url), **options)


async def post(url, then=None, **options):
    async with on(url, books(then, **options)) as harness:
        await harness.deliver(Post("a"))
    return names(url)


async def test_a_row_that_is_never_flushed_is_written_once(url):
    async with on(url, books()) as harness:
        for name in "aab":
            await harness.deliver(Post(name), message_id=name)

        assert harness.sent == [Posted("a"), Posted("b")]
    assert names(url) == ["a", "b"]


async def test_a_store_blip_after_the_sessions_commit_writes_nothing_twice(url, monkeypatch):
    runs = []

    async def commit(session, context):
        runs.append(context.attempt)
        await session.commit()

    async with on(url, books(commit)) as harness:

        async def blip(*_):
            monkeypatch.undo()
            raise StoreUnavailableError("It is away.")

        monkeypatch.setattr(harness.store, "insert", blip)
        await harness.deliver(Post("a"))
        await harness.advance(timedelta(minutes=1))

    assert (runs, names(url)) == ([1, 1], ["a"])


async def test_a_process_its_cancel_and_a_workflows_step_have_sessions(url):
    bus, process = Bus("books"), Process("Account", ProcessData, correlate_by="name")
    last = StepDefinition("book", owner="books", compensation=Compensation.NON_COMPENSABLE)
    workflow = WorkflowDefinition("booking", version=1, steps=[last])

    @process.starts_with(transactional=True)
    async def opened(message: Post, data, context):
        session_of(context).add(Entry(name="opened"))

    @process.on_cancel(transactional=True)
    async def cancelled(reason, data, context):
        session_of(context).add(Entry(name=reason))

    class Book(StepHandler):
        async def execute(self, context):
            session_of(context).add(Entry(name="step"))
            return Succeeded()

    bus.include(process, workflow, Participant(workflow, "book", Book(), transactional=True))
    async with on(url, bus) as harness:
        await harness.deliver(Post("x"))
        assert await bus.cancel(process, "x", "cancelled")
        await bus.workflow(workflow).start("x")
        await harness.settle()

    assert names(url) == ["cancelled", "opened", "step"]


async def test_middleware_shares_the_session_and_surrounds_the_handlers_flush(url):
    bus, tenant = books(), ContextVar("tenant", default="nobody")

    @bus.incoming
    async def audit(message, context, proceed):
        session = session_of(context)

        @event.listens_for(session.sync_session, "before_flush", once=True)
        def announce(*_):
            context.publish(Posted(tenant.get()))

        token = tenant.set("acme")
        await proceed()
        tenant.reset(token)
        session.add(Entry(name=f"audit of {await session.scalar(select(func.count(Entry.id)))}"))

    async with on(url, bus) as harness:
        await harness.deliver(Post("a"))

        assert harness.sent == [Posted("a"), Posted("acme")]
    assert names(url) == ["a", "audit of 1"]


@pytest.mark.parametrize("filters", [True, False], ids=["filters", "swallows"])
async def test_middleware_that_filters_or_swallows_keeps_no_rows(url, filters):
    async def fail(session, context):
        await session.commit()
        session.add(Tag(name="taken"))

    bus = books(fail)

    @bus.incoming
    async def quiet(message, context, proceed):
        session_of(context).add(Entry(name="audit"))
        await session_of(context).flush()
        if not filters:
            with suppress(IntegrityError):
                await proceed()

    async with on(url, bus) as harness:
        await harness.deliver(Post("a"))

        assert (harness.sent, harness.poisoned) == ([], [])
    assert names(url) == []


async def as_a_repository_does(session, context):
    await session.commit()
    async with session.begin():
        session.add(Entry(name="begun"))
    try:
        session.add_all([Entry(name="rolled back"), Tag(name="taken")])
        await session.commit()
    except IntegrityError:
        await session.rollback()
    with suppress(IntegrityError):
        async with session.begin_nested():
            await session.execute(insert(Entry).values(name="undone"))
            session.add(Tag(name="taken"))
    async with session.begin_nested():
        session.add(Entry(name="nested"))
    connection = await session.connection()
    await connection.execute(insert(Entry).values(name="core"))
    await anext(await session.stream(select(Entry).execution_options(yield_per=1)))


async def test_commits_rollbacks_and_savepoints_work_as_on_any_session(url):
    assert await post(url, as_a_repository_does) == ["a", "begun", "core", "nested"]


async def test_none_of_them_outlives_a_failed_run(url):
    async def fail(session, context):
        await as_a_repository_does(session, context)
        await session.commit()
        raise KeyError("late")

    with pytest.raises(KeyError, match="late"):
        await post(url, fail)
    assert names(url) == []


async def enters(session):
    async with session:
        pass


async def connects(session):
    async with session.bind.connect():
        pass


async def swallows_a_flush(session):
    session.add(Tag(name="taken"))
    with suppress(IntegrityError):
        await session.flush()


@pytest.mark.parametrize(
    ("misuse", "kind", "words"),
    [
        (enters, UsageError, "no `async with`"),
        (AsyncSession.close, UsageError, "would drop its rows"),
        (AsyncSession.invalidate, UsageError, "would drop its rows"),
        (connects, UsageError, "only the connection of its transaction"),
        (lambda session: session.execute(text(" commit")), UsageError, "would part the handler's rows"),
        (AsyncSession.begin, InvalidRequestError, "already begun"),
        (swallows_a_flush, PendingRollbackError, "previous exception during flush"),
    ],
)
async def test_a_misuse_is_a_clear_error_and_keeps_nothing(url, misuse, kind, words):
    async def then(session, context):
        await session.flush()
        await misuse(session)

    with pytest.raises(kind, match=words):
        await post(url, then)
    assert names(url) == []


async def test_a_caught_error_that_ended_the_transaction_lets_no_later_row_through(url):
    async def then(session, context):
        await session.flush()
        clash = "INSERT OR ROLLBACK" if url.startswith("sqlite") else "INSERT"
        with suppress(IntegrityError):
            await session.execute(text(f"{clash} INTO tags VALUES ('taken', 0)"))
        with suppress(Exception):
            await session.execute(insert(Entry).values(name="later"))

    with pytest.raises(UsageError, match="Let the error"):
        await post(url, then)
    assert names(url) == []


async def test_a_clash_at_the_last_flush_is_retried_and_parked_like_any_error(url):
    async def clash(session, context):
        session.add(Tag(name="taken"))

    async with on(url, books(clash, retry=RetryPolicy(attempts=2)), raise_errors=False) as harness:
        await harness.deliver(Post("a"))
        await harness.advance(timedelta(minutes=5))

        [parked] = harness.poisoned
        assert (parked.error_type.rpartition(".")[2], parked.attempts) == ("IntegrityError", 2)
        assert harness.sent == []
    assert names(url) == []


def endless(url):
    counting = (
        "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 5e8) SELECT max(i) FROM n"
    )
    return text(counting if url.startswith("sqlite") else "SELECT pg_sleep(600)")


async def test_a_timeout_stops_a_statement_and_the_next_attempt_works(url):
    async def slow_at_first(session, context):
        if context.attempt == 1:
            await session.commit()
            await session.execute(endless(url))

    async with on(url, books(slow_at_first, timeout=timedelta(seconds=1))) as harness:
        with pytest.raises(TimeoutError, match="ran past its timeout"):
            await harness.deliver(Post("a"))
        assert names(url) == []
        await harness.advance(timedelta(minutes=5))

    assert names(url) == ["a"]
    assert not [it for it in threading.enumerate() if "_connection_worker" in it.name and lingers(it)]


def lingers(thread):
    thread.join(5)
    return thread.is_alive()


async def test_a_handler_may_give_up_on_a_statement_and_roll_back(url):
    async def impatient(session, context):
        await session.commit()
        await session.execute(insert(Entry).values(name="undone"))
        with suppress(TimeoutError):
            async with asyncio.timeout(0.1):
                await session.execute(endless(url))
        await session.rollback()
        session.add(Entry(name="after"))

    assert await post(url, impatient) == ["a", "after"]


async def test_nothing_of_a_returned_handler_reaches_the_next_ones_transaction(url):
    kept = []

    async def keep(session, context):
        if not kept:
            return kept.extend([session, context])
        with pytest.raises(UsageError, match="handler has returned"):
            kept[0].add(Entry(name="late"))
        with pytest.raises(UsageError, match="handler has returned"):
            await kept[0].execute(insert(Entry).values(name="late"))
        with pytest.raises(UsageError, match="handler has returned"):
            session_of(kept[1])
        await session.flush()
        return await kept[0].rollback()

    async with on(url, books(keep)) as harness:
        for name in "ab":
            await harness.deliver(Post(name))

    assert names(url) == ["a", "b"]


async def test_a_task_of_the_handler_may_use_the_session(url):
    async def in_a_task(session, context):
        await asyncio.create_task(session.flush())

    assert await post(url, in_a_task) == ["a"]


async def test_statements_at_once_fail_the_run(url):
    async def at_once(session, context):
        async with asyncio.TaskGroup() as tasks:
            for _ in range(2):
                tasks.create_task(session.execute(insert(Entry).values(name="b")))

    with pytest.raises(InvalidRequestError):
        await post(url, at_once)
    assert names(url) == []


class Colour(enum.Enum):
    RED = "red"


class Typed(Base):
    __tablename__ = "typed"
    id: Mapped[UUID] = mapped_column(primary_key=True)
    price: Mapped[Decimal] = mapped_column(Numeric(10, 2))
    at: Mapped[datetime] = mapped_column(DateTime(timezone=True))
    colour: Mapped[Colour]
    raw: Mapped[bytes]
    extra: Mapped[dict] = mapped_column(JSON)


@pytest.mark.filterwarnings("ignore:.*does .not. support Decimal")
async def test_values_come_back_as_they_went_in(url):
    at = datetime(2030, 1, 1, 9, tzinfo=UTC).replace(tzinfo=None if url.startswith("sqlite") else UTC)
    row = {"id": uuid4(), "price": Decimal("19.90"), "at": at, "colour": Colour.RED, "raw": b"\0%"}
    row["extra"], read = {"é": [1, None, "100%"]}, []

    async def round_trip(session, context):
        session.add(Typed(**row))
        await session.flush()
        read.extend((await session.execute(select(Typed.__table__))).mappings())

    await post(url, round_trip)
    assert read == [row]


async def test_the_dialect_is_set_up_once(url, monkeypatch):
    engines = []

    async def note(session, context):
        await session.flush()
        engines.append(session.bind)
        monkeypatch.setattr(session.bind.dialect, "initialize", lambda _: pytest.fail("It was set up again."))

    async with on(url, books(note)) as harness:
        for name in "ab":
            await harness.deliver(Post(name))

    assert engines[0] is engines[1]


@asynccontextmanager
async def own_session():
    engine = create_async_engine("sqlite+aiosqlite://")
    try:
        async with AsyncSession(engine) as session:
            await (await session.connection()).run_sync(Base.metadata.create_all)
            yield session
    finally:
        await engine.dispose()


async def test_a_tests_own_session_is_flushed_and_left_open():
    async with own_session() as session, Harness(books(), transaction=session) as harness:
        await harness.deliver(Post("a"))

        assert not session.new
        assert list(await session.scalars(select(Entry.name))) == ["a"]
        await session.rollback()
        assert list(await session.scalars(select(Entry.name))) == []


async def test_a_handler_with_no_transaction_is_told_how_to_get_one():
    bus = Bus("books")

    @bus.handler
    async def forgot(message: Post, context):
        session_of(context)

    async with Harness(bus) as harness:
        with pytest.raises(UsageError, match="Register it with transactional=True"):
            await harness.deliver(Post("a"))


async def test_a_transaction_of_mongodb_is_refused(mongo_url):
    from pymongo import AsyncMongoClient

    client = AsyncMongoClient(mongo_url, connect=False)
    async with Harness(books(), transaction=client.start_session()) as harness:
        with pytest.raises(UsageError, match=r"PostgreSQL or SQLite store.*pymongo.*AsyncClientSession"):
            await harness.deliver(Post("a"))


async def test_a_full_sqlite_file_spends_no_attempt(tmp_path):
    attempts = []

    async def fill(session, context):
        attempts.append(context.attempt)
        if len(attempts) == 1:
            context.transaction_as(sqlite3.Connection).execute("PRAGMA max_page_count = 1")
            session.add(Entry(name="x" * 1_000_000))

    async with on(url := with_tables(f"sqlite:///{tmp_path}/books.db"), books(fill)) as harness:
        await harness.deliver(Post("a"))
        await harness.advance(timedelta(minutes=1))

    assert (attempts, names(url)) == ([1, 1], ["a"])


@pytest.mark.slow
def test_servicebus_needs_no_sqlalchemy_and_sqlite_no_psycopg():
    program = """if True:
        import sys, servicebus, servicebus.testing
        assert "sqlalchemy" not in sys.modules
        import servicebus.contrib.sqlalchemy
        assert "psycopg" not in sys.modules"""
    subprocess.run([sys.executable, "-c", program], check=True)
