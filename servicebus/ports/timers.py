"""The shipped timeout stores let workers and tools read their rows without claiming them, and move them."""

from collections.abc import AsyncIterator, Sequence
from datetime import datetime
from typing import Final, NamedTuple, Protocol, runtime_checkable

from servicebus.ports.store import ITimeoutStore, TimeoutRecord

_PAGE: Final = 1000
_PAGE_TO_SEARCH: Final = 10_000


class TimerPage(NamedTuple):
    rows: Sequence[TimeoutRecord]
    last_id: str | None
    """That of the last row that was looked at, or None if there were none."""


@runtime_checkable
class ITimerListing(ITimeoutStore, Protocol):
    async def _queues(self) -> dict[str, datetime]:
        """Give each timer queue that has rows, and its `next_due`. The cost follows the number of queues."""

    async def _first(self, queue: str, limit: int) -> Sequence[TimeoutRecord]:
        """Give the rows that would be claimed first, whether or not they are due."""

    async def _scan(self, after: str, among: int, containing: Sequence[str]) -> TimerPage:
        """Look at so many rows of all queues, in order of id. With texts, a payload must have one."""

    async def _move(self, row: TimeoutRecord, queue: str, payload: str) -> bool:
        """File a row under another queue. Give False if it has been claimed, changed or moved meanwhile."""


def listing_of(timeouts: object) -> ITimerListing | None:
    store = getattr(timeouts, "unwatched", timeouts)  # A harness wraps it.
    return store if isinstance(store, ITimerListing) else None


async def all_timers(
    store: ITimerListing, containing: Sequence[str] = ()
) -> AsyncIterator[Sequence[TimeoutRecord]]:
    """Give pages, which may be empty. A row that is there throughout comes once, even beside workers."""
    after = ""
    while True:
        rows, last_id = await store._scan(after, _PAGE_TO_SEARCH if containing else _PAGE, containing)
        if last_id is None:
            return
        yield rows
        after = last_id
