"""Erasing a saga from its stores.

- One write, under the load's token, empties the record. A handler in flight loses its save to that.
- An `Erasure` is stored before that write, since the record then leads to nothing. So any step can be redone.
- A worker may still be writing what an earlier save asked for, so workers look again later.
- The key may have a new saga by then, and nothing of that one goes.
"""

from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Final, NamedTuple
from urllib.parse import quote

import msgspec

from servicebus.engine.draft import Draft
from servicebus.engine.history import History, was_erased
from servicebus.engine.pages import page_deadline
from servicebus.engine.paging import rows_of
from servicebus.engine.storage import Storage
from servicebus.errors import ConcurrencyError, DuplicateSagaError, StoredFormatError
from servicebus.formats import record
from servicebus.formats.erasure import (
    FIRST_LOOK_MS,
    UNKNOWN_VERSION,
    Erasure,
    erased_mark,
    erasure_id,
    erasures_type,
    is_erased,
    link_digest,
)
from servicebus.formats.history import Entry
from servicebus.formats.record import BOOKKEEPING, ERASED, KEY, Bookkeeping, Loaded, side_type
from servicebus.formats.timers import read_payload, row_id, saga_of, saga_queue
from servicebus.messages.identity import SagaAddress
from servicebus.pipeline.runtime import Runtime
from servicebus.ports.clock import to_millis
from servicebus.ports.store import (
    LAST_CHARACTER,
    FoundSaga,
    IHousekeeping,
    ISagaListing,
    ISagaStore,
    ListedSaga,
    SagaKey,
)
from servicebus.ports.timers import all_timers, listing_of

_MOST_SENT: Final = 100_000
_SAVE_MS: Final = 30_000


class Part(NamedTuple):
    """One thing that holds a saga's data."""

    kind: str
    remove: Callable[[], Awaitable[object]]


