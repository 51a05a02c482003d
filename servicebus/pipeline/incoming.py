"""The values that travel through the pipeline, and what a handler or a step must offer."""

from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Executor
from contextvars import Context
from typing import Any, Protocol, TypeAlias

import msgspec

from servicebus.messages.codec import MessageCodec
from servicebus.messages.envelope import Envelope
from servicebus.pipeline.lines import Line
from servicebus.pipeline.poison import Failure
from servicebus.pipeline.retry import RetryPolicy
from servicebus.ports.transport import IDelivery


class Incoming(msgspec.Struct):
    """A readable message on its way to one handler."""

    envelope: Envelope
    id: str
    codec: MessageCodec[Any]
    """The codec of the type that the handler takes."""
    untouched: Any = None
    """A decoded copy that no handler has had yet, or None."""
    reader: MessageCodec[Any] | None = None
    """The codec of the message's own type, which may derive from the handler's."""
    transaction: Any = None
    """The store's own session or connection, while a transactional handler runs."""
    thread: Executor | None = None
    """The thread that this transaction belongs to, if the handler is a plain `def`."""
    has_permit: bool = False
    """Whether the permit of its handler's limit was taken before that transaction."""
    saga: tuple[str, str] | None = None
    """The data type and the key of the saga whose order it has to keep."""
    line: Line | None = None
    """The line of the pool that it has a place in, or is `waiting` for."""
    waiting: bool = False
    throttle: Line | None = None
    """The line of its saga's own limit, whose place it keeps while it waits for the saga."""
    put_off: bool = False
    """Whether it has gone back to its queue, although its saga's batch still lists it."""
    context: Context | None = None
    """The context that its handler last ran in, unless that is the delivery's own."""

    def peek(self) -> Any:
        if self.untouched is None:
            self.untouched = (self.reader or self.codec).decode(self.envelope.body, self.envelope.headers)
        return self.untouched

    def take(self) -> Any:
        """Give a copy for one run of a handler, which may change it."""
        message = self.peek()
        self.untouched = None
        return message


class HandlerResult(msgspec.Struct, frozen=True):
    error: Exception | None = None
    saga_key: str | None = None
    lost_saves: int = 0
    """How many saves lost to another writer before `error`."""
    after_ack: Callable[[], Awaitable[None]] | None = None
    saga_type: str | None = None


class IHandler(Protocol):
    @property
    def name(self) -> str:
        """The name is unique among the handlers of its type, and travels with retries."""

    @property
    def codec(self) -> MessageCodec[Any]: ...

    @property
    def retry(self) -> RetryPolicy: ...

    def accepts(self, envelope: Envelope) -> bool:
        """Say whether this message of the handler's type is meant for it."""

    def handle(self, incoming: Incoming) -> Awaitable[HandlerResult | None]:
        """Handle the message. A handler with nothing more to report gives None, or raises its error.

        All of a message's handlers are called before any is awaited, so a saga can take its place in line.
        """


class Received(msgspec.Struct, frozen=True):
    """A delivery in the pipeline. A step that learns more about it passes on a copy."""

    delivery: IDelivery
    envelope: Envelope
    """The delivery's envelope, with an id even if it came without one."""
    id: str
    suspect: bool
    handlers: Sequence[IHandler] = ()
    reader: MessageCodec[Any] | None = None
    body: Any = None


class FailedCopy(msgspec.Struct, frozen=True):
    """A failure, and the copy of the message that only the failed handler will be given."""

    failure: Failure
    envelope: Envelope
    retry: RetryPolicy
    lost_saves: int = 0
    context: Context | None = None
    """The failure is reported in this, which has what the handler bound."""


class Handled(msgspec.Struct, frozen=True):
    """What became of a delivery. It is acknowledged once each failure has its copy in a queue."""

    failed: Sequence[FailedCopy] = ()
    after_ack: Sequence[Callable[[], Awaitable[None]]] = ()
    filtered: int = 0
    """How many handlers middleware kept it from."""
    taken_back: bool = False
    """It has neither run nor been copied. Acknowledging would delete a timeout whose lease has ended."""


Proceed: TypeAlias = Callable[[Received], Awaitable[Handled]]
PipelineStep: TypeAlias = Callable[[Proceed, Received], Awaitable[Handled]]
"""A step calls `proceed` to go on, or gives a result of its own. What it raises fails the message."""
