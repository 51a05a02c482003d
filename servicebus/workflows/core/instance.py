"""One run of a workflow, as it is stored and as callers see it."""

from datetime import datetime
from itertools import takewhile
from typing import Literal, TypeAlias

import msgspec

from servicebus.workflows.core.payloads import Payload, Sealed
from servicebus.workflows.core.protocol import Result
from servicebus.workflows.core.states import NO_EFFECT, Fact, Phase, Status, fate_of_cancel

TimerKind: TypeAlias = Literal["step", "poll", "budget", "deadline"]
Trigger: TypeAlias = Literal["event", "timer", "admin"]
ActionName: TypeAlias = Literal[
    "pause", "resume", "retry_compensation", "retry_resolution", "settle", "close"
]


class _Stored(msgspec.Struct, rename="camel", omit_defaults=True, forbid_unknown_fields=True):
    """A field that this release does not know is refused, since saving would lose it."""


class JournalEntry(_Stored):
    step: str
    forward: Fact = Fact.PENDING
    cancel: Fact = Fact.NONE
    compensation: Fact = Fact.NONE
    resolution: Fact = Fact.NONE
    timed_out: bool = False
    reason: str | None = None
    output: Sealed | None = None

    def _fate_of(self, target: Phase) -> Fact:
        return self.compensation if target == Phase.COMPENSATE else self.forward


class Attempt(_Stored):
    step: str
    phase: Phase
    number: int
    target: Phase
    sent_at: datetime
    round: int = 0
    recovery_operation_id: str | None = None
    outcome: Fact | None = None
    """It is None until an answer comes."""
    terminal_status: Fact | None = None
    reason: str | None = None
    answered_at: datetime | None = None

    @property
    def is_notice(self) -> bool:
        """Whether it tells the gate of a settlement or a close."""
        return self.recovery_operation_id is not None and self.phase != Phase.COMPENSATE and not self.round

    @property
    def _fate(self) -> Fact | None:
        """What its answer says of its target."""
        if self.phase == Phase.CANCEL and self.outcome is not None:
            return fate_of_cancel(self.outcome, self.terminal_status)
        return self.outcome


class Timer(_Stored):
    id: str
    due_at: datetime
    fired: bool = False
    """It is True if the timer fell due during a pause."""


class Plan(_Stored):
    """The steps to undo, in that order. Only a step that took effect against a settlement can join it."""

    steps: list[str]
    digest: str


class Move(_Stored):
    sequence: int
    source: Status
    target: Status
    trigger: Trigger
    trigger_id: str
    at: datetime


class Conflict(_Stored):
    kind: Literal["attempt_terminal", "cross_phase_fact"]
    step: str
    phase: Phase
    attempt: int
    result_id: str
    kept: Fact
    refused: Fact


class Action(_Stored):
    """An entry of the audit trail."""

    action: ActionName
    actor: str
    reason: str
    operation_id: str
    at: datetime
    verdict: Fact | None = None


class WorkflowInstance(_Stored):
    workflow: str
    version: int
    digest: str
    key: str = msgspec.field(name="businessKey")
    saga_id: str
    request_digest: str
    status: Status
    current_step: str
    created_at: datetime
    journal: list[JournalEntry]
    start: Sealed | None = None
    direction: Literal["forward", "compensating"] = "forward"
    paused: bool = False
    failure_code: str | None = None
    """It says why the instance last called a person."""
    plan: Plan | None = None
    rounds: int = 0
    timers: dict[TimerKind, Timer] = {}
    attempts: list[Attempt] = []
    transitions: list[Move] = []
    conflicts: list[Conflict] = []
    actions: list[Action] = []
    held: list[Result] = []
    """These results came during a pause."""

    @property
    def payload(self) -> Payload | None:
        return None if self.start is None else self.start.open()

    @property
    def outputs(self) -> dict[str, Payload]:
        return {entry.step: entry.output.open() for entry in self.journal if entry.output is not None}

    @property
    def revision(self) -> int:
        """It grows with every move, answer and action. An action that names it is refused once it has."""
        answers = sum(it.outcome is not None for it in self.attempts)
        return answers + len(self.transitions) + len(self.conflicts) + len(self.actions)

    def step_of(self, action: Action) -> str | None:
        """Give the step that an entry of `actions` was about. A pause or a resume has none."""
        if action.action == "close" and action is self.actions[-1] and self.status.terminal:
            return self.current_step
        for attempt in self.attempts:
            if attempt.recovery_operation_id == action.operation_id:
                return attempt.step
        if action.action != "settle":
            return None
        # The first release sent no notice. But each move to RUNNING begins the next step.
        earlier = takewhile(lambda it: it.trigger_id != action.operation_id, self.transitions)
        return self.journal[sum(it.target == Status.RUNNING for it in earlier)].step

    def _settlements(self, step: str) -> list[Fact]:
        return [it.verdict for it in self.actions if it.verdict and self.step_of(it) == step]

    def _has_belied_success(self) -> bool:
        """Whether an owner has said that a step which was settled as succeeded had no effect."""
        return any(
            it.refused in NO_EFFECT and Fact.SUCCEEDED in self._settlements(it.step) for it in self.conflicts
        )

    def entry(self, step: str) -> JournalEntry:
        return next(entry for entry in self.journal if entry.step == step)

    def attempts_at(self, step: str, phase: Phase) -> list[Attempt]:
        return [attempt for attempt in self.attempts if (attempt.step, attempt.phase) == (step, phase)]
