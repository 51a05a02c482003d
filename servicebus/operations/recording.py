"""Telling the stores what a tool has taken from the poison queue. No retry or discard fails for this."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from typing import Final, Literal
from uuid import uuid4

import msgspec

from servicebus.formats.record import BOOKKEEPING, KEY
from servicebus.formats.retries import KEPT_MILLISECONDS, RETRIES, Place, SentBack, StoredRetry
from servicebus.logs import get_logger
from servicebus.messages import headers as h
from servicebus.messages.envelope import Envelope
from servicebus.operations.connections import Connections
from servicebus.operations.deliveries import note_store_of, note_stores
from servicebus.operations.poison_entries import Entry
from servicebus.pipeline.note_store import NoteStore, NoteUpdate
from servicebus.pipeline.notes import note_on, others_than
from servicebus.pipeline.poison import PoisonedMessage
from servicebus.ports.clock import to_millis

log = get_logger(__name__)

FOLLOWED: Final = 500
"""Of a larger retry, only this many messages are followed."""
_NOTED: Final = 2000
"""A note costs several times as much as the retry. Past this many, the workers' own notes must do."""
_AT_ONCE: Final = 200
_PATIENCE_SECONDS: Final = 5.0


class Recorder:
    """A recorder tells the stores of one retry or discard. That goes on if they fail."""

    def __init__(self, connections: Connections, actor: str | None) -> None:
        self._connections = connections
        self._at = connections.clock.now()
        self._reachable = True
        self.retry = StoredRetry(id=uuid4().hex, at=to_millis(self._at), actor=actor)

    async def taken(
        self,
        state: Literal["sent_back", "discarded"],
        taken: Sequence[tuple[Entry, Envelope]],
        to: str | None,
    ) -> None:
        if state == "sent_back":
            self.retry.sent += len(taken)
            if self.retry.sent > _NOTED:
                return
            self.retry.messages += [
                SentBack(
                    it.entry, Place(it.message_id, queue, None if to else it.handler), it.type, it.error_type
                )
                for it, _ in taken
                if it.message_id and (queue := to or it.queue)
            ][: FOLLOWED - len(self.retry.messages)]
        if self._reachable:
            parked = [it.with_headers({h.FAILED_QUEUE: to}) if to else it for _, it in taken]
            self._reachable = await record_deliveries(
                self._connections, state, parked, at=self._at, actor=self.retry.actor
            )

    async def end(self) -> None:
        retry = self.retry
        if retry.sent and self._reachable:
            index = {"expiresAt": retry.at + KEPT_MILLISECONDS}
            row = {KEY: retry.key(), **msgspec.to_builtins(retry), BOOKKEEPING: index}
            for store in note_stores(self._connections):
                with suppress(Exception):
                    async with asyncio.timeout(_PATIENCE_SECONDS), self._connections.opened(store):
                        await store.insert(RETRIES, row)


async def record_deliveries(
    connections: Connections,
    state: Literal["sent_back", "discarded"],
    parked: Sequence[Envelope],
    *,
    at: datetime,
    actor: str | None = None,
) -> bool:
    """Note what a tool did with entries of the poison queue. Gives False if a store failed.

    `at` is from before the action, so that a worker's news of the retry stands over this.
    """
    stores = {bus.name: store for bus in connections.buses if (store := note_store_of(bus)) is not None}

    async def write(envelope: Envelope) -> None:
        entry = PoisonedMessage(envelope)
        if not (entry.message_id and entry.queue):
            return
        # The error's text is left out, since the entry may not say whose erasure would have to find it.
        note = note_on(
            envelope,
            state,
            to_millis(at),
            endpoint=entry.queue,
            handler=entry.handler,
            actor=actor,
            error_type=entry.error_type,
            attempt=entry.attempts,
        )
        # An endpoint with no store of its own has its note in the first.
        async with connections.opened(stores.get(entry.queue) or next(iter(stores.values()))) as rows:
            await NoteStore(rows).write(entry.message_id, [NoteUpdate(note, others_than(envelope))])

    try:
        for start in range(0, len(parked) if stores else 0, _AT_ONCE):
            async with asyncio.timeout(_PATIENCE_SECONDS):
                await asyncio.gather(*map(write, parked[start : start + _AT_ONCE]))
    except Exception as error:
        log.warning("Could not note what was done with parked messages", error=type(error).__name__)
        return False
    return True
