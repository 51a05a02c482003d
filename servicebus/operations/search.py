"""Finding sagas by type, status, key and age, newest first."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Final

import msgspec

from servicebus.errors import ConfigurationError, StoredFormatError, UsageError
from servicebus.formats import record
from servicebus.operations.connections import Connections
from servicebus.operations.definitions import RegisteredSaga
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
    """Newest first. Pass `next` as `after` for the following page. `total` is exact, or null."""

    items: list[Summary]
    total: int | None
    limit: int
    offset: int
    next: str | None


@dataclass(frozen=True, slots=True, kw_only=True)
class Search:
    saga: str | None = None
    status: str | None = None
    """A stored status, which takes in its paused form; or `open`, or `paused`."""
    key: str | None = None
    prefix: str = ""
    created_since: datetime | None = None
    created_before: datetime | None = None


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
        raise UsageError("Sagas can be counted by type and status only. Leave out the key and age, or count.")
    end = (*END_OF_TIME, "") if wanted.created_before is None else (to_millis(wanted.created_before), "", "")
    if after is not None:
        if abs((place := from_marker(after, _Order))[0]) > END_OF_TIME.created_at:
            raise bad_marker(after)
        end = min(end, place)
    rows: list[ListedSaga] = []
    last, counted, all_read = offset + limit, 0, after is None
    for saga in connections.catalog if wanted.saga is None else [connections.catalog.find(wanted.saga)]:
        async with connections.opened(saga.store):
            found = await _rows(saga, wanted, end, last + 1)
            counted += await _count(saga, wanted.status) if count else len(found)
        all_read = all_read and len(found) <= last
        rows = sorted([*rows, *found], key=_order, reverse=True)[: last + 1]
    cursor = to_marker(_order(rows[last - 1])) if len(rows) > last else None
    total = counted if count or all_read else None
    return Found([summary_of(row) for row in rows[offset:last]], total, limit, offset, cursor)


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


async def row_of(saga: RegisteredSaga, key: str) -> ListedSaga | None:
    found = await saga.store.find_by_correlation_id(saga.data_type, key)
    return None if found is None else ListedSaga(SagaKey(saga.data_type, key), found.data)


async def with_prefix(saga: RegisteredSaga, prefix: str, limit: int) -> list[ListedSaga]:
    """List the rows in key order, without the one whose key is just the prefix."""
    after = SagaKey(saga.data_type, prefix)
    rows = await listing_of(saga.store).list_sagas(data_type=saga.data_type, after=after, limit=limit)
    return [row for row in rows if row.key.correlation_id.startswith(prefix)]


async def _rows(saga: RegisteredSaga, wanted: Search, end: _Order, limit: int) -> Sequence[ListedSaga]:
    statuses = _statuses(saga, wanted.status)
    since = 0 if wanted.created_since is None else to_millis(wanted.created_since)
    if (few := await _by_key(saga, wanted)) is not None:
        return [
            row
            for row in few
            if (since, "", "") <= _order(row) < end
            and row.key.correlation_id.startswith(wanted.prefix)
            and (statuses is None or record.bookkeeping_of(row.data).get("status") in statuses)
        ]
    # Types that sort lower still have to show their saga with the very time and key of the last page's end.
    before = Place(end[0], f"{end[1]}\0" if saga.data_type < end[2] else end[1])
    return await searching(saga.store).newest_sagas(
        saga.data_type, statuses=statuses, prefix=wanted.prefix, since=since, before=before, limit=limit
    )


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
