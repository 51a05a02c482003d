"""A write transaction stays open while a handler runs, on a connection of its own."""

import sqlite3
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from servicebus.drivers.batching import Result
from servicebus.drivers.sqlite.connection import LOCK_WAIT_SECONDS, FileConnection
from servicebus.drivers.sqlite.database import Database
from servicebus.drivers.sqlite.failures import result_code
from servicebus.drivers.sqlite.own_thread import OwnThread
from servicebus.errors import UsageError

# The lock is held and the file takes writes, so a handler's "locked" or "readonly" is about another file.
NOT_THE_HANDLERS = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR)


class Transaction:
    def __init__(
        self, database: Database, file: FileConnection, connection: sqlite3.Connection, thread: OwnThread
    ) -> None:
        self._thread = thread
        self.connection = connection
        self._database = database
        self._file = file

    async def run(self, work: Callable[[sqlite3.Connection], Result]) -> Result:
        with self._database.translating_outages():
            return await self._thread.run(self._run, work)

    def _run(self, work: Callable[[sqlite3.Connection], Result]) -> Result:
        with self._file.connection() as db:
            if not db.in_transaction:
                raise UsageError(
                    "SQLite rolled context.transaction back, and the handler carried on. "
                    "Let the error that did it leave the handler."
                )
            db.set_authorizer(None)
            return work(db)


@asynccontextmanager
async def transaction(database: Database) -> AsyncIterator[Transaction]:
    """Hold the file's write lock until the block ends."""
    file, thread = FileConnection(database.path), OwnThread()
    try:
        with database.translating_outages():
            connection = await thread.run(file.begin, time.monotonic() + LOCK_WAIT_SECONDS)
        # `with connection:` and `executescript` commit, which would part the handler's writes from its mark.
        connection.set_authorizer(_refuse_commits)
        opened = Transaction(database, file, connection, thread)
        yield opened
        await opened.run(sqlite3.Connection.commit)
    except sqlite3.Error as error:
        if result_code(error) in NOT_THE_HANDLERS:
            raise database.outage(error) from error
        if result_code(error) != sqlite3.SQLITE_AUTH:
            raise
        raise UsageError(
            "The bus commits context.transaction. Do not commit it, roll it back, call executescript on it "
            "or use it in a `with` block."
        ) from error
    finally:
        with thread:
            await thread.run(file.close)


def _refuse_commits(action: int, *_: object) -> int:
    return sqlite3.SQLITE_DENY if action == sqlite3.SQLITE_TRANSACTION else sqlite3.SQLITE_OK
