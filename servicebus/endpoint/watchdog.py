"""The watchdog shows each stall in the log, in a health check and in a gauge.

It only looks at what this process knows, so no server can hold it up. `stalls.py` has what it looks at.
"""

import asyncio
from collections.abc import Callable, Iterable
from typing import Final

from servicebus.drivers.urls import redact
from servicebus.logs import get_logger
from servicebus.telemetry import metrics
from servicebus.telemetry.health import Health
from servicebus.telemetry.recorder import Telemetry
from servicebus.telemetry.stalls import Stall
from servicebus.telemetry.tally import Series, plain

log = get_logger(__name__)

ROUND_SECONDS: Final = 5.0
STALLED_AFTER: Final = 30.0
_REMIND_SECONDS: Final = 60.0
_MOST_LISTED: Final = 10
_MOST_SAVED: Final = 50


class Watchdog:
    def __init__(self, telemetry: Telemetry) -> None:
        self.sources: list[Callable[[], Iterable[Stall]]] = []
        """Each is asked once a round, and may list stalls of any age."""
        self.gauges: list[Series] = []
        self.longest: list[Stall] = []
        """For the heartbeat. Unlike the log and the gauges, it tells the sagas of one type apart."""
        self._telemetry = telemetry
        self._stalls: dict[tuple[str, str], Stall] = {}
        """The oldest of each kind and name, longest first."""
        self._logged_at: dict[tuple[str, str], float] = {}
        # One series is there from the start, so that an operator can see that the alert has data.
        self._ever_seen: dict[tuple[str, str], None] = {("put_back", telemetry.endpoint): None}

    @property
    def health(self) -> Health | None:
        """It is never unhealthy: another worker would meet the same stall, and this one does other work."""
        if not (stalls := list(self._stalls.values())):
            return None
        worst, others = stalls[0], f" ({len(stalls) - 1} more)" if len(stalls) > 1 else ""
        return Health(
            "degraded",
            f"{worst.name} has been stalled for {worst.seconds:.0f} s{others}. {worst.detail}",
            {"stalls": [stall._asdict() for stall in stalls[:_MOST_LISTED]]},
        )

    async def look(self) -> None:
        old = [stall for source in self.sources for stall in source() if stall.seconds >= STALLED_AFTER]
        found: dict[tuple[str, str], Stall] = {}
        of_sagas: list[Stall] = []
        for stall in sorted(old, key=lambda stall: -stall.seconds):
            if (stall.kind, stall.name) not in found:
                found[stall.kind, stall.name] = _fit_to_show(stall)
            elif stall.key is not None and len(of_sagas) < _MOST_SAVED:
                of_sagas.append(_fit_to_show(stall))
        self.longest = [*found.values(), *of_sagas][:_MOST_SAVED]
        self._log(found)
        self._show(found)

    def stop(self) -> None:
        """The process may live on, and its exporter must not keep the last readings."""
        self._show({})

    def _log(self, found: dict[tuple[str, str], Stall]) -> None:
        now = asyncio.get_running_loop().time()
        for key, stall in self._stalls.items():
            if key not in found:
                del self._logged_at[key]
                log.info("No longer stalled", kind=stall.kind, stalled=stall.name, seconds=stall.seconds)
        for key, (kind, name, seconds, detail, _) in found.items():
            logged_at = self._logged_at.get(key)
            if logged_at is None or now - logged_at >= _REMIND_SECONDS:
                self._logged_at[key] = now
                event = "Stalled" if logged_at is None else "Still stalled"
                log.warning(event, kind=kind, stalled=name, seconds=seconds, detail=detail)

    def _show(self, found: dict[tuple[str, str], Stall]) -> None:
        self._stalls, telemetry = found, self._telemetry
        self._ever_seen |= dict.fromkeys(found)
        self.gauges = [
            telemetry.set(
                metrics.STALLED, found[key].seconds if key in found else 0, telemetry.endpoint, *key
            )
            for key in self._ever_seen
        ]


def _fit_to_show(it: Stall) -> Stall:
    return it._replace(name=plain(it.name), seconds=round(it.seconds), detail=plain(redact(it.detail), 1024))
