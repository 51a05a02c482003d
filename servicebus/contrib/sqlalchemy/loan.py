"""A handler's transaction is lent to SQLAlchemy, which takes it for a connection of its own.

- What SQLAlchemy knows as a transaction is a savepoint, so only the bus commits.
- It never holds the store's connection itself, so it can neither set it up nor close it.
- Once the loan has ended no statement passes, since the connection may be another message's by then.
"""

import asyncio
import re
from abc import ABC, abstractmethod
from contextvars import ContextVar
from functools import lru_cache
from typing import Any, Final

from sqlalchemy import Connection, NullPool, event
from sqlalchemy.ext.asyncio import AsyncEngine, create_async_engine
from sqlalchemy.pool import ConnectionPoolEntry

from servicebus.errors import UsageError

_ENDS_A_TRANSACTION: Final = re.compile(r"\s*(COMMIT|END|ABORT|ROLLBACK(?!(\s+\w+)?\s+TO\b))\b", re.I)
_LOAN: Final = "servicebus.loan"

offered: ContextVar["Loan"] = ContextVar("servicebus_offered_loan")
"""Messages share an engine, which learns from this whose transaction to connect to."""


class Loan(ABC):
    def __init__(self, url: str, database: str = "", **options: object) -> None:
        self.engine = _engine(url, database, asyncio.get_running_loop(), **options)
        self.ended = False
        self.connected = False
        self.savepoint: str | None = None
        self._savepoints = 0

    @abstractmethod
    async def connect(self) -> Any:
        """Give what the dialect takes for a connection of its driver."""

    @abstractmethod
    def check_intact(self) -> None:
        """Raise if the transaction can no longer commit."""

    @abstractmethod
    def is_the_stores(self, error: BaseException) -> bool:
        """Say whether the store has to see this error of the driver's without SQLAlchemy's around it."""

    async def end(self) -> None:
        self.ended = True

    def check_open(self) -> None:
        if self.ended:
            raise UsageError(
                "This session's handler has returned, so its transaction is over. "
                "Finish the work before the handler returns, or use a session of your own."
            )

    def check_statement(self, statement: str) -> None:
        self.check_open()
        if _ENDS_A_TRANSACTION.match(statement):
            raise UsageError(
                f"{statement.strip()[:40]!r} would part the handler's rows from its message. "
                "Use session.commit() or session.rollback(), which stay within the bus's transaction."
            )

    def begin(self, connection: Connection) -> None:
        self._savepoints += 1
        connection.exec_driver_sql(f"SAVEPOINT {(name := f'servicebus_{self._savepoints}')}")
        self.savepoint = name

    def to_commit(self) -> list[str]:
        self.check_open()
        return [f"RELEASE {self.savepoint}"] if self.savepoint else []

    def to_roll_back(self) -> list[str]:
        if self.savepoint is None or self.ended:
            return []
        return [f"ROLLBACK TO {self.savepoint}", f"RELEASE {self.savepoint}"]


@lru_cache(maxsize=16)
def _engine(url: str, database: str, loop: asyncio.AbstractEventLoop, **options: object) -> AsyncEngine:
    """An engine keeps compiled statements, what it has learnt of one database, and a lock of one loop."""
    engine = create_async_engine(url, async_creator=_connect, poolclass=NullPool, **options)
    hooks = engine.sync_engine
    event.listen(hooks, "connect", _connected)
    event.listen(hooks, "close", _closed)
    event.listen(hooks, "begin", lambda connection: connection.info[_LOAN].begin(connection))
    event.listen(hooks, "before_cursor_execute", _executing)
    return engine


async def _connect() -> Any:
    # Two would share one stack of savepoints, and each could undo the other's rows.
    if (loan := offered.get(None)) is None or loan.connected:
        raise UsageError(
            "A handler's session has only the connection of its transaction. "
            "Use `await session.connection()`, and one statement at a time."
        )
    loan.check_open()
    return await loan.connect()


def _connected(_: object, entry: ConnectionPoolEntry) -> None:
    loan = entry.info[_LOAN] = offered.get()
    loan.connected = True


def _closed(_: object, entry: ConnectionPoolEntry) -> None:
    if loan := entry.info.get(_LOAN):
        loan.connected = False


def _executing(connection: Connection, cursor: object, statement: str, *_: object) -> None:
    connection.info[_LOAN].check_statement(statement)
