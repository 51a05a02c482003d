"""Removing closed sagas at their deadline, with all that belongs to them. Open ones never expire."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any, Final

from servicebus.drivers.urls import redact
from servicebus.engine.archive import ArchiveUnavailableError, archive
from servicebus.engine.clocks import clock_is_right
from servicebus.engine.history import History
from servicebus.engine.links import Links, links_of
from servicebus.engine.storage import KEEP_COMPLETED, Loaded, Storage, in_batches
from servicebus.errors import ConcurrencyError, DuplicateSagaError, UnavailableError
from servicebus.logs import get_logger
from servicebus.pipeline.drops import Drop, record_drop
from servicebus.pipeline.runtime import Runtime
from servicebus.ports import record
from servicebus.ports.clock import to_millis
from servicebus.ports.record import KEY, Bookkeeping
from servicebus.ports.store import ConcurrencyToken, ISagaListing, SagaKey
from servicebus.telemetry import metrics

log = get_logger(__name__)

PAGE = 250
_MILLISECOND: Final = timedelta(milliseconds=1)


class Retention:
    def __init__(self, storage: Storage, runtime: Runtime) -> None:
        self._storage = storage
        self._runtime = runtime
        self._history = History(storage.store, storage.data_type)
        self._notes = _Notes(storage)
        self._keep = None if storage.keep_completed is None else storage.keep_completed // _MILLISECOND
        self._restamped = False
        self._cursor: str | None = None
        self._any_expired = storage.deletes_on_completion
        self._stuck: set[str] = set()

    async def any_expired(self) -> bool:
        """Whether a key with no record may have had one. Ask after the load that found none."""
        if not self._any_expired:
            self._any_expired = (await self._notes.read())["anyExpired"]
        return self._any_expired

    async def sweep_page(self) -> bool:
        """Whether there may be more. All progress is in the store, so any worker can go on from here."""
        if (housekeeping := self._storage.housekeeping) is None:
            return False
        if not self._restamped and await self._restamp_page():
            return True
        self._restamped = True
        if not await clock_is_right(self._runtime.clock):
            return False
        now = self._runtime.clock.now()
        # Records that cannot be removed come back in every page, so the page grows to reach past them.
        limit = PAGE + len(self._stuck)
        found = await housekeeping.find_expired(self._storage.data_type, now, limit)
        keys = [key for key in found if key not in self._stuck][:PAGE]
        if keys and self._storage.definition.minds_reuse and not await self.any_expired():
            await self._notes.write(anyExpired=True)
        try:
            self._stuck.update(await self._each(partial(self._expire, to_millis(now)), keys))
        except ArchiveUnavailableError as error:
            # Not an outage of the worker, whose messages do not need the archive.
            log.warning("Expired sagas wait for their archive", error=redact(str(error)))
            return False
        if len(found) < limit:
            self._stuck.clear()
        return len(found) >= limit

    async def remove_parts(self, key: str, books: Bookkeeping) -> None:
        """Before the record, since only it leads to them."""
        storage = self._storage
        await Links(storage).release(links_of(storage.data_type, key, books))
        await self._history.remove(books)
        if storage.timeouts is not None:
            await in_batches(storage.timeouts.delete, _due_too_late(books))

    async def remove(self, key: str, books: Bookkeeping, token: ConcurrencyToken) -> None:
        """For a record that is marked as expired, or has no parts. Several workers may do it at once."""
        storage = self._storage
        assert storage.housekeeping is not None
        await self.remove_parts(key, books)
        if await storage.housekeeping.delete_if_unchanged(storage.data_type, key, token):
            self.count_drops(key, books)

    def count_drops(self, key: str, books: Bookkeeping) -> None:
        """Tell of the delayed messages that went with a record."""
        if count := len(_due_too_late(books)):
            telemetry, data_type = self._runtime.telemetry, self._storage.data_type
            telemetry.count(metrics.RETENTION_DROPS, data_type, amount=count)
            record_drop(telemetry, Drop.PAST_RETENTION, count, saga=data_type, saga_key=key)

    async def remove_orphans(self, key: str, books: Bookkeeping) -> None:
        """After a lost save. If it lost to expiry, nothing else leads to the page that was written for it."""
        loaded = await self._storage.load(key)
        kept = loaded.bookkeeping if loaded else None
        if kept is None or kept.id != books.id or kept.expired:
            await self._history.remove(books)

    async def _expire(self, now: int, key: str) -> None:
        # Judged again on the very version whose token guards the delete: the key may have been reused.
        loaded = await self._storage.load(key)
        if loaded is None or (books := loaded.bookkeeping) is None or books.effects:
            return
        token: ConcurrencyToken | None = loaded.token
        if not books.expired:
            if (deadline := self._deadline(books)) is None or deadline > now:
                await self._restamp(key)
                return
            grace = self._storage.grace_for_delayed_ms
            if any(now - grace < due_at <= deadline for _, due_at in books.delayed):
                return
            await archive(self._storage, key, loaded.fields, books)
            books.expires_at = deadline
            if books.links or books.has_pages() or _due_too_late(books):
                # First, or a message could keep the record alive after its parts had gone.
                books.expired = True
                token = await self._rewrite(key, loaded, books)
        if token is not None:
            await self.remove(key, books, token)

    def _deadline(self, books: Bookkeeping) -> int | None:
        return None if self._keep is None or books.closed_at is None else books.updated_at + self._keep

    async def _restamp_page(self) -> bool:
        """After `keep_completed` has changed, give the sagas that closed before their new deadline."""
        store, data_type, notes = self._storage.store, self._storage.data_type, await self._notes.read()
        if not isinstance(store, ISagaListing) or (notes["keep"], notes["after"]) == (self._keep, None):
            return False
        # During a deploy, workers with two policies overwrite each other's cursor.
        cursor = notes["after"] if notes["keep"] == self._keep else self._cursor
        after = None if cursor is None else SagaKey(data_type, cursor)
        rows = await store.list_sagas(data_type=data_type, after=after, limit=PAGE)
        closed = [row.key.correlation_id for row in rows if record.bookkeeping_of(row.data).get("closedAt")]
        await self._each(self._restamp, closed)
        self._cursor = cursor = rows[-1].key.correlation_id if len(rows) == PAGE else None
        await self._notes.write(keep=self._keep, after=cursor)
        return cursor is not None

    async def _restamp(self, key: str) -> None:
        loaded = await self._storage.load(key)
        if loaded is None or (books := loaded.bookkeeping) is None or books.expired:
            return
        if books.expires_at != self._deadline(books):
            books.expires_at = self._deadline(books)
            await self._rewrite(key, loaded, books)  # A save that beats this one sets it too.

    async def _rewrite(self, key: str, loaded: Loaded, books: Bookkeeping) -> ConcurrencyToken | None:
        document = record.join(key, loaded.fields, books)
        try:
            return await self._storage.store.update(self._storage.data_type, document, loaded.token)
        except ConcurrencyError:
            return None

    async def _each(self, work: Callable[[str], Awaitable[None]], keys: Sequence[str]) -> list[str]:
        return await each_saga(self._storage.data_type, work, keys)


class _Notes:
    """One row for each type of saga, written only once it has something to say."""

    def __init__(self, storage: Storage) -> None:
        self._store = storage.store
        self._data_type = record.side_type("retention", storage.data_type)
        self._usual = {
            KEY: "notes",
            "keep": KEEP_COMPLETED // _MILLISECOND,
            "after": None,
            "anyExpired": False,
        }

    async def read(self) -> dict[str, Any]:
        found = await self._store.find_by_correlation_id(self._data_type, "notes")
        return self._usual | (found.data if found else {})

    async def write(self, **changes: object) -> None:
        while True:
            found = await self._store.find_by_correlation_id(self._data_type, "notes")
            with suppress(DuplicateSagaError, ConcurrencyError):
                if found is None:
                    await self._store.insert(self._data_type, self._usual | changes)
                else:
                    await self._store.update(self._data_type, found.data | changes, found.concurrency_token)
                return


async def each_saga(data_type: str, work: Callable[[str], Awaitable[None]], keys: Sequence[str]) -> list[str]:
    """Work on them all at once, and give the keys that failed. Raises in an outage."""
    failed = []
    for key, error in zip(keys, await asyncio.gather(*map(work, keys), return_exceptions=True), strict=True):
        if isinstance(error, UnavailableError):
            raise error
        if error is not None:
            log.error("Upkeep of a saga failed", saga=data_type, saga_key=key, exc_info=error)
            failed.append(key)
    return failed


def _due_too_late(books: Bookkeeping) -> list[str]:
    """The delayed messages that fall due after the deadline. The others leave, however late a worker is."""
    return [id for id, due_at in books.delayed if books.expires_at is not None and due_at > books.expires_at]
