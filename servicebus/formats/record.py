"""The stored form of a saga. Times are milliseconds since 1970, UTC."""

from collections.abc import Collection
from typing import Any, Final, TypeAlias

import msgspec

from servicebus.errors import NewerStateError, StoredFormatError
from servicebus.messages.codec import details
from servicebus.messages.outgoing import Outgoing

Fields: TypeAlias = dict[str, Any]
"""The user's state, as plain JSON."""

FORMAT: Final = 1
KEY: Final = "correlationId"
BOOKKEEPING: Final = "_saga"
SIDE_ROWS: Final = "servicebus:"
"""How the data types of links, history and retention's notes begin. Their rows are no sagas."""
ERASED: Final = "erased"
"""The status of a record that has nothing left but its marks."""
_DETAILS: Final = "details"
"""The note that holds the state's details. Among the fields, older code would show it to the user's class."""
_INLINE_ENTRIES: Final = 16
_INLINE_HISTORY_BYTES: Final = 16 * 1024


class LiveTimeout(msgspec.Struct, frozen=True, rename="camel", omit_defaults=True):
    """A timeout that may still change the saga. One that is not listed is stale."""

    id: str
    type: str
    due_at: int
    name: str | None = None
    recurs: str | None = None
    """How it recurs, for operators to read. `due_at` is then the tick after the latest that was applied."""


class Bookkeeping(
    msgspec.Struct, kw_only=True, rename="camel", omit_defaults=True, forbid_unknown_fields=True
):
    """What the engine keeps under `_saga`. A record that needs a new field needs a new format."""

    format: int
    id: str
    """Random, and the same until the row is deleted. Side rows are filed under it."""
    generation: int
    """Counts the instances that have used this key."""
    revision: int = 0
    """Counts this instance's transitions."""
    state_version: int
    status: str
    """The style's own word. The engine only looks at `closed_at`."""
    created_at: int
    updated_at: int
    closed_at: int | None = None
    expires_at: int | None = None
    expired: bool = False
    """Whether its side rows are being removed. Nothing may save it again: it counts as deleted."""
    marks: list[str] = []
    """The latest messages applied under this key, oldest first."""
    spilled: bool = False
    """Whether older marks are in side rows."""
    effects: list[Outgoing] = []
    timeouts: list[LiveTimeout] = []
    links: list[tuple[str, str]] = []
    """The name and value of each second key that this instance has asked for."""
    delayed: list[tuple[str, int]] = []
    """The id and time of each delayed message that was not yet due at the last save."""
    notes: dict[str, Any] = {}
    """The style's own, about this instance."""
    history: list[str] = []
    """The latest entries, oldest first, each as JSON text."""
    history_pages: int = 0
    """How many side rows hold older entries."""

    def history_is_full(self) -> bool:
        return len(self.history) >= _INLINE_ENTRIES or sum(map(len, self.history)) > _INLINE_HISTORY_BYTES

    def has_pages(self) -> bool:
        """Perhaps only the one that a failed save has left."""
        return self.history_pages > 0 or self.history_is_full()

    @property
    def instance(self) -> str:
        return f"{self.id}-{self.generation}"


class Loaded(msgspec.Struct):
    fields: Fields
    bookkeeping: Bookkeeping | None
    """A row that another program wrote has None."""
    token: str

    @property
    def erased(self) -> bool:
        return self.bookkeeping is not None and self.bookkeeping.status == ERASED


def side_type(kind: str, data_type: str) -> str:
    return f"{SIDE_ROWS}{kind}:{data_type}"


def split(data_type: str, document: dict[str, Any]) -> tuple[dict[str, Any], Bookkeeping | None]:
    """The user's fields, and the bookkeeping, which a row written by another program lacks."""
    fields = dict(document)
    key = fields.pop(KEY, None)
    stored = fields.pop(BOOKKEEPING, None)
    if stored is None:
        return fields, None
    found = stored.get("format") if isinstance(stored, dict) else None
    if found != FORMAT:
        raise (NewerStateError if isinstance(found, int) and found > FORMAT else StoredFormatError)(
            f"Saga {data_type} {key!r} is stored in format {found!r}, and this release of servicebus "
            f"reads format {FORMAT}. Upgrade servicebus; the saga has not been touched."
        )
    try:
        kept = msgspec.convert(stored, Bookkeeping)
    except msgspec.ValidationError as error:
        raise StoredFormatError(
            f"The {BOOKKEEPING} field of saga {data_type} {key!r} is damaged: {error}. "
            "Mend or restore the row; the saga has not been touched."
        ) from None
    if _DETAILS in kept.notes:
        kept.notes = dict(kept.notes)
        fields[details.FIELD] = kept.notes.pop(_DETAILS)
    return fields, kept


def join(key: str, fields: dict[str, Any], bookkeeping: Bookkeeping) -> dict[str, Any]:
    if details.FIELD in fields:
        notes = bookkeeping.notes | {_DETAILS: fields[details.FIELD]}
        fields, bookkeeping = details.without(fields), msgspec.structs.replace(bookkeeping, notes=notes)
    return {KEY: key, **fields, BOOKKEEPING: msgspec.to_builtins(bookkeeping)}


# For stores, which index documents without decoding them.


def bookkeeping_of(document: dict[str, Any]) -> dict[str, Any]:
    stored = document.get(BOOKKEEPING)
    return stored if isinstance(stored, dict) else {}


def created_at(document: dict[str, Any]) -> int | None:
    time = bookkeeping_of(document).get("createdAt")
    return time if type(time) is int else None


def oldest_effect_at(document: dict[str, Any]) -> int | None:
    return min((effect["createdAt"] for effect in bookkeeping_of(document).get("effects", ())), default=None)


def without_effects(document: dict[str, Any], effect_ids: Collection[str]) -> dict[str, Any]:
    stored = bookkeeping_of(document)
    if not stored.get("effects"):
        return document
    cleared = set(effect_ids)
    kept = [effect for effect in stored["effects"] if effect["id"] not in cleared]
    return {**document, BOOKKEEPING: {**stored, "effects": kept}}
