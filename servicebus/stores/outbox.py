"""The stores' outboxes share this code, which writes through whatever the caller passed as `transaction=`.

- A library's object is known by a method that only its kind has, so no library is imported to ask.
- A blocking caller's write has no event loop. A call of the store's own goes through `aside`.
- A mistake is raised before any row is written, and leaves the caller's transaction usable.
"""

import inspect
import re
import sqlite3
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeAlias, TypeVar

from servicebus.drivers.opening import ServerStore, resolved
from servicebus.drivers.threads import in_thread, run_loop, wait_for
from servicebus.errors import ConfigurationError, UsageError
from servicebus.ports.clock import to_millis
from servicebus.ports.store import ITimeoutStore, TimeoutRecord

T = TypeVar("T")
Parameters: TypeAlias = Mapping[str, object]
Rows: TypeAlias = Sequence[Sequence[Any]]

_NAMES = {"postgresql": "PostgreSQL", "sqlite": "SQLite", "mongodb": "MongoDB"}


@dataclass(frozen=True, slots=True)
class Sql:
    dialect: str
    execute: Callable[[str, Parameters], Rows | Awaitable[Rows]]
    """Parameters are written `:name`."""
    holds_writes: Callable[[], bool]
    """This says whether a write would wait for a commit. Some libraries begin at the first statement."""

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
                "VALUES (:id, :endpoint, :due_at, :due_at, 0, :payload)",
                id=row.id,
                endpoint=row.endpoint,
                due_at=to_millis(row.due_at),
                payload=row.payload,
            )


class ServerOutbox(ABC, Generic[T]):
    """An outbox on a server learns where it is, in order to refuse a transaction that is elsewhere."""

    def __init__(self, store: ServerStore, timeouts: ITimeoutStore) -> None:
        self.timeouts = timeouts
        self._store = store
        self._identity: T | None = None

    @abstractmethod
    async def _identify(self) -> T: ...

    async def prepare(self) -> None:
        await self._known_identity(blocking=False)

    async def _known_identity(self, blocking: bool, *, refresh: bool = False) -> T:
        can_ask = not (blocking and self._store._on_callers_client)
        if can_ask and (refresh or self._identity is None):
            self._identity = await aside(self._identify, blocking)
        if self._identity is None:
            raise ConfigurationError(
                f"bus.blocking() has to open the outbox in {self._store!r}, which only its own event loop "
                "can do. Nothing was written. Give outbox= the database's URL, or first enter "
                "`async with bus:` on that loop."
            )
        return self._identity


async def aside(call: Callable[[], Coroutine[Any, Any, T]], blocking: bool) -> T:
    """Run a call that needs an event loop."""
    if not blocking:
        return await call()
    return wait_for(in_thread("servicebus-outbox", lambda: run_loop(call())))


def no_transaction() -> UsageError:
    return UsageError(
        "What was passed as transaction= has no transaction open, so the message would leave whatever became "
        "of your rows. Nothing was written. Begin a transaction first, or send without transaction=."
    )


def wrong_database(theirs: str, ours: str) -> ConfigurationError:
    return ConfigurationError(
        f"The transaction is on {theirs}, and workers relay the outbox in {ours}, so the message would never "
        "leave. Nothing was written. Give the Bus outbox=<the URL of the transaction's database>, or with "
        "Django outbox=DjangoDatabase(<its alias>), which follows the test database too."
    )


async def recognise(transaction: object, blocking: bool, dialect: str) -> Any:
    """Give the transaction as `Sql`, or a MongoDB session as it is. Refuse one of another dialect."""
    sql = await _as_sql(transaction, blocking)
    if (theirs := "mongodb" if sql is None else sql.dialect) != dialect:
        raise wrong_database(_NAMES.get(theirs, theirs), _NAMES[dialect])
    return sql or transaction


async def _as_sql(it: Any, blocking: bool) -> Sql | None:
    # The class is asked, since a MongoDB client or a mock makes up any attribute.
    has = partial(hasattr, it.__class__)
    if has("advance_cluster_time"):  # It is a session of pymongo or motor.
        _check_can_wait(it, blocking, has("__aenter__"))
        return None
    if isinstance(it, sqlite3.Connection):
        return Sql("sqlite", partial(_in_sqlite, it), partial(_sqlite_holds_writes, it))
    if has("add_notice_handler"):  # It is a connection of psycopg.
        _check_can_wait(it, blocking, has("__aenter__"))
        execute = _in_async_psycopg if has("__aenter__") else _in_psycopg
        return Sql("postgresql", partial(execute, it), lambda: it.info.transaction_status.name != "IDLE")
    if has("get_bind"):  # It is a session of SQLAlchemy.
        _check_can_wait(it, blocking, inspect.iscoroutinefunction(it.connection))
        return await _as_sql(await resolved(it.connection()), blocking)
    if has("exec_driver_sql"):  # It is a connection of SQLAlchemy.
        _check_can_wait(it, blocking, has("run_sync"))
        if has("run_sync"):
            holds_writes = partial(_sqlalchemy_holds_writes, it.sync_connection)
            return Sql(it.dialect.name, partial(it.run_sync, _in_sqlalchemy), holds_writes)
        return Sql(it.dialect.name, partial(_in_sqlalchemy, it), partial(_sqlalchemy_holds_writes, it))
    if isinstance(getattr(it, "in_atomic_block", None), bool):  # It is Django's connection, or its proxy.
        if not blocking:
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


def _check_can_wait(transaction: object, blocking: bool, is_async: bool) -> None:
    if blocking and is_async:
        raise UsageError(
            f"bus.blocking() cannot wait for an asynchronous {type(transaction).__name__}. "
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
    import psycopg

    # Not `connection.cursor`, whose placeholders and rows the application may have changed.
    with psycopg.Cursor(connection, row_factory=psycopg.rows.tuple_row) as cursor:
        cursor.execute(_with_percents(statement), parameters, prepare=False)
        return cursor.fetchall() if cursor.description else []


async def _in_async_psycopg(connection: Any, statement: str, parameters: Parameters) -> Rows:
    import psycopg

    async with psycopg.AsyncCursor(connection, row_factory=psycopg.rows.tuple_row) as cursor:
        await cursor.execute(_with_percents(statement), parameters, prepare=False)
        return await cursor.fetchall() if cursor.description else []


def _in_sqlalchemy(connection: Any, statement: str, parameters: Parameters) -> Rows:
    from sqlalchemy import text

    with _unprepared(connection.connection.driver_connection):
        result = connection.execute(text(statement), parameters)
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
