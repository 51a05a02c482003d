"""The loan of a PostgreSQL transaction, to the psycopg dialect."""

from typing import Any

import psycopg
from psycopg import AsyncConnection, AsyncCursor, AsyncServerCursor
from psycopg.pq import TransactionStatus
from psycopg.rows import tuple_row

from servicebus.contrib.sqlalchemy.loan import Loan
from servicebus.drivers.postgres.failures import LOST_A_RACE
from servicebus.drivers.postgres.statements import fetch
from servicebus.errors import UsageError


class PostgresLoan(Loan):
    def __init__(self, connection: AsyncConnection[Any]) -> None:
        # Native hstore would register adapters on the store's connection.
        super().__init__("postgresql+psycopg://", connection.info.dsn, use_native_hstore=False)
        self.connection = connection

    async def connect(self) -> "_Borrowed":
        return _Borrowed(self)

    def check_intact(self) -> None:
        if self.connection.broken:
            raise psycopg.OperationalError("the transaction's connection was lost")
        if self.connection.pgconn.transaction_status == TransactionStatus.INERROR:
            raise UsageError(
                "A statement failed in the session and its error was caught, so PostgreSQL can commit none "
                "of it. Let the error through, or put the statement in `async with session.begin_nested():`."
            )

    def is_the_stores(self, error: BaseException) -> bool:
        return isinstance(error, LOST_A_RACE)  # The store finds an outage among an error's causes.


class _Borrowed:
    """This is a psycopg connection, as far as SQLAlchemy can tell."""

    def __init__(self, loan: PostgresLoan) -> None:
        self._loan = loan
        self._streams: list[AsyncServerCursor[Any]] = []

    def __getattr__(self, name: str) -> Any:
        self._loan.check_open()
        return getattr(self._loan.connection, name)

    def add_notice_handler(self, handler: object) -> None:
        """Each message would leave one more on the pooled connection."""

    def cursor(self, name: str = "") -> AsyncCursor[Any]:
        # A pool of the user's may make other kinds of cursors and rows.
        self._loan.check_open()
        if not name:
            return AsyncCursor(self._loan.connection, row_factory=tuple_row)
        self._streams.append(stream := AsyncServerCursor(self._loan.connection, name, row_factory=tuple_row))
        return stream

    async def commit(self) -> None:
        await self._leave_savepoint(self._loan.to_commit())

    async def rollback(self) -> None:
        await self._leave_savepoint([] if self._loan.connection.closed else self._loan.to_roll_back())

    async def close(self) -> None:
        await self.rollback()

    async def _leave_savepoint(self, statements: list[str]) -> None:
        # A result that was left half read must not fetch from the connection's next transaction.
        while self._streams and not self._loan.ended:
            await self._streams.pop().close()
        if statements:
            await fetch(self._loan.connection, "; ".join(statements))
        self._loan.savepoint = None
