"""From an envelope to its handlers, and what came of each."""

import shlex
from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any
from uuid import uuid4

import msgspec

from servicebus.errors import InvalidMessageError, UnhandledMessageError
from servicebus.messages import headers as h
from servicebus.messages import limits
from servicebus.messages.codec import MessageCodec
from servicebus.messages.envelope import Envelope
from servicebus.messages.identity import SagaAddress, key_text
from servicebus.pipeline.drops import Drop, record_drop
from servicebus.pipeline.incoming import IHandler, Incoming
from servicebus.pipeline.matching import Matcher
from servicebus.pipeline.middleware import Filtered
from servicebus.pipeline.poison import Failure
from servicebus.pipeline.retry import RetryPolicy, was_published
from servicebus.pipeline.runtime import Runtime

_ADDED_HERE = h.COUNTS | {h.HANDLED_BY, h.MESSAGE_ID, h.PUBLISHED_AS, "traceparent"}
_MOST_ADDED_BYTES = 16 * 1024
_COMPRESSIONS = ("gzip", "deflate", "br", "zstd")


@dataclass(frozen=True, slots=True)
class Failed:
    """A failure, and the copy of the message that only the failed handler will be given."""

    failure: Failure
    envelope: Envelope
    retry: RetryPolicy
    lost_saves: int = 0


@dataclass(slots=True)
class Outcome:
    failed: list[Failed] = field(default_factory=list)
    after_ack: list[Callable[[], Awaitable[None]]] = field(default_factory=list)
    filtered: int = 0
    """How many handlers middleware kept it from."""


class Dispatcher:
    def __init__(self, runtime: Runtime, handlers: Iterable[IHandler]) -> None:
        self._runtime = runtime
        self._endpoint = runtime.endpoint
        self._matcher = Matcher(handlers)

    def handlers_for(self, envelope: Envelope, *, published: bool) -> Sequence[IHandler]:
        """Those that still have to run. Raises if the message is unreadable or nothing here takes it."""
        type_name = check_readable(envelope)
        if (handlers := self._matcher.match(type_name, envelope)) is not None:
            if not handlers:
                record_drop(self._runtime.telemetry, Drop.OTHER_COPY)
            elif done := _handled_by(envelope):
                return self._yet_to_run(type_name, handlers, done)
            return handlers
        if published or was_published(envelope):
            topic = envelope.text(h.PUBLISHED_AS) or type_name
            raise UnhandledMessageError(
                f"Endpoint {self._endpoint!r} is subscribed to {topic!r}, and has no handler for it. "
                "Deploy one, or unsubscribe: `servicebus endpoints unsubscribe "
                f"{shlex.join([self._endpoint, topic])}`."
            )
        answers = envelope.text(h.RESPONSE_ID)
        if answers is not None and SagaAddress.parse(answers) is None:
            record_drop(self._runtime.telemetry, Drop.REQUEST_OVER)
            return ()
        if (saga := envelope.text(h.FOR_SAGA)) is not None:
            raise UnhandledMessageError(
                f"This {type_name!r} is for {saga!r:.400}, and endpoint {self._endpoint!r} has no saga or "
                "workflow step of that name that takes it. Include one, or correct the sender."
            )
        if self._matcher.handles(type_name):
            raise UnhandledMessageError(
                f"Endpoint {self._endpoint!r} takes {type_name} only as a reply to a saga or as its timeout, "
                "and this one is addressed to none here. Answer with context.reply, or give on_reply a "
                "correlate_by."
            )
        raise UnhandledMessageError(
            f"Endpoint {self._endpoint!r} has no handler for {type_name!r}. "
            "Deploy one, or correct the sender's route or type name."
        )

    def _yet_to_run(
        self, type_name: str, handlers: Sequence[IHandler], done: Sequence[str]
    ) -> list[IHandler]:
        if waiting := [handler for handler in handlers if handler.name not in done]:
            return waiting
        raise UnhandledMessageError(
            f"This {type_name!r} failed in a handler that endpoint {self._endpoint!r} does not have here. "
            "Its other handlers have had it. Deploy that handler, or discard the message."
        )

    def run(self, envelope: Envelope, message_id: str, handlers: Sequence[IHandler]) -> Awaitable[Outcome]:
        """Raises if the body does not fit its class, which is no single handler's failure."""
        reader = self._matcher.reader(envelope, handlers)
        return self._run_each(envelope, message_id, handlers, reader, reader.decode(envelope.body))

    async def _run_each(
        self,
        envelope: Envelope,
        message_id: str,
        handlers: Sequence[IHandler],
        reader: MessageCodec[Any],
        message: object,
    ) -> Outcome:
        # Every saga is given its place in line before any handler can delay the others.
        started = []
        for handler in handlers:
            incoming = Incoming(envelope, message_id, handler.codec, message, reader)
            started.append((handler, incoming, handler.receive(incoming)))
            message = None
        outcome = Outcome()
        for handler, incoming, finish in started:
            try:
                try:
                    await finish()
                except Filtered as filtered:
                    outcome.filtered += 1
                    await self._runtime.sender.deliver(filtered.messages)
                    record_drop(self._runtime.telemetry, filtered.drop, handler=handler.name)
            except Exception as error:
                failure = Failure(error, handler.name, incoming.saga_key)
                copy = only_for({handler.name}, handlers, envelope)
                outcome.failed.append(Failed(failure, copy, handler.retry, incoming.lost_saves))
            else:
                if incoming.after_ack is not None:
                    outcome.after_ack.append(incoming.after_ack)
        return outcome


