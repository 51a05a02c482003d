"""This module turns envelopes into AMQP's content header, and back.

Text headers, which are nearly all of them, are handled here for speed; py-amqp does the other types.
"""

import struct
import time
from collections.abc import Container, Mapping
from functools import lru_cache
from typing import Any

from amqp.exceptions import FrameSyntaxError
from amqp.serialization import dumps, loads

from servicebus.errors import MessageRefusedError
from servicebus.messages import headers as h
from servicebus.messages import limits
from servicebus.messages.envelope import Envelope
from servicebus.transports.rabbitmq import delays

_ROUTING = frozenset({"CC", "BCC"})
# RabbitMQ 3 drops a message that comes back with these, taking it for a dead-letter cycle.
_HISTORY = frozenset(
    {"x-death", "x-delivery-count", "x-acquired-count"}
    | {f"x-{end}-death-{part}" for end in ("first", "last") for part in ("exchange", "queue", "reason")}
)
_NOT_THE_SENDERS = _ROUTING | _HISTORY | delays.HEADERS
_CONSUMER_TYPE = "RabbitMQ"

_CONTENT_TYPE, _ENCODING, _HEADERS, _DELIVERY_MODE, _PRIORITY = 0x8000, 0x4000, 0x2000, 0x1000, 0x0800
_CORRELATION_ID, _REPLY_TO, _EXPIRATION, _MESSAGE_ID, _TIMESTAMP = 0x0400, 0x0200, 0x0100, 0x0080, 0x0040
_BASIC_CLASS = 60
_PERSISTENT = b"\x02"
_TEXT = ord("S")
# The bytes that a value of each type takes. The other types start with their length.
_SIZES = {
    kind: size
    for size, kinds in {0: b"V", 1: b"tbB", 2: b"suU", 4: b"Iif", 5: b"D", 8: b"lLdT"}.items()
    for kind in kinds
}

_START = struct.Struct(">HxxQH")
_LONG = struct.Struct(">I")
_LONG_LONG = struct.Struct(">Q")
_BAD_VALUE = (
    *(ValueError, TypeError, LookupError, ArithmeticError, AttributeError),
    *(OSError, RecursionError, struct.error, FrameSyntaxError),
)


def encode(envelope: Envelope, delay: Mapping[str, str] | None = None) -> bytes:
    """Make the content header, or raise `MessageRefusedError`."""
    try:
        table = _encode_table(envelope, delay)
        flags, content = _encode_content(envelope.content_type, envelope.content_encoding)
        message_id = (envelope.message_id or "").encode(errors="backslashreplace")
    except _BAD_VALUE as error:
        raise MessageRefusedError(
            f"The message's headers do not fit AMQP: {' '.join(str(error).split())[:200]} "
            "Use text for values, and names of up to 255 bytes."
        ) from error
    if 0 < len(message_id) < 256:
        flags |= _MESSAGE_ID
        message_id = len(message_id).to_bytes() + message_id
    else:
        message_id = b""
    start = _START.pack(_BASIC_CLASS, len(envelope.body), flags)
    now = _LONG_LONG.pack(int(time.time()))
    return b"".join((start, content, _LONG.pack(len(table)), table, _PERSISTENT, message_id, now))


def short_string(text: str) -> bytes:
    data = text.encode()
    if len(data) > 255:
        raise ValueError(f"{text[:40]!r}... is longer than 255 bytes.")
    return len(data).to_bytes() + data


_header_name = lru_cache(maxsize=512)(short_string)


@lru_cache(maxsize=32)
def _encode_content(content_type: str | None, encoding: str | None) -> tuple[int, bytes]:
    flags, data = _HEADERS | _DELIVERY_MODE | _TIMESTAMP, b""
    for flag, value in ((_CONTENT_TYPE, content_type), (_ENCODING, encoding)):
        if value is not None:
            flags |= flag
            data += short_string(value)
    return flags, data


