"""Reading and writing the notes of `formats/deliveries.py` in one store."""

import asyncio
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Final

import msgspec
from msgspec.structs import replace

from servicebus.errors import ConcurrencyError, DuplicateSagaError, StoredFormatError
from servicebus.formats.deliveries import NOTES, NOTES_BY_SAGA, MessageNotes, Note, NotedSaga, digest
from servicebus.formats.record import BOOKKEEPING, KEY, bookkeeping_of
from servicebus.pipeline.shared_store import ISharedRows
from servicebus.ports.clock import to_millis
from servicebus.ports.store import ISagaSearch, ListedSaga, SagaDocument, SagaKey

_TRIES: Final = 5
_PAGE: Final = 100


@dataclass(frozen=True, slots=True)
class News:
    """A note that takes the place of those at its endpoint."""

    note: Note
    others: Collection[str | None] = ()
    """The handlers that it says nothing about, since they have copies of their own."""
    only_if_noted: bool = False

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


class Notebook:
    def __init__(self, rows: ISharedRows) -> None:
        self.rows = rows

    async def write(self, id: str, news: Iterable[News]) -> None:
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
            if await self._save(NOTES, row, found and found.concurrency_token):
                return

    async def read(self, id: str) -> MessageNotes:
        return await self._read(digest(id))

    async def of_saga(self, saga: NotedSaga, status: str, limit: int) -> list[MessageNotes]:
        keys = [it.key.correlation_id for it in await self._pointers(saga, status, limit)]
        return await asyncio.gather(*(self._read(key.removeprefix(saga.prefix())) for key in keys))

    async def newest(self, status: str, limit: int) -> list[MessageNotes]:
        if isinstance(self.rows, ISagaSearch):
            rows = await self.rows.newest_sagas(NOTES, statuses=[status], limit=limit)
        else:
            rows = await self.rows.list_sagas(data_type=NOTES, status=status, limit=limit)
        return [_notes_in(row.data) for row in rows]

    async def erase(self, saga: NotedSaga, sent: Collection[str]) -> None:
        """Remove the notes of the messages for a saga, and of those that it sent."""
        while pointers := await self._pointers(saga, None, _PAGE):
            keys = [it.key.correlation_id for it in pointers]
            await self._delete(NOTES, [key.removeprefix(saga.prefix()) for key in keys])
            await self._delete(NOTES_BY_SAGA, keys)
        await self._delete(NOTES, [digest(id) for id in sent])

    async def expire(self, now: datetime) -> bool:
        """Remove a page of old rows, and say whether there may be more."""

        async def remove(data_type: str, key: str) -> bool:
            found = await self.rows.find_by_correlation_id(data_type, key)
            if found is None or bookkeeping_of(found.data).get("expiresAt", 0) > to_millis(now):
                return False
            return await self.rows.delete_if_unchanged(data_type, key, found.concurrency_token)

        old = [
            (it, key) for it in (NOTES, NOTES_BY_SAGA) for key in await self.rows.find_expired(it, now, _PAGE)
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
            await self._save(NOTES_BY_SAGA, {KEY: key, BOOKKEEPING: index}, found and found.concurrency_token)

    async def _pointers(self, saga: NotedSaga, status: str | None, limit: int) -> list[ListedSaga]:
        after = SagaKey(NOTES_BY_SAGA, saga.prefix())
        rows = await self.rows.list_sagas(data_type=NOTES_BY_SAGA, status=status, after=after, limit=limit)
        return [row for row in rows if row.key.correlation_id.startswith(after.correlation_id)]

    async def _save(self, data_type: str, row: SagaDocument, token: str | None) -> bool:
        try:
            await (self.rows.update(data_type, row, token) if token else self.rows.insert(data_type, row))
        except (ConcurrencyError, DuplicateSagaError):
            return False
        return True

    async def _delete(self, data_type: str, keys: Sequence[str]) -> None:
        for start in range(0, len(keys), _PAGE):
            await asyncio.gather(*(self.rows.delete(data_type, key) for key in keys[start : start + _PAGE]))


def _notes_in(row: SagaDocument) -> MessageNotes:
    """A row that cannot be read says nothing, and the next note replaces it."""
    try:
        return msgspec.convert(row, MessageNotes)
    except msgspec.ValidationError:
        return MessageNotes()
