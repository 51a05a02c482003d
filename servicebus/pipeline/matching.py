"""Which handlers a message is for, given that a class also counts as its ancestors.

A publish makes one copy for its type and one for each ancestor, in every ServiceConnect language. So a copy
runs only the handlers of the type that it was published as. A send is one message, and runs them all.
"""

import shlex
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import msgspec

from servicebus.errors import InvalidMessageError, UnhandledMessageError
from servicebus.messages import headers as h
from servicebus.messages.codec import MessageCodec, message_codec
from servicebus.messages.envelope import Envelope
from servicebus.messages.identity import SagaAddress, request_in
from servicebus.messages.lineage import ancestors, descendants
from servicebus.messages.names import class_of, type_name
from servicebus.pipeline.drops import Drop, record_drop
from servicebus.pipeline.incoming import IHandler
from servicebus.pipeline.retry import was_published
from servicebus.telemetry.recorder import Telemetry


class Matcher:
    def __init__(self, handlers: Iterable[IHandler], telemetry: Telemetry) -> None:
        self._telemetry = telemetry
        self._endpoint = telemetry.endpoint
        self._exact: dict[str, list[IHandler]] = {}
        for handler in handlers:
            self._exact.setdefault(handler.codec.name, []).append(handler)
        handled = {name: found[0].codec.hint for name, found in self._exact.items()}
        self._classes = {type_name(it): it for cls in handled.values() for it in descendants(cls)} | handled
        self._by_exchange = {name.replace(".", ""): name for name in handled}
        self._families = {
            name: [handler for kind in (name, *ancestors(cls)) for handler in self._exact.get(kind, ())]
            for name, cls in self._classes.items()
            if any(kind in self._exact for kind in ancestors(cls))
        }

    def handlers_for(self, envelope: Envelope, *, published: bool) -> Sequence[IHandler]:
        """Give the handlers that still have to run. Raises `UnhandledMessageError` if this code has none."""
        type_name = envelope.type_name or ""
        if (handlers := self._match(type_name, envelope)) is not None:
            if not handlers:
                record_drop(self._telemetry, Drop.OTHER_COPY)
            elif done := handled_by(envelope):
                return self._yet_to_run(type_name, handlers, done)
            return handlers
        if published or was_published(envelope):
            topic = envelope.text(h.PUBLISHED_AS) or type_name
            raise UnhandledMessageError(
                f"Endpoint {self._endpoint!r} is subscribed to {topic!r}, and has no handler for it. "
                "Deploy one, or unsubscribe: `servicebus endpoints unsubscribe "
                f"{shlex.join([self._endpoint, topic])}`."
            )
        if (owner := SagaAddress.parse(envelope.text(h.SAGA_TIMEOUT))) is not None:
            raise self._not_taken("timeout", type_name, owner)
        answers = envelope.text(h.RESPONSE_ID)
        if answers is not None and SagaAddress.parse(answers) is None:
            record_drop(self._telemetry, Drop.REQUEST_OVER)
            return ()
        if request_in(answers):
            raise UnhandledMessageError(
                f"This {type_name!r} answers a scatter, and endpoint {self._endpoint!r} has no on_gather "
                "that takes it. Deploy one, or add the type to its Gathered[...]."
            )
        if (saga := envelope.text(h.FOR_SAGA)) is not None:
            raise UnhandledMessageError(
                f"This {type_name!r} is for {saga!r:.400}, and endpoint {self._endpoint!r} has no saga or "
                "workflow step of that name that takes it. Include one, or correct the sender."
            )
        if (owner := SagaAddress.parse(answers)) is not None:
            raise self._not_taken("reply", type_name, owner)
        if type_name in self._exact:
            raise UnhandledMessageError(
                f"Endpoint {self._endpoint!r} takes {type_name} only as a reply to a saga or as its timeout, "
                "and this one is addressed to none here. Answer with context.reply, or give on_reply a "
                "correlate_by."
            )
        raise UnhandledMessageError(
            f"Endpoint {self._endpoint!r} has no handler for {type_name!r}. "
            "Deploy one, or correct the sender's route or type name."
        )

    def _not_taken(self, what: str, type_name: str, saga: SagaAddress) -> UnhandledMessageError:
        if type_name in self._exact:
            advice = (
                f"Give that saga a handler for this {what}. If it or its endpoint was renamed, pass it "
                f"data_type={saga.data_type!r:.400}."
            )
        else:
            advice = (
                f"If its class was renamed, put @message({type_name!r}) on the new one. If not, deploy a "
                f"handler for this {what}."
            )
        return UnhandledMessageError(
            f"Endpoint {self._endpoint!r} has no handler for the {what} {type_name!r} of saga "
            f"{saga.data_type!r:.400}. {advice}"
        )

    def yet_to_take(self, envelope: Envelope) -> Sequence[IHandler]:
        """Give the handlers that would run, for a caller that only looks. There may be none."""
        handlers = self._match(envelope.type_name or "", envelope) or ()
        return [handler for handler in handlers if handler.name not in handled_by(envelope)]

    def _yet_to_run(
        self, type_name: str, handlers: Sequence[IHandler], done: Sequence[str]
    ) -> list[IHandler]:
        if waiting := [handler for handler in handlers if handler.name not in done]:
            return waiting
        raise UnhandledMessageError(
            f"This {type_name!r} failed in a handler that endpoint {self._endpoint!r} does not have here. "
            "Its other handlers have had it. Deploy that handler, or discard the message."
        )

    def _match(self, name: str, envelope: Envelope) -> Sequence[IHandler] | None:
        """Gives None if nothing here takes it, and no handlers if another copy does the work."""
        if name not in self._families and h.PUBLISHED_AS not in envelope.headers:
            return [handler for handler in self._exact.get(name, ()) if handler.accepts(envelope)] or None
        label = envelope.text(h.PUBLISHED_AS)
        if label is None and envelope.text(h.OPERATION) != "Publish":
            family = [handler for handler in self._families.get(name, ()) if handler.accepts(envelope)]
            # A handler of several of the types runs once, as the nearest.
            nearest = {handler.name: handler for handler in reversed(family)}
            return [handler for handler in family if nearest[handler.name] is handler] or None
        kind = name if label is None else self._by_exchange.get(label.replace(".", ""), "")
        if not (exact := [handler for handler in self._exact.get(kind, ()) if handler.accepts(envelope)]):
            return None
        # Here it runs as the widest, since .NET's copy for an ancestor does not name the derived type.
        family = self._families.get(name) or self._families.get(kind, [])
        widest = {handler.name: handler for handler in family}
        return [handler for handler in exact if widest.get(handler.name, handler) is handler]

    def reader(self, envelope: Envelope, handlers: Sequence[IHandler]) -> MessageCodec[Any]:
        """The message's own class if this process has it, or else the handlers'."""
        codec = handlers[0].codec
        if not self._families:
            return codec
        cls = self._classes.get(envelope.type_name or "")
        return message_codec(cls) if cls is not None and issubclass(class_of(cls), codec.type) else codec


def handled_by(envelope: Envelope) -> Sequence[str]:
    if h.HANDLED_BY not in envelope.headers:
        return ()
    try:
        return msgspec.json.decode(envelope.text(h.HANDLED_BY) or "[]", type=list[str])
    except msgspec.DecodeError as error:
        raise InvalidMessageError(
            f"The {h.HANDLED_BY} header is not a JSON list of names: {error}. Remove it."
        ) from None


def only_for(failed: Collection[str | None], handlers: Sequence[IHandler], envelope: Envelope) -> Envelope:
    """Give a copy of the message that the handlers which did not fail will pass over."""
    others = [handler.name for handler in handlers if handler.name not in failed]
    if not others:
        return envelope
    return envelope.with_headers(
        {h.HANDLED_BY: msgspec.json.encode([*handled_by(envelope), *others]).decode()}
    )
