"""The outbox in the application's PostgreSQL database."""

from collections.abc import Sequence
from typing import NamedTuple

import psycopg

from servicebus.endpoint.outbox import Caller
from servicebus.outbox.transactions import backlog_of, bound_to_a_loop, sql_of, wrong_database
from servicebus.ports.store import Backlog, TimeoutRecord
from servicebus.stores.postgres import PostgresSagaStore
from servicebus.stores.postgres.statements import fetch

# Host names do not tell servers apart: there are aliases, sockets and poolers.
_DATABASE = """
    SELECT 'the database ' || current_database() || ' of the PostgreSQL cluster ' || system_identifier
    FROM pg_control_system()"""
# A copy that was restored from a server's files has its identifier too.
_STARTED = "SELECT to_char(pg_postmaster_start_time() AT TIME ZONE 'UTC', 'YYYY-MM-DD HH24:MI:SS.US')"
_BACKLOG = "SELECT count(*), min(due_at) FROM servicebus_timeouts WHERE endpoint = %s"


class _Place(NamedTuple):
    database: str
    started: str
    table: str
    """With its schema, since the application's search_path may differ."""


class PostgresOutbox:
    def __init__(self, store: PostgresSagaStore) -> None:
        self.timeouts = store.timeouts
        self._store = store
        self._place: _Place | None = None

    async def prepare(self) -> None:
        if self._place is None:
            await self._locate()

    async def write(self, caller: Caller, rows: Sequence[TimeoutRecord]) -> None:
        sql = await sql_of(caller, "postgresql")
        can_locate = not (caller.blocking and self._store._on_callers_pool)
        if self._place is None and not can_locate:
            raise bound_to_a_loop(self._store)
        place = self._place or await caller.aside(self._locate)
        [(theirs, started, has_table)] = await sql.run(
            f"SELECT ({_DATABASE}), ({_STARTED}), to_regclass(:table) IS NOT NULL", table=place.table
        )
        sql.check_open()
        # Asked again before it is refused, since the database may have been moved or made anew.
        if (theirs != place.database or not has_table) and can_locate:
            place = await caller.aside(self._locate)
        if theirs != place.database:
            raise wrong_database(theirs, place.database)
        if started != place.started:
            # A restart or a failover changes it for both sides.
            self._place = place = place._replace(started=await caller.aside(self._started))
        if started != place.started:
            raise wrong_database(
                f"a copy of {theirs}, whose server started at {started} UTC",
                f"the one that started at {place.started} UTC",
            )
        await sql.insert(place.table, rows)

    async def backlog(self, line: str) -> Backlog:
        [row] = await self._store._database().query(_BACKLOG, line)
        return backlog_of(*row)

    async def _locate(self) -> _Place:
        """Opening the store makes its tables, on a connection whose commit does not wait for the caller's."""
        async with self._store:
            database = self._store._database()
            [(name, started)] = await database.query(f"SELECT ({_DATABASE}), ({_STARTED})")
        self._place = _Place(name, started, database.location.qualified("servicebus_timeouts"))
        return self._place

    async def _started(self) -> str:
        """Not through the caller's pool, which may be on another loop, or all lent to senders that wait."""
        lender = self._store._lender()
        lender.starting = False
        try:
            async with await lender.connect_aside() as connection:
                with lender.deadline(connection):
                    [(started,)] = await fetch(connection, _STARTED)
        except psycopg.Error as error:
            raise lender.translated(error) from None
        return str(started)
