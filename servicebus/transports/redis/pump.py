"""A consumer's thread. It claims, acknowledges and renews whatever the event loop is doing."""

import itertools
import threading
import uuid
from collections import deque
from collections.abc import Callable
from contextlib import closing

from redis.exceptions import RedisError

from servicebus.errors import BrokerUnavailableError, QueueNotFoundError
from servicebus.logs import get_logger
from servicebus.transports.redis.bell import Bell
from servicebus.transports.redis.dialing import outage
from servicebus.transports.redis.queues import Declaration, Message, OutOfStep, Queues, Turn

log = get_logger(__name__)

_LONGEST_PAUSE = 1.0
_OUTAGE_PAUSE = 0.2
"""Shorter than any last chance, so that a consumer is back in time to keep its messages."""


class Delivery:
    __slots__ = ("_on_ack", "envelope", "held", "id", "published", "redelivered", "seen")

    def __init__(self, message: Message, on_ack: Callable[["Delivery"], None]) -> None:
        self.id, self.envelope, self.published, self.redelivered = message
        self.held = True
        self.seen = False
        self._on_ack = on_ack

    def ack(self) -> None:
        if self.held:
            self.held = False
            self._on_ack(self)


class Pump:
    """`run` is the thread's. The other public names are for the event loop."""

    def __init__(
        self,
        queues: Queues,
        declared: set[Declaration],
        queue: str,
        prefetch: int,
        deliver: Callable[[list[Delivery]], None],
    ) -> None:
        self.active = True
        self.stopped = False
        """Once it is set, no more deliveries become `seen`."""
        self._queues = queues
        self._declared = declared
        self._queue = queue
        self._prefetch = prefetch
        self._deliver = deliver
        self._bell = Bell(queues, queue)
        self._leaving = threading.Event()
        self._acks: deque[Delivery] = deque()
        self._waiting_for = ""

        self._holder = uuid.uuid4().hex
        self._turns = map(str, itertools.count())
        self._last_turn = ""
        self._held: dict[bytes, Delivery] = {}
        self._acked: list[Delivery] = []
        self._strays: set[bytes] = set()
        """Claimed by a turn whose answer was lost."""

    def stop(self) -> None:
        self.stopped = True
        self._bell.wake()

    def leave(self) -> None:
        self.stopped = True
        self._leaving.set()
        self._bell.wake()

    def run(self) -> None:
        with closing(self._bell):
            try:
                while not self._step():
                    pass
            finally:
                self._keep_only(set())

    def _ack(self, delivery: Delivery) -> None:
        self._acks.append(delivery)
        self._bell.wake()

    def _step(self) -> bool:
        """Whether it has left."""
        leaving = self._leaving.is_set()
        try:
            pause = self._take_turn(leaving)
            if pause is None:
                return False
            if not leaving:
                longest = min(_LONGEST_PAUSE, self._queues.settings.lease / 5)
                has_room = not self.stopped and len(self._held) < self._prefetch
                self._bell.wait(min(pause, longest) if has_room else longest, for_messages=has_room)
                if not self.active:
                    self.active = True
                    log.info("Consuming again", queue=self._queue)
        except (RedisError, OSError) as error:
            self._pause_intake(outage(self._queues.settings, error))
            self._bell.close()
            self._queues.hang_up()
            self._leaving.wait(_OUTAGE_PAUSE)
        return leaving

    def _take_turn(self, leaving: bool) -> float | None:
        """How long until the next turn, or None if this one must be taken again."""
        turn = self._plan(leaving)
        try:
            answer = self._queues.take_turn(turn)
        except QueueNotFoundError as error:
            if leaving:
                return 0
            self._declare_again(error)
            return None
        if isinstance(answer, OutOfStep):
            self._catch_up(turn, answer.held)
            return None
        for message_id in (*turn.acks, *turn.unseen):
            self._held.pop(message_id, None)
        self._acked.clear()
        self._strays.clear()
        deliveries = [Delivery(message, self._ack) for message in answer.messages]
        self._held.update((delivery.id, delivery) for delivery in deliveries)
        self._last_turn = turn.this if self._held else ""
        if deliveries:
            self._deliver(deliveries)
        return answer.more_in

    def _plan(self, leaving: bool) -> Turn:
        while self._acks:
            self._acked.append(self._acks.popleft())
        # By identity: the same message may since have been taken back, and delivered here anew.
        acks = [delivery.id for delivery in self._acked if self._held.get(delivery.id) is delivery]
        unseen, room = list(self._strays), self._prefetch - len(self._held) + len(acks)
        if self.stopped:
            unseen += [delivery.id for delivery in self._held.values() if not delivery.seen]
            room = 0
        return Turn(
            self._queue, self._holder, self._last_turn, next(self._turns), room, leaving, acks, unseen
        )

    def _catch_up(self, turn: Turn, held: set[bytes]) -> None:
        if lost := sum(it.held and it.seen and it.id not in held for it in self._held.values()):
            log.warning(
                "This worker was silent for too long, and its messages went back to the queue",
                queue=self._queue,
                messages=lost,
            )
        self._keep_only(held)
        self._strays = held - self._held.keys()
        self._last_turn = turn.this if held else ""

    def _keep_only(self, ids: set[bytes]) -> None:
        for message_id in self._held.keys() - ids:
            self._held.pop(message_id).held = False

    def _declare_again(self, error: QueueNotFoundError) -> None:
        """A server that lost one queue has probably lost them all, and the subscriptions too."""
        declared = self._declared.copy()
        if all(declaration.queue != self._queue for declaration in declared):
            raise error
        log.warning("The queue is gone from Redis, with its messages. Making it again", queue=self._queue)
        self.active = False
        self._keep_only(set())
        self._last_turn = ""
        self._queues.declare(declared)

    def _pause_intake(self, failure: BrokerUnavailableError) -> None:
        # A server that comes back and then refuses the login is news too.
        if self.active or str(failure) != self._waiting_for:
            self.active, self._waiting_for = False, str(failure)
            log.warning("Waiting for Redis", queue=self._queue, error=str(failure))
