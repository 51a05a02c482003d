"""Listing, running, pausing and resuming a bus's schedules."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from datetime import datetime
from typing import Final, Literal

import msgspec

from servicebus.bus import Bus, view_of
from servicebus.errors import ConfigurationError, ServiceBusError, UsageError
from servicebus.logs import get_logger
from servicebus.messages.checks import check_name
from servicebus.messages.outgoing import wire_time
from servicebus.operations.connections import Connections
from servicebus.operations.views import NotFoundError
from servicebus.pipeline.poison import reason_of
from servicebus.ports.clock import from_millis, to_millis
from servicebus.ports.diagnostics import Examination, Remark
from servicebus.timers.schedules.keeper import describe_pause
from servicebus.timers.schedules.row import SchedulesRow, new_timer_id
from servicebus.timers.schedules.stored import Action, Missed, StoredSchedule, StoredSchedules

log = get_logger(__name__)

_OVERDUE_SECONDS: Final = 30
_ACTIONS_KEPT: Final = 20


class ActionView(msgspec.Struct, frozen=True):
    action: str
    at: datetime
    actor: str
    reason: str | None


class ScheduleView(msgspec.Struct, frozen=True):
    name: str
    when: str
    missed: Missed
    status: Literal["active", "paused", "overdue", "undeployed"]
    last_tick: datetime | None = None
    next_tick: datetime | None = None
    """It is in the past if ticks are owed, as they may be in a pause."""
    last_error: str | None = None
    pause: ActionView | None = None
    actions: list[ActionView] = []


class Sent(msgspec.Struct, frozen=True):
    name: str
    tick: datetime
    message_id: str
    type: str
    to: str | None


class Schedules:
    def __init__(self, bus: Bus, connections: Connections) -> None:
        self._bus = bus
        self._connections = connections

    async def list(self) -> list[ScheduleView]:
        """Give those that are in force, and those of this code that no worker has started."""
        async with self._row() as row:
            views = {name: self._view(it) for name, it in (await row.read()).in_force().items()}
        for name, it in view_of(self._bus).schedules.items():
            views.setdefault(name, ScheduleView(name, str(it.recurrence), it.missed, "undeployed"))
        return [views[name] for name in sorted(views)]

    async def pause(self, name: str, *, actor: str, reason: str | None = None) -> ScheduleView:
        return await self._act(name, self._action("pause", actor, reason))

    async def resume(self, name: str, *, actor: str, reason: str | None = None) -> ScheduleView:
        return await self._act(name, self._action("resume", actor, reason))

    async def run(
        self, name: str, *, actor: str, reason: str | None = None, at: datetime | None = None
    ) -> Sent:
        """Send an extra tick now, or the one at `at` again under its own id. A pause does not stop it."""
        view, action = view_of(self._bus), self._action("run", actor, reason)
        if (schedule := view.schedules.get(name)) is None:
            raise self._not_found(name, sorted(view.schedules))
        if at is not None and at.utcoffset() is None:
            raise UsageError(f"The time {at} has no zone. Add Z, or an offset such as +01:00.")
        tick = action.at if at is None else to_millis(at)
        if (
            at is not None
            and (nearest := schedule.recurrence.after(max(min(tick, action.at), 1) - 1)) != tick
        ):
            raise UsageError(
                f"Schedule {name!r} has had no tick at {at}. The next from there is {wire_time(nearest)}."
            )
        async with self._row() as row, self._bus:
            session = view_of(self._bus).session()
            try:
                message = schedule.compose(session.router, tick, action.at)
            except ServiceBusError:
                raise
            except Exception as error:
                cause = f"{type(error).__name__}: {reason_of(error)}"
                raise UsageError(
                    f"Schedule {name!r} could not make its tick ({cause}). Mend that."
                ) from error
            await row.read()  # Nothing is sent that cannot then be noted.
            await session.sender.post(message.envelope())

            def note(stored: StoredSchedules) -> None:
                if (it := stored.in_force().get(name)) is not None:
                    it.actions = [*it.actions, action][-_ACTIONS_KEPT:]
                    if tick >= (it.last_at or 0):
                        it.last_error = None

            await row.change(note)
        log.info("Ran a schedule", schedule=name, actor=actor, reason=reason)
        return Sent(name, from_millis(tick), message.id, message.type, message.to)

    async def examine(self) -> Examination:
        """Say what `doctor` should."""
        async with self._row() as row:
            in_force = (await row.read()).in_force()
        remarks = []
        for name, it in in_force.items():
            if it.pause is not None:
                advice = "End the pause with servicebus schedules resume."
                remarks.append(Remark("warning", describe_pause(name, it.pause), advice))
            elif self._view(it).status == "overdue":
                text = f"Schedule {name!r} has been due since {wire_time(it.next_at)}."
                remarks.append(Remark("warning", text, "Start a worker, or see its health checks."))
            elif it.last_error is not None:
                text = f"Schedule {name!r} could not make its last tick ({it.last_error})."
                remarks.append(Remark("warning", text, "Its entry in the poison queue says how to send it."))
            else:
                remarks.append(Remark("ok", f"Schedule {name!r} next ticks at {wire_time(it.next_at)}."))
        for name in sorted(view_of(self._bus).schedules.keys() - in_force.keys()):
            advice = "Start a worker with this code, and stop those that have other schedules."
            remarks.append(Remark("warning", f"Schedule {name!r} is not deployed.", advice))
        return Examination(remarks)

    async def _act(self, name: str, action: Action) -> ScheduleView:
        pausing = action.action == "pause"

        def act(stored: StoredSchedules) -> None:
            if (it := stored.in_force().get(name)) is None:
                raise self._not_found(name, sorted(stored.in_force()))
            if pausing != (it.pause is not None):
                # A worker may be deleting the timer that met the pause, so a resume needs another.
                it.pause, it.timer = action if pausing else None, new_timer_id()
                it.actions = [*it.actions, action][-_ACTIONS_KEPT:]

        async with self._row() as row:
            changed = await row.change(act)
        event = "Paused a schedule" if pausing else "Resumed a schedule"
        log.info(event, schedule=name, actor=action.actor, reason=action.reason)
        return self._view(changed.in_force()[name])

    @asynccontextmanager
    async def _row(self) -> AsyncIterator[SchedulesRow]:
        if (shared := view_of(self._bus).adapters().shared) is None:
            raise ConfigurationError(f"Bus {self._bus.name!r} has no store to keep schedules in. Name one.")
        async with self._connections.opened(shared.rows):
            yield SchedulesRow(shared, self._bus.name)

    def _action(self, action: Literal["pause", "resume", "run"], actor: str, reason: str | None) -> Action:
        reason = check_name("The reason", " ".join(reason.split())) if reason and reason.strip() else None
        return Action(action, self._now(), check_name("The actor", actor), reason)

    def _view(self, it: StoredSchedule) -> ScheduleView:
        overdue = it.overdue(self._now()) >= _OVERDUE_SECONDS
        return ScheduleView(
            it.name,
            str(it.recurrence),
            it.missed,
            "paused" if it.pause else "overdue" if overdue else "active",
            None if it.last_at is None else from_millis(it.last_at),
            from_millis(it.next_at),
            it.last_error,
            None if it.pause is None else _action_view(it.pause),
            [_action_view(action) for action in it.actions],
        )

    def _not_found(self, name: str, known: Sequence[str]) -> NotFoundError:
        if name in view_of(self._bus).schedules:
            return NotFoundError(
                f"Schedule {name!r} is not deployed here. Start a worker, or check the store."
            )
        return NotFoundError(
            f"Endpoint {self._bus.name!r} has no schedule {name!r}. It has: {', '.join(known) or 'none'}."
        )

    def _now(self) -> int:
        return to_millis(view_of(self._bus).clock.now())


def _action_view(it: Action) -> ActionView:
    return ActionView(it.action, from_millis(it.at), it.actor, it.reason)
