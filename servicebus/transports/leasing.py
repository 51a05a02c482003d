"""This is the shell of a consumer that claims messages under a lease. A transport adds its server's calls.

- Each consumer has a thread, so its lease is renewed even while a handler blocks the event loop.
- One round trip acknowledges, gives back, claims and renews. Messages reach the loop in one wake-up.
- Only the thread changes what is held, and only after the server has answered. So an outage loses no
  acknowledgement: the next round trip repeats it.
- Once the consumer has stopped, no more deliveries are seen. The unseen go back as if never claimed.
- Closing makes one last round trip. If that fails, the messages return when the lease runs out.
"""

import asyncio
import contextvars
import os
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import AsyncIterator, Callable, Container, Iterable
from contextlib import AbstractContextManager, asynccontextmanager
from typing import Any, ClassVar, NamedTuple

from servicebus.logs import get_logger
from servicebus.ports.transport import IConsumer, IDelivery
from servicebus.transports.deliveries import BaseConsumer, Delivery, Message

log = get_logger(__name__)


class Request(NamedTuple):
    """A request is what the consumer needs of one round trip. Messages are named by their ids."""

    acks: list[Any]
    unseen: list[Any]
    room: int
    stopped: bool
    closing: bool


class LeasingConsumer(BaseConsumer, ABC):
    _NAME: ClassVar[str]
    _OUTAGES: ClassVar[tuple[type[Exception], ...]]
    """The consumer waits these errors out. Any other ends its intake for good."""
    _OUTAGE_PAUSE: ClassVar[float]

    def __init__(self, queue: str, receive: Callable[[IDelivery], None], prefetch: int) -> None:
        super().__init__(receive)
        self._queue = queue
        self._prefetch = prefetch
        self._context = contextvars.copy_context()
        self._news = threading.Event()
        self._closing = threading.Event()
        self._ended = asyncio.Event()
        self._held: dict[Any, Delivery] = {}
        self._new_acks: deque[Delivery] = deque()
        self._unwritten_acks: list[Delivery] = []

    # What a transport adds. These run on the thread.

    @abstractmethod
    def _resources(self) -> AbstractContextManager[object]:
        """The thread keeps this open for as long as it runs."""

    @abstractmethod
    def _round_trip(self, request: Request) -> float | None:
        """Carry out the request, then call `_settled` and `_claimed`, and `_lost` if the lease has lapsed.

        The result is the seconds until the next round trip, or None if the request must be made again.
        """

    def _wait(self, seconds: float) -> None:
        """Sleep until `_news` is set. The transport sets it too, when it hears of a message."""
        self._news.wait(seconds)
        self._news.clear()

    @abstractmethod
    def _on_outage(self, error: Exception, *, first: bool) -> None:
        """Log the outage, and drop what it has spoiled. This is called for each round trip that fails."""

    # On the event loop.

    @asynccontextmanager
    async def running(self) -> AsyncIterator[IConsumer]:
        pid = os.getpid()
        threading.Thread(target=self._run, name=f"servicebus-{self._NAME}-{self._queue}", daemon=True).start()
        try:
            yield self
        finally:
            if os.getpid() == pid:  # A forked child has no thread to wait for.
                self._stop(closing=True)
                await self._ended.wait()

    def holds(self, delivery: Delivery) -> bool:
        # The same message may since have been taken back, and delivered here anew.
        return self._held.get(delivery.id) is delivery

    def acknowledge(self, delivery: Delivery) -> None:
        self._new_acks.append(delivery)
        self._wake()

    def _stop(self, *, closing: bool = False) -> None:
        self.stopped = True
        if closing:
            self._closing.set()
        self._wake()

    def _deliver(self, deliveries: list[Delivery]) -> None:
        for delivery in deliveries:
            if not self.stopped and self.holds(delivery):
                delivery.seen = True
                try:
                    self._receive(delivery)
                except Exception as error:
                    self._fail(error)

    def _wake(self) -> None:
        if not self._news.is_set():
            self._news.set()

    # On the thread.

    def _run(self) -> None:
        try:
            with self._resources():
                try:
                    self._fetch_until_closed()
                finally:
                    self._held.clear()
        except Exception as error:
            self._call_on_loop(self._fail, error)
        finally:
            self._call_on_loop(self._ended.set)

    def _fetch_until_closed(self) -> None:
        while True:
            request = self._next_request()
            try:
                if (pause := self._round_trip(request)) is None:
                    continue
                if not request.closing:
                    self._wait(pause)
                    self._connected = True
            except self._OUTAGES as error:
                first, self._connected = self._connected, False
                self._on_outage(error, first=first)
                self._closing.wait(self._OUTAGE_PAUSE)
            if request.closing:
                return

    def _next_request(self) -> Request:
        # These are read before the acknowledgements, so that none made before the stop is missed.
        closing, stopped = self._closing.is_set(), self.stopped
        while self._new_acks:
            self._unwritten_acks.append(self._new_acks.popleft())
        acks = [delivery.id for delivery in self._unwritten_acks if self.holds(delivery)]
        if stopped:
            return Request(acks, [it.id for it in self._held.values() if not it.seen], 0, stopped, closing)
        return Request(acks, [], self._prefetch - len(self._held) + len(acks), stopped, closing)

    def _settled(self, request: Request) -> None:
        self._unwritten_acks.clear()
        for message_id in (*request.acks, *request.unseen):
            del self._held[message_id]

    def _claimed(self, messages: Iterable[Message]) -> None:
        if deliveries := [Delivery(self, message) for message in messages]:
            self._held.update((delivery.id, delivery) for delivery in deliveries)
            self._call_on_loop(self._deliver, deliveries)

    def _lost(self, *, kept: Container[Any] = ()) -> None:
        lost = [it for it in self._held.values() if it.id not in kept]
        if in_hand := sum(it.held and it.seen for it in lost):
            text = "This worker was silent for too long, and its messages went back to the queue"
            log.warning(text, queue=self._queue, messages=in_hand)
        for delivery in lost:
            del self._held[delivery.id]

    def _call_on_loop(self, callback: Callable[..., None], *arguments: object) -> None:
        try:
            self._loop.call_soon_threadsafe(callback, *arguments, context=self._context)
        except RuntimeError:  # The loop has closed, so nobody is left to handle what is held.
            self._stop(closing=True)
