"""Telling what the caller passed as `transaction=`, and running SQL in it, whichever library it is from."""

import inspect
import re
import sys
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

from servicebus.endpoint.outbox import Caller
from servicebus.errors import ConfigurationError, UsageError
from servicebus.ports.clock import from_millis, to_millis
from servicebus.ports.store import Backlog, TimeoutRecord

Parameters: TypeAlias = Mapping[str, object]
Rows: TypeAlias = Sequence[Sequence[Any]]

_NAMES = {"postgresql": "PostgreSQL", "sqlite": "SQLite", "mongodb": "MongoDB"}


@dataclass(frozen=True, slots=True)
class Sql:
    dialect: str
    execute: Callable[[str, Parameters], Rows | Awaitable[Rows]]
    """Parameters are written `:name`."""
    holds_writes: Callable[[], bool]
    """Whether a write would wait for a commit. Some libraries begin at the first statement, so ask after."""

    async def run(self, statement: str, **parameters: object) -> Rows:
        rows: Rows = await resolved(self.execute(statement, parameters))
        return rows

    def check_open(self) -> None:
        if not self.holds_writes():
            raise no_transaction()

    async def insert(self, table: str, rows: Sequence[TimeoutRecord]) -> None:
        for row in rows:
            await self.run(
                f"INSERT INTO {table} (id, endpoint, due_at, available_at, claims, payload) "
                "VALUES (:id, :line, :due_at, :due_at, 0, :payload)",
                id=row.id,
                line=row.endpoint,
                due_at=to_millis(row.due_at),
                payload=row.payload,
            )


def is_a(value: object, module: str, *names: str) -> bool:
    """Imports nothing: nobody holds an object of a library that is not loaded."""
    loaded = sys.modules.get(module)
    return isinstance(value, tuple(getattr(loaded, name) for name in names if hasattr(loaded, name)))


async def resolved(result: Any) -> Any:
    return await result if inspect.isawaitable(result) else result


def no_transaction() -> UsageError:
    return UsageError(
        "What was passed as transaction= has no transaction open, so the message would leave whatever became "
        "of your rows. Nothing was written. Begin a transaction first, or send without transaction=."
    )


def wrong_database(theirs: str, ours: str) -> ConfigurationError:
    return ConfigurationError(
        f"The transaction is on {theirs}, and workers relay the outbox in {ours}, so the message would never "
        "leave. Nothing was written. Give the Bus outbox=<the URL of the transaction's database>."
    )


def bound_to_a_loop(store: object) -> ConfigurationError:
    return ConfigurationError(
        f"bus.blocking() has to open the outbox in {store!r}, which only its own event loop can do. Nothing "
        "was written. Give outbox= the database's URL, or first enter `async with bus:` on that loop."
    )


def backlog_of(rows: int, oldest: int | None) -> Backlog:
    return Backlog(rows, None if oldest is None else from_millis(oldest))


async def sql_of(caller: Caller, dialect: str) -> Sql:
    sql = await _recognise(caller)
    _check_dialect("mongodb" if sql is None else sql.dialect, dialect)
    assert sql is not None
    return sql


async def mongo_session_of(caller: Caller) -> Any:
    if (sql := await _recognise(caller)) is not None:
        _check_dialect(sql.dialect, "mongodb")
    return caller.transaction


def _check_dialect(theirs: str, ours: str) -> None:
    if theirs != ours:
        raise wrong_database(_NAMES.get(theirs, theirs), _NAMES[ours])


