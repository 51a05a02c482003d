"""A step's handler answers with these. An exception is no answer: it is retried, and nothing is undone."""

from dataclasses import dataclass, field
from typing import ClassVar, TypeAlias

from servicebus.workflows.core.states import Fact


@dataclass(frozen=True, slots=True)
class Succeeded:
    """The effect exists. `output` is for later steps, and for this step's compensation."""

    fact: ClassVar = Fact.SUCCEEDED
    output: object = field(default=None, repr=False)
    reason: str | None = None


@dataclass(frozen=True, slots=True)
class Rejected:
    """This promises that no effect exists, or ever will."""

    fact: ClassVar = Fact.REJECTED
    reason: str | None = None


@dataclass(frozen=True, slots=True)
class Unknown:
    """An effect may exist elsewhere."""

    fact: ClassVar = Fact.UNKNOWN
    reason: str | None = None


@dataclass(frozen=True, slots=True)
class Halted:
    """A person must look."""

    fact: ClassVar = Fact.HALTED
    reason: str | None = None


@dataclass(frozen=True, slots=True)
class CancelConfirmed:
    """This promises that the execute has not taken effect, and never can."""

    fact: ClassVar = Fact.CANCEL_CONFIRMED
    reason: str | None = None


@dataclass(frozen=True, slots=True)
class AlreadyTerminal:
    """The cancel came too late, and this is how the execute ended."""

    fact: ClassVar = Fact.ALREADY_TERMINAL
    outcome: Succeeded | Rejected | Halted


@dataclass(frozen=True, slots=True)
class ResolutionPending:
    """The cancel has settled nothing, so the step will be polled."""

    fact: ClassVar = Fact.RESOLUTION_PENDING
    reason: str | None = None


Outcome: TypeAlias = Succeeded | Rejected | Unknown | Halted
CompensateOutcome: TypeAlias = Succeeded | Unknown | Halted
CancelOutcome: TypeAlias = CancelConfirmed | AlreadyTerminal | ResolutionPending
