"""What became of the messages that did not succeed at once, as workers and tools have noted it.

A message with no note may be waiting or may have succeeded. Notes can be lost, and a worker of the first
release writes none, so each is true only as of its time. What is parked is for the poison queue to say.
"""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Iterable
from contextlib import suppress
from datetime import datetime, timedelta
from typing import Any, Final

import msgspec

from servicebus.bus import Bus, view_of
from servicebus.errors import ConfigurationError, ServiceBusError
from servicebus.formats.deliveries import UNSETTLED, MessageNotes, Note, NotedSaga, State
from servicebus.operations.connections import Connections
from servicebus.pipeline.note_store import NoteStore
from servicebus.pipeline.shared_store import ISharedRows
from servicebus.ports.clock import from_millis

_AT_ONCE: Final = 200
_PATIENCE_SECONDS: Final = 5.0
_GRACE: Final = timedelta(seconds=5)


class SagaRef(msgspec.Struct, frozen=True):
    saga: str
    key: str
    instance: str | None = None


class Delivery(msgspec.Struct, frozen=True, kw_only=True):
    """The state of a message at one endpoint, as of `at`. If its handlers fare differently, each has one."""

    message_id: str
    type: str
    endpoint: str
    state: State
    at: datetime
    handler: str | None = None
    error_type: str | None = None
    reason: str | None = None
    attempt: int = 0
    """How many attempts it has spent."""
    next_try: datetime | None = None
    overdue: bool = False
    """Whether `next_try` has passed with no news. It may be waiting, or a note may be missing."""
    saga: SagaRef | None = None
    """The saga that it is for."""
    sender: SagaRef | None = None
    """The saga that sent it, if that takes replies."""
    timer: str | None = None
    """A timeout has the id under which its saga lists it."""
    unsent: bool = False
    """Whether the broker refused it, so that it never reached `endpoint`."""
    actor: str | None = None
    """Who sent it back or discarded it."""


async def read_deliveries(connections: Connections, message_ids: Iterable[str]) -> dict[str, list[Delivery]]:
    """Give each id's deliveries, newest first. An id that has no note is left out."""
    ids, found = list(dict.fromkeys(message_ids)), dict[str, list[Delivery]]()
    for start in range(0, len(ids), _AT_ONCE):

        async def read(
            notes: NoteStore, page: list[str] = ids[start : start + _AT_ONCE]
        ) -> list[MessageNotes]:
            return await asyncio.gather(*map(notes.read, page))

        for it in await _from_each_store(connections, read):
            found.setdefault(it.message_id, []).append(it)
    return found


async def saga_deliveries(
    connections: Connections, saga: str, key: str, *, states: Collection[State] = UNSETTLED, limit: int = 50
) -> list[Delivery]:
    """Give the unsettled messages for a saga, and its requests: up to `limit` in each state."""

    async def read(notes: NoteStore) -> list[MessageNotes]:
        return [it for state in states for it in await notes.of_saga(NotedSaga(saga, key), state, limit)]

    return [
        it
        for it in await _from_each_store(connections, read)
        if it.state in states
        and any(ref and (ref.saga, ref.key) == (saga, key) for ref in (it.saga, it.sender))
    ]


async def recent_deliveries(
    connections: Connections, *, states: Collection[State] = ("parked", "retrying"), limit: int = 50
) -> list[Delivery]:
    """Give the newest messages in these unsettled states, of all sagas and of none."""

    async def read(notes: NoteStore) -> list[MessageNotes]:
        return [it for state in states for it in await notes.newest(state, limit)]

    return [it for it in await _from_each_store(connections, read) if it.state in states][:limit]


def keeps_notes(connections: Connections, endpoint: str) -> bool:
    """Say whether news can come from an endpoint: it is among the buses, and has a shared store."""
    return any(bus.name == endpoint and note_store_of(bus) is not None for bus in connections.buses)


def note_stores(connections: Connections) -> Collection[ISharedRows]:
    return {id(it): it for it in map(note_store_of, connections.buses) if it is not None}.values()


def note_store_of(bus: Bus) -> ISharedRows | None:
    with suppress(ConfigurationError):
        return None if (shared := view_of(bus).adapters().shared) is None else shared.notes
    return None


async def _from_each_store(
    connections: Connections, read: Callable[[NoteStore], Awaitable[list[MessageNotes]]]
) -> list[Delivery]:
    async def from_one(store: ISharedRows) -> list[MessageNotes]:
        # One store's outage must not hide what the others know.
        with suppress(ServiceBusError, TimeoutError):
            async with asyncio.timeout(_PATIENCE_SECONDS), connections.opened(store):
                return await read(NoteStore(store))
        return []

    stores = note_stores(connections)
    rows = [row for found in await asyncio.gather(*map(from_one, stores)) for row in found]
    now = connections.clock.now()
    notes = sorted(((row.id, it) for row in rows for it in row.notes), key=lambda it: it[1].at)
    # Several buses may each have opened the same database.
    latest = {(id, it.endpoint, it.handler): _delivery(id, it, now) for id, it in notes}
    return sorted(latest.values(), key=lambda it: it.at, reverse=True)


def _delivery(id: str, note: Note, now: datetime) -> Delivery:
    next_try = None if note.next_try is None else from_millis(min(note.next_try, 253_402_214_400_000))
    converted: dict[str, Any] = {
        "at": from_millis(note.at),
        "next_try": next_try,
        "saga": note.saga and SagaRef(*msgspec.structs.astuple(note.saga)),
        "sender": note.sender and SagaRef(*msgspec.structs.astuple(note.sender)),
    }
    overdue = next_try is not None and next_try < now - _GRACE
    return Delivery(message_id=id, overdue=overdue, **msgspec.structs.asdict(note) | converted)