async def _recognise(caller: Caller) -> Sql | None:
    """None for a MongoDB session."""
    it: Any = caller.transaction
    if is_a(it, "pymongo.client_session", "ClientSession") or is_a(
        it, "pymongo.synchronous.client_session", "ClientSession"
    ):
        return None
    if is_a(it, "pymongo.asynchronous.client_session", "AsyncClientSession") or is_a(
        it, "motor.motor_asyncio", "AsyncIOMotorClientSession"
    ):
        _check_can_await(caller)
        return None
    if is_a(it, "sqlite3", "Connection"):
        return Sql("sqlite", partial(_in_sqlite, it), partial(_sqlite_holds_writes, it))
    if is_a(it, "psycopg", "Connection"):
        return Sql("postgresql", partial(_in_psycopg, it), partial(_psycopg_holds_writes, it))
    if is_a(it, "psycopg", "AsyncConnection"):
        _check_can_await(caller)
        return Sql("postgresql", partial(_in_async_psycopg, it), partial(_psycopg_holds_writes, it))
    if is_a(it, "sqlalchemy.orm", "Session", "scoped_session"):
        it = it.connection()
    elif is_a(it, "sqlalchemy.ext.asyncio", "AsyncSession", "async_scoped_session"):
        _check_can_await(caller)
        it = await it.connection()
    if is_a(it, "sqlalchemy", "Connection"):
        return Sql(it.dialect.name, partial(_in_sqlalchemy, it), partial(_sqlalchemy_holds_writes, it))
    if is_a(it, "sqlalchemy.ext.asyncio", "AsyncConnection"):
        _check_can_await(caller)
        holds_writes = partial(_sqlalchemy_holds_writes, it.sync_connection)
        return Sql(it.dialect.name, partial(it.run_sync, _in_sqlalchemy), holds_writes)
    if is_a(it, "django.utils.connection", "ConnectionProxy") or is_a(
        it, "django.db.backends.base.base", "BaseDatabaseWrapper"
    ):
        if not caller.blocking:
            raise UsageError(
                "Django has no transactions in async code. Use bus.blocking() inside atomic(), in a plain "
                "function, and call that through sync_to_async."
            )
        return Sql(it.vendor, partial(_in_django, it), lambda: not it.get_autocommit())
    raise UsageError(
        f"transaction= cannot use a {type(it).__module__}.{type(it).__name__}. Pass a pymongo or motor "
        "session, a psycopg or sqlite3 connection, a SQLAlchemy session or connection, "
        "or django.db.connection."
    )


def _check_can_await(caller: Caller) -> None:
    if caller.blocking:
        raise UsageError(
            f"bus.blocking() cannot wait for an asynchronous {type(caller.transaction).__name__}. "
            "Use `await bus.send(...)` or `await bus.publish(...)`."
        )


def _in_sqlite(connection: Any, statement: str, parameters: Parameters) -> Rows:
    with closing(connection.cursor()) as cursor:
        cursor.row_factory = None
        rows: Rows = cursor.execute(statement, parameters).fetchall()
    return rows


def _sqlite_holds_writes(connection: Any) -> bool:
    # By default the driver begins at the first write. `autocommit` is from Python 3.12.
    begins = connection.isolation_level is not None and getattr(connection, "autocommit", None) is not True
    return bool(connection.in_transaction or begins)


def _in_psycopg(connection: Any, statement: str, parameters: Parameters) -> Rows:
    psycopg = sys.modules["psycopg"]
    # Not `connection.cursor`, whose placeholders and rows the application may have changed.
    with psycopg.Cursor(connection, row_factory=psycopg.rows.tuple_row) as cursor:
        cursor.execute(_with_percents(statement), parameters, prepare=False)
        return cursor.fetchall() if cursor.description else []


async def _in_async_psycopg(connection: Any, statement: str, parameters: Parameters) -> Rows:
    psycopg = sys.modules["psycopg"]
    async with psycopg.AsyncCursor(connection, row_factory=psycopg.rows.tuple_row) as cursor:
        await cursor.execute(_with_percents(statement), parameters, prepare=False)
        return await cursor.fetchall() if cursor.description else []


def _psycopg_holds_writes(connection: Any) -> bool:
    return bool(connection.info.transaction_status.name != "IDLE")


def _in_sqlalchemy(connection: Any, statement: str, parameters: Parameters) -> Rows:
    with _unprepared(connection.connection.driver_connection):
        result = connection.execute(sys.modules["sqlalchemy"].text(statement), parameters)
    return list(result) if result.returns_rows else []


def _sqlalchemy_holds_writes(connection: Any) -> bool:
    if connection.dialect.name == "sqlite":
        return _sqlite_holds_writes(connection.connection.driver_connection)
    return not connection.connection.dbapi_connection.autocommit


def _in_django(connection: Any, statement: str, parameters: Parameters) -> Rows:
    with connection.cursor() as cursor, _unprepared(connection.connection):
        cursor.execute(_with_percents(statement), parameters or None)
        return list(cursor.fetchall()) if cursor.description else []


@contextmanager
def _unprepared(driver_connection: Any) -> Iterator[None]:
    """Behind a pooler, a statement that psycopg has prepared can run as another client's of the same name."""
    threshold = getattr(driver_connection, "prepare_threshold", None)
    if threshold is None:
        yield
        return
    driver_connection.prepare_threshold = None
    try:
        yield
    finally:
        driver_connection.prepare_threshold = threshold


def _with_percents(statement: str) -> str:
    return re.sub(r"(?<![:\w]):(\w+)", r"%(\1)s", statement)
