"""Stored and received values as JSON, for people to read."""

import base64
import json
from collections.abc import Mapping
from typing import Any

import msgspec

from servicebus.errors import ServiceBusError, UsageError
from servicebus.messages.limits import NESTING


class NotFoundError(ServiceBusError):
    """What the operator named is not there."""


class Body(msgspec.Struct, frozen=True):
    encoding: str
    """`utf-8`, or `base64` for bytes that are not text. Either way no byte is lost."""
    content: str

    @classmethod
    def of(cls, data: bytes) -> "Body":
        try:
            return cls("utf-8", data.decode())
        except UnicodeDecodeError:
            return cls("base64", base64.b64encode(data).decode())


def plain(value: object, depth: int = 0) -> Any:
    """Turn a header into JSON. Other programs put bytes, decimals, times and tables there."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if depth > NESTING:
        return "..."
    if isinstance(value, Mapping):
        return {str(plain(name)): plain(item, depth + 1) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item, depth + 1) for item in value]
    return str(value)


def json_bytes(value: object) -> bytes:
    try:
        return msgspec.json.encode(value)
    except UnicodeEncodeError:  # Another program's header can hold half of a surrogate pair.
        return json.dumps(msgspec.to_builtins(value)).encode()


def to_marker(place: object) -> str:
    # A key may hold any text, and the marker has to pass through a shell or a URL.
    return base64.urlsafe_b64encode(msgspec.json.encode(place)).decode()


def from_marker(marker: str, kind: Any) -> Any:
    try:
        return msgspec.json.decode(base64.urlsafe_b64decode(marker), type=kind)
    except (ValueError, msgspec.DecodeError):
        raise bad_marker(marker) from None


def bad_marker(marker: str) -> UsageError:
    return UsageError(f"{marker!r:.100} is not a page marker. Use the one that the last page gave.")


def error_text(error_type: str | None, reason: str | None) -> str:
    return ": ".join(filter(None, (error_type, reason)))
