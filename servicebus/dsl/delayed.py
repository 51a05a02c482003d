"""Delayed messages. Each waits in the timeout store, and leaves unless it is due after its saga's retention.

Only retention drops them, and it does so before it removes the record. It also keeps the record for a little
while after one falls due. So a saga that is gone sooner than that was deleted by hand, or lost in a restore.
"""

from collections.abc import Mapping
from datetime import timedelta
from typing import Literal

from servicebus.engine.definition import StoredSaga
from servicebus.errors import SagaNotFoundError, StoredFormatError
from servicebus.formats.timers import timer_queue
from servicebus.messages.identity import SagaAddress
from servicebus.messages.outgoing import Outgoing
from servicebus.pipeline.runtime import Runtime
from servicebus.ports.clock import to_millis
from servicebus.ports.store import ITimeoutStore
from servicebus.timers.kinds import Claim, Reschedule, TimerKind

_WAIT_FOR_RETENTION = timedelta(seconds=30)


class DelayedMessages(TimerKind):
    never_early = True
    age_is_a_gauge = True

    def __init__(self, store: ITimeoutStore, sagas: Mapping[str, StoredSaga], runtime: Runtime) -> None:
        super().__init__(store, timer_queue("delayed", runtime.endpoint))
        self._sagas = sagas
        self._runtime = runtime

    async def fire(self, message: Outgoing, claim: Claim) -> Reschedule | None:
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
        else:
            await self._runtime.sender.deliver([message])
        return None

    async def _standing(
        self, origin: SagaAddress, due_at: int
    ) -> Literal["in time", "too late", "saga deleted"]:
        if (storage := self._sagas.get(origin.data_type)) is None:
            return "in time"  # Its code is gone from this worker, which says nothing of its record.
        try:
            loaded = await storage.load(origin.key)
        except StoredFormatError:
            return "in time"  # A record that cannot be read holds nothing back.
        if loaded is not None and (kept := loaded.bookkeeping) and kept.instance == origin.instance:
            return "too late" if kept.expires_at is not None and due_at > kept.expires_at else "in time"
        overdue = to_millis(self._runtime.clock.now()) - due_at
        return "saga deleted" if 0 <= overdue < storage.grace_for_delayed_ms else "in time"
