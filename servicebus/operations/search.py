"""Finding sagas by type, status, key and age, newest first; or by their fields, in key order."""

from collections.abc import Collection, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Final

import msgspec

from servicebus.bus import view_of
from servicebus.engine.search import FieldSearch
from servicebus.engine.searchable import did_you_mean, field_called
from servicebus.errors import ConfigurationError, StoredFormatError, UsageError
from servicebus.formats import record
from servicebus.operations.connections import Connections
from servicebus.operations.definitions import RegisteredSaga
from servicebus.operations.keys import SecondKey, meant_by, row_of, with_prefix
from servicebus.operations.sagas import listing_of
from servicebus.operations.views import bad_marker, from_marker, to_marker
from servicebus.ports.clock import from_millis, to_millis
from servicebus.ports.store import END_OF_TIME, ISagaSearch, ISagaStore, ListedSaga, Place, SagaKey

_FEW: Final = 200
"""So many keys with a prefix are read by key and sorted here. More are found by walking back in time."""

_Order = tuple[int, str, str]
"""The time of creation, the key and the type."""


class Summary(msgspec.Struct, frozen=True):
    """A row that another program wrote has no status or times. `problem` says why one cannot be read."""

    saga: str
    key: str
    status: str | None
    open: bool | None
    version: int | None
    created_at: datetime | None
    updated_at: datetime | None
    closed_at: datetime | None
    next_timeout_at: datetime | None
    unsent_effect_count: int
    problem: str | None


class Found(msgspec.Struct, frozen=True):
    """Newest first, or by key with `where`. Pass `next` as `after` for more. `total` is exact, or null."""

    items: list[Summary]
    total: int | None
    limit: int
    offset: int
    next: str | None
    second_keys: list[SecondKey] = []


@dataclass(frozen=True, slots=True, kw_only=True)
class Search:
    saga: str | None = None
    status: str | None = None
    """A stored status, which takes in its paused form; or `open`, or `paused`."""
    key: str | None = None
    prefix: str = ""
    find: str = ""
    """What a person typed: a key, its start, or a second key. The sagas that it names in full come first."""
    created_since: datetime | None = None
    created_before: datetime | None = None
    where: tuple[str, ...] = ()
    """Each is a searchable field and its value, as in `tenant=acme`."""


async def search(
    connections: Connections,
    wanted: Search,
    *,
    after: str | None = None,
    limit: int,
    offset: int = 0,
    count: bool = False,
) -> Found:
    """There is a total if all matches were read anyway, or if `count` asks the stores for one."""
    if count and wanted != Search(saga=wanted.saga, status=wanted.status):
        raise UsageError("Sagas can be counted by type and status only. Leave out the rest, or count.")
    if wanted.find and (wanted.key or wanted.prefix):
        raise UsageError("find takes the place of key and key_prefix. Give only one of them.")
    sagas = list(connections.catalog) if wanted.saga is None else [connections.catalog.find(wanted.saga)]
    meant = await meant_by(connections, sagas, wanted.find)
    statuses = {it.data_type: _statuses(it, wanted.status) for it in sagas}
    named = [it for it in meant.named if _fits(it, wanted, statuses[it.key.data_type], _end_of(wanted))]
    wanted = replace(wanted, prefix=wanted.prefix or meant.prefix)
    if wanted.where:
        return await _by_fields(connections, wanted, after, limit, offset)
    end = _end_of(wanted)
    if after is not None:
        if abs((place := from_marker(after, _Order))[0]) > END_OF_TIME.created_at:
            raise bad_marker(after)
        end = min(end, place)
    # Order 42 may be far older than the many whose keys start with 42.
    first, shown_first = named if after is None else [], {it.key for it in named}
    # A marker is a place among the rest, so a page reaches past those that come first.
    last = max(offset + limit, len(first) + 1)
    rows: list[ListedSaga] = []
    counted, all_read, most = len(first), after is None, last + len(named)
    for saga in sagas:
        async with connections.opened(saga.store):
            found, complete = await _rows(saga, wanted, end, most + 1)
            found = [it for it in found if it.key not in shown_first]
            counted += await _count(saga, wanted.status) if count else len(found)
        all_read = all_read and complete
        rows = sorted([*rows, *found], key=_order, reverse=True)[: last + 1]
    rows = first + rows
    cursor = to_marker(_order(rows[last - 1])) if len(rows) > last else None
    total = counted if count or all_read else None
    second_keys = [it for it in meant.second_keys if (it.saga, it.key) in shown_first]
    return Found([summary_of(row) for row in rows[offset:last]], total, limit, offset, cursor, second_keys)


def summary_of(row: ListedSaga) -> Summary:
    try:
        bookkeeping, problem = record.split(row.key.data_type, row.data)[1], None
    except StoredFormatError as error:
        bookkeeping, problem = None, str(error)
    if bookkeeping is None:
        return Summary(*row.key, None, None, None, None, None, None, None, 0, problem)
    return Summary(
        *row.key,
        status=bookkeeping.status,
        open=bookkeeping.closed_at is None,
        version=bookkeeping.revision,
        created_at=from_millis(bookkeeping.created_at),
        updated_at=from_millis(bookkeeping.updated_at),
        closed_at=None if bookkeeping.closed_at is None else from_millis(bookkeeping.closed_at),
        next_timeout_at=min((from_millis(it.due_at) for it in bookkeeping.timeouts), default=None),
        unsent_effect_count=len(bookkeeping.effects),
        problem=None,
    )


