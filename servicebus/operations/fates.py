"""What became of one message or timer, in a word and in a sentence."""

from datetime import UTC, datetime
from typing import Final, Literal, TypeAlias

import msgspec

from servicebus.formats.deliveries import State
from servicebus.operations.deliveries import Delivery, SagaRef
from servicebus.operations.poison_entries import Entry

FateState: TypeAlias = Literal["saved", "scheduled", "due", "sent", "answered", "ended", "unknown"] | State

_REASON: Final = 200


class MessageFate(msgspec.Struct, frozen=True, kw_only=True):
    """What is known of a message at one endpoint. `text` says it all, and how old the news is.

    A message that is `sent` may be waiting, or may have been handled in silence.
    """

    message_id: str
    type: str
    endpoint: str | None
    state: FateState
    text: str
    at: datetime | None = None
    """When the news is from."""
    error_type: str | None = None
    reason: str | None = None
    attempt: int = 0
    next_try: datetime | None = None
    entry: str | None = None
    """Its entry in the poison queue."""
    reached: SagaRef | None = None
    """The saga that took it."""


def parked(entry: Entry) -> MessageFate:
    text = f"It is parked at {entry.queue or 'an unknown queue'}{_error(entry.error_type, entry.reason)}"
    return MessageFate(
        message_id=entry.message_id or "",
        type=entry.type or "message",
        endpoint=entry.queue,
        state="parked",
        text=text + (", and its saga was told." if entry.told else "."),
        at=entry.failure_time(),
        error_type=entry.error_type,
        reason=entry.reason,
        attempt=entry.attempts,
        entry=entry.entry,
    )


def noted(it: Delivery, *, left_poison_queue: bool) -> MessageFate:
    gone = it.state == "parked" and left_poison_queue
    return MessageFate(
        message_id=it.message_id,
        type=it.type,
        endpoint=it.endpoint,
        state="unknown" if gone else it.state,
        text=_told(it) + (" It is not in the poison queue that is read here now." if gone else ""),
        at=it.at,
        error_type=it.error_type,
        reason=it.reason,
        attempt=it.attempt,
        next_try=it.next_try,
    )


def utc(time: datetime) -> str:
    return f"{time.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC"


def _told(it: Delivery) -> str:
    where = f"at {it.endpoint}" + (f" in {it.handler}" if it.handler else "")
    error, when, by = _error(it.error_type, it.reason), utc(it.at), f" by {it.actor}" if it.actor else ""
    match it.state:
        case "retrying":
            attempt = f" on attempt {it.attempt}" if it.attempt else ""
            failed = f"could not be sent to {it.endpoint}" if it.unsent else f"failed {where}"
            return f"It {failed}{attempt}{error}, and {_next_try(it)}."
        case "postponed":
            return f"It was postponed {where}, and {_next_try(it)}."
        case "held":
            return f"{(it.reason or 'It is held').rstrip('.')} {where}, as of {when}."
        case "parked":
            return f"It was parked {where} at {when}{error}."
        case "sent_back":
            return f"It was sent back to {it.endpoint}{by} at {when}, and there is no news since."
        case "discarded":
            return f"It was discarded from the poison queue{by} at {when}."
        case "dropped":
            return f"{(it.reason or 'It was skipped').rstrip('.')} ({where}, at {when})."
        case "handled":
            return f"It was handled {where} at {when}."


def _next_try(it: Delivery) -> str:
    if it.next_try is None:
        return "will come again"
    if it.overdue:
        return f"its next try was due at {utc(it.next_try)}, with no news since"
    return f"its next try is at {utc(it.next_try)}"


def _error(error_type: str | None, reason: str | None) -> str:
    text = ": ".join(dict.fromkeys(filter(None, (error_type, reason)))).rstrip(".")
    return f" ({text[:_REASON]}{'...' if len(text) > _REASON else ''})" if text else ""
