"""Keeping a number of workers running, and stopping them in good order."""

import asyncio
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from enum import StrEnum

from servicebus.errors import ConfigurationError, ServiceBusError, UnavailableError
from servicebus.hosting.channel import REPORT_SECONDS, Cause, Fault, Settings
from servicebus.hosting.child import Child, spawn
from servicebus.hosting.loading import BrokenModuleError
from servicebus.hosting.metrics import Totals
from servicebus.hosting.restarts import is_hopeless, next_delay
from servicebus.logs import get_logger
from servicebus.telemetry.health import Health
from servicebus.telemetry.tally import Series

# Beyond the bus's shutdown timeout, for acknowledgements and for closing connections and resources.
_CLOSING_SECONDS = 5.0
_REMIND_SECONDS = 60.0
_ERRORS: dict[Cause, type[ServiceBusError]] = {
    Cause.IMPORT: BrokenModuleError,
    Cause.CONFIGURATION: ConfigurationError,
    Cause.UNAVAILABLE: UnavailableError,
    Cause.UNEXPECTED: ServiceBusError,
}

log = get_logger(__name__)


class State(StrEnum):
    STARTING = "starting"
    READY = "ready"
    WAITING = "waiting"
    """For its broker or store."""
    UNHEALTHY = "unhealthy"
    """By a health check of the user's. It still consumes."""
    STUCK = "stuck"
    RESTARTING = "restarting"
    STOPPING = "stopping"


@dataclass(frozen=True, slots=True)
class WorkerStatus:
    worker: int
    pid: int | None
    state: State
    restarts: int
    checks: Mapping[str, Health]


@dataclass(slots=True)
class _Slot:
    number: int
    child: Child | None = None
    restarts: int = 0


