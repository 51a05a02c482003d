"""Ids, keys and marks. What these functions return is stored, so it may never change."""

import hashlib
import re
from base64 import urlsafe_b64encode
from typing import NamedTuple, Self
from urllib.parse import quote, unquote
from uuid import UUID

import msgspec

from servicebus.errors import InvalidMessageError
from servicebus.messages import limits

EFFECT_NAMESPACE = UUID("6f1d3c0e-5a57-4b8e-9c43-0b7f2e9d41a6")
_NAMESPACE_BYTES = EFFECT_NAMESPACE.bytes
_VARIANTS = dict(zip("0123456789abcdef", "89ab" * 4, strict=True))
_SURROGATE = re.compile("[\ud800-\udfff]")


def effect_id(*parts: str | int) -> str:
    """Give the UUIDv5 of the parts as a JSON array. `uuid.uuid5` would take three times as long."""
    digits = hashlib.sha1(_NAMESPACE_BYTES + msgspec.json.encode(parts), usedforsecurity=False).hexdigest()
    variant = _VARIANTS[digits[16]]
    return f"{digits[:8]}-{digits[8:12]}-5{digits[13:16]}-{variant}{digits[17:20]}-{digits[20:32]}"


def mark_of(message_id: str, type_name: str) -> str:
    """A saga keeps this of a message. The type counts: .NET gives one id to copies of several types."""
    digest = hashlib.blake2b(msgspec.json.encode((message_id, type_name)), digest_size=16).digest()
    return urlsafe_b64encode(digest)[:22].decode()


def key_text(value: object, what: str) -> str:
    """Give a saga's key or a message's id as it is stored. `what` names it in errors."""
    if isinstance(value, str):
        text = str.__str__(value)
    elif isinstance(value, UUID):
        text = str(value)
    elif isinstance(value, int) and not isinstance(value, bool):
        text = str(int(value))
    elif value is None:
        text = ""
    else:
        raise InvalidMessageError(f"{what} is a {type(value).__name__}. Make it a str, an int or a UUID.")
    if not text.strip():
        raise InvalidMessageError(f"{what} is missing or blank. Give it a value.")
    if "\0" in text or (not text.isascii() and _SURROGATE.search(text)):
        raise InvalidMessageError(f"{what} holds a NUL or half a surrogate pair. Use ordinary text.")
    limits.check(what, len(text.encode()), limits.KEY_BYTES, "Use a shorter one, or a hash of it.")
    return text


class SagaAddress(NamedTuple):
    """One instance of a saga, as its timeouts and the replies to its messages name it."""

    instance: str
    data_type: str
    key: str

    def __str__(self) -> str:
        return f"saga:{self.instance}:{quote(self.data_type, safe='')}:{quote(self.key, safe='')}"

    def of_request(self, request: str) -> str:
        """Give the address for the answer to one request of a scatter.

        The first release takes it for another type's, and so leaves the answer for a newer worker.
        """
        before, _, key = str(self).rpartition(":")
        return f"{before}/{request}:{key}"

    @classmethod
    def parse(cls, text: str | None) -> Self | None:
        if text is None or not text.startswith("saga:") or text.count(":") != 3:
            return None
        _, instance, data_type, key = text.split(":")
        return cls(instance, unquote(data_type.partition("/")[0]), unquote(key))


def request_in(address: str | None) -> str:
    """Give the request that a saga's address names, or nothing."""
    return (address or "").rpartition(":")[0].partition("/")[2]
