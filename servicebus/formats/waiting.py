"""The stored form of limits, pauses, and the lists in which messages wait for either.

A waiting list is a timer queue, with a row for each message. Times are milliseconds since 1970, UTC.
"""

from base64 import b64decode, b64encode
from typing import Any, Final, Literal, Self

import msgspec

from servicebus.errors import MessageRefusedError, StoredFormatError
from servicebus.formats.record import side_type
from servicebus.messages.envelope import Envelope
from servicebus.messages.identity import effect_id
from servicebus.messages.outgoing import Outgoing

PAUSES: Final = side_type("pauses", "endpoints")
"""The data type of the rows of pauses, whose keys are the names of endpoints."""
TRIPPED: Final = "tripped"
"""The status of a limit's row while it is tripped."""
NO_KEY: Final = "*"


class WaitingList(msgspec.Struct, frozen=True):
    """What messages wait for: one key of a limit, or the pause of an endpoint, a type or a handler."""

    kind: Literal["limit", "endpoint", "type", "handler"]
    name: str
    key: str = NO_KEY

    def queue(self, endpoint: str) -> str:
        return f"{lists_queue(endpoint)}:{effect_id(self.kind, self.name, self.key)}"

    def describe(self) -> str:
        return f"{self.kind} {self.name!r}" + ("" if self.key == NO_KEY else f" for the key {self.key!r}")

    @classmethod
    def in_timer(cls, timer: Outgoing) -> Self:
        try:
            return msgspec.json.decode(timer.body, type=cls)
        except msgspec.DecodeError as error:
            raise StoredFormatError(str(error)) from None


def lists_queue(endpoint: str) -> str:
    """This timer queue has a row for each of the endpoint's waiting lists that is not empty."""
    return f"servicebus.waiting:{endpoint}"


def limit_type(name: str) -> str:
    return side_type("limit", name)


class LimitState(msgspec.Struct, rename="camel", omit_defaults=True):
    """One key of a limit."""

    last_start: float = 0
    """The latest time that has been given out for a run to start at."""
    running: dict[str, tuple[int, int]] = {}
    """For each worker: how many runs it has, and when that lapses unless it is renewed."""
    line_until: int = 0
    """Until then, newcomers go behind the messages that wait."""
    failures: int = 0
    tripped_at: int | None = None
    error: str = ""
    """That of the latest failure, while it is tripped."""
    probing: bool = False
    probe_at: int = 0
    probe_pause: int = 0


class PauseChange(msgspec.Struct, frozen=True, rename="camel"):
    action: Literal["pause", "resume"]
    target: WaitingList
    actor: str
    reason: str
    at: int


class PauseState(msgspec.Struct, rename="camel", omit_defaults=True):
    """The pauses of one endpoint."""

    pauses: list[PauseChange] = []
    changes: int = 0
    latest: list[PauseChange] = []
    """The last few of those changes, oldest first, for the workers to log."""


def packed(envelope: Envelope) -> str:
    """Headers may hold bytes and numbers, and the body need not be text, so JSON alone would not do."""
    try:
        return b64encode(msgspec.msgpack.encode(envelope)).decode()
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        raise MessageRefusedError(f"The headers of this message cannot be stored: {error}.") from None


def unpacked(text: str) -> Envelope:
    try:
        fields: dict[str, Any] = msgspec.msgpack.decode(b64decode(text), type=dict[str, Any])
        return Envelope(**fields)
    except (TypeError, ValueError, msgspec.DecodeError) as error:
        raise StoredFormatError(str(error)) from None
