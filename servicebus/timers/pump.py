"""The one pump for due rows: timeouts, delayed messages, outbox rows and worker commands.

- A row is claimed under a lease, fired, and only then deleted. A crash brings it back when the lease ends.
- An outcome counts only under the row's latest claim, so a slow worker cannot undo a faster one's.
- A damaged row is parked whole, and no row holds up another.
- Rows are claimed oldest first. When one saga's or destination's fill the pump, those of others pass them.
- Nothing is claimed while the store's forecast says that nothing is due.
"""

import asyncio
from collections.abc import Coroutine, Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from typing import Any, TypeVar

from servicebus.errors import NewerStateError, StoredFormatError, UnavailableError
from servicebus.formats.timers import read_payload, write_payload
from servicebus.logs import get_logger
from servicebus.pipeline.groups import contained
from servicebus.pipeline.sender import Sender
from servicebus.ports.clock import IClock, to_millis
from servicebus.ports.store import ITimeoutForecast, ITimeoutLeases, TimeoutRecord, _IFairTimeouts
from servicebus.timers.clock import clock_is_right
from servicebus.timers.crowds import crowds_among
from servicebus.timers.kinds import Claim, Reschedule, TimerKind

T = TypeVar("T")
log = get_logger(__name__)

_GATHER_SECONDS = 0.05
"""How long a few free places wait for more, so that rows are claimed in batches."""
_MOST_POLLS_IN_ONE = 3
"""While rows keep falling due, polls are at most this many times as frequent, so rows still share claims."""
_SLOW = timedelta(seconds=1)
_CROWDS = 8
"""One in this many places makes a crowd. With its crowds, a pump holds up to this many times its places."""
_LOOK_PAST = 100_000


