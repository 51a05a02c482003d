"""Notes on what became of messages that did not succeed at once. Times are milliseconds since 1970, UTC."""

import hashlib
from typing import Final, Literal, TypeAlias

import msgspec

from servicebus.formats.record import side_type

NOTES: Final = side_type("deliveries", "messages")
"""A row of this type has the notes of one message."""
NOTES_BY_SAGA: Final = side_type("deliveries", "sagas")
"""A row of this type leads from a saga to a message that has notes."""

State: TypeAlias = Literal[
    "parked", "retrying", "held", "postponed", "sent_back", "handled", "dropped", "discarded"
]
UNSETTLED: Final[tuple[State, ...]] = ("parked", "retrying", "held", "postponed", "sent_back")
"""The worst is first."""

_DAY: Final = 86_400_000
_DAYS_KEPT: Final[dict[State, int]] = {"parked": 30, "discarded": 30, "handled": 3, "dropped": 3}


class NotedSaga(msgspec.Struct, frozen=True, array_like=True):
    data_type: str
    key: str
    instance: str | None = None
    """Only a message that has the saga's address names it."""

    def prefix(self) -> str:
        """This is how the keys of its rows in `NOTES_BY_SAGA` begin."""
        return digest(self.data_type, self.key)


class Note(msgspec.Struct, frozen=True, kw_only=True, rename="camel", omit_defaults=True):
    """The latest that is known of a message at one handler, or at all of an endpoint's."""

    state: State
    at: int
    endpoint: str
    type: str
    handler: str | None = None
    error_type: str | None = None
    reason: str | None = None
    attempt: int = 0
    next_try: int | None = None
    saga: NotedSaga | None = None
    sender: NotedSaga | None = None
    timer: str | None = None
    """A timeout has the id under which its saga lists it."""
    unsent: bool = False
    """Whether the broker refused it, so that it never reached the endpoint."""
    actor: str | None = None

    def expires_at(self) -> int:
        """It is a whole day, so that most changes leave the rows in `NOTES_BY_SAGA` as they are."""
        return ((self.next_try or self.at) // _DAY + 1 + _DAYS_KEPT.get(self.state, 7)) * _DAY


class MessageNotes(msgspec.Struct):
    id: str = ""
    notes: list[Note] = []

    def index(self) -> dict[str, object]:
        """Give its row's `_saga`, by which the store finds it."""
        index: dict[str, object] = {"expiresAt": max((it.expires_at() for it in self.notes), default=0)}
        if unsettled := [it for it in self.notes if it.state in UNSETTLED]:
            worst = min(unsettled, key=lambda it: UNSETTLED.index(it.state))
            index |= {"status": worst.state, "createdAt": worst.at}
        return index

    def sagas(self) -> set[str]:
        return {saga.prefix() for it in self.notes for saga in (it.saga, it.sender) if saga}


def digest(*texts: str) -> str:
    """Ids come from strangers, so they may be too long for a key, or hold what a store refuses."""
    data = b"\0".join(text.encode(errors="backslashreplace") for text in texts)
    return hashlib.blake2b(data, digest_size=16).hexdigest()
