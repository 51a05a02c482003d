"""A consumer outlives its channel, its connection and even its queue."""

import asyncio
import contextvars
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from datetime import timedelta
from functools import partial
from time import monotonic

import tenacity
from amqp.exceptions import NotFound

from servicebus.errors import (
    BrokerUnavailableError,
    ConfigurationError,
    MessageRefusedError,
    QueueNotFoundError,
    UsageError,
)
from servicebus.ports.transport import IConsumer, IDelivery
from servicebus.transports.deliveries import BaseConsumer
from servicebus.transports.rabbitmq import delays, topology
from servicebus.transports.rabbitmq.connection import AmqpConnection
from servicebus.transports.rabbitmq.deliveries import Delivery, DeliveryChannel
from servicebus.transports.rabbitmq.dialing import reason_of
from servicebus.transports.rabbitmq.io_thread import IoThread, log
from servicebus.transports.rabbitmq.publishing import Publisher
from servicebus.transports.rabbitmq.topology import Endpoint

_TAG = "servicebus"
_BREATHER = 1.0
_LOG_EVERY = 30.0
_NOTABLY_LATE = 30.0
_QUEUE_STARTS_WITHIN = 4.0
_TIMER_ERROR = 0.002
"""A sleep can end this much too soon, and the rest would then go down the ladder."""


