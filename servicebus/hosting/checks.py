"""The user's health checks in a worker, run in the background so that a probe never waits for one."""

import asyncio
from functools import partial

import msgspec

from servicebus.bus import Bus, view_of
from servicebus.drivers.urls import redact
from servicebus.hosting.threads import LoopThreads, running_check
from servicebus.logs import get_logger
from servicebus.telemetry.health import Check, Health, described
from servicebus.telemetry.tally import plain

_SECONDS_BETWEEN = 2.0
_MOST_DATA_BYTES = 4096

log = get_logger(__name__)


class Checks:
    def __init__(self, bus: Bus, threads: LoopThreads) -> None:
        self._threads = threads
        self._checkup = view_of(bus).checkup
        self._own = dict.fromkeys(self._checkup.own, Health("unhealthy", "It has not run yet."))

    @property
    def latest(self) -> dict[str, Health]:
        return self._checkup.of_consumer() | self._own

    async def repeat(self) -> None:
        was: dict[str, str] = {}
        checks = {name: partial(self._run, name, check) for name, check in self._checkup.own.items()}
        while checks:
            found = await self._checkup.run(checks)
            self._own = {name: _reportable(health) for name, health in found.items()}
            for name, health in self._own.items():
                if health.status != was.get(name, "healthy"):
                    tell = log.info if health.status == "healthy" else log.warning
                    tell(
                        "A health check changed", check=name, status=health.status, reason=health.description
                    )
                was[name] = health.status
            await asyncio.sleep(_SECONDS_BETWEEN)

    async def _run(self, name: str, check: Check) -> Health:
        # Each run would take one more thread, until handlers and stores had none.
        if self._threads.held_by(name):
            return Health("unhealthy", "A thread that an earlier run of the check started has not ended.")
        running_check.set(name)
        return await check()


def _reportable(health: Health) -> Health:
    """Whatever a check puts in its result must not break the worker's reports."""
    try:
        text = msgspec.json.encode(dict(health.data), enc_hook=str)
        if len(text) > _MOST_DATA_BYTES:
            raise ValueError(f"it is larger than {_MOST_DATA_BYTES} bytes")
        data = msgspec.json.decode(text)
    except BaseException as error:
        data = {"error": f"The check's data is left out. {described(error)}"}
    try:
        return Health(health.status, plain(redact(str(health.description)), 1024), data)
    except BaseException as error:
        return Health("unhealthy", described(error))
