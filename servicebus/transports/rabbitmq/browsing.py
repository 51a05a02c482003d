"""A browser holds what it has read of a queue, so that nothing is seen twice."""

import asyncio
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager, suppress
from time import monotonic

from amqp.exceptions import AccessRefused, NotFound, ResourceLocked

from servicebus.errors import BrokerUnavailableError, ConfigurationError, ServiceBusError
from servicebus.transports.rabbitmq import diagnostics, topology
from servicebus.transports.rabbitmq.connection import AmqpConnection
from servicebus.transports.rabbitmq.deliveries import Delivery, DeliveryChannel
from servicebus.transports.rabbitmq.io_thread import IoThread

_PAGE = 500
_PATIENCE = 0.25
_TURN_WITHIN = 300.0
_RETURNED_WITHIN = 10.0


class Browser:
    """Each page is a short-lived consumer: `basic.get` would cost a quorum queue a disk sync per message.

    What one browser holds, another would miss. So connections take turns, by owning an exclusive queue.
    """

    def __init__(self, io: IoThread, queue: str, subscribed: Collection[str] = ()) -> None:
        """A copy that came through an exchange in `subscribed` is labelled as a consumer would label it."""
        self._io = io
        self._subscribed = subscribed
        self._queue = queue
        self._deliveries: DeliveryChannel | None = None
        self._arrived: list[Delivery] = []
        self._pages = 0
        self._unread = 0
        self._turn = f"{queue.encode()[:240].decode(errors='ignore')}.Reading"
        self._turn_on: AmqpConnection | None = None
        self._is_quorum = False

    @asynccontextmanager
    async def running(self) -> AsyncIterator[AsyncIterator[Delivery]]:
        try:
            await self._io.call(self._check)
            await self._await_turn()
            await self._io.call(self._open)
            yield self._read()
        finally:
            await self._io.finish_chore(self._close)

    async def _await_turn(self) -> None:
        deadline, pause = monotonic() + _TURN_WITHIN, 0.02
        while not await self._io.call(self._take_turn):
            if monotonic() > deadline:
                raise BrokerUnavailableError(
                    f"Another program has been reading queue {self._queue!r} for {_TURN_WITHIN:g} s. "
                    f"Wait for it, or close the connection that owns the queue {self._turn!r}."
                )
            await asyncio.sleep(pause := min(pause * 2, 0.5))

    async def _read(self) -> AsyncIterator[Delivery]:
        while self._unread > 0:
            for delivery in await self._io.call(self._next_page):
                yield delivery

    # On the I/O thread.

    def _check(self, broker: AmqpConnection) -> None:
        topology.depth(broker, self._queue)
        settings = self._io.settings
        declared = diagnostics.declaration(broker, self._queue, settings.queue_type)
        self._is_quorum = (declared or {}).get("x-queue-type", "quorum") == "quorum"
        if limit := diagnostics.delivery_limit(broker, settings, self._queue, declared):
            raise ConfigurationError(
                f"{limit.text} Each reading counts as a redelivery and could lose messages, "
                f"so it has not been read. {limit.advice}"
            )

    def _take_turn(self, broker: AmqpConnection) -> bool:
        try:
            broker.spare.queue_declare(
                self._turn, exclusive=True, auto_delete=False, arguments={"x-queue-type": "classic"}
            )
        except ResourceLocked:
            return False
        except AccessRefused:  # A user who may not make queues reads out of turn.
            return True
        self._turn_on = broker
        return True

    def _open(self, broker: AmqpConnection) -> None:
        self._unread = topology.depth(broker, self._queue)
        self._deliveries = DeliveryChannel(
            self._io,
            broker,
            self._queue,
            subscribed=self._subscribed,
            on_delivery=self._arrived.append,
            on_lost=lambda _: None,
        )

    def _next_page(self, broker: AmqpConnection) -> list[Delivery]:
        size = min(self._unread, _PAGE)
        deliveries = self._deliveries
        if deliveries is None or not deliveries.is_open:
            raise BrokerUnavailableError(f"Reading queue {self._queue!r} was interrupted. Start again.")
        self._pages += 1
        tag = f"servicebus-browse-{self._pages:08}"
        try:
            deliveries.subscribe(self._queue, tag, size)
        except NotFound as error:
            raise topology.missing(self._queue, error) from None
        self._await_page(broker, size)
        deliveries.channel.basic_cancel(tag)
        page = self._arrived[:]
        self._arrived.clear()
        self._unread = self._unread - len(page) if page else 0
        return page

    def _await_page(self, broker: AmqpConnection, size: int) -> None:
        """Wait until the page is full, or other consumers have taken the rest."""
        seen, since = 0, monotonic()
        drained = False
        while len(self._arrived) < size:
            broker.poll(until=monotonic() + _PATIENCE)
            if len(self._arrived) > seen:
                seen, since, drained = len(self._arrived), monotonic(), False
            elif drained:
                return
            elif monotonic() - since > self._io.settings.reply_timeout:
                raise BrokerUnavailableError(
                    f"Queue {self._queue!r} has messages but does not hand them out. "
                    "If it allows a single active consumer, stop that one first."
                )
            elif monotonic() - since >= _PATIENCE:
                drained = not topology.depth(broker, self._queue)

    def _close(self) -> None:
        try:
            if self._deliveries is not None and self._deliveries.is_open:
                self._give_back(self._deliveries, self._deliveries.channel.broker)
        finally:
            if self._turn_on is not None and self._turn_on.error is None:
                self._turn_on.spare.queue_delete(self._turn)

    def _give_back(self, deliveries: DeliveryChannel, broker: AmqpConnection) -> None:
        with suppress(ServiceBusError):
            # A quorum queue puts what returns behind what returned before, so only all of it keeps its order.
            while self._is_quorum and self._pages and self._unread > 0:
                self._next_page(broker)
        deliveries.close()
        # It also takes them back a moment after the channel has closed, and the next reader must find them.
        deadline = monotonic() + _RETURNED_WITHIN
        with suppress(ServiceBusError):
            while self._is_quorum and monotonic() < deadline:
                waiting, consumers = topology.counts(broker, self._queue)
                if consumers or waiting >= deliveries.unacknowledged:
                    break
                broker.poll(until=monotonic() + 0.01)
