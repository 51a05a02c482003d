"""What a handler knows of its message, and its way to send more."""

from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from datetime import datetime, timedelta
from types import MappingProxyType
from typing import Any, TypeVar, get_origin

from servicebus.errors import InvalidMessageError, UsageError
from servicebus.messages import headers as h
from servicebus.messages import limits
from servicebus.messages.checks import check_sent_name
from servicebus.messages.identity import effect_id
from servicebus.messages.outgoing import Outgoing
from servicebus.pipeline.incoming import Incoming
from servicebus.pipeline.middleware import Withheld
from servicebus.pipeline.routing import Router, due_time, with_slip
from servicebus.pipeline.units import UnitHolder
from servicebus.ports.clock import to_millis

T = TypeVar("T")


class Effects:
    """What one run of a handler wants sent. A second run for the same message gives the same ids."""

    __slots__ = ("_position", "_router", "_scope", "_size", "holder", "messages", "now", "open")

    def __init__(self, router: Router, scope: tuple[str, str, str, str], now: datetime) -> None:
        self.messages: list[Outgoing] = []
        self.now = now
        self.open = True
        self.holder: UnitHolder | None = None
        self._router = router
        self._scope = scope
        self._position = 0
        self._size = 0

    def check_open(self) -> None:
        if not self.open:
            raise UsageError(
                "This context's handler has returned, so nothing more can leave with its result. "
                "Finish the work before the handler returns, or use bus.send."
            )

    def add(
        self,
        message: object,
        *,
        to: str | None,
        headers: Mapping[str, str] | None,
        salt: tuple[str, ...] = (),
    ) -> Outgoing:
        self.check_open()
        advice = "Spread the work over several messages."
        limits.check("This handler's output", self._position + 1, limits.EFFECTS, advice, "messages")
        id = effect_id(*self._scope, self._router.codec(message).name, self._position, *salt)
        outgoing = self._router.compose(message, id=id, to=to, headers=headers, now=to_millis(self.now))
        size = self._size + outgoing.size()
        limits.check("This handler's output", size, limits.EFFECT_BYTES, advice)
        self._size = size
        self._position += 1
        self.messages.append(outgoing)
        return outgoing


running: ContextVar[Effects | None] = ContextVar("servicebus_running_handler", default=None)


def in_handler_of(data_type: str, key: str) -> bool:
    effects = running.get()
    return effects is not None and effects.open and effects._scope[:2] == (data_type, key)


def refuse_inside_handler(verb: str, instead: str | None = None) -> None:
    if (effects := running.get()) is not None and effects.open:
        raise UsageError(
            f"bus.{verb} inside a handler would send even if the handler then fails. "
            f"Use context.{instead or verb}, or pass immediate=True if that is what you want."
        )


class ConsumeContext:
    """A handler's context. Its sends are not awaited: they leave only once the handler has succeeded."""

    __slots__ = ("_effects", "_incoming", "_router")

    def __init__(self, incoming: Incoming, effects: Effects, router: Router) -> None:
        self._incoming = incoming
        self._effects = effects
        self._router = router

    @property
    def message_id(self) -> str:
        """The same on every attempt, which makes it an idempotency key for outside calls."""
        return self._incoming.id

    @property
    def headers(self) -> Mapping[str, Any]:
        return MappingProxyType(self._incoming.envelope.headers)

    @property
    def attempt(self) -> int:
        """1 at first, and one more after each failure that spent an attempt."""
        return self._incoming.envelope.count(h.RETRY_COUNT) + 1

    @property
    def now(self) -> datetime:
        """When this run began, in UTC, by the bus's clock."""
        return self._effects.now

    @property
    def transaction(self) -> Any:
        """The store's own session or connection. What is written through it commits with this message."""
        self._effects.check_open()
        if self._incoming.transaction is None:
            raise UsageError("This handler runs in no transaction. Register it with transactional=True.")
        return self._incoming.transaction

    def transaction_as(self, cls: type[T]) -> T:
        """`transaction`, checked to be of this class, so that a type checker knows it."""
        transaction: T = self.transaction
        if not isinstance(transaction, get_origin(cls) or cls):
            found = type(transaction)
            raise UsageError(
                f"context.transaction is a {found.__module__}.{found.__name__}, not a "
                f"{cls.__module__}.{cls.__name__}. Ask for the class that this bus's store gives."
            )
        return transaction

    def send(
        self,
        message: object,
        *,
        to: str | Sequence[str] | None = None,
        then: Sequence[str] | None = None,
        after: timedelta | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        """Send to `to`, else the type's route, else this endpoint if it handles the type. See `Bus.send`."""
        due_at = None if after is None else due_time(self.now, after)
        if then is not None:
            headers = with_slip(headers, then)
        for queue in self._router.destinations(message, to):
            if (effect := self._add(message, queue, headers)) is not None:
                effect.due_at = due_at

    def publish(self, message: object, *, headers: Mapping[str, str] | None = None) -> None:
        """Send to every endpoint that handles the type."""
        self._add(message, None, headers)

    def reply(self, message: object, *, headers: Mapping[str, str] | None = None) -> None:
        """Send to the endpoint that the message came from, and to the saga there that sent it."""
        envelope = self._incoming.envelope
        if not (source := envelope.text(h.SOURCE)):
            raise InvalidMessageError(
                f"{self._incoming.codec.name} has no {h.SOURCE} header, so there is nobody to reply to. "
                "Have its sender set one, or use context.send."
            )
        self._reply(message, source, envelope.text(h.REQUEST_ID), headers)

    def _reply(
        self, message: object, source: str, request: str | None, headers: Mapping[str, str] | None
    ) -> None:
        if request is not None:
            headers = {**(headers or {}), h.RESPONSE_ID: request}
        self._add(message, check_sent_name(f"The {h.SOURCE} header", source), headers)

    def _add(self, message: object, to: str | None, headers: Mapping[str, str] | None) -> Outgoing | None:
        try:
            return self._effects.add(message, to=to, headers=headers)
        except Withheld:
            return None
