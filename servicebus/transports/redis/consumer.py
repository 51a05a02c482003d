"""This module adds Redis to the consumer's shell. Each round trip is one *turn* of `queues.lua`.

A turn names the last one that was answered. If the server knows of another, an answer or the lease was lost:
the server then changes nothing, and says what this consumer holds.
"""

import itertools
import uuid
from collections.abc import Callable
from contextlib import AbstractContextManager, closing

from redis.exceptions import RedisError

from servicebus.errors import QueueNotFoundError
from servicebus.logs import get_logger
from servicebus.ports.transport import IDelivery
from servicebus.transports.leasing import LeasingConsumer, Request
from servicebus.transports.redis.bell import Bell
from servicebus.transports.redis.dialing import outage
from servicebus.transports.redis.queues import Declaration, OutOfStep, Queues, Turn

log = get_logger(__name__)

_LONGEST_PAUSE = 1.0


class RedisConsumer(LeasingConsumer):
    _NAME = "redis"
    _OUTAGES = (RedisError, OSError)
    _OUTAGE_PAUSE = 0.2
    """This is shorter than any last chance, so that a consumer is back in time to keep its messages."""

    def __init__(
        self,
        queues: Queues,
        declared: set[Declaration],
        queue: str,
        receive: Callable[[IDelivery], None],
        prefetch: int,
    ) -> None:
        super().__init__(queue, receive, prefetch)
        self._queues = queues
        self._declared = declared
        self._bell = Bell(queues, queue, self._news)
        self._waiting_for = ""
        self._holder = uuid.uuid4().hex
        self._turns = map(str, itertools.count())
        self._last_turn = ""
        self._strays: set[bytes] = set()
        """These were claimed by a turn whose answer was lost."""

    def _resources(self) -> AbstractContextManager[object]:
        return closing(self._bell)

    def _round_trip(self, request: Request) -> float | None:
        acks, unseen, room, _, leaving = request
        this, unseen = next(self._turns), [*self._strays, *unseen]
        try:
            answer = self._queues.take_turn(
                Turn(self._queue, self._holder, self._last_turn, this, room, leaving, acks, unseen)
            )
        except QueueNotFoundError as error:
            if leaving:
                return 0
            self._declare_again(error)
            return None
        if isinstance(answer, OutOfStep):
            self._lost(kept=answer.held)
            self._strays = answer.held - self._held.keys()
            self._last_turn = this if answer.held else ""
            return None
        self._strays.clear()
        self._settled(request)
        self._claimed(answer.messages)
        self._last_turn = this if self._held else ""
        return answer.more_in

    def _wait(self, seconds: float) -> None:
        longest = min(_LONGEST_PAUSE, self._queues.settings.lease / 5)
        has_room = not self.stopped and len(self._held) < self._prefetch
        self._bell.wait(min(seconds, longest) if has_room else longest, for_messages=has_room)
        if not self._connected:
            log.info("Consuming again", queue=self._queue)

    def _on_outage(self, error: Exception, *, first: bool) -> None:
        reason = str(outage(self._queues.settings, error))
        # A server that comes back and then refuses the login is news too.
        if first or reason != self._waiting_for:
            self._waiting_for = reason
            log.warning("Waiting for Redis", queue=self._queue, error=reason)
        self._bell.give_up()
        self._queues.hang_up()

    def _declare_again(self, error: QueueNotFoundError) -> None:
        """A server that lost one queue has probably lost them all, and the subscriptions too."""
        declared = self._declared.copy()
        if all(declaration.queue != self._queue for declaration in declared):
            raise error
        log.warning("The queue is gone from Redis, with its messages. Making it again", queue=self._queue)
        self._connected = False
        self._held.clear()
        self._last_turn = ""
        self._queues.declare(declared)
