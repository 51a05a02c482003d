"""Reading two stores side by side, a page at a time. Every shipped store sorts keys as Python does."""

from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass
from typing import Final, Generic, NamedTuple, Protocol, Self, TypeVar, runtime_checkable

from servicebus.errors import ConfigurationError
from servicebus.formats.record import KEY, bookkeeping_of
from servicebus.pipeline.shared_store import SharedStore
from servicebus.ports.store import SagaDocument, SagaKey, TimeoutRecord
from servicebus.ports.timers import ITimerListing, all_timers, listing_of

T = TypeVar("T")

_PAGE: Final = 200


@runtime_checkable
class IMarkListing(Protocol):
    def _spilled_marks(self, record_id: str) -> AsyncIterator[Sequence[str]]:
        """Give pages of the marks that were added under this id. One may come twice."""


class Pair(NamedTuple, Generic[T]):
    """What each store has under one key."""

    key: str
    source: T | None
    target: T | None


@dataclass(frozen=True, slots=True)
class Side:
    store: SharedStore
    timers: ITimerListing
    marks: IMarkListing

    @classmethod
    def of(cls, store: object) -> Self:
        shared = SharedStore.of(store)
        timers = listing_of(shared.timers) if shared else None
        if shared is None or timers is None or not isinstance(store, IMarkListing):
            raise ConfigurationError(
                f"A {type(store).__name__} cannot be migrated. Name a store on SQLite, PostgreSQL or MongoDB."
            )
        return cls(shared, timers, store)

    def __str__(self) -> str:
        return repr(self.store.rows)

    async def data_types(self) -> set[str]:
        found: set[str] = set()
        after = None
        while page := await self.store.rows.list_sagas(after=after, limit=1):
            found.add(data_type := page[0].key.data_type)
            after = SagaKey(f"{data_type}\0", "")
        return found

    async def rows_of(
        self, data_type: str, only: str | None = None
    ) -> AsyncIterator[tuple[str, SagaDocument]]:
        after = None
        while page := await self.store.rows.list_sagas(data_type=data_type, after=after, limit=_PAGE):
            for row in page:
                if only in (None, key := row.key.correlation_id):
                    if isinstance(row.data, dict):
                        # A row is filed under this field, which another program may have left out.
                        row.data[KEY] = key
                    yield key, row.data
            after = page[-1].key

    async def timers_where(
        self, wanted: Callable[[TimeoutRecord], object]
    ) -> AsyncIterator[tuple[str, TimeoutRecord]]:
        async for page in all_timers(self.timers):
            for timer in filter(wanted, page):
                yield timer.id, timer


def spilled_id(document: SagaDocument | None) -> str | None:
    """Give the id under which a record has marks in side rows, if it has any."""
    kept = bookkeeping_of(document) if isinstance(document, dict) else {}
    return kept["id"] if kept.get("spilled") and isinstance(kept.get("id"), str) else None


async def paired(
    source: AsyncIterator[tuple[str, T]], target: AsyncIterator[tuple[str, T]]
) -> AsyncIterator[list[Pair[T]]]:
    """Join two sorted streams. The target has been read past each page, so a page may be written to it."""
    page: list[Pair[T]] = []
    here, there = await anext(source, None), await anext(target, None)
    while here or there:
        key = min(it[0] for it in (here, there) if it)
        ours = theirs = None
        if here and here[0] == key:
            ours, here = here[1], await anext(source, None)
        if there and there[0] == key:
            theirs, there = there[1], await anext(target, None)
        page.append(Pair(key, ours, theirs))
        if len(page) == _PAGE:
            yield page
            page = []
    if page:
        yield page
