"""The background job that writes a worker's notes on messages, and removes old ones."""

import asyncio
from collections.abc import Awaitable, Callable
from datetime import timedelta
from typing import Final

from servicebus.endpoint.jobs import BackgroundJob
from servicebus.endpoint.session import Session
from servicebus.endpoint.tolerance import Tolerance
from servicebus.errors import UnavailableError
from servicebus.logs import get_logger
from servicebus.pipeline.note_store import NoteStore
from servicebus.pipeline.shared_store import SharedStore

log = get_logger(__name__)

_AT_ONCE: Final = 100
_PAUSE_SECONDS: Final = 0.1
_PAUSE_AFTER_FAILURE: Final = 5.0
_EXPIRE_EVERY: Final = timedelta(minutes=10)


class NoteWriter:
    """Its failures are no outage and no stall, since no message depends on a note."""

    def __init__(self, session: Session, store: SharedStore) -> None:
        self._session = session
        self._notes = session.sender.notes
        self._notes.kept = True
        self._store = NoteStore(store.notes)
        self._clock = session.adapters.clock
        self._expire_at = self._clock.now() + _EXPIRE_EVERY / 10
        self._tolerance = Tolerance(
            lambda cause: log.info(
                "This worker cannot note what becomes of failed messages for now", error=cause
            ),
            of=Exception,
        )
        self.job = BackgroundJob("notes", self._work, 60.0, news=self._notes.added)

    async def flush(self) -> None:
        while self._notes.unwritten and await self._tolerantly(self._write):
            pass

    async def _work(self) -> bool:
        time_passes = self._session.adapters.time_passes
        if self._notes.unwritten:
            if time_passes:
                # This bounds the rate of writes, and lets the news of one message share a write.
                await asyncio.sleep(_PAUSE_AFTER_FAILURE if self._tolerance.failing else _PAUSE_SECONDS)
            if not await self._tolerantly(self._write) and not time_passes:
                return False
        if self._clock.now() >= self._expire_at:
            self._expire_at = self._clock.now() + _EXPIRE_EVERY
            await self._tolerantly(self._expire)
        return bool(self._notes.unwritten) or self._clock.now() >= self._expire_at

    async def _write(self) -> None:
        batch = self._notes.take(_AT_ONCE)

        async def write(id: str) -> None:
            try:
                await self._store.write(id, batch[id])
            except UnavailableError:
                raise
            except Exception:
                log.debug("A note on a message was not written", exc_info=True)
            del batch[id]

        try:
            for error in await asyncio.gather(*map(write, list(batch)), return_exceptions=True):
                if error is not None:
                    raise error
        finally:
            self._notes.put_back(batch)

    async def _expire(self) -> None:
        if await self._store.expire(self._clock.now()):
            self._expire_at = self._clock.now()

    async def _tolerantly(self, work: Callable[[], Awaitable[None]]) -> bool:
        async def open_and_work() -> None:
            await self._session.open_shared_store()
            await work()

        return await self._tolerance.attempt(open_and_work)
