"""What one consumer holds, and what it needs of the next round trip.

- About once a second a *full look* returns the messages of dead consumers. It also rewinds the cursors, to
  find what was returned or committed late. It comes less often when dead rows make it slow.
- Only an answer from the server changes what is held. So the round trip after an outage repeats the
  acknowledgements, and gives back whatever a lost answer had claimed.
"""

import asyncio
import contextvars
import secrets
from collections.abc import Callable, Sequence
from typing import Final

import msgspec

from servicebus.drivers.postgres.statements import Row
from servicebus.logs import get_logger
from servicebus.ports.transport import IDelivery
from servicebus.transports.deliveries import BaseConsumer, Delivery, Message
from servicebus.transports.packing import unpack_fields
from servicebus.transports.postgres.cursor import Cursor
from servicebus.transports.postgres.schema import CLAIM_BYTES

log = get_logger(__name__)

_LARGEST_CLAIM: Final = 256
"""It is under the usual prefetch, so the server finds the next messages while the worker handles these."""

# All in seconds.
_FULL_LOOK_EVERY: Final = 1.0
_LONGEST_BETWEEN_FULL_LOOKS: Final = 10.0
_COURTESY: Final = 0.005
_SHORTEST_POLL: Final = 0.005
_LONGEST_POLL: Final = 0.25


class Request(msgspec.Struct):
    """This is one record of the argument of `servicebus_consume`."""

    id: int
    queue: str
    lease: int
    room: int
    first: int
    due: int
    acks: list[int]
    kept: list[int] | None
    """A full look lists the messages that stay held."""
    enter: bool
    leave: bool
    evict: bool
    skip_locked: bool
    """To pass over locked rows costs a lock for each acknowledgement, so it is done only after trouble."""