def _encode_table(envelope: Envelope, delay: Mapping[str, str] | None) -> bytes:
    headers = {h.CONSUMER_TYPE: _CONSUMER_TYPE, **envelope.headers}
    if h.STREAM_END in headers and h.CONSUMER_TYPE not in envelope.headers:  # Node's chunks have none
        del headers[h.CONSUMER_TYPE]
    for name in _NOT_THE_SENDERS.intersection(headers):
        if name in _ROUTING:
            raise MessageRefusedError(f"RabbitMQ routes by a header named {name}. Choose another name.")
        del headers[name]
    if h.RETRY_COUNT in headers:
        # .NET reads only an int32 here, and loses the message if it finds anything else.
        headers[h.RETRY_COUNT] = envelope.count(h.RETRY_COUNT)
    if delay:
        headers.update(delay)
    parts: list[bytes] = []
    for name, value in headers.items():
        if type(value) is str:
            data = value.encode("utf-8", "surrogatepass")
            parts += (_header_name(name), b"S", _LONG.pack(len(data)), data)
        else:
            parts += (_header_name(name), _encode_value(name, value))
    return b"".join(parts)


def _encode_value(name: str, value: object) -> bytes:
    try:
        return bytes(dumps("A", [[value]])[4:])
    except _BAD_VALUE:
        raise ValueError(f"header {name!r} holds a {type(value).__name__} that it cannot carry.") from None


def decode(header: bytes, body: bytes, removed: dict[str, Any] | None = None) -> Envelope:
    """This never raises: what cannot be read is left out, and named in the header `UnreadableProperties`.

    The headers that are the broker's or the transport's are put in `removed`.
    """
    headers: dict[str, Any] = {}
    content_type = encoding = None
    try:
        flags, at = header[12] << 8 | header[13], 14
        if flags & _CONTENT_TYPE:
            content_type, at = _read_text(header, at, headers, "The content type")
        if flags & _ENCODING:
            encoding, at = _read_text(header, at, headers, "The content encoding")
        if flags & _HEADERS:
            at = _read_table(header, at, headers, () if removed is not None else _NOT_THE_SENDERS)
        if flags & _MESSAGE_ID and h.MESSAGE_ID not in headers and "messageId" not in headers:
            at += bool(flags & _DELIVERY_MODE) + bool(flags & _PRIORITY)
            for flag in (_CORRELATION_ID, _REPLY_TO, _EXPIRATION):
                at += header[at] + 1 if flags & flag else 0
            headers[h.MESSAGE_ID] = header[at + 1 : at + 1 + header[at]].decode(errors="backslashreplace")
    except _BAD_VALUE as error:
        headers[h.UNREADABLE] = f"The AMQP properties are malformed: {error}"
    for name in _NOT_THE_SENDERS.intersection(headers):
        value = headers.pop(name)
        if removed is not None:
            removed[name] = value
    if headers.get(h.CONSUMER_TYPE) == _CONSUMER_TYPE:
        del headers[h.CONSUMER_TYPE]
    return Envelope(body, headers, content_type, encoding)


def _read_text(header: bytes, at: int, headers: dict[str, Any], what: str) -> tuple[str | None, int]:
    end = at + 1 + header[at]
    try:
        return header[at + 1 : end].decode(), end
    except UnicodeDecodeError:
        headers[h.UNREADABLE] = f"{what} is not UTF-8: {header[at + 1 : end]!r}."
        return None, end


def _read_table(header: bytes, at: int, headers: dict[str, Any], skipped: Container[str]) -> int:
    length_at = _LONG.unpack_from
    end: int = at + 4 + length_at(header, at)[0]
    at += 4
    while at < end:
        start = at
        kind_at = at + 1 + header[at]
        kind = header[kind_at]
        at = kind_at + 1 + (_SIZES[kind] if kind in _SIZES else 4 + length_at(header, kind_at + 1)[0])
        try:
            name = header[start + 1 : kind_at].decode()
            if kind == _TEXT:
                try:
                    headers[name] = header[kind_at + 5 : at].decode()
                    continue
                except UnicodeDecodeError:
                    pass
            if name not in skipped:
                headers[name] = _read_value(header[kind_at:at])
        except _BAD_VALUE as error:
            shown = header[start + 1 : kind_at].decode(errors="backslashreplace")
            headers[h.UNREADABLE] = f"Header {shown!r} cannot be read: {error}"
    return end


def _read_value(field: bytes) -> object:
    [[value]], _ = loads("A", _LONG.pack(len(field)) + field, 0)
    _check_nesting(value, limits.NESTING)
    return value


def _check_nesting(value: object, levels: int) -> None:
    """Writing takes more stack than reading, and whatever was read must be fit to send again."""
    if isinstance(value, dict | list):
        if not levels:
            raise ValueError(f"it is nested more than {limits.NESTING} levels deep")
        for item in value.values() if isinstance(value, dict) else value:
            _check_nesting(item, levels - 1)
