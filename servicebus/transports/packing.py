"""The SQLite, PostgreSQL and Redis transports store a message's headers, and its delay, in the same way."""

from datetime import timedelta
from typing import Any, Final

import msgspec

from servicebus.errors import MessageRefusedError
from servicebus.messages import headers as h
from servicebus.messages.envelope import Envelope

DAMAGED_ROW: Final = "its row in servicebus_messages is damaged"


class _Fields(msgspec.Struct, array_like=True):
    headers: dict[str, Any]
    content_type: str | None
    content_encoding: str | None


_fields: Final = msgspec.msgpack.Decoder(_Fields)


def pack_fields(envelope: Envelope, *more: object) -> bytes:
    """The result is a MessagePack array, which keeps bytes apart from text. `more` goes at its end."""
    fields = (dict(envelope.headers), envelope.content_type, envelope.content_encoding, *more)
    try:
        return msgspec.msgpack.encode(fields)
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        raise MessageRefusedError(
            f"The headers of message {envelope.message_id!r} cannot be stored: {error}. "
            "Use text, bytes, booleans and 64-bit numbers."
        ) from None


def unpack_fields(packed: bytes, body: bytes) -> Envelope:
    """A damaged row goes to the poison queue, whole, and does not block the messages behind it."""
    try:
        found = _fields.decode(packed)
        return Envelope(body, found.headers, found.content_type, found.content_encoding)
    except (TypeError, ValueError, RecursionError, msgspec.DecodeError) as error:
        return Envelope(body, {"DamagedProperties": packed, h.UNREADABLE: f"{DAMAGED_ROW} ({error})"})


def delay_milliseconds(delay: timedelta | None) -> int:
    """The delay and the clock are both rounded down, so 2 ms are added: a message is never early."""
    return delay // timedelta(milliseconds=1) + 2 if delay is not None and delay > timedelta(0) else 0
