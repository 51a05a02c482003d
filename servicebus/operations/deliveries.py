"""What became of the messages that did not succeed at once, as workers and tools have noted it.

A message with no note may be waiting or may have succeeded. Notes can be lost, and a worker of the first
release writes none, so each is true only as of its time. What is parked is for the poison queue to say.
"""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from typing import Any, Final, Literal

import msgspec

from servicebus.bus import Bus, view_of
from servicebus.errors import ConfigurationError, ServiceBusError
from servicebus.formats.deliveries import UNSETTLED, MessageNotes, Note, NotedSaga, State
from servicebus.logs import get_logger
from servicebus.messages.envelope import Envelope
from servicebus.operations.connections import Connections
from servicebus.pipeline.notebook import News, Notebook
from servicebus.pipeline.notes import note_on, others_than
from servicebus.pipeline.poison import PoisonedMessage
from servicebus.pipeline.shared_store import ISharedRows
from servicebus.ports.clock import from_millis, to_millis

log = get_logger(__name__)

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

        async def read(book: Notebook, page: list[str] = ids[start : start + _AT_ONCE]) -> list[MessageNotes]:
            return await asyncio.gather(*map(book.read, page))

        for it in await _from_each_store(connections, read):
            found.setdefault(it.message_id, []).append(it)
    return found


async def saga_deliveries(
    connections: Connections, saga: str, key: str, *, states: Collection[State] = UNSETTLED, limit: int = 50
) -> list[Delivery]:
    """Give the unsettled messages for a saga, and its requests: up to `limit` in each state."""

    async def read(book: Notebook) -> list[MessageNotes]:
        return [it for state in states for it in await book.of_saga(NotedSaga(saga, key), state, limit)]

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

    async def read(book: Notebook) -> list[MessageNotes]:
        return [it for state in states for it in await book.newest(state, limit)]

    return [it for it in await _from_each_store(connections, read) if it.state in states][:limit]


async def record_deliveries(
    connections: Connections,
    state: Literal["sent_back", "discarded"],
    parked: Sequence[Envelope],
    *,
    at: datetime,
    actor: str | None = None,
) -> bool:
    """Note what a tool did with entries of the poison queue. Gives False if a store was down.

    `at` is from before the action, so that a worker's news of the retry stands over this.
    """
    stores = {bus.name: store for bus in connections.buses if (store := _store_of(bus)) is not None}

    async def write(envelope: Envelope) -> None:
        entry = PoisonedMessage(envelope)
        if not (entry.message_id and entry.queue):
            return
        details = {"error_type": entry.error_type, "reason": entry.reason, "attempt": entry.attempts}
        note = note_on(
            envelope,
            state,
            to_millis(at),
            endpoint=entry.queue,
            handler=entry.handler,
            actor=actor,
            **details,
        )
        # An endpoint with no store of its own has its note in the first.
        async with connections.opened(stores.get(entry.queue) or next(iter(stores.values()))) as rows:
            await Notebook(rows).write(entry.message_id, [News(note, others_than(envelope))])

    try:
        for start in range(0, len(parked) if stores else 0, _AT_ONCE):
            async with asyncio.timeout(_PATIENCE_SECONDS):
                await asyncio.gather(*map(write, parked[start : start + _AT_ONCE]))
    except (ServiceBusError, TimeoutError) as error:
        log.warning("Could not note what was done with parked messages", error=type(error).__name__)
        return False
    return True


def keeps_notes(connections: Connections, endpoint: str) -> bool:
    """Say whether news can come from an endpoint: it is among the buses, and has a shared store."""
    return any(bus.name == endpoint and _store_of(bus) is not None for bus in connections.buses)


def _store_of(bus: Bus) -> ISharedRows | None:
    with suppress(ConfigurationError):
        return None if (shared := view_of(bus).adapters().shared) is None else shared.notes
    return None


async def _from_each_store(
    connections: Connections, read: Callable[[Notebook], Awaitable[list[MessageNotes]]]
) -> list[Delivery]:
    async def from_one(store: ISharedRows) -> list[MessageNotes]:
        # One store's outage must not hide what the others know.
        with suppress(ServiceBusError, TimeoutError):
            async with asyncio.timeout(_PATIENCE_SECONDS), connections.opened(store):
                return await read(Notebook(store))
        return []

    stores = {id(store): store for store in map(_store_of, connections.buses) if store is not None}
    rows = [row for found in await asyncio.gather(*map(from_one, stores.values())) for row in found]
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
