"""Pure handlers are given these values, and the bus itself sends them these messages."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Final, Generic, Literal, TypeAlias, TypeVar, overload

from servicebus.errors import ConfigurationError
from servicebus.messages.checks import check_name
from servicebus.messages.codec import message_codec
from servicebus.messages.names import message

State = TypeVar("State")
Payload = TypeVar("Payload")
Answer = TypeVar("Answer")

Status: TypeAlias = Literal[
    "pending", "running", "compensating", "completed", "failed", "compensated", "cancelled"
]
TERMINAL: Final = frozenset({"completed", "failed", "compensated", "cancelled"})


@dataclass(slots=True)
class Saga(Generic[State]):
    """A handler gets this private copy of an instance. Edit or replace `state`, and only read the rest."""

    state: State
    key: str
    id: str = ""
    status: Status = "running"
    version: int = 0
    """It counts the instance's transitions."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Context:
    """This is all that a handler may know of the world."""

    now: datetime
    message_id: str
    headers: Mapping[str, Any]
    attempt: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Instance(Generic[State]):
    """An instance as it is saved."""

    id: str
    key: str
    state: State
    status: Status
    version: int
    created_at: datetime
    updated_at: datetime
    completed_at: datetime | None
    result: Any
    reason: str | None
    compensation_error: str | None
    parent: str | None
    """The id of the instance that spawned it."""


@message("ServiceBus.ChildEnded")
@dataclass(frozen=True)
class ChildEnded:
    """Handle it to hear how a child ended."""

    saga: str
    key: str
    status: str
    result: Any = None
    reason: str | None = None


@message("ServiceBus.TimedOut")
@dataclass(frozen=True)
class TimedOut:
    """An instance gets this if it is still open after its `timeout`. With no handler, the instance fails."""


@message("ServiceBus.Signal")
@dataclass(frozen=True)
class NoPayload: ...


@dataclass(frozen=True, slots=True)
class Signal(Generic[Payload]):
    name: str
    payload: type[Any]


@dataclass(frozen=True, slots=True)
class Query(Generic[Answer]):
    name: str


@overload
def define_signal(name: str) -> Signal[None]: ...
@overload
def define_signal(name: str, payload: type[Payload]) -> Signal[Payload]: ...
def define_signal(name: str, payload: type[Any] = NoPayload) -> Signal[Any]:
    """Declare a call that changes an open instance. `payload` is a class such as a message has."""
    return Signal(trimmed("A signal's name", name), message_codec(payload).hint)


@overload
def define_query(name: str) -> Query[Any]: ...
@overload
def define_query(name: str, answer: type[Answer]) -> Query[Answer]: ...
def define_query(name: str, answer: object = None) -> Query[Any]:
    """Declare a question to an instance. `answer` is only for type checkers."""
    return Query(trimmed("A query's name", name))


def trimmed(what: str, name: object) -> str:
    if isinstance(name, str) and not name.strip():
        raise ConfigurationError(f"{what} is blank. Give it one.")
    return check_name(what, name.strip() if isinstance(name, str) else name)
