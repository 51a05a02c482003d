"""An endpoint's health: ServiceConnect's three checks, under their names, and the user's."""

import asyncio
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import timedelta
from typing import Final

from servicebus.endpoint.registry import Registry
from servicebus.endpoint.shared import SharedSession
from servicebus.endpoint.worker import Worker
from servicebus.errors import ConfigurationError, QueueNotFoundError
from servicebus.messages.checks import check_name
from servicebus.messages.outgoing import wire_time
from servicebus.pipeline.functions import annotations_of, is_async, name_of
from servicebus.telemetry.health import Check, CheckRunner, Health
from servicebus.telemetry.tally import plain
from servicebus.timers.clock import CheckedClock

IDLE_AFTER: Final = timedelta(seconds=5)

_PRODUCER, _CONSUMER, _BUSY = "producerConnectivity", "consumerConnectivity", "consumerBusy"


class Checkup:
    def __init__(self, registry: Registry, shared: SharedSession, workers: list[Worker]) -> None:
        self.own: dict[str, Check] = {}
        self.meant_to_consume = False
        """A process that only sends is not unhealthy for it."""
        self._registry = registry
        self._shared = shared
        self._workers = workers
        self._runner = CheckRunner()

    def add(self, check: Check) -> None:
        name = check_name("A health check's name", name_of(check))
        if not is_async(check):
            raise ConfigurationError(
                f"The health check {name} must be able to time out. Make it an `async def`, "
                "and put blocking work in asyncio.to_thread."
            )
        annotations_of(check, name, ())
        if name in self.own or name in (_PRODUCER, _CONSUMER, _BUSY):
            raise ConfigurationError(f"There is a health check called {name} already. Rename the function.")
        self.own[name] = check

    async def everything(self, idle_after: timedelta) -> dict[str, Health]:
        producer, own = await asyncio.gather(self.run({_PRODUCER: self._producer}), self.run(self.own))
        return producer | self.of_consumer(idle_after) | own

    async def run(self, checks: Mapping[str, Check]) -> dict[str, Health]:
        """Run checks where they can use the worker's resources."""
        context = self._workers[0].runtime.context.copy() if self._workers else None
        return await asyncio.create_task(self._runner.run(checks), context=context)

    def of_consumer(self, idle_after: timedelta = IDLE_AFTER) -> dict[str, Health]:
        if not self.meant_to_consume:
            return {}
        troubles = {name: health for worker in self._workers for name, health in _troubles(worker)}
        if not self._workers or not all(worker.consuming for worker in self._workers):
            return dict.fromkeys((_CONSUMER, _BUSY), Health("unhealthy", "It is not consuming.")) | troubles
        last = max(worker.receiver.last_consumed_at or 0.0 for worker in self._workers)
        return {_CONSUMER: Health("healthy"), _BUSY: _busy(last, idle_after)} | troubles

    async def _producer(self) -> Health:
        # Connections mend themselves in the background, so only a round trip tells.
        with suppress(QueueNotFoundError):
            await self._shared.get().connection.depth(self._registry.name)
        return Health("healthy")


def _troubles(worker: Worker) -> Iterator[tuple[str, Health]]:
    """The checks that are listed only while something is wrong."""
    outages, clock = worker.session.outages, worker.session.adapters.clock
    if outages.ongoing:
        yield "serverOutage", Health("unhealthy", plain(outages.cause or "A server is not answering.", 1024))
    if isinstance(clock, CheckedClock) and clock.complaint is not None:
        yield "clockSkew", Health("unhealthy" if clock.far_off else "degraded", clock.complaint)
    if (stalled := worker.watchdog.health) is not None:
        yield "stalled", stalled
    if worker.holds is not None:
        yield from worker.holds.health()
    if worker.schedules is not None and (paused := worker.schedules.health()) is not None:
        yield "schedulesPaused", paused


def _busy(last: float, idle_after: timedelta) -> Health:
    if not last:
        return Health("healthy", "No message has come yet.")
    age = max(time.time() - last, 0.0)
    data = {"lastConsumedAt": wire_time(int(last * 1000)), "ageMs": int(age * 1000)}
    if age > idle_after.total_seconds():
        return Health("degraded", "No message has come lately.", data)
    return Health("healthy", data=data)
