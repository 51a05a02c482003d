"""Holding this machine's clock against that of the store's server.

A clock that is ahead would fire timeouts and expire sagas early. One that is behind would save times that
make the other workers do so.
"""

import asyncio
import time
from datetime import UTC, datetime, timedelta

from servicebus.errors import UnavailableError
from servicebus.logs import get_logger
from servicebus.ports.clock import IClock, SystemClock
from servicebus.ports.diagnostics import IServerClock

log = get_logger(__name__)

_NOTICEABLE = timedelta(seconds=5)
_FAR_SECONDS = 60.0
_FAR = timedelta(seconds=_FAR_SECONDS)
COMPARE_SECONDS = 30.0
_IGNORE_JUMPS_SECONDS = 4 * COMPARE_SECONDS
"""Jumps are ignored for so long after a comparison. A process that only sends may never make another."""


class CheckedClock(SystemClock):
    """The machine's time, or the server's while the two are far apart."""

    def __init__(self, server: IServerClock) -> None:
        self.far_off = False
        self.complaint: str | None = None
        self._server = server
        self._ahead = timedelta(0)
        self._compared_at = datetime.min.replace(tzinfo=UTC)
        self._steady_at = time.monotonic() - _IGNORE_JUMPS_SECONDS  # No comparison is recent yet.
        self.comparing = asyncio.Lock()

    def now(self) -> datetime:
        now, passed = datetime.now(UTC), time.monotonic() - self._steady_at
        # A saga that is saved with a time far in the past would expire at once.
        if passed < _IGNORE_JUMPS_SECONDS and abs(jump := self._jump(now, passed)) > _FAR_SECONDS:
            now -= timedelta(seconds=jump)
        return now - self._ahead if self.far_off else now

    def _jump(self, now: datetime, passed: float) -> float:
        """Give the seconds that the clock has jumped, if `passed` truly went by since the last comparison."""
        return (now - self._compared_at).total_seconds() - passed

    @property
    def stale(self) -> bool:
        """Whether to compare again. A far jump of this clock, in either direction, makes it so at once."""
        return abs(datetime.now(UTC) - self._compared_at) > _FAR

    async def compare(self) -> None:
        """Ask the server. In its outage the last answer stands, unless the clock has jumped since."""
        asked_at, steady_at = datetime.now(UTC), time.monotonic()
        try:
            theirs = await self._server._server_time() or asked_at
        except UnavailableError:
            if abs(self._jump(asked_at, steady_at - self._steady_at)) > _NOTICEABLE.total_seconds():
                raise
        else:
            # The server read its clock at some moment of the round trip, so take the kindest.
            answered_at = asked_at + timedelta(seconds=time.monotonic() - steady_at)
            self._note(min(max(theirs, asked_at), answered_at) - theirs)
        self._compared_at, self._steady_at = asked_at, steady_at

    def _note(self, ahead: timedelta) -> None:
        was = (self.complaint is None, self.far_off)
        self._ahead, self.far_off, self.complaint = ahead, abs(ahead) > _FAR, None
        if abs(ahead) > _NOTICEABLE:
            side = "ahead of" if ahead > timedelta(0) else "behind"
            harm = (
                "It fires no timeouts and expires no sagas" if self.far_off else "Timeouts may be as far off"
            )
            self.complaint = (
                f"This machine's clock is {abs(ahead).total_seconds():,.0f} s {side} that of the store's "
                f"server. {harm} until the two agree. Synchronise both, as with NTP."
            )
        if self.complaint is not None and (self.far_off or was != (False, False)):
            log.warning("The clock is off", reason=self.complaint)
        elif self.complaint is None and not was[0]:
            log.info("The clock agrees with the store's again")


async def clock_is_right(clock: IClock) -> bool:
    """Ask just before reading the time. A clock that the user passed in is always taken to be right."""
    if not isinstance(clock, CheckedClock):
        return True
    while clock.stale:
        async with clock.comparing:
            if clock.stale:
                await clock.compare()
    return not clock.far_off
