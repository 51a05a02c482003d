"""The doctor finds timers that nothing takes, and queues that nothing reads."""

import shlex
from collections import Counter
from collections.abc import Collection
from datetime import datetime, timedelta
from typing import Final

from servicebus.operations.endpoints import OF_SAGAS, Survey, System, TimerQueue, count_rows
from servicebus.ports.diagnostics import Examination, Remark
from servicebus.timers.schedules.row import SchedulesRow

_OVERDUE: Final = timedelta(minutes=1)
_NOUNS: Final = {
    "timeout": "timeouts",
    "delayed": "sagas' delayed messages",
    "command": "worker commands",
    "outbox": "outbox rows",
    "schedule": "schedules",
    "waiting": "messages on waiting lists",
    "list": "timers of waiting lists",
}


async def examine_abandoned(system: System, now: datetime, reported: Collection[str]) -> Examination:
    """The queues in `reported` have findings of their own."""
    survey = await Survey.of(system)
    remarks = [
        it
        for name in survey.endpoints()
        if name not in reported and (it := _unread(survey, name)) is not None
    ]
    untaken: dict[tuple[str, str], list[TimerQueue]] = {}
    for queue in survey.timer_queues:
        if (why := _why_untaken(survey, queue, now)) and not await _is_stale(system, queue):
            untaken.setdefault((queue.endpoint, why), []).append(queue)
    counts = await count_rows(system) if untaken else Counter[str]()
    for (name, why), queues in untaken.items():
        by_kind: Counter[str] = Counter()
        for queue_name, kind in sorted({(it.name, it.kind) for it in queues}):
            by_kind[_NOUNS[kind]] += counts[queue_name]
        what = ", ".join(f"{noun}: {count:,}" for noun, count in by_kind.items())
        first = min(it.next_due for it in queues)
        text = (
            f"Nothing takes the timers of {name!r} ({what}). {why} "
            f"The first is due at {first:%Y-%m-%d %H:%M:%S} UTC."
        )
        advice = _remedy(survey, name)
        if not _is_gone(survey, name):
            advice = (
                "See that its workers run, keep up, and still have the handlers, sinks or outbox=True for "
                "these. Their logs say which."
            )
        remarks.append(Remark("warning", text, advice))
    return Examination(remarks)


def _is_gone(survey: Survey, name: str) -> bool:
    queue = survey.queues.get(name)
    return queue is None or (queue.consumers == 0 and name not in survey.paused)


def _unread(survey: Survey, name: str) -> Remark | None:
    view = survey.view(name, Counter())
    if not (view.has_queue and _is_gone(survey, view.forwards_to or name)):
        return None
    delayed = f" and {view.delayed:,} delayed" if view.delayed else ""
    text = f"Nothing reads the queue {name!r}, which has {view.waiting:,} waiting{delayed}."
    if view.subscriptions:
        text += f" It collects each {', '.join(view.subscriptions)} that is published."
    advice = f"Start the workers of {view.forwards_to!r}." if view.forwards_to else _remedy(survey, name)
    if view.waiting or view.delayed:
        return Remark("warning", text, advice)
    return Remark("note", text, advice) if view.subscriptions else None


def _why_untaken(survey: Survey, queue: TimerQueue, now: datetime) -> str | None:
    # A waiting message is due since it began to wait, so the timer of its list speaks for it.
    overdue = queue.kind != "waiting" and now - queue.next_due > _OVERDUE
    if not _is_gone(survey, queue.endpoint):
        return "Some are overdue." if overdue else None
    # An endpoint that only sends needs no queue, and a list's last timers outlive its messages.
    if queue.kind in (*OF_SAGAS, "schedule", "waiting") or (overdue and queue.kind == "outbox"):
        return f"That endpoint has no {'consumer' if queue.endpoint in survey.queues else 'queue'}."
    return None


async def _is_stale(system: System, queue: TimerQueue) -> bool:
    """The timers of schedules that an earlier deploy had would send nothing."""
    if queue.kind != "schedule" or system.shared is None:
        return False
    stored = await SchedulesRow(system.shared, queue.endpoint).read()
    return not queue.name.endswith(f":{stored.version}") or all(it.pause for it in stored.in_force().values())


def _remedy(survey: Survey, name: str) -> str:
    retire = f"servicebus endpoints retire {shlex.quote(name)}"
    if other := survey.successor_of(name) or survey.heir_of(name):
        return f"If it was renamed, run `{retire} --into {shlex.quote(other)}`. If not, start its workers."
    return f"Start its workers. If it is gone for good, run `{retire}`, with `--into NEW` if it was renamed."
