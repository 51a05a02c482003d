"""Erasing one saga from the stores, the waiting lists and the poison queue."""

import asyncio
from collections import Counter
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from contextlib import aclosing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Final

import msgspec

from servicebus.drivers.urls import redact
from servicebus.endpoint.adapters import Adapters
from servicebus.endpoint.erased_messages import OwnMessages
from servicebus.endpoint.registry import Registry
from servicebus.engine.erasure import Part, Remains
from servicebus.engine.paging import rows_of
from servicebus.engine.runner import SagaRunner
from servicebus.errors import ConcurrencyError, QueueNotFoundError, StoredFormatError, UnavailableError
from servicebus.formats.deliveries import MessageNotes, NotedSaga
from servicebus.formats.erasure import Erasure
from servicebus.formats.heartbeats import HEARTBEATS, StoredStall
from servicebus.formats.record import ERASED
from servicebus.formats.timers import read_payload
from servicebus.formats.waiting import lists_queue, unpacked
from servicebus.logs import get_logger
from servicebus.pipeline.note_store import NoteStore
from servicebus.pipeline.poison import PoisonedMessage
from servicebus.pipeline.runtime import Runtime
from servicebus.ports.clock import to_millis
from servicebus.ports.store import ISagaStore, SagaDocument
from servicebus.ports.timers import all_timers, listing_of
from servicebus.ports.transport import IConnection

log = get_logger(__name__)

_BUSY_MS: Final = 5000
_SETTLE_SECONDS: Final = 0.25
"""A worker that has just saved the saga gets this long to write the timers and links that it asked for."""


@dataclass(frozen=True, slots=True)
class Erased:
    """What `bus.erase` removed."""

    saga: str
    key: str
    removed: dict[str, int]
    """How many of each kind of thing. It is empty if nothing was found."""
    not_reached: list[str]
    """A sentence for each place that could not be searched, and may still hold something."""


@dataclass(slots=True)
class Eraser:
    runner: SagaRunner
    runtime: Runtime
    adapters: Adapters
    connection: IConnection
    registry: Registry
    open_shared_store: Callable[[], Awaitable[None]]

    async def preview(self, key: str) -> Erased:
        """Count what `erase` would remove, and change nothing."""
        remains = await self._read(key)
        return await _Sweep(self, remains, removes=False).run(_in_record(remains))

    async def erase(self, key: str) -> Erased:
        remains = await self._read(key)
        kept = remains.loaded.bookkeeping if remains.loaded else None
        await remains.empty_record()
        await remains.remember_links()
        now = to_millis(self.runtime.clock.now())
        if kept and kept.status != ERASED and self.adapters.time_passes and now - kept.updated_at < _BUSY_MS:
            await asyncio.sleep(_SETTLE_SECONDS)
        sweep = _Sweep(self, remains, only_earlier=await remains.has_new_saga())
        erased = await sweep.run(_in_record(remains))
        await remains.finish()
        log.warning("Erased a saga", saga=erased.saga, saga_key=key, **erased.removed)
        return erased

    async def look_again(self, erasure: Erasure) -> None:
        """Remove what was written just after the erasure, or what a crash left of it."""
        remains = Remains(self.runner.storage, self.runtime, erasure)
        if await remains.took_effect():
            await remains.remember_links()
            erased = await _Sweep(self, remains, only_earlier=True).run(Counter(), orphans=False)
            if erased.removed:
                log.warning("Erased more of a saga", saga=erased.saga, saga_key=erased.key, **erased.removed)

    async def _read(self, key: str) -> Remains:
        remains = Remains(self.runner.storage, self.runtime, Erasure(key, 0))
        await remains.read()
        return remains


