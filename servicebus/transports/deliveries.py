"""The transports share these parts, which hand messages out: a delivery, a consumer's base and a browser."""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any, NamedTuple, Protocol

from servicebus.messages.envelope import Envelope
from servicebus.ports.transport import IDelivery

PAGE_SIZE = 64
"""A browser reads this many messages at a time."""


class Message(NamedTuple):
    id: Any
    envelope: Envelope
    published: bool = False
    redelivered: bool = False


class Owner(Protocol):
    """The consumer or browser that made a delivery knows whether it is still held."""

    def holds(self, delivery: "Delivery") -> bool: ...

    def acknowledge(self, delivery: "Delivery") -> None: ...


class Delivery:
    __slots__ = ("_acked", "_owner", "envelope", "id", "published", "redelivered", "seen")

    def __init__(self, owner: Owner, message: Message) -> None:
        self.id, self.envelope, self.published, self.redelivered = message
        self.seen = False
        """A leasing consumer sets this when it hands the delivery to the receiver."""
        self._acked = False
        self._owner = owner

    @property
    def held(self) -> bool:
        return not self._acked and self._owner.holds(self)

    def ack(self) -> None:
        if self.held:
            self._acked = True
            self._owner.acknowledge(self)


class BaseConsumer:
    """A consumer feeds its receiver on the event loop, until it is stopped or its intake fails for good."""

    def __init__(self, receive: Callable[[IDelivery], None]) -> None:
        self.stopped = False
        self._connected = True
        self._receive = receive
        self._loop = asyncio.get_running_loop()
        self._failure: asyncio.Future[BaseException] = self._loop.create_future()

    @property
    def active(self) -> bool:
        return self._connected and not self._failure.done()

    async def stop(self) -> None:
        self._stop()

    async def failure(self) -> BaseException:
        return await asyncio.shield(self._failure)

    def _stop(self) -> None:
        self.stopped = True

    def _fail(self, error: Exception) -> None:
        self._stop()
        if not self._failure.done():
            self._failure.set_result(error)


class Browser:
    """A browser looks at messages where they lie, so consumers and other browsers still see them."""

    def __init__(self, remove: Callable[[Any], Awaitable[None]]) -> None:
        """`remove` starts the removal of a message at once, given its id."""
        self._remove = remove
        self._removals: list[Awaitable[None]] = []
        self._open = True

    @asynccontextmanager
    async def reading(self, pages: AsyncIterable[list[Message]]) -> AsyncIterator[AsyncIterator[Delivery]]:
        try:
            yield (Delivery(self, message) async for page in pages for message in page)
        finally:
            self._open = False
            await asyncio.gather(*self._removals)

    def holds(self, delivery: Delivery) -> bool:
        return self._open

    def acknowledge(self, delivery: Delivery) -> None:
        self._removals.append(self._remove(delivery.id))
