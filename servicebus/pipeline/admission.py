"""Admission is the one place that tells a message "not now".

- A message waits in a line: for its saga, or for a place in a pool of slots, threads or transactions.
- Waiting costs a slot. So when the worker is full, the waiters of lines that do not move are put off: each
  goes back to its queue as a delayed copy, and spends no attempt. `review.py` decides which.
- A line that makes progress is left alone if its order matters.
- The worker takes a few more messages than it may run, and has a few spare threads. It lends those only
  while a handler is stuck, so that one which hangs in every place does not stop the others.
- A limit or a pause holds over all workers, so what they keep back waits in the store. See `waiting.py`.
- A stop begins no new work.
"""

import asyncio
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Hashable, Iterable
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, Self
from weakref import WeakSet

from servicebus.messages import headers as h
from servicebus.pipeline.incoming import Handled, Incoming, Proceed, Received
from servicebus.pipeline.limit import Limit
from servicebus.pipeline.lines import PATIENCE, Line, PutOff
from servicebus.pipeline.pauses import Pauses
from servicebus.pipeline.permits import PermitNeeded, Permits
from servicebus.pipeline.suspects import Suspects
from servicebus.pipeline.waiting import WaitingLists

_LONGEST_USUAL = 80


class Admission:
    def __init__(self, suspects: Suspects, concurrency: int, threads: int) -> None:
        self.suspects = suspects
        self.pauses = Pauses(suspects.endpoint)
        self.lists: WaitingLists | None = None
        self.permits: Permits | None = None
        """An endpoint that has a shared store has these two."""
        self.reviews = 0
        self.stopping = False
        self.closed = False
        self.pools: WeakSet[Pool] = WeakSet()
        self.lanes: list[Callable[[], Iterable[Line]]] = []
        """Each gives the lines of one type of saga."""
        # A handler borrows at most half of the spares, so it takes two to outlast a second one that hangs.
        spare = 0 if concurrency == 1 else max(concurrency // 8, 2)
        self.slots = Pool(self, "slots", concurrency, spare=spare)
        # Timeouts come from the store and not from the queue, so neither should starve the other.
        self.timeout_slots = Pool(self, "timeout slots", concurrency, spare=spare)
        # One thread is a promise that no two `def` handlers overlap, and that they run in order.
        spare = 0 if threads == 1 else max(threads // 4, 1)
        self.threads = Pool(self, "threads", threads, spare=spare, ordered=threads == 1)
        self._transactions: dict[int, Pool] = {}

    def admit(self, proceed: Proceed, message: Received) -> Awaitable[Handled]:
        """This is the first step of the pipeline."""
        paused = self.pauses.current and h.UNDELIVERED not in message.envelope.headers
        if paused and (wait := self.pauses.of_message(message.envelope.type_name or "")) is not None:
            raise wait
        interrupted = message.delivery.redelivered or h.INTERRUPTION_COUNT in message.envelope.headers
        if interrupted or message.suspect or self.suspects.isolating:
            return self.suspects.admit(proceed, message)
        return proceed(message)

    def slot(self, handler: str, incoming: Incoming, identity: Hashable = None) -> "Place":
        is_timeout = h.SAGA_TIMEOUT in incoming.envelope.headers
        return Place(self.timeout_slots if is_timeout else self.slots, handler, incoming, identity)

    def permit(
        self, limit: Limit | None, message: object, incoming: Incoming, place: "Place | None"
    ) -> AbstractAsyncContextManager[None]:
        """Entering it may raise `MustWait`. A `def` handler gives its `place` among the threads."""
        if limit is None or incoming.has_permit:
            return nullcontext()
        assert self.permits is not None
        permit = self.permits.permit(
            limit, message, incoming.envelope, lambda: place.thread if place else None
        )
        if incoming.transaction is not None:
            raise PermitNeeded(permit)
        return permit

    def transaction(self, store: object, handler: str, incoming: Incoming) -> "Place":
        if (pool := self._transactions.get(id(store))) is None:
            size = getattr(store, "_transactions_at_once", None) or self.slots.size
            pool = self._transactions[id(store)] = Pool(self, "transactions", size)
        return Place(pool, handler, incoming)

    def stop(self) -> None:
        """Begin nothing that has had to wait for a place."""
        self.stopping = True

    def close(self) -> None:
        """Begin nothing at all. What waits goes back to its queue, for the next worker."""
        self.stopping = self.closed = True
        for pool in self.pools:
            for line in pool.lines.values():
                for waiter in line.waiters():
                    waiter.set_exception(_stopped())


class Pool:
    """A pool has a fixed number of places. Handlers take turns for those that come free.

    An `ordered` pool has one line for them all, so its places go out in the order of asking.
    """

    def __init__(
        self, admission: Admission, name: str, size: int, *, spare: int = 0, ordered: bool = False
    ) -> None:
        self.admission = admission
        self.name = name
        self.size = size
        self.spare = spare
        self.ordered = ordered
        self.in_use = 0
        self.lines: dict[Hashable, PoolLine] = {}
        self.turns: deque[PoolLine] = deque()
        """The lines that have waiters."""
        self.overruns: Counter[Hashable] = Counter()
        """For each saga or message, the threads that still run although its handler has timed out."""
        admission.pools.add(self)

    @property
    def most(self) -> int:
        return self.size + self.spare

    def hand_out(self) -> None:
        """Give each free place to the line whose turn it is."""
        passed = 0
        while passed < len(self.turns) and not self.admission.stopping:
            line = self.turns.popleft()
            while line.waiting and line.waiting[0].done():
                line.waiting.popleft()
            if line.waiting and self._has_room_for(line):
                line.waiting.popleft().set_result(None)
                line.running += 1
                self.in_use += 1
                passed = 0
            elif line.waiting:
                passed += 1
            if line.waiting:
                self.turns.append(line)

    def _has_room_for(self, line: "PoolLine") -> bool:
        if self.in_use < self.size:
            return True
        # A handler may borrow only half of what is left, in case it is the next to hang.
        if self.in_use + line.running >= self.most or (line.stuck and line.running):
            return False
        return any(other.stuck and other.running for other in self.lines.values())


@dataclass(slots=True, eq=False, kw_only=True)
class PoolLine(Line):
    """One handler's part of a pool."""

    pool: Pool
    running: int = 0
    waiting: deque[asyncio.Future[None]] = field(default_factory=deque)
    usual: float = 0.0
    """How many reviews its longer runs have lasted of late."""

    def waiters(self) -> list[asyncio.Future[Any]]:
        self.waiting = deque(waiter for waiter in self.waiting if not waiter.done())
        return list(self.waiting)

    def patience(self) -> int | None:
        return max(PATIENCE, int(3 * self.usual)) if self.running or self.waiting else None

    def slots_held(self) -> int:
        return len(self.waiters()) + self.running

    def describe(self) -> str:
        return f"one of the {self.pool.size} {self.pool.name}, to run {self.name}"


class Place:
    """`async with` waits for a place in a pool, and holds it. Entering may raise `PutOff`."""

    __slots__ = ("_began", "_handler", "_incoming", "_line", "_outer", "thread")

    def __init__(self, pool: Pool, handler: str, incoming: Incoming, identity: Hashable = None) -> None:
        """`identity` tells apart handlers that have the same name."""
        key = None if pool.ordered else identity or handler
        if (line := pool.lines.get(key)) is None:
            ordered = pool.ordered or incoming.saga is not None
            line = pool.lines[key] = PoolLine(handler, ordered, pool=pool)
        self._handler = handler
        self._line = line
        self._incoming = incoming
        self.thread: asyncio.Future[object] | None = None
        """A thread cannot be stopped, so the place stays taken until this is done."""

    async def __aenter__(self) -> Self:
        line, incoming = self._line, self._incoming
        pool = line.pool
        if pool.admission.closed:
            raise _stopped()
        if pool.overruns:
            self._check_overruns()
        self._outer, incoming.line = incoming.line, line
        if pool.in_use < pool.size and not pool.turns:
            line.running += 1
            pool.in_use += 1
        else:
            await self._wait()
        line.name = self._handler  # A shared line goes by the handler that holds it.
        self._began = pool.admission.reviews
        return self

    async def __aexit__(self, error_type: object, *_: object) -> None:
        line = self._line
        self._incoming.line = self._outer
        if error_type is None:
            line.succeeded = True
            took = line.pool.admission.reviews - self._began
            if took or line.usual:
                line.usual = min(max(took, 0.9 * line.usual), _LONGEST_USUAL)
        if self.thread is None or self.thread.done():
            self._release()
        else:
            line.pool.overruns[self._owner] += 1
            self.thread.add_done_callback(self._end_overrun)

    async def _wait(self) -> None:
        line, incoming = self._line, self._incoming
        turn: asyncio.Future[None] = asyncio.Future()
        if line not in line.pool.turns:
            line.pool.turns.append(line)
        line.waiting.append(turn)
        line.pool.hand_out()
        if not turn.done() and line.turns_away(incoming.envelope, len(line.waiting) - 1):
            line.waiting.pop().set_exception(line.put_off())
        incoming.waiting = True
        try:
            await turn
        except BaseException:
            incoming.line = self._outer
            if turn.done() and not turn.cancelled() and turn.exception() is None:
                self._release()
            raise
        finally:
            incoming.waiting = False

    def _release(self) -> None:
        pool = self._line.pool
        self._line.running -= 1
        pool.in_use -= 1
        if pool.turns:
            pool.hand_out()

    @property
    def _owner(self) -> Hashable:
        return self._incoming.saga or self._incoming.id

    def _check_overruns(self) -> None:
        """Without this, one saga that hangs and times out would take a thread with each of its messages."""
        line = self._line
        if (held := line.pool.overruns[self._owner]) < max(line.pool.size // 4, 2):
            return
        if not self._incoming.envelope.count(h.RETRY_COUNT):
            raise line.put_off()
        raise TimeoutError(
            f"{line.name} was not run again, because {held} of its runs that timed out still hold threads. "
            "Give the calls in it timeouts of their own."
        )

    def _end_overrun(self, thread: asyncio.Future[object]) -> None:
        if not thread.cancelled():
            thread.exception()  # Its message has failed already.
        self._line.pool.overruns -= Counter([self._owner])
        self._release()


def _stopped() -> PutOff:
    return PutOff("Its worker is stopping.", timedelta(0))
