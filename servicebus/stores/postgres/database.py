"""An open database sends loads and writes in batches."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import Final

import psycopg

from servicebus.drivers.batching import Batcher
from servicebus.drivers.postgres.failures import blames_a_row, conflict, is_held
from servicebus.drivers.postgres.location import Location
from servicebus.drivers.postgres.pools import ConnectionSource
from servicebus.drivers.postgres.server import Server
from servicebus.drivers.postgres.statements import Row, escape
from servicebus.stores.postgres import rows
from servicebus.stores.postgres.schema import PART
from servicebus.stores.postgres.transactions import Transactions

# The LIMIT keeps each lookup a probe of the index, whatever the planner believes of the table's size.
_LOAD: Final = f"""
    SELECT n, saga.* FROM jsonb_array_elements(%s::jsonb) WITH ORDINALITY AS _(key, n), LATERAL (
        SELECT token, {rows.DOCUMENT} FROM servicebus_sagas
        WHERE data_type = key ->> 0 AND correlation_id = key ->> 1 LIMIT 1
    ) AS saga"""
_FIND_MARKS: Final = """
    SELECT n, json_agg(place - 1)::text
    FROM jsonb_array_elements(%s::jsonb) WITH ORDINALITY AS _(call, n),
        jsonb_array_elements_text(call -> 1) WITH ORDINALITY AS marks(wanted, place),
        LATERAL (SELECT FROM servicebus_marks WHERE record_id = call ->> 0 AND mark = wanted LIMIT 1) AS found
    GROUP BY n"""
_BATCH: Final = 200
"""It is under a worker's concurrency, so the server has one batch while the worker handles another."""

_WRITE: Final = "SELECT servicebus_write(%s::jsonb) FROM set_config('search_path', %s, true)"

_BATCH_CHARACTERS: Final = 16_000_000
"""This is far below the 256 MB that a JSONB value can hold."""


class Database:
    def __init__(self, source: ConnectionSource, location: Location) -> None:
        self.source = source
        self.location = location
        self.building = asyncio.Lock()
        """A table has one index built at a time."""
        self.transactions = Transactions(source, location)
        self.writes = Batcher(self._write, name="postgres-writes", max_size=_BATCH)
        self.loads = Batcher(partial(self._answers, _LOAD), name="postgres-loads", max_size=_BATCH)
        self.mark_lookups = Batcher(partial(self._answers, _FIND_MARKS), name="postgres-marks")

    @classmethod
    @asynccontextmanager
    async def opened(cls, server: Server) -> AsyncIterator["Database"]:
        async with server.opened() as source:
            database = cls(source, await PART.install(source))
            try:
                yield database
            finally:
                for batcher in (database.loads, database.mark_lookups, database.writes):
                    await batcher.drain()

    async def check_grants(self, endpoint: str) -> None:
        await PART.check_rights(self.source, self.location, endpoint)

    def write(self, action: str, data_type: str, key: str, **arguments: object) -> Awaitable[bool]:
        return self.writes.submit(rows.write(action, data_type, key, **arguments))

    async def query(self, sql: str, *parameters: object) -> list[Row]:
        escaped = [escape(value) if isinstance(value, str) else value for value in parameters]
        try:
            return await self._run(sql, escaped)
        except psycopg.Error as error:
            raise self.source.translated(error) from None

    def _run(self, sql: str, parameters: Sequence[object]) -> Awaitable[list[Row]]:
        return self.source.run(self.location.qualified(sql), parameters)

    async def _answers(self, sql: str, calls: Sequence[str]) -> list[Row | None]:
        found = {row[0]: row[1:] for row in await self.query(sql, f"[{','.join(calls)}]")}
        return [found.get(number) for number in range(1, len(calls) + 1)]

    async def _write(self, batch: Sequence[rows.Write]) -> list[bool | Exception]:
        order = sorted(range(len(batch)), key=lambda index: batch[index].row)
        verdicts = dict(zip(order, await self._commit([batch[index] for index in order]), strict=True))
        return [verdicts[index] for index in range(len(batch))]

    async def _commit(self, batch: Sequence[rows.Write]) -> list[bool | Exception]:
        """A batch that one row holds up or spoils is halved until that row is alone."""
        if len(batch) == 1 or sum(len(call.json) for call in batch) <= _BATCH_CHARACTERS:
            calls = f"[{','.join(call.json for call in batch)}]"
            try:
                return [done for (done,) in await self._run(_WRITE, [calls, self.location.search_path])]
            except psycopg.Error as error:
                if not blames_a_row(error):
                    raise self.source.translated(error) from None
                if len(batch) == 1:
                    lost = batch[0].saves and is_held(error)
                    return [(conflict if lost else self.source.translated)(error)]
        half = len(batch) // 2
        return [*await self._commit(batch[:half]), *await self._commit(batch[half:])]
