"""Queue names that travel in headers: routing slips, and the queues that take replies."""

import re
from collections.abc import Sequence
from uuid import uuid4

import msgspec

from servicebus.errors import InvalidMessageError
from servicebus.messages import headers as h
from servicebus.messages import limits
from servicebus.messages.envelope import Envelope

_REPLY_QUEUE = re.compile(r".*\.Replies\.[0-9a-f]{32}")
# What Node accepts, so that any hop can be in either language.
_STOP = re.compile(r"(?!amq\.)[^*#'\"]{1,128}")


def new_reply_queue(endpoint: str) -> str:
    return f"{endpoint[:32]}.Replies.{uuid4().hex}"


def is_reply_queue(name: str | None) -> bool:
    return name is not None and ".Replies." in name and _REPLY_QUEUE.fullmatch(name) is not None


def write_slip(stops: Sequence[str]) -> str:
    if isinstance(stops, str):
        raise InvalidMessageError(f"A routing slip is a list of queues. Pass then=[{stops!r}].")
    if not isinstance(stops, Sequence):
        raise InvalidMessageError(
            f"A routing slip is a list of queues in order, not this {type(stops).__name__}. Pass a list."
        )
    return msgspec.json.encode([_checked(stop) for stop in stops]).decode()


def read_slip(envelope: Envelope) -> list[str]:
    try:
        stops = msgspec.json.decode(envelope.text(h.ROUTING_SLIP) or "", type=list[str])
    except (msgspec.DecodeError, UnicodeError) as error:
        raise InvalidMessageError(
            f"The {h.ROUTING_SLIP} header is not a JSON list of queues: {error}. Correct its sender."
        ) from None
    return [_checked(stop) for stop in stops]


def _checked(stop: object) -> str:
    if (
        isinstance(stop, str)
        and stop.isprintable()
        and stop == stop.strip()
        and _STOP.fullmatch(stop)
        and len(stop.encode()) <= limits.NAME_BYTES
    ):
        return stop
    raise InvalidMessageError(
        f"The routing slip names {stop!r:.140}, which cannot be a stop. Use up to 128 printable characters, "
        "with no *, # or quote, no space at the ends, and no amq. at the start."
    )
