"""Holding this machine's clock against that of the store's server.

A clock that is ahead would fire timeouts and expire sagas early. One that is behind would save times that
make the other workers do so.
"""

import asyncio
from datetime import UTC, datetime, timedelta

from servicebus.logs import get_logger
from servicebus.ports.clock import IClock, SystemClock
from servicebus.ports.examination import IServerClock

log = get_logger(__name__)

_NOTICEABLE = timedelta(seconds=5)
_FAR = timedelta(minutes=1)
# Measured on the clock under suspicion, so a jump of this much in either direction ends the trust at once.
_TRUSTED_FOR = timedelta(seconds=30)


class CheckedClock(SystemClock):
    """The machine's time, or the server's while the two are far apart."""

    def __init__(self, server: IServerClock) -> None:
        self.far_off = False
        self.complaint: str | None = None
        self._server = server
        self._ahead = timedelta(0)
        self._compared_at = datetime.min.replace(tzinfo=UTC)
        self._comparing = asyncio.Lock()

    def now(self) -> datetime:
        return datetime.now(UTC) - self._ahead if self.far_off else datetime.now(UTC)

    @property
    def stale(self) -> bool:
        return abs(datetime.now(UTC) - self._compared_at) > _TRUSTED_FOR

    async def compare(self) -> None:
        """Ask the server, unless another task just has. Raises in an outage."""
        async with self._comparing:
            while self.stale:
                asked_at = datetime.now(UTC)
                theirs = await self._server._server_time() or asked_at
                # The server read its clock at some moment of the round trip, so take the kindest.
                self._note(min(max(theirs, asked_at), datetime.now(UTC)) - theirs)
                self._compared_at = asked_at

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
    if clock.stale:
        await clock.compare()
    return not clock.far_off
