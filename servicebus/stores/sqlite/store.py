"""Each of the saga store's ports is a SQLite statement here."""

import asyncio
import json
import os
import sqlite3
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from datetime import datetime
from functools import partial
from typing import Any, Self, TypeAlias, cast
from weakref import WeakKeyDictionary

from servicebus.drivers.sqlite import (
    Database,
    absolute_path,
    execute_rows,
    select_json,
    select_rows,
    transaction,
)
from servicebus.drivers.sqlite.diagnostics import examine
from servicebus.drivers.sqlite.own_thread import on_own_thread
from servicebus.errors import StoreUnavailableError
from servicebus.formats import record
from servicebus.ports.clock import to_millis
from servicebus.ports.diagnostics import SAMPLE, Examination
from servicebus.ports.outbox import IOutbox
from servicebus.ports.store import (
    END_OF_TIME,
    LAST_CHARACTER,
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
from servicebus.stores.sqlite import fields, rows
from servicebus.stores.sqlite.outbox import SqliteOutbox
from servicebus.stores.sqlite.schema import SCHEMA
from servicebus.stores.sqlite.timeouts import SqliteTimeoutStore

_Marks: TypeAlias = tuple[str, tuple[str, ...]]
_Run: TypeAlias = Callable[[Callable[[sqlite3.Connection], str | None]], Awaitable[str | None]]

_STRANDED = """
    SELECT json_group_array(correlation_id) FROM (
        SELECT correlation_id FROM servicebus_sagas INDEXED BY servicebus_sagas_with_effects
        WHERE data_type = ? AND effects > 0 AND oldest_effect_at <= ? ORDER BY oldest_effect_at LIMIT ?
    )"""
_STATUSES = STATUSES_SQL.format("json_group_array(status)")
_COUNT = """
    SELECT json_quote(count(*)) FROM servicebus_sagas INDEXED BY servicebus_sagas_by_status
    WHERE status = ? AND data_type = ?"""
# Each status has its own run of the index. One statement reads them all, so no saga slips between two.
_NEWEST_OF_STATUS = """
    SELECT * FROM (
        SELECT id, created_at, correlation_id FROM servicebus_sagas INDEXED BY servicebus_sagas_by_age
        WHERE status = ?{} AND data_type = ?1 AND created_at >= ?2 AND (created_at, correlation_id) < (?3, ?4)
            AND correlation_id BETWEEN ?5 AND ?6
        ORDER BY created_at DESC, correlation_id DESC LIMIT ?7
    )"""
_NEWEST = """
    SELECT page.correlation_id, document
    FROM ({} ORDER BY created_at DESC, correlation_id DESC LIMIT ?7) AS page
    CROSS JOIN servicebus_sagas USING (id) ORDER BY page.created_at DESC, page.correlation_id DESC"""
_STARTED = """
    SELECT json_quote(count(*)) FROM servicebus_sagas INDEXED BY servicebus_sagas_by_age
    WHERE status = ? AND data_type = ? AND created_at >= ?"""
_EXPIRED = """
    SELECT json_group_array(correlation_id) FROM (
        SELECT correlation_id FROM servicebus_sagas INDEXED BY servicebus_sagas_expiring
        WHERE data_type = ? AND effects = 0 AND expires_at <= ? ORDER BY expires_at LIMIT ?
    )"""
_BACKLOG = """
    SELECT json_array(coalesce(sum(effects), 0), min(oldest_effect_at))
    FROM servicebus_sagas INDEXED BY servicebus_sagas_with_effects
    WHERE effects > 0 AND (?1 IS NULL OR data_type = ?1)"""
_SAMPLE = f"""
    SELECT data_type, correlation_id, json_quote(json_extract(document, '$._saga')) FROM servicebus_sagas
    WHERE json_type(document, '$._saga') IS NOT NULL ORDER BY id DESC LIMIT {SAMPLE}"""
_ADD_MARKS = "INSERT INTO servicebus_marks SELECT * FROM {rows} WHERE true ON CONFLICT DO NOTHING"
_FIND_MARKS = """
    SELECT json_group_array(column1)
    FROM {rows} CROSS JOIN servicebus_marks ON record_id = column2 AND mark = column3"""


class SqliteSagaStore:
    """Concurrent calls share one commit, and every commit is synced to disk.

    Use it inside `async with`, which may be nested and repeated. A bus does that for you.
    """

    _transactions_at_once: int | None = 1

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = absolute_path(path)
        self._database = Database(self.path, SCHEMA, StoreUnavailableError)
        self.timeouts: ITimeoutStore = SqliteTimeoutStore(self._database)
        self.outbox: IOutbox = SqliteOutbox(self._database, self.timeouts)
        self._transactions: dict[asyncio.Task[Any] | None, _Run] = {}
        self._one_at_a_time: WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Lock] = WeakKeyDictionary()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self.path)!r})"

    async def __aenter__(self) -> Self:
        await self._database.open()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._database.close()

    async def _check_for_worker(self, endpoint: str) -> None:
        await self._database.check_writable()

    async def _examine_sagas(self) -> Examination:
        return await on_own_thread(examine, self.path, SCHEMA, _sample)

    async def find_by_correlation_id(self, data_type: str, correlation_id: str) -> FoundSaga | None:
        return await self._database.read(rows.load, (data_type, correlation_id))

    async def insert(self, data_type: str, data: SagaDocument) -> ConcurrencyToken:
        save = rows.Save((data_type, data[record.KEY]), rows.Content.of(data), None, inserts=True)
        return cast(ConcurrencyToken, await self._save(save))

    async def update(
        self, data_type: str, data: SagaDocument, expected_token: ConcurrencyToken
    ) -> ConcurrencyToken:
        save = rows.Save((data_type, data[record.KEY]), rows.Content.of(data), expected_token)
        return cast(ConcurrencyToken, await self._save(save))

    async def delete(self, data_type: str, correlation_id: str) -> None:
        await self._database.write(rows.change, rows.Delete((data_type, correlation_id), None, checked=False))

    async def delete_if_unchanged(
        self, data_type: str, correlation_id: str, expected_token: ConcurrencyToken
    ) -> bool:
        delete = rows.Delete((data_type, correlation_id), expected_token, checked=True)
        return await self._database.write(rows.change, delete) is not None

    async def clear_effects(self, data_type: str, correlation_id: str, effect_ids: Collection[str]) -> None:
        clear = rows.ClearEffects((data_type, correlation_id), frozenset(effect_ids))
        await self._database.write(rows.change, clear)

    async def find_stranded(self, data_type: str, before: datetime, limit: int) -> Sequence[str]:
        keys: list[str] = await self._select(_STRANDED, data_type, to_millis(before), max(limit, 0))
        return keys

    async def find_expired(self, data_type: str, now: datetime, limit: int) -> Sequence[str]:
        keys: list[str] = await self._select(_EXPIRED, data_type, to_millis(now), max(limit, 0))
        return keys

    async def add_marks(self, record_id: str, marks: Collection[str]) -> None:
        await self._database.write(_add_marks, (record_id, tuple(marks)))

    async def find_marks(self, record_id: str, marks: Collection[str]) -> Collection[str]:
        return await self._database.read(_find_marks, (record_id, tuple(marks)))

    async def _spilled_marks(self, record_id: str) -> AsyncIterator[Sequence[str]]:
        def read(after: str, db: sqlite3.Connection) -> list[str]:
            return [mark for (mark,) in db.execute(MARKS_SQL, (record_id, after))]

        page = [""]
        while page := await self._database.query(partial(read, page[-1])):
            yield page

    async def list_sagas(
        self,
        *,
        data_type: str | None = None,
        status: str | None = None,
        after: SagaKey | None = None,
        limit: int = 50,
    ) -> Sequence[ListedSaga]:
        if data_type is not None and after is not None and after[0] != data_type:
            if after[0] > data_type:
                return []
            after = None
        condition, parameters = page_filter(data_type, status, after)
        sql = f"""
            SELECT data_type, correlation_id, CAST(document AS BLOB) FROM servicebus_sagas
            INDEXED BY servicebus_sagas_by_{"key" if status is None else "status"}
            WHERE {condition} ORDER BY data_type, correlation_id LIMIT ?"""
        page = await self._database.query(lambda db: db.execute(sql, [*parameters, max(limit, 0)]).fetchall())
        return [listed(SagaKey(kind, key), rows.decode, text) for kind, key, text in page]

    async def count_by_status(
        self, data_type: str, statuses: Collection[str] | None = None
    ) -> dict[str, int]:
        if statuses is None:
            statuses = await self._select(_STATUSES)
        counts = {status: await self._select(_COUNT, status, data_type) for status in statuses}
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
        wanted = set(await self._select(_STATUSES) if statuses is None else statuses)
        if not wanted:
            return []
        shared = [data_type, since, *before, prefix, prefix + LAST_CHARACTER, max(limit, 0)]
        runs = (_NEWEST_OF_STATUS.format(len(shared) + 1 + place) for place in range(len(wanted)))
        sql = _NEWEST.format(" UNION ALL ".join(runs))
        page = await self._database.query(lambda db: db.execute(sql, [*shared, *wanted]).fetchall())
        return [listed(SagaKey(data_type, key), rows.decode, text) for key, text in page]

    async def count_started(self, data_type: str, since: int) -> int:
        statuses = await self._select(_STATUSES)
        return sum([await self._select(_STARTED, status, data_type, since) for status in statuses])

    async def build_index(self, data_type: str, path: FieldPath) -> None:
        await fields.build(self._database, data_type, path)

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
        return await fields.find_keys(self._database, data_type, path, values, statuses, start, max(limit, 0))

    async def backlog(self, data_type: str | None = None) -> Backlog:
        return backlog_of(*await self._select(_BACKLOG, data_type))

    async def check_transactions(self) -> None:
        """Every SQLite file has them."""

    @asynccontextmanager
    async def transaction(self) -> AsyncIterator[sqlite3.Connection]:
        async with self._turn(), transaction(self._database) as opened:
            with self._saving_through(opened.run):
                yield opened.connection

    def _turn(self) -> asyncio.Lock:
        return self._one_at_a_time.setdefault(asyncio.get_running_loop(), asyncio.Lock())

    @contextmanager
    def _saving_through(self, run: _Run) -> Iterator[None]:
        """Have this task's saves take part in its transaction."""
        self._transactions[task := asyncio.current_task()] = run
        try:
            yield
        finally:
            del self._transactions[task]

    def _save(self, save: rows.Save) -> Awaitable[str | None]:
        if not self._transactions or (run := self._transactions.get(asyncio.current_task())) is None:
            return self._database.write(rows.change, save)
        return run(partial(rows.change_one, save))

    async def _select(self, sql: str, *parameters: object) -> Any:
        return await self._database.query(lambda db: select_json(db, sql, parameters))


def _sample(db: sqlite3.Connection, found: Examination) -> None:
    found.used = True
    found.sagas += [(data_type, key, json.loads(kept)) for data_type, key, kept in db.execute(_SAMPLE)]


def _add_marks(db: sqlite3.Connection, calls: Sequence[_Marks]) -> list[None]:
    execute_rows(db, _ADD_MARKS, [(record_id, mark) for record_id, marks in calls for mark in marks])
    return [None] * len(calls)


def _find_marks(db: sqlite3.Connection, calls: Sequence[_Marks]) -> list[set[str]]:
    asked = [(record_id, mark) for record_id, marks in calls for mark in marks]
    numbered = [(index, *pair) for index, pair in enumerate(asked)]
    found = {asked[index] for index in select_rows(db, _FIND_MARKS, numbered)}
    return [{mark for mark in marks if (record_id, mark) in found} for record_id, marks in calls]
