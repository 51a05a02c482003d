"""These queues are for tests. They live in this process's memory, as long as the transport object."""

import asyncio
import contextvars
import heapq
import itertools
import threading
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from servicebus.errors import QueueNotFoundError, UsageError
from servicebus.messages.addresses import is_reply_queue
from servicebus.messages.envelope import Envelope
from servicebus.ports.clock import IClock, SystemClock
from servicebus.ports.transport import IConnection, IConsumer, IDelivery, ListedQueue
from servicebus.transports.deliveries import BaseConsumer, Delivery, Message
from servicebus.transports.turns import leased_turn

_SHORTEST_WAIT = 0.001
_WAIT_ON_A_STOPPED_CLOCK = 1.0


@dataclass(slots=True)
class _Queue:
    waiting: dict[int, Message] = field(default_factory=dict)
    order: list[int] = field(default_factory=list)
    """This is a heap of the ids in `waiting`, and of some that a browser has removed."""
    consumers: deque["_Consumer"] = field(default_factory=deque)
    taker: str | None = None

    def put(self, *messages: Message) -> None:
        for message in messages:
            self.waiting[message.id] = message
            heapq.heappush(self.order, message.id)
        self.deal()

    def deal(self) -> None:
        """Hand waiting messages to the consumers in turn, until none has room."""
        passes = 0
        while self.waiting and passes < len(self.consumers):
            consumer = self.consumers[0]
            if not consumer.has_room:
                passes += 1
            elif message := self.waiting.pop(heapq.heappop(self.order), None):
                consumer.take(message)
                passes = 0
            else:
                continue
            self.consumers.rotate(-1)

    def snapshot(self) -> list[Message]:
        return sorted(self.waiting.values())


class InMemoryTransport:
    """Buses that share this object share its queues, from any thread or event loop.

    With `create_queues`, naming an unknown queue makes it and is not an error.
    """

    networked = False
    _messaging_system = "memory"

    def __init__(self, *, clock: IClock | None = None, create_queues: bool = False) -> None:
        self.observer: Callable[[str | None, Envelope, timedelta | None], None] | None = None
        """It gets each accepted send and publish: the queue (None for a publish), envelope and delay."""
        self._clock = clock or SystemClock()
        self._create_queues = create_queues
        self._lock = threading.RLock()
        self._queues: dict[str, _Queue] = {}
        self._subscribers: dict[str, dict[str, _Queue]] = {}
        self._delayed: list[tuple[datetime, int, _Queue, Envelope]] = []
        self._ids = itertools.count()

    @asynccontextmanager
    async def connect(self) -> AsyncIterator[IConnection]:
        connection = _Connection(self)
        try:
            yield connection
        finally:
            connection.closed = True

    def release_due(self) -> None:
        """Move the delayed messages that are due by the clock to their queues."""
        with self._lock:
            while self._delayed and self._delayed[0][0] <= self._clock.now():
                _, _, queue, envelope = heapq.heappop(self._delayed)
                queue.put(Message(next(self._ids), envelope))

    def next_due(self) -> datetime | None:
        """The first delayed message is due at this time."""
        with self._lock:
            return self._delayed[0][0] if self._delayed else None

    def busy(self) -> bool:
        """The transport is busy while a queue that is being consumed has a waiting or held message."""
        with self._lock:
            return any(
                consumer.holding or (queue.waiting and not consumer.stopped)
                for queue in self._queues.values()
                for consumer in queue.consumers
            )

    def peek(self, queue: str) -> list[Envelope]:
        """List the messages waiting in the queue, oldest first. An unknown queue has none."""
        with self._lock:
            return [message.envelope for message in self._queues.get(queue, _Queue()).snapshot()]

    def _topic_of(self, type_name: str) -> str:
        return type_name

    async def _unsubscribe(self, queue: str, type_name: str) -> bool:
        with self._lock:
            if queue not in self._queues:
                raise QueueNotFoundError.of(queue)
            return self._subscribers.get(type_name, {}).pop(queue, None) is not None

    async def _list_queues(
        self, candidates: Collection[str] = (), *, roll_call: bool = False
    ) -> list[ListedQueue]:
        with self._lock:
            self.release_due()
            return [
                ListedQueue(
                    name,
                    sorted(type_name for type_name, queues in self._subscribers.items() if name in queues),
                    len(queue.waiting),
                    sum(it[2] is queue for it in self._delayed),
                    len(queue.consumers),
                )
                for name, queue in sorted(self._queues.items())
                if not is_reply_queue(name)
            ]

    async def _delete_queue(self, queue: str) -> None:
        with self._lock:
            deleted = self._queues.pop(queue, None)
            self._delayed = sorted(it for it in self._delayed if it[2] is not deleted)
            for queues in self._subscribers.values():
                queues.pop(queue, None)

    def _queue(self, name: str, *, create: bool = False) -> _Queue:
        if name not in self._queues:
            if not (create or self._create_queues):
                raise QueueNotFoundError.of(name)
            self._queues[name] = _Queue()
        return self._queues[name]

    def _send(self, name: str, envelope: Envelope, delay: timedelta | None) -> None:
        with self._lock:
            queue = self._queue(name)
            if delay is None or delay <= timedelta(0):
                queue.put(Message(next(self._ids), envelope))
                return
            heapq.heappush(self._delayed, (self._clock.now() + delay, next(self._ids), queue, envelope))
            for consumer in queue.consumers:
                consumer.soon(consumer.watch_delays)

    def _publish(self, type_name: str, envelope: Envelope) -> None:
        with self._lock:
            for queue in self._subscribers.get(type_name, {}).values():
                queue.put(Message(next(self._ids), envelope, published=True))


