"""Each of the saga store's ports is a PostgreSQL statement here."""

from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Sequence
from contextlib import AbstractAsyncContextManager
from datetime import datetime, timedelta
from functools import partial
from typing import Any, Final

from psycopg import AsyncConnection
from psycopg_pool import AsyncConnectionPool

from servicebus.drivers.opening import ConnectionPerLoop, ServerStore
from servicebus.drivers.postgres.server import TIMEOUT, Server
from servicebus.drivers.postgres.statements import from_json, to_json, unescape
from servicebus.errors import ConcurrencyError, DuplicateSagaError
from servicebus.formats.record import KEY
from servicebus.ports.clock import from_millis, to_millis
from servicebus.ports.diagnostics import Examination
from servicebus.ports.outbox import IOutbox
from servicebus.ports.store import (
    END_OF_TIME,
    Backlog,
    ConcurrencyToken,
    FieldPath,
    FieldValue,
    FoundSaga,
    ITimeoutStore,
    ListedSaga,
    Place,
    SagaDocument,
    SagaKey,
)
from servicebus.stores.documents import MARKS_SQL, STATUSES_SQL, backlog_of, listed, page_filter
from servicebus.stores.postgres import rows
from servicebus.stores.postgres.database import Database
from servicebus.stores.postgres.diagnostics import examine
from servicebus.stores.postgres.fields import FieldIndex
from servicebus.stores.postgres.outbox import PostgresOutbox
from servicebus.stores.postgres.timeouts import PostgresTimeoutStore
from servicebus.stores.postgres.transactions import at_once

# As a number, since the driver cannot read a timestamp in every DateStyle.
_NOW: Final = "SELECT (extract(epoch FROM clock_timestamp()) * 1000)::bigint"
_STRANDED: Final = """
    SELECT correlation_id FROM servicebus_sagas
    WHERE data_type = %s AND oldest_effect_at <= %s ORDER BY oldest_effect_at LIMIT %s"""
_EXPIRED: Final = """
    SELECT correlation_id FROM servicebus_sagas
    WHERE data_type = %s AND effects = 0 AND expires_at <= %s ORDER BY expires_at LIMIT %s"""
_STATUSES: Final = STATUSES_SQL.format("status")
_COUNT: Final = "SELECT count(*) FROM servicebus_sagas WHERE status = %s AND data_type = %s"
# Each status has its own run of the index. One statement reads them all, so no saga slips between two.
# The prefix is no range, which would draw the planner to an index in the wrong order.
_NEWEST_OF_STATUS: Final = """(
    SELECT created_at, correlation_id FROM servicebus_sagas
    WHERE status = %s AND data_type = %s AND created_at >= %s AND (created_at, correlation_id) < (%s, %s)
        AND position(%s IN correlation_id) = 1
    ORDER BY created_at DESC, correlation_id DESC LIMIT %s)"""
_NEWEST: Final = """
    SELECT page.correlation_id, {document}
    FROM (SELECT * FROM ({runs}) AS runs ORDER BY created_at DESC, correlation_id DESC LIMIT %s) AS page,
        LATERAL (
            SELECT document, verbatim FROM servicebus_sagas
            WHERE data_type = %s AND correlation_id = page.correlation_id LIMIT 1
        ) AS saga
    ORDER BY page.created_at DESC, page.correlation_id DESC"""
_STARTED: Final = f"{_COUNT} AND created_at >= %s"
# With no statistics yet, the planner uses the index for a range, and scans for IS NOT NULL.
_BACKLOG: Final = f"""
    SELECT coalesce(sum(effects), 0), min(oldest_effect_at) FROM servicebus_sagas
    WHERE oldest_effect_at BETWEEN {-(2**62)} AND {2**62} AND (%s::text IS NULL OR data_type = %s)"""


