"""How the queues and the sagas stand. A part that cannot be read says why, and the rest still shows."""

import asyncio
import time
from collections.abc import Awaitable
from datetime import datetime, timedelta
from typing import Final, Literal

import msgspec

from servicebus.bus import Bus, view_of
from servicebus.drivers.urls import redact
from servicebus.errors import ServiceBusError
from servicebus.formats.timers import PREFIXES, timer_queue
from servicebus.operations.connections import Connections
from servicebus.operations.definitions import RegisteredSaga, StyleName
from servicebus.operations.sagas import listing_of
from servicebus.operations.search import Search, Summary, search, searching
from servicebus.ports.clock import to_millis
from servicebus.ports.store import ITimeoutForecast
from servicebus.ports.transport import Broker, broker_of
from servicebus.workflows import Status

_PATIENCE_SECONDS: Final = 5
_WAITING_SHOWN: Final = 20
_SLOW_SECONDS: Final = 0.1
_REST: Final = 10


class QueueFigures(msgspec.Struct):
    """`depth` counts the messages that wait: not those in a worker's hands, nor delayed ones."""

    name: str
    role: Literal["endpoint", "poison"]
    depth: int | None
    problem: str | None


class SagaFigures(msgspec.Struct):
    """The counts are of the records that are still kept."""

    saga: str
    endpoint: str
    style: StyleName
    by_status: dict[str, int]
    open: int | None = None
    started_last_minute: int | None = None
    started_last_hour: int | None = None
    unsent_effects: int | None = None
    oldest_unsent_at: datetime | None = None
    problem: str | None = None


class TimerFigures(msgspec.Struct):
    """`overdue_seconds` is how long the earliest has been due with no worker taking it."""

    endpoint: str
    kind: str
    next_due_at: datetime | None = None
    overdue_seconds: float | None = None
    problem: str | None = None


class Waiting(msgspec.Struct):
    """Workflows that wait for a person: how many, and the newest."""

    count: int
    items: list[Summary]
    problem: str | None = None


class Overview(msgspec.Struct, frozen=True):
    at: datetime
    queues: list[QueueFigures]
    sagas: list[SagaFigures]
    timeouts: list[TimerFigures]
    waiting: Waiting


class Overviews:
    """Counting a large store takes time from the workers, so an answer that was slow is used again."""

    def __init__(self, connections: Connections) -> None:
        self._connections = connections
        self._counting = asyncio.Lock()
        self._counted: Overview | None = None
        self._counted_until = 0.0

    async def latest(self) -> Overview:
        async with self._counting:
            if self._counted is None or time.monotonic() >= self._counted_until:
                began = time.monotonic()
                self._counted = await overview(self._connections)
                took = (now := time.monotonic()) - began
                self._counted_until = now + (min(_REST * took, 10) if took > _SLOW_SECONDS else 0)
            return self._counted


async def overview(connections: Connections) -> Overview:
    now = connections.clock.now()
    queues: dict[tuple[Broker, str], tuple[Bus, QueueFigures]] = {}
    for bus in connections.buses:
        queues[broker_of(bus.transport), bus.name] = bus, QueueFigures(bus.name, "endpoint", None, None)
    for bus in connections.buses:
        poison = QueueFigures(bus.error_queue, "poison", None, None)
        queues[broker_of(bus.transport), bus.error_queue] = bus, poison
    sagas = [(it, SagaFigures(it.data_type, it.bus.name, it.style_name, {})) for it in connections.catalog]
    timers = [
        (bus, TimerFigures(bus.name, kind)) for bus in connections.buses for kind in _timer_kinds_of(bus)
    ]
    waiting = Waiting(0, [])
    await asyncio.gather(
        *(_noting(it, _read_queue(connections, bus, it)) for bus, it in queues.values()),
        *(_noting(it, _read_saga(connections, saga, it, now)) for saga, it in sagas),
        *(_noting(it, _read_timers(connections, bus, it, now)) for bus, it in timers),
        *(_noting(waiting, _read_waiting(connections, it, waiting)) for it, _ in sagas),
    )
    manual = (Status.MANUAL_INTERVENTION, f"{Status.MANUAL_INTERVENTION}:paused")
    waiting.count = sum(it.by_status.get(status, 0) for _, it in sagas for status in manual)
    waiting.items = sorted(waiting.items, key=lambda it: it.created_at or now, reverse=True)[:_WAITING_SHOWN]
    return Overview(
        now, [it for _, it in queues.values()], [it for _, it in sagas], [it for _, it in timers], waiting
    )


async def _noting(part: QueueFigures | SagaFigures | TimerFigures | Waiting, read: Awaitable[None]) -> None:
    try:
        await asyncio.wait_for(read, _PATIENCE_SECONDS)
    except ServiceBusError as error:
        part.problem = redact(str(error))
    except TimeoutError:
        part.problem = f"Its server did not answer within {_PATIENCE_SECONDS} seconds. Check that it is up."


async def _read_queue(connections: Connections, bus: Bus, it: QueueFigures) -> None:
    async with connections.connection(bus) as connection:
        it.depth = await connection.depth(it.name)


async def _read_saga(connections: Connections, saga: RegisteredSaga, it: SagaFigures, now: datetime) -> None:
    async with connections.opened(saga.store) as store:
        it.by_status = await listing_of(store).count_by_status(it.saga)
        it.open = sum(it.by_status.get(status, 0) for status in saga.definition.style.open_statuses)
        backlog = await listing_of(store).backlog(it.saga)
        it.unsent_effects, it.oldest_unsent_at = backlog.effects, backlog.oldest
        started = searching(store).count_started
        it.started_last_minute = await started(it.saga, to_millis(now - timedelta(minutes=1)))
        it.started_last_hour = await started(it.saga, to_millis(now - timedelta(hours=1)))


def _timer_kinds_of(bus: Bus) -> list[str]:
    return [kind for kind in PREFIXES if any(kind in saga.timer_effects for saga in view_of(bus).sagas)]


async def _read_timers(connections: Connections, bus: Bus, it: TimerFigures, now: datetime) -> None:
    adapters = view_of(bus).adapters()
    due: list[datetime | None] = []
    used = [storage.timeouts for storage in adapters.storages.values()]
    for owner in adapters.openable:
        timeouts = getattr(owner, "timeouts", owner)
        if timeouts in used and isinstance(timeouts, ITimeoutForecast):
            async with connections.opened(owner):
                due.append(await timeouts.next_due(timer_queue(it.kind, bus.name)))
    if due:
        it.next_due_at = min(filter(None, due), default=None)
        it.overdue_seconds = max((now - (it.next_due_at or now)).total_seconds(), 0.0)


async def _read_waiting(connections: Connections, saga: RegisteredSaga, it: Waiting) -> None:
    if saga.style.plans:
        wanted = Search(saga=saga.data_type, status=Status.MANUAL_INTERVENTION.value)
        found = await search(connections, wanted, limit=_WAITING_SHOWN)
        it.items += found.items
