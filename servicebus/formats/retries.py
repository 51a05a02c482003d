"""What tools leave behind when they send parked messages back. Times are milliseconds since 1970, UTC."""

from typing import Final

import msgspec

from servicebus.formats.deliveries import digest
from servicebus.formats.record import side_type
from servicebus.messages import headers as h
from servicebus.messages.envelope import Envelope

RETRIES: Final = side_type("deliveries", "retries")
"""A row of this type is one `StoredRetry`."""
KEPT_MILLISECONDS: Final = 86_400_000

_NAMES_KEPT: Final = 16


class Place(msgspec.Struct, frozen=True, array_like=True):
    """Where a message failed. It stays the same through retries, while its entry's name does not."""

    message_id: str
    queue: str
    handler: str | None = None

    def covers(self, queue: str | None, handler: str | None) -> bool:
        """A message that could not be read has failed for all of its handlers."""
        return queue == self.queue and (handler == self.handler or None in (handler, self.handler))


class SentBack(msgspec.Struct, frozen=True, array_like=True):
    entry: str
    place: Place
    type: str | None
    error_type: str | None


class StoredRetry(msgspec.Struct, kw_only=True, rename="camel"):
    id: str
    at: int
    actor: str | None
    sent: int = 0
    messages: list[SentBack] = []
    """The first of those that were sent."""

    def key(self) -> str:
        """The newest sorts first."""
        return f"{10**15 - self.at:016}{self.id}"


def former_names(envelope: Envelope) -> tuple[str, ...]:
    """Give the entries that the message was sent back from, oldest first."""
    if not (text := envelope.text(h.PARKED_AS)):
        return ()
    # Other programs copy a message's headers to what they send next.
    owner, *names = text.split(" ", _NAMES_KEPT)
    return tuple(names) if owner == _owner(envelope) else ()


def with_former_name(envelope: Envelope, name: str) -> Envelope:
    first, *later = (*former_names(envelope), name)
    return envelope.with_headers(
        {h.PARKED_AS: " ".join([_owner(envelope), first, *later[1 - _NAMES_KEPT :]])}
    )


def _owner(envelope: Envelope) -> str:
    return digest(envelope.message_id or "", envelope.type_name or "")[:8]
