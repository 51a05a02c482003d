"""Sending the ticks of schedules. Each schedule has one timer, which moves from tick to tick.

A tick is sent before the row says so, and its id follows from its time. So a crash costs only a duplicate.
"""

import shlex
from collections.abc import Mapping
from datetime import timedelta
from itertools import islice
from typing import Final

import msgspec

from servicebus.errors import UsageError
from servicebus.formats.timers import write_payload
from servicebus.logs import get_logger
from servicebus.messages.outgoing import Outgoing, wire_time
from servicebus.pipeline.drops import Drop, record_drop
from servicebus.pipeline.groups import as_failure
from servicebus.pipeline.poison import Failure, reason_of
from servicebus.pipeline.runtime import Runtime
from servicebus.ports.clock import from_millis, to_millis
from servicebus.ports.store import TimeoutRecord
from servicebus.telemetry import sentry
from servicebus.telemetry.contexts import Within, branch
from servicebus.telemetry.metrics import DESTINATION, Metric
from servicebus.timers.kinds import Claim, Reschedule, TimerKind
from servicebus.timers.schedules.definition import Schedule, version_of
from servicebus.timers.schedules.row import SchedulesRow
from servicebus.timers.schedules.stored import StoredSchedule, StoredSchedules

log = get_logger(__name__)

LABELS: Final = (DESTINATION, "servicebus.schedule.name")
TICKS: Final = Metric(
    "counter",
    "servicebus.schedule.ticks",
    "{tick}",
    "Ticks that were sent, skipped as missed, or parked.",
    (*LABELS, "servicebus.schedule.outcome"),
)

_TYPE: Final = "ServiceBus.Tick"
_BATCH: Final = 100
_MISSED_AFTER_MS: Final = 60_000
_MOST_COUNTED: Final = 1000


class Ticks(TimerKind):
    """Each version has a timer queue of its own, so a worker claims only the ticks that it can make."""

    lease = timedelta(seconds=10)
    poll_seconds = 0.1
    never_early = True

    def __init__(self, row: SchedulesRow, schedules: Mapping[str, Schedule], runtime: Runtime) -> None:
        self.version = version_of(schedules.values())
        super().__init__(row.store.timers, f"servicebus.schedules:{runtime.endpoint}:{self.version}")
        self.unseen_ms = min([1000, *((it.recurrence.every_ms or 60_000) // 4 for it in schedules.values())])
        self._row = row
        self._schedules = schedules
        self._runtime = runtime

    async def set_timer(self, stored: StoredSchedule) -> None:
        """If it is there already, nothing changes."""
        payload = write_payload(self._stand_in(stored.timer, stored.name, stored.next_at))
        await self.store.schedule(
            TimeoutRecord(stored.timer, self.queue, from_millis(stored.next_at), payload)
        )

    async def fire(self, message: Outgoing, claim: Claim) -> Reschedule | None:
        in_force = (await self._row.read()).in_force().values()
        stored = next((it for it in in_force if it.timer == claim.row.id), None)
        if stored is None or stored.pause is not None:
            return None
        schedule, now = self._schedules[stored.name], to_millis(self._runtime.clock.now())
        if stored.next_at > now:
            return Reschedule(from_millis(stored.next_at), message)
        ticks, next_at = _ticks_to_send(schedule, stored.next_at, now)
        error = await self._send(schedule, ticks, now)

        def move_on(row: StoredSchedules) -> None:
            # A pause or a deploy may have come meanwhile, and these ticks must still not come again.
            for it in row.schedules:
                if it.name == schedule.name and it.recurrence == schedule.recurrence:
                    it.next_at = max(it.next_at, next_at)
                if it.name == schedule.name and ticks and ticks[-1] > (it.last_at or 0):
                    it.last_at, it.last_error = ticks[-1], error

        await self._row.change(move_on)
        if (skipped_until := (ticks[0] if ticks else next_at) - 1) >= stored.next_at:
            self._note_missed(schedule, stored.next_at, skipped_until)
        return Reschedule(from_millis(next_at), message)

    async def _send(self, schedule: Schedule, ticks: list[int], now: int) -> str | None:
        """Give the reason if the last one was parked."""
        runtime, messages, reason = self._runtime, [], None
        for at in ticks:
            context = branch(runtime.context, new_unit=True)
            try:
                messages.append(context.run(schedule.compose, runtime.router, at, now))
            except BaseException as error:
                failure = as_failure(error, "The schedule's function")
                reason = await Within(context, self._park(schedule, at, failure))
            else:
                reason = None
        await runtime.sender.deliver(messages)
        runtime.telemetry.count(TICKS, runtime.endpoint, schedule.name, "sent", amount=len(messages))
        return reason

    async def _park(self, schedule: Schedule, at: int, cause: Exception) -> str:
        runtime, reason = self._runtime, f"{type(cause).__name__}: {reason_of(cause)}"
        error = UsageError(
            f"Schedule {schedule.name!r} could not make its tick ({reason}). Mend that, then send the tick "
            f"with `servicebus schedules run {shlex.quote(schedule.name)} --at {wire_time(at)}`."
        )
        error.__cause__ = cause
        stand_in = self._stand_in(schedule.tick_id(runtime.endpoint, at), schedule.name, at)
        await runtime.sender.park(stand_in.envelope(), Failure(error), attempts=1)
        runtime.telemetry.count(TICKS, runtime.endpoint, schedule.name, "parked")
        sentry.report(cause, schedule=schedule.name)
        with sentry.without_events():
            log.error(
                "Moved a tick to the poison queue", schedule=schedule.name, error=str(error), exc_info=cause
            )
        return reason

    def _note_missed(self, schedule: Schedule, first: int, until: int) -> None:
        telemetry, recurrence = self._runtime.telemetry, schedule.recurrence
        if recurrence.every_ms:
            count = (until - first) // recurrence.every_ms + 1
        else:
            count = len(list(islice(recurrence.ticks(first, until), _MOST_COUNTED)))
        telemetry.count(TICKS, telemetry.endpoint, schedule.name, "missed", amount=count)
        last = wire_time(recurrence.latest(first, until))
        record_drop(
            telemetry, Drop.TICK_MISSED, count, schedule=schedule.name, first=wire_time(first), last=last
        )

    def _stand_in(self, id: str, name: str, at: int) -> Outgoing:
        body, endpoint = msgspec.json.encode({"Schedule": name, "At": wire_time(at)}), self._runtime.endpoint
        return Outgoing(id=id, type=_TYPE, body=body.decode(), source=endpoint, created_at=at, to=endpoint)


def _ticks_to_send(schedule: Schedule, first: int, now: int) -> tuple[list[int], int]:
    """Give them, and the tick that follows. `first` is due."""
    recurrence = schedule.recurrence
    if schedule.missed == "all":
        ticks = list(islice(recurrence.ticks(first, now), _BATCH))
        return ticks, recurrence.after(ticks[-1])
    latest = recurrence.latest(first, now)
    too_late = schedule.missed == "none" and now - latest > _MISSED_AFTER_MS
    return [] if too_late else [latest], recurrence.after(latest)
