"""A gate is what a step's owner remembers of the step. It runs a handler, or answers from memory.

- A cancel, poll or compensation that comes before the execute fences it: that execute never runs.
- Once the execute's outcome is definite it never changes, and a repeated command is answered with it.
- A compensation runs only after a success. Once it has halted, only an operator can run it again.
- An operator's ruling runs no handler. It decides what the gate does not know, and never what it does.
"""

from typing import Final

import msgspec

from servicebus.errors import TerminalError
from servicebus.workflows.core import names
from servicebus.workflows.core.definition import CancelMode, StepDefinition
from servicebus.workflows.core.outcomes import (
    AlreadyTerminal,
    CancelOutcome,
    Halted,
    Outcome,
    Succeeded,
    Unknown,
)
from servicebus.workflows.core.payloads import Sealed
from servicebus.workflows.core.protocol import Command, Result
from servicebus.workflows.core.states import ANSWERS, FATES, NO_EFFECT, Fact, Phase, merged

# A gate keeps these as its reason, since the first release would refuse a record with a new field.
SETTLED: Final = "operator.settled"
FENCED: Final = "operator.fenced"
CLOSED: Final = "operator.closed"
_UNDECIDED: Final = (Fact.NONE, Fact.PENDING, Fact.UNKNOWN, Fact.HALTED)


