"""Delayed messages. Each waits in the timeout store, and leaves unless it is due after its saga's retention.

Only retention drops them, and it does so before it removes the record. It also keeps the record for a little
while after one falls due. So a saga that is gone sooner than that was deleted by hand, or lost in a restore.
"""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta
from itertools import count
from typing import Literal, TypeAlias

from servicebus.engine.definition import StoredSaga
from servicebus.errors import SagaNotFoundError, StoredFormatError
from servicebus.formats.timers import text_for, timer_queue
from servicebus.messages.identity import SagaAddress
from servicebus.messages.outgoing import Outgoing
from servicebus.pipeline.drops import Drop, record_drop
from servicebus.pipeline.runtime import Runtime
from servicebus.ports.clock import to_millis
from servicebus.ports.store import ITimeoutStore
from servicebus.timers.kinds import Claim, Reschedule, TimerKind

_WAIT_FOR_RETENTION = timedelta(seconds=30)
_MANY = 100
_LONGEST_REUSE_MS = 5000
_Standing: TypeAlias = Literal["in time", "too late", "saga deleted", "erased"]


@dataclass(slots=True)
class _Reading:
    """All that a saga's delayed messages need to know of its record. They share one load of it."""

    turn: int
    loaded: asyncio.Event
    error: BaseException | None = None
    instance: str | None = None
    expires_at: int | None = None
    erased: bool = False
    reusable: range = range(0)
    """The milliseconds in which it may still let messages go."""


class DelayedMessages(TimerKind):
    never_early = True
    age_is_a_gauge = True

    def __init__(self, store: ITimeoutStore, sagas: Mapping[str, StoredSaga], runtime: Runtime) -> None:
        super().__init__(store, timer_queue("delayed", runtime.endpoint))
        self._sagas = sagas
        self._runtime = runtime
        self._readings: dict[tuple[str, str], _Reading] = {}
        self._turns = count()

    async def fire(self, message: Outgoing, claim: Claim) -> Reschedule | None:
        claim.saga, claim.destination = text_for("origin", message.origin), text_for("to", message.to)
        origin = SagaAddress.parse(message.origin)
        standing = "in time" if origin is None else await self._standing(origin, message.due_at or 0)
        if standing == "too late":
            # A late message may yet move the deadline.
            return Reschedule(self._runtime.clock.now() + _WAIT_FOR_RETENTION, message)
        if origin is not None and standing == "saga deleted":
            error = SagaNotFoundError(
                f"Saga {origin.data_type} {origin.key!r} scheduled this message, and was then deleted, or "
                "lost in a restore. Retry it if it should still leave, or else discard it."
            )
            await self._runtime.sender.park_unsent(message.envelope(), error, origin.key)
        elif origin is not None and standing == "erased":
            record_drop(self._runtime.telemetry, Drop.SAGA_ENDED, saga=origin.data_type, saga_key=origin.key)
        else:
            await self._runtime.sender.deliver([message])
        return None

    async def _standing(self, origin: SagaAddress, due_at: int) -> _Standing:
        """A load that began before this call may let the message go. Only a later one may hold it back."""
        if (storage := self._sagas.get(origin.data_type)) is None:
            return "in time"  # Its code is gone from this worker, which says nothing of its record.
        turn, saga = next(self._turns), (origin.data_type, origin.key)
        while True:
            reading = self._readings.get(saga)
            if reading is None or (reading.loaded.is_set() and self._now() not in reading.reusable):
                reading = await self._read(storage, saga)
            await reading.loaded.wait()
            if isinstance(reading.error, StoredFormatError):
                return "in time"  # A record that cannot be read holds nothing back.
            if reading.error is not None:
                raise reading.error
            if reading.instance != origin.instance:
                if reading.turn > turn:
                    overdue = self._now() - due_at
                    return "saga deleted" if 0 <= overdue < storage.grace_for_delayed_ms else "in time"
            elif reading.erased:
                return "erased"
            elif reading.expires_at is None or due_at <= reading.expires_at:
                return "in time"
            elif reading.turn > turn:
                return "too late"
            reading.reusable = range(0)

    async def _read(self, storage: StoredSaga, saga: tuple[str, str]) -> _Reading:
        reading = self._readings[saga] = _Reading(next(self._turns), asyncio.Event())
        try:
            if (loaded := await storage.load(saga[1])) is not None and (kept := loaded.bookkeeping):
                reading.instance, reading.expires_at = kept.instance, kept.expires_at
                reading.erased = loaded.erased
                if len(kept.delayed) >= _MANY:
                    self._keep(reading, min(len(kept.delayed) // 4, _LONGEST_REUSE_MS))
        except BaseException as error:
            reading.error = error
        if not reading.reusable:
            del self._readings[saga]
        reading.loaded.set()
        return reading

    def _keep(self, reading: _Reading, milliseconds: int) -> None:
        """A larger record is read less often, so reading takes the same small share of the time."""
        now = self._now()
        reading.reusable = range(now, now + milliseconds)
        self._readings = {
            saga: it for saga, it in self._readings.items() if now in it.reusable or not it.loaded.is_set()
        }

    def _now(self) -> int:
        return to_millis(self._runtime.clock.now())
