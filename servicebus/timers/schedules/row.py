"""Reading and changing the row that holds an endpoint's schedules."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from uuid import uuid4

import msgspec

from servicebus.errors import ConcurrencyError, DuplicateSagaError, StoredFormatError
from servicebus.formats.record import KEY, side_type
from servicebus.pipeline.shared_store import SharedStore
from servicebus.timers.schedules.stored import StoredSchedules

_KEY = "schedules"
_TRIES = 50


def new_timer_id() -> str:
    return str(uuid4())


class SchedulesRow:
    def __init__(self, store: SharedStore, endpoint: str) -> None:
        self.store = store
        self._data_type = side_type("schedules", endpoint)
        self._changing = asyncio.Lock()

    async def read(self) -> StoredSchedules:
        return (await self._load())[0]

    async def change(self, change: Callable[[StoredSchedules], object]) -> StoredSchedules:
        """Save what `change` does in place. It runs again if another worker was first."""
        async with self._changing:
            for _ in range(_TRIES):
                with suppress(ConcurrencyError, DuplicateSagaError):
                    return await self._try(change)
            return await self._try(change)

    async def _try(self, change: Callable[[StoredSchedules], object]) -> StoredSchedules:
        stored, token = await self._load()
        before, timers = msgspec.to_builtins(stored), {it.timer for it in stored.in_force().values()}
        change(stored)
        if (after := msgspec.to_builtins(stored)) == before:
            return stored
        if token is None:
            await self.store.rows.insert(self._data_type, {KEY: _KEY, **after})
        else:
            await self.store.rows.update(self._data_type, {KEY: _KEY, **after}, token)
        # This only tidies up, since a stale timer sends nothing.
        stale = timers.difference(it.timer for it in stored.in_force().values())
        await asyncio.gather(*map(self.store.timers.delete, stale), return_exceptions=True)
        return stored

    async def _load(self) -> tuple[StoredSchedules, str | None]:
        if (found := await self.store.rows.find_by_correlation_id(self._data_type, _KEY)) is None:
            return StoredSchedules(), None
        try:
            return msgspec.convert(found.data, StoredSchedules), found.concurrency_token
        except msgspec.ValidationError as error:
            raise StoredFormatError(
                f"The row {_KEY!r} of {self._data_type} is damaged ({error}), so no schedule ticks. "
                "Mend it, or delete it to start the schedules afresh."
            ) from None