class RabbitMqConsumer(BaseConsumer):
    def __init__(
        self,
        io: IoThread,
        publisher: Publisher,
        queue: str,
        receive: Callable[[IDelivery], None],
        prefetch: int,
    ) -> None:
        super().__init__(receive)
        self._io = io
        self._publisher = publisher
        self._queue = queue
        self._prefetch = max(prefetch, 1)  # AMQP reads 0 as "no limit"
        self._deliveries: DeliveryChannel | None = None
        self._connected = False
        self._resubscriber: asyncio.Task[None] | None = None
        self._early: set[asyncio.Task[None]] = set()
        self._warned_at: dict[str, float] = {}
        self._interrupted = asyncio.Event()

    # On the event loop.

    @asynccontextmanager
    async def running(self) -> AsyncIterator[IConsumer]:
        try:
            await self._subscribe_first()
            self._resubscriber = asyncio.create_task(
                self._keep_subscribed(), name=f"consume {self._queue}", context=contextvars.Context()
            )
            yield self
        finally:
            self.stopped = True
            if self._resubscriber is not None and not self._io.inherited:
                self._resubscriber.cancel()
                await self._finish_early()
            await self._io.finish_chore(self._close)

    async def _subscribe_first(self) -> None:
        """A quorum queue that another worker has just made can be declared before it can be read."""
        async for attempt in tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type(BrokerUnavailableError),
            wait=tenacity.wait_exponential(multiplier=0.1),
            stop=tenacity.stop_before_delay(_QUEUE_STARTS_WITHIN),
            reraise=True,
        ):
            with attempt:
                await self._io.call(self._subscribe)

    async def stop(self) -> None:
        self.stopped = True
        await self._io.finish_chore(self._unsubscribe)

    def _hand_over(self, delivery: Delivery) -> None:
        if self.stopped or not delivery.held:
            return
        if delivery.early is not None:
            task = asyncio.create_task(self._delay_again(delivery, delivery.early))
            self._early.add(task)
            task.add_done_callback(self._early.discard)
            return
        if delivery.late > _NOTABLY_LATE:
            self._warn(
                "A delayed message left the delay queues late, by its sender's clock",
                late_by=round(delivery.late),
                advice=delays.HELD_UP_ADVICE,
            )
        try:
            self._receive(delivery)
        except Exception as error:
            self._fail(error)

    async def _delay_again(self, delivery: Delivery, early: delays.Early) -> None:
        due = monotonic() + early.left
        if early.left > 2 * _BREATHER:  # Less may be a difference between clocks.
            self._warn(
                "A delayed message came early, and waits again. Exempt the delay queues from policies "
                "with message-ttl or max-length",
                early_by=round(early.left, 1),
            )
        if early.waited < _BREATHER:  # A ladder that holds nothing back must not make us spin.
            await asyncio.sleep(min(early.left + _TIMER_ERROR, _BREATHER))
        # After a stop it goes back as a new message, since a redelivery would count as a crash.
        while delivery.held and ((left := max(due - monotonic(), 0)) or self.stopped):
            try:
                await self._publisher.send(self._queue, delivery.envelope, timedelta(seconds=left))
            except (BrokerUnavailableError, MessageRefusedError, UsageError) as error:
                self._warn("A message that came early cannot be delayed again yet", error=str(error))
                await asyncio.sleep(min(left or _BREATHER, _BREATHER))
            else:
                delivery.ack()
                return
        delivery.early = None
        self._hand_over(delivery)

    async def _finish_early(self) -> None:
        """An early message that is left to the broker comes back as redelivered, which counts as a crash."""
        try:
            if self._early:
                await asyncio.wait(self._early, timeout=2 * _BREATHER)
        finally:
            for task in self._early:
                task.cancel()

    def _warn(self, text: str, **details: object) -> None:
        if monotonic() - self._warned_at.get(text, -_LOG_EVERY) >= _LOG_EVERY:
            self._warned_at[text] = monotonic()
            log.warning(text, queue=self._queue, **details)

    def _interrupt(self, reason: str) -> None:
        if self._resubscriber is not None and not self.stopped:
            log.warning("Intake was interrupted", queue=self._queue, reason=reason)
        self._interrupted.set()

    async def _keep_subscribed(self) -> None:
        # What was allowed at the start and is refused now, such as a permission, may be given back.
        passing = (BrokerUnavailableError, QueueNotFoundError, ConfigurationError)
        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type(passing),
            before_sleep=lambda state: self._warn(
                "Intake cannot resume yet", error=str(state.outcome and state.outcome.exception())
            ),
            wait=tenacity.wait_random_exponential(multiplier=0.1, max=3),
        )
        try:
            while await self._interrupted.wait():
                await retrying(self._resume)
        except Exception as error:
            self._fail(error)

    async def _resume(self) -> None:
        self._interrupted.clear()
        if not self.stopped:
            await self._io.call(self._restore)
            log.info("Consuming again", queue=self._queue)

    # On the I/O thread.

    @property
    def _endpoint(self) -> Endpoint:
        return self._publisher.endpoints.get(self._queue) or Endpoint(self._queue)

    def _subscribe(self, broker: AmqpConnection) -> None:
        if self.stopped:
            return
        self._deliveries = deliveries = DeliveryChannel(
            self._io,
            broker,
            self._queue,
            subscribed=self._endpoint.exchanges,
            on_delivery=partial(self._io.report, self._hand_over),
            on_lost=self._on_lost,
        )
        deliveries.channel.on_cancelled = lambda: self._on_lost(
            ConnectionAbortedError("the broker cancelled it")
        )
        # Set first: the frames that follow the broker's consent may already withdraw it.
        self._connected = True
        try:
            deliveries.subscribe(self._queue, _TAG, self._prefetch)
        except NotFound as error:
            raise topology.missing(self._queue, error) from None

    def _restore(self, broker: AmqpConnection) -> None:
        if self._connected:  # one fault was reported twice
            return
        self._close()
        topology.restore_endpoint(broker, self._endpoint, self._io.settings.queue_type)
        self._subscribe(broker)

    def _unsubscribe(self) -> None:
        if self._deliveries is not None and self._deliveries.is_open:
            self._deliveries.channel.basic_cancel(_TAG)

    def _close(self) -> None:
        self._connected = False
        if self._deliveries is not None:
            self._deliveries.close()

    def _on_lost(self, error: Exception) -> None:
        self._connected = False
        self._io.report(self._interrupt, reason_of(error))
