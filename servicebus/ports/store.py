"""A saga store has four required methods, and may offer small optional ports.

Every method raises `StoreUnavailableError` when the store cannot be reached or cannot write. The write may
still have happened; the engine finds out by loading again.
"""

import sys
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Executor
from contextlib import AbstractAsyncContextManager
from contextvars import Context
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any, Final, NamedTuple, Protocol, TypeAlias, runtime_checkable

SagaDocument: TypeAlias = dict[str, Any]
"""It is plain JSON: `correlationId`, the user's fields, and the engine's bookkeeping under `_saga`."""

ConcurrencyToken: TypeAlias = str
"""It is opaque, and never valid again for its key, even after a delete and a new insert."""


@dataclass(frozen=True, slots=True)
class FoundSaga:
    data: SagaDocument
    concurrency_token: ConcurrencyToken


@runtime_checkable
class ISagaStore(Protocol):
    """A write is durable when its call returns. A store keeps no reference to what it is given."""

    async def find_by_correlation_id(self, data_type: str, correlation_id: str) -> FoundSaga | None:
        """Give a fresh copy that reflects every write that has returned, or None."""

    async def insert(self, data_type: str, data: SagaDocument) -> ConcurrencyToken:
        """It raises `DuplicateSagaError` if a row has this type and `data["correlationId"]`."""

    async def update(
        self, data_type: str, data: SagaDocument, expected_token: ConcurrencyToken
    ) -> ConcurrencyToken:
        """Replace the document. Raise `ConcurrencyError` on a stale token or a missing row."""

    async def delete(self, data_type: str, correlation_id: str) -> None:
        """Remove the row, and its side rows if the store has any. A missing row is not an error."""


@dataclass(frozen=True, slots=True)
class TimeoutRecord:
    id: str
    endpoint: str
    due_at: datetime
    """It is in UTC, in whole milliseconds."""
    payload: str
    """It is opaque to the store."""
    claims: int = 0
    """This is how often it has been claimed, counting the claim that returned it."""


@runtime_checkable
class ITimeoutStore(Protocol):
    """A saga store offers this port as its `timeouts` attribute."""

    async def schedule(self, timeout: TimeoutRecord) -> None:
        """Keep it durably. If its id is already there, change nothing."""

    async def claim_due(
        self, endpoint: str, now: datetime, limit: int, lease: timedelta
    ) -> Sequence[TimeoutRecord]:
        """Claim up to `limit` of the endpoint's timeouts that are due at `now`, longest available first.

        No caller gets them again before `now + lease`. A claim that finds nothing writes nothing.
        """

    async def delete(self, timeout_id: str) -> None:
        """A missing timeout is not an error."""


@runtime_checkable
class ITimeoutForecast(Protocol):
    """A timeout store that has this is asked once a second while nothing is due, and not ten times."""

    async def next_due(self, endpoint: str) -> datetime | None:
        """Give the earliest time at which `claim_due` would give one of the timeouts that it has now."""


@runtime_checkable
class ITimeoutLeases(Protocol):
    """An outcome counts only under a row's latest claim. Worker commands need a timeout store with this.

    `claimed` is what `claim_due` gave. If its row is gone, or has another number of `claims`, each method
    changes nothing and gives False.
    """

    async def settle(self, claimed: TimeoutRecord) -> bool:
        """Delete the row."""

    async def release(self, claimed: TimeoutRecord, due_at: datetime, payload: str) -> bool:
        """End the lease, and give the row a new due time and payload. It keeps its `claims`."""


@runtime_checkable
class _IFairTimeouts(Protocol):
    """The shipped timeout stores can claim the rows that wait behind a flood."""

    async def _claim_others(
        self, endpoint: str, now: datetime, limit: int, lease: timedelta, without: Sequence[str], among: int
    ) -> Sequence[TimeoutRecord]:
        """As `claim_due`, among the first `among` due rows, but none whose payload has one of these texts."""


@runtime_checkable
class IHousekeeping(Protocol):
    """This is what lets the engine keep records small, finish stranded work and expire closed sagas.

    `servicebus.formats.record` has functions that read the times these methods search by.
    """

    async def clear_effects(self, data_type: str, correlation_id: str, effect_ids: Collection[str]) -> None:
        """Atomically drop these from `_saga.effects`, leaving the token and all else as they are."""

    async def find_stranded(self, data_type: str, before: datetime, limit: int) -> Sequence[str]:
        """Give the keys of records that hold an effect created at or before `before`."""

    async def find_expired(self, data_type: str, now: datetime, limit: int) -> Sequence[str]:
        """Give the keys of records that hold no effects, and whose `_saga.expiresAt` is `now` or before."""

    async def delete_if_unchanged(
        self, data_type: str, correlation_id: str, expected_token: ConcurrencyToken
    ) -> bool:
        """Delete the row if the token still holds, and only then the marks under its `_saga.id`."""

    async def add_marks(self, record_id: str, marks: Collection[str]) -> None:
        """Durably keep marks in side rows, under a record's `_saga.id`. Repeats are not an error."""

    async def find_marks(self, record_id: str, marks: Collection[str]) -> Collection[str]:
        """Give those of `marks` that were added under this id."""