class PostgresSagaStore(ServerStore):
    """It keeps sagas and timeouts in PostgreSQL. Concurrent calls share a round trip and a commit.

    `database` is a URL, for which the store opens up to `max_connections` (10), or an open
    `psycopg_pool.AsyncConnectionPool`, which is left open.

    Commits wait for the disk even where `synchronous_commit` is off. A round trip that takes longer than
    `timeout` raises `StoreUnavailableError`.
    """

    def __init__(
        self,
        database: str | AsyncConnectionPool[Any],
        *,
        max_connections: int | None = None,
        timeout: timedelta = TIMEOUT,
    ) -> None:
        self._server = Server("PostgresSagaStore", database, max_connections, timeout)
        self._shown = self._server.shown
        self._transactions_at_once: int | None = at_once(self._server.size)
        self._on_callers_client = not isinstance(database, str)
        self._connector = ConnectionPerLoop("PostgresSagaStore", partial(Database.opened, self._server))
        self._database: Callable[[], Database] = self._connector.current
        self.timeouts: ITimeoutStore = PostgresTimeoutStore(self._database)
        self._outbox = PostgresOutbox(self, self.timeouts, self._server.new_source)
        self.outbox: IOutbox = self._outbox

    async def _examine_sagas(self) -> Examination:
        return await examine(self._server.new_source())

    async def _check_for_worker(self, endpoint: str) -> None:
        await self._database().check_grants(endpoint)

    async def _server_time(self) -> datetime:
        [(millis,)] = await self._database().query(_NOW)
        return from_millis(millis)

    async def find_by_correlation_id(self, data_type: str, correlation_id: str) -> FoundSaga | None:
        row = await self._database().loads.submit(to_json((data_type, correlation_id)))
        return None if row is None else FoundSaga(rows.decode((data_type, correlation_id), *row[1:]), row[0])

    async def insert(self, data_type: str, data: SagaDocument) -> ConcurrencyToken:
        call, token = rows.save("insert", data_type, data)
        if not await self._save(call):
            raise DuplicateSagaError.of(data_type, data[KEY])
        return token

    async def update(
        self, data_type: str, data: SagaDocument, expected_token: ConcurrencyToken
    ) -> ConcurrencyToken:
        call, token = rows.save("update", data_type, data, expected_token)
        if not await self._save(call):
            raise ConcurrencyError.of(data_type, data[KEY])
        return token

    async def delete(self, data_type: str, correlation_id: str) -> None:
        await self._database().write("delete", data_type, correlation_id)

    async def delete_if_unchanged(
        self, data_type: str, correlation_id: str, expected_token: ConcurrencyToken
    ) -> bool:
        return await self._database().write("delete", data_type, correlation_id, expected=str(expected_token))

    async def clear_effects(self, data_type: str, correlation_id: str, effect_ids: Collection[str]) -> None:
        await self._database().write("clear effects", data_type, correlation_id, ids=list(effect_ids))

    async def find_stranded(self, data_type: str, before: datetime, limit: int) -> Sequence[str]:
        found = await self._database().query(_STRANDED, data_type, to_millis(before), max(limit, 0))
        return [unescape(key) for (key,) in found]

    async def find_expired(self, data_type: str, now: datetime, limit: int) -> Sequence[str]:
        found = await self._database().query(_EXPIRED, data_type, to_millis(now), max(limit, 0))
        return [unescape(key) for (key,) in found]

    async def add_marks(self, record_id: str, marks: Collection[str]) -> None:
        await self._database().write("add marks", "", record_id, ids=sorted(marks))

    async def find_marks(self, record_id: str, marks: Collection[str]) -> Collection[str]:
        wanted = list(marks)
        row = await self._database().mark_lookups.submit(to_json((record_id, wanted)))
        return set() if row is None else {wanted[place] for place in from_json(row[0])}

    async def _spilled_marks(self, record_id: str) -> AsyncIterator[Sequence[str]]:
        sql, page = MARKS_SQL.replace("?", "%s"), [""]
        while page := [unescape(it) for (it,) in await self._database().query(sql, record_id, page[-1])]:
            yield page

    async def check_transactions(self) -> None:
        await self._database().transactions.check()

    def transaction(self) -> AbstractAsyncContextManager[AsyncConnection[Any]]:
        return self._database().transactions.begin()

    async def list_sagas(
        self,
        *,
        data_type: str | None = None,
        status: str | None = None,
        after: SagaKey | None = None,
        limit: int = 50,
    ) -> Sequence[ListedSaga]:
        condition, parameters = page_filter(data_type, status, after)
        sql = f"""
            SELECT data_type, correlation_id, {rows.DOCUMENT} FROM servicebus_sagas
            WHERE {condition.replace("?", "%s")} ORDER BY data_type, correlation_id LIMIT %s"""
        page = await self._database().query(sql, *parameters, max(limit, 0))
        return [
            listed(SagaKey(unescape(kind), unescape(key)), rows.decode, *texts) for kind, key, *texts in page
        ]

    async def count_by_status(
        self, data_type: str, statuses: Collection[str] | None = None
    ) -> dict[str, int]:
        query = self._database().query
        if statuses is None:
            statuses = await self._statuses()
        counts = {status: (await query(_COUNT, status, data_type))[0][0] for status in statuses}
        return {status: count for status, count in counts.items() if count}

    async def newest_sagas(
        self,
        data_type: str,
        *,
        statuses: Collection[str] | None = None,
        prefix: str = "",
        since: int = 0,
        before: Place = END_OF_TIME,
        limit: int = 50,
    ) -> Sequence[ListedSaga]:
        wanted, limit = set(await self._statuses() if statuses is None else statuses), max(limit, 0)
        if not wanted:
            return []
        sql = _NEWEST.format(
            document=rows.DOCUMENT, runs=" UNION ALL ".join([_NEWEST_OF_STATUS] * len(wanted))
        )
        runs = [value for status in wanted for value in (status, data_type, since, *before, prefix, limit)]
        page = await self._database().query(sql, *runs, limit, data_type)
        return [listed(SagaKey(data_type, unescape(key)), rows.decode, *texts) for key, *texts in page]

    async def count_started(self, data_type: str, since: int) -> int:
        query = self._database().query
        return sum([(await query(_STARTED, it, data_type, since))[0][0] for it in await self._statuses()])

    async def build_index(self, data_type: str, path: FieldPath) -> None:
        await FieldIndex(self._database(), data_type, path).build()

    async def find_keys(
        self,
        data_type: str,
        path: FieldPath,
        values: Sequence[FieldValue],
        *,
        statuses: Collection[str] | None = None,
        start: str = "",
        limit: int = 50,
    ) -> Sequence[str] | None:
        index = FieldIndex(self._database(), data_type, path)
        return await index.find_keys(values, statuses, start, max(limit, 0))

    async def backlog(self, data_type: str | None = None) -> Backlog:
        [(effects, oldest)] = await self._database().query(_BACKLOG, data_type, data_type)
        return backlog_of(effects, oldest)

    async def _statuses(self) -> list[str]:
        return [unescape(status) for (status,) in await self._database().query(_STATUSES)]

    def _save(self, call: rows.Write) -> Awaitable[bool]:
        database = self._database()
        if (connection := database.transactions.current()) is not None:
            return database.transactions.save(connection, call)
        return database.writes.submit(call)
