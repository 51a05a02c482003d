"""Reading and changing the row that holds an endpoint's schedules."""

import asyncio
from collections.abc import Callable
from uuid import uuid4

from servicebus.formats.record import side_type
from servicebus.pipeline.shared_store import SharedRow, SharedStore
from servicebus.timers.schedules.stored import StoredSchedules


def new_timer_id() -> str:
    return str(uuid4())


class SchedulesRow:
    def __init__(self, store: SharedStore, endpoint: str) -> None:
        self.store = store
        self._row = SharedRow(store, side_type("schedules", endpoint), "schedules", StoredSchedules)
        self._changing = asyncio.Lock()

    async def read(self) -> StoredSchedules:
        return await self._row.read()

    async def change(self, change: Callable[[StoredSchedules], object]) -> StoredSchedules:
        """Save what `change` does in place. It runs again if another worker was first."""

        def edit(stored: StoredSchedules) -> tuple[StoredSchedules, set[str]]:
            timers = {it.timer for it in stored.in_force().values()}
            change(stored)
            return stored, timers.difference(it.timer for it in stored.in_force().values())

        async with self._changing:
            stored, stale = await self._row.change(edit)
        # This only tidies up, since a stale timer sends nothing.
        await asyncio.gather(*map(self.store.timers.delete, stale), return_exceptions=True)
        return stored
