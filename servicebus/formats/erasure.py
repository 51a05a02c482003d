"""What an erasure leaves in a store. None of it is the saga's data."""

from hashlib import sha256
from typing import Any, Final, Literal

import msgspec

from servicebus.formats.record import BOOKKEEPING, ERASED, KEY, bookkeeping_of, side_type

UNKNOWN_VERSION: Final = 1_000_000
"""A worker that knows nothing of erasing runs no handler on this state version, and lets the message wait."""
FIRST_LOOK_MS: Final = 60_000
LAST_LOOK_MS: Final = 15 * 60_000
"""By then a message that was failing has spent the usual retries, and has been parked."""


class Erasure(msgspec.Struct, rename="camel", omit_defaults=True):
    """What leads to a saga's parts once its record no longer does. It is kept until the last look."""

    key: str
    at: int
    id: str = ""
    """The record's, if there was one."""
    generation: int = 0
    """This and all before it are erased."""
    history_pages: int = 0
    pages: list[str] = []
    timers: list[str] = []
    sent: list[str] = []
    """The ids of the messages that it is known to have sent."""
    links: list[str] = []
    """Each is a `link_digest`."""

    def row(self, look_at: int) -> dict[str, object]:
        return {KEY: erasure_id(self.key), **msgspec.to_builtins(self), BOOKKEEPING: {"expiresAt": look_at}}


def is_erased(document: dict[str, Any]) -> bool:
    return bookkeeping_of(document).get("status") == ERASED


def erasures_type(data_type: str) -> str:
    return side_type("erasure", data_type)


def erasure_id(key: str) -> str:
    return _digest(key)


def link_digest(name: str, value: str) -> str:
    return _digest(name, value)


def erased_mark(what: Literal["generation", "page"], last: int) -> str:
    """Marks outlive a key's instances, so one of these tells up to where they, or their pages, are erased."""
    return f"erased:{what}:{last}"


def _digest(*parts: str) -> str:
    return sha256(msgspec.json.encode(parts)).hexdigest()
