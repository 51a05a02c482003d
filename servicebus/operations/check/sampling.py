"""Reading the sagas of one type: all of them, or a sample of each status, age and state version."""

from collections.abc import AsyncIterator, Collection, Sequence
from typing import Final

from servicebus.formats import record
from servicebus.operations.check.report import Findings
from servicebus.ports.store import (
    IFieldIndex,
    ISagaListing,
    ISagaSearch,
    ISagaStore,
    ListedSaga,
    Place,
    SagaKey,
)

PAGE: Final = 500
_AGES: Final = 20
_OF_EACH: Final = 25


async def sagas_of(
    store: ISagaListing, data_type: str, statuses: Collection[str] | None, found: Findings, versions: int = 0
) -> AsyncIterator[ListedSaga]:
    """Give those with one of the statuses, or with none. `versions` is how many to ask an index for."""
    counts = await store.count_by_status(data_type, statuses)
    reading = found.reading(f"{'stored' if statuses is None else 'open'} sagas of {data_type}")
    total, seen = sum(counts.values()), set()
    rows = _in_order(store, data_type) if found.everything else _sample(store, data_type, counts, versions)
    async for row in rows:
        status = record.bookkeeping_of(row.data).get("status")
        if row.key in seen or not (statuses is None or not isinstance(status, str) or status in statuses):
            continue
        if not found.everything:
            seen.add(row.key)
        reading.count += 1
        found.progress(data_type, reading.count, max(total, reading.count))
        yield row
    # Rows that another program wrote have no status, and so are not counted.
    uncounted = reading.count > total and reading.count >= PAGE
    reading.complete = found.everything or (reading.count >= total and not uncounted)


async def _in_order(store: ISagaListing, data_type: str) -> AsyncIterator[ListedSaga]:
    after = None
    while rows := await store.list_sagas(data_type=data_type, after=after, limit=PAGE):
        for row in rows:
            yield row
        after = rows[-1].key


async def _sample(
    store: ISagaListing, data_type: str, counts: dict[str, int], versions: int
) -> AsyncIterator[ListedSaga]:
    for row in (first := await store.list_sagas(data_type=data_type, limit=PAGE)):
        yield row
    if len(first) < PAGE:
        return
    for status, count in counts.items():
        if count > PAGE and isinstance(store, ISagaSearch):
            rows = await _of_each_age(store, data_type, status)
        else:
            rows = await store.list_sagas(data_type=data_type, status=status, limit=PAGE)
        for row in rows:
            yield row
    if isinstance(store, IFieldIndex) and isinstance(store, ISagaStore):
        for version in range(1, versions + 1):
            path = (record.BOOKKEEPING, "stateVersion")
            for key in (
                await store.find_keys(data_type, path, [version], statuses=counts, limit=_OF_EACH) or ()
            ):
                if saga := await store.find_by_correlation_id(data_type, key):
                    yield ListedSaga(SagaKey(data_type, key), saga.data)


async def _of_each_age(store: ISagaSearch, data_type: str, status: str) -> Sequence[ListedSaga]:
    """Spread the sample over time, since each deploy's sagas may have a form of their own."""

    async def until(time: int, limit: int) -> Sequence[ListedSaga]:
        return await store.newest_sagas(data_type, statuses=[status], before=Place(time + 1, ""), limit=limit)

    if not (latest := await store.newest_sagas(data_type, statuses=[status], limit=1)):
        return []
    # A store lists only the newest first, so the oldest is found by halving.
    too_early = -1
    oldest = newest = record.created_at(latest[0].data) or 0
    while oldest - too_early > 1:
        if await until(middle := (too_early + oldest) // 2, 1):
            oldest = middle
        else:
            too_early = middle
    times = {oldest + (newest - oldest) * step // _AGES for step in range(_AGES + 1)}
    return [row for time in sorted(times) for row in await until(time, _OF_EACH)]
