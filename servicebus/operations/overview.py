"""How the queues and the sagas stand. A part that cannot be read says why, and the rest still shows."""

import asyncio
from collections.abc import Awaitable
from datetime import datetime, timedelta
from typing import Final, Literal, NamedTuple

import msgspec

from servicebus.bus import Bus, view_of
from servicebus.formats.timers import PREFIXES, timer_queue
from servicebus.operations.connections import Connections
from servicebus.operations.definitions import RegisteredSaga, StyleName
from servicebus.operations.readings import problem_of
from servicebus.operations.sagas import listing_of
from servicebus.operations.search import Search, Summary, search, searching
from servicebus.ports.clock import to_millis
from servicebus.ports.store import ITimeoutForecast
from servicebus.ports.transport import Broker, broker_of
from servicebus.workflows import Status

_WAITING_SHOWN: Final = 20


class QueueFigures(msgspec.Struct):
    """`depth` counts the messages that wait: not those in a worker's hands, nor delayed ones."""

    name: str
    role: Literal["endpoint", "poison"]
    depth: int | None
    problem: str | None


class SagaFigures(msgspec.Struct):
    """The counts are of the records that are kept. `unsent_effects` are not recorded as sent, but may be."""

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


class TimerSource(NamedTuple):
    """One kind of an endpoint's timers, in one store."""

    endpoint: str
    kind: str
    store: object
    timeouts: ITimeoutForecast

    @property
    def queue(self) -> str:
        return timer_queue(self.kind, self.endpoint)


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
        *(_noting(it, bus.transport, _read_queue(connections, bus, it)) for bus, it in queues.values()),
        *(_noting(it, saga.store, _read_saga(connections, saga, it, now)) for saga, it in sagas),
        *(_read_timers(connections, bus, it, now) for bus, it in timers),
        *(_noting(waiting, it.store, _read_waiting(connections, it, waiting)) for it, _ in sagas),
    )
    manual = (Status.MANUAL_INTERVENTION, f"{Status.MANUAL_INTERVENTION}:paused")
    waiting.count = sum(it.by_status.get(status, 0) for _, it in sagas for status in manual)
    waiting.items = sorted(waiting.items, key=lambda it: it.created_at or now, reverse=True)[:_WAITING_SHOWN]
    return Overview(
        now, [it for _, it in queues.values()], [it for _, it in sagas], [it for _, it in timers], waiting
    )


async def _noting(
    part: QueueFigures | SagaFigures | TimerFigures | Waiting, server: object, read: Awaitable[None]
) -> None:
    part.problem = await problem_of(server, read) or part.problem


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


def timer_sources(bus: Bus) -> list[TimerSource]:
    adapters = view_of(bus).adapters()
    used: list[object] = [storage.timeouts for storage in adapters.storages.values()]
    owners = [(store, getattr(store, "timeouts", store)) for store in adapters.openable]
    return [
        TimerSource(bus.name, kind, store, timeouts)
        for kind in _timer_kinds_of(bus)
        for store, timeouts in owners
        if isinstance(timeouts, ITimeoutForecast) and timeouts in used
    ]


async def _read_timers(connections: Connections, bus: Bus, it: TimerFigures, now: datetime) -> None:
    due: list[datetime | None] = []

    async def read(source: TimerSource) -> None:
        async with connections.opened(source.store):
            due.append(await source.timeouts.next_due(source.queue))

    sources = [source for source in timer_sources(bus) if source.kind == it.kind]
    await asyncio.gather(*(_noting(it, source.store, read(source)) for source in sources))
    if due and not it.problem:
        it.next_due_at = min(filter(None, due), default=None)
        it.overdue_seconds = max((now - (it.next_due_at or now)).total_seconds(), 0.0)


async def _read_waiting(connections: Connections, saga: RegisteredSaga, it: Waiting) -> None:
    if saga.style.plans:
        wanted = Search(saga=saga.data_type, status=Status.MANUAL_INTERVENTION.value)
        found = await search(connections, wanted, limit=_WAITING_SHOWN)
        it.items += found.items
