"""Finding the message that kills its worker, without blaming or holding up its neighbours.

- Brokers say only that a message was delivered before. So a redelivery does not run: it is sent again with a
  count, and the copy runs.
- A crash counts against every message in hand. Those that two crashes have interrupted run a part at a time,
  so that a third counts against fewer.
- After three, a message moves to a queue of suspects, and only crashes there can park it.
- An outage of the broker is no crash, and has a count of its own.
- A worker starts one suspect at a time, and other messages wait a little while it runs.
"""

import asyncio
from collections.abc import Awaitable
from datetime import timedelta

from servicebus.errors import MessageRefusedError, UnavailableError, WorkerCrashError
from servicebus.logs import get_logger
from servicebus.messages import headers as h
from servicebus.messages.envelope import Envelope
from servicebus.messages.readable import check_readable
from servicebus.pipeline.incoming import Handled, Proceed, Received
from servicebus.pipeline.lines import PATIENCE, REVIEW_SECONDS, SUSPECT_AT, Line
from servicebus.pipeline.sender import Sender
from servicebus.ports.transport import BriefDelay, IKnowsOfOutages

log = get_logger(__name__)

PARKED_AT = 5
# Later outages count as crashes, since a handler that freezes its process ends the connection each time.
_EXCUSED_OUTAGES = 20
# This lets the original's acknowledgement reach the broker before the copy can cause another crash.
_PAUSE = BriefDelay(milliseconds=250)
# After a second crash, a copy must not wait in a worker, where a third would count against it too.
_PAUSE_IN_THE_BROKER = timedelta(milliseconds=250)
_SHORT_ISOLATION = 1.0
_LONG_ISOLATION = 20.0
_GAP_BETWEEN_SUSPECTS = 0.25


def suspects_queue(endpoint: str) -> str:
    return f"{endpoint}.Suspects"


def seconds_alone(suspect: Envelope) -> float:
    """Say for how long a suspect runs with no other. One that a crash would park is given longer."""
    return 3 * _LONG_ISOLATION if _is_blamed(suspect) else _SHORT_ISOLATION


def _is_blamed(suspect: Envelope) -> bool:
    return suspect.count(h.INTERRUPTION_COUNT) > SUSPECT_AT


def _counts_after_interruption(message: Received) -> dict[str, int]:
    envelope, delivery = message.envelope, message.delivery
    crashes, outages = envelope.count(h.INTERRUPTION_COUNT), envelope.count(h.INTERRUPTED_BY_OUTAGES)
    by_outage = isinstance(delivery, IKnowsOfOutages) and delivery._follows_an_outage
    if by_outage and outages < _EXCUSED_OUTAGES:
        return {h.INTERRUPTION_COUNT: crashes, h.INTERRUPTED_BY_OUTAGES: outages + 1}
    return {h.INTERRUPTION_COUNT: crashes + 1 if message.suspect else min(crashes + 1, SUSPECT_AT)}


