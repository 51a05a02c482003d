"""The closed state machine, and the words of the journal."""

from collections.abc import Mapping
from enum import StrEnum
from types import MappingProxyType
from typing import Final, Literal, TypeAlias

FailureCode: TypeAlias = Literal[
    "step_halted",
    "cancel_attempts_exhausted",
    "resolve_attempts_exhausted",
    "resolution_budget_exhausted",
    "resolution_halted",
    "compensation_halted",
    "compensation_attempts_exhausted",
    "unknown_not_allowed",
    "deadline_exceeded",
    "attempt_outcome_conflict",
    "cross_phase_fact_conflict",
    "effect_after_settlement",
    "unknown_after_settlement",
    "repeat_after_settlement",
    "effect_after_close",
    "compensation_plan_drift",
    "plan_unsettled_step",
    "plan_contains_succeeded_pivot",
    "plan_unknown_step",
    "plan_duplicate_step",
    "plan_missing_step",
]
"""Each code says why an instance waits for a person."""


class Status(StrEnum):
    RUNNING = "running"
    CANCELLING = "cancelling"
    WAITING_RESOLUTION = "waiting_resolution"
    COMPENSATING = "compensating"
    MANUAL_INTERVENTION = "manual_intervention"
    COMPLETED = "completed"
    COMPENSATED = "compensated"
    MANUALLY_CLOSED = "manually_closed"

    @property
    def terminal(self) -> bool:
        return self in (Status.COMPLETED, Status.COMPENSATED, Status.MANUALLY_CLOSED)


def _table(**rows: str) -> Mapping[Status, frozenset[Status]]:
    return MappingProxyType({it: frozenset(map(Status, rows.get(it, "").split())) for it in Status})


TRANSITIONS: Final = _table(
    running="running completed cancelling waiting_resolution compensating manual_intervention",
    cancelling="cancelling running completed waiting_resolution compensating manual_intervention",
    waiting_resolution="waiting_resolution running completed compensating manual_intervention",
    compensating="compensating waiting_resolution compensated manual_intervention",
    manual_intervention="compensating waiting_resolution running manually_closed",
    completed="manual_intervention",
    compensated="manual_intervention",
    manually_closed="manual_intervention",
)
"""These are all the legal edges. Only an operator leaves `MANUAL_INTERVENTION`, and an ended instance returns
to it only when an answer belies an operator's word."""


class Phase(StrEnum):
    EXECUTE = "execute"
    CANCEL = "cancel"
    COMPENSATE = "compensate"
    RESOLVE = "resolve"


class Fact(StrEnum):
    """What an answer says, or a column of the journal holds."""

    NONE = "none"
    PENDING = "pending"
    TIMED_OUT = "timed_out"
    UNKNOWN = "unknown"
    RESOLUTION_PENDING = "resolution_pending"
    SUCCEEDED = "succeeded"
    REJECTED = "rejected"
    CANCELLED = "cancelled"
    HALTED = "halted"
    CANCEL_CONFIRMED = "cancel_confirmed"
    ALREADY_TERMINAL = "already_terminal"

    @property
    def definite(self) -> bool:
        return self not in _INDEFINITE


_INDEFINITE: Final = frozenset(
    {Fact.NONE, Fact.PENDING, Fact.TIMED_OUT, Fact.UNKNOWN, Fact.RESOLUTION_PENDING}
)
NO_EFFECT: Final = frozenset({Fact.REJECTED, Fact.CANCELLED})
FATES: Final = frozenset({Fact.SUCCEEDED, Fact.REJECTED, Fact.HALTED})
ANSWERS: Final = {
    Phase.EXECUTE: FATES | {Fact.UNKNOWN},
    Phase.CANCEL: frozenset({Fact.CANCEL_CONFIRMED, Fact.ALREADY_TERMINAL, Fact.RESOLUTION_PENDING}),
    Phase.COMPENSATE: frozenset({Fact.SUCCEEDED, Fact.UNKNOWN, Fact.HALTED}),
    Phase.RESOLVE: FATES | {Fact.UNKNOWN},
}


def merged(old: Fact, new: Fact, *, compensation: bool = False) -> Fact | None:
    """Give what a column holds after it has heard `new`, or None if the two contradict each other."""
    if not old.definite:
        return new
    if not new.definite or old == new or {old, new} == NO_EFFECT:
        return old
    return Fact.SUCCEEDED if compensation and {old, new} == {Fact.SUCCEEDED, Fact.HALTED} else None


def fate_of_cancel(answer: Fact, terminal: Fact | None) -> Fact:
    """Give what a cancel's answer says of the execute that it was aimed at."""
    return Fact.CANCELLED if answer == Fact.CANCEL_CONFIRMED else terminal or Fact.UNKNOWN