class _Sweep:
    """One pass over every place. A server that is down holds up none of the others."""

    def __init__(
        self, eraser: Eraser, remains: Remains, removes: bool = True, only_earlier: bool = False
    ) -> None:
        self._eraser = eraser
        self._remains = remains
        self._removes = removes
        self._only_earlier = only_earlier
        handlers = {it.function.name for it in eraser.registry.handlers}
        handlers.update(step.name for saga in eraser.registry.sagas for step in saga.steps)
        self._messages = OwnMessages(
            remains,
            eraser.runner,
            eraser.runtime,
            eraser.adapters.shared,
            handlers,
            only_earlier=only_earlier,
        )
        self._left: dict[str, UnavailableError] = {}
        self._found_ids: set[str] = set()
        """The saga's waiting and parked messages. The note on an unreadable one names no saga."""

    async def run(self, counts: Counter[str], *, orphans: bool = True) -> Erased:
        remains, data_type = self._remains, self._eraser.runner.storage.data_type
        places: list[tuple[str, Callable[[], AsyncGenerator[Part, None]]]] = [
            ("history", remains.history),
            *([("history", partial(remains.orphaned_history, self._messages.has_entry))] if orphans else []),
            ("scatter pages", remains.scatter_pages),
            ("archive copies", remains.archive_copies),
            ("links", remains.links),
            ("timers", remains.timers),
            ("waiting messages", self._waiting),
            ("parked messages", self._parked),
            ("notes on messages", self._notes),
            ("stalls in heartbeats", self._stalls),
        ]
        for place, parts in places:
            with self._noting_outage(place):
                async with aclosing(parts()) as found:
                    async for part in found:
                        if self._removes:
                            await part.remove()
                        counts[part.kind] += 1
        key = remains.erasure.key
        if self._left:
            error, places_left = next(iter(self._left.values())), ", ".join(self._left)
            said = (
                "is erased, except for any" if self._removes else "is untouched. There is no way to count its"
            )
            raise type(error)(
                f"Saga {data_type} {key!r} {said} {places_left}: {redact(str(error)).rstrip('.')}. "
                "Erase it again when that server is back."
            ) from error
        not_reached = remains.blind_spots()
        if unsure := self._messages.unsure:
            not_reached.append(
                f"Messages that have the key in them, and may be for something else, stay: {unsure:,}. "
                "Look at them with `servicebus errors list`."
            )
        return Erased(data_type, key, dict(+counts), not_reached)

    @contextmanager
    def _noting_outage(self, place: str) -> Iterator[None]:
        try:
            yield
        except UnavailableError as error:
            self._left[place] = error

    async def _waiting(self) -> AsyncGenerator[Part, None]:
        shared = self._eraser.adapters.shared
        if shared is None or (listing := listing_of(shared.timers)) is None:
            return
        await self._eraser.open_shared_store()
        async for rows in all_timers(listing, ['"ServiceBus.Waiting"']):
            for row in rows:
                with suppress(StoredFormatError):
                    it = read_payload(row.payload)
                    waits = row.endpoint.startswith(f"{lists_queue(it.source)}:")
                    if waits and await self._messages.has(envelope := unpacked(it.body), it.source):
                        self._found_ids.add(envelope.message_id or "")
                        yield Part("waiting_messages", partial(shared.timers.delete, row.id))

    async def _notes(self) -> AsyncGenerator[Part, None]:
        if (shared := self._eraser.adapters.shared) is None:
            return
        await self._eraser.open_shared_store()
        erasure, notes = self._remains.erasure, NoteStore(shared.notes)
        saga = NotedSaga(self._eraser.runner.storage.data_type, erasure.key)
        async for row in notes.all_about(saga, {*erasure.sent, *self._found_ids}):
            if not self._only_earlier or row.id in self._found_ids or await self._is_earlier(saga, row):
                yield Part("message_notes", partial(notes.delete, row))

    async def _is_earlier(self, saga: NotedSaga, row: MessageNotes) -> bool:
        """The key may have a new saga by now, whose notes stay."""
        erasure = self._remains.erasure
        named = (
            it for note in row.notes for it in (note.saga, note.sender) if it and it.prefix() == saga.prefix()
        )
        if instance := next((it.instance for it in named if it.instance), None):
            return await self._remains.has_instance(instance)
        return row.id in erasure.sent or any(it.at <= erasure.at for it in row.notes)

    async def _stalls(self) -> AsyncGenerator[Part, None]:
        """A worker that was killed never takes back what its last heartbeat says of the saga."""
        if (shared := self._eraser.adapters.shared) is None:
            return
        await self._eraser.open_shared_store()
        async for row in rows_of(shared.rows, HEARTBEATS):
            if self._without_stalls(row.data) is not None:
                yield Part("stalls", partial(self._clear_stalls, shared.rows, row.key.correlation_id))

    async def _clear_stalls(self, store: ISagaStore, id: str) -> None:
        found = await store.find_by_correlation_id(HEARTBEATS, id)
        if found and (cleared := self._without_stalls(found.data)) is not None:
            with suppress(ConcurrencyError):  # Its worker lives, and says what is stalled now.
                await store.update(HEARTBEATS, cleared, found.concurrency_token)

    def _without_stalls(self, heartbeat: SagaDocument) -> SagaDocument | None:
        """Give None if none of its stalls names the saga's key."""
        erasure = self._remains.erasure
        with suppress(msgspec.ValidationError):
            stalls = msgspec.convert(heartbeat.get("stalls", []), list[StoredStall])
            others = [
                it
                for it in stalls
                if (it.key != erasure.key and repr(erasure.key) not in it.detail)
                or (self._only_earlier and it.since > erasure.at)
            ]
            if others != stalls:
                return {**heartbeat, "stalls": msgspec.to_builtins(others)}
        return None

    async def _parked(self) -> AsyncGenerator[Part, None]:
        async def discard() -> None:
            delivery.ack()

        await self._eraser.open_shared_store()
        with suppress(QueueNotFoundError):
            async with self._eraser.connection.browse(self._eraser.registry.error_queue) as deliveries:
                async for delivery in deliveries:
                    if await self._messages.has(delivery.envelope, PoisonedMessage(delivery.envelope).queue):
                        self._found_ids.add(delivery.envelope.message_id or "")
                        yield Part("parked_messages", discard)


def _in_record(remains: Remains) -> Counter[str]:
    kept = remains.loaded.bookkeeping if remains.loaded else None
    if kept is None or kept.status == ERASED:
        return Counter()
    return Counter(records=1, unsent_effects=len(kept.effects))
