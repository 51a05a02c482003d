"""The notice that tells a saga of its parked message, and the stamp by which the message asks for one."""

import hashlib
from dataclasses import dataclass
from functools import cache
from typing import Any, Final, Self, TypeAlias

import msgspec

from servicebus.messages import headers as h
from servicebus.messages.codec import MessageCodec, message_codec
from servicebus.messages.envelope import Envelope
from servicebus.messages.identity import effect_id
from servicebus.messages.names import renamed

NOTICE: Final = "ServiceBus.Failed"
"""The type of a notice for a scatter. The others have their handler's type in brackets."""


# It is private, or each notice would count as this type too.
@dataclass
class _Notice:
    message_id: str
    type: str
    body: str
    endpoint: str
    handler: str | None
    error_type: str
    reason: str
    attempts: int

    def id(self) -> str:
        """An endpoint's notices of one message share an id, so that the saga hears only the first."""
        return effect_id(NOTICE, self.message_id, self.endpoint)


Notice: TypeAlias = _Notice


@cache
def notice_codec(message_type: str | None = None) -> MessageCodec[Any]:
    return message_codec(renamed(Notice, NOTICE if message_type is None else f"{NOTICE}[{message_type}]"))


class Stamp(msgspec.Struct, frozen=True, array_like=True):
    """A saga puts this on a message, as JSON in the header `SagaOnFailure`."""

    notice_type: str
    address: str
    message_id: str
    """The id that the saga gave the message. A routing slip gives it another at each stop."""
    digest: str
    """It is of the message's type and body, since other clients copy a request's headers to their reply."""
    seal: str
    """Only the saga can work this out from the rest."""

    @classmethod
    def on(cls, envelope: Envelope) -> Self | None:
        try:
            return msgspec.json.decode(envelope.text(h.ON_FAILURE) or "", type=cls)
        except (msgspec.DecodeError, UnicodeError):
            return None


def digest_of(type_name: str, body: bytes) -> str:
    return hashlib.blake2b(type_name.encode(errors="replace") + b"\n" + body, digest_size=16).hexdigest()
