"""Checks of an incoming message's headers, before anything is made of its body."""

from uuid import uuid4

from servicebus.errors import InvalidMessageError
from servicebus.messages import headers as h
from servicebus.messages import limits
from servicebus.messages.envelope import Envelope
from servicebus.messages.identity import key_text

_ADDED_HERE = h.COUNTS | {
    *(h.HANDLED_BY, h.MESSAGE_ID, h.PUBLISHED_AS, "traceparent"),
    *(h.NOTED, h.PARKED_AS, h.TOLD, h.FORWARDED_BY, h.RETURNED),
}
_MOST_ADDED_BYTES = 16 * 1024
_ID_HEADER = f"The {h.MESSAGE_ID} header"
_COMPRESSIONS = ("gzip", "deflate", "br", "zstd")


def identified(envelope: Envelope) -> tuple[Envelope, str]:
    """Give the message an id if it has none. Its retries then keep that."""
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
    key_text(envelope.message_id, _ID_HEADER)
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