class Supervisor:
    """A supervisor runs once. `wait` is how many seconds to allow a server that has not answered yet."""

    def __init__(
        self,
        settings: Settings,
        totals: Totals | None = None,
        *,
        wait: float = 0.0,
        stuck_after: float = 30.0,
    ) -> None:
        self._totals = totals or Totals()
        self._settings = settings
        self._wait_until = time.monotonic() + wait
        self._stuck_after = stuck_after
        self._slots = [_Slot(number) for number in range(1, settings.workers + 1)]
        self._stopping = asyncio.Event()
        self._fatal: Fault | None = None
        self.ever_ready = False
        self.drained = True
        """False if a worker had to be killed, or cut a handler's thread short as it stopped."""

    async def run(self) -> None:
        """Return once `stop` or `kill` has ended the workers. Raises if they cannot be started."""
        async with asyncio.TaskGroup() as group:
            for slot in self._slots:
                group.create_task(self._keep_filled(slot), name=f"servicebus-worker-{slot.number}")
        if self._fatal:
            raise _ERRORS[self._fatal.cause](self._fatal.text)

    def stop(self) -> None:
        """Let the workers finish what they hold."""
        self._stopping.set()

    def kill(self) -> None:
        self.stop()
        for slot in self._slots:
            if slot.child and slot.child.running:
                self.drained = False
                slot.child.kill()

    def workers(self) -> list[WorkerStatus]:
        return [
            WorkerStatus(
                slot.number,
                slot.child.pid if slot.child else None,
                self._state(slot),
                slot.restarts,
                slot.child.report.checks if slot.child and slot.child.report else {},
            )
            for slot in self._slots
        ]

    def stalled(self) -> list[Series]:
        reports = (slot.child.report for slot in self._slots if slot.child and slot.child.running)
        return [series for report in reports if report for series in report.stalled]

    def ask_for_gauges(self) -> bool:
        """Ask one worker, since they all read the same stores. Gives False if none could answer."""
        # One that waits for the broker can still read its stores, and a backlog matters most then.
        working = (State.READY, State.UNHEALTHY, State.WAITING)
        able = [slot.child for slot in self._slots if self._state(slot) in working]
        child = max(filter(None, able), key=lambda child: child.heard_at, default=None)
        if child is not None:
            child.ask_for_gauges()
        return child is not None

    def _state(self, slot: _Slot) -> State:
        child = slot.child
        if self._stopping.is_set():
            return State.STOPPING
        if child is None or not child.running:
            return State.RESTARTING if slot.restarts else State.STARTING
        if child.report is None:
            return State.STARTING
        if time.monotonic() - child.heard_at > self._stuck_after:
            return State.STUCK
        if child.report.ready:
            failing = any(check.status == "unhealthy" for check in child.report.checks.values())
            return State.UNHEALTHY if failing else State.READY
        return State.STARTING if child.ready_at is None else State.WAITING

    async def _keep_filled(self, slot: _Slot) -> None:
        delay = 0.0
        while not self._stopping.is_set():
            async with self._filled(slot) as child:
                await self._watch(slot, child)
            if self._stopping.is_set():
                return
            fault = child.report.fault if child.report else self._death_on_import(child)
            if fault and self._is_hopeless(fault):
                self._fatal = fault
                self.stop()
                return
            delay = next_delay(delay, ready_for=time.monotonic() - child.ready_at if child.ready_at else 0.0)
            slot.restarts += 1
            self._totals.count_restart()
            log.warning(
                "Worker ended; restarting",
                worker=slot.number,
                pid=child.pid,
                reason=fault.text if fault else child.ending,
                delay=delay,
            )
            with suppress(TimeoutError):
                await asyncio.wait_for(self._stopping.wait(), delay)

    @asynccontextmanager
    async def _filled(self, slot: _Slot) -> AsyncIterator[Child]:
        def on_ready(child: Child) -> None:
            self.ever_ready = True
            log.info("Worker ready", worker=slot.number, pid=child.pid, bus=self._settings.target)

        try:
            async with spawn(self._settings, on_ready, self._totals) as slot.child:
                yield slot.child
        finally:
            slot.child = None

    async def _watch(self, slot: _Slot, child: Child) -> None:
        """Wait until the worker has ended, by itself or because it was told to."""
        ended, stopping = asyncio.create_task(child.wait()), asyncio.create_task(self._stopping.wait())
        try:
            was_stuck, remind_at = False, time.monotonic() + self._stuck_after
            while not ended.done() and not stopping.done():
                stuck = self._state(slot) is State.STUCK
                if stuck and not was_stuck:
                    log.warning(
                        "Worker is stuck: something blocks its event loop", worker=slot.number, pid=child.pid
                    )
                was_stuck = stuck
                if child.ready_at is None and time.monotonic() > remind_at:
                    remind_at += _REMIND_SECONDS
                    doing = "opening its servers and resources" if child.report else "importing the bus"
                    log.warning("Worker is still starting", worker=slot.number, pid=child.pid, doing=doing)
                await asyncio.wait(
                    [ended, stopping], timeout=REPORT_SECONDS, return_when=asyncio.FIRST_COMPLETED
                )
            child.drain()
            allowed = (child.report.shutdown_seconds if child.report else 0.0) + _CLOSING_SECONDS
            await asyncio.wait([ended], timeout=allowed)
            if not ended.done():
                log.error("Worker did not stop in time; killing it", worker=slot.number, pid=child.pid)
                self.drained = False
            elif child.cut_threads_short:
                log.error("Worker cut a handler's thread short", worker=slot.number, pid=child.pid)
                self.drained = self.drained and not self._stopping.is_set()
        finally:
            ended.cancel()
            stopping.cancel()

    def _death_on_import(self, child: Child) -> Fault | None:
        # Once the code is known to import, such a death is more likely a kill from outside.
        if self.ever_ready or any(
            slot.restarts or (slot.child and slot.child.report) for slot in self._slots
        ):
            return None
        return Fault(
            Cause.IMPORT,
            f"The worker ended with {child.ending} while importing {self._settings.target}. "
            "Import that module in Python to see why.",
        )

    def _is_hopeless(self, fault: Fault) -> bool:
        return is_hopeless(
            fault.cause,
            ever_ready=self.ever_ready,
            others_ready=any(slot.child and slot.child.ready_at for slot in self._slots),
            may_wait=time.monotonic() < self._wait_until,
        )
