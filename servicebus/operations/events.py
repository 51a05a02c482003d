"""What happens to sagas, found by looking at their stores. Workers know nothing of it.

One poll serves all subscribers, and runs only while there are some. It sees the newest sagas of each type,
the newest open ones, and the keys that subscribers name. A history fills in what came between two looks.
"""

import asyncio
import contextvars
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from typing import Final, Literal, NamedTuple, TypeAlias

import msgspec

from servicebus.engine.history import History
from servicebus.errors import ServiceBusError, StoredFormatError
from servicebus.formats import record
from servicebus.logs import get_logger
from servicebus.operations.connections import Connections
from servicebus.operations.definitions import RegisteredSaga
from servicebus.operations.keys import row_of
from servicebus.operations.search import searching
from servicebus.ports.clock import from_millis, to_millis
from servicebus.ports.store import ListedSaga

log = get_logger(__name__)

POLL_SECONDS = 1.0
WINDOW = 200
_REMEMBERED: Final = 10_000
_BACKLOG: Final = 5000
_ENTRIES_READ: Final = 100

Name: TypeAlias = Literal[
    "saga:started",
    "saga:message_received",
    "saga:state_changed",
    "saga:completed",
    "saga:failed",
    "saga:compensating",
    "heartbeat",
    "gap",
]


class Event(msgspec.Struct, frozen=True):
    """`gap` says that events were missed: read the lists again."""

    event: Name
    at: datetime
    saga: str | None = None
    key: str | None = None
    status: str | None = None
    version: int | None = None
    message_type: str | None = None


@dataclass(eq=False, slots=True)
class Subscriber:
    saga: str | None
    key: str | None
    events: asyncio.Queue[Event | None] = field(default_factory=asyncio.Queue)

    def offer(self, event: Event) -> None:
        if self.saga not in (None, event.saga) or (event.key and self.key not in (None, event.key)):
            return
        if self.events.qsize() < _BACKLOG:
            self.events.put_nowait(event)
        elif self.events.qsize() == _BACKLOG:
            self.events.put_nowait(Event("gap", event.at))


class Feed:
    def __init__(self, connections: Connections) -> None:
        self._connections = connections
        self._subscribers: set[Subscriber] = set()
        self._polls: list[asyncio.Task[None]] = []

    async def events(
        self, saga: str | None, key: str | None, heartbeat: float
    ) -> AsyncGenerator[Event, None]:
        """Give a heartbeat at once and every `heartbeat` seconds, and all that happens after the first."""
        subscriber, clock, loop = Subscriber(saga, key), self._connections.clock, asyncio.get_running_loop()
        if not self._subscribers:
            # A task for each type, so that one store's outage does not hold up the others.
            watches = [_Watch(it, to_millis(clock.now())) for it in self._connections.catalog]
            self._polls = [
                asyncio.create_task(self._poll(it), context=contextvars.Context()) for it in watches
            ]
        self._subscribers.add(subscriber)
        try:
            while True:
                yield Event("heartbeat", clock.now())
                next_beat = loop.time() + heartbeat
                while loop.time() < next_beat:
                    try:
                        async with asyncio.timeout_at(next_beat):
                            event = await subscriber.events.get()
                    except TimeoutError:
                        break
                    if event is None:
                        return
                    yield event
        finally:
            self._subscribers.remove(subscriber)
            if not self._subscribers:
                for poll in self._polls:
                    poll.cancel()

    def close(self) -> None:
        """End every subscription."""
        for subscriber in self._subscribers:
            subscriber.events.put_nowait(None)

    async def _poll(self, watch: "_Watch") -> None:
        data_type, failing = watch.saga.data_type, False
        while True:
            try:
                if listening := [it for it in self._subscribers if it.saga in (None, data_type)]:
                    async with self._connections.opened(watch.saga.store):
                        async for event in watch.look({it.key for it in listening if it.key}):
                            self._tell(event)
                else:
                    watch = _Watch(watch.saga, to_millis(self._connections.clock.now()))
                failing = False
            except Exception as error:
                if not failing:
                    unexpected = not isinstance(error, ServiceBusError)
                    log.warning("Cannot watch sagas", saga=data_type, error=str(error), exc_info=unexpected)
                    self._tell(Event("gap", self._connections.clock.now(), data_type))
                failing = True
            await asyncio.sleep(POLL_SECONDS)

    def _tell(self, event: Event) -> None:
        for subscriber in self._subscribers:
            subscriber.offer(event)


