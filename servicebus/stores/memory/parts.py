"""The index and the lock that both in-memory stores are built on."""

import asyncio
import heapq
import itertools
import threading


class TimeIndex:
    """It orders keys by time. Moving a key leaves its old entry in the heap, to be dropped later."""

    def __init__(self) -> None:
        self._live: dict[str, tuple[int, int, str]] = {}
        self._heap: list[tuple[int, int, str]] = []
        self._arrivals = itertools.count()

    def put(self, key: str, time: int | None) -> None:
        if time is None:
            self._live.pop(key, None)
        else:
            self._live[key] = entry = (time, next(self._arrivals), key)
            heapq.heappush(self._heap, entry)
        if len(self._heap) > 2 * len(self._live) + 64:
            self._heap = sorted(self._live.values())

    def pop(self, key: str) -> int:
        return self._live.pop(key)[0]

    def earliest(self, until: int, limit: int) -> list[str]:
        found: list[tuple[int, int, str]] = []
        while self._heap and self._heap[0][0] <= until and len(found) < limit:
            entry = heapq.heappop(self._heap)
            if self._live.get(entry[2]) is entry:
                found.append(entry)
        for entry in found:
            heapq.heappush(self._heap, entry)
        return [key for _, _, key in found]

    def first_time(self) -> int | None:
        while self._heap and self._live.get(self._heap[0][2]) is not self._heap[0]:
            heapq.heappop(self._heap)
        return self._heap[0][0] if self._heap else None


class YieldingLock:
    """A call yields to the event loop, and then has the store to itself, among threads too."""

    def __init__(self) -> None:
        self._lock = threading.Lock()

    async def __aenter__(self) -> None:
        await asyncio.sleep(0)
        self._lock.acquire()

    async def __aexit__(self, *_: object) -> None:
        self._lock.release()
