"""Letting messages go from their waiting lists, oldest first, as fast as their limit or pause allows.

Each list has one timer, so one worker at a time serves it. That worker handles the messages as if its queue
had delivered them. It only estimates how many may go: each still has to get its permit.
"""

import asyncio
import math
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from datetime import datetime, timedelta
from typing import Final, NamedTuple

from servicebus.errors import StoredFormatError, UnavailableError
from servicebus.formats.timers import read_payload, write_payload
from servicebus.formats.waiting import WaitingList, lists_queue, unpacked
from servicebus.logs import get_logger
from servicebus.messages.outgoing import Outgoing
from servicebus.pipeline.limit import Limit
from servicebus.pipeline.permits import Turn
from servicebus.pipeline.receiver import Receiver
from servicebus.pipeline.runtime import Runtime
from servicebus.pipeline.waiting import WaitingLists
from servicebus.ports.clock import from_millis, to_millis
from servicebus.ports.store import TimeoutRecord
from servicebus.telemetry import metrics
from servicebus.timers.due_rows import DueRow
from servicebus.timers.kinds import Claim, Reschedule, TimerKind
from servicebus.timers.pump import Pump

log = get_logger(__name__)

_STAY_SECONDS: Final = 3.0
_IDLE_SECONDS: Final = 0.5
_POLL_SECONDS: Final = 0.1
_FEW_PLACES: Final = 16
_LAST_MOMENT_MS: Final = 10
_REFILL_MS: Final = 100
_RENEW_SECONDS: Final = 10.0
_UNKNOWN_SINCE: Final = "UnknownSince"
_FORGET_LIMIT_MS: Final = 180_000


class _Allowance(NamedTuple):
    runs: int
    ask_again_at: int | None = None
    """With no runs and no time, there is room once a run has ended."""


