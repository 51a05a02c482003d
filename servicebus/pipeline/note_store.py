"""Reading and writing the notes of `formats/deliveries.py` in one store."""

import asyncio
from collections.abc import AsyncIterator, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Final

import msgspec
from msgspec.structs import replace

from servicebus.errors import ConcurrencyError, DuplicateSagaError, StoredFormatError
from servicebus.formats.deliveries import (
    NOTES,
    NOTES_BY_SAGA,
    UNSETTLED,
    MessageNotes,
    Note,
    NotedSaga,
    digest,
)
from servicebus.formats.record import BOOKKEEPING, KEY, bookkeeping_of
from servicebus.formats.retries import RETRIES
from servicebus.pipeline.shared_store import ISharedRows
from servicebus.ports.clock import to_millis
from servicebus.ports.store import FoundSaga, ISagaSearch, SagaDocument, SagaKey

_TRIES: Final = 5
_PAGE: Final = 100


@dataclass(frozen=True, slots=True)
class NoteUpdate:
    """A note that takes the place of those at its endpoint."""

    note: Note
    others: Collection[str | None] = ()
    """The handlers that it says nothing about, since they have copies of their own."""
    only_if_noted: bool = False

    def outdates(self, earlier: "NoteUpdate") -> bool:
        """Say whether the earlier one need not be written: this says the same of a later attempt."""
        new, old = self.note, earlier.note
        same = (new.endpoint, new.handler, new.saga) == (old.endpoint, old.handler, old.saga)
        repeats = (new.state, new.unsent, self.only_if_noted) == (
            old.state,
            old.unsent,
            earlier.only_if_noted,
        )
        return same and self.others == earlier.others and (repeats or new.state in UNSETTLED)

    def applied_to(self, notes: list[Note]) -> list[Note]:
        new = self.note
        old = [it for it in notes if it.endpoint == new.endpoint and it.handler not in self.others]
        rest = [it for it in notes if it not in old]
        if not old:
            return notes if self.only_if_noted else [*notes, new]
        last = max(old, key=lambda it: it.at)
        # A worker may be done with a message before the tool that sent it back has said so.
        overtaken = last.at == new.at and new.state == "sent_back" and last.state != "parked"
        if last.at > new.at or overtaken:
            return notes
        if new.state in ("handled", "dropped"):
            if new.unsent:
                return rest  # The broker has taken it at last, and it is like any other message now.
            new = replace(new, handler=last.handler)
        return [*rest, replace(new, saga=new.saga or last.saga)]


class NoteStore:
    def __init__(self, rows: ISharedRows) -> None:
        self.rows = rows

    async def write(self, id: str, news: Iterable[NoteUpdate]) -> None:
        for _ in range(_TRIES):
            found = await self.rows.find_by_correlation_id(NOTES, digest(id))
            before = _notes_in(found.data if found else {})
            after = MessageNotes(id, before.notes)
            for it in news:
                after.notes = it.applied_to(after.notes)
            if after.notes == before.notes:
                return
            # These come first, so that an erasure finds every note.
            await self._point_to(after, before)
            row = {KEY: digest(id), **msgspec.to_builtins(after), BOOKKEEPING: after.index()}
            if await self._save(NOTES, row, found):
                return

    async def read(self, id: str) -> MessageNotes:
        return await self._read(digest(id))

    async def of_saga(self, saga: NotedSaga, status: str, limit: int) -> list[MessageNotes]:
        return await asyncio.gather(*map(self._read, await self._pointers(saga, status, limit)))

    async def newest(self, status: str, limit: int) -> list[MessageNotes]:
        if isinstance(self.rows, ISagaSearch):
            rows = await self.rows.newest_sagas(NOTES, statuses=[status], limit=limit)
        else:
            rows = await self.rows.list_sagas(data_type=NOTES, status=status, limit=limit)
        return [_notes_in(row.data) for row in rows]

    async def all_about(self, saga: NotedSaga, sent: Collection[str]) -> AsyncIterator[MessageNotes]:
        """Give the notes of every message for a saga, and of those that it sent."""
        keys, after = set(map(digest, sent)), ""
        while page := await self._pointers(saga, None, _PAGE, after):
            keys.update(page)
            after = page[-1]
        ordered = sorted(keys)
        for start in range(0, len(ordered), _PAGE):
            for row in await asyncio.gather(*map(self._read, ordered[start : start + _PAGE])):
                if row.id:
                    yield row

    async def delete(self, row: MessageNotes) -> None:
        await self.rows.delete(NOTES, digest(row.id))
        for prefix in row.sagas():
            await self.rows.delete(NOTES_BY_SAGA, prefix + digest(row.id))

    async def expire(self, now: datetime) -> bool:
        """Remove a page of old rows, and say whether there may be more."""

        async def remove(data_type: str, key: str) -> bool:
            found = await self.rows.find_by_correlation_id(data_type, key)
            if found is None or bookkeeping_of(found.data).get("expiresAt", 0) > to_millis(now):
                return False
            return await self.rows.delete_if_unchanged(data_type, key, found.concurrency_token)

        old = [
            (it, key)
            for it in (NOTES, NOTES_BY_SAGA, RETRIES)
            for key in await self.rows.find_expired(it, now, _PAGE)
        ]
        return any(await asyncio.gather(*(remove(*it) for it in old))) and len(old) >= _PAGE

    async def _read(self, key: str) -> MessageNotes:
        with suppress(StoredFormatError):
            if found := await self.rows.find_by_correlation_id(NOTES, key):
                return _notes_in(found.data)
        return MessageNotes()

    async def _point_to(self, after: MessageNotes, before: MessageNotes) -> None:
        index, old_index = (it.index() | {"createdAt": 0} for it in (after, before))
        known = before.sagas()
        for prefix in after.sagas() - known if index == old_index else after.sagas() | known:
            key = prefix + digest(after.id)
            found = await self.rows.find_by_correlation_id(NOTES_BY_SAGA, key)
            await self._save(NOTES_BY_SAGA, {KEY: key, BOOKKEEPING: index}, found)

    async def _pointers(self, saga: NotedSaga, status: str | None, limit: int, after: str = "") -> list[str]:
        """Give the keys of the rows in `NOTES` that a saga's rows lead to."""
        prefix = saga.prefix()
        start = SagaKey(NOTES_BY_SAGA, prefix + after)
        rows = await self.rows.list_sagas(data_type=NOTES_BY_SAGA, status=status, after=start, limit=limit)
        return [key.removeprefix(prefix) for _, key in (row.key for row in rows) if key.startswith(prefix)]

    async def _save(self, data_type: str, row: SagaDocument, over: FoundSaga | None) -> bool:
        try:
            if over is None:
                await self.rows.insert(data_type, row)
            else:
                await self.rows.update(data_type, row, over.concurrency_token)
        except (ConcurrencyError, DuplicateSagaError):
            return False
        return True


def _notes_in(row: SagaDocument) -> MessageNotes:
    """A row that cannot be read says nothing, and the next note replaces it."""
    try:
        return msgspec.convert(row, MessageNotes)
    except msgspec.ValidationError:
        return MessageNotes()
