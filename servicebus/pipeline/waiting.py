"""Putting a message on a waiting list in the store, where any backlog waits at no cost.

The row is written before the list's timer is set, and whoever deletes that timer looks at the list again
afterwards. So a list is never left without one. `timers/waiting.py` lets the messages go.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import timedelta
from typing import Final
from uuid import uuid4

import msgspec

from servicebus.errors import ServiceBusError, UnavailableError
from servicebus.formats.timers import write_payload
from servicebus.formats.waiting import WaitingList, lists_queue, packed
from servicebus.messages.envelope import Envelope
from servicebus.messages.outgoing import Outgoing
from servicebus.pipeline.lines import PutOff
from servicebus.pipeline.shared_store import SharedStore
from servicebus.ports.clock import IClock, from_millis, to_millis
from servicebus.ports.store import TimeoutRecord

LAST_LOOK_MS: Final = 60_000
"""This long after a list was found empty it is looked at again, for the row of a worker that died."""


class MustWait(PutOff):
    """A limit or a pause keeps the message from its handler. It spends no attempt."""

    def __init__(self, where: WaitingList, since: int | None = None, headers: Mapping[str, str] = {}) -> None:
        super().__init__(f"It has to wait for the {where.describe()}.", timedelta(0))
        self.where = where
        self.since = since
        """A message that was on the list already keeps its place."""
        self.headers = headers


class WaitingLists:
    def __init__(self, store: SharedStore, endpoint: str, clock: IClock) -> None:
        self.store = store
        self.endpoint = endpoint
        self.on_timer: Callable[[int], None] = lambda _: None
        """It is told when each timer that is set here falls due."""
        self._clock = clock
        self._set_lately: set[WaitingList] = set()
        self._lately_began = 0

    async def put(self, wait: MustWait, envelope: Envelope) -> None:
        now = to_millis(self._clock.now())
        since = now if wait.since is None else wait.since
        body = packed(envelope.with_headers(wait.headers))
        row = Outgoing(
            id=str(uuid4()), type="ServiceBus.Waiting", body=body, source=self.endpoint, created_at=since
        )
        if abs(now - self._lately_began) > LAST_LOOK_MS / 4:
            self._set_lately, self._lately_began = set(), now
        if wait.where not in self._set_lately:
            # If this worker dies after the next write, that timer's last look finds the row.
            await self.set_timer(wait.where)
            self._set_lately.add(wait.where)
        queue = wait.where.queue(self.endpoint)
        await self.store.timers.schedule(TimeoutRecord(row.id, queue, from_millis(since), write_payload(row)))
        with suppress(UnavailableError):  # The message is safe, and another copy would run twice.
            await self.set_timer(wait.where)

    async def in_use(self) -> bool:
        """Say whether any message of the endpoint waits, or did so in the last minute."""
        with suppress(ServiceBusError):
            return await self.store.forecast.next_due(lists_queue(self.endpoint)) is not None
        return False

    async def set_timer(self, where: WaitingList) -> None:
        """Give the list its one timer. If it has that already, nothing changes."""
        await self._schedule(where.queue(self.endpoint), where, 0)

    async def add_last_look(self, where: WaitingList) -> None:
        """Add a timer that only sets the list's own, if the list needs one by then."""
        await self._schedule(str(uuid4()), where, LAST_LOOK_MS)

    async def wake(self, where: WaitingList) -> None:
        """Make the list's timer due now."""
        await self.add_last_look(where)
        await self.store.timers.delete(where.queue(self.endpoint))
        await self.set_timer(where)

    async def _schedule(self, id: str, where: WaitingList, after: int) -> None:
        now, body = to_millis(self._clock.now()), msgspec.json.encode(where).decode()
        timer = Outgoing(
            id=id, type="ServiceBus.WaitingList", body=body, source=self.endpoint, created_at=now
        )
        row = TimeoutRecord(id, lists_queue(self.endpoint), from_millis(now + after), write_payload(timer))
        await self.store.timers.schedule(row)
        self.on_timer(now + after)
