"""The SQLite and Redis transports store a message's headers, and its delay, in the same way."""

from datetime import timedelta

import msgspec

from servicebus.errors import MessageRefusedError
from servicebus.messages.envelope import Envelope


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


def delay_milliseconds(delay: timedelta | None) -> int:
    """The delay and the clock are both rounded down, so 2 ms are added: a message is never early."""
    return delay // timedelta(milliseconds=1) + 2 if delay is not None and delay > timedelta(0) else 0
