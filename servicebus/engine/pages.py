"""Pages hold what is too large for a saga's record. Each is a side row, which the saga's notes lead to.

- A page has a random id, is written before the save that refers to it, and is never changed.
- A save may be lost and a record may go, so each page has a deadline of its own. It is removed only once it
  has been found unused at two deadlines in a row, which leaves time for a save or a reader that is under way.
"""

import asyncio
from datetime import timedelta
from functools import partial
from secrets import token_hex
from typing import Final

from servicebus.errors import StoredFormatError
from servicebus.formats.record import BOOKKEEPING, KEY, side_type
from servicebus.ports.store import ISagaStore

_SHORTEST_KEPT: Final = timedelta(hours=1)
_LONGEST_KEPT: Final = timedelta(days=3)
_AT_ONCE: Final = 16


class Pages:
    """The pages of one saga, while a batch of its inputs is decided."""

    def __init__(self, store: ISagaStore, data_type: str, key: str) -> None:
        self._store = store
        self._data_type = data_type
        self._key = key
        self._unwritten: dict[str, list[str]] = {}

    def add(self, items: list[str]) -> str:
        """Give the id of a new page, which the next save writes."""
        self._unwritten[id := token_hex(8)] = items
        return id

    async def read(self, id: str) -> list[str]:
        if id in self._unwritten:
            return self._unwritten[id]
        found = await self._store.find_by_correlation_id(side_type("page", self._data_type), id)
        if found is None or found.data.get("key") != self._key:
            raise StoredFormatError(
                f"Saga {self._data_type} {self._key!r} has lost its page {id!r:.80}. Restore that row of "
                f"{side_type('page', self._data_type)}, or settle the saga by hand."
            )
        items: list[str] = found.data["items"]
        return items

    async def write(self, expires_at: int, *, in_transaction: bool) -> None:
        insert = partial(self._store.insert, side_type("page", self._data_type))
        rows = [
            {KEY: id, "key": self._key, "items": items, BOOKKEEPING: {"expiresAt": expires_at}}
            for id, items in self._unwritten.items()
        ]
        if in_transaction:
            # Only the task that began it takes part, and on SQLite any other would wait for it to end.
            for row in rows:
                await insert(row)
            return
        for start in range(0, len(rows), _AT_ONCE):
            await asyncio.gather(*map(insert, rows[start : start + _AT_ONCE]))


def page_deadline(now: int, keep_completed: timedelta | None) -> int:
    kept = _LONGEST_KEPT if keep_completed is None else keep_completed / 2
    return now + min(max(kept, _SHORTEST_KEPT), _LONGEST_KEPT) // timedelta(milliseconds=1)
