"""A worker says in its shared store that it lives, what it has done, and what has stalled.

Nothing waits for this, and a failure is no outage: the worker only looks silent until it can write again.
"""

import asyncio
import os
import socket
from collections import defaultdict
from collections.abc import AsyncIterator, Sized
from contextlib import asynccontextmanager
from typing import Final, NoReturn
from uuid import uuid4

import msgspec

from servicebus.endpoint.session import Session
from servicebus.endpoint.tolerance import PATIENCE_SECONDS, Tolerance
from servicebus.endpoint.watchdog import Watchdog
from servicebus.errors import ConcurrencyError, DuplicateSagaError
from servicebus.formats.heartbeats import (
    HEARTBEATS,
    KEPT_MS,
    MINUTE_MS,
    HeartbeatState,
    StoredStall,
    key_prefix,
)
from servicebus.formats.record import BOOKKEEPING, KEY
from servicebus.logs import get_logger
from servicebus.pipeline.shared_store import SharedStore
from servicebus.ports.clock import to_millis
from servicebus.ports.store import ConcurrencyToken
from servicebus.telemetry.tally import plain
from servicebus.timers.clock import clock_is_right

log = get_logger(__name__)

BEAT_SECONDS: Final = 10.0
_PATIENCE_AT_THE_END: Final = 1.0
_BEATS_BETWEEN_TIDYING: Final = 60
_TIDIED_AT_ONCE: Final = 100


class Heartbeat:
    def __init__(self, session: Session, store: SharedStore, watchdog: Watchdog, in_hand: Sized) -> None:
        self._session = session
        self._rows = store.rows
        self._watchdog = watchdog
        self._in_hand = in_hand
        self._key = key_prefix(session.registry.name) + uuid4().hex
        self._started_at = self._counted_at = self._now()
        self._minutes: defaultdict[int, list[int]] = defaultdict(lambda: [0, 0, 0])
        self._token: ConcurrencyToken | None = None
        self._tidy_in = 1
        self._tolerance = Tolerance(
            lambda cause: log.info("This worker cannot save its heartbeat, and goes on without", error=cause),
            of=Exception,
        )

    @asynccontextmanager
    async def beating(self) -> AsyncIterator[None]:
        task = asyncio.create_task(self._repeat(), name="heartbeat")
        try:
            yield
        finally:
            task.cancel()
            if not self._tolerance.failing:
                await self._beat(stopped=True)

    async def _repeat(self) -> NoReturn:
        while True:
            await self._beat(stopped=False)
            await asyncio.sleep(BEAT_SECONDS)

    async def _beat(self, *, stopped: bool) -> None:
        state = self._state(stopped)
        # Opening a store that hangs would hold up others that open something. The job of pauses opens it.
        if not self._session.shared_store_is_open:
            return

        async def save() -> None:
            await self._save(state)
            if not stopped:
                await self._tidy()

        await self._tolerance.attempt(save, _PATIENCE_AT_THE_END if stopped else PATIENCE_SECONDS)

    def _state(self, stopped: bool) -> HeartbeatState:
        session, now = self._session, self._now()
        self._count(now)
        stalls = [
            StoredStall(it.kind, it.name, now - int(it.seconds * 1000), it.detail, it.key)
            for it in self._watchdog.longest
        ]
        return HeartbeatState(
            session.registry.name,
            plain(socket.gethostname()),
            os.getpid(),
            self._started_at,
            now,
            stopped,
            len(self._in_hand),
            plain(session.outages.cause, 1024) if session.outages.ongoing else None,
            [(minute, it[0], it[1], it[2]) for minute, it in self._minutes.items() if any(it)],
            [] if stopped else stalls,
        )

    def _count(self, now: int) -> None:
        """What was counted across the turn of a minute is shared out, or a steady rate would look uneven."""
        minute, registry = now - now % MINUTE_MS, self._session.registry
        earlier = (minute - self._counted_at) / (now - self._counted_at) if self._counted_at < minute else 0
        for column, count in enumerate(registry.throughput.news(registry.tally)):
            self._minutes[minute - MINUTE_MS][column] += (before := int(count * earlier))
            self._minutes[minute][column] += count - before
        self._counted_at = now
        for old in [it for it in self._minutes if it <= minute - KEPT_MS]:
            del self._minutes[old]

    async def _save(self, state: HeartbeatState) -> None:
        row = {KEY: self._key, **msgspec.json.decode(msgspec.json.encode(state))}
        row[BOOKKEEPING] = {"expiresAt": state.seen_at + KEPT_MS}
        try:
            await self._write(row)
        except (ConcurrencyError, DuplicateSagaError):
            # An earlier write went through after all, or the row has been removed.
            found = await self._rows.find_by_correlation_id(HEARTBEATS, self._key)
            self._token = found.concurrency_token if found else None
            await self._write(row)

    async def _write(self, row: dict[str, object]) -> None:
        if self._token is None:
            self._token = await self._rows.insert(HEARTBEATS, row)
        else:
            self._token = await self._rows.update(HEARTBEATS, row, self._token)

    async def _tidy(self) -> None:
        """Remove the expired rows of any endpoint. A worker that lives after all writes its own again."""
        self._tidy_in -= 1
        if self._tidy_in <= 0:
            clock, self._tidy_in = self._session.adapters.clock, _BEATS_BETWEEN_TIDYING
            keys = await self._rows.find_expired(HEARTBEATS, clock.now(), _TIDIED_AT_ONCE)
            if keys and await clock_is_right(clock):
                self._tidy_in = 1
                for key in keys:
                    await self._rows.delete(HEARTBEATS, key)

    def _now(self) -> int:
        return to_millis(self._session.adapters.clock.now())
