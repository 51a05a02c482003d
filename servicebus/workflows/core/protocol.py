"""An orchestrator sends commands, and a step's owner answers with results. Each side refuses forgeries."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, TypeAlias

import msgspec

from servicebus.errors import InvalidMessageError
from servicebus.messages.names import message
from servicebus.workflows.core import names
from servicebus.workflows.core.definition import StepDefinition, WorkflowDefinition
from servicebus.workflows.core.errors import WorkflowError
from servicebus.workflows.core.payloads import Sealed
from servicebus.workflows.core.states import ANSWERS, FATES, Fact, Phase, fate_of_cancel

Ruling: TypeAlias = Literal["succeeded", "rejected", "fence"]
"""An operator's word to a gate: what became of the execute, or only that the target must not start again."""


class Identity(msgspec.Struct, frozen=True, rename="camel"):
    """It names one attempt at one phase of a step, with enough for a receiver to work its ids out again."""

    workflow: str
    version: int
    digest: str
    business_key: str
    saga_id: str
    step: str
    phase: Phase
    attempt: int
    effect_id: str
    """It is the same for every attempt, so other systems can deduplicate by it."""
    command_id: str
    target_phase: Phase
    target_effect_id: str
    """The `effect_id` of the operation that a cancel or a resolve is about."""

    @classmethod
    def of(
        cls, definition: WorkflowDefinition, key: str, step: str, phase: Phase, attempt: int, target: Phase
    ) -> "Identity":
        saga, version = names.saga_id(definition.name, key), definition.version
        effect = names.effect_id(saga, version, step, phase)
        return cls(
            *(definition.name, version, definition.digest, key, saga, step, phase, attempt, effect),
            names.command_id(effect, attempt),
            target,
            names.effect_id(saga, version, step, target),
        )


@message("ServiceBus.Workflow.Command")
class Command(msgspec.Struct, frozen=True, rename="camel"):
    _never_quoted = True  # A misplaced value may be a payload.

    identity: Identity
    payload: Sealed | None = None
    """The first step's execute has the start's payload here."""
    start: Sealed | None = None
    """A later step's execute has the start's payload here."""
    outputs: dict[str, Sealed] = {}
    """An execute has the earlier steps' outputs. A compensate, or a poll about one, has its own step's."""
    recovery_operation_id: str | None = None
    ruling: Ruling | msgspec.UnsetType = msgspec.UNSET
    """A notice has one. So has the compensation of a settled step, which may overtake the notice."""


@message("ServiceBus.Workflow.Result")
class Result(msgspec.Struct, frozen=True, rename="camel"):
    _never_quoted = True  # A misplaced value may be a payload.

    identity: Identity
    status: Fact
    terminal_status: Fact | None = None
    reason: str | None = None
    output: Sealed | None = None

    @property
    def id(self) -> str:
        return names.result_id(self.identity.command_id, self.status, self.terminal_status)

    @property
    def fate(self) -> Fact:
        """What it says of its target."""
        if self.identity.phase == Phase.CANCEL:
            return fate_of_cancel(self.status, self.terminal_status)
        return self.status


@message("ServiceBus.Workflow.Objection")
class Objection(msgspec.Struct, frozen=True, rename="camel"):
    """A result that belies an operator's word. The first release would file a `Result` and call nobody."""

    _never_quoted = True

    result: Result


_TARGETS = {
    Phase.EXECUTE: {Phase.EXECUTE},
    Phase.CANCEL: {Phase.EXECUTE},
    Phase.COMPENSATE: {Phase.COMPENSATE},
    Phase.RESOLVE: {Phase.EXECUTE, Phase.COMPENSATE},
}
_RULINGS = {
    (Phase.RESOLVE, Phase.EXECUTE, "succeeded"),
    (Phase.RESOLVE, Phase.EXECUTE, "rejected"),
    (Phase.RESOLVE, Phase.EXECUTE, "fence"),
    (Phase.RESOLVE, Phase.COMPENSATE, "fence"),
    (Phase.CANCEL, Phase.EXECUTE, "fence"),
    (Phase.COMPENSATE, Phase.COMPENSATE, "succeeded"),
}


def forged(identity: Identity, fault: str) -> InvalidMessageError:
    return InvalidMessageError(
        f"This message for step {identity.step!r:.140} of {identity.workflow!r:.140} "
        f"{identity.business_key!r:.270} {fault}. Nothing has changed; find out who sent it."
    )


def check_command(definition: WorkflowDefinition, command: Command) -> StepDefinition:
    identity = command.identity
    step = _check_identity(definition, identity)
    with _refusing(identity):
        for start in filter(None, (command.payload, command.start)):
            Sealed.of(start.open(), definition.steps[0].payload_contract, "Its payload")
        for name, output in command.outputs.items():
            if (source := definition.step(name)) is None:
                raise forged(identity, "has the output of an unknown step")
            Sealed.of(output.open(), source.output_contract, f"The output of {name}")
    if command.ruling and (identity.phase, identity.target_phase, command.ruling) not in _RULINGS:
        raise forged(identity, f"has the ruling {command.ruling}, which does not fit")
    if identity.target_phase == Phase.COMPENSATE and not step.compensable:
        raise forged(identity, "is about undoing a step that cannot be undone")
    return step


def check_result(definition: WorkflowDefinition, result: Result, sender: str | None) -> None:
    identity = result.identity
    step = _check_identity(definition, identity)
    if sender != step.owner:
        raise forged(identity, f"comes from {sender!r:.210}, and the step's owner is {step.owner!r}")
    terminal = FATES if result.status == Fact.ALREADY_TERMINAL else {None}
    if result.status not in ANSWERS[identity.phase] or result.terminal_status not in terminal:
        raise forged(identity, f"answers {identity.phase} with {result.status}, which does not fit")
    if result.reason is not None and names.identifier_fault(result.reason, 64, names.NAME):
        raise forged(identity, "has a reason that is no code")
    if result.output is not None:
        with _refusing(identity):
            Sealed.of(result.output.open(), step.output_contract, "Its output")


def _check_identity(definition: WorkflowDefinition, identity: Identity) -> StepDefinition:
    if (identity.workflow, identity.version) != (definition.name, definition.version):
        raise forged(identity, f"is for version {identity.version}, and not for {definition!r}")
    if identity.digest != definition.digest:
        raise InvalidMessageError(
            f"This message for step {identity.step!r:.140} was made with other steps than {definition!r} has "
            "here: their digests differ. Deploy one everywhere, and give a changed one a new version."
        )
    if (step := definition.step(identity.step)) is None:
        raise forged(identity, "names no step of the workflow")
    with _refusing(identity):
        names.check_text("Its business key", identity.business_key, 256)
    parts = (identity.business_key, identity.step, identity.phase, identity.attempt, identity.target_phase)
    fits = (
        1 <= identity.attempt <= names.LARGEST_COUNTER and identity.target_phase in _TARGETS[identity.phase]
    )
    if not fits or identity != Identity.of(definition, *parts):
        raise forged(identity, "has ids that do not follow from its other fields")
    return step


@contextmanager
def _refusing(identity: Identity) -> Iterator[None]:
    try:
        yield
    except WorkflowError as error:
        raise forged(identity, f"is refused: {error}") from None
