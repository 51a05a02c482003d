"""A consumer that outlives its channel, its connection and even its queue."""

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
from servicebus.ports.transport import IDelivery
from servicebus.transports.rabbitmq import delays, topology
from servicebus.transports.rabbitmq.deliveries import Delivery, Inbox
from servicebus.transports.rabbitmq.dialing import reason_of
from servicebus.transports.rabbitmq.link import Link, log
from servicebus.transports.rabbitmq.publishing import Publisher
from servicebus.transports.rabbitmq.session import Session
from servicebus.transports.rabbitmq.topology import Endpoint

_TAG = "servicebus"
_BREATHER = 1.0
_LOG_EVERY = 30.0


class Consumer:
    def __init__(
        self,
        link: Link,
        publisher: Publisher,
        queue: str,
        receive: Callable[[IDelivery], None],
        prefetch: int,
    ) -> None:
        self._link = link
        self._publisher = publisher
        self._queue = queue
        self._receive = receive
        self._prefetch = max(prefetch, 1)  # AMQP reads 0 as "no limit"
        self._inbox: Inbox | None = None
        self._subscribed = False
        self._stopped = False
        self._keeper: asyncio.Task[None] | None = None
        self._early: set[asyncio.Task[None]] = set()
        self._warned_at: dict[str, float] = {}
        self._interrupted = asyncio.Event()
        self._failure: asyncio.Future[BaseException] = link.loop.create_future()

    # On the event loop.

    @asynccontextmanager
    async def running(self) -> AsyncIterator["Consumer"]:
        try:
            await self._link.call(self._subscribe)
            self._keeper = asyncio.create_task(
                self._keep_subscribed(), name=f"consume {self._queue}", context=contextvars.Context()
            )
            yield self
        finally:
            self._stopped = True
            if self._keeper is not None and not self._link.inherited:
                self._keeper.cancel()
                await self._finish_early()
            await self._link.finish_chore(self._close)

    @property
    def active(self) -> bool:
        return self._subscribed and not self._failure.done()

    async def stop(self) -> None:
        self._stopped = True
        await self._link.finish_chore(self._unsubscribe)

    async def failure(self) -> BaseException:
        return await asyncio.shield(self._failure)

    def _hand_over(self, delivery: Delivery) -> None:
        if self._stopped or not delivery.held:
            return
        if delivery.early is not None:
            task = asyncio.create_task(self._delay_again(delivery, delivery.early))
            self._early.add(task)
            task.add_done_callback(self._early.discard)
            return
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
            await asyncio.sleep(min(early.left, _BREATHER))
        while delivery.held and (left := due - monotonic()) > 0:
            try:
                await self._publisher.send(self._queue, delivery.envelope, timedelta(seconds=left))
            except (BrokerUnavailableError, MessageRefusedError, UsageError) as error:
                self._warn("A message that came early cannot be delayed again yet", error=str(error))
                await asyncio.sleep(min(left, _BREATHER))
            else:
                delivery.ack()
                return
        delivery.early = None
        self._hand_over(delivery)

    async def _finish_early(self) -> None:
        """One that is left to the broker comes back as redelivered, which counts as a crash."""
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

    def _fail(self, error: Exception) -> None:
        self._stopped = True
        if not self._failure.done():
            self._failure.set_result(error)

    def _interrupt(self, reason: str) -> None:
        if self._keeper is not None and not self._stopped:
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
        if not self._stopped:
            await self._link.call(self._restore)
            log.info("Consuming again", queue=self._queue)

    # On the I/O thread.

    @property
    def _endpoint(self) -> Endpoint:
        return self._publisher.endpoints.get(self._queue) or Endpoint(self._queue)

    def _subscribe(self, session: Session) -> None:
        if self._stopped:
            return
        self._inbox = inbox = Inbox(
            self._link,
            session,
            self._queue,
            subscribed=self._endpoint.exchanges,
            on_delivery=partial(self._link.report, self._hand_over),
            on_lost=self._on_lost,
        )
        inbox.channel.on_cancelled = lambda: self._on_lost(ConnectionAbortedError("the broker cancelled it"))
        # Set first: the frames that follow the broker's consent may already withdraw it.
        self._subscribed = True
        try:
            inbox.subscribe(self._queue, _TAG, self._prefetch)
        except NotFound as error:
            raise topology.missing(self._queue, error) from None

    def _restore(self, session: Session) -> None:
        if self._subscribed:  # one fault was reported twice
            return
        self._close()
        topology.restore_endpoint(session, self._endpoint, self._link.settings.queue_type)
        self._subscribe(session)

    def _unsubscribe(self) -> None:
        if self._inbox is not None and self._inbox.is_open:
            self._inbox.channel.basic_cancel(_TAG)

    def _close(self) -> None:
        self._subscribed = False
        if self._inbox is not None:
            self._inbox.close()

    def _on_lost(self, error: Exception) -> None:
        self._subscribed = False
        self._link.report(self._interrupt, reason_of(error))
