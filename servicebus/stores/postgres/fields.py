"""Each searchable field has an index on the documents of its type, which the server keeps up to date.

It is built CONCURRENTLY, so saves go on. Two such builds on one table deadlock, and behind a pooler no
session can hold a lock for the length of one. So a worker starts a build only when it sees none, and a
transaction's lock covers the moment between looking and starting.
"""

import asyncio
from collections.abc import Collection, Sequence
from typing import Any, Final

import psycopg
from psycopg import AsyncConnection, sql

from servicebus.drivers.postgres.failures import cause_of
from servicebus.drivers.postgres.statements import escape, fetch, from_json, to_json
from servicebus.errors import ConfigurationError
from servicebus.ports.store import FieldPath, FieldValue
from servicebus.stores.documents import STATUSES_SQL, index_name
from servicebus.stores.postgres.database import Database

_LOCK: Final = int.from_bytes(b"servidx")
_SECONDS_TO_SHOW: Final = 1.0
"""A build that has been sent shows in pg_locks within this time."""
_POLL_SECONDS: Final = 0.5

# A hash, since an index refuses a long value, and the save with it.
_TERM: Final = """coalesce(hashtextextended(({}) COLLATE "C", 0), 0)"""
_CREATE: Final = (
    "CREATE INDEX CONCURRENTLY {name} ON {schema}.servicebus_sagas "
    f"({_TERM.format('document #>> ARRAY[{path}]')}, coalesce(status, ''), correlation_id) "
    "WHERE data_type = {data_type}"
)
_IS_VALID: Final = "SELECT indisvalid FROM pg_index WHERE indexrelid = to_regclass(%s)"
# Autovacuum, which has no user, takes this lock too, but gives way.
_IS_BUSY: Final = """
    SELECT FROM pg_locks JOIN pg_stat_activity USING (pid)
    WHERE relation = %s::text::regclass AND datname = current_database()
        AND mode = 'ShareUpdateExclusiveLock' AND usesysid IS NOT NULL"""
# Each value and status has its own run of the index. One statement reads them all, so no saga slips between.
# The planner has no statistics for this index. If it saw the limit, it might read a whole run to sort it.
_KEYS: Final = f"""
    SELECT array_to_json(ARRAY(
        SELECT DISTINCT correlation_id
        FROM jsonb_array_elements_text(%s::jsonb) AS wanted (value), ({{}}) AS statuses (name), LATERAL (
            SELECT correlation_id FROM servicebus_sagas
            WHERE data_type = %s
                AND {_TERM.format("document #>> %s::text[]")} = {_TERM.format("wanted.value")}
                AND coalesce(status, '') = statuses.name COLLATE "C" AND correlation_id >= %s
            ORDER BY correlation_id LIMIT (SELECT %s::bigint)
        ) AS run
        ORDER BY correlation_id LIMIT %s
    ))::text FROM pg_index WHERE indexrelid = to_regclass(%s) AND indisvalid"""
_OF_STATUSES: Final = _KEYS.format("SELECT jsonb_array_elements_text(%s::jsonb)")
_OF_ANY_STATUS: Final = _KEYS.format(f"({STATUSES_SQL.format('status')}) UNION ALL SELECT %s")


class FieldIndex:
    def __init__(self, database: Database, data_type: str, path: FieldPath) -> None:
        self._database = database
        self._source = database.source
        self._schema = database.location.schema
        self._data_type = data_type
        self._path = path
        self._name = f"{self._schema}.{index_name(data_type, path)}"

    async def find_keys(
        self, values: Sequence[FieldValue], statuses: Collection[str] | None, start: str, limit: int
    ) -> list[str] | None:
        query, wanted = (_OF_ANY_STATUS, "") if statuses is None else (_OF_STATUSES, to_json(["", *statuses]))
        found = await self._database.query(
            query, to_json(values), wanted, self._data_type, list(self._path), start, limit, limit, self._name
        )
        return from_json(found[0][0]) if found else None

    async def build(self) -> None:
        async with self._database.building:
            while await self._database.query(_IS_VALID, self._name) != [(True,)]:
                if not await self._take_a_step():
                    await asyncio.sleep(_POLL_SECONDS)

    async def _take_a_step(self) -> bool:
        """Make the index, or drop what a build that died has left. Give False if it is another's turn."""
        step: asyncio.Task[None] | None = None
        try:
            async with self._source.for_start_up() as connection, connection.transaction():
                if (statement := await self._next_statement(connection)) is None:
                    return False
                step = asyncio.create_task(self._run(statement))
                await asyncio.wait([step], timeout=_SECONDS_TO_SHOW)
            await step
            return True
        finally:
            if step is not None:
                step.cancel()
                await asyncio.gather(step, return_exceptions=True)

    async def _next_statement(self, connection: AsyncConnection[Any]) -> str | None:
        # At a stricter level this transaction would keep a snapshot, which the build waits for.
        await fetch(connection, "SET TRANSACTION ISOLATION LEVEL READ COMMITTED")
        [(locked,)] = await fetch(connection, f"SELECT pg_try_advisory_xact_lock({_LOCK})")
        if not locked or await fetch(connection, _IS_BUSY, [f"{self._schema}.servicebus_sagas"]):
            return None
        found = await fetch(connection, _IS_VALID, [self._name])
        # With no parameters this ends the portal of the last query, and so its snapshot.
        await fetch(connection, "SELECT")
        if found:
            return None if found[0][0] else f"DROP INDEX CONCURRENTLY {self._name}"
        create = sql.SQL(_CREATE).format(
            name=sql.SQL(index_name(self._data_type, self._path)),
            schema=sql.SQL(self._schema),
            path=sql.SQL(", ").join(self._path),
            data_type=escape(self._data_type),
        )
        return create.as_string(connection)

    async def _run(self, statement: str) -> None:
        """It may take hours, so it has a connection of its own and no deadline. The watchdog shows it."""
        try:
            async with await self._source.connect_aside() as connection:
                if await self._source.pooled_settings(connection) is None:
                    await fetch(connection, "SET statement_timeout = 0; SET lock_timeout = 0")
                await fetch(connection, statement)
        except psycopg.Error as error:
            raise ConfigurationError(
                f"PostgreSQL said: {cause_of(error)}. If that goes on, run as the table's owner: {statement};"
            ) from None