class Gate(msgspec.Struct, rename="camel", omit_defaults=True, forbid_unknown_fields=True):
    """A gate belongs to one step of one instance. Its methods change it in place."""

    digest: str
    forward: Fact = Fact.NONE
    cancel: Fact = Fact.NONE
    compensation: Fact = Fact.NONE
    resolution: Fact = Fact.NONE
    reason: str | None = None
    output: Sealed | None = None

    @property
    def settled(self) -> bool:
        return self.reason == FENCED or not {Fact.PENDING, Fact.UNKNOWN} & {self.forward, self.compensation}

    def admit(self, step: StepDefinition, command: Command) -> Result | bool:
        """Give the answer, or False to stay silent. True means that the handler must run."""
        if command.ruling:
            self._take_ruling(command)
        match command.identity.phase:
            case Phase.EXECUTE:
                return self._execute(command)
            case Phase.CANCEL:
                return self._cancel(step, command)
            case Phase.COMPENSATE:
                return self._compensate(command)
            case Phase.RESOLVE:
                return self._resolve(command)

    def record(self, step: StepDefinition, command: Command, outcome: Outcome | CancelOutcome) -> Result:
        """Take in what the handler said. The answer is its own, even if the record has moved on since."""
        result = _result_of(step, command, outcome)
        identity, fate = command.identity, result.fate
        if identity.phase == Phase.CANCEL:
            self.cancel = self.cancel if self.cancel.definite else result.status
        elif identity.phase == Phase.RESOLVE:
            self.resolution = fate if fate.definite else Fact.PENDING
            fate = Fact.UNKNOWN if fate == Fact.HALTED else fate
        if identity.target_phase == Phase.COMPENSATE:
            fate = Fact.NONE if fate == Fact.REJECTED else fate
            self.compensation = merged(self.compensation, fate, compensation=True) or self.compensation
        elif self._is_open_to(fate):
            self.forward, self.reason, self.output = fate, result.reason, result.output
        return result

    def objects(self, command: Command, result: Result) -> bool:
        """Say whether the result belies an operator's word. Ask the gate as it was before the command."""
        fate, undoing = result.fate, command.identity.target_phase == Phase.COMPENSATE
        if undoing:
            return fate == Fact.SUCCEEDED and (command.ruling == "fence" or self.reason == CLOSED)
        if command.ruling == "fence" and command.identity.phase == Phase.CANCEL:
            return fate not in NO_EFFECT
        if command.ruling == "succeeded" or (self.reason, self.forward) == (SETTLED, Fact.SUCCEEDED):
            return fate in NO_EFFECT
        return fate == Fact.SUCCEEDED and (bool(command.ruling) or self.reason in (SETTLED, FENCED))

    def _is_open_to(self, fate: Fact) -> bool:
        if (self.reason, self.forward) == (SETTLED, Fact.REJECTED):
            return fate == Fact.SUCCEEDED  # An effect exists, whatever an operator has said.
        return not self.forward.definite and (fate.definite or self.reason != FENCED)

    def _take_ruling(self, command: Command) -> None:
        undoing = command.identity.target_phase == Phase.COMPENSATE
        if undoing or command.ruling == "succeeded":
            if self.forward in _UNDECIDED or (self.reason, self.forward) == (SETTLED, Fact.REJECTED):
                self.forward, self.reason = Fact.SUCCEEDED, SETTLED
                self.output = command.outputs.get(command.identity.step)
            if command.ruling == "fence" and self.compensation != Fact.SUCCEEDED:
                self.compensation = Fact.HALTED
                self.reason = CLOSED if self.forward == Fact.SUCCEEDED else self.reason
        elif command.ruling == "rejected" and self.forward in _UNDECIDED:
            self.forward, self.reason = Fact.REJECTED, SETTLED
        elif self.forward in (Fact.PENDING, Fact.UNKNOWN):
            self.forward, self.reason = Fact.UNKNOWN, FENCED

    def _execute(self, command: Command) -> Result | bool:
        if self.forward in (Fact.NONE, Fact.PENDING):
            self.forward = Fact.PENDING
            return True
        if self.forward == Fact.CANCELLED:
            return False
        return Result(command.identity, self.forward, None, self.reason, self.output)

    def _cancel(self, step: StepDefinition, command: Command) -> Result | bool:
        if self.forward in (Fact.NONE, Fact.CANCELLED):
            self.forward, self.cancel = Fact.CANCELLED, Fact.CANCEL_CONFIRMED
            return Result(command.identity, Fact.CANCEL_CONFIRMED)
        if self.forward in FATES:
            return Result(command.identity, Fact.ALREADY_TERMINAL, self.forward, self.reason, self.output)
        can_cancel = step.cancel_mode == CancelMode.EXTERNALLY_CANCELLABLE
        if self.cancel == Fact.RESOLUTION_PENDING or command.ruling or not can_cancel:
            return Result(command.identity, Fact.RESOLUTION_PENDING)
        return True

    def _compensate(self, command: Command) -> Result | bool:
        done = self.forward == Fact.SUCCEEDED
        if self.compensation in (Fact.SUCCEEDED, Fact.UNKNOWN):
            return Result(command.identity, self.compensation)
        if self.reason == CLOSED:
            return Result(command.identity, Fact.HALTED, None, CLOSED)
        if self.compensation == Fact.HALTED and not (done and command.recovery_operation_id):
            return Result(command.identity, Fact.HALTED, None, "compensation_already_halted")
        if not done:
            # There is nothing to undo, and an execute that came now would never be undone.
            self.compensation = Fact.HALTED
            self.forward = Fact.HALTED if self.forward == Fact.NONE else self.forward
            return Result(command.identity, Fact.HALTED, None, "compensation_contract_violation")
        self.compensation, self.resolution = Fact.PENDING, Fact.NONE
        return True

    def _resolve(self, command: Command) -> Result | bool:
        forward = command.identity.target_phase == Phase.EXECUTE
        target = self.forward if forward else self.compensation
        if target == Fact.NONE:
            if forward:
                self.forward, self.reason = Fact.REJECTED, "never_started"
            return Result(command.identity, Fact.REJECTED, None, "never_started")
        if target.definite and forward:
            fate = Fact.REJECTED if target == Fact.CANCELLED else target
            return Result(command.identity, fate, None, self.reason, self.output)
        if target.definite or command.ruling:
            return Result(command.identity, target)
        if self.resolution == Fact.HALTED and not command.recovery_operation_id:
            return Result(command.identity, Fact.HALTED, None, "resolution_already_halted")
        return True


def _result_of(step: StepDefinition, command: Command, outcome: Outcome | CancelOutcome) -> Result:
    identity = command.identity
    if isinstance(outcome, Unknown) and identity.phase == Phase.EXECUTE and not step.external:
        outcome = Halted("unknown_not_allowed")
    inner = outcome.outcome if isinstance(outcome, AlreadyTerminal) else outcome
    terminal = None if inner is outcome else getattr(inner, "fact", Fact.NONE)
    known = isinstance(outcome, Outcome | CancelOutcome) and outcome.fact in ANSWERS[identity.phase]
    if not known or terminal not in (None, *FATES):
        raise TerminalError(
            f"The {identity.phase} handler of step {step.name} returned {type(outcome).__name__}. "
            f"Return the outcome for one of these: {', '.join(sorted(ANSWERS[identity.phase]))}."
        )
    reason, output = inner.reason, None
    if reason is not None and names.identifier_fault(reason, 64, names.NAME):
        reason = "participant_reason_code_invalid"
    if isinstance(inner, Succeeded) and inner.output is not None and identity.target_phase == Phase.EXECUTE:
        output = Sealed.of(inner.output, step.output_contract, f"The output of step {step.name}")
    return Result(identity, outcome.fact, terminal, reason, output)
