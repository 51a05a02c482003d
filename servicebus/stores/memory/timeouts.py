"""The in-memory timeout store."""

import heapq
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime, timedelta

from servicebus.ports.clock import from_millis, to_millis
from servicebus.ports.store import (
    END_OF_TIME,
    TimeoutRecord,
)
from servicebus.ports.timers import TimerPage
from servicebus.stores.memory.parts import TimeIndex, YieldingLock


class InMemoryTimeoutStore:
    def __init__(self) -> None:
        self._lock = YieldingLock()
        self._timeouts: dict[str, TimeoutRecord] = {}
        self._available: defaultdict[str, TimeIndex] = defaultdict(TimeIndex)

    async def schedule(self, timeout: TimeoutRecord) -> None:
        async with self._lock:
            if timeout.id not in self._timeouts:
                self._timeouts[timeout.id] = timeout
                self._available[timeout.endpoint].put(timeout.id, to_millis(timeout.due_at))

    async def claim_due(
        self, endpoint: str, now: datetime, limit: int, lease: timedelta
    ) -> Sequence[TimeoutRecord]:
        return await self._claim_others(endpoint, now, limit, lease, (), limit)

    async def _claim_others(
        self, endpoint: str, now: datetime, limit: int, lease: timedelta, without: Sequence[str], among: int
    ) -> Sequence[TimeoutRecord]:
        async with self._lock:
            available = self._available[endpoint]
            due = [self._timeouts[timeout_id] for timeout_id in available.earliest(to_millis(now), among)]
            for text in without:
                due = [timeout for timeout in due if text not in timeout.payload]
            claimed = [replace(timeout, claims=timeout.claims + 1) for timeout in due[:limit]]
            for timeout in claimed:
                self._timeouts[timeout.id] = timeout
                available.put(timeout.id, to_millis(now + lease))
            return claimed

    async def next_due(self, endpoint: str) -> datetime | None:
        async with self._lock:
            due_at = self._available[endpoint].first_time()
        return None if due_at is None else from_millis(due_at)

    async def delete(self, timeout_id: str) -> None:
        async with self._lock:
            if timeout := self._timeouts.pop(timeout_id, None):
                self._available[timeout.endpoint].put(timeout_id, None)

    async def settle(self, claimed: TimeoutRecord) -> bool:
        async with self._lock:
            if held := self._holds(claimed):
                self._available[self._timeouts.pop(claimed.id).endpoint].put(claimed.id, None)
            return held

    async def release(self, claimed: TimeoutRecord, due_at: datetime, payload: str) -> bool:
        async with self._lock:
            if held := self._holds(claimed):
                row = replace(self._timeouts[claimed.id], due_at=due_at, payload=payload)
                self._timeouts[row.id] = row
                self._available[row.endpoint].put(row.id, to_millis(due_at))
            return held

    async def _queues(self) -> dict[str, datetime]:
        async with self._lock:
            times = {name: index.first_time() for name, index in self._available.items()}
        return {name: from_millis(due_at) for name, due_at in times.items() if due_at is not None}

    async def _first(self, queue: str, limit: int) -> Sequence[TimeoutRecord]:
        async with self._lock:
            return [
                self._timeouts[id] for id in self._available[queue].earliest(END_OF_TIME.created_at, limit)
            ]

    async def _scan(self, after: str, among: int, containing: Sequence[str]) -> TimerPage:
        async with self._lock:
            ids = heapq.nsmallest(among, (id for id in self._timeouts if id > after))
            rows = [self._timeouts[id] for id in ids]
        found = [row for row in rows if any(text in row.payload for text in containing or [""])]
        return TimerPage(found, ids[-1] if ids else None)

    async def _move(self, row: TimeoutRecord, queue: str, payload: str) -> bool:
        async with self._lock:
            if unchanged := self._timeouts.get(row.id) == row:
                self._timeouts[row.id] = replace(row, endpoint=queue, payload=payload)
                self._available[queue].put(row.id, self._available[row.endpoint].pop(row.id))
            return unchanged

    def _holds(self, claimed: TimeoutRecord) -> bool:
        return claimed.id in self._timeouts and self._timeouts[claimed.id].claims == claimed.claims
