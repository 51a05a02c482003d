"""A saga's history: its latest entries are in its record, and older ones in pages beside it."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import partial
from typing import Any, Final, Literal, TypeAlias

import msgspec

from servicebus.engine.storage import Storage, in_batches
from servicebus.errors import DuplicateSagaError, StoredFormatError
from servicebus.formats import history as stored
from servicebus.formats.erasure import erased_mark
from servicebus.formats.history import Change, Effect, Entry
from servicebus.formats.record import KEY, Bookkeeping, side_type
from servicebus.messages.codec import details
from servicebus.ports.clock import from_millis
from servicebus.ports.store import ISagaStore

_decode: Final = msgspec.json.Decoder(Entry).decode
_ERASED_AHEAD: Final = 100
_States: TypeAlias = dict[tuple[int, int], dict[str, Any]]
"""A saga's states, by generation and revision."""


@dataclass(frozen=True, slots=True, kw_only=True)
class HistoryEntry:
    """One transition of a saga. A part that was too large to keep is None, and `trimmed` says so."""

    key: str
    instance: str
    version: int
    """1 for an instance's first transition, and one more for each."""
    at: datetime
    handler: str
    message_type: str
    message_id: str
    body: str | None
    headers: dict[str, str]
    attempt: int
    status: str
    changes: Sequence[Change] | None
    before: dict[str, Any] | None
    after: dict[str, Any] | None
    """The stored fields, where unbroken changes lead to them from the saga's start or its present state."""
    effects: Sequence[Effect]
    error: str | None
    trimmed: bool
    _stored: Entry


class History:
    def __init__(self, store: ISagaStore, data_type: str) -> None:
        self.data_type = side_type("history", data_type)
        self._store = store

    def page_keys(self, bookkeeping: Bookkeeping) -> list[str]:
        return [_key(bookkeeping, page) for page in range(bookkeeping.history_pages)]

    async def remove(self, bookkeeping: Bookkeeping) -> None:
        """Delete the pages, and the one after them, which a failed save may have left."""
        if bookkeeping.has_pages():
            keys = [*self.page_keys(bookkeeping), _key(bookkeeping, bookkeeping.history_pages)]
            await in_batches(partial(self._store.delete, self.data_type), keys)

    async def remove_last_page(self, bookkeeping: Bookkeeping) -> None:
        await self._store.delete(self.data_type, _key(bookkeeping, bookkeeping.history_pages - 1))

    async def effect_ids(self, bookkeeping: Bookkeeping) -> list[str]:
        """Give the ids of all that the saga has sent, oldest first. A damaged entry has none."""
        ids: list[str] = []
        for text in await self._texts(bookkeeping, None):
            with suppress(msgspec.DecodeError):
                ids += (effect.id for effect in _decode(text).effects)
        return ids

    async def write_page(self, bookkeeping: Bookkeeping, entries: list[str]) -> int:
        """Give how many of the entries, which must be saved ones, the next page now holds."""
        key = _key(bookkeeping, bookkeeping.history_pages)
        try:
            await self._store.insert(self.data_type, {KEY: key, "entries": entries})
        except DuplicateSagaError:
            # From an earlier try, or a rival, and so from the same start.
            found = await self._store.find_by_correlation_id(self.data_type, key)
            return min(len(found.data["entries"]), len(entries)) if found else 0
        return len(entries)

    async def read(
        self, key: str, fields: dict[str, Any], bookkeeping: Bookkeeping, last: int | None
    ) -> list[HistoryEntry]:
        """Give the entries, oldest first."""
        try:
            entries = [_decode(text) for text in await self._texts(bookkeeping, last)]
        except msgspec.DecodeError as error:
            raise StoredFormatError(
                f"An entry in the history of saga {key!r} is damaged: {error}. Mend or restore its row."
            ) from None
        for entry in entries:
            entry.changes = entry.shifts or entry.changes
        states: _States = {(bookkeeping.generation, bookkeeping.revision): details.without(fields)}
        for entry in reversed(entries):
            _work_out(states, entry, stored.before, entry.revision, entry.revision - 1)
        for entry in entries:
            if entry.starts:
                states[entry.generation, entry.revision - 1] = {}
            _work_out(states, entry, stored.after, entry.revision - 1, entry.revision)
        return [_view(key, bookkeeping, entry, states) for entry in entries]

    async def _texts(self, bookkeeping: Bookkeeping, last: int | None) -> list[str]:
        texts = bookkeeping.history[::-1]
        for page in reversed(self.page_keys(bookkeeping)):
            if last is not None and len(texts) >= last:
                break
            # Missing if the saga has expired since its record was read.
            if (found := await self._store.find_by_correlation_id(self.data_type, page)) is not None:
                texts += reversed(found.data["entries"])
        return texts[:last][::-1]


async def was_erased(
    storage: Storage, kept: Bookkeeping, what: Literal["generation", "page"], number: int
) -> bool:
    """Whether this generation or history page is erased, even if the key has had a new saga since."""
    latest = min(kept.generation if what == "generation" else kept.history_pages, number + _ERASED_AHEAD)
    marks = {erased_mark(what, last) for last in range(number, latest + 1)}
    if (
        marks
        and kept.spilled
        and storage.housekeeping
        and await storage.housekeeping.find_marks(kept.id, list(marks))
    ):
        return True
    return not marks.isdisjoint(kept.marks)


def _key(bookkeeping: Bookkeeping, page: int) -> str:
    return f"{bookkeeping.id}:{page}"


def _work_out(states: _States, entry: Entry, step: Callable[..., Any], known: int, wanted: int) -> None:
    state = states.get((entry.generation, known))
    if state is not None and entry.changes is not None and (entry.generation, wanted) not in states:
        with suppress(LookupError, AttributeError, TypeError):  # Somebody has edited the row.
            states[entry.generation, wanted] = step(state, entry.changes)


def _view(key: str, bookkeeping: Bookkeeping, entry: Entry, states: _States) -> HistoryEntry:
    return HistoryEntry(
        key=key,
        instance=f"{bookkeeping.id}-{entry.generation}",
        version=entry.revision,
        at=from_millis(entry.at) + timedelta(microseconds=entry.micros),
        handler=entry.handler,
        message_type=entry.type,
        message_id=entry.id,
        body=entry.body,
        headers=entry.headers,
        attempt=entry.attempt,
        status=entry.status,
        changes=entry.changes,
        before=states.get((entry.generation, entry.revision - 1)),
        after=states.get((entry.generation, entry.revision)),
        effects=entry.effects,
        error=entry.error,
        trimmed=entry.trimmed,
        _stored=entry,
    )
