"""Time comes from a clock, which tests can replace."""

import asyncio
from datetime import UTC, datetime, timedelta
from typing import Protocol

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MILLISECOND = timedelta(milliseconds=1)
_NEVER = 253_402_300_799_999
"""This is the last millisecond that a datetime can hold."""


class IClock(Protocol):
    def now(self) -> datetime:
        """Give the time, in UTC."""

    async def sleep(self, seconds: float) -> None:
        """Pause between tries or polls."""


class SystemClock:
    def now(self) -> datetime:
        return datetime.now(UTC)

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)


def to_millis(moment: datetime) -> int:
    """Give the milliseconds since 1970, rounded down. Every stored time is in this unit."""
    return (moment - _EPOCH) // _MILLISECOND


def due_millis(moment: datetime, after: timedelta = timedelta(0)) -> int:
    """Do as `to_millis` does, rounding up so that nothing falls due early. The calendar's end is never."""
    micros = (moment - _EPOCH) // timedelta.resolution + after // timedelta.resolution
    return min(max(-(-micros // 1000), 0), _NEVER)


def from_millis(milliseconds: int) -> datetime:
    """A stored time that is out of range counts as the nearest that is not."""
    return _EPOCH + min(max(milliseconds, 0), _NEVER) * _MILLISECOND
