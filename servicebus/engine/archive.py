"""Copying a saga that is about to expire, with its history, to another store."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import msgspec

from servicebus.engine.history import History
from servicebus.engine.storage import Storage, in_batches
from servicebus.errors import ConcurrencyError, DuplicateSagaError, UnavailableError
from servicebus.formats import record
from servicebus.formats.record import Bookkeeping, Fields
from servicebus.ports.store import ISagaStore

# Each of a sweep's sagas holds this many pages in memory.
_PAGES_AT_ONCE = 4


class ArchiveUnavailableError(UnavailableError):
    pass


async def archive(storage: Storage, key: str, fields: Fields, bookkeeping: Bookkeeping) -> None:
    """It may be repeated, and raced. It does nothing for a saga that has no archive."""
    if (target := storage.archive) is None:
        return
    history = History(storage.store, storage.data_type)

    async def copy(page: str) -> None:
        if (found := await storage.store.find_by_correlation_id(history.data_type, page)) is not None:
            with _in_archive(), suppress(DuplicateSagaError):
                await target.insert(history.data_type, found.data)

    await in_batches(copy, history.page_keys(bookkeeping), _PAGES_AT_ONCE)
    for_ever = msgspec.structs.replace(bookkeeping, expires_at=None)
    while True:
        with _in_archive(), suppress(DuplicateSagaError, ConcurrencyError):  # The next look shows who won.
            await _put(target, storage.data_type, key, fields, for_ever)
            return


async def _put(
    target: ISagaStore, data_type: str, key: str, fields: Fields, bookkeeping: Bookkeeping
) -> None:
    for name in (key, f"{key}~{bookkeeping.id}"):
        document = record.join(name, fields, bookkeeping)
        if (found := await target.find_by_correlation_id(data_type, name)) is None:
            await target.insert(data_type, document)
            return
        if (kept := record.bookkeeping_of(found.data)).get("id") == bookkeeping.id:
            # A copy from a sweep that a late message then beat.
            if (kept["generation"], kept.get("revision", 0)) < (bookkeeping.generation, bookkeeping.revision):
                await target.update(data_type, document, found.concurrency_token)
            return


@contextmanager
def _in_archive() -> Iterator[None]:
    try:
        yield
    except UnavailableError as error:
        raise ArchiveUnavailableError(str(error)) from error
