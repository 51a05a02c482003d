"""Admission is the one place that tells a delivery "not now".

Today it does so in order to find the message that kills its worker, without blaming its neighbours:

- Brokers say only that a message was delivered before. So a redelivery does not run: it is sent again with a
  count, and the copy runs.
- A crash counts against every message in hand. After two, a message moves to a queue of suspects, and only
  crashes there can park it.
- A worker holds one suspect at a time, and other messages wait a little while it runs.
"""

import asyncio
from collections.abc import Awaitable
from datetime import timedelta
from typing import Any

from servicebus.errors import WorkerCrashError
from servicebus.messages import headers as h
from servicebus.messages.readable import check_readable
from servicebus.pipeline.failures import FailureRouter
from servicebus.pipeline.incoming import Handled, Proceed, Received

SUSPECT_AT = 2
PARKED_AT = 5
# This lets the original's acknowledgement reach the broker before the copy can cause another crash.
_PAUSE = timedelta(milliseconds=250)
_SHORT_ISOLATION = 1.0
_LONG_ISOLATION = 20.0
_GAP_BETWEEN_SUSPECTS = 0.25


def suspects_queue(endpoint: str) -> str:
    return f"{endpoint}.Suspects"


class Admission:
    def __init__(self, endpoint: str, failures: FailureRouter) -> None:
        self._endpoint = endpoint
        self._failures = failures
        self._being_counted: set[asyncio.Task[Any]] = set()
        self._others_may_start = asyncio.Event()
        self._others_may_start.set()
        self._end_of_isolation: asyncio.TimerHandle | None = None

    def admit(self, proceed: Proceed, message: Received) -> Awaitable[Handled]:
        if message.suspect:
            return self._isolate(proceed, message)
        if self._being_counted or message.delivery.redelivered or not self._others_may_start.is_set():
            return self._admit_after_a_crash(proceed, message)
        return proceed(message)

    async def _isolate(self, proceed: Proceed, message: Received) -> Handled:
        self._others_may_start.clear()
        # A slow suspect would otherwise take the blame for each new killer that starts beside it.
        blamed = message.envelope.count(h.INTERRUPTION_COUNT) > SUSPECT_AT
        self._end_isolation_in(_LONG_ISOLATION if blamed else _SHORT_ISOLATION)
        try:
            return await self._admit_after_a_crash(proceed, message)
        finally:
            self._end_isolation_in(_GAP_BETWEEN_SUSPECTS)

    def _end_isolation_in(self, seconds: float) -> None:
        if self._end_of_isolation is not None:
            self._end_of_isolation.cancel()
        self._end_of_isolation = asyncio.get_running_loop().call_later(seconds, self._others_may_start.set)

    async def _admit_after_a_crash(self, proceed: Proceed, message: Received) -> Handled:
        headers = message.envelope.headers
        if self._being_counted and h.INTERRUPTION_COUNT in headers:
            # A copy can overtake its confirm. A crash then would leave the original too, and so two killers.
            await asyncio.wait(self._being_counted)
        while not message.suspect and not self._others_may_start.is_set():
            await self._others_may_start.wait()
        if message.delivery.redelivered and h.UNDELIVERED not in headers:
            return await self._count_interruption(message)
        return await proceed(message)

    async def _count_interruption(self, message: Received) -> Handled:
        check_readable(message.envelope)  # No broker is sure to take a copy of an unreadable one.
        count = message.envelope.count(h.INTERRUPTION_COUNT) + 1
        if not message.suspect:
            count = min(count, SUSPECT_AT)
        if count >= PARKED_AT:
            raise WorkerCrashError(
                f"Workers died or lost the broker {count} times while handling this message, the last "
                f"{count - SUSPECT_AT} of them with no other suspect in hand. Look for an exit, a native "
                "crash or a lack of memory in its handlers."
            )
        if (task := asyncio.current_task()) is not None:
            self._being_counted.add(task)
            task.add_done_callback(self._being_counted.discard)
        queue = self._endpoint if count < SUSPECT_AT else suspects_queue(self._endpoint)
        copy = message.envelope.with_headers({h.INTERRUPTION_COUNT: count})
        # A worker is given its next suspect only when the broker has the acknowledgement of the last.
        await self._failures.requeue(queue, copy, None if message.suspect else _PAUSE, message.delivery)
        return Handled()