class _Connection:
    def __init__(self, transport: InMemoryTransport) -> None:
        self._transport = transport
        self._lock = transport._lock
        self.closed = False

    async def declare(
        self, queue: str, *, subscriptions: Collection[str] = (), error_queue: str | None = None
    ) -> None:
        with self._lock:
            declared = self._transport._queue(queue, create=True)
            if error_queue is not None:
                self._transport._queue(error_queue, create=True)
            for type_name in subscriptions:
                self._transport._subscribers.setdefault(type_name, {})[queue] = declared

    @asynccontextmanager
    async def temporary_queue(self, queue: str) -> AsyncIterator[None]:
        await self.declare(queue)
        try:
            yield
        finally:
            with self._lock:
                del self._transport._queues[queue]

    def send(self, queue: str, envelope: Envelope, *, delay: timedelta | None = None) -> Awaitable[None]:
        return self._accept(lambda copy: self._transport._send(queue, copy, delay), queue, envelope, delay)

    def publish(self, type_name: str, envelope: Envelope) -> Awaitable[None]:
        return self._accept(lambda copy: self._transport._publish(type_name, copy), None, envelope, None)

    def _accept(
        self,
        route: Callable[[Envelope], None],
        queue: str | None,
        envelope: Envelope,
        delay: timedelta | None,
    ) -> Awaitable[None]:
        if self.closed:
            raise UsageError("This connection is closed. Send inside its `async with` block.")
        # Not a coroutine: messages are queued in the order of the calls, however they are awaited.
        confirm: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        envelope = envelope.with_headers({})
        try:
            route(envelope)
        except QueueNotFoundError as error:
            confirm.set_exception(error)
            return confirm
        if self._transport.observer is not None:
            self._transport.observer(queue, envelope, delay)
        confirm.set_result(None)
        return confirm

    @asynccontextmanager
    async def consume(
        self, queue: str, receive: Callable[[IDelivery], None], *, prefetch: int
    ) -> AsyncIterator[IConsumer]:
        with self._lock:
            consumer = _Consumer(self._transport, self._transport._queue(queue), receive, prefetch)
        try:
            consumer.start()
            yield consumer
        finally:
            consumer.close()

    @asynccontextmanager
    async def browse(self, queue: str) -> AsyncIterator[AsyncIterator[IDelivery]]:
        with self._lock:
            self._transport.release_due()
            browser = _Browser(self._lock, self._transport._queue(queue))
        try:
            yield browser.read()
        finally:
            browser.closed = True

    async def depth(self, queue: str) -> int:
        with self._lock:
            self._transport.release_due()
            return len(self._transport._queue(queue).waiting)

    async def _depth_and_newest(self, queue: str) -> tuple[int, int]:
        with self._lock:
            self._transport.release_due()
            waiting = self._transport._queue(queue).waiting
            return len(waiting), max(waiting, default=-1)

    def _turn_to_take(self, queue: str) -> AbstractAsyncContextManager[Callable[[], Awaitable[None]]]:
        async def claim(*, holder: str, milliseconds: int, new: bool) -> bool:
            with self._lock:
                it = self._transport._queue(queue)
                if held := it.taker in (holder, None):
                    it.taker = holder if milliseconds else None
                return held

        return leased_turn(queue, claim)


