"""A saga's timeouts. Each is fed to this worker as if its queue had delivered it."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from datetime import timedelta
from itertools import islice
from typing import TypeAlias

from servicebus.errors import NewerStateError, StoredFormatError
from servicebus.formats.record import Loaded
from servicebus.formats.timers import text_for, timer_queue, write_payload
from servicebus.messages import headers as h
from servicebus.messages.carried import users_headers
from servicebus.messages.identity import SagaAddress
from servicebus.messages.outgoing import Outgoing
from servicebus.pipeline.incoming import Handled, Proceed, Received
from servicebus.pipeline.receiver import Receiver
from servicebus.pipeline.runtime import Runtime
from servicebus.ports.clock import from_millis, to_millis
from servicebus.ports.store import ITimeoutLeases, ITimeoutStore, TimeoutRecord
from servicebus.timers.due_rows import DueRow
from servicebus.timers.kinds import Claim, Reschedule, TimerKind, row_of
from servicebus.timers.recurrence import Recurrence
from servicebus.timers.recurring import moved_to, tick_of, tick_time

Load: TypeAlias = Callable[[str], Awaitable[Loaded | None]]

# A recurring timeout that catches up gives way to other rows after so many ticks, or so long.
_TICKS_IN_A_TURN = 100
_LONGEST_TURN = timedelta(seconds=1)


class Timeouts(TimerKind):
    poll_seconds = 0.1
    unseen_ms = 1000
    never_early = True

    def __init__(
        self,
        store: ITimeoutStore,
        runtime: Runtime,
        receiver: Receiver,
        concurrency: int,
        loaders: Mapping[str, Load],
    ) -> None:
        """`loaders` has what loads a saga by its key, for each data type."""
        super().__init__(store, timer_queue("timeout", runtime.endpoint))
        # These slots are apart from the queue's, so neither starves the other. Slow handlers cost none.
        self.most_at_once = self.fewest_at_once = concurrency
        self._receiver = receiver
        self._clock = runtime.clock
        self._loaders = loaders

    async def fire(self, message: Outgoing, claim: Claim) -> Reschedule | None:
        claim.saga = text_for(h.SAGA_TIMEOUT, message.headers.get(h.SAGA_TIMEOUT))
        if h.RECURRENCE in message.headers:
            return await self._fire_recurring(message, claim)
        acked = await self._deliver(message, claim, redelivered=claim.row.claims > 1)
        return None if acked else Reschedule(claim.until, message)

    async def _fire_recurring(self, row: Outgoing, claim: Claim) -> Reschedule | None:
        envelope, began = row.envelope(), self._clock.now()
        recurrence, first = Recurrence.read(row.headers[h.RECURRENCE]), tick_time(envelope.text(h.TICK_TIME))
        if (saga := SagaAddress.parse(envelope.text(h.SAGA_TIMEOUT))) is None:
            raise StoredFormatError("it names no saga")
        next_at, interrupted = first, claim.row.claims > envelope.count(h.TICK_CLAIMS) + 1
        for at in islice(recurrence.ticks(first, to_millis(began)), _TICKS_IN_A_TURN):
            if not await self._deliver(tick_of(row, at), claim, redelivered=interrupted and at == first):
                return Reschedule(claim.until, moved_to(row, at, claim.row.claims - 1))
            next_at = recurrence.after(at)
            if self._clock.now() - began > _LONGEST_TURN:
                break
        if not await self._is_live(saga, row.id):
            return None
        if isinstance(self.store, ITimeoutLeases) and claim.row.id == row.id:
            return Reschedule(from_millis(next_at), moved_to(row, next_at, claim.row.claims))
        # The next tick gets a row of its own if the store cannot move one. Restored rows merge in this way.
        id, payload = tick_of(row, next_at).id, write_payload(moved_to(row, next_at, 0))
        await self.store.schedule(TimeoutRecord(id, self.queue, from_millis(next_at), payload))
        return None if id != claim.row.id else Reschedule(claim.until, row)

    async def _is_live(self, saga: SagaAddress, id: str) -> bool:
        """Only the saga can end a recurrence. If this worker cannot read it, the ticks fail visibly."""
        if (load := self._loaders.get(saga.data_type)) is None:
            return True
        try:
            loaded = await load(saga.key)
        except (StoredFormatError, NewerStateError):
            return True
        return bool(loaded and loaded.bookkeeping and any(it.id == id for it in loaded.bookkeeping.timeouts))

    async def _deliver(self, message: Outgoing, claim: Claim, *, redelivered: bool) -> bool:
        delivery = DueRow(message.envelope(), claim, self._clock, redelivered=redelivered)
        if (handling := self._receiver.receive(delivery)) is not None:
            await asyncio.wait([handling])
        return delivery.acked


async def restore_recurring(
    runtime: Runtime, stores: Mapping[str, ITimeoutStore], proceed: Proceed, message: Received
) -> Handled:
    """A worker of the first release moves a recurring timeout's row to the queue. This step puts it back."""
    envelope, endpoint = message.envelope, runtime.endpoint
    saga = SagaAddress.parse(envelope.text(h.SAGA_TIMEOUT))
    if h.TICK_OF in envelope.headers or saga is None or saga.data_type not in stores:
        return await proceed(message)
    at = tick_time(envelope.text(h.TICK_TIME))
    ours = {name: envelope.text(name) or "" for name in (h.SAGA_TIMEOUT, h.RECURRENCE)}
    row = Outgoing(
        id=message.id,
        type=envelope.type_name or "",
        body=envelope.body.decode(),
        source=endpoint,
        created_at=at,
        to=endpoint,
        headers=users_headers(envelope) | ours,
        kind="timeout",
    )
    # It gets an id of its own, since that worker may have yet to delete the old row, and would take this too.
    restored = replace(row_of(moved_to(row, at, 0)), id=f"{row.id}:{runtime.random.getrandbits(64):016x}")
    await stores[saga.data_type].schedule(restored)
    return Handled()