class ListTimers(TimerKind):
    lease = timedelta(seconds=10)
    reuses_ids = True

    def __init__(
        self,
        lists: WaitingLists,
        limits: Mapping[str, Limit],
        read_pauses: Callable[[], Awaitable[None]],
        runtime: Runtime,
        receiver: Receiver,
    ) -> None:
        super().__init__(lists.store.timers, lists_queue(lists.endpoint))
        # With no limit here, a list is rare, and this worker hears of each pause's end.
        self.poll_seconds, self.unseen_ms = (_POLL_SECONDS, 1000) if limits else (2.0, 30_000)
        self.pump = Pump(self, runtime.sender, runtime.clock)
        self.lists = lists
        self.in_hand: Counter[WaitingList] = Counter()
        self.progress = asyncio.Event()
        self.runtime = runtime
        self.receiver = receiver
        assert runtime.admission is not None
        assert runtime.admission.permits is not None
        self.permits = runtime.admission.permits
        self._admission = runtime.admission
        self._limits = limits
        self._read_pauses = read_pauses
        self._time_passes = self.permits.settings.time_passes
        lists.on_timer = self.pump.expect

    async def fire(self, timer: Outgoing, claim: Claim) -> Reschedule | None:
        where = WaitingList.in_timer(timer)
        if timer.id != where.queue(self.lists.endpoint):
            await self._set_timer_if_needed(where)  # This is a last look.
            return None
        if (back_at := await self._serve(where, timer)) is None:
            await self.lists.add_last_look(where)
            return None
        # A deploy may change the limit, and the news of a pause's end may cross this.
        latest = self._now() + (10_000 if self._time_passes else 86_400_000)
        return Reschedule(from_millis(min(back_at, latest)), timer)

    async def deleted(self, row: TimeoutRecord) -> None:
        with suppress(StoredFormatError):  # A damaged one has been parked.
            await self._set_timer_if_needed(WaitingList.in_timer(read_payload(row.payload)))

    async def _set_timer_if_needed(self, where: WaitingList) -> None:
        if await self._oldest(where) is not None:
            await self.lists.set_timer(where)

    async def _serve(self, where: WaitingList, timer: Outgoing) -> int | None:
        """Let messages go for a while. Give the time at which to go on, or None if the list is empty."""
        time, limit = (
            asyncio.get_running_loop().time,
            self._limits.get(where.name) if where.kind == "limit" else None,
        )
        rows = Pump(
            waiting := _WaitingMessages(self, where), self.runtime.sender, self.runtime.clock, self.pump.tasks
        )
        began = moved = time()
        more = False
        while not self._admission.stopping and (time() - began < _STAY_SECONDS):
            self.progress.clear()
            if not more and (oldest := await self._oldest(where)) is not None:
                more = oldest <= self.runtime.clock.now()  # If not, all its rows are in hand somewhere.
            if more:
                allowed = await (
                    self._allowance(where, timer) if limit is None else self._room(limit, where, timer)
                )
            else:
                if limit is not None:
                    await self.permits.gate(limit, where).end_line()
                if oldest is None:
                    return None
                allowed = _Allowance(0)
            if runs := min(allowed.runs, self._places_for(where)):
                taken = await rows.take(runs)
                more = taken == runs
                if taken:
                    moved = time()
                    await waiting.decided()
                    continue
            elif (again_at := allowed.ask_again_at) is not None:
                if not self._time_passes or (pause := (again_at - self._now()) / 1000) > _IDLE_SECONDS:
                    return again_at
                await asyncio.sleep(pause)
                continue
            if time() - moved > _IDLE_SECONDS:
                return self._now() + int(_IDLE_SECONDS * 1000)
            with suppress(TimeoutError):
                async with asyncio.timeout(_POLL_SECONDS):
                    await self.progress.wait()
        return self._now()

    async def _room(self, limit: Limit, where: WaitingList, timer: Outgoing) -> _Allowance:
        timer.headers.pop(_UNKNOWN_SINCE, None)
        ahead = self.permits.settings.ahead_ms
        if min(self._admission.slots.size, self._admission.threads.size) < _FEW_PLACES:
            # A message waits for its start in a slot, and perhaps a thread. The queue's messages need those.
            ahead = min(ahead, _LAST_MOMENT_MS)
        room, now = await self.permits.gate(limit, where).room_for_list(ahead), self._now()
        # Several go together, a little before the starts that have been given out are used up.
        soonest = math.ceil(room.first_start - min(ahead, _REFILL_MS))
        return _Allowance(0, soonest) if soonest > now else _Allowance(room.runs)

    async def _allowance(self, where: WaitingList, timer: Outgoing) -> _Allowance:
        """Judge the list of a pause, or of a limit that this code does not have."""
        everything, now = _Allowance(self._admission.slots.size), self._now()
        if where.kind != "limit":
            await self._read_pauses()
            return _Allowance(0, now + 2**40) if where in self._admission.pauses.current else everything
        # In a deploy, workers that have the limit soon take the timer, and clear this.
        if now - int(timer.headers.setdefault(_UNKNOWN_SINCE, str(now))) < _FORGET_LIMIT_MS:
            return _Allowance(0, now + 5000)
        if not self.in_hand[where]:
            log.info("Letting messages go whose limit no worker has any more", limit=where.name)
        return everything

    def _places_for(self, where: WaitingList) -> int:
        """One list whose handler hangs leaves half of the places to the others."""
        size = self._admission.slots.size
        return max(min(max(size // 2, 1) - self.in_hand[where], size - self.in_hand.total()), 0)

    def _oldest(self, where: WaitingList) -> Awaitable[datetime | None]:
        return self.lists.store.forecast.next_due(where.queue(self.lists.endpoint))

    def _now(self) -> int:
        return to_millis(self.runtime.clock.now())


class _WaitingMessages(TimerKind):
    def __init__(self, timers: ListTimers, where: WaitingList) -> None:
        super().__init__(timers.store, where.queue(timers.lists.endpoint))
        self._timers = timers
        self._where = where
        self._turns: list[Turn] = []

    async def decided(self) -> None:
        """Wait until the limit counts the messages that were let go. One may be stuck behind its saga."""
        await asyncio.sleep(0)
        turns, self._turns = self._turns, []
        with suppress(TimeoutError):
            async with asyncio.timeout(_IDLE_SECONDS if self._where.kind == "limit" else 0):
                for turn in turns:
                    await turn.decided.wait()

    async def fire(self, row: Outgoing, claim: Claim) -> Reschedule | None:
        timers, clock = self._timers, self._timers.runtime.clock
        delivery = DueRow(unpacked(row.body), claim, clock, redelivered=claim.row.claims > 1)
        if (handling := timers.receiver.receive(delivery)) is None:
            return Reschedule(from_millis(row.created_at), row)
        waited = max(to_millis(clock.now()) - row.created_at, 0) / 1000
        timers.runtime.telemetry.observe(
            metrics.WAITED, waited, timers.lists.endpoint, self._where.kind, self._where.name
        )
        turn = timers.permits.turns[id(delivery.envelope)] = Turn(self._where, row.created_at)
        self._turns.append(turn)
        timers.in_hand[self._where] += 1
        try:
            while not (await asyncio.wait([handling], timeout=_RENEW_SECONDS))[0]:
                # A broker would not take a slow handler's message back, and nor may another worker.
                with suppress(UnavailableError):
                    until = clock.now() + self.lease
                    if await timers.lists.store.timers.release(claim.row, until, write_payload(row)):
                        claim.until = until
        finally:
            del timers.permits.turns[id(delivery.envelope)]
            timers.in_hand -= Counter([self._where])
            turn.decided.set()
        return None if delivery.acked else Reschedule(claim.until, row)

    async def deleted(self, row: TimeoutRecord) -> None:
        self._timers.progress.set()
