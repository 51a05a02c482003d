"""A gate is what a step's owner remembers of the step. It runs a handler, or answers from memory.

- A cancel, poll or compensation that comes before the execute fences it: that execute never runs.
- Once the execute's outcome is definite it never changes, and a repeated command is answered with it.
- A compensation runs only after a success. Once it has halted, only an operator can run it again.
"""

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
from servicebus.workflows.core.states import ANSWERS, FATES, Fact, Phase, fate_of_cancel, merged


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
        return not {Fact.PENDING, Fact.UNKNOWN} & {self.forward, self.compensation}

    def admit(self, step: StepDefinition, command: Command) -> Result | bool:
        """Give the answer, or False to stay silent. True means that the handler must run."""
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
        identity, fate = command.identity, result.status
        if identity.phase == Phase.CANCEL:
            self.cancel = self.cancel if self.cancel.definite else result.status
            fate = fate_of_cancel(result.status, result.terminal_status)
        elif identity.phase == Phase.RESOLVE:
            self.resolution = fate if fate.definite else Fact.PENDING
            fate = Fact.UNKNOWN if fate == Fact.HALTED else fate
        if identity.target_phase == Phase.COMPENSATE:
            fate = Fact.NONE if fate == Fact.REJECTED else fate
            self.compensation = merged(self.compensation, fate, compensation=True) or self.compensation
        elif not self.forward.definite:
            self.forward, self.reason, self.output = fate, result.reason, result.output
        return result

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
        if self.cancel == Fact.RESOLUTION_PENDING or step.cancel_mode != CancelMode.EXTERNALLY_CANCELLABLE:
            return Result(command.identity, Fact.RESOLUTION_PENDING)
        return True

    def _compensate(self, command: Command) -> Result | bool:
        done = self.forward == Fact.SUCCEEDED
        if self.compensation in (Fact.SUCCEEDED, Fact.UNKNOWN):
            return Result(command.identity, self.compensation)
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
        if target.definite:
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
