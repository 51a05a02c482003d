"""A pure saga may limit how many of its messages are under way at once."""

import asyncio
from collections.abc import Callable
from typing import Any, Final
from weakref import WeakValueDictionary

from msgspec.structs import replace

from servicebus.engine.definition import SagaHandle
from servicebus.messages import headers as h
from servicebus.pipeline.admission import Place, Pool
from servicebus.pipeline.incoming import HandlerResult, Incoming
from servicebus.pipeline.runtime import Runtime
from servicebus.telemetry.metrics import SAGA, Metric

THROTTLED: Final = Metric(
    "counter", "servicebus.saga.throttled", "{message}", "Messages that waited for a slot.", (SAGA,)
)


class ConcurrencyLimit:
    """Slots belong to a worker, and exist only while a message holds or wants one."""

    def __init__(self, limit: int, key: Callable[[Any], object] | None) -> None:
        self._limit = limit
        self._key = key
        self._pools: WeakValueDictionary[tuple[int, str], Pool] = WeakValueDictionary()
        self._latest: WeakValueDictionary[tuple[int, str], asyncio.Future[None]] = WeakValueDictionary()

    async def __call__(self, incoming: Incoming, saga: SagaHandle) -> HandlerResult:
        key: object = incoming.envelope.text(h.CONCURRENCY_KEY) or None
        if key is None and self._key is not None:
            key = self._key(incoming.peek())
        pool = self._pool_of(saga.runtime, "" if key is None else str(key))
        if pool.in_use >= pool.size:
            saga.runtime.telemetry.count(THROTTLED, saga.data_type)
        earlier = self._latest.get((id(saga.runtime), saga.key))
        joined = self._latest[id(saga.runtime), saga.key] = asyncio.Future()
        # It is a copy, or its lane would take every message that has a slot here for a running one.
        ticket = replace(incoming, saga=(saga.data_type, saga.key))
        try:
            async with Place(pool, saga.data_type, ticket):
                incoming.throttle = ticket.line
                # A message with a free slot must not overtake one of its saga that still waits for another.
                if earlier is not None and not earlier.done():
                    await asyncio.wait([earlier])
                result = saga.apply()
                joined.set_result(None)
                return await result
        finally:
            if not joined.done():
                joined.set_result(None)

    def _pool_of(self, runtime: Runtime, key: str) -> Pool:
        assert runtime.admission is not None
        if (pool := self._pools.get((id(runtime), key))) is None:
            pool = self._pools[id(runtime), key] = Pool(runtime.admission, "saga slots", self._limit)
        return pool
