"""The outbox is in the application's SQLite file.

Even the tables are made on the caller's connection, since any other would wait for the caller's lock.
"""

import os
from collections.abc import Sequence

from servicebus.drivers.sqlite import Database
from servicebus.drivers.sqlite.schema import VERSIONS
from servicebus.errors import StoredFormatError
from servicebus.ports.store import Backlog, ITimeoutStore, TimeoutRecord
from servicebus.stores.documents import backlog_of
from servicebus.stores.outbox import (
    Sql,
    recognise,
    wrong_database,
)
from servicebus.stores.sqlite.schema import SCHEMA

TAKE_THE_WRITE_LOCK = "DELETE FROM servicebus_schema WHERE false"
_BACKLOG = "SELECT count(*), min(due_at) FROM servicebus_timeouts WHERE endpoint = ?"


class SqliteOutbox:
    def __init__(self, database: Database, timeouts: ITimeoutStore) -> None:
        self.timeouts = timeouts
        self._path = database.path
        self._database = database

    async def prepare(self) -> None:
        pass

    async def write(self, transaction: object, rows: Sequence[TimeoutRecord], *, blocking: bool) -> None:
        sql: Sql = await recognise(transaction, blocking, "sqlite")
        await self._check_place(transaction, sql)
        sql.check_open()
        await self._lock(sql)
        await self._install(sql)
        await sql.insert("servicebus_timeouts", rows)

    async def backlog(self, endpoint: str) -> Backlog | None:
        [row] = await self._database.query(lambda db: db.execute(_BACKLOG, (endpoint,)).fetchall())
        return backlog_of(*row)

    async def _check_place(self, transaction: object, sql: Sql) -> None:
        file = os.fsdecode((await sql.run("PRAGMA database_list"))[0][2])
        if not (file and self._path.exists() and self._path.samefile(file)):
            raise wrong_database(file or "a SQLite database in memory", str(self._path))

    async def _lock(self, sql: Sql) -> None:
        """Take the lock before any read. A transaction that has read fails on a busy file, and won't wait."""
        try:
            await sql.run(TAKE_THE_WRITE_LOCK)
        except Exception as error:  # Each library wraps it in a class of its own.
            if "no such table" not in str(error):
                raise
            await sql.run(VERSIONS)
            await sql.run(TAKE_THE_WRITE_LOCK)

    async def _install(self, sql: Sql) -> None:
        found = await sql.run("SELECT version FROM servicebus_schema WHERE part = :part", part=SCHEMA.part)
        if not found:
            for statement in SCHEMA.statements:
                await sql.run(statement)
            await sql.run(
                "INSERT INTO servicebus_schema VALUES (:part, :version)",
                part=SCHEMA.part,
                version=SCHEMA.version,
            )
        elif found[0][0] != SCHEMA.version:
            raise StoredFormatError(
                f"The store tables in {self._path} are in format {found[0][0]!r}, and this release of "
                f"servicebus writes format {SCHEMA.version}. Nothing was written. Upgrade servicebus."
            )
