"""Healthy sagas that are sent in to see whether the workers serve anyone."""

import asyncio
import math
import time
from contextlib import suppress
from dataclasses import dataclass

from tests.chaos.bank import Canary
from tests.waiting import eventually

LATE = "late canaries"
BOUND = 30.0
"""Seconds from a canary's send to its event."""
FLOCK = 6
"""Several go at once, so that one stalled worker among three is likely to get one."""


@dataclass
class Flight:
    occasion: str
    sent_at: float
    delay: float = math.inf


class Canaries:
    def __init__(self, send, bound=BOUND):
        self.flights = {}
        self._send = send
        self._bound = bound

    async def release(self, occasion):
        """Send a flock, and wait until it is served or late. A send that hangs counts towards the delay."""
        flock = {f"canary-{len(self.flights) + n}": Flight(occasion, time.monotonic()) for n in range(FLOCK)}
        self.flights |= flock
        await asyncio.gather(*(self._send(Canary(name), name) for name in flock))
        with suppress(TimeoutError):
            async with asyncio.timeout(self._bound):
                await eventually(lambda: all(it.delay < math.inf for it in flock.values()), within=math.inf)

    def hear(self, name):
        flight = self.flights[name]
        flight.delay = min(flight.delay, time.monotonic() - flight.sent_at)

    def worst_delays(self):
        """For each occasion, in seconds. It is infinite if a canary was never served."""
        worst = {}
        for flight in self.flights.values():
            worst[flight.occasion] = max(worst.get(flight.occasion, 0), flight.delay)
        return worst

    def check(self):
        """What is wrong, in the form that the books' checker gives."""
        late = [
            f"{name}, sent {flight.occasion}, "
            + (f"took {flight.delay:.1f} s" if flight.delay < math.inf else "was never served")
            for name, flight in self.flights.items()
            if flight.delay > self._bound
        ]
        return {LATE: late} if late else {}
