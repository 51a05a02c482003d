"""This module holds the messages that RabbitMQ has delivered, and writes their acknowledgements."""

import math
import struct
from collections import OrderedDict, deque
from collections.abc import Callable, Collection
from time import monotonic
from typing import Any

from servicebus.messages import headers as h
from servicebus.messages.envelope import Envelope
from servicebus.transports.rabbitmq import delays, properties
from servicebus.transports.rabbitmq.connection import AmqpConnection, Channel
from servicebus.transports.rabbitmq.io_thread import IoThread
from servicebus.transports.rabbitmq.topology import FOR_AN_ANCESTOR, exchange_of

_DELIVER = struct.Struct(">Q?B")
_LADDER = delays.PREFIX.encode()
_OUTAGE_LINGERS = 30.0


class Delivery:
    __slots__ = (
        *("_acked", "_deliveries", "_follows_an_outage", "_tag"),
        *("early", "envelope", "late", "published", "redelivered"),
    )

    def __init__(
        self, deliveries: "DeliveryChannel", tag: int, envelope: Envelope, redelivered: bool, published: bool
    ) -> None:
        self.envelope = envelope
        self.redelivered = redelivered
        self.published = published
        self.early: delays.Early | None = None
        self.late = 0.0
        self._follows_an_outage = redelivered and deliveries.follows_an_outage
        self._deliveries = deliveries
        self._tag = tag
        self._acked = False

    @property
    def held(self) -> bool:
        return self._deliveries.is_open

    def ack(self) -> None:
        if not self._acked and self._deliveries.is_open:
            self._acked = True
            self._deliveries.acknowledge(self._tag)


class DeliveryChannel:
    """Deliveries are held on one channel. A tag never leaves its channel, so none can be used stale.

    Only `acknowledge` and `is_open` are for the event loop.
    """

    def __init__(
        self,
        io: IoThread,
        broker: AmqpConnection,
        queue: str,
        *,
        subscribed: Collection[str],
        on_delivery: Callable[[Delivery], None],
        on_lost: Callable[[Exception], None],
    ) -> None:
        self._io = io
        # ServiceConnect fills its error and audit queues through exchanges of the same name.
        self._not_types = {b""} if queue in subscribed else {b"", queue.encode()}
        self._subscribed = subscribed
        self._on_delivery = on_delivery
        self._on_lost = on_lost
        self._held: OrderedDict[int, None] = OrderedDict()
        self._finished: deque[int] = deque()
        self._write_due = False
        self.channel = Channel(broker)
        self.channel.on_message = self._on_message
        self.channel.on_closed = self._on_closed
        self.is_open = True

    @property
    def unacknowledged(self) -> int:
        return len(self._held)

    @property
    def follows_an_outage(self) -> bool:
        """The broker goes on dealing messages to dead connections until it misses their heartbeats."""
        lingers = max(_OUTAGE_LINGERS, 4 * self._io.settings.heartbeat)
        return monotonic() - self._io.reconnected_at < lingers

    def acknowledge(self, tag: int) -> None:
        self._finished.append(tag)
        if not self._write_due:
            self._write_due = True
            self._io.add_chore(self._write_acks)

    def subscribe(self, queue: str, tag: str, prefetch: int) -> None:
        self.channel.basic_qos(0, min(prefetch, 65_535), False)
        self.channel.basic_consume(queue, tag)

    def close(self) -> None:
        """Write out the acknowledgements. The other deliveries return to the queue."""
        self._write_acks()
        if self.is_open:
            self.is_open = False
            self.channel.close()

    def _write_acks(self) -> None:
        """One frame covers all that finished before the oldest message still held. The rest get one each."""
        self._write_due = False
        if not self.is_open:
            return
        tags = [self._finished.popleft() for _ in range(len(self._finished))]
        for tag in tags:
            del self._held[tag]
        oldest = next(iter(self._held), math.inf)
        if prefix := max((tag for tag in tags if tag < oldest), default=0):
            self.channel.write_ack(prefix, and_earlier=True)
        for tag in tags:
            if tag > oldest:
                self.channel.write_ack(tag, and_earlier=False)

    def _on_message(self, method: bytes, header: bytes, body: bytes) -> None:
        at = 5 + method[4]  # past the method's number and the consumer tag
        tag, redelivered, length = _DELIVER.unpack_from(method, at)
        exchange = method[at + _DELIVER.size : at + _DELIVER.size + length]
        # A type's exchange has no dots. Those of the delay ladder and of ServiceConnect's retries do.
        published = exchange not in self._not_types and b"." not in exchange
        self._held[tag] = None
        # One with a brief delay comes through the default exchange.
        delayed = exchange.startswith(_LADDER) if exchange else _LADDER in header
        delay: dict[str, Any] | None = {} if delayed else None
        envelope = properties.decode(header, body, delay)
        if for_an_ancestor := FOR_AN_ANCESTOR in envelope.headers:
            envelope = envelope.with_headers({}, without={FOR_AN_ANCESTOR})
        # An exchange that this worker does not know may be an operator's, or one that newer code has bound.
        if published and ((name := exchange.decode(errors="replace")) in self._subscribed or for_an_ancestor):
            envelope = _labelled(envelope, name)
        delivery = Delivery(self, tag, envelope, redelivered, published)
        if delay:
            delivery.early, delivery.late = delays.how_early(delay), delays.how_late(delay)
        self._on_delivery(delivery)

    def _on_closed(self, error: Exception) -> None:
        if self.is_open:
            self.is_open = False
            self._on_lost(error)


def _labelled(envelope: Envelope, exchange: str) -> Envelope:
    """Only the exchange tells Node's copies of one publish apart, and a retry would lose it."""
    name = envelope.type_name
    if name is None or (exchange_of(name) == exchange and envelope.headers.get(h.OPERATION) != "Send"):
        return envelope
    return envelope.with_headers({h.PUBLISHED_AS: exchange})