class Remains:
    """All that the stores hold of one key."""

    def __init__(self, storage: Storage, runtime: Runtime, erasure: Erasure) -> None:
        self.erasure = erasure
        self.loaded: Loaded | None = None
        """The record, as `read` found it."""
        self._storage = storage
        self._store = storage.store
        self._runtime = runtime
        self._key = erasure.key
        self._history = History(storage.store, storage.data_type)
        self._type = erasures_type(storage.data_type)

    # The record

    async def read(self) -> None:
        """Learn from the record, and from an erasure that was cut short, what leads to the parts."""
        found = await self._store.find_by_correlation_id(self._type, erasure_id(self._key))
        self.erasure = msgspec.convert(found.data, Erasure) if found else Erasure(self._key, 0)
        await self._load()
        await self._note_sent()

    async def _load(self) -> None:
        storage, it = self._storage, self.erasure
        self.loaded = await storage.load(self._key)
        it.at = now = self._now()
        if self.loaded is None:
            return
        kept = self.loaded.bookkeeping = Draft(
            storage, self._key, self.loaded, self._runtime.random, now
        ).bookkeeping
        it.at, it.id, it.generation = max(now, kept.updated_at), kept.id, kept.generation
        # A save that is under way may write one page more.
        it.history_pages = kept.history_pages + (kept.has_pages() and kept.status != ERASED)
        it.pages = sorted({*it.pages, *storage.definition.style.pages_in(kept.notes)})
        timers = [row_id(effect) for effect in kept.effects if effect.kind != "message"]
        timers += [timeout.id for timeout in kept.timeouts] + [id for id, _ in kept.delayed]
        it.timers = [] if listing_of(storage.timeouts) else sorted({*it.timers, *timers})
        it.links = sorted({*it.links, *(link_digest(*link) for link in kept.links)})

    async def _note_sent(self) -> None:
        if self.loaded and (kept := self.loaded.bookkeeping):
            sent = [*await self._history.effect_ids(kept), *(effect.id for effect in kept.effects)]
            self.erasure.sent = list(dict.fromkeys(self.erasure.sent + sent))[-_MOST_SENT:]

    async def empty_record(self) -> None:
        """Leave only the marks, in a record that has ended. `read` must have been called."""
        await self._store_erasure()
        first = self.loaded
        while self.loaded and (kept := self.loaded.bookkeeping) and kept.status != ERASED:
            with suppress(ConcurrencyError):
                await self._save(self._emptied(kept), self.loaded.token)
                break
            # Nothing may come between this load and the save, or a busy saga would always be first.
            await self._load()
        if self.loaded is not first:
            await self._note_sent()
            await self._store_erasure()

    def _emptied(self, kept: Bookkeeping) -> Bookkeeping:
        it, definition = self.erasure, self._storage.definition
        marks = [*kept.marks, erased_mark("generation", it.generation)]
        marks += [erased_mark("page", it.history_pages - 1)] if it.history_pages else []
        return Bookkeeping(
            format=record.FORMAT,
            id=kept.id,
            generation=kept.generation,
            revision=kept.revision + 1,
            state_version=UNKNOWN_VERSION if definition.handlers_after_complete else definition.version,
            status=ERASED,
            created_at=kept.created_at,
            updated_at=it.at,
            closed_at=it.at,
            expires_at=self._deadline(),
            marks=marks,
            spilled=kept.spilled,
            # A store that cannot list its rows has no other way to them. `finish` takes them out.
            links=[] if isinstance(self._store, ISagaListing) else kept.links,
            # The key's next saga numbers its pages from here, so none can be taken for an erased one.
            history_pages=it.history_pages,
        )

    async def _store_erasure(self) -> None:
        row = self.erasure.row(self.erasure.at + FIRST_LOOK_MS)
        while True:
            found = await self._store.find_by_correlation_id(self._type, erasure_id(self._key))
            with suppress(ConcurrencyError, DuplicateSagaError):
                if found is None:
                    await self._store.insert(self._type, row)
                else:
                    await self._store.update(self._type, row, found.concurrency_token)
                return

    async def remember_links(self) -> None:
        """A message that comes by an erased link is let go, for as long as the record is kept."""
        if self._storage.deletes_on_completion:
            return
        for digest in self.erasure.links:
            with suppress(DuplicateSagaError):
                await self._store.insert(
                    self._type, {KEY: digest, BOOKKEEPING: {"expiresAt": self._deadline()}}
                )

    async def finish(self) -> None:
        """Call this once the parts are gone."""
        loaded = await self._storage.load(self._key)
        if loaded and (kept := loaded.bookkeeping) and kept.status == ERASED:
            if self._storage.deletes_on_completion:
                await _delete(self._store, self._storage.data_type, self._key, lambda it: is_erased(it.data))
            elif kept.links:
                with suppress(ConcurrencyError):  # A new saga has taken the key.
                    await self._save(msgspec.structs.replace(kept, links=[]), loaded.token)
        if self._storage.housekeeping is None:  # No worker could find it to look again.
            await self._store.delete(self._type, erasure_id(self._key))

    async def took_effect(self) -> bool:
        """It has not if its caller died before the record was emptied."""
        kept = await self._current()
        if kept is None or kept.id != self.erasure.id:
            return True
        return await was_erased(self._storage, kept, "generation", self.erasure.generation)

    async def has_new_saga(self) -> bool:
        return (kept := await self._current()) is not None and not self._covers(kept.id, kept.generation)

    async def has_instance(self, instance: str) -> bool:
        """Whether an instance of this key is one of those that are erased."""
        id, _, generation = instance.rpartition("-")
        if id == self.erasure.id:
            return generation.isdecimal() and self._covers(id, int(generation[:18]))
        return (kept := await self._current()) is None or kept.id != id

    async def has_address(self, address: SagaAddress | None) -> bool:
        if address is None or address[1:] != (self._storage.data_type, self._key):
            return False
        return await self.has_instance(address.instance)

    # Its parts

    async def history(self) -> AsyncGenerator[Part, None]:
        for page in range(self.erasure.history_pages):
            async for part in _row(
                "history_pages", self._store, self._history.data_type, f"{self.erasure.id}:{page}"
            ):
                yield part

    async def orphaned_history(self, is_for_key: Callable[[Entry], bool]) -> AsyncGenerator[Part, None]:
        """Pages do not name their key. Those of a deleted record are known by the messages in them."""
        ids, text = set(), msgspec.json.encode(self._key).decode()[1:-1]
        texts = {text, msgspec.json.encode(text).decode()[1:-1], quote(self._key, safe="")}
        async for row in rows_of(self._store, self._history.data_type):
            if (id := row.key.correlation_id.rpartition(":")[0]) != self.erasure.id and id not in ids:
                entries = (it for it in row.data.get("entries", ()) if any(text in it for text in texts))
                with suppress(msgspec.DecodeError):
                    if any(is_for_key(msgspec.json.decode(it, type=Entry)) for it in entries):
                        ids.add(id)
        if ids:
            # The rule that finds a message's key may have changed, so a page that has a record is left alone.
            async for row in rows_of(self._store, self._storage.data_type):
                ids.discard(record.bookkeeping_of(row.data).get("id", ""))
        for id in ids:
            async for row in rows_of(self._store, self._history.data_type, f"{id}:"):
                yield Part("history_pages", partial(self._store.delete, *row.key))

    async def links(self) -> AsyncGenerator[Part, None]:
        prefix = side_type("link", f"{self._storage.data_type}:")
        async for row in self._link_rows(prefix):
            if row.data.get("key") == self._key and await self.has_instance(row.data["instance"]):
                same = partial(_has_same_data, row)
                yield Part("links", partial(_delete, self._store, *row.key, same))

    async def _link_rows(self, prefix: str) -> AsyncIterator[ListedSaga]:
        if not isinstance(self._store, ISagaListing):
            for name, value in (
                self.loaded.bookkeeping.links if self.loaded and self.loaded.bookkeeping else ()
            ):
                if found := await self._store.find_by_correlation_id(prefix + name, value):
                    yield ListedSaga(SagaKey(prefix + name, value), found.data)
            return
        after = SagaKey(prefix, "")
        while rows := await self._store.list_sagas(after=after, limit=1):
            if not (data_type := rows[0].key.data_type).startswith(prefix):
                return
            async for row in rows_of(self._store, data_type):
                yield row
                after = row.key
            after = max(after, rows[0].key, SagaKey(data_type, LAST_CHARACTER))

    async def scatter_pages(self) -> AsyncGenerator[Part, None]:
        storage, data_type = self._storage, side_type("page", self._storage.data_type)
        if not isinstance(self._store, ISagaListing):
            for id in self.erasure.pages:
                async for part in _row("scatter_pages", self._store, data_type, id):
                    yield part
        async for row in rows_of(self._store, data_type):
            if row.data.get("key") != self._key:
                continue
            # A page names no instance, and is written before its save. Its deadline tells its age.
            written_by, kept = self.erasure.at, await self._current()
            if kept is None or self._covers(kept.id, kept.generation):
                written_by = max(written_by, self._now() - _SAVE_MS)
            elif row.key.correlation_id in storage.definition.style.pages_in(kept.notes):
                continue
            if row.data[BOOKKEEPING]["expiresAt"] <= page_deadline(written_by, storage.keep_completed) or (
                row.key.correlation_id in self.erasure.pages or "unused" in row.data
            ):
                yield Part("scatter_pages", partial(self._store.delete, *row.key))

    async def timers(self) -> AsyncGenerator[Part, None]:
        if (timeouts := self._storage.timeouts) is None:
            return
        if (listing := listing_of(timeouts)) is None:
            for id in self.erasure.timers:
                yield Part("timers", partial(timeouts.delete, id))
            return
        async for rows in all_timers(listing, [f':{quote(self._key, safe="")}"']):
            for row in rows:
                with suppress(StoredFormatError):  # It is parked when it falls due.
                    if saga_queue(row.endpoint) and await self.has_address(
                        saga_of(read_payload(row.payload))
                    ):
                        yield Part("timers", partial(timeouts.delete, row.id))

    async def archive_copies(self) -> AsyncGenerator[Part, None]:
        if (archive := self._storage.archive) is None:
            return
        data_type, it = self._storage.data_type, self.erasure
        names = {self._key, f"{self._key}~{it.id}"}
        names |= {row.key.correlation_id async for row in rows_of(archive, data_type, f"{self._key}~")}
        copies, pages = [], {it.id: it.history_pages}
        for name in sorted(names):
            found = await archive.find_by_correlation_id(data_type, name)
            kept = record.bookkeeping_of(found.data) if found else {}
            # Another key may begin with this one and a tilde.
            if not kept or name not in (self._key, f"{self._key}~{kept['id']}"):
                continue
            if kept["id"] != it.id or kept["generation"] <= it.generation:
                copies.append(name)
                pages[kept["id"]] = max(pages.get(kept["id"], 0), kept.get("historyPages", 0))
        # The pages go first, since only a copy leads to them.
        for id, count in pages.items():
            for page in range(count):
                async for part in _row("archived_pages", archive, self._history.data_type, f"{id}:{page}"):
                    yield part
        for name in copies:
            yield Part("archived_records", partial(archive.delete, data_type, name))

    def blind_spots(self) -> list[str]:
        """Say what these stores give no way to find."""
        storage, name, spots = self._storage, type(self._store).__name__, []
        if not isinstance(self._store, ISagaListing):
            spots.append(f"{name} cannot list its rows, so any that the record no longer leads to stay.")
        if storage.housekeeping is None:
            spots.append(f"{name} cannot find due rows, so no worker looks again. Erase again in 15 minutes.")
        if storage.timeouts is not None and listing_of(storage.timeouts) is None:
            spots.append("The timeout store cannot list its rows, so dead timers and worker commands stay.")
        if storage.archive is not None and not isinstance(storage.archive, ISagaListing):
            spots.append("The archive cannot list its rows, so copies from other uses of the key may stay.")
        if storage.deletes_on_completion:
            spots.append(
                "Its keep_completed is zero, so nothing stays to stop a repeat from starting it again."
            )
        return spots

    def _covers(self, id: str, generation: int) -> bool:
        return id == self.erasure.id and generation <= self.erasure.generation

    async def _current(self) -> Bookkeeping | None:
        loaded = await self._storage.load(self._key)
        return loaded.bookkeeping if loaded else None

    async def _save(self, kept: Bookkeeping, token: str) -> None:
        await self._store.update(self._storage.data_type, record.join(self._key, {}, kept), token)

    def _deadline(self) -> int | None:
        keep = self._storage.keep_completed
        return None if keep is None else self.erasure.at + keep // timedelta(milliseconds=1)

    def _now(self) -> int:
        return to_millis(self._runtime.clock.now())


async def _row(kind: str, store: ISagaStore, data_type: str, id: str) -> AsyncGenerator[Part, None]:
    if await store.find_by_correlation_id(data_type, id) is not None:
        yield Part(kind, partial(store.delete, data_type, id))


async def _delete(store: ISagaStore, data_type: str, id: str, still: Callable[[FoundSaga], bool]) -> None:
    """Delete a row that another saga may take over at any moment."""
    if (found := await store.find_by_correlation_id(data_type, id)) is None or not still(found):
        return
    if isinstance(store, IHousekeeping):
        await store.delete_if_unchanged(data_type, id, found.concurrency_token)
    else:
        await store.delete(data_type, id)


def _has_same_data(row: ListedSaga, found: FoundSaga) -> bool:
    return found.data == row.data
