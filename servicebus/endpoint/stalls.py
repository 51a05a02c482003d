"""Finding stalls for the watchdog: old work in hand, overdue rows, and messages that keep being put back."""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Final, Literal

from servicebus.errors import Postpone
from servicebus.messages import headers as h
from servicebus.pipeline.incoming import FailedCopy
from servicebus.pipeline.lines import PutOff
from servicebus.pipeline.poison import reason_of
from servicebus.pipeline.retry import Retry, decide
from servicebus.pipeline.waiting import MustWait
from servicebus.ports.clock import IClock
from servicebus.ports.transport import IDelivery
from servicebus.telemetry.stalls import Stall
from servicebus.telemetry.tally import OTHER

READ_ROWS_SECONDS: Final = 10.0

_SAME_TROUBLE_SECONDS: Final = 10.0
# In an outage, a message is held for about half a minute before it is put back again.
_OVER_AFTER_SECONDS: Final = 40.0
_REMEMBERED_SECONDS: Final = 600.0
_REMEMBERED_IDS: Final = 1000
_BEHIND: Final = (
    "Rows of this timer queue are overdue. Look for work that is slow or fails, or add workers for a backlog."
)
_NOT_TAKEN: Final = (
    "Rows of this timer queue are overdue, and this code takes none of them. "
    "Deploy the timeout handler, the saga or the outbox that they are for again."
)


def _now() -> float:
    """The loop's time, since setting the machine's clock must not make a stall."""
    return asyncio.get_running_loop().time()


class OldWork:
    """A delivery's age is counted from the round that first saw it, so a message pays nothing for this."""

    def __init__(self, in_hand: Mapping[asyncio.Task[None], IDelivery], known_types: Collection[str]) -> None:
        self._in_hand = in_hand
        self._known_types = known_types
        self._seen_at: dict[asyncio.Task[None], float] = {}

    def stalls(self) -> Iterator[Stall]:
        now, seen_before = _now(), self._seen_at
        self._seen_at = {task: seen_before.get(task, now) for task in self._in_hand}
        for task, seen_at in self._seen_at.items():
            if task in seen_before:
                envelope = self._in_hand[task].envelope
                name = envelope.type_name or OTHER
                detail = (
                    f"Message {envelope.message_id!r} is still in hand. Unless it is a stream or a long "
                    "task, look for a handler that hangs, a saga with a long line or a slow server."
                )
                yield Stall("work", name if name in self._known_types else OTHER, now - seen_at, detail)


class OverdueRows:
    """One timer queue. Its store is read by a job of its own, which the watchdog does not wait for."""

    def __init__(
        self,
        queue: str,
        waiting_since: Callable[[], Awaitable[datetime | None]],
        clock: IClock,
        *,
        taken: bool,
    ) -> None:
        self.queue = queue
        self._waiting_since = waiting_since
        self._clock = clock
        self._detail = _BEHIND if taken else _NOT_TAKEN
        self._before = self._overdue = 0.0

    async def read(self) -> None:
        since = await self._waiting_since()
        overdue = 0.0 if since is None else (self._clock.now() - since).total_seconds()
        self._before, self._overdue = self._overdue, overdue

    def stalls(self) -> Iterator[Stall]:
        # One reading is not enough: a worker that has just started finds old rows, and takes them at once.
        if self._before > 0:
            yield Stall("rows", self.queue, self._overdue, self._detail)


@dataclass(slots=True)
class _Streak:
    latest: FailedCopy
    began_at: float
    seconds: float = 0.0
    back_at: float = 0.0
    """When the latest message is due to come again."""
    ids: set[int] = field(default_factory=set)


class PutBack:
    """The failures that spend no attempt, by handler. The others soon end in the poison queue."""

    def __init__(self, endpoint: str) -> None:
        self._endpoint = endpoint
        self._streaks: dict[str, _Streak] = {}
        self._long_waits: dict[str, _Streak] = {}
        self._backlogs: dict[str, _Streak] = {}

    def hear(self, failed: FailedCopy) -> None:
        name, envelope = failed.failure.handler or self._endpoint, failed.envelope
        if isinstance(error := failed.failure.error, MustWait | Postpone):
            return  # Somebody has asked for this wait.
        if isinstance(error, PutOff):
            self._hear_put_off(name, failed, error.after.total_seconds())
            return
        retry = decide(failed.retry, error, envelope, lost_saves=failed.lost_saves)
        if not isinstance(retry, Retry) or h.RETRY_COUNT in retry.counts or h.CONFLICT_COUNT in retry.counts:
            return
        now = _now()
        back_at = now + retry.delay.total_seconds()
        if waits := [it for it in (h.WAITED_FOR_SAGA, h.WAITED_FOR_HANDLER) if it in retry.counts]:
            # Many short waits are normal here, and each message says how long its own has been.
            waited, longest = envelope.count(waits[0]) / 1000, self._long_waits.get(name)
            if longest is None or waited >= longest.seconds or now > longest.back_at + _SAME_TROUBLE_SECONDS:
                self._long_waits[name] = _Streak(failed, now - waited, waited, back_at)
            return
        streak, id = self._streaks.get(name), hash(envelope.message_id)
        # Among many workers, a message comes back to this one only now and then.
        if streak is None or (now > streak.back_at + _SAME_TROUBLE_SECONDS and id not in streak.ids):
            streak = self._streaks[name] = _Streak(failed, now)
        streak.latest, streak.seconds, streak.back_at = failed, now - streak.began_at, back_at
        if len(streak.ids) < _REMEMBERED_IDS:
            streak.ids.add(id)

    def _hear_put_off(self, name: str, failed: FailedCopy, delay: float) -> None:
        """A backlog lasts until its last message is due back. No queue's depth shows it meanwhile."""
        now, backlog = _now(), self._backlogs.get(name)
        if backlog is None or now > backlog.back_at + _SAME_TROUBLE_SECONDS:
            backlog = self._backlogs[name] = _Streak(failed, now)
        backlog.latest, backlog.back_at = failed, max(backlog.back_at, now + delay)

    def stalls(self) -> Iterator[Stall]:
        now = _now()
        for name, backlog in list(self._backlogs.items()):
            if now > backlog.back_at + _SAME_TROUBLE_SECONDS:
                del self._backlogs[name]
            else:
                seconds = min(now, backlog.back_at) - backlog.began_at
                yield _put_back("put_off", name, seconds, backlog.latest)
        for streaks in (self._streaks, self._long_waits):
            for name, streak in list(streaks.items()):
                if now > streak.back_at + _REMEMBERED_SECONDS:
                    del streaks[name]
                elif now <= streak.back_at + _OVER_AFTER_SECONDS:
                    yield _put_back("put_back", name, streak.seconds, streak.latest)


def _put_back(kind: Literal["put_off", "put_back"], name: str, seconds: float, failed: FailedCopy) -> Stall:
    envelope, reason = failed.envelope, reason_of(failed.failure.error)
    detail = f"Messages keep being put back, such as {envelope.type_name} {envelope.message_id!r}. {reason}"
    # A backlog's latest message may only be waiting behind other sagas.
    return Stall(kind, name, seconds, detail, failed.failure.saga_key if kind == "put_back" else None)
