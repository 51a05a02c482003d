"""A worker's upkeep of what holds messages back: it follows the pauses, and watches the limits."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import Final
from uuid import uuid4

import msgspec

from servicebus.endpoint.intake import Intake
from servicebus.endpoint.jobs import BackgroundJob
from servicebus.endpoint.migrations import show_life
from servicebus.endpoint.session import Session
from servicebus.endpoint.tolerance import Tolerance
from servicebus.engine.paging import Pager
from servicebus.formats.record import bookkeeping_of
from servicebus.formats.waiting import TRIPPED, LimitState, WaitingList, limit_type
from servicebus.logs import get_logger
from servicebus.pipeline.gates import GateSettings
from servicebus.pipeline.pauses import described, pauses_row
from servicebus.pipeline.permits import Permits
from servicebus.pipeline.receiver import Receiver
from servicebus.pipeline.runtime import Runtime
from servicebus.pipeline.shared_store import SharedStore
from servicebus.pipeline.waiting import WaitingLists
from servicebus.ports.clock import from_millis, to_millis
from servicebus.ports.outbox import IOutbox
from servicebus.telemetry import metrics
from servicebus.telemetry.health import Health
from servicebus.telemetry.metrics import Metric
from servicebus.telemetry.recorder import Readings
from servicebus.telemetry.tally import Labels, plain
from servicebus.timers.waiting import ListTimers

log = get_logger(__name__)

_READ_SECONDS: Final = 2.0
_TRIES_BETWEEN: Final = 15
_TIDY_SECONDS: Final = (0.1, 600.0)
_NAMED: Final = 5


class Holds:
    def __init__(
        self, session: Session, store: SharedStore, runtime: Runtime, receiver: Receiver, intake: Intake
    ) -> None:
        admission = runtime.admission
        assert admission is not None
        clock, time_passes = runtime.clock, session.adapters.time_passes
        settings = GateSettings(store, clock, uuid4().hex, time_passes)
        admission.lists = WaitingLists(store, runtime.endpoint, clock)
        admission.permits = Permits(settings, runtime.outages, runtime.telemetry)
        self._session = session
        self._store = store
        self._intake = intake
        self._admission = admission
        self._limits = session.registry.limits()
        self._row = pauses_row(store, runtime.endpoint)
        self._reading = asyncio.Lock()
        self._needs_the_store = any(it is store.rows for it in session.adapters.openable)
        self._rest = 0
        self._tolerance = Tolerance(
            lambda cause: log.warning("This worker cannot read its pauses, and goes on as it is", error=cause)
        )
        self._tripped: dict[WaitingList, str] = {}
        timers = ListTimers(admission.lists, self._limits, self._read, runtime, receiver)
        self.pump = timers.pump

    def jobs(self) -> Iterator[BackgroundJob]:
        yield BackgroundJob("pauses", self._follow_and_poll, _READ_SECONDS)
        if self._limits:
            yield BackgroundJob(self.pump.kind.queue, self.pump.poll, self.pump.kind.poll_seconds)
        if any(limit.trip_after for limit in self._limits.values()):
            yield BackgroundJob("tripped limits", self._read_tripped, _READ_SECONDS)
        for name in (name for name, limit in self._limits.items() if limit.key is not None):
            yield BackgroundJob(
                f"limit:{name}", partial(self._tidy, Pager(limit_type(name)), name), *_TIDY_SECONDS
            )

    async def follow_pauses(self) -> None:
        """Read the pauses, and open or close the intake to match."""
        await self._tolerantly(self._read)
        async with self._reading:
            if self._admission.stopping:
                return
            if self._admission.pauses.whole not in self._admission.pauses.current:
                await self._intake.open()
                return
            await self._intake.pause()
            # A broker may delete a queue that nobody uses.
            await self._session.declare_for_worker()
        if self._session.adapters.time_passes:
            await self._tolerantly(partial(show_life, self._store, self._session.registry.name))

    def health(self) -> Iterator[tuple[str, Health]]:
        if pauses := self._admission.pauses.current:
            text = " ".join(map(described, list(pauses.values())[:_NAMED]))
            yield "paused", Health("degraded", plain(f"{text} End it with servicebus resume.", 2048))
        if self._tripped:
            yield (
                "limitTripped",
                Health("degraded", plain(" ".join(list(self._tripped.values())[:_NAMED]), 2048)),
            )

    async def gauges(self) -> Readings:
        endpoint, paused = self._session.registry.name, list(self._admission.pauses.current)
        readings: list[tuple[Metric, Labels, float]] = [(metrics.PAUSED, (endpoint,), float(len(paused)))]
        for name, limit in self._limits.items():
            if limit.trip_after is not None:
                counts = await self._store.rows.count_by_status(limit_type(name), [TRIPPED])
                readings.append((metrics.LIMIT_TRIPPED, (name,), sum(counts.values())))
        limits = [WaitingList("limit", name) for name, limit in self._limits.items() if limit.key is None]
        for it in (*paused, *limits):
            if (count := await count_waiting(self._store, endpoint, it)) is not None:
                readings.append((metrics.WAITING, (endpoint, it.kind, it.name), count))
        return readings

    async def _follow_and_poll(self) -> None:
        # In a harness, only this bus can change its pauses.
        if self._session.adapters.time_passes:
            await self.follow_pauses()
        if not self._limits:
            await self._tolerantly(self.pump.poll)

    async def _read(self) -> None:
        await self._session.open_shared_store()
        pauses = self._admission.pauses
        async with self._reading:
            before = set(pauses.current)
            pauses.take(await self._row.read())
        if before.difference(pauses.current):
            self.pump.expect(0)

    async def _tolerantly(self, work: Callable[[], Awaitable[None]]) -> None:
        """An endpoint that uses its store for nothing else must not stop for it."""
        if self._needs_the_store:
            await work()
        elif self._rest:
            self._rest -= 1
        elif not await self._tolerance.attempt(work):
            self._rest = _TRIES_BETWEEN

    async def _read_tripped(self) -> None:
        tripped: dict[WaitingList, str] = {}
        for name in (name for name, limit in self._limits.items() if limit.trip_after):
            tripped |= await tripped_keys(self._store, name)
        for it in tripped.keys() - self._tripped.keys():
            log.error("A limit has tripped", limit=it.name, reason=tripped[it])
        for it in self._tripped.keys() - tripped.keys():
            log.info("A limit admits messages again", limit=it.name, key=it.key)
        self._tripped = tripped

    async def _tidy(self, pager: Pager, name: str) -> bool:
        """Remove the rows of keys that are no longer in use."""
        rows, data_type, now = self._store.rows, limit_type(name), self._session.adapters.clock.now()

        async def remove(key: str) -> None:
            found = await rows.find_by_correlation_id(data_type, key)
            if found and bookkeeping_of(found.data).get("expiresAt", float("inf")) <= to_millis(now):
                await rows.delete_if_unchanged(data_type, key, found.concurrency_token)

        return await pager.work_on_page(partial(rows.find_expired, data_type, now), remove)


async def tripped_keys(store: SharedStore, name: str | None) -> dict[WaitingList, str]:
    """Describe the first keys that are tripped, of one limit or of all."""
    found, data_type = {}, None if name is None else limit_type(name)
    for row in await store.rows.list_sagas(data_type=data_type, status=TRIPPED, limit=100):
        it = WaitingList("limit", row.key.data_type.removeprefix(limit_type("")), row.key.correlation_id)
        state = msgspec.convert(row.data, LimitState)
        found[it] = (
            f"The {it.describe()} tripped at {from_millis(state.tripped_at or 0):%Y-%m-%d %H:%M:%S} UTC, and "
            f"lets only probes through. The last one failed with {state.error.rstrip('.')}."
        )
    return found


async def count_waiting(store: SharedStore, endpoint: str, waiting: WaitingList) -> int | None:
    """Only a store that has an outbox can count the rows of a timer queue."""
    outbox = getattr(store.rows, "outbox", None)
    backlog = await outbox.backlog(waiting.queue(endpoint)) if isinstance(outbox, IOutbox) else None
    return None if backlog is None else backlog.effects
