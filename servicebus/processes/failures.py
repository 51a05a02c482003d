"""A saga hears that its message failed. Processes and pure sagas share this.

The saga stamps the message, and whichever endpoint parks it sends a notice back. The stamp is sealed with a
secret in the saga's notes, so a notice counts only if it holds a message that this instance really sent.
"""

import hmac
import secrets
from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, Final, Generic, TypeVar

import msgspec

from servicebus.errors import InvalidMessageError
from servicebus.formats.notices import Notice, Stamp, digest_of, notice_codec
from servicebus.formats.record import Fields
from servicebus.formats.scatters import returned_id
from servicebus.messages import headers as h
from servicebus.messages import limits
from servicebus.messages.codec import message_codec
from servicebus.messages.identity import SagaAddress
from servicebus.messages.lineage import class_named
from servicebus.messages.names import type_name
from servicebus.messages.outgoing import Outgoing
from servicebus.pipeline.incoming import Incoming

Sent = TypeVar("Sent", covariant=True)

_SECRET: Final = "secret"


@dataclass(frozen=True, slots=True)
class Failed(Generic[Sent]):
    """A message that the saga sent is in a poison queue. Its handler may have done some of its work."""

    message: Sent
    _: KW_ONLY
    message_id: str = ""
    endpoint: str = ""
    """The endpoint that parked it, or the queue for which the broker refused it."""
    handler: str | None = None
    """It is None if no handler ran."""
    error_type: str = ""
    reason: str = ""
    attempts: int = 1


def stamp_heard(
    sent: Iterable[tuple[Outgoing, type]],
    heard: Mapping[type, bool],
    saga: SagaAddress,
    notes: Fields,
    ended: bool,
) -> Fields:
    """Stamp the messages whose failure a handler would hear, and give the notes to save with them.

    `heard` has each class that has a handler, and whether that runs on an ended saga.
    """
    for message, cls in sent:
        base = next((base for base in cls.__mro__ if base in heard), None)
        # With a stamp that nobody hears, the poison queue would call the message told.
        if base is not None and (heard[base] or not ended):
            check_stampable(message)
            stamp(message, notice_codec(type_name(base)).name, str(saga), notes := with_secret(notes))
    return notes


def with_secret(notes: Fields) -> Fields:
    return notes if _SECRET in notes else notes | {_SECRET: secrets.token_hex(16)}


def check_stampable(message: Outgoing) -> None:
    what = f"A {message.type} whose failure its saga hears of"
    limits.check(what, len(message.body.encode()), limits.STAMPED_BODY_BYTES, "Refer to large data instead.")


def stamp(message: Outgoing, notice_type: str, address: str, notes: Fields) -> None:
    """Ask for a notice if the message is parked. The notes must be `with_secret`."""
    parts = (notice_type, address, message.id, digest_of(message.type, message.body.encode()))
    message.headers[h.ON_FAILURE] = msgspec.json.encode(Stamp(*parts, _seal(parts, notes))).decode()


def verify(incoming: Incoming, notes: Fields) -> None:
    notice: Notice = incoming.peek()
    given, address = Stamp.on(incoming.envelope), incoming.envelope.text(h.RESPONSE_ID) or ""
    parts = (incoming.codec.name, address, notice.message_id, digest_of(notice.type, notice.body.encode()))
    sealed = (
        given and _SECRET in notes and hmac.compare_digest(given.seal.encode(), _seal(parts, notes).encode())
    )
    if not sealed or incoming.id not in (notice.id(), returned_id(address, notice.id())):
        raise InvalidMessageError(
            f"This notice of a failed {notice.type!r:.200} matches no message that its saga sent. It is "
            "forged or damaged, or the store was restored from before the send. Find out which."
        )


def failed_of(notice: Notice, cls: type, headers: Mapping[str, Any]) -> Failed[Any]:
    """`cls` is the message's class, or one of its bases. A notice has the headers of its message."""
    return Failed(
        message_codec(class_named(notice.type, cls)).decode(notice.body.encode(), headers),
        message_id=notice.message_id,
        endpoint=notice.endpoint,
        handler=notice.handler,
        error_type=notice.error_type,
        reason=notice.reason,
        attempts=notice.attempts,
    )


def _seal(parts: tuple[str, ...], notes: Fields) -> str:
    return hmac.digest(notes[_SECRET].encode(), msgspec.json.encode(parts), "sha256").hex()[:32]