@runtime_checkable
class ITransactions(Protocol):
    """A handler's own writes can commit with its save."""

    async def check_transactions(self) -> None:
        """It raises `ConfigurationError`, with the reason, if this server cannot run them."""

    def transaction(self) -> AbstractAsyncContextManager[Any]:
        """Begin, and give the driver's own session or connection. The block's end commits, or rolls back.

        `insert` and `update` take part in it when the task that entered the block calls them, and no other
        call does. It waits its turn if too many are open. It raises `ConcurrencyError` if the database chose
        another transaction over this one, and `StoreUnavailableError` if the connection was lost, also in
        place of the driver's error that leaves the block.
        """


@runtime_checkable
class IBlockingTransactions(Protocol):
    """A `def` handler's writes can commit with its save, through a framework's blocking connection."""

    def _blocking_transaction(
        self, thread: Executor, context: Callable[[], Context]
    ) -> AbstractAsyncContextManager[Any]:
        """As `ITransactions.transaction`. The connection is used only in `thread`, where the handler runs.

        Once the handler has returned, `context` gives the one that it ran in.
        """


class SagaKey(NamedTuple):
    data_type: str
    correlation_id: str


@dataclass(frozen=True, slots=True)
class ListedSaga:
    key: SagaKey
    data: SagaDocument


@dataclass(frozen=True, slots=True)
class Backlog:
    """It counts the effects that are saved and not yet known to be carried out."""

    effects: int
    oldest: datetime | None


@runtime_checkable
class ISagaListing(Protocol):
    """Operators' tools read sagas through this port."""

    async def list_sagas(
        self,
        *,
        data_type: str | None = None,
        status: str | None = None,
        after: SagaKey | None = None,
        limit: int = 50,
    ) -> Sequence[ListedSaga]:
        """Give a page in key order, starting behind `after`. `status` is matched against `_saga.status`."""

    async def count_by_status(
        self, data_type: str, statuses: Collection[str] | None = None
    ) -> dict[str, int]:
        """Count these statuses, or all. One that no saga has is left out, as is a row with no status.

        It reads no document, and its cost follows the sagas that it counts, not those that it passes over.
        """

    async def backlog(self, data_type: str | None = None) -> Backlog: ...


LAST_CHARACTER: Final = chr(sys.maxunicode)
"""The keys that begin with a prefix sort between it, and it with this behind."""


class Place(NamedTuple):
    """This is where a saga stands among those of its type, by age."""

    created_at: int
    """This is its `_saga.createdAt`: milliseconds since 1970, UTC."""
    correlation_id: str


END_OF_TIME: Final = Place(2**62, "")


@runtime_checkable
class ISagaSearch(Protocol):
    """The dashboard lists sagas by age. A row without `_saga.status` or `_saga.createdAt` is left out."""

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
        """Give one page in falling order of `Place`: below `before`, and created at or after `since`.

        `prefix` is how their keys begin. Without it, the cost follows the page, not the number of sagas.
        """

    async def count_started(self, data_type: str, since: int) -> int:
        """Count the sagas that were created at or after `since`, without reading a document."""


FieldPath: TypeAlias = tuple[str, ...]
"""These names lead to a value in a document. Each is made of letters, digits, `_` and `-`."""

FieldValue: TypeAlias = str | int | bool | None


@runtime_checkable
class IFieldIndex(Protocol):
    """`bus.search` finds sagas by their fields through this port."""

    async def build_index(self, data_type: str, path: FieldPath) -> None:
        """Index the value at `path` in this type's rows, and return when `find_keys` can use the index.

        From then on it follows every write, also those of programs that never called this. Saves go on while
        it is built. Any number of workers may call this at once, and after a call that was cut short.
        """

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
        """Give the keys of rows with one of the values, rising from `start`; or None until it is indexed.

        The value None also matches a row that lacks the field. `statuses` is matched against `_saga.status`,
        and lets a row with no status pass. The cost follows `limit`, not the number of sagas. The engine
        checks each row, so an index may confuse a few values, such as 1 and "1", or long texts.
        """
