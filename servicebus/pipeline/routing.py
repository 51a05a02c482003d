"""From a user's object to a checked message with a destination."""

from collections.abc import Callable, Collection, Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any

from servicebus.errors import ConfigurationError, InvalidMessageError, UsageError
from servicebus.messages import headers as h
from servicebus.messages import limits
from servicebus.messages.addresses import write_slip
from servicebus.messages.checks import check_sent_name
from servicebus.messages.codec import MessageCodec, message_codec
from servicebus.messages.generics import check_unambiguous
from servicebus.messages.lineage import ancestors, message_bases
from servicebus.messages.outgoing import Outgoing
from servicebus.pipeline.middleware import OutgoingMiddleware, SendContext, Withheld, chain
from servicebus.ports.clock import due_millis
from servicebus.telemetry.recorder import with_trace

_LONGEST_DELAY = timedelta(days=730)

# RabbitMQ routes by the first two, and Node reads the others in place of the usual names.
_REFUSED_HEADERS = h.RESERVED | {
    "CC",
    "BCC",
    "messageId",
    "messageType",
    "sourceAddress",
    "destinationAddress",
}


class Router:
    def __init__(
        self,
        endpoint: str,
        routes: Mapping[type, str],
        handled: Collection[str],
        sent: dict[type, MessageCodec[Any]],
        middleware: Sequence[OutgoingMiddleware] = (),
        check_new_class: Callable[[type], None] = lambda _: None,
    ) -> None:
        """`sent` gains every class that is sent, once `check_new_class` has let it pass."""
        self._check_new_class = check_new_class
        self._published: set[type] = set()
        self.endpoint = endpoint
        self._codecs = sent
        self._routes = routes
        self._handled = handled
        self._middleware = middleware

    def codec(self, message: object) -> MessageCodec[Any]:
        if (codec := self._codecs.get(type(message))) is None:
            if isinstance(message, type):
                name = message.__name__
                raise UsageError(f"{name} is a class, not a message. Pass an instance: {name}(...).")
            codec = message_codec(type(message))
            self._check_new_class(type(message))
            self._codecs[type(message)] = codec
        return codec

    def known_classes(self) -> list[type]:
        """Give the classes that have a route, or have been sent."""
        return [*self._routes, *self._codecs]

    def destinations(self, message: object, to: str | Sequence[str] | None) -> Sequence[str]:
        if to is None:
            return (self.route(self.codec(message).type),)
        if isinstance(to, str) or not isinstance(to, Collection):
            return (check_sent_name("The queue in to=", to),)
        if not to:
            raise UsageError("The list in to= is empty, so the message would go nowhere. Name a queue.")
        return tuple(dict.fromkeys(check_sent_name("A queue in to=", queue) for queue in to))

    def route(self, cls: type) -> str:
        for base in cls.__mro__:
            if base in self._routes:
                return self._routes[base]
        name = message_codec(cls).name
        if name in self._handled or any(kind in self._handled for kind in ancestors(cls)):
            return self.endpoint
        raise ConfigurationError(
            f"Endpoint {self.endpoint!r} does not know where to send {name}. "
            f'Pass to="queue", or add {cls.__name__} to the routes of the Bus.'
        )

    def compose(
        self, message: object, *, id: str, to: str | None, headers: Mapping[str, str] | None, now: int
    ) -> Outgoing:
        """Raises `Withheld` if middleware stops it."""
        # The trace is saved with the message, so it holds whoever sends it, and whenever.
        codec, headers = self.codec(message), with_trace(headers)
        if codec.lacks_arguments and codec.name not in self._handled:
            check_unambiguous(codec, message, publish=to is None, first=codec.type not in self._published)
        if to is None and codec.type not in self._published:
            # A publish also travels under the names of its base classes.
            for base in message_bases(codec.type):
                self._check_new_class(base)
            self._published.add(codec.type)
        if not self._middleware:
            return self._encode(codec, message, id, to, headers, now)
        context, passed = SendContext(id, to, dict(headers or {})), []

        def encode() -> None:
            passed.append(self._encode(codec, message, id, to, context.headers, now))

        chain(self._middleware, message, context, encode)
        if not passed:
            raise Withheld(
                f"Outgoing middleware stopped {codec.name}, and something would wait for it in vain. "
                "Have it call proceed for requests and timeouts."
            )
        return passed[0]

    def _encode(
        self,
        codec: MessageCodec[Any],
        message: object,
        id: str,
        to: str | None,
        headers: Mapping[str, str] | None,
        now: int,
    ) -> Outgoing:
        own: dict[str, str] = {}
        if headers:
            own = checked_headers(headers)
            own.pop(h.DETAILS, None)  # It was copied from another message, whose body may be the same.
        return Outgoing(
            id=id,
            type=codec.name,
            body=codec.encode(message, own),
            source=self.endpoint,
            created_at=now,
            to=to,
            headers=own,
            ancestors=list(ancestors(codec.type)) if to is None else [],
        )


def with_slip(headers: Mapping[str, str] | None, then: Sequence[str]) -> Mapping[str, str]:
    return {**(headers or {}), h.ROUTING_SLIP: write_slip(then)}


def due_time(now: datetime, after: timedelta) -> int:
    if not isinstance(after, timedelta) or after > _LONGEST_DELAY:
        raise UsageError(f"after= needs a timedelta of up to {_LONGEST_DELAY.days} days, not {after!r}.")
    return due_millis(now + max(after, timedelta(0)))


def checked_headers(headers: Mapping[str, str]) -> dict[str, str]:
    for name, value in headers.items():
        check_sent_name("A header's name", name)
        if name in _REFUSED_HEADERS:
            raise UsageError(f"The header {name} belongs to the bus or the broker. Choose another name.")
        if not isinstance(value, str):
            raise UsageError(f"The header {name} is a {type(value).__name__}. Pass it as a str.")
        try:
            value.encode()
        except UnicodeEncodeError:
            raise InvalidMessageError(f"The header {name} is not valid Unicode. Use ordinary text.") from None
    size = limits.header_size(headers)
    limits.check("The set of headers", size, limits.CUSTOM_HEADER_BYTES, "Move the data into the body.")
    return dict(headers)
