"""Removing closed sagas at their deadline, with all that belongs to them. Open ones never expire.

- Expiry is judged on the very version whose token guards the delete, since the key may be reused.
- A record with side rows is marked as expired before they go, and is never saved after that.
- All progress is in the store, so any worker can finish what another began.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any, Final

import msgspec

from servicebus.drivers.urls import redact
from servicebus.engine.archive import ArchiveUnavailableError, archive
from servicebus.engine.history import History, was_erased
from servicebus.engine.links import Links
from servicebus.engine.outbox import Outbox
from servicebus.engine.pages import page_deadline
from servicebus.engine.paging import PAGE, Pager, each_saga
from servicebus.engine.storage import KEEP_COMPLETED, Storage, in_batches
from servicebus.errors import ConcurrencyError, DuplicateSagaError, UnavailableError
from servicebus.formats import record
from servicebus.formats.erasure import FIRST_LOOK_MS, LAST_LOOK_MS, Erasure, erasures_type
from servicebus.formats.links import links_of
from servicebus.formats.record import BOOKKEEPING, KEY, Bookkeeping, Loaded
from servicebus.logs import get_logger
from servicebus.pipeline.drops import Drop, record_drop
from servicebus.pipeline.runtime import Runtime
from servicebus.ports.clock import to_millis
from servicebus.ports.store import ConcurrencyToken, ISagaListing, SagaKey
from servicebus.telemetry import metrics
from servicebus.timers.clock import clock_is_right

log = get_logger(__name__)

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
        self._pager = Pager(storage.data_type)
        self._page_type = record.side_type("page", storage.data_type)
        self._pages_pager = Pager(self._page_type)
        self._erasures_type = erasures_type(storage.data_type)
        self._erasures_pager = Pager(self._erasures_type)
        self._one_look = asyncio.Lock()
        self.look_again: Callable[[Erasure], Awaitable[None]] | None = None
        """Removes what is left of an erased saga. The endpoint sets it, since it needs the poison queue."""

    async def any_expired(self) -> bool:
        """Whether a key with no record may have had one. Ask after the load that found none."""
        if not self._any_expired:
            self._any_expired = (await self._notes.read())["anyExpired"]
        return self._any_expired

    async def sweep_page(self) -> bool:
        """Expire one page of sagas, and say whether there may be more."""
        if (housekeeping := self._storage.housekeeping) is None:
            return False
        if not self._restamped and await self._restamp_page():
            return True
        self._restamped = True
        if not await clock_is_right(self._runtime.clock):
            return False
        now = self._runtime.clock.now()
        more = self._storage.definition.style.has_pages and await self._pages_pager.work_on_page(
            partial(housekeeping.find_expired, self._page_type, now),
            partial(self._expire_page, to_millis(now)),
        )
        more |= await self._erasures_pager.work_on_page(
            partial(housekeeping.find_expired, self._erasures_type, now), self._follow_erasure
        )
        find = partial(housekeeping.find_expired, self._storage.data_type, now)
        try:
            return more | await self._pager.work_on_page(
                partial(self._find, find), partial(self._expire, to_millis(now))
            )
        except ArchiveUnavailableError as error:
            # This is no outage of the worker, whose messages do not need the archive.
            log.warning("Expired sagas wait for their archive", error=redact(str(error)))
            return False

    async def _find(self, find: Callable[[int], Awaitable[Sequence[str]]], limit: int) -> Sequence[str]:
        keys = await find(limit)
        if keys and self._storage.definition.style.tracks_key_reuse and not await self.any_expired():
            await self._notes.write(anyExpired=True)
        return keys

    async def delete_if_closed(self, key: str, outbox: Outbox) -> None:
        """Delete a saga that is not kept after its end. No token guards this, so call it in its lane."""
        loaded = await self._storage.load(key)
        if loaded and loaded.bookkeeping and loaded.bookkeeping.closed_at is not None:
            await outbox.carry_out(key, outbox.unconfirmed(loaded.bookkeeping.effects))
            await self._remove_parts(key, loaded.bookkeeping)
            await self._storage.store.delete(self._storage.data_type, key)
            self._count_drops(key, loaded.bookkeeping)
            outbox.uncleared.pop(key, None)

    async def _remove_parts(self, key: str, bookkeeping: Bookkeeping) -> None:
        """Remove the links, history and timers. They go before the record, since only it leads to them."""
        storage = self._storage
        await Links(storage).release(links_of(storage.data_type, key, bookkeeping))
        await self._history.remove(bookkeeping)
        if storage.timeouts is not None:
            await in_batches(storage.timeouts.delete, _due_too_late(bookkeeping))

    async def remove(self, key: str, bookkeeping: Bookkeeping, token: ConcurrencyToken) -> None:
        """Remove a record that is marked as expired, or has no parts. Several workers may do so at once."""
        storage = self._storage
        assert storage.housekeeping is not None
        await self._remove_parts(key, bookkeeping)
        if await storage.housekeeping.delete_if_unchanged(storage.data_type, key, token):
            self._count_drops(key, bookkeeping)

    def _count_drops(self, key: str, bookkeeping: Bookkeeping) -> None:
        """Tell of the delayed messages that went with a record."""
        if count := len(_due_too_late(bookkeeping)):
            telemetry, data_type = self._runtime.telemetry, self._storage.data_type
            telemetry.count(metrics.RETENTION_DROPS, data_type, amount=count)
            record_drop(telemetry, Drop.PAST_RETENTION, count, saga=data_type, saga_key=key)

    async def remove_orphans(self, key: str, bookkeeping: Bookkeeping) -> None:
        """Remove the history page of a save that lost to expiry or an erasure. Nothing else leads to it."""
        loaded = await self._storage.load(key)
        kept = loaded.bookkeeping if loaded else None
        if kept is None or kept.id != bookkeeping.id or kept.expired:
            await self._history.remove(bookkeeping)
        elif await was_erased(self._storage, kept, "page", bookkeeping.history_pages - 1):
            await self._history.remove_last_page(bookkeeping)

    async def _follow_erasure(self, id: str) -> None:
        """Look again for the parts of an erased saga. After the last look, its row goes too."""
        store, housekeeping = self._storage.store, self._storage.housekeeping
        assert housekeeping is not None
        # Each look walks the poison queue, and hides from others what it holds.
        async with self._one_look:
            found = await store.find_by_correlation_id(self._erasures_type, id)
            now = to_millis(self._runtime.clock.now())
            if found is None or record.bookkeeping_of(found.data)["expiresAt"] > now:
                return
            token = found.concurrency_token
            if "key" in found.data and self.look_again is not None:  # Any other row stands for a link.
                erasure = msgspec.convert(found.data, Erasure)
                try:
                    # This keeps other workers off it, and brings it back if this look fails.
                    token = await store.update(self._erasures_type, erasure.row(now + FIRST_LOOK_MS), token)
                    await self.look_again(erasure)
                    if now < (last := erasure.at + LAST_LOOK_MS):
                        await store.update(self._erasures_type, erasure.row(last), token)
                        return
                except ConcurrencyError:
                    return
                except UnavailableError as error:
                    log.warning("An erasure waits for a server", error=redact(str(error)))
                    return
            await housekeeping.delete_if_unchanged(self._erasures_type, id, token)

    async def _expire(self, now: int, key: str) -> None:
        # Judged again on the very version whose token guards the delete: the key may have been reused.
        loaded = await self._storage.load(key)
        if loaded is None or (bookkeeping := loaded.bookkeeping) is None or bookkeeping.effects:
            return
        token: ConcurrencyToken | None = loaded.token
        if not bookkeeping.expired:
            if (deadline := self._deadline(bookkeeping)) is None or deadline > now:
                await self._restamp(key)
                return
            grace = self._storage.grace_for_delayed_ms
            if any(now - grace < due_at <= deadline for _, due_at in bookkeeping.delayed):
                return
            if not loaded.erased:
                await archive(self._storage, key, loaded.fields, bookkeeping)
            bookkeeping.expires_at = deadline
            if bookkeeping.links or bookkeeping.has_pages() or _due_too_late(bookkeeping):
                # First, or a message could keep the record alive after its parts had gone.
                bookkeeping.expired = True
                token = await self._rewrite(key, loaded, bookkeeping)
        if token is not None:
            await self.remove(key, bookkeeping, token)

    async def _expire_page(self, now: int, id: str) -> None:
        """Remove a page that is found unused for the second time, and give any other a new deadline."""
        storage = self._storage
        assert storage.housekeeping is not None
        found = await storage.store.find_by_correlation_id(self._page_type, id)
        if found is None or record.bookkeeping_of(found.data)["expiresAt"] > now:
            return
        owner = await storage.load(found.data["key"])
        notes = owner.bookkeeping.notes if owner and owner.bookkeeping else {}
        unused = id not in storage.definition.style.pages_in(notes)
        if unused and found.data.get("unused"):
            await storage.housekeeping.delete_if_unchanged(self._page_type, id, found.concurrency_token)
            return
        later = {"unused": unused, BOOKKEEPING: {"expiresAt": page_deadline(now, storage.keep_completed)}}
        with suppress(ConcurrencyError):
            await storage.store.update(self._page_type, found.data | later, found.concurrency_token)

    def _deadline(self, bookkeeping: Bookkeeping) -> int | None:
        return (
            None
            if self._keep is None or bookkeeping.closed_at is None
            else bookkeeping.updated_at + self._keep
        )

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
        await each_saga(data_type, self._restamp, closed)
        self._cursor = cursor = rows[-1].key.correlation_id if len(rows) == PAGE else None
        await self._notes.write(keep=self._keep, after=cursor)
        return cursor is not None

    async def _restamp(self, key: str) -> None:
        loaded = await self._storage.load(key)
        if loaded is None or (bookkeeping := loaded.bookkeeping) is None or bookkeeping.expired:
            return
        if bookkeeping.expires_at != self._deadline(bookkeeping):
            bookkeeping.expires_at = self._deadline(bookkeeping)
            await self._rewrite(key, loaded, bookkeeping)  # A save that beats this one sets it too.

    async def _rewrite(self, key: str, loaded: Loaded, bookkeeping: Bookkeeping) -> ConcurrencyToken | None:
        document = record.join(key, loaded.fields, bookkeeping)
        try:
            return await self._storage.store.update(self._storage.data_type, document, loaded.token)
        except ConcurrencyError:
            return None


class _Notes:
    """Retention's own row for each type of saga. It is written only once it has something to say."""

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


def _due_too_late(bookkeeping: Bookkeeping) -> list[str]:
    """The delayed messages that fall due after the deadline. The others leave, however late a worker is."""
    return [
        id
        for id, due_at in bookkeeping.delayed
        if bookkeeping.expires_at is not None and due_at > bookkeeping.expires_at
    ]
