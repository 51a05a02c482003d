"""The outbox is in the application's PostgreSQL database."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import psycopg

from servicebus.drivers.opening import ServerStore
from servicebus.drivers.postgres.pools import ConnectionSource
from servicebus.drivers.postgres.statements import fetch
from servicebus.ports.store import Backlog, ITimeoutStore, TimeoutRecord
from servicebus.stores.documents import backlog_of
from servicebus.stores.outbox import (
    ServerOutbox,
    Sql,
    aside,
    recognise,
    wrong_database,
)
from servicebus.stores.postgres.database import Database

# Host names do not tell servers apart: there are aliases, sockets and poolers.
_DATABASE = """
    SELECT 'the database ' || current_database() || ' of the PostgreSQL cluster ' || system_identifier
    FROM pg_control_system()"""
# A copy that was restored from a server's files has its identifier too.
_STARTED = "SELECT to_char(pg_postmaster_start_time() AT TIME ZONE 'UTC', 'YYYY-MM-DD HH24:MI:SS.US')"
_BACKLOG = "SELECT count(*), min(due_at) FROM servicebus_timeouts WHERE endpoint = %s"


class _Identity(NamedTuple):
    database: str
    started: str
    table: str
    """The name has its schema, since the application's search_path may differ."""


class PostgresOutbox(ServerOutbox[_Identity]):
    def __init__(
        self, store: ServerStore, timeouts: ITimeoutStore, new_source: Callable[[], ConnectionSource]
    ) -> None:
        super().__init__(store, timeouts)
        self._database: Callable[[], Database] = store._connector.current
        self._new_source = new_source
        self.on_written: Callable[[str, str], None] | None = None
        """It is given the id of the caller's transaction, and the timer queue of the rows."""

    async def write(self, transaction: object, rows: Sequence[TimeoutRecord], *, blocking: bool) -> None:
        sql: Sql = await recognise(transaction, blocking, "postgresql")
        ours = await self._known_identity(blocking)
        [(theirs, started, has_table)] = await sql.run(
            f"SELECT ({_DATABASE}), ({_STARTED}), to_regclass(:table) IS NOT NULL", table=ours.table
        )
        sql.check_open()
        # Ask again before refusing, since the database may have been moved or made anew.
        ours = await self._known_identity(blocking, refresh=theirs != ours.database or not has_table)
        if theirs != ours.database:
            raise wrong_database(theirs, ours.database)
        if started != ours.started:
            # A restart or a failover changes it for both sides.
            self._identity = ours = ours._replace(started=await aside(self._started, blocking))
        if started != ours.started:
            raise wrong_database(
                f"a copy of {theirs}, whose server started at {started} UTC",
                f"the one that started at {ours.started} UTC",
            )
        await sql.insert(ours.table, rows)
        if self.on_written is not None:
            [(transaction_id,)] = await sql.run("SELECT CAST(pg_current_xact_id() AS text)")
            self.on_written(transaction_id, rows[0].endpoint)

    async def backlog(self, endpoint: str) -> Backlog:
        [row] = await self._database().query(_BACKLOG, endpoint)
        return backlog_of(*row)

    async def _identify(self) -> _Identity:
        """Opening the store makes its tables, on a connection whose commit does not wait for the caller's."""
        async with self._store:
            database = self._database()
            [(name, started)] = await database.query(f"SELECT ({_DATABASE}), ({_STARTED})")
        return _Identity(name, started, database.location.qualified("servicebus_timeouts"))

    async def _started(self) -> str:
        """This avoids the caller's pool, which may be on another loop, or all lent to senders that wait."""
        source = self._new_source()
        source.starting = False
        try:
            async with await source.connect_aside() as connection:
                with source.deadline(connection):
                    [(started,)] = await fetch(connection, _STARTED)
        except psycopg.Error as error:
            raise source.translated(error) from None
        return str(started)
