"""Timeouts that have fallen due, fed to this worker as if its queue had delivered them."""

import asyncio
from collections.abc import Callable
from datetime import datetime, timedelta

import msgspec

from servicebus.engine.clocks import clock_is_right
from servicebus.engine.relay import DAMAGE
from servicebus.logs import get_logger
from servicebus.messages import headers as h
from servicebus.messages.envelope import Envelope
from servicebus.messages.outgoing import Outgoing
from servicebus.pipeline.runtime import Runtime
from servicebus.ports.clock import IClock, from_millis, to_millis
from servicebus.ports.store import ITimeoutForecast, ITimeoutStore, TimeoutRecord
from servicebus.ports.transport import IDelivery

log = get_logger(__name__)

LEASE = timedelta(seconds=30)
LINES = {"timeout": "", "delayed": "servicebus.delayed:", "command": "servicebus.commands:"}
"""The kinds of effect that wait in the timeout store. Each is filed under this and its endpoint's name."""
_FORECAST_MS = 1000
"""How long another worker's new timeout can go unseen here. That worker knows of it at once."""
_PAYLOAD = msgspec.json.Decoder(Outgoing)


def timeout_record(effect: Outgoing) -> TimeoutRecord:
    due_at = from_millis(effect.due_at or effect.created_at)
    line = LINES[effect.kind] + effect.source
    # A command's id does not name its endpoint, and endpoints with sagas of one name may share a store.
    id = f"{effect.id}:{effect.source}" if effect.kind == "command" else effect.id
    return TimeoutRecord(id, line, due_at, msgspec.json.encode(effect).decode())


class _DueTimeout:
    published = False

    def __init__(self, timeout: TimeoutRecord, clock: IClock, claimed_at: datetime) -> None:
        self.envelope = _envelope_of(timeout)
        self.redelivered = timeout.claims > 1
        self.acked = False
        self.leased_until = claimed_at + LEASE
        self._clock = clock

    @property
    def held(self) -> bool:
        return self._clock.now() < self.leased_until

    def ack(self) -> None:
        self.acked = True


def _envelope_of(timeout: TimeoutRecord) -> Envelope:
    try:
        return _PAYLOAD.decode(timeout.payload).envelope()
    except DAMAGE as error:
        # The pipeline parks it, whole.
        reason = f"this is a stored timeout, and its row is damaged ({error})"
        return Envelope(timeout.payload.encode(), {h.MESSAGE_ID: timeout.id, h.UNREADABLE: reason})


class TimeoutPoller:
    """Holds at most `limit` timeouts, apart from the queue's messages, so neither starves the other."""

    def __init__(
        self,
        store: ITimeoutStore,
        runtime: Runtime,
        receive: Callable[[IDelivery], asyncio.Task[None] | None],
        limit: int,
    ) -> None:
        self.tasks: set[asyncio.Task[None]] = set()
        self._store = store
        self._runtime = runtime
        self._receive = receive
        self._limit = limit
        self._in_hand: dict[str, _DueTimeout] = {}
        self._forecast = store if isinstance(store, ITimeoutForecast) else None
        self._quiet = range(0)
        """The milliseconds in which nothing is known to fall due."""

    def expect(self, due_at: int) -> None:
        """Hear of a timeout that this worker has scheduled."""
        self._quiet = range(self._quiet.start, min(self._quiet.stop, due_at))

    async def poll(self) -> None:
        """Claim what is due, for as long as there is more of it."""
        if not await clock_is_right(self._runtime.clock) or await self._is_quiet():
            return
        while True:
            while len(self._in_hand) > self._limit // 2:
                await asyncio.wait(self.tasks, return_when=asyncio.FIRST_COMPLETED)
            if not await clock_is_right(self._runtime.clock):
                return
            room, now = self._limit - len(self._in_hand), self._runtime.clock.now()
            claimed = await self._store.claim_due(self._runtime.endpoint, now, room, LEASE)
            for timeout in claimed:
                self._start(timeout, now)
            if len(claimed) < room:
                return

    async def _is_quiet(self) -> bool:
        if self._forecast is None:
            return False
        now = to_millis(self._runtime.clock.now())
        if now not in self._quiet:
            # Before asking, so that a timeout scheduled meanwhile still shortens it.
            self._quiet = range(now, now + _FORECAST_MS)
            try:
                due_at = await self._forecast.next_due(self._runtime.endpoint)
            except BaseException:
                self._quiet = range(0)
                raise
            if due_at is not None:
                self.expect(to_millis(due_at))
        return now in self._quiet

    def _start(self, timeout: TimeoutRecord, now: datetime) -> None:
        if (slow := self._in_hand.get(timeout.id)) is not None:
            slow.leased_until = now + LEASE
            return
        delivery = _DueTimeout(timeout, self._runtime.clock, now)
        if (handling := self._receive(delivery)) is not None:
            self._in_hand[timeout.id] = delivery
            task = asyncio.create_task(self._delete_when_done(timeout.id, delivery, handling))
            self.tasks.add(task)
            task.add_done_callback(self.tasks.discard)

    async def _delete_when_done(self, id: str, delivery: _DueTimeout, handling: asyncio.Task[None]) -> None:
        try:
            await asyncio.wait([handling])
            if delivery.acked:
                await self._store.delete(id)
        except Exception as error:
            log.warning("A handled timeout stays in the store and will be skipped later", error=str(error))
        finally:
            del self._in_hand[id]
