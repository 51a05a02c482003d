"""A lane holds the work that waits for one saga. It is a line, so admission can put that work off."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

import msgspec

from servicebus.engine.definition import Transition
from servicebus.engine.inputs import Input, InputResult
from servicebus.engine.storage import Storage
from servicebus.pipeline.lines import PATIENCE, Line
from servicebus.pipeline.outages import Outages

# A store that pauses holds up every saga alike, and putting messages off would only cost their order.
_PATIENCE_WITH_THE_STORE = 4 * PATIENCE


class PendingInput(msgspec.Struct):
    input: Input
    conflicts_left: int
    alone: bool
    """Whether it must have a batch to itself."""
    result: asyncio.Future[InputResult] = msgspec.field(default_factory=asyncio.Future)
    lost_saves: int = 0
    in_doubt: Transition | None = None
    """The transition whose save got no answer."""
    is_call: bool = False
    """A call has begun its work, or has no queue to go back to, so it is never put off."""


@dataclass(slots=True)
class PendingJob:
    """Upkeep of one record, which should not race this process's own saves.

    It is skipped when its lane is stuck or cancelled, since it comes round again.
    """

    work: Callable[[], Awaitable[None]]
    result: asyncio.Future[InputResult] = field(default_factory=asyncio.Future)

    def skip(self) -> None:
        if not self.result.done():
            self.result.set_result(InputResult())


@dataclass(slots=True, eq=False, kw_only=True)
class Lane(Line):
    key: str
    storage: Storage
    outages: Outages
    waiting: deque[PendingInput | PendingJob] = field(default_factory=deque)
    batch: list[PendingInput] = field(default_factory=list)
    job: PendingJob | None = None
    tried: bool = False
    """Whether it has had its first batch."""
    task: asyncio.Task[None] = field(init=False)

    def describe(self) -> str:
        return f"saga {self.name} {self.key!r}"

    def patience(self) -> int | None:
        if not (self.tried or self.batch or self.job):
            return None  # It has not begun, as when it pauses before a reply.
        if (place := self._place_of_running()) is None:
            return None if self.outages.ongoing else _PATIENCE_WITH_THE_STORE
        incoming = self.batch[place].input.incoming
        assert incoming.line is not None
        if incoming.waiting:
            return PATIENCE if incoming.line.stuck else None
        return incoming.line.patience()

    def review(self) -> None:
        Line.review(self)
        if self.stuck:
            for pending in self.waiting:
                if isinstance(pending, PendingJob):
                    pending.skip()
            self._forget_answered()

    def waiters(self) -> list[asyncio.Future[Any]]:
        # An input that is decided and not yet saved may go too: its mark makes its copy a duplicate.
        # But marks go with a record that is deleted on completion.
        place = self._place_of_running()
        if self.stuck and not self.storage.deletes_on_completion:
            of_batch = self.batch[: place or 0] + self.batch[(place or 0) + 1 :]
        else:
            of_batch = [] if place is None else self.batch[place + 1 :]
        inputs = (it for it in (*of_batch, *self.waiting) if isinstance(it, PendingInput))
        return [it.result for it in inputs if not it.is_call and not it.result.done()]

    def slots_held(self) -> int:
        return len(self.waiters()) + 1  # The input that hangs holds one too.

    def blocks_others(self) -> bool:
        inputs = (it for it in (*self.batch, *self.waiting) if isinstance(it, PendingInput))
        throttles = {it.input.incoming.throttle for it in inputs if not it.result.done()}
        return any(line and (line.waiters() or line.limit is not None) for line in throttles)

    def shorten(self, limit: int) -> None:
        Line.shorten(self, limit)
        # Its order is lost, so from now on it has no right to crowd others out by being slow.
        if self.ordered:
            self.ordered, self.slow = False, True
        for pending in self.batch:
            pending.input.incoming.put_off = pending.result.done()
        self._forget_answered()

    def turns_away_input(self, input: Input) -> bool:
        in_batch = sum(not pending.result.done() for pending in self.batch[1:]) if self.limit else 0
        return self.turns_away(input.incoming.envelope, len(self.waiting) + in_batch)

    def cancel_work(self) -> None:
        for pending in (self.job, *self.batch, *self.waiting):
            if isinstance(pending, PendingJob):
                pending.skip()
            elif pending is not None:
                pending.result.cancel()

    def _place_of_running(self) -> int | None:
        """Find the input whose handler runs, or waits for a place in a pool."""
        return next((place for place, it in enumerate(self.batch) if it.input.incoming.line), None)

    def _forget_answered(self) -> None:
        self.waiting = deque(pending for pending in self.waiting if not pending.result.done())
