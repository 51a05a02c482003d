"""Workflows have these metrics. Handling time, dead letters and overdue timers are among the bus's own."""

from collections import Counter
from datetime import datetime
from typing import Final

from servicebus.ports.clock import IClock
from servicebus.ports.store import ISagaStore
from servicebus.telemetry.metrics import SAGA, Metric
from servicebus.telemetry.recorder import Readings, Telemetry
from servicebus.workflows.core.instance import WorkflowInstance
from servicebus.workflows.core.states import Fact, Status
from servicebus.workflows.listing import WorkflowReader
from servicebus.workflows.storing import OPEN, stored_status

_STATUS: Final = "servicebus.workflow.status"
_CODE: Final = "servicebus.workflow.failure_code"


def _counter(name: str, unit: str, description: str, *labels: str) -> Metric:
    return Metric("counter", f"servicebus.workflow.{name}", unit, description, (SAGA, *labels))


STARTED: Final = _counter("started", "{instance}", "Instances started.")
ENDED: Final = _counter("ended", "{instance}", "Instances that reached a terminal status.", _STATUS)
ESCALATED: Final = _counter("escalated", "{instance}", "Times that an instance called a person.", _CODE)
UNKNOWN: Final = _counter("unknown_results", "{result}", "Results that said the outcome is unknown.")
REPEATS: Final = _counter("repeated_attempts", "{command}", "Commands beyond a phase's first.")
CONFLICTS: Final = _counter("conflicts", "{result}", "Results that contradicted an earlier one.")
LIFETIME: Final = Metric(
    "histogram",
    "servicebus.workflow.lifetime",
    "s",
    "From an instance's start to its end.",
    (SAGA, _STATUS),
    (0.1, 0.5, 1.0, 5.0, 30.0, 60.0, 300.0, 1800.0, 3600.0, 21_600.0, 86_400.0, 604_800.0),
)
INSTANCES: Final = Metric(
    "gauge", "servicebus.workflow.instances", "{instance}", "Instances that have not ended.", (SAGA, _STATUS)
)
PAUSED: Final = Metric("gauge", "servicebus.workflow.paused", "{instance}", "Paused instances.", (SAGA,))
MANUAL_AGE: Final = Metric(
    "gauge", "servicebus.workflow.manual.age", "s", "The longest that one has waited for a person.", (SAGA,)
)


class Gauges:
    def __init__(self) -> None:
        self._oldest: tuple[datetime, str] | None = None
        """This instance has waited longest. No other can overtake it, so they are read once it has gone."""

    async def read(self, store: ISagaStore, data_type: str, clock: IClock) -> Readings:
        reader = WorkflowReader(store, data_type)
        counts = Counter(await reader.counts())
        paused = {status: counts[stored_status(status, True)] for status in OPEN}
        since = await self._longest_wait(reader)
        return [
            *((INSTANCES, (data_type, it.value), counts[it.value] + paused[it]) for it in OPEN),
            (PAUSED, (data_type,), sum(paused.values())),
            (MANUAL_AGE, (data_type,), 0 if since is None else max((clock.now() - since).total_seconds(), 0)),
        ]

    async def _longest_wait(self, reader: WorkflowReader) -> datetime | None:
        if self._oldest is None or _wait_of(await reader.get(self._oldest[1])) != self._oldest:
            rows = reader.rows([stored_status(Status.MANUAL_INTERVENTION, it) for it in (False, True)])
            waits = [wait async for row in rows if (wait := _wait_of(reader.instance_of(row)))]
            self._oldest = min(waits, default=None)
        return None if self._oldest is None else self._oldest[0]


def _wait_of(instance: WorkflowInstance | None) -> tuple[datetime, str] | None:
    if instance is None or instance.status != Status.MANUAL_INTERVENTION:
        return None
    return instance.transitions[-1].at, instance.key


def count_changes(
    telemetry: Telemetry, data_type: str, was: WorkflowInstance | None, now: WorkflowInstance
) -> None:
    if was is None:
        telemetry.count(STARTED, data_type)
        return
    for move in now.transitions[len(was.transitions) :]:
        if move.target.terminal:
            telemetry.count(ENDED, data_type, move.target)
            telemetry.observe(LIFETIME, (move.at - now.created_at).total_seconds(), data_type, move.target)
        elif move.target == Status.MANUAL_INTERVENTION:
            telemetry.count(ESCALATED, data_type, now.failure_code or "")
    telemetry.count(UNKNOWN, data_type, amount=_unknown(now) - _unknown(was))
    sent = now.attempts[len(was.attempts) :]
    telemetry.count(REPEATS, data_type, amount=sum(it.number > 1 and not it.is_notice for it in sent))
    telemetry.count(CONFLICTS, data_type, amount=len(now.conflicts) - len(was.conflicts))


def _unknown(instance: WorkflowInstance) -> int:
    return sum(it.outcome == Fact.UNKNOWN and not it.is_notice for it in instance.attempts)
