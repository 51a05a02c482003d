"""A pure saga may limit how many of its messages are under way at once."""

import asyncio
from collections.abc import Callable
from typing import Any, Final
from weakref import WeakValueDictionary

from servicebus.engine.definition import SagaHandle
from servicebus.messages import headers as h
from servicebus.pipeline.incoming import HandlerResult, Incoming
from servicebus.telemetry.metrics import SAGA, Metric

THROTTLED: Final = Metric(
    "counter", "servicebus.saga.throttled", "{message}", "Messages that waited for a slot.", (SAGA,)
)


class ConcurrencyLimit:
    """Slots belong to a worker, and exist only while a message holds or wants one."""

    def __init__(self, limit: int, key: Callable[[Any], object] | None) -> None:
        self._limit = limit
        self._key = key
        self._slots: WeakValueDictionary[tuple[int, str], asyncio.Semaphore] = WeakValueDictionary()
        self._lines: WeakValueDictionary[tuple[int, str], asyncio.Lock] = WeakValueDictionary()

    async def __call__(self, incoming: Incoming, saga: SagaHandle) -> HandlerResult:
        key: object = incoming.envelope.text(h.CONCURRENCY_KEY) or None
        if key is None and self._key is not None:
            key = self._key(incoming.peek())
        worker = id(saga.runtime)
        slot = self._slots.setdefault(
            (worker, "" if key is None else str(key)), asyncio.Semaphore(self._limit)
        )
        line = self._lines.setdefault((worker, saga.key), asyncio.Lock())
        if slot.locked():
            saga.runtime.telemetry.count(THROTTLED, saga.data_type)
        # One saga's messages ask in turn, or one with a free slot would overtake one that waits.
        async with line:
            await slot.acquire()
        try:
            return await saga.apply()
        finally:
            slot.release()
