"""Time that passes only when a test says so."""

import asyncio
import heapq
from collections.abc import Callable, Sequence
from datetime import datetime, timedelta

from servicebus.patterns.requests import set_alarm
from servicebus.ports.store import ITimeoutForecast, ITimeoutLeases, ITimeoutStore, TimeoutRecord


class VirtualClock:
    def __init__(self, start: datetime) -> None:
        self.time = start
        self._alarms: list[datetime] = []
        self._stops: set[datetime] = set()
        self._deadlines: dict[Callable[[], None], datetime] = {}

    def now(self) -> datetime:
        return self.time

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(0)

    def stop_at(self, moment: datetime) -> None:
        if moment not in self._stops:
            self._stops.add(moment)
            heapq.heappush(self._alarms, moment)

    def set_alarm(self, after: timedelta, ring: Callable[[], None]) -> Callable[[], None]:
        """The alarm also rings in real time, so that a test that forgets to move the clock does not hang."""
        self._deadlines[ring] = self.time + after
        self.stop_at(self.time + after)
        cancel_real = set_alarm(after, ring)

        def cancel() -> None:
            cancel_real()
            self._deadlines.pop(ring, None)

        return cancel

    def ring_alarms(self) -> None:
        for ring in [ring for ring, due in self._deadlines.items() if due <= self.time]:
            del self._deadlines[ring]
            ring()

    @property
    def next_alarm(self) -> datetime | None:
        return min(self._deadlines.values(), default=None)

    def next_stop(self) -> datetime | None:
        while self._alarms and self._alarms[0] <= self.time:
            self._stops.remove(heapq.heappop(self._alarms))
        return self._alarms[0] if self._alarms else None


class WatchedTimeouts:
    """This tells the clock when each timeout is due, so that it is handled at its own time."""

    def __init__(self, store: ITimeoutStore, clock: VirtualClock) -> None:
        self.unwatched = store
        self._forecast = store if isinstance(store, ITimeoutForecast) else None
        self._clock = clock

    async def schedule(self, timeout: TimeoutRecord) -> None:
        await self.unwatched.schedule(timeout)
        self._clock.stop_at(timeout.due_at)

    async def claim_due(
        self, endpoint: str, now: datetime, limit: int, lease: timedelta
    ) -> Sequence[TimeoutRecord]:
        rows = await self.unwatched.claim_due(endpoint, now, limit, lease)
        # The store may have had rows before the harness began, or have been given some that were moved.
        if self._forecast is not None and (due_at := await self._forecast.next_due(endpoint)) is not None:
            self._clock.stop_at(due_at)
        return rows

    async def delete(self, timeout_id: str) -> None:
        await self.unwatched.delete(timeout_id)


class _WatchedLeases(WatchedTimeouts):
    def __init__(self, store: ITimeoutStore, leases: ITimeoutLeases, clock: VirtualClock) -> None:
        super().__init__(store, clock)
        self._leases = leases

    async def settle(self, claimed: TimeoutRecord) -> bool:
        return await self._leases.settle(claimed)

    async def release(self, claimed: TimeoutRecord, due_at: datetime, payload: str) -> bool:
        self._clock.stop_at(due_at)
        return await self._leases.release(claimed, due_at, payload)


def watched(store: ITimeoutStore, clock: VirtualClock) -> WatchedTimeouts:
    """Offer leases only if `store` has them, so that a test meets the same start-up checks."""
    if isinstance(store, ITimeoutLeases):
        return _WatchedLeases(store, store, clock)
    return WatchedTimeouts(store, clock)
