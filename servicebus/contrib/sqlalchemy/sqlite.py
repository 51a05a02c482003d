"""The loan of a SQLite transaction, to the aiosqlite dialect."""

import asyncio
import sqlite3
from typing import Any, cast

import aiosqlite

from servicebus.contrib.sqlalchemy.loan import Loan
from servicebus.drivers.sqlite.failures import result_code
from servicebus.drivers.sqlite.transaction import NOT_THE_HANDLERS
from servicebus.errors import UsageError

_ROWS_AT_ONCE = 64


class SqliteLoan(Loan):
    def __init__(self, connection: sqlite3.Connection) -> None:
        super().__init__("sqlite+aiosqlite://")
        self.connection = connection
        self._threads: list[aiosqlite.Connection] = []

    async def connect(self) -> aiosqlite.Connection:
        thread = await _Thread(self)
        self._threads.append(thread)
        if self.ended:
            await self.end()
            self.check_open()
        return thread

    def check_intact(self) -> None:
        if not self.connection.in_transaction:
            raise UsageError(
                "SQLite rolled the session's transaction back, and the handler carried on. "
                "Let the error that did it leave the handler."
            )

    def check_statement(self, statement: str) -> None:
        super().check_statement(statement)
        self.check_intact()  # Outside a transaction, the statement would commit by itself.

    def is_the_stores(self, error: BaseException) -> bool:
        return result_code(error) in NOT_THE_HANDLERS

    async def end(self) -> None:
        await super().end()
        # A task that the handler left behind may still have one, which would keep the process from ending.
        while self._threads:
            await self._threads.pop().close()


class _Thread(aiosqlite.Connection):
    def __init__(self, loan: SqliteLoan) -> None:
        super().__init__(lambda: cast(sqlite3.Connection, _Borrowed(loan)), _ROWS_AT_ONCE)
        self._loan = loan

    async def _execute(self, *arguments: Any, **options: Any) -> Any:
        """Left alone, a cancelled statement would run on, and keep the file's only write lock."""
        try:
            return await super()._execute(*arguments, **options)  # type: ignore[no-untyped-call]
        except asyncio.CancelledError:
            if not self._loan.ended:
                self._loan.connection.interrupt()
            raise


class _Borrowed:
    """This is a sqlite3 connection, as far as aiosqlite can tell. What is set on it stays here."""

    def __init__(self, loan: SqliteLoan) -> None:
        self._loan = loan
        self._cursors: list[sqlite3.Cursor] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loan.connection, name)

    def cursor(self) -> sqlite3.Cursor:
        self._cursors.append(cursor := self._loan.connection.cursor())
        cursor.row_factory = None
        return cursor

    def commit(self) -> None:
        self._leave_savepoint(self._loan.to_commit())

    def rollback(self) -> None:
        statements = self._loan.to_roll_back()
        self._leave_savepoint(statements if statements and self._loan.connection.in_transaction else [])

    close = rollback

    def _leave_savepoint(self, statements: list[str]) -> None:
        # While a result is half read, an interrupt stays in force and a commit may be refused.
        while self._cursors and not self._loan.ended:
            self._cursors.pop().close()
        for statement in statements:
            self._loan.connection.execute(statement)
        self._loan.savepoint = None