def identified(envelope: Envelope) -> tuple[Envelope, str]:
    """The message with an id, which its retries then keep."""
    if (message_id := envelope.message_id) is not None and not message_id.isspace():
        return envelope, message_id
    message_id = str(uuid4())
    return envelope.with_headers({h.MESSAGE_ID: message_id}), message_id


def check_readable(envelope: Envelope) -> str:
    headers = envelope.headers
    if h.UNREADABLE in headers:
        raise InvalidMessageError(f"The message cannot be read: {headers[h.UNREADABLE]}. Send it anew.")
    if (size := limits.header_size(headers)) > limits.HEADER_BYTES:
        # A message that was let in must not be refused for what its retries have added.
        added = limits.header_size({name: headers[name] for name in _ADDED_HERE if name in headers})
        size -= min(added, _MOST_ADDED_BYTES)
        limits.check("The set of headers", size, limits.HEADER_BYTES, "Move the data into the body.")
    key_text(envelope.message_id, f"The {h.MESSAGE_ID} header")
    if (type_name := envelope.type_name) is None:
        raise InvalidMessageError(f"The message has no {h.TYPE_NAME} header. Have its sender name its type.")
    size = len(type_name.encode(errors="replace"))
    limits.check("The name of the message's type", size, limits.NAME_BYTES, "Correct its sender.")
    if (envelope.content_encoding or "").lower() in _COMPRESSIONS:
        raise InvalidMessageError(
            f"The message's content encoding is {envelope.content_encoding!r}. Send it uncompressed."
        )
    if envelope.content_type != "application/json" and not _may_be_json(envelope.content_type):
        raise InvalidMessageError(
            f"The message's content type is {envelope.content_type!r}. Send it as application/json."
        )
    return type_name


def _may_be_json(content_type: str | None) -> bool:
    # .NET sends no content type, and people's tools send JSON as text.
    media_type = (content_type or "").partition(";")[0].strip().lower()
    return media_type in ("", "text/plain") or media_type.endswith(("/json", "+json"))


def _handled_by(envelope: Envelope) -> Sequence[str]:
    if h.HANDLED_BY not in envelope.headers:
        return ()
    try:
        return msgspec.json.decode(envelope.text(h.HANDLED_BY) or "[]", type=list[str])
    except msgspec.DecodeError as error:
        raise InvalidMessageError(
            f"The {h.HANDLED_BY} header is not a JSON list of names: {error}. Remove it."
        ) from None


def only_for(failed: Collection[str | None], handlers: Sequence[IHandler], envelope: Envelope) -> Envelope:
    others = [handler.name for handler in handlers if handler.name not in failed]
    if not others:
        return envelope
    return envelope.with_headers(
        {h.HANDLED_BY: msgspec.json.encode([*_handled_by(envelope), *others]).decode()}
    )
