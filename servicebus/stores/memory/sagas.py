"""The in-memory saga store."""

import asyncio
import bisect
import heapq
import itertools
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from datetime import datetime
from typing import NamedTuple, Self

import msgspec

from servicebus.errors import ConcurrencyError, DuplicateSagaError, InvalidMessageError
from servicebus.formats.record import KEY, without_effects
from servicebus.ports.clock import to_millis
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
from servicebus.stores.documents import Columns, backlog_of
from servicebus.stores.memory.parts import TimeIndex, YieldingLock
from servicebus.stores.memory.timeouts import InMemoryTimeoutStore


class _Row(NamedTuple):
    key: SagaKey
    json: bytes
    columns: Columns
    place: Place | None

    @classmethod
    def of(cls, data_type: str, data: SagaDocument) -> Self:
        key = SagaKey(data_type, data[KEY])
        try:
            json = msgspec.json.encode(data)
        except (TypeError, ValueError, RecursionError) as error:
            raise InvalidMessageError(
                f"Saga {data_type} {key.correlation_id!r} cannot be stored: {error}. Keep it to plain JSON."
            ) from None
        columns = Columns.of(data)
        if columns.status is None or columns.created_at is None:
            return cls(key, json, columns, None)
        return cls(key, json, columns, Place(columns.created_at, key.correlation_id))

    def document(self) -> SagaDocument:
        document: SagaDocument = msgspec.json.decode(self.json)
        return document


class _FieldIndex:
    """It keeps the keys by a field's value, as JSON, and by status, in rising order."""

    def __init__(self, path: FieldPath) -> None:
        self._path = path
        self._runs: defaultdict[bytes, dict[str | None, list[str]]] = defaultdict(dict)
        self._run_of: dict[str, list[str]] = {}

    def put(self, key: str, row: _Row | None) -> None:
        if (run := self._run_of.pop(key, None)) is not None:
            del run[bisect.bisect_left(run, key)]
        if row is not None:
            value: object = row.document()
            for name in self._path:
                value = value.get(name) if isinstance(value, dict) else None
            self._run_of[key] = self._runs[msgspec.json.encode(value)].setdefault(row.columns.status, [])
            bisect.insort(self._run_of[key], key)

    def find(
        self, values: Sequence[FieldValue], statuses: Collection[str] | None, start: str, limit: int
    ) -> list[str]:
        keys: set[str] = set()
        for value in values:
            for status, run in self._runs.get(msgspec.json.encode(value), {}).items():
                if statuses is None or status is None or status in statuses:
                    first = bisect.bisect_left(run, start)
                    keys.update(run[first : first + limit])
        return sorted(keys)[:limit]