def searching(store: ISagaStore) -> ISagaSearch:
    if not isinstance(store, ISagaSearch):
        raise ConfigurationError(
            f"{type(store).__name__} cannot list sagas by age. Give it the methods newest_sagas and "
            "count_started, or look up one saga by its key."
        )
    return store


async def _by_fields(
    connections: Connections, wanted: Search, after: str | None, limit: int, offset: int
) -> Found:
    texts = _conditions(wanted.where)
    end, last = SagaKey("", "") if after is None else from_marker(after, SagaKey), offset + limit
    rows: list[ListedSaga] = []
    for saga in _with_fields(connections, wanted.saga, texts):
        if len(rows) <= last and saga.data_type >= end.data_type:
            start = f"{end.correlation_id}\0" if saga.data_type == end.data_type else ""
            rows += await _matching(connections, saga, wanted, texts, start, last + 1 - len(rows))
    cursor = to_marker(rows[last - 1].key) if len(rows) > last else None
    total = len(rows) if after is None and cursor is None else None
    return Found([summary_of(row) for row in rows[offset:last]], total, limit, offset, cursor)


def _conditions(where: Sequence[str]) -> dict[str, str]:
    texts: dict[str, str] = {}
    for condition in where:
        name, equals, text = condition.partition("=")
        if not equals:
            raise UsageError(f"{condition!r:.100} has no value. Write it as in tenant=acme.")
        if texts.setdefault(name, text) != text:
            raise UsageError(f"{name!r:.100} is given two values. Search for one at a time.")
    return texts


def _with_fields(connections: Connections, name: str | None, fields: Collection[str]) -> list[RegisteredSaga]:
    if name is not None:
        return [connections.catalog.find(name)]
    if found := [it for it in connections.catalog if it.definition.searchable.keys() >= set(fields)]:
        return found
    known = sorted({field for it in connections.catalog for field in it.definition.searchable})
    hints = "".join(did_you_mean(field, known) for field in fields if field not in known)
    raise UsageError(
        f"No type of saga can be searched by {' and '.join(map(repr, fields)):.200}.{hints} "
        f"The searchable fields here are: {', '.join(known) or 'none'}."
    )


async def _matching(
    connections: Connections,
    saga: RegisteredSaga,
    wanted: Search,
    texts: dict[str, str],
    start: str,
    limit: int,
) -> list[ListedSaga]:
    it, statuses = saga.definition, _statuses(saga, wanted.status)
    where = {name: field_called(it.name, it.searchable, name).parsed(text) for name, text in texts.items()}
    storage = view_of(saga.bus).adapters().storages[it.name]
    end = _end_of(wanted)
    matches = FieldSearch(storage, where, statuses).matches(max(start, wanted.key or wanted.prefix), limit)
    rows: list[ListedSaga] = []
    async with connections.opened(storage.store), aclosing(matches):
        async for key, document, _ in matches:
            if not key.startswith(wanted.prefix) or wanted.key not in (None, key):
                break
            if _fits(row := ListedSaga(SagaKey(saga.data_type, key), document), wanted, statuses, end):
                rows.append(row)
            if len(rows) == limit:
                break
    return rows


def _end_of(wanted: Search) -> _Order:
    return (*END_OF_TIME, "") if wanted.created_before is None else (to_millis(wanted.created_before), "", "")


def _fits(row: ListedSaga, wanted: Search, statuses: Collection[str] | None, end: _Order) -> bool:
    since = 0 if wanted.created_since is None else to_millis(wanted.created_since)
    return (
        (since, "", "") <= _order(row) < end
        and row.key.correlation_id.startswith(wanted.prefix)
        and (statuses is None or record.bookkeeping_of(row.data).get("status") in statuses)
    )


async def _rows(
    saga: RegisteredSaga, wanted: Search, end: _Order, limit: int
) -> tuple[Sequence[ListedSaga], bool]:
    """Also say whether these are all that match."""
    statuses = _statuses(saga, wanted.status)
    since = 0 if wanted.created_since is None else to_millis(wanted.created_since)
    if (few := await _by_key(saga, wanted)) is not None:
        return [row for row in few if _fits(row, wanted, statuses, end)], True
    # Types that sort lower still have to show their saga with the very time and key of the last page's end.
    before = Place(end[0], f"{end[1]}\0" if saga.data_type < end[2] else end[1])
    rows = await searching(saga.store).newest_sagas(
        saga.data_type, statuses=statuses, prefix=wanted.prefix, since=since, before=before, limit=limit
    )
    return rows, len(rows) < limit


async def _count(saga: RegisteredSaga, status: str | None) -> int:
    counts = await listing_of(saga.store).count_by_status(saga.data_type, _statuses(saga, status))
    return sum(counts.values())


async def _by_key(saga: RegisteredSaga, wanted: Search) -> list[ListedSaga] | None:
    """Give None unless the key narrows the search to a few sagas."""
    if not (key := wanted.key or wanted.prefix):
        return None
    longer = [] if wanted.key else await with_prefix(saga, key, _FEW + 1)
    if len(longer) > _FEW:
        return None
    return longer if (exact := await row_of(saga, key)) is None else [exact, *longer]


def _statuses(saga: RegisteredSaga, status: str | None) -> list[str] | None:
    open_ones = saga.definition.style.open_statuses
    if status is None:
        return None
    if status == "open":
        return list(open_ones)
    if status == "paused":
        return [it for it in open_ones if it.endswith(":paused")]
    return [status, *(it for it in open_ones if it == f"{status}:paused")]


def _order(row: ListedSaga) -> _Order:
    return record.created_at(row.data) or 0, row.key.correlation_id, row.key.data_type