class _Browser:
    """A browser looks at messages where they lie, so consumers and other browsers still see them."""

    def __init__(self, lock: threading.RLock, queue: _Queue) -> None:
        self._lock = lock
        self._queue = queue
        self._snapshot = queue.snapshot()
        self.closed = False

    async def read(self) -> AsyncIterator[IDelivery]:
        for message in self._snapshot:
            if (delivery := Delivery(self, message)).held:
                yield delivery

    def holds(self, delivery: Delivery) -> bool:
        return not self.closed and delivery.id in self._queue.waiting

    def acknowledge(self, delivery: Delivery) -> None:
        with self._lock:
            self._queue.waiting.pop(delivery.id, None)


class _Consumer(BaseConsumer):
    active = True

    def __init__(
        self, transport: InMemoryTransport, queue: _Queue, receive: Callable[[IDelivery], None], prefetch: int
    ) -> None:
        super().__init__(receive)
        self._transport = transport
        self._lock = transport._lock
        self._queue = queue
        self._prefetch = prefetch
        # Or deliveries would run in the context of whoever sent the message.
        self._context = contextvars.copy_context()
        self._arriving: deque[Message] = deque()
        self._timer: asyncio.TimerHandle | None = None
        self.holding: dict[int, Message] = {}

    def start(self) -> None:
        with self._lock:
            self._queue.consumers.append(self)
            self._queue.deal()
            self.watch_delays()

    def close(self) -> None:
        with self._lock:
            self._stop()
            self._queue.consumers.remove(self)
            returned, self.holding = self.holding, {}
            self._queue.put(*(message._replace(redelivered=True) for message in returned.values()))

    @property
    def has_room(self) -> bool:
        return not self.stopped and len(self.holding) < self._prefetch and not self._loop.is_closed()

    def take(self, message: Message) -> None:
        self.holding[message.id] = message
        self._arriving.append(message)
        if len(self._arriving) == 1:
            self.soon(self._deliver)

    def holds(self, delivery: Delivery) -> bool:
        return delivery.id in self.holding

    def acknowledge(self, delivery: Delivery) -> None:
        with self._lock:
            if self.holding.pop(delivery.id, None):
                self._queue.deal()

    def soon(self, callback: Callable[[], None]) -> None:
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(callback, context=self._context)

    def watch_delays(self, last_look: datetime | None = None) -> None:
        """Release what is due, and set a timer for the rest. The clock decides; the timer only prompts."""
        if self._timer is not None:
            self._timer.cancel()
        if self.stopped:
            return
        self._transport.release_due()
        if (due := self._transport.next_due()) is not None:
            now = self._transport._clock.now()
            least = _WAIT_ON_A_STOPPED_CLOCK if now == last_look else _SHORTEST_WAIT
            self._timer = self._loop.call_later(
                max((due - now).total_seconds(), least), self.watch_delays, now
            )

    def _deliver(self) -> None:
        # Only those here now, so that a receiver that acknowledges at once cannot hog the loop.
        with self._lock:
            arrived, self._arriving = self._arriving, deque()
        try:
            while arrived:
                self._receive(Delivery(self, arrived.popleft()))
        except Exception as error:
            self._fail(error)

    def _stop(self) -> None:
        with self._lock:
            self.stopped = True
            self.watch_delays()
            unseen, self._arriving = self._arriving, deque()
            self._queue.put(*(self.holding.pop(message.id) for message in unseen))
