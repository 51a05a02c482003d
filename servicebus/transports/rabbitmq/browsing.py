"""Reading through a queue while holding what has been read, so that nothing is seen twice."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from time import monotonic

from amqp.exceptions import AccessRefused, NotFound, ResourceLocked

from servicebus.errors import BrokerUnavailableError, ConfigurationError, ServiceBusError
from servicebus.transports.rabbitmq import diagnostics, topology
from servicebus.transports.rabbitmq.deliveries import Delivery, Inbox
from servicebus.transports.rabbitmq.link import Link
from servicebus.transports.rabbitmq.session import Session

_PAGE = 500
_PATIENCE = 0.25
_TURN_WITHIN = 300.0
_RETURNED_WITHIN = 10.0


class Browser:
    """Each page is a short-lived consumer: `basic.get` would cost a quorum queue a disk sync per message.

    What one browser holds, another would miss. So connections take turns, by owning an exclusive queue.
    """

    def __init__(self, link: Link, queue: str) -> None:
        self._link = link
        self._queue = queue
        self._inbox: Inbox | None = None
        self._arrived: list[Delivery] = []
        self._pages = 0
        self._unread = 0
        self._turn = f"{queue.encode()[:240].decode(errors='ignore')}.Reading"
        self._turn_on: Session | None = None
        self._is_quorum = False

    @asynccontextmanager
    async def running(self) -> AsyncIterator[AsyncIterator[Delivery]]:
        try:
            await self._link.call(self._check)
            await self._await_turn()
            await self._link.call(self._open)
            yield self._read()
        finally:
            await self._link.finish_chore(self._close)

    async def _await_turn(self) -> None:
        deadline, pause = monotonic() + _TURN_WITHIN, 0.02
        while not await self._link.call(self._take_turn):
            if monotonic() > deadline:
                raise BrokerUnavailableError(
                    f"Another program has been reading queue {self._queue!r} for {_TURN_WITHIN:g} s. "
                    f"Wait for it, or close the connection that owns the queue {self._turn!r}."
                )
            await asyncio.sleep(pause := min(pause * 2, 0.5))

    async def _read(self) -> AsyncIterator[Delivery]:
        while self._unread > 0:
            for delivery in await self._link.call(self._next_page):
                yield delivery

    # On the I/O thread.

    def _check(self, session: Session) -> None:
        topology.depth(session, self._queue)
        settings = self._link.settings
        declared = diagnostics.declaration(session, self._queue, settings.queue_type)
        self._is_quorum = (declared or {}).get("x-queue-type", "quorum") == "quorum"
        if limit := diagnostics.delivery_limit(session, settings, self._queue, declared):
            raise ConfigurationError(
                f"{limit.text} Each reading counts as a redelivery and could lose messages, "
                f"so it has not been read. {limit.advice}"
            )

    def _take_turn(self, session: Session) -> bool:
        try:
            session.spare.queue_declare(
                self._turn, exclusive=True, auto_delete=False, arguments={"x-queue-type": "classic"}
            )
        except ResourceLocked:
            return False
        except AccessRefused:  # A user who may not make queues reads out of turn.
            return True
        self._turn_on = session
        return True

    def _open(self, session: Session) -> None:
        self._unread = topology.depth(session, self._queue)
        self._inbox = Inbox(
            self._link,
            session,
            self._queue,
            subscribed=(),
            on_delivery=self._arrived.append,
            on_lost=lambda _: None,
        )

    def _next_page(self, session: Session) -> list[Delivery]:
        size = min(self._unread, _PAGE)
        inbox = self._inbox
        if inbox is None or not inbox.is_open:
            raise BrokerUnavailableError(f"Reading queue {self._queue!r} was interrupted. Start again.")
        self._pages += 1
        tag = f"servicebus-browse-{self._pages:08}"
        try:
            inbox.subscribe(self._queue, tag, size)
        except NotFound as error:
            raise topology.missing(self._queue, error) from None
        self._await_page(session, size)
        inbox.channel.basic_cancel(tag)
        page = self._arrived[:]
        self._arrived.clear()
        self._unread = self._unread - len(page) if page else 0
        return page

    def _await_page(self, session: Session, size: int) -> None:
        """Until the page is full, or other consumers have taken the rest."""
        seen, since = 0, monotonic()
        drained = False
        while len(self._arrived) < size:
            session.turn(until=monotonic() + _PATIENCE)
            if len(self._arrived) > seen:
                seen, since, drained = len(self._arrived), monotonic(), False
            elif drained:
                return
            elif monotonic() - since > self._link.settings.reply_timeout:
                raise BrokerUnavailableError(
                    f"Queue {self._queue!r} has messages but does not hand them out. "
                    "If it allows a single active consumer, stop that one first."
                )
            elif monotonic() - since >= _PATIENCE:
                drained = not topology.depth(session, self._queue)

    def _close(self) -> None:
        try:
            if self._inbox is not None and self._inbox.is_open:
                self._give_back(self._inbox, self._inbox.channel.session)
        finally:
            if self._turn_on is not None and self._turn_on.error is None:
                self._turn_on.spare.queue_delete(self._turn)

    def _give_back(self, inbox: Inbox, session: Session) -> None:
        with suppress(ServiceBusError):
            # A quorum queue puts what returns behind what returned before, so only all of it keeps its order.
            while self._is_quorum and self._pages and self._unread > 0:
                self._next_page(session)
        inbox.close()
        # It also takes them back a moment after the channel has closed, and the next reader must find them.
        deadline = monotonic() + _RETURNED_WITHIN
        with suppress(ServiceBusError):
            while self._is_quorum and monotonic() < deadline:
                waiting, consumers = topology.counts(session, self._queue)
                if consumers or waiting >= inbox.unacknowledged:
                    break
                session.turn(until=monotonic() + 0.01)
