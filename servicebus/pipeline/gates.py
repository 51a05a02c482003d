"""A worker's hold on one key of a limit. The workers share one row for it, and change that under its token.

- All that is asked while a write is under way shares the next one.
- A worker writes how many runs it has, and not the change, so a write whose answer is lost does no harm.
- That count is a lease. It is renewed while runs last, and a dead worker's lapses.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context
from dataclasses import dataclass, field
from typing import Final

from servicebus.formats.waiting import TRIPPED, LimitState, limit_type
from servicebus.pipeline.limit import Limit, Outcome, Room, begin_probe, gap_of, is_tripped, judge, room_in
from servicebus.pipeline.shared_store import SharedRow, SharedStore
from servicebus.ports.clock import IClock, to_millis

_LEASE_MS: Final = 20_000
_RENEW_SECONDS: Final = 5.0
_SOON: Final = 0.25
_LINE_MS: Final = 5000
_NEWCOMER_MS: Final = 5
"""One from the queue sleeps no longer for its start. Sleepers in all places would keep a backlog there."""
_KEPT_MS: Final = 3_600_000


@dataclass(frozen=True, slots=True)
class Start:
    at: float
    probe: bool
    one_of_many: bool


@dataclass(slots=True)
class _Ask:
    from_list: bool
    start: asyncio.Future[Start | None] = field(default_factory=asyncio.Future)


@dataclass(slots=True)
class _Report:
    outcome: Outcome
    error: str
    probe: bool
    tripped: asyncio.Future[bool] = field(default_factory=asyncio.Future)


@dataclass(frozen=True, slots=True)
class GateSettings:
    """What all the gates of a worker share."""

    store: SharedStore
    clock: IClock
    worker: str
    time_passes: bool

    @property
    def ahead_ms(self) -> float:
        """Starts are given out so far ahead. With no time to sleep in, that is under a millisecond."""
        return 500 if self.time_passes else 1 - 2**-10


class Gate:
    def __init__(self, limit: Limit, key: str, settings: GateSettings, idle: Callable[[], None]) -> None:
        """`idle` is called when it has no run and no work left."""
        self.limit = limit
        self._settings = settings
        self._row = SharedRow(settings.store, limit_type(limit.name), key, LimitState)
        self._idle = idle
        self._asks: list[_Ask] = []
        self._reports: list[_Report] = []
        self._running = 0
        self._write_ms = 0
        """How long the last write took. A start that is given for sooner than that would already be late."""
        self._work = asyncio.Event()
        self._wake_soon: asyncio.TimerHandle | None = None
        self._task: asyncio.Task[None] | None = None

    async def ask(self, *, from_list: bool) -> Start | None:
        """Give the time at which a run may start, or None if its message has to wait. Then call `end`."""
        self._asks.append(ask := _Ask(from_list))
        self._wake()
        try:
            return await ask.start
        except asyncio.CancelledError:
            if ask.start.done() and not ask.start.cancelled() and not ask.start.exception():
                self._running -= ask.start.result() is not None
                self._wake()
            raise

    def end(self, start: Start, outcome: Outcome, error: str = "") -> asyncio.Future[bool]:
        """The result says whether the limit is tripped."""
        self._running -= 1
        report = _Report(outcome, error, start.probe)
        is_news = self.limit.concurrency is not None or self.limit.trip_after is not None
        if is_news:
            self._reports.append(report)
        if is_news and not (outcome == "success" and start.one_of_many):
            self._wake()
        else:
            # The next message of the list is about to ask, and this can share its write.
            report.tripped.set_result(False)
            self._wake_soon = self._wake_soon or asyncio.get_running_loop().call_later(_SOON, self._wake)
        return report.tripped

    def count_until(self, thread: asyncio.Future[object]) -> None:
        """A thread cannot be stopped, so one whose handler has timed out is still a run."""

        def ended(_: object) -> None:
            self._running -= 1
            self._work.set()

        self._running += 1
        thread.add_done_callback(ended)

    async def room_for_list(self, ahead_ms: float) -> Room:
        """Say how many of the waiting messages may go. Until the next call, newcomers go behind them."""

        def look(state: LimitState) -> Room:
            now = self._now()
            room = room_in(self.limit, state, now, ahead_ms, self._all_running(state, now))
            if state.line_until < room.first_start + _LINE_MS / 2:
                state.line_until = int(room.first_start) + _LINE_MS
            return room

        return await self._row.change(look, self._index)

    async def end_line(self) -> None:
        await self._row.change(lambda state: setattr(state, "line_until", 0), self._index)

    async def flush(self) -> None:
        """Write now what has ended. Otherwise a stopped worker would keep its share until that lapsed."""
        if self.limit.concurrency is not None or self._reports:
            reports, self._reports = self._reports, []
            await self._write([], reports)

    def close(self) -> None:
        for pending in (self._wake_soon, self._task):
            if pending is not None:
                pending.cancel()

    def _wake(self) -> None:
        if self._wake_soon is not None:
            self._wake_soon.cancel()
        self._wake_soon = None
        self._work.set()
        if self._task is None:
            self._task = asyncio.create_task(self._serve(), context=Context())

    async def _serve(self) -> None:
        try:
            while self._work.is_set() or self._running or self._wake_soon:
                with suppress(TimeoutError):
                    async with asyncio.timeout(_RENEW_SECONDS):
                        await self._work.wait()
                self._work.clear()
                asks, self._asks, reports, self._reports = self._asks, [], self._reports, []
                if asks or reports or self.limit.concurrency is not None:
                    await self._write(asks, reports)
        finally:
            self._task = None
            self._idle()

    async def _write(self, asks: list[_Ask], reports: list[_Report]) -> None:
        began = self._now()
        try:
            starts, tripped = await self._row.change(lambda it: self._decide(it, asks, reports), self._index)
        except Exception as error:
            # No run starts on a guess. What ended is left to the next write, or to the lease.
            for ask in asks:
                if not ask.start.done():
                    ask.start.set_exception(error)
            tripped = False
        else:
            self._write_ms = self._now() - began
            for ask, start in zip(asks, starts, strict=True):
                if not ask.start.done():
                    self._running += start is not None
                    ask.start.set_result(start)
                elif start is not None:
                    self._work.set()  # It was cancelled, and the row counts it.
        for report in reports:
            if not report.tripped.done():
                report.tripped.set_result(tripped)

    def _decide(
        self, state: LimitState, asks: list[_Ask], reports: list[_Report]
    ) -> tuple[list[Start | None], bool]:
        limit, now, running = self.limit, self._now(), self._running
        for report in reports:
            judge(limit, state, report.outcome, report.error, now, probe=report.probe)
        others = self._all_running(state, now) - running
        starts: list[Start | None] = []
        for ask in asks:
            ahead = self._settings.ahead_ms if ask.from_list else min(self._settings.ahead_ms, _NEWCOMER_MS)
            room = room_in(limit, state, now + self._write_ms, ahead, others + running)
            if not room.runs or (state.line_until > now and not ask.from_list):
                if state.line_until < now + _LINE_MS / 2:
                    state.line_until = now + _LINE_MS
                starts.append(None)
                continue
            if probe := is_tripped(limit, state):
                begin_probe(state, now)
            if limit.rate is not None:
                state.last_start = room.first_start
            running += 1
            many = ask.from_list and not probe and self._settings.time_passes
            starts.append(Start(room.first_start if limit.rate is not None else 0, probe, many))
        state.running = {worker: held for worker, held in state.running.items() if held[1] > now}
        state.running.pop(self._settings.worker, None)
        if running and limit.concurrency is not None:
            state.running[self._settings.worker] = (running, now + _LEASE_MS)
        return starts, is_tripped(limit, state)

    def _all_running(self, state: LimitState, now: int) -> int:
        others = (held for worker, held in state.running.items() if worker != self._settings.worker)
        return self._running + sum(count for count, until in others if until > now)

    def _index(self, state: LimitState) -> dict[str, object]:
        """A row is found by its status while it is tripped, and is removed once it says nothing."""
        if is_tripped(self.limit, state):
            return {"status": TRIPPED}
        return {"expiresAt": int(max(self._now(), state.last_start + gap_of(self.limit))) + _KEPT_MS}

    def _now(self) -> int:
        return to_millis(self._settings.clock.now())
