"""This module declares the delay ladder. Everything here runs on an I/O thread."""

from collections.abc import Iterable, Mapping
from time import monotonic

from servicebus.errors import QueueNotFoundError
from servicebus.messages.addresses import is_reply_queue
from servicebus.transports.rabbitmq import delays, topology
from servicebus.transports.rabbitmq.connection import AmqpConnection

_TRUSTED_FOR = 10.0
"""A delay's route is declared again after this many seconds. The broker would not say if it were deleted."""
_INFANCY = 1.25
"""A node killed within these seconds has not saved a new quorum queue, and loses its messages."""


class Ladder:
    """The parts of the delay ladder are declared as messages come to need them."""

    def __init__(self, broker: AmqpConnection) -> None:
        self._broker = broker
        self._exchanges: set[str] = set()
        self._trusted_until: dict[int | str, float] = {}
        self.safe_from = 0.0
        """The newest queue's confirms can be believed from this time, on the monotonic clock."""

    def prepare(self, queue: str, rungs: tuple[int, ...]) -> None:
        """Declare the way down these rungs to the queue, or raise `QueueNotFoundError`."""
        now = monotonic()
        if self._trusted_until.get(queue, 0) <= now:
            self._lead_to(queue)
            self._trusted_until[queue] = now + _TRUSTED_FOR
        for rung in rungs:
            if self._trusted_until.get(rung, 0) <= now:
                self._declare_rung(rung)
                self._trusted_until[rung] = now + _TRUSTED_FOR

    def prepare_all(self, queues: Iterable[str]) -> None:
        """Declare every delay to these queues, and check the permission to send it."""
        self.distrust()
        for queue in queues:
            self.prepare(queue, delays.RUNGS)
        for name in map(delays.name_of, delays.RUNGS):
            # Removing a binding that is not there changes nothing, and needs what a publish needs.
            self._broker.spare.exchange_unbind(destination=name, source=name)
        # Workers start together, so another may have just made the queues that this one found.
        self.safe_from = monotonic() + _INFANCY

    def distrust(self) -> None:
        self._exchanges.clear()
        self._trusted_until.clear()

    def _lead_to(self, queue: str) -> None:
        broker = self._broker
        topology.depth(broker, queue)
        topology.declare_exchange(broker, delays.UNDELIVERABLE, "fanout")
        topology.declare_queue(broker, delays.UNDELIVERABLE, topology.arguments_for(broker, "quorum"))
        broker.spare.queue_bind(delays.UNDELIVERABLE, delays.UNDELIVERABLE)
        topology.declare_exchange(broker, delays.DUE, "direct", {"alternate-exchange": delays.UNDELIVERABLE})
        broker.spare.queue_bind(queue, delays.DUE, queue)
        topology.declare_exchange(broker, delays.BOTTOM, "headers", {"alternate-exchange": delays.DUE})
        way_out = queue
        # Reply queues and the keeper's queue are never full. An exit queue would also outlive a reply queue.
        if not is_reply_queue(queue) and queue != delays.TURN:
            way_out = delays.exit_of(queue)
            self._declare_queue(way_out, 0, delays.DUE, {"x-dead-letter-routing-key": queue})
        broker.spare.queue_bind(way_out, delays.BOTTOM, arguments={"x-match": "all", delays.TO: queue})

    def _declare_rung(self, rung: int) -> None:
        broker = self._broker
        for lower in delays.RUNGS[: delays.RUNGS.index(rung) + 1]:
            if lower == rung or delays.name_of(lower) not in self._exchanges:
                passing_on = {"alternate-exchange": delays.exchange_below(lower)}
                topology.declare_exchange(broker, delays.name_of(lower), "headers", passing_on)
                self._exchanges.add(delays.name_of(lower))
        name = delays.name_of(rung)
        self._declare_queue(name, rung, delays.exchange_below(rung), {})
        marked = {"x-match": "all", delays.mark_of(rung): delays.MARKED}
        broker.spare.queue_bind(name, name, arguments=marked)

    def _declare_queue(self, name: str, ttl: int, next_exchange: str, more: Mapping[str, object]) -> None:
        # Only a quorum queue keeps an expired message until the next queue has confirmed it.
        arguments = {
            "x-queue-type": "quorum",
            "x-message-ttl": ttl,
            "x-dead-letter-exchange": next_exchange,
            "x-dead-letter-strategy": "at-least-once",
            "x-overflow": "reject-publish",
            # Keeping it alive redelivers its oldest message. With no limit, that could go to the back.
            "x-delivery-limit": 2**31 - 1,
            **more,
        }
        try:
            topology.depth(self._broker, name)
        except QueueNotFoundError:
            topology.declare_queue(self._broker, name, arguments)
            self.safe_from = monotonic() + _INFANCY
