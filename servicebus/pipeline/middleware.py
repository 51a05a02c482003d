"""Users' code around each handler and each send. One that does not call `proceed` is a filter."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias, TypeVar

from servicebus.errors import MessageRefusedError, UsageError
from servicebus.messages.outgoing import Outgoing
from servicebus.pipeline.drops import Drop

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class SendContext:
    """What outgoing middleware knows of a message."""

    message_id: str
    to: str | None
    """The queue, or None for a publish."""
    headers: dict[str, str]
    """Change them before `proceed`."""


IncomingMiddleware: TypeAlias = Callable[[object, Any, Callable[[], Awaitable[None]]], Awaitable[None]]
OutgoingMiddleware: TypeAlias = Callable[[object, SendContext, Callable[[], None]], None]


class Filtered(Exception):
    """Incoming middleware ended a run whose handler had not succeeded. The message is done with."""

    def __init__(self, messages: Sequence[Outgoing], drop: Drop = Drop.FILTERED) -> None:
        self.drop = drop
        self.messages = messages
        """What the middleware itself sent."""


class Withheld(MessageRefusedError):
    """Outgoing middleware did not let a message go."""


def chain(layers: Sequence[Callable[..., T]], message: object, context: object, last: Callable[[], T]) -> T:
    """Call the first layer, with a `proceed` that calls the next."""
    if not layers:
        return last()
    inner = [partial(chain, layers[1:], message, context, last)]

    def proceed() -> T:
        if not inner:
            raise UsageError("Middleware called proceed twice. For another attempt, let the error through.")
        return inner.pop()()

    return layers[0](message, context, proceed)