class PostgresConsumer(BaseConsumer):
    def __init__(
        self,
        queue: str,
        receive: Callable[[IDelivery], None],
        prefetch: int,
        lease: float,
        wake: Callable[[], None],
    ) -> None:
        super().__init__(receive)
        self.id = _new_id()
        self.queue = queue
        self.left = asyncio.Event()
        self._prefetch = prefetch
        self._lease = lease
        self._wake = wake
        self._context = contextvars.copy_context()
        self._held: dict[int, Delivery] = {}
        self._acks: list[Delivery] = []
        self._acks_sent = 0
        self._entered = self._leaving = False
        self._locked: list[int] = []
        """Another transaction kept these acknowledged messages from being removed. Full looks try again."""
        self._ready, self._delayed = Cursor(0), Cursor(1)
        self._look_at = self._full_look_at = 0.0
        self._connected_at = self._busy_at = self._loop.time()

    def holds(self, delivery: Delivery) -> bool:
        # The same message may since have been taken back, and delivered here anew.
        return self._held.get(delivery.id) is delivery

    def acknowledge(self, delivery: Delivery) -> None:
        self._acks.append(delivery)
        self._wake()

    def expect(self) -> None:
        """Hear that the queue has a new message."""
        self._look_at = 0.0
        self._wake()

    def leave(self) -> None:
        self.stopped = self._leaving = True
        self._full_look_at = 0.0
        self._wake()

    @property
    def needed_at(self) -> float:
        """By this time of the event loop, it needs a round trip."""
        if self._acks:
            return 0.0
        has_room = not self.stopped and len(self._held) < self._prefetch
        return min(self._look_at, self._full_look_at) if has_room else self._full_look_at

    def request(self, now: float) -> Request:
        acks = [delivery.id for delivery in self._acks if self.holds(delivery)]
        self._acks_sent = len(self._acks)
        is_full_look = now >= self._full_look_at
        if is_full_look:
            self._full_look_at = float("inf")
            self._ready.rewind()
            self._delayed.rewind()
        self._look_at = float("inf")
        return Request(
            self.id,
            self.queue,
            lease=int(self._lease * 1000),
            room=0 if self.stopped else min(self._prefetch - len(self._held) + len(acks), _LARGEST_CLAIM),
            first=self._ready.start(now),
            due=self._delayed.start(now),
            acks=acks + self._locked if is_full_look else acks,
            kept=[*self._held, *self._locked] if is_full_look else None,
            enter=not self._entered,
            leave=self._leaving,
            # An outage silences everyone, so the others first get the time to renew.
            evict=self._connected and now - self._connected_at > self._lease / 2,
            skip_locked=not self._connected or bool(self._locked),
        )

    def answered(self, request: Request, rows: Sequence[Row], began: float, *, listening: bool) -> None:
        now = self._loop.time()
        if not self._connected:
            self._connected, self._connected_at = True, now
        del self._acks[: self._acks_sent]
        for message_id in request.acks:
            self._held.pop(message_id, None)
        if request.leave:
            self.end()
            return
        if not rows or rows[-1][1] is not None:
            self._lose_lease()
            return
        self._entered = True
        *claimed, (_, _, wait_ms, *_) = rows
        if request.skip_locked:
            self._note_locked(request, [row[1] for row in claimed if row[2] is None])
            claimed = [row for row in claimed if row[2] is not None]
        if request.kept is not None:
            pause = min(max(_FULL_LOOK_EVERY, 20 * (now - began)), _LONGEST_BETWEEN_FULL_LOOKS)
            self._full_look_at = min(self._full_look_at, now + pause)
        is_full = len(claimed) == request.room or _bytes_of(claimed) >= CLAIM_BYTES
        self._move_cursors(claimed, now, left_some=is_full or wait_ms == 0)
        if claimed:
            self._busy_at = now
            self._context.run(self._deliver, claimed)
        pause = _LONGEST_BETWEEN_FULL_LOOKS if listening else self._poll_pause(now, now - began)
        if wait_ms is not None:
            pause = min(pause, wait_ms / 1000 or _COURTESY)
        if claimed and is_full:
            pause = 0
        self._look_at = min(self._look_at, now + pause)

    def ask_again(self) -> None:
        """Hear that a refused send undid the round trip, which is no outage."""
        self._full_look_at = 0.0

    def failed(self, request: Request, error: Exception) -> None:
        if self._connected or request.leave:
            log.warning("Queue unavailable", queue=self.queue, reason=str(error))
        self._connected, self._full_look_at = False, 0.0
        if request.leave:
            self.end()  # What it holds returns when its lease runs out.

    def end(self, error: Exception | None = None) -> None:
        self._held.clear()
        self.left.set()
        if error is not None:
            self._fail(error)

    def _note_locked(self, request: Request, locked: list[int]) -> None:
        if locked and not self._locked:
            text = "Handled messages stay in the queue until another transaction unlocks their rows"
            log.warning(text, queue=self.queue, messages=len(locked))
        self._locked = [*set(self._locked).difference(request.acks), *locked]

    def _move_cursors(self, claimed: Sequence[Row], now: float, *, left_some: bool) -> None:
        last_id = max((row[1] for row in claimed if not row[2]), default=0)
        last_due = max((row[2] for row in claimed), default=0)
        self._ready.claimed(now, last_id, left_some=left_some)
        # Delayed messages go first, so a claim that got to the ready ones has left none of them.
        self._delayed.claimed(now, last_due, left_some=left_some and not last_id)

    def _deliver(self, claimed: Sequence[Row]) -> None:
        for _, message_id, _, published, redelivered, properties, body in claimed:
            if self.stopped:
                self._full_look_at = 0.0  # That gives them back.
                return
            message = Message(message_id, unpack_fields(properties, body), published, redelivered)
            delivery = self._held[message_id] = Delivery(self, message)
            try:
                self._receive(delivery)
            except Exception as error:
                self._fail(error)

    def _poll_pause(self, now: float, took: float) -> float:
        """A queue is polled the less often, the longer it has been quiet."""
        return min(max((now - self._busy_at) / 20, 2 * took, _SHORTEST_POLL), _LONGEST_POLL)

    def _lose_lease(self) -> None:
        if in_hand := sum(delivery.held for delivery in self._held.values()):
            text = "This worker was silent for too long, and its messages went back to the queue"
            log.warning(text, queue=self.queue, messages=in_hand)
        self._held.clear()
        self._locked.clear()
        self.id, self._entered, self._full_look_at = _new_id(), False, 0.0


def _new_id() -> int:
    return secrets.randbits(62) + 1


def _bytes_of(claimed: Sequence[Row]) -> int:
    return sum(len(row[5]) + len(row[6]) for row in claimed)