class InMemorySagaStore:
    """It keeps sagas and timeouts in this process. It works unopened, and closing it forgets nothing."""

    def __init__(self) -> None:
        self.timeouts: ITimeoutStore = InMemoryTimeoutStore()
        self._lock = YieldingLock()
        self._rows: dict[tuple[str, str], tuple[_Row, ConcurrencyToken]] = {}
        self._marks: dict[str | None, set[str]] = {}
        self._saves = itertools.count(1)
        self._unsent: defaultdict[str, TimeIndex] = defaultdict(TimeIndex)
        self._expiring: defaultdict[str, TimeIndex] = defaultdict(TimeIndex)
        self._by_age: defaultdict[str, dict[str | None, list[Place]]] = defaultdict(dict)
        """The places are kept by type and status, in rising order."""
        self._indexes: defaultdict[str, dict[FieldPath, _FieldIndex]] = defaultdict(dict)

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        pass

    async def find_by_correlation_id(self, data_type: str, correlation_id: str) -> FoundSaga | None:
        await asyncio.sleep(0)
        found = self._rows.get((data_type, correlation_id))
        return None if found is None else FoundSaga(found[0].document(), found[1])

    async def insert(self, data_type: str, data: SagaDocument) -> ConcurrencyToken:
        row = _Row.of(data_type, data)
        async with self._lock:
            if row.key in self._rows:
                raise DuplicateSagaError.of(*row.key)
            return self._put(row, str(next(self._saves)))

    async def update(
        self, data_type: str, data: SagaDocument, expected_token: ConcurrencyToken
    ) -> ConcurrencyToken:
        row = _Row.of(data_type, data)
        async with self._lock:
            if not self._holds(row.key, expected_token):
                raise ConcurrencyError.of(*row.key)
            return self._put(row, str(next(self._saves)))

    async def delete(self, data_type: str, correlation_id: str) -> None:
        async with self._lock:
            self._remove(data_type, correlation_id)

    async def clear_effects(self, data_type: str, correlation_id: str, effect_ids: Collection[str]) -> None:
        async with self._lock:
            if found := self._rows.get((data_type, correlation_id)):
                row, token = found
                self._put(_Row.of(data_type, without_effects(row.document(), effect_ids)), token)

    async def find_stranded(self, data_type: str, before: datetime, limit: int) -> Sequence[str]:
        async with self._lock:
            return self._unsent[data_type].earliest(to_millis(before), limit)

    async def find_expired(self, data_type: str, now: datetime, limit: int) -> Sequence[str]:
        async with self._lock:
            return self._expiring[data_type].earliest(to_millis(now), limit)

    async def delete_if_unchanged(
        self, data_type: str, correlation_id: str, expected_token: ConcurrencyToken
    ) -> bool:
        async with self._lock:
            unchanged = self._holds((data_type, correlation_id), expected_token)
            if unchanged:
                self._remove(data_type, correlation_id)
            return unchanged

    async def add_marks(self, record_id: str, marks: Collection[str]) -> None:
        async with self._lock:
            self._marks.setdefault(record_id, set()).update(marks)

    async def find_marks(self, record_id: str, marks: Collection[str]) -> Collection[str]:
        async with self._lock:
            kept = self._marks.get(record_id, ())
            return [mark for mark in dict.fromkeys(marks) if mark in kept]

    async def list_sagas(
        self,
        *,
        data_type: str | None = None,
        status: str | None = None,
        after: SagaKey | None = None,
        limit: int = 50,
    ) -> Sequence[ListedSaga]:
        rows = await self._rows_of(data_type)
        matching = (
            row for row in rows if status in (None, row.columns.status) and (after is None or row.key > after)
        )
        return [ListedSaga(row.key, row.document()) for row in heapq.nsmallest(limit, matching)]

    async def count_by_status(
        self, data_type: str, statuses: Collection[str] | None = None
    ) -> dict[str, int]:
        counts = Counter(row.columns.status for row in await self._rows_of(data_type))
        return {it: n for it, n in counts.items() if it is not None and (statuses is None or it in statuses)}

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
        def falling(places: list[Place]) -> Iterator[Place]:
            span = range(bisect.bisect_left(places, (since,)), bisect.bisect_left(places, before))
            return (places[i] for i in reversed(span) if places[i].correlation_id.startswith(prefix))

        async with self._lock:
            by_status = self._by_age[data_type]
            runs = [falling(run) for it, run in by_status.items() if statuses is None or it in statuses]
            page = itertools.islice(heapq.merge(*runs, reverse=True), max(limit, 0))
            rows = [self._rows[data_type, key][0] for _, key in page]
        return [ListedSaga(row.key, row.document()) for row in rows]

    async def count_started(self, data_type: str, since: int) -> int:
        async with self._lock:
            return sum(
                len(run) - bisect.bisect_left(run, (since,)) for run in self._by_age[data_type].values()
            )

    async def build_index(self, data_type: str, path: FieldPath) -> None:
        async with self._lock:
            if path not in self._indexes[data_type]:
                index = self._indexes[data_type][path] = _FieldIndex(path)
                for key in sorted(key for key in self._rows if key[0] == data_type):
                    index.put(key[1], self._rows[key][0])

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
        async with self._lock:
            index = self._indexes[data_type].get(path)
            return None if index is None else index.find(values, statuses, start, max(limit, 0))

    async def backlog(self, data_type: str | None = None) -> Backlog:
        rows = [row.columns for row in await self._rows_of(data_type)]
        oldest = min((row.oldest_effect_at for row in rows if row.oldest_effect_at is not None), default=None)
        return backlog_of(sum(row.effects for row in rows), oldest)

    async def _rows_of(self, data_type: str | None) -> list[_Row]:
        async with self._lock:
            return [row for row, _ in self._rows.values() if data_type in (None, row.key.data_type)]

    def _holds(self, key: tuple[str, str], token: ConcurrencyToken) -> bool:
        return key in self._rows and self._rows[key][1] == token

    def _put(self, row: _Row, token: ConcurrencyToken) -> ConcurrencyToken:
        data_type, correlation_id = row.key
        old = self._rows[row.key][0] if row.key in self._rows else None
        if old is None or (old.columns.status, old.place) != (row.columns.status, row.place):
            self._unlist(old)
            if row.place is not None:
                bisect.insort(self._by_age[data_type].setdefault(row.columns.status, []), row.place)
        self._rows[row.key] = (row, token)
        self._unsent[data_type].put(correlation_id, row.columns.oldest_effect_at)
        self._expiring[data_type].put(correlation_id, None if row.columns.effects else row.columns.expires_at)
        for index in self._indexes[data_type].values():
            index.put(correlation_id, row)
        return token

    def _remove(self, data_type: str, correlation_id: str) -> None:
        if found := self._rows.pop((data_type, correlation_id), None):
            self._marks.pop(found[0].columns.record_id, None)
            self._unlist(found[0])
            self._unsent[data_type].put(correlation_id, None)
            self._expiring[data_type].put(correlation_id, None)
            for index in self._indexes[data_type].values():
                index.put(correlation_id, None)

    def _unlist(self, row: _Row | None) -> None:
        if row is not None and row.place is not None:
            places = self._by_age[row.key.data_type][row.columns.status]
            del places[bisect.bisect_left(places, row.place)]