class Pump:
    """Works off the rows of one kind in one store."""

    def __init__(
        self, kind: TimerKind, sender: Sender, clock: IClock, tasks: set[asyncio.Task[Any]] | None = None
    ) -> None:
        self.kind = kind
        self.tasks = set() if tasks is None else tasks
        """The claims and rows in hand. They outlive a cancelled `poll`, so that a stop can finish them."""
        self._sender = sender
        self._clock = clock
        self._forecast = kind.store if isinstance(kind.store, ITimeoutForecast) else None
        self._leases = kind.store if isinstance(kind.store, ITimeoutLeases) else None
        self._fair = kind.store if isinstance(kind.store, _IFairTimeouts) else None
        self._at_once = kind.most_at_once
        self._refill_at = 0
        """The next claim follows at once when no more rows than this are in hand."""
        self._refill = asyncio.Event()
        self._look_past_at = 0.0
        self._firing: dict[str, Claim] = {}
        self._failed: dict[str, Claim] = {}
        self._unsaved: dict[TimeoutRecord, Reschedule | None] = {}
        """Outcomes that met an outage. Saving them later spares doing their work again."""
        self._outage: UnavailableError | None = None
        """A row met this. Nothing more is claimed until `poll` has raised it."""
        self._nothing_due = range(0)
        """The milliseconds in which nothing is known to fall due."""

    def expect(self, due_at: int) -> None:
        """Hear of a row that this process has scheduled."""
        self._nothing_due = range(self._nothing_due.start, min(self._nothing_due.stop, due_at))

    def seconds_to_next_poll(self) -> float:
        """Give the pause after a poll. It ends when the next row falls due, if that is known to be sooner."""
        usual = self.kind.poll_seconds
        if self._forecast is None or not self.kind.unseen_ms:
            return usual
        left = (self._nothing_due.stop - to_millis(self._clock.now())) / 1000
        return min(max(left, usual / _MOST_POLLS_IN_ONE), usual)

    async def waiting_since(self) -> datetime | None:
        """About when the oldest unfinished row fell due. The store's forecast does not see leased rows."""
        times = [claim.row.due_at for claim in (*self._firing.values(), *self._failed.values())]
        if self._forecast is not None and (next_due := await self._forecast.next_due(self.kind.queue)):
            times.append(next_due)
        return min(times, default=None)

    async def poll(self) -> None:
        """Start all that is due. Raises `UnavailableError` in an outage, so that the caller waits."""
        for row, outcome in list(self._unsaved.items()):
            await self._save(row, outcome)
        now = self._clock.now()
        self._failed = {id: claim for id, claim in self._failed.items() if claim.until > now}
        more = await self._something_may_be_due()
        while more and self._outage is None:
            if len(self._firing) < self._at_once:
                more = await asyncio.shield(self._start(self._claim()))
            if more and self._outage is None:
                await self._let_others_pass()
                await self._wait_for_room()
        if (outage := self._outage) is not None:
            self._outage = None
            raise outage

    async def take(self, count: int) -> int:
        """Start up to so many due rows, for an owner that paces them in place of `poll`. Gives how many."""
        now, kind = self._clock.now(), self.kind
        self._take(rows := await kind.store.claim_due(kind.queue, now, count, kind.lease), now)
        return len(rows)

    async def _something_may_be_due(self) -> bool:
        if self._forecast is None:
            return True
        await clock_is_right(self._clock)
        now = to_millis(self._clock.now())
        if now not in self._nothing_due or not self.kind.unseen_ms:
            # This is set before asking, so that a row which is scheduled meanwhile still shortens it.
            self._nothing_due = range(now, now + max(self.kind.unseen_ms, 1))
            try:
                due_at = await self._forecast.next_due(self.kind.queue)
            except BaseException:
                self._nothing_due = range(0)
                raise
            if due_at is not None:
                self.expect(to_millis(due_at))
        return now not in self._nothing_due

    async def _claim(self) -> bool:
        """Claim as many rows as there is room for, and say whether there may be more."""
        kind = self.kind
        if not await clock_is_right(self._clock) and kind.never_early:
            return False
        room, now = max(self._at_once - len(self._firing), 1), self._clock.now()
        rows = await contained(kind.store.claim_due(kind.queue, now, room, kind.lease), "The timeout store")
        self._take(rows, now)
        return len(rows) == room

    def _take(self, rows: Sequence[TimeoutRecord], now: datetime) -> None:
        # Rows that are still here from earlier claims may hang, so the next claim does not wait for them.
        self._refill_at = max(len(self._firing), self._at_once // 2)
        for row in rows:
            if (claim := self._firing.get(row.id)) is not None:
                claim.row, claim.until = row, now + self.kind.lease
            else:
                claim = self._firing[row.id] = Claim(row, now + self.kind.lease)
                self._start(self._finish(claim, now, len(rows)))

    async def _wait_for_room(self) -> None:
        if len(self._firing) > min(self._refill_at, self._at_once - 1):
            self._refill.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(_GATHER_SECONDS):
                    await self._refill.wait()

    async def _let_others_pass(self) -> None:
        """Claim rows from behind the crowds in hand. A crowd counts as one row, which leaves them room."""
        kind, time = self.kind, asyncio.get_running_loop().time
        if self._fair is None or (began := time()) < self._look_past_at:
            return
        claims, slow_before = self._firing.values(), self._clock.now() + kind.lease - _SLOW
        slow = [claim for claim in claims if claim.until <= slow_before]
        crowds = crowds_among(claims, slow, min(max(self._at_once // _CROWDS, 2), self._at_once))
        most = kind.most_at_once
        room = min(self._at_once, most - crowds.places, most * _CROWDS - len(claims))
        if not crowds.texts or room <= 0:
            return
        if not await asyncio.shield(self._start(self._claim_others(self._fair, room, crowds.texts))):
            # The store has read the whole crowd to find no more, which may take a tenth of its time.
            self._look_past_at = time() + max(kind.poll_seconds, min(9 * (time() - began), 5))

    async def _claim_others(self, store: _IFairTimeouts, room: int, crowds: Sequence[str]) -> bool:
        kind = self.kind
        if not await clock_is_right(self._clock) and kind.never_early:
            return False
        now = self._clock.now()
        if rows := await store._claim_others(kind.queue, now, room, kind.lease, crowds, _LOOK_PAST):
            self._take(rows, now)
        return len(rows) == room

    async def _finish(self, claim: Claim, claimed_at: datetime, claimed_with: int) -> None:
        kind = self.kind
        try:
            while True:
                outcome = await contained(self._fire(claim), "The work of a due row")
                await contained(self._save(saved := claim.row, outcome), "The timeout store")
                if outcome is None:
                    await kind.deleted(saved)
                # A row that was rescheduled, or made anew, can be claimed again before this is over.
                if claim.row is saved or (outcome is None and not kind.reuses_ids):
                    break
        except UnavailableError as error:
            self._failed[claim.row.id], self._outage = claim, error
        except Exception:
            self._failed[claim.row.id] = claim
            log.exception("A due row failed and will come again", queue=kind.queue, row=claim.row.id)
        finally:
            del self._firing[claim.row.id]
            if len(self._firing) <= self._refill_at:
                self._refill.set()
        # Rows that outlast their lease would be retaken by the next worker, and never settled.
        if self._clock.now() - claimed_at > kind.lease / 2:
            self._at_once = max(min(self._at_once, claimed_with // 4), kind.fewest_at_once)
        else:
            self._at_once = min(self._at_once + 1, kind.most_at_once)

    async def _fire(self, claim: Claim) -> Reschedule | None:
        row = claim.row
        try:
            return await self.kind.fire(read_payload(row.payload), claim)
        except NewerStateError:
            raise  # It waits for a newer worker.
        except StoredFormatError as error:
            reason = f"Row {row.id!r} of {row.endpoint!r} is damaged ({error}). Do its work by hand."
        await self._sender.park_damaged(row.id, row.payload, reason)
        return None

    async def _save(self, row: TimeoutRecord, outcome: Reschedule | None) -> None:
        self._unsaved.pop(row, None)
        counted = True
        try:
            if self._leases is not None and outcome is not None:
                counted = await self._leases.release(row, outcome.due_at, write_payload(outcome.message))
            elif self._leases is not None:
                counted = await self._leases.settle(row)
            elif outcome is None:
                await self.kind.store.delete(row.id)
        except UnavailableError:
            self._unsaved[row] = outcome
            raise
        if outcome is not None:
            self.expect(to_millis(outcome.due_at))
        if not counted:
            log.info("Ignored an outcome whose row was retaken or is gone", queue=row.endpoint, row=row.id)

    def _start(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        self.tasks.add(task)
        task.add_done_callback(self._forget)
        return task

    def _forget(self, task: asyncio.Task[Any]) -> None:
        self.tasks.discard(task)
        if not task.cancelled():
            task.exception()  # After a cancelled `poll`, nobody else asks for a claim's error.
