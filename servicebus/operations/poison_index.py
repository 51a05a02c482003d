"""A snapshot of the poison queue, for a reader that stays open. A broker's queue can only be walked."""

import asyncio
import json
import zlib
from collections.abc import Callable, Collection, Mapping
from time import monotonic
from typing import Self

import msgspec
from msgspec.structs import replace

from servicebus.messages.envelope import Envelope
from servicebus.operations.poison_entries import (
    Entry,
    Freshness,
    FullEntry,
    Listing,
    Pager,
    Selection,
    in_full,
    spellings,
)
from servicebus.operations.poison_queue import Act, OnProgress, Outcome, PoisonQueue
from servicebus.operations.poison_sagas import SagaFinder
from servicebus.operations.views import NotFoundError, json_bytes
from servicebus.ports.transport import IBrowsedInPlace, IConnection

_MEMORY = 48 * 2**20
"""Bytes for the entries, and as many again for their bodies and tracebacks, compressed."""
_ENTRY_BYTES = 320
_SAGA_BYTES = 250
_CHUNK_BYTES = 256 * 2**10
_TRUSTED_FOR = 300.0
"""Seconds. A change that leaves the depth and the newest message as they were is rare."""
_TRUSTED_WALKS = 20
"""RabbitMQ tells only the depth. There a snapshot is trusted for this many times as long as its walk took."""
_PATIENCE = 0.5
"""Seconds that a request waits for a refresh before it makes do with the last snapshot."""
_QUICK = 0.25
_REST = 4
"""After a walk that was not quick, the queue is left to others for this many times as long."""


class _Snapshot:
    def __init__(self, memory: int) -> None:
        self.entries: list[Entry] = []
        self.unindexed = 0
        self.read_at = 0.0
        self.newest: int | None = None
        self._by_name: dict[str, list[Entry]] | None = None
        self._room = self._room_for_details = memory
        self._texts: dict[str, str] = {}
        self._chunks: list[bytearray] = []
        self._chunk_of: dict[str, bytearray] = {}
        self._unpacked: list[bytes] = []
        self._unpacked_bytes = 0

    @property
    def depth(self) -> int:
        return len(self.entries) + self.unindexed

    def add(self, entry: Entry, envelope: Envelope) -> None:
        if self._room <= 0:
            self.unindexed += 1
            return
        self._room -= _ENTRY_BYTES + sum(len(it or "") for it in (entry.message_id, entry.saga_key))
        self._room -= len(entry.failed_at or "") + sum(200 + len(it) for it in entry.former_names)
        self._room -= sum(_SAGA_BYTES + len(it.key) for it in entry.sagas)
        shared = {name: self._shared(getattr(entry, name)) for name in _REPEATED}
        self.entries.append(replace(entry, **shared))
        if self._room_for_details > 0:
            if not self._unpacked:
                self._chunks.append(bytearray())
            self._chunk_of[entry.entry] = self._chunks[-1]
            self._unpacked.append(json_bytes(in_full(entry, envelope)))
            self._unpacked_bytes += len(self._unpacked[-1])
            if self._unpacked_bytes >= _CHUNK_BYTES:
                self.pack()

    def pack(self) -> None:
        """Neighbours are compressed together, since they mostly share a traceback."""
        if self._unpacked:
            self._chunks[-1] += zlib.compress(b"\n".join(self._unpacked), 1)
            self._room_for_details -= len(self._chunks[-1])
            self._unpacked, self._unpacked_bytes = [], 0

    def named(self, name: str) -> list[Entry]:
        """Give the entries that have this name or message id, or have to do with a saga of this key."""
        if self._by_name is None:
            self._by_name = {}
            for entry in self.entries:
                keys = (entry.saga_key, *(saga.key for saga in entry.sagas))
                for it in {entry.entry, entry.message_id, *entry.former_names, *keys}:
                    if it:
                        self._by_name.setdefault(it, []).append(entry)
        return self._by_name.get(name, [])

    def in_full(self, name: str) -> FullEntry | None:
        if (chunk := self._chunk_of.get(name)) is None:
            return None
        lines = map(json.loads, zlib.decompress(chunk).split(b"\n"))
        return msgspec.convert(next(line for line in lines if line["entry"] == name), FullEntry)

    def remove(self, taken: list[Entry]) -> None:
        names = {entry.entry for entry in taken}
        self.entries = [entry for entry in self.entries if entry.entry not in names]
        self._by_name = None

    def _shared(self, text: str | None) -> str | None:
        if text is None:
            return None
        if text not in self._texts:
            self._room -= 100 + len(text)
        return self._texts.setdefault(text, text)


_REPEATED = ("type", "queue", "handler", "error_type", "reason")


