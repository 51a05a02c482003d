"""Rows of a timeout store that stand for work to do: each is leased, carried out, and only then deleted."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from datetime import datetime, timedelta
from typing import NamedTuple

import msgspec

from servicebus.engine.clocks import clock_is_right
from servicebus.errors import StoredFormatError, UnavailableError
from servicebus.logs import get_logger
from servicebus.messages import headers as h
from servicebus.messages.envelope import Envelope
from servicebus.messages.outgoing import Outgoing
from servicebus.pipeline.poison import Failure
from servicebus.pipeline.sender import Sender
from servicebus.ports.clock import IClock
from servicebus.ports.store import ITimeoutForecast, ITimeoutLeases, ITimeoutStore, TimeoutRecord

log = get_logger(__name__)

_PAYLOAD = msgspec.json.Decoder(Outgoing)
DAMAGE = (msgspec.DecodeError, ValueError, OverflowError, OSError, RecursionError)
"""What reading a stored message raises if it is malformed, or has a time that is out of range."""


class Again(NamedTuple):
    """The outcome of a row that is not done. Only a store with `ITimeoutLeases` can keep it."""

    due_at: datetime
    payload: str


class Relay:
    """Works off the rows that have `line` for their endpoint. One that fails comes back after its lease."""

    def __init__(
        self,
        store: ITimeoutStore,
        line: str,
        carry_out: Callable[[TimeoutRecord], Awaitable[Again | None]],
        clock: IClock,
        *,
        batch: int = 500,
        lease: timedelta = timedelta(seconds=30),
        timed: bool = False,
    ) -> None:
        """Rows that are `timed` must not leave early, so they wait while the clock is far off."""
        self._timed = timed
        self._store = store
        self._leases = store if isinstance(store, ITimeoutLeases) else None
        self.line = line
        self.tasks: set[asyncio.Task[int]] = set()
        """The batch in hand, from its claim on. It outlives a cancelled `poll`, for a clean stop."""
        self._carry_out = carry_out
        self._clock = clock
        self._batch = self._largest_batch = batch
        self._lease = lease
        self._unsaved: dict[TimeoutRecord, Again | None] = {}
        """Outcomes that the store is not known to have."""
        self._leased: dict[str, tuple[datetime, datetime]] = {}
        """When each unfinished row fell due, and when its lease ends."""

    async def waiting_since(self) -> datetime | None:
        """About when the oldest unfinished row fell due. The store's forecast does not see leased rows."""
        times = [due_at for due_at, _ in self._leased.values()]
        if isinstance(self._store, ITimeoutForecast) and (next_due := await self._store.next_due(self.line)):
            times.append(next_due)
        return min(times, default=None)

    async def poll(self) -> None:
        """Go on until nothing is due. Raises `UnavailableError` in an outage, so that the caller waits."""
        await _all([self._save(*outcome) for outcome in self._unsaved.items()])
        while True:
            task = asyncio.create_task(self._work_off_a_batch())
            self.tasks.add(task)
            task.add_done_callback(self._forget)
            if not await asyncio.shield(task):
                return

    def _forget(self, task: asyncio.Task[int]) -> None:
        self.tasks.discard(task)
        if not task.cancelled():
            task.exception()  # After a cancelled `poll` nobody asks, and the rows only wait for their lease.

    async def _work_off_a_batch(self) -> int:
        if not await clock_is_right(self._clock) and self._timed:
            return 0
        now = self._clock.now()
        claimed = await self._store.claim_due(self.line, now, self._batch, self._lease)
        self._leased = {id: times for id, times in self._leased.items() if times[1] > now}
        self._leased |= {record.id: (record.due_at, now + self._lease) for record in claimed}
        await _all([self._finish(record) for record in claimed])
        # Batches that outlast their lease would be retaken by the next worker, and never settled.
        slow = self._clock.now() - now > self._lease / 2
        self._batch = max(len(claimed) // 4, 1) if slow else min(2 * self._batch, self._largest_batch)
        return len(claimed)

    async def _finish(self, record: TimeoutRecord) -> None:
        try:
            again = await self._carry_out(record)
        except UnavailableError:
            raise
        except Exception:
            log.exception("A stored row failed and will be tried again", line=self.line, row=record.id)
            return
        self._leased.pop(record.id, None)
        await self._save(record, again)

    async def _save(self, record: TimeoutRecord, again: Again | None) -> None:
        # Kept only through an outage. After any other error the lease lapses, and the line goes on.
        self._unsaved.pop(record, None)
        try:
            counted = await self._write(record, again)
        except UnavailableError:
            self._unsaved[record] = again
            raise
        if not counted:
            log.warning("Ignored an outcome whose row was retaken or is gone", line=self.line, row=record.id)

    async def _write(self, record: TimeoutRecord, again: Again | None) -> bool:
        if self._leases is not None:
            return await (self._leases.release(record, *again) if again else self._leases.settle(record))
        if again is None:
            await self._store.delete(record.id)
        return True


async def _all(calls: Sequence[Awaitable[None]]) -> None:
    for error in await asyncio.gather(*calls, return_exceptions=True):
        if error is not None:
            raise error


async def send_stored(sender: Sender, record: TimeoutRecord, *, parked_for: Exception | None = None) -> None:
    """Carry out a row whose payload is an `Outgoing`. A damaged one is parked whole."""
    try:
        message = _PAYLOAD.decode(record.payload)
        message.envelope()
    except DAMAGE as error:
        reason = f"Row {record.id!r} of {record.endpoint!r} is damaged ({error}). Send its message anew."
        envelope = Envelope(record.payload.encode(), {h.MESSAGE_ID: record.id, h.UNREADABLE: reason})
        await sender.park(envelope, Failure(StoredFormatError(reason)), attempts=1)
    else:
        if parked_for is None:
            await sender.deliver([message])
        else:
            await sender.park(
                message.envelope().with_headers({h.UNDELIVERED: "true"}), Failure(parked_for), 1
            )
            log.error("Moved a scheduled message to the poison queue", error=str(parked_for))
