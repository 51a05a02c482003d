"""One workflow's instances are listed from their store, which needs no broker."""

from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Final

from servicebus.errors import ConfigurationError, StoredFormatError, UsageError
from servicebus.formats import record
from servicebus.formats.erasure import is_erased
from servicebus.logs import get_logger
from servicebus.messages.checks import check_count
from servicebus.ports.store import ISagaListing, ISagaStore, ListedSaga, SagaDocument, SagaKey
from servicebus.workflows.core.instance import WorkflowInstance
from servicebus.workflows.core.states import Status
from servicebus.workflows.storing import OPEN_STATUSES, read, stored_status

log = get_logger(__name__)

_BATCH: Final = 250
_MOST_SCANNED: Final = 10_000
Span = tuple[datetime | None, datetime | None]


@dataclass(frozen=True, slots=True)
class WorkflowSummary:
    key: str
    version: int
    status: Status
    paused: bool
    current_step: str
    failure_code: str | None
    created_at: datetime


@dataclass(frozen=True, slots=True)
class WorkflowPage:
    instances: list[WorkflowSummary]
    next: str | None
    """Pass it as `after`. A page that filters much out can be short and still have one."""


class WorkflowReader:
    def __init__(self, store: ISagaStore, data_type: str) -> None:
        if not isinstance(store, ISagaListing):
            raise ConfigurationError(
                f"Workflow {data_type} must list its instances, and {type(store).__name__} cannot. "
                "Use a shipped store, or implement ISagaListing."
            )
        self._store: ISagaStore = store
        self._listing: ISagaListing = store
        self._data_type = data_type

    async def get(self, key: str) -> WorkflowInstance | None:
        found = await self._store.find_by_correlation_id(self._data_type, key)
        return None if found is None else self._read(key, found.data)

    async def counts(self) -> Mapping[str, int]:
        """Count the open instances, by stored status."""
        return await self._listing.count_by_status(self._data_type, OPEN_STATUSES)

    async def rows(self, stored: Sequence[str]) -> AsyncIterator[ListedSaga]:
        """Give all the rows that have these stored statuses."""
        for status in stored:
            after = None
            while rows := await self._rows(status, after, _BATCH):
                for row in rows:
                    yield row
                after = rows[-1].key.correlation_id

    async def sample(self, status: Status, limit: int) -> list[WorkflowInstance]:
        return [it for it in map(self.instance_of, await self._rows(status.value, None, limit)) if it]

    def instance_of(self, row: ListedSaga) -> WorkflowInstance | None:
        """Give None if the row is unreadable, since raising would hide every row behind it."""
        if is_erased(row.data):
            return None
        try:
            return self._read(row.key.correlation_id, row.data)
        except StoredFormatError as error:
            log.error("Left an unreadable workflow out of a list", reason=str(error))
            return None

    async def page(
        self, status: Status | None, paused: bool, after: str | None, limit: int, created: Span = (None, None)
    ) -> WorkflowPage:
        check_count("The limit", limit, 1000)
        earliest, latest = check_time("created_after", created[0]), check_time("created_before", created[1])
        stored, size = _stored(status, paused), max(limit + 1, _BATCH if earliest or latest else 0)
        found: list[WorkflowSummary] = []
        for _ in range(_MOST_SCANNED // size):
            # They are merged by key, since an instance that is paused meanwhile comes twice.
            rows = {row.key: row for each in stored for row in await self._rows(each, after, size)}
            for key in sorted(rows)[:size]:
                if len(found) == limit:
                    return WorkflowPage(found, after)
                after, it = key.correlation_id, self.instance_of(rows[key])
                if it is None or (earliest and it.created_at < earliest):
                    continue
                if latest is None or it.created_at < latest:
                    facts = (it.version, it.status, it.paused, it.current_step, it.failure_code)
                    found.append(WorkflowSummary(it.key, *facts, it.created_at))
            if len(rows) < size:
                return WorkflowPage(found, None)
        return WorkflowPage(found, after)

    async def _rows(self, status: str | None, after: str | None, limit: int) -> Sequence[ListedSaga]:
        start = None if after is None else SagaKey(self._data_type, after)
        return await self._listing.list_sagas(
            data_type=self._data_type, status=status, after=start, limit=limit
        )

    def _read(self, key: str, document: SagaDocument) -> WorkflowInstance:
        return read(WorkflowInstance, record.split(self._data_type, document)[0], key)


def check_time(what: str, value: object) -> datetime | None:
    if value is None or (isinstance(value, datetime) and value.utcoffset() is not None):
        return value
    raise UsageError(f"{what}= is {value!r:.100}. Pass a datetime with a time zone.")


def _stored(status: Status | None, only_paused: bool) -> Sequence[str | None]:
    if status is not None and status not in list(Status):
        raise UsageError(f"No workflow has the status {status!r:.100}. Name one of: {', '.join(Status)}.")
    if status is None and not only_paused:
        return [None]
    wanted = list(Status) if status is None else [Status(status)]
    return [stored_status(it, paused) for it in wanted for paused in {True, only_paused}]