class PoisonIndex(PoisonQueue):
    """The index answers reads from memory, and walks the queue only when asked after it has changed.

    Retries and discards act on the queue itself. Leaving the `async with` block ends a refresh.
    """

    def __init__(
        self,
        connection: IConnection,
        name: str,
        *,
        types: Mapping[str, type] | None = None,
        finder: SagaFinder | None = None,
        memory: int = _MEMORY,
        clock: Callable[[], float] = monotonic,
    ) -> None:
        super().__init__(connection, name, types=types, finder=finder)
        self._memory = memory
        self._clock = clock
        self._snapshot: _Snapshot | None = None
        self._refreshing: asyncio.Task[None] | None = None
        self._trusted_until = self._resting_until = 0.0

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._refreshing:
            self._refreshing.cancel()
            await asyncio.gather(self._refreshing, return_exceptions=True)

    def invalidate(self) -> None:
        """Have the next read walk the queue."""
        self._trusted_until = self._resting_until = 0.0

    async def _feed(
        self, add: Callable[[Entry], None], selection: Selection, progress: OnProgress
    ) -> Freshness:
        snapshot, freshness = await self._current()
        candidates = snapshot.entries
        if (key := selection.saga_key or selection.related_key) and spellings(key) == {key}:
            candidates = snapshot.named(key)
        for entry in filter(selection.matches, candidates):
            add(entry)
        return freshness

    async def with_ids(self, message_ids: Collection[str]) -> Listing:
        """Give every entry that has one of these message ids, as quickly from a deep queue."""
        snapshot, freshness = await self._current()
        pager = Pager(None, 0)
        for id in dict.fromkeys(message_ids):
            for entry in snapshot.named(id):
                if entry.message_id == id:
                    pager.add(entry)
        return pager.result(freshness)

    async def show(self, name: str) -> list[FullEntry]:
        snapshot, freshness = await self._current()
        names = dict.fromkeys(it.entry for it in snapshot.named(name) if it.goes_by(name))
        found = [entry for entry in map(snapshot.in_full, names) if entry]
        if found and len(found) == len(names):
            return found
        if not (names or freshness.stale or freshness.unindexed):
            raise self._no_such(name)
        return await super().show(name)

    async def _take(self, selection: Selection, progress: OnProgress, act: Act, outcome: Outcome) -> Outcome:
        try:
            await super()._take(selection, progress, act, outcome)
        except NotFoundError:
            self.invalidate()
            raise
        finally:
            if self._snapshot:
                self._snapshot.remove(outcome.done)
        if outcome.missing or not (outcome.done or outcome.kept or outcome.left_told):
            self.invalidate()
        return outcome

    async def _current(self) -> tuple[_Snapshot, Freshness]:
        snapshot, stale = await self._latest()
        age = self._clock() - snapshot.read_at if stale or snapshot.newest is None else 0
        return snapshot, Freshness(stale, snapshot.unindexed, int(age))

    async def _depth_and_newest(self) -> tuple[int, int | None]:
        """Only the newest tells of a message that was sent back and parked again, since the depth stays."""
        if not isinstance(self._connection, IBrowsedInPlace):
            return await self.depth(), None
        with self._existing():
            return await self._connection._depth_and_newest(self._name)  # noqa: SLF001

    async def _latest(self) -> tuple[_Snapshot, bool]:
        """Give the snapshot, and whether the queue is known to have moved on from it."""
        if (last := self._snapshot) and not self._refreshing:
            if self._turn.locked():
                return last, True
            depth, newest = await self._depth_and_newest()
            unchanged = depth == last.depth and (newest or 0) <= (last.newest or 0)
            if unchanged and self._clock() < self._trusted_until:
                return last, False
            if self._clock() < self._resting_until:
                return last, True
        # The task is shared, and outlives a request that gives up on it.
        if not self._refreshing:
            self._refreshing = asyncio.create_task(self._refresh(), name="poison index")
            self._refreshing.add_done_callback(self._refreshed)
        refreshing = self._refreshing
        await asyncio.wait([refreshing], timeout=_PATIENCE if last else None)
        if refreshing.done():
            refreshing.result()
        assert self._snapshot is not None
        return self._snapshot, not refreshing.done()

    async def _refresh(self) -> None:
        snapshot = _Snapshot(self._memory)
        # This comes first, so that whatever is parked during the walk counts as newer.
        _, snapshot.newest = await self._depth_and_newest()
        async with self._walk(lambda _: True) as selected:
            started = snapshot.read_at = self._clock()
            async for delivery, entry in selected:
                snapshot.add(entry, delivery.envelope)
        snapshot.pack()
        now = self._clock()
        trusted = _TRUSTED_FOR if snapshot.newest is not None else max(1.0, _TRUSTED_WALKS * (now - started))
        self._snapshot, self._trusted_until = snapshot, now + min(trusted, _TRUSTED_FOR)
        self._resting_until = now + _REST * (now - started) if now - started > _QUICK else 0.0

    def _refreshed(self, task: asyncio.Task[None]) -> None:
        self._refreshing = None
        if not task.cancelled() and task.exception():
            self._snapshot = None  # So the next request waits for its own walk, and hears why that fails.
