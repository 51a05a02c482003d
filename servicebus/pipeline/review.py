"""Four times a second, a worker looks for lines that do not move, and makes room if they crowd others out."""

import asyncio
from collections.abc import Callable, Iterator
from typing import NoReturn

from servicebus.logs import get_logger
from servicebus.pipeline.admission import Admission, PoolLine
from servicebus.pipeline.lines import REVIEW_SECONDS, Line
from servicebus.telemetry.stalls import Stall

log = get_logger(__name__)

# RabbitMQ takes back all that a consumer holds once one message has been held for half an hour.
_LONGEST_HOLD = 10 * 60 / REVIEW_SECONDS


class Reviewer:
    def __init__(self, admission: Admission, in_hand: Callable[[], int], *, handlers: int) -> None:
        self._admission = admission
        self._in_hand = in_hand
        self._slots = admission.slots.size
        self._shares_pools = handlers > 1

    async def repeat(self) -> NoReturn:
        while True:
            await asyncio.sleep(REVIEW_SECONDS)
            self.review()

    def review(self) -> None:
        admission = self._admission
        admission.reviews += 1
        # Pools come first, since a saga is not to blame while it waits in a line that moves.
        in_pools, lanes = list(self._pool_lines()), list(self._lanes())
        for line in (*in_pools, *lanes):
            line.review()
        for pool in admission.pools:
            pool.hand_out()
        # A lone handler keeps nobody else from its pools.
        lines = [*in_pools, *lanes] if self._shares_pools else lanes
        self._make_room([line for line in lines if line.stuck], keep=self._slots // 16)
        # A slow line keeps enough to stay busy between the returns of what was put off.
        self._make_room([line for line in lines if line.slow and not line.stuck], keep=self._slots // 2)
        for line in (*in_pools, *lanes):
            must_empty = line.idle > _LONGEST_HOLD or (line.stuck and line.blocks_others())
            if must_empty and line.limit != 0 and line.waiters():
                _shorten(line, 0)

    def _make_room(self, lines: list[Line], keep: int) -> None:
        taken = sum(line.slots_held() for line in lines)
        crowded = self._in_hand() >= self._slots and taken >= max(self._slots // 4, keep + 1)
        held = [line for line in lines if line.limit is not None or line.waiters()]
        for line in held:
            if (crowded or line.limit is not None) and line.idle <= _LONGEST_HOLD:
                _shorten(line, keep // len(held))

    def stalls(self) -> Iterator[Stall]:
        for line in self._lanes():
            if line.stuck:
                yield _stall_of_work(line)
        for pool in self._admission.pools:
            stuck = [line for line in pool.lines.values() if line.stuck]
            if pool in (self._admission.slots, self._admission.timeout_slots):
                yield from (_stall_of_work(line) for line in stuck if line.running and not line.ordered)
            waiting = [line for line in stuck if line.waiting or line.limit is not None]
            if waiting and pool.in_use >= pool.size:
                holder = max(pool.lines.values(), key=lambda line: line.running)
                detail = (
                    f"All {pool.size} {pool.name} are in use, {holder.running} of them by {holder.name}. "
                    "Find what that handler waits for, and give its calls a timeout."
                )
                yield Stall("pool", pool.name, max(line.idle for line in waiting) * REVIEW_SECONDS, detail)

    def _pool_lines(self) -> Iterator[PoolLine]:
        return (line for pool in self._admission.pools for line in pool.lines.values())

    def _lanes(self) -> Iterator[Line]:
        return (line for lanes in self._admission.lanes for line in lanes())


def _shorten(line: Line, limit: int) -> None:
    if line.limit is None:
        log.warning(
            "Putting messages off, so that others can run",
            waiting_for=line.describe(),
            because="it makes no progress" if line.stuck else "it is slow",
        )
    line.shorten(limit)


def _stall_of_work(line: Line) -> Stall:
    what = f"the handler {line.name}" if isinstance(line, PoolLine) else line.describe()
    detail = f"No message has succeeded for {what}. Find what it waits for, or give the handler a timeout=."
    return Stall("work", line.name, line.idle * REVIEW_SECONDS, detail, getattr(line, "key", None))