class _Seen(NamedTuple):
    instance: str
    version: int
    status: str
    at: int


class _Watch:
    def __init__(self, saga: RegisteredSaga, since: int) -> None:
        self.saga = saga
        self._since = since
        """Of a saga that is not remembered, only what happened from then on is news."""
        self._seen: dict[str, _Seen] = {}
        self._open: set[str] = set()

    async def look(self, named: set[str]) -> AsyncIterator[Event]:
        store, data_type = searching(self.saga.store), self.saga.data_type
        newest = await store.newest_sagas(data_type, limit=WINDOW)
        rows = {row.key.correlation_id: row for row in newest}
        if len(newest) == WINDOW:
            oldest = record.created_at(newest[-1].data) or 0
            if oldest >= self._since and newest[-1].key.correlation_id not in self._seen:
                yield Event("gap", from_millis(oldest), data_type)
            statuses = self.saga.definition.style.open_statuses
            for row in await store.newest_sagas(data_type, statuses=statuses, limit=WINDOW):
                rows[row.key.correlation_id] = row
        in_view = named | rows.keys()
        # Those that were open and have left the view have, as a rule, just ended.
        others = list((named | self._open) - rows.keys())
        for key, found in zip(
            others, await asyncio.gather(*(row_of(self.saga, it) for it in others)), strict=True
        ):
            if found is not None:
                rows[key] = found
            elif key in self._open and (seen := self._seen.pop(key, None)):
                yield Event("saga:completed", from_millis(seen.at), data_type, key)
        for row in reversed(rows.values()):
            with suppress(StoredFormatError):
                for event in await self._news(row):
                    yield event
        open_statuses = self.saga.definition.style.open_statuses
        self._open = {key for key in in_view if key in self._seen and self._seen[key].status in open_statuses}
        while len(self._seen) > _REMEMBERED:
            self._since = max(self._since, self._seen.pop(next(iter(self._seen))).at + 1)

    async def _news(self, row: ListedSaga) -> list[Event]:
        data_type, key = row.key
        fields, bookkeeping = record.split(data_type, row.data)
        if bookkeeping is None:
            return []
        seen, now = (
            self._seen.get(key),
            _Seen(bookkeeping.instance, bookkeeping.revision, bookkeeping.status, bookkeeping.updated_at),
        )
        if seen is not None and seen.instance != now.instance:
            seen = None
        events: list[Event] = []
        if now.version > seen.version if seen else now.at >= self._since:
            last = min(now.version - (seen.version if seen else 0), _ENTRIES_READ)
            entries = await History(self.saga.store, data_type).read(key, fields, bookkeeping, last)
            steps = [
                _Step(it.version, it.at, it.status, it.message_type, it.changes != [], it.version == 1)
                for it in entries
                if it.instance == now.instance
                and (it.version > seen.version if seen else to_millis(it.at) >= self._since)
            ]
            starts = seen is None and bookkeeping.created_at >= self._since
            status = seen.status if seen else None
            for step in steps or [_Step(now.version, from_millis(now.at), now.status, None, True, starts)]:
                events += (
                    Event(name, step.at, data_type, key, step.status, step.version, step.message_type)
                    for name in self._names(step, status)
                )
                status = step.status
        self._seen.pop(key, None)
        self._seen[key] = now
        return events

    def _names(self, step: "_Step", status_before: str | None) -> Iterator[Name]:
        if step.starts:
            yield "saga:started"
        yield "saga:message_received"
        if step.changes_state or step.status != status_before:
            yield "saga:state_changed"
        if step.status == status_before:
            return
        if step.status == "compensating":
            yield "saga:compensating"
        elif step.status not in (*self.saga.definition.style.open_statuses, record.ERASED):
            yield "saga:completed" if step.status == "completed" else "saga:failed"


class _Step(NamedTuple):
    version: int
    at: datetime
    status: str
    message_type: str | None
    changes_state: bool
    starts: bool
