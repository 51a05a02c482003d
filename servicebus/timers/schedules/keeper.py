"""Which version of an endpoint's schedules is in force, and how they are doing.

- A version that was never deployed before takes over when its first worker starts.
- One that was may be a rollback, or an old worker in the middle of a deploy. It asks whether the version in
  force still has a worker, and takes over only after a minute with no answer.
"""

import asyncio
from collections.abc import Iterator, Mapping
from contextlib import AbstractAsyncContextManager, nullcontext
from functools import partial
from typing import Final

from servicebus.logs import get_logger
from servicebus.messages.outgoing import wire_time
from servicebus.pipeline.runtime import Runtime
from servicebus.pipeline.shared_store import SharedStore
from servicebus.ports.clock import to_millis
from servicebus.telemetry.health import Health
from servicebus.telemetry.metrics import Metric
from servicebus.telemetry.recorder import Readings
from servicebus.telemetry.stalls import Stall
from servicebus.timers.clock import clock_is_right
from servicebus.timers.pump import Pump
from servicebus.timers.schedules.definition import Schedule
from servicebus.timers.schedules.row import SchedulesRow, new_timer_id
from servicebus.timers.schedules.stored import Action, StoredSchedule, StoredSchedules
from servicebus.timers.schedules.ticks import LABELS, TICKS, Ticks

log = get_logger(__name__)

OVERDUE: Final = Metric(
    "gauge", "servicebus.schedule.overdue", "s", "How long a schedule's next tick has been due.", LABELS
)
PAUSED: Final = Metric("gauge", "servicebus.schedule.paused", "{schedule}", "1 while it is paused.", LABELS)

_UNANSWERED_MS: Final = 60_000
_LONGEST_ROUND_MS: Final = 15_000
_UNUSED_ROUND_SECONDS: Final = 60
"""How often an endpoint that has never had a schedule looks for one."""
_LONG_DEPLOY_MS: Final = 600_000
_LOST_TIMER_SECONDS: Final = 15
_BRIEFLY_REMOVED_MS: Final = 3_600_000
_FORGET_REMOVED_MS: Final = 30 * 86_400_000
_VERSIONS_KEPT: Final = 32


