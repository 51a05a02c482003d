"""What goes into the engine, and what comes out."""

from collections.abc import Collection, Sequence
from contextvars import Context, copy_context
from dataclasses import dataclass
from typing import Any

import msgspec

from servicebus.engine.definition import Step, Transition
from servicebus.messages.names import message
from servicebus.messages.outgoing import Outgoing
from servicebus.pipeline.drops import Drop
from servicebus.pipeline.incoming import Incoming
from servicebus.pipeline.runtime import Runtime


@message("ServiceBus.Cancel")
@dataclass(frozen=True)
class Cancel:
    """The input of `bus.cancel`."""

    reason: str


def cancel_name(saga: str) -> str:
    """The name of the step has a colon, which no handler's own name has."""
    return f"{saga}.bus:cancel"


class Input(msgspec.Struct, frozen=True):
    """A message, a timeout or a direct call, for one saga."""

    step: Step
    incoming: Incoming
    mark: str
    """What the saga keeps of the input, in order to know a repeat."""
    runtime: Runtime
    """The worker that took the message, or the connection that made the call."""
    instance: str | None = None
    """The only instance that the input is meant for."""
    span: Any = None
    """The span of its delivery. A lane's task serves many traces."""
    second_mark: str | None = None
    context: Context = msgspec.field(default_factory=copy_context)
    """The context of its delivery, or of its caller. Each run of its handler begins from this."""


class InputResult(msgspec.Struct, frozen=True):
    ran: bool = False
    """Whether its handler was run."""
    error: Exception | None = None
    duplicate: bool = False
    dropped: Drop | None = None
    transition: Transition | None = None
    """This is set if the input was applied."""
    effects: Sequence[Outgoing] = ()
    dead_timeouts: Collection[str] = ()
    deletes: bool = False
    """Whether the record is to be deleted once the input is acknowledged."""


class BatchResult(msgspec.Struct, frozen=True):
    results: Sequence[InputResult]
    """There is one for each input that was reached. They hold only if there is no `error`."""
    error: Exception | None = None
    """Why the batch could not be loaded or saved. After an outage it may have been saved all the same."""
