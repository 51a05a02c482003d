"""What a message in the poison queue looks like, and the way back from there."""

import traceback
from dataclasses import dataclass
from datetime import datetime

from servicebus.drivers.urls import redact
from servicebus.errors import ConfigurationError, TerminalError
from servicebus.formats.notices import Notice, Stamp, digest_of
from servicebus.messages import headers as h
from servicebus.messages import limits
from servicebus.messages.addresses import is_reply_queue
from servicebus.messages.carried import users_headers
from servicebus.messages.checks import check_name
from servicebus.messages.codec import message_codec
from servicebus.messages.envelope import Envelope
from servicebus.messages.identity import effect_id
from servicebus.messages.outgoing import Outgoing, wire_time
from servicebus.pipeline.groups import leaves
from servicebus.ports.clock import to_millis

_REASON_BYTES = 2048
_TRACEBACK_BYTES = 8192
_NAME_BYTES = 512


@dataclass(frozen=True, slots=True)
class Failure:
    """One handler's failure on a message; or, with no handler, the message's own."""

    error: Exception
    handler: str | None = None
    saga_key: str | None = None
    saga_type: str | None = None


@dataclass(frozen=True, slots=True)
class PoisonedMessage:
    """A message in the poison queue. Other programs park there too, so any detail may be missing."""

    envelope: Envelope

    @property
    def message_id(self) -> str | None:
        return self.envelope.message_id

    @property
    def type_name(self) -> str | None:
        return self.envelope.type_name

    @property
    def queue(self) -> str | None:
        """Where it failed, and so where a retry goes."""
        return self.envelope.text(h.FAILED_QUEUE) or self.envelope.text(h.DESTINATION)

    @property
    def handler(self) -> str | None:
        return self.envelope.text(h.FAILED_HANDLER)

    @property
    def saga_key(self) -> str | None:
        return self.envelope.text(h.FAILED_SAGA_KEY)

    @property
    def error_type(self) -> str | None:
        return self.envelope.text(h.EXCEPTION_TYPE)

    @property
    def reason(self) -> str:
        return (self.envelope.text(h.EXCEPTION) or "").partition("\n")[0]

    @property
    def traceback(self) -> str:
        return (self.envelope.text(h.EXCEPTION) or "").partition("\n")[2]

    @property
    def attempts(self) -> int:
        return self.envelope.count(h.ATTEMPTS) or self.envelope.count(h.RETRY_COUNT)

    @property
    def failed_at(self) -> str | None:
        return self.envelope.text(h.TIME_FAILED)

    @property
    def told(self) -> bool:
        """Whether the saga that sent it was told of the failure, and so may have moved on."""
        return h.TOLD in self.envelope.headers

    def revived(self) -> Envelope:
        """The message with all its attempts back. Handlers that succeeded on it still do not run again."""
        return self.envelope.with_headers({h.NOTED: "true"}, without=h.FAILURE | h.COUNTS | {h.UNREADABLE})


def poison_copy(
    envelope: Envelope, failure: Failure, *, queue: str, attempts: int, now: datetime
) -> Envelope:
    """The original bytes and headers, plus what went wrong, small enough for any broker to take."""
    error = failure.error
    stack = "".join(traceback.format_exception(error))
    details: dict[str, str | int] = {
        h.EXCEPTION: f"{reason_of(error)}\n{_clip(stack, _TRACEBACK_BYTES)}",
        h.EXCEPTION_TYPE: _clip(type(error).__name__, _NAME_BYTES),
        h.FAILED_QUEUE: queue,
        h.TIME_FAILED: wire_time(to_millis(now)),
        h.ATTEMPTS: attempts,
    }
    if failure.handler is not None:
        details[h.FAILED_HANDLER] = failure.handler
    if failure.saga_key is not None:
        details[h.FAILED_SAGA_KEY] = failure.saga_key
    if isinstance(error, TerminalError):
        details[h.TERMINAL_FAILURE] = "true"
    if dropped := _excess_headers(envelope):
        details[h.DROPPED_HEADERS] = _clip(", ".join(map(str, dropped)), _NAME_BYTES)
    return envelope.with_headers(details, without=h.FAILURE.union(dropped, [h.NOTED]))


def fault_reply(request: Envelope, failure: Failure, endpoint: str, now: datetime) -> Envelope | None:
    """Make the reply that tells a `bus.request` of the failure. Other callers would take it for an answer."""
    caller, id = request.text(h.SOURCE), request.text(h.REQUEST_ID)
    if not (id and is_reply_queue(caller)) or request.text(h.RESPONSE_ID) is not None:
        return None
    return Outgoing(
        id=effect_id(endpoint, h.FAULT_TYPE, _clip(id, _NAME_BYTES)),
        type=h.FAULT_TYPE,
        body="{}",
        source=endpoint,
        created_at=to_millis(now),
        to=caller,
        headers={
            h.RESPONSE_ID: id,
            h.EXCEPTION: reason_of(failure.error),
            h.EXCEPTION_TYPE: _clip(type(failure.error).__name__, _NAME_BYTES),
        },
    ).envelope()


def failure_notice(parked: Envelope, endpoint: str, now: datetime) -> Envelope | None:
    """Make the notice that a saga has asked for, given its message as the poison queue will have it."""
    entry, stamp, sender = PoisonedMessage(parked), Stamp.on(parked), parked.text(h.SOURCE)
    if stamp is None or stamp.digest != digest_of(entry.type_name or "", parked.body):
        return None
    notice = Notice(
        message_id=stamp.message_id,
        type=entry.type_name or "",
        body=parked.body.decode(errors="replace"),
        endpoint=entry.queue or endpoint,
        handler=entry.handler,
        error_type=entry.error_type or "",
        reason=redact(entry.reason),
        attempts=entry.attempts,
    )
    try:
        return Outgoing(
            id=notice.id(),
            type=check_name("A notice's type", stamp.notice_type),
            body=message_codec(Notice).encode(notice),
            source=endpoint,
            created_at=to_millis(now),
            to=check_name("A notice's queue", sender),
            headers=users_headers(parked)
            | {h.RESPONSE_ID: stamp.address, h.ON_FAILURE: parked.text(h.ON_FAILURE) or ""},
        ).envelope()
    except (ConfigurationError, TerminalError):
        return None  # No saga made this stamp, and the message must still be parked.


def reason_of(error: BaseException) -> str:
    """The error's text as one bounded line."""
    try:
        text = str(error)
        if isinstance(error, BaseExceptionGroup):
            text += ": " + "; ".join(map(reason_of, leaves(error)))
    except Exception:
        # A user's error with a broken __str__ must still get its message parked.
        text = ""
    return " ".join(_clip(text, _REASON_BYTES).split()) or type(error).__name__


def _clip(text: str, most: int) -> str:
    """Cut from the middle: a traceback has its cause at one end and its place at the other."""
    data = text.encode(errors="backslashreplace")
    if len(data) > most:
        data = data[: most // 2] + b" [...] " + data[-most // 2 :]
    return data.decode(errors="ignore")


def _excess_headers(envelope: Envelope) -> list[str]:
    """The largest headers, as many as must go for the copy to fit in one frame."""
    sizes = {name: limits.header_size({name: value}) for name, value in envelope.headers.items()}
    excess = sum(sizes.values()) - limits.PARKED_HEADER_BYTES
    dropped = []
    for name in sorted(sizes, key=lambda name: (name not in h.RESERVED, sizes[name]), reverse=True):
        if excess <= 0:
            break
        dropped.append(name)
        excess -= sizes[name]
    return dropped
