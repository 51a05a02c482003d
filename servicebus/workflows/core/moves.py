"""The state machine makes these moves. Each sends at most one command, and sets the timers.

- Only `go` changes the status. It refuses an illegal edge, logs the move, and drops the outdated timers.
- Every command is sent with a timer, and every kind of retry has a limit, at which a person is called.
- A notice to a gate is sent once and has no timer, since the instance does not wait for its answer.
"""

from datetime import datetime, timedelta

from msgspec.structs import replace

from servicebus.workflows.core import names, plan
from servicebus.workflows.core.definition import (
    MILLISECOND,
    StepDefinition,
    TimeoutPolicy,
    WorkflowDefinition,
)
from servicebus.workflows.core.errors import WorkflowError
from servicebus.workflows.core.instance import (
    Attempt,
    JournalEntry,
    Move,
    Timer,
    TimerKind,
    Trigger,
    WorkflowInstance,
)
from servicebus.workflows.core.protocol import Command, Identity, Ruling
from servicebus.workflows.core.states import TRANSITIONS, Fact, FailureCode, Phase, Status


class Moves:
    """Changes `instance` in place, and gathers the commands to send. If it raises, keep neither."""

    def __init__(self, definition: WorkflowDefinition, instance: WorkflowInstance, now: datetime) -> None:
        self.definition = definition
        self.instance = instance
        self.now = now
        self.commands: list[Command] = []
        self.trigger: tuple[Trigger, str] = ("event", "")

    @property
    def step(self) -> StepDefinition:
        return next(step for step in self.definition.steps if step.name == self.instance.current_step)

    @property
    def entry(self) -> JournalEntry:
        return self.instance.entry(self.instance.current_step)

    @property
    def polls(self) -> list[Attempt]:
        """These are the polls of the latest round."""
        attempts = self.instance.attempts_at(self.instance.current_step, Phase.RESOLVE)
        return [attempt for attempt in attempts if attempt.round == self.instance.rounds]

    def advance(self) -> None:
        if self.instance._has_belied_success():
            self.escalate("cross_phase_fact_conflict")
            return
        later = self.definition.steps[self.definition.steps.index(self.step) + 1 :]
        if later or self.instance.status == Status.MANUAL_INTERVENTION:
            self.go(Status.RUNNING)
        if later:
            self.instance.current_step = later[0].name
            self.send(Phase.EXECUTE)
        else:
            self.go(Status.COMPLETED)

    def succeed(self) -> None:
        if self.entry.timed_out and self.step.timeout_policy == TimeoutPolicy.COMPENSATE_LATE_SUCCESS:
            self.unwind()
        else:
            self.advance()

    def unwind(self) -> None:
        if (fault := plan.adopt(self.definition, self.instance)) is not None:
            self.escalate(fault)
        else:
            self.compensate_next()

    def compensate_next(self, recovery: str | None = None) -> None:
        left = plan.unfinished(self.definition, self.instance)
        stalled = left[0] if left and left[0].compensation != Fact.PENDING else None
        if left is None or (stalled and not self.instance.attempts_at(stalled.step, Phase.COMPENSATE)):
            self.escalate("compensation_plan_drift")
            return
        if stalled:
            # A late effect had interrupted this entry, which is taken up where it was.
            self.instance.current_step = stalled.step
            if stalled.compensation == Fact.UNKNOWN:
                self.open_round()
            else:
                self.escalate("compensation_halted")
            return
        if left or self.instance.status != Status.COMPENSATING:
            self.go(Status.COMPENSATING)
        if left:
            self.instance.current_step = left[0].step
            self.send(Phase.COMPENSATE, recovery)
        else:
            self.go(Status.COMPENSATED)

    def compensate_again(self) -> None:
        # A poll's "not undone" can be older than a late HALTED, which only a person may lift.
        if self.entry.compensation == Fact.HALTED:
            self.escalate("compensation_halted")
            return
        # A late poll may have booked the success. A timer still only asks again: it never moves the plan on.
        if self.entry.compensation != Fact.SUCCEEDED:
            self.entry.compensation = Fact.PENDING
        if self._attempts_made(Phase.COMPENSATE) >= self.definition.compensate_max_attempts:
            self.escalate("compensation_attempts_exhausted")
        else:
            self.go(Status.COMPENSATING)
            self.send(Phase.COMPENSATE)

    def cancel(self) -> None:
        if self._attempts_made(Phase.CANCEL) >= self.definition.cancel_max_attempts:
            self.escalate("cancel_attempts_exhausted")
        else:
            self.go(Status.CANCELLING)
            self.send(Phase.CANCEL)

    def open_round(self, recovery: str | None = None) -> None:
        if not self.step.external:
            self.escalate("unknown_not_allowed")
            return
        self.go(Status.WAITING_RESOLUTION)
        self.instance.rounds += 1
        self.entry.resolution = Fact.PENDING
        self.arm("budget", self.step.resolving.budget, "budget", self.instance.rounds)
        self.send(Phase.RESOLVE, recovery)

    def poll_again(self) -> None:
        if len(self.polls) >= self.definition.resolve_max_attempts:
            self.escalate("resolve_attempts_exhausted")
        else:
            self.go(Status.WAITING_RESOLUTION)
            self.send(Phase.RESOLVE)

    def poll_later(self, answered: Attempt) -> None:
        most, newest = self.definition.resolve_max_attempts, self.polls[-1]
        if len(self.polls) >= most:
            # The last poll gets its whole timeout, whatever earlier ones say meanwhile.
            if answered is newest:
                self.escalate("resolve_attempts_exhausted")
        elif "poll" not in self.instance.timers:
            self.instance.timers.pop("step", None)
            self.arm("poll", self.step.resolving.budget / most, "poll", newest.number)

    def escalate(self, code: FailureCode) -> None:
        if self.instance.status != Status.MANUAL_INTERVENTION:
            self.go(Status.MANUAL_INTERVENTION)
        self.instance.failure_code = code

    def go(self, target: Status) -> None:
        instance = self.instance
        self._check_edge(instance.status, target)
        move = Move(len(instance.transitions) + 1, instance.status, target, *self.trigger, self.now)
        instance.transitions.append(move)
        instance.status = target
        budget = ["budget"] if target == Status.WAITING_RESOLUTION else []
        kept = [] if target.terminal else ["deadline", *budget]
        instance.timers = {kind: timer for kind, timer in instance.timers.items() if kind in kept}

    def send(self, phase: Phase, recovery: str | None = None) -> None:
        instance, step, number = self.instance, self.step, self._attempts_made(phase) + 1
        target = Phase.COMPENSATE if instance.direction == "compensating" else Phase.EXECUTE
        round = instance.rounds if phase == Phase.RESOLVE else 0
        instance.attempts.append(Attempt(step.name, phase, number, target, self.now, round, recovery))
        identity = Identity.of(self.definition, instance.key, step.name, phase, number, target)
        outputs = {entry.step: entry.output for entry in instance.journal if entry.output is not None}
        if phase == Phase.EXECUTE and step is self.definition.steps[0]:
            command = Command(identity, payload=instance.start)
        elif phase == Phase.EXECUTE:
            command = Command(identity, start=instance.start, outputs=outputs)
        else:
            undoing = target == Phase.COMPENSATE
            own = {name: it for name, it in outputs.items() if undoing and name == step.name}
            command = Command(identity, outputs=own, recovery_operation_id=recovery)
        if phase == Phase.COMPENSATE and instance._settlements(step.name):
            command = replace(command, ruling="succeeded")
        self.commands.append(command)
        self.arm("step", step.timeout, phase, number)

    def notify(self, step: str, phase: Phase, target: Phase, operation_id: str, ruling: Ruling) -> None:
        instance = self.instance
        number, output = len(instance.attempts_at(step, phase)) + 1, instance.entry(step).output
        instance.attempts.append(Attempt(step, phase, number, target, self.now, 0, operation_id))
        identity = Identity.of(self.definition, instance.key, step, phase, number, target)
        own = {} if output is None else {step: output}
        self.commands.append(Command(identity, None, None, own, operation_id, ruling))

    def arm(self, kind: TimerKind, after: timedelta, label: str, count: int) -> None:
        id = names.timer_id(self.instance.saga_id, self.instance.current_step, label, count)
        self.instance.timers[kind] = Timer(id, self.now + after // MILLISECOND * MILLISECOND)

    def _attempts_made(self, phase: Phase) -> int:
        return len(self.instance.attempts_at(self.instance.current_step, phase))

    def _check_edge(self, source: Status, target: Status) -> None:
        by_operator = self.trigger[0] == "admin"
        if target not in TRANSITIONS[source] or (source == Status.MANUAL_INTERVENTION and not by_operator):
            code = "transition_illegal"
        elif target == Status.RUNNING and any(
            it.compensation == Fact.SUCCEEDED for it in self.instance.journal
        ):
            code = "transition_forward_after_compensation"
        elif target == Status.MANUALLY_CLOSED and not any(
            it.action == "close" for it in self.instance.actions
        ):
            code = "transition_manual_close_unaudited"
        else:
            return
        name = f"{self.instance.workflow} {self.instance.key!r}"
        raise WorkflowError(code, f"Workflow {name} may not go from {source} to {target}. It is unchanged.")