class ScheduleKeeper:
    """A worker with no schedules has one too, since its deploy may have removed the last."""

    def __init__(self, store: SharedStore, schedules: Mapping[str, Schedule], runtime: Runtime) -> None:
        self._row = SchedulesRow(store, runtime.endpoint)
        self.ticks = Ticks(self._row, schedules, runtime)
        self.pump = Pump(self.ticks, runtime.sender, runtime.clock)
        self.round_seconds = 2.0 if schedules else 10.0
        self._schedules = schedules
        self._runtime = runtime
        self._stored = StoredSchedules()
        self._just_started = True
        self._rest_until = 0.0
        self._answers = self._asked_at = self._unanswered_ms = 0
        self._in_force_at = self._now()
        """When this worker's version was last seen in force, or else when the worker started."""
        self._timers: set[str] = set()
        self._overdue: dict[str, float] = {}
        self._overdue_before: dict[str, float] = {}

    @property
    def is_asking(self) -> bool:
        """Whether it waits to take over from another version."""
        return self._stored.version not in (None, self.ticks.version)

    def start_metrics(self) -> None:
        telemetry = self._runtime.telemetry
        for name in self._schedules:
            for outcome in ("sent", "missed", "parked"):
                telemetry.count(TICKS, telemetry.endpoint, name, outcome, amount=0)
        if self._schedules:
            telemetry.watch(self._read_gauges)

    async def look(self) -> None:
        if self._schedules:
            await self._look()
        elif (now := asyncio.get_running_loop().time()) >= self._rest_until:
            # This endpoint may not use the store at all, so the store's trouble must not become its own.
            rows = self._row.store.rows
            try:
                async with rows if isinstance(rows, AbstractAsyncContextManager) else nullcontext():
                    await self._look()
            except Exception as error:
                log.debug("Could not look for schedules that a deploy has removed", exc_info=error)
            self._rest_until = 0 if self._stored.versions else now + _UNUSED_ROUND_SECONDS

    def health(self) -> Health | None:
        pauses = {name: it.pause for name, it in self._stored.in_force().items() if it.pause is not None}
        if not pauses:
            return None
        text = " ".join(describe_pause(*item) for item in pauses.items())
        return Health("degraded", text, {"schedules": list(pauses)})

    def stalls(self) -> Iterator[Stall]:
        detail = "Its next tick is overdue. Look for a long catch-up, or a server that is not answering."
        if self._stored.version != self.ticks.version:
            detail = "Its next tick is overdue, and is for the workers of another deploy. See that they run."
        for name, seconds in self._overdue.items():
            # One reading is not enough: a worker that has just started finds old ticks, and sends them.
            if self._overdue_before.get(name):
                yield Stall("schedule", name, seconds, detail)
        if self._stored.versions and (waited := self._now() - self._in_force_at) >= _LONG_DEPLOY_MS:
            detail = (
                "This worker has it, but workers that do not have it are in force. Finish the deploy, "
                "and give all workers of the endpoint the same schedules."
            )
            for name in self._schedules.keys() - self._stored.in_force().keys():
                yield Stall("schedule", name, waited / 1000, detail)

    async def _look(self) -> None:
        stored = await self._row.read()
        if not stored.versions and not self._schedules:
            self._stored, self._just_started = stored, False
            return
        await clock_is_right(self._runtime.clock)
        if stored.version != self.ticks.version or stored.asked:
            stored = await self._row.change(partial(self._contend, self._now()))
        self._log_changes(stored)
        self._stored, self._just_started, now = stored, False, self._now()
        self._overdue_before = self._overdue
        self._overdue = {name: it.overdue(now) for name, it in stored.in_force().items()}
        if stored.version == self.ticks.version:
            self._in_force_at = now
            running = [it for it in stored.in_force().values() if it.pause is None]
            for it in running:
                if it.timer not in self._timers or it.overdue(now) > _LOST_TIMER_SECONDS:
                    await self.ticks.set_timer(it)
                    self.pump.expect(it.next_at)
            self._timers = {it.timer for it in running}

    def _contend(self, now: int, stored: StoredSchedules) -> None:
        version = self.ticks.version
        if stored.version == version:
            stored.asked, stored.answers = False, stored.answers + stored.asked
            return
        if stored.asked and stored.answers == self._answers and not self._just_started:
            # A longer gap is an outage or a jump of the clock, in which nobody could have answered.
            self._unanswered_ms += min(now - self._asked_at, _LONGEST_ROUND_MS)
        else:
            self._unanswered_ms = 0
        self._answers, self._asked_at = stored.answers, now
        is_new = not stored.versions or (self._just_started and version not in stored.versions)
        if is_new or self._unanswered_ms >= _UNANSWERED_MS:
            stored.versions = [*(it for it in stored.versions if it != version), version][-_VERSIONS_KEPT:]
            stored.asked, stored.answers = False, stored.answers + 1
            stored.schedules = _after_deploy(stored.schedules, self._schedules, now)
        else:
            stored.asked = True
            if version not in stored.versions:
                stored.versions.insert(0, version)

    def _log_changes(self, stored: StoredSchedules) -> None:
        before = self._stored.in_force()
        if stored.version != self._stored.version:
            ours = stored.version == self.ticks.version
            whose = "This worker's" if ours else "Another deploy's"
            log.info(f"{whose} schedules are in force", schedules=list(stored.in_force()))
        for name, it in stored.in_force().items():
            was = before[name].pause if name in before else None
            if it.pause is not None and it.pause != was:
                log.warning(
                    "A schedule is paused", schedule=name, actor=it.pause.actor, reason=it.pause.reason
                )
            elif it.pause is None and was is not None:
                actor = next((done.actor for done in reversed(it.actions) if done.action == "resume"), None)
                log.info("A schedule is resumed", schedule=name, actor=actor)

    async def _read_gauges(self) -> Readings:
        in_force, endpoint = (await self._row.read()).in_force(), self._runtime.endpoint
        return [
            (gauge, (endpoint, name), value)
            for name, it in in_force.items()
            for gauge, value in ((OVERDUE, it.overdue(self._now())), (PAUSED, int(it.pause is not None)))
        ]

    def _now(self) -> int:
        return to_millis(self._runtime.clock.now())


def describe_pause(name: str, pause: Action) -> str:
    why = f" ({pause.reason})" if pause.reason else ""
    return f"Schedule {name!r} was paused by {pause.actor} at {wire_time(pause.at)}{why}."


def _after_deploy(
    before: list[StoredSchedule], schedules: Mapping[str, Schedule], now: int
) -> list[StoredSchedule]:
    """A removed schedule is kept for a while, so that a rollback finds its pause and its place."""
    kept = {it.name: it for it in before if now - (it.removed_at or now) < _FORGET_REMOVED_MS}
    for it in kept.values():
        it.removed_at = it.removed_at or now
    for name, schedule in schedules.items():
        old, since = kept.get(name), now
        if old is not None and now - (old.removed_at or now) < _BRIEFLY_REMOVED_MS:
            same = old.recurrence == schedule.recurrence
            since = old.next_at - 1 if same else min(old.next_at - 1, now)
        new = kept[name] = StoredSchedule(
            name=name,
            recurrence=schedule.recurrence,
            missed=schedule.missed,
            next_at=schedule.recurrence.after(since),
            timer=new_timer_id(),
        )
        if old is not None:
            new.last_at, new.last_error = old.last_at, old.last_error
            new.pause, new.actions = old.pause, old.actions
    return list(kept.values())
