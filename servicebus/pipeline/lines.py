"""A line is work that waits for one thing: a saga's turn, or a place in a pool.

Time is counted in reviews, not by a clock. So a worker that was frozen, or is short of CPU, blames nobody.
"""

import asyncio
import math
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from servicebus.errors import ServiceBusError
from servicebus.messages import headers as h
from servicebus.messages.envelope import Envelope

REVIEW_SECONDS = 0.25
PATIENCE = 10
"""A line is stuck after this many reviews without a success, unless its handler is known to be slow."""

SUSPECT_AT = 3
"""A message that so many crashes have interrupted is a suspect."""

_RETURNS_A_SECOND = 250
_LONGEST_FIRST_RETURN = 30


class PutOff(ServiceBusError):
    """The message cannot run now. It goes back to its queue with a delay, and spends no attempt."""

    def __init__(self, reason: str, after: timedelta) -> None:
        super().__init__(reason)
        self.after = after


@dataclass(slots=True, eq=False)
class Line:
    name: str
    ordered: bool
    """Whether its messages should stay in order. If so, they are put off only while it is stuck."""
    succeeded: bool = False
    """Its owner sets this after each success, and the next review clears it."""
    idle: int = 0
    """The reviews since its last success."""
    stuck: bool = False
    slow: bool = False
    """Whether a newcomer would wait for as long as it takes to call a line stuck."""
    limit: int | None = None
    """While this is set, a newcomer that finds so many waiting is put off."""
    _last_in_line: asyncio.Future[Any] | None = None
    _last_has_waited: int = 0
    _next_return: float = 0.0

    def waiters(self) -> list[asyncio.Future[Any]]:
        """Give the work that could be put off, oldest first. An exception in its future does that."""
        return []

    def patience(self) -> int | None:
        """Give the reviews that it may go without a success, or None while the fault is another's."""
        return PATIENCE

    def slots_held(self) -> int:
        """Count the messages in hand that would make room for others if this line moved."""
        return len(self.waiters())

    def blocks_others(self) -> bool:
        """Say whether its waiters keep places that other messages wait for, even in a worker with room."""
        return False

    def describe(self) -> str:
        return self.name

    def review(self) -> None:
        if self.succeeded:
            self.succeeded, self.stuck, self.idle = False, False, 0
        elif (patience := self.patience()) is None:
            self.stuck, self.idle = False, 0
        else:
            self.idle += 1
            self.stuck = self.stuck or self.idle >= patience
        if not self.ordered:
            self._time_the_wait()
        if not self.stuck and not self.slow:
            self.limit = None

    def _time_the_wait(self) -> None:
        if self._last_in_line is not None and not self._last_in_line.done():
            self._last_has_waited += 1
            self.slow = self.slow or self._last_has_waited >= PATIENCE
            return
        # A shortened line moves sooner, and that alone must not lift its limit.
        self.slow = self.slow and self._last_has_waited >= PATIENCE // 4
        waiters = self.waiters()
        self._last_in_line, self._last_has_waited = waiters[-1] if waiters else None, 0

    def shorten(self, limit: int) -> None:
        """Put off all but the oldest waiters, and from now on the newcomers."""
        self.limit, waiters = limit, self.waiters()
        for waiter in waiters[limit:]:
            waiter.set_exception(self.put_off())
        if self._last_in_line in waiters[limit:]:
            self._last_in_line = waiters[limit - 1] if limit else None

    def turns_away(self, envelope: Envelope, waiting: int) -> bool:
        # A suspect that waited here would keep the other suspects waiting too.
        if self.stuck and envelope.count(h.INTERRUPTION_COUNT) >= SUSPECT_AT:
            return True
        return self.limit is not None and waiting >= self.limit

    def put_off(self) -> PutOff:
        """The messages come back at a steady rate, so a backlog of any size costs the same to keep."""
        now = asyncio.get_running_loop().time()
        soonest = min(max(self.idle * REVIEW_SECONDS / 4, 1), _LONGEST_FIRST_RETURN)
        self._next_return = max(self._next_return + 1 / _RETURNS_A_SECOND, now + soonest)
        # A broker keeps whole seconds most cheaply.
        after = timedelta(seconds=math.floor(self._next_return - now + 0.001))
        return PutOff(f"It would have had to wait for {self.describe()}.", after)