class Suspects:
    def __init__(self, endpoint: str, sender: Sender, concurrency: int) -> None:
        self.isolating = False
        """Whether other messages have to wait for a suspect."""
        self.endpoint = endpoint
        self._sender = sender
        self._can_count = True
        self._being_counted: set[asyncio.Future[None]] = set()
        self._most_in_doubt = max(concurrency // 4, 1)
        self._in_doubt: set[object] = set()
        self._doubtful = Line("the other messages that two crashes have interrupted", ordered=False)
        self._others_may_start = asyncio.Event()
        self._end_of_isolation: asyncio.TimerHandle | None = None
        self._short_until = float("-inf")
        self._isolator: Received | None = None

    def admit(self, proceed: Proceed, message: Received) -> Awaitable[Handled]:
        return self._isolate(proceed, message) if message.suspect else self._admit(proceed, message)

    async def _isolate(self, proceed: Proceed, message: Received) -> Handled:
        now = asyncio.get_running_loop().time()
        if now >= self._short_until + _SHORT_ISOLATION:
            # However many suspects there are, the other messages get half of the time.
            self._short_until = now + _SHORT_ISOLATION
        # A slow suspect would otherwise take the blame for each new killer that starts beside it.
        until = now + _LONG_ISOLATION if _is_blamed(message.envelope) else self._short_until
        self._isolator = message
        self._isolate_until(until)
        try:
            return await self._admit(proceed, message)
        finally:
            if self._isolator is message:
                self._isolate_until(min(until, asyncio.get_running_loop().time() + _GAP_BETWEEN_SUSPECTS))

    def _isolate_until(self, until: float) -> None:
        loop = asyncio.get_running_loop()
        if self._end_of_isolation is not None:
            self._end_of_isolation.cancel()
        if until <= loop.time():
            self._end_isolation()
            return
        self.isolating = True
        self._others_may_start.clear()
        self._end_of_isolation = loop.call_later(until - loop.time(), self._end_isolation)

    def _end_isolation(self) -> None:
        self.isolating = False
        self._others_may_start.set()

    async def _admit(self, proceed: Proceed, message: Received) -> Handled:
        envelope = message.envelope
        if self._being_counted and h.INTERRUPTION_COUNT in envelope.headers:
            # A copy can overtake its confirm. A crash then would leave the original too, and so two killers.
            await asyncio.wait(self._being_counted)
        while self.isolating and not message.suspect:
            await self._others_may_start.wait()
        if message.delivery.redelivered and h.UNDELIVERED not in envelope.headers:
            if message.delivery.held and await self._send_counted_copy(message):
                return Handled()
            if not message.delivery.held:
                return Handled(taken_back=True)
            # With no room for the copy, only running the message lets a full broker drain.
        elif not message.suspect and envelope.count(h.INTERRUPTION_COUNT) >= SUSPECT_AT - 1:
            return await self._run_among_few(proceed, message)
        return await proceed(message)

    async def _run_among_few(self, proceed: Proceed, message: Received) -> Handled:
        if len(self._in_doubt) >= self._most_in_doubt:
            raise self._doubtful.put_off()
        self._in_doubt.add(place := object())
        # One that hangs must not keep its place.
        loop = asyncio.get_running_loop()
        expiry = loop.call_later(PATIENCE * REVIEW_SECONDS, self._in_doubt.discard, place)
        try:
            return await proceed(message)
        finally:
            expiry.cancel()
            self._in_doubt.discard(place)

    async def _send_counted_copy(self, message: Received) -> bool:
        check_readable(message.envelope)  # No broker is sure to take a copy of an unreadable one.
        counts = _counts_after_interruption(message)
        count = counts[h.INTERRUPTION_COUNT]
        if count >= PARKED_AT:
            times = count + message.envelope.count(h.INTERRUPTED_BY_OUTAGES)
            raise WorkerCrashError(
                f"Workers died or lost the broker {times} times while handling this message, the last "
                f"{count - SUSPECT_AT} of them after it was set apart as a suspect. Look for an exit, a "
                "native crash or a lack of memory in its handlers."
            )
        task = asyncio.current_task()
        assert task is not None
        self._being_counted.add(counted := asyncio.Future[None]())
        counted.add_done_callback(self._being_counted.discard)
        task.add_done_callback(lambda _: counted.cancel())
        is_suspect = message.suspect or count >= SUSPECT_AT
        queue = suspects_queue(self.endpoint) if is_suspect else self.endpoint
        copy = message.envelope.with_headers(counts)
        pause = _PAUSE if count <= 1 else _PAUSE_IN_THE_BROKER
        try:
            # A worker is given its next suspect only when the broker has the acknowledgement of the last.
            await self._sender.requeue(queue, copy, None if message.suspect else pause)
        except (UnavailableError, MessageRefusedError) as error:
            if self._can_count:
                log.warning("Redelivered messages run without being counted", reason=str(error))
            self._can_count = False
            counted.cancel()  # The message runs now, and its handler may hang.
        else:
            self._can_count = True
        return self._can_count
