"""A sink is given a `Command`, and answers with a `Receipt`."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Literal, TypeAlias, get_args

from servicebus.dsl.commands.effects import Kind
from servicebus.errors import ServiceBusError, UsageError

FailureClass: TypeAlias = Literal[
    "rejected", "rate_limited", "unavailable", "timeout", "invalid_response", "misconfigured"
]


@dataclass(frozen=True, slots=True, kw_only=True)
class Command:
    id: str
    """It is the same on every attempt, so a sink can deduplicate by it."""
    kind: Kind
    worker: str
    topic: str
    payload: str
    """It is canonical JSON."""
    correlation_key: str
    execution_id: str
    """The commands of one transition share it."""
    headers: Mapping[str, str]
    attempt: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Receipt:
    """Whoever runs the work confirms with this that it has taken the command for good."""

    kind: Kind
    worker: str
    run_id: str
    accepted_at: datetime


Sink: TypeAlias = Callable[[Command], Awaitable[Receipt]]


class CommandError(ServiceBusError):
    """Raise this from a sink to say which class of failure it met. The command is tried again."""

    def __init__(self, failure: FailureClass) -> None:
        if failure not in (known := get_args(FailureClass)):
            raise UsageError(f"CommandError was given {failure!r}. Pass one of: {', '.join(known)}.")
        super().__init__(failure)
        self.failure = failure
