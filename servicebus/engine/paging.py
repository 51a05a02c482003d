"""Working through the rows that a store lists or finds, a page at a time."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence

from servicebus.errors import UnavailableError
from servicebus.logs import get_logger
from servicebus.pipeline.groups import contained
from servicebus.ports.store import ISagaListing, ISagaStore, ListedSaga, SagaKey

log = get_logger(__name__)

PAGE = 250


class Pager:
    """A record that is stuck comes back in every page. So it is tried once, and the page grows past it."""

    def __init__(self, data_type: str) -> None:
        self._data_type = data_type
        self._tried: set[str] = set()
        self._stuck = 0

    async def work_on_page(
        self, find: Callable[[int], Awaitable[Sequence[str]]], work: Callable[[str], Awaitable[None]]
    ) -> bool:
        """Say whether there may be more. After the last page, the stuck records get another try."""
        limit = PAGE + self._stuck
        found = await find(limit)
        keys = [key for key in found if key not in self._tried]
        await each_saga(self._data_type, work, keys)
        more = len(found) >= limit
        self._tried, self._stuck = (set(found), len(found) - len(keys)) if more else (set(), 0)
        return more


async def rows_of(store: ISagaStore, data_type: str, prefix: str = "") -> AsyncIterator[ListedSaga]:
    """Give those whose keys go on from the prefix. A store that cannot list gives none."""
    after = SagaKey(data_type, prefix)
    while isinstance(store, ISagaListing) and (
        rows := await store.list_sagas(data_type=data_type, after=after, limit=PAGE)
    ):
        for row in rows:
            if not row.key.correlation_id.startswith(prefix):
                return
            yield row
        after = rows[-1].key


async def each_saga(data_type: str, work: Callable[[str], Awaitable[None]], keys: Sequence[str]) -> None:
    """Work on them all at once. An outage raises, and any other failure is logged."""

    async def on(key: str) -> None:
        await contained(work(key), f"The store or the code of {data_type}")

    for key, error in zip(keys, await asyncio.gather(*map(on, keys), return_exceptions=True), strict=True):
        if isinstance(error, UnavailableError):
            raise error
        if error is not None:
            log.error("Upkeep of a saga failed", saga=data_type, saga_key=key, exc_info=error)
