"""A worker's consumers. They close while its endpoint is paused, so that messages stay in their queue."""

import asyncio
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, suppress
from typing import Any, cast

from servicebus.endpoint.suspects import SuspectsConsumer
from servicebus.errors import UnavailableError
from servicebus.pipeline.receiver import Receiver
from servicebus.pipeline.suspects import suspects_queue
from servicebus.ports.transport import IConnection, IConsumer, IDelivery


class Intake:
    def __init__(self, connection: IConnection, endpoint: str, receiver: Receiver, prefetch: int) -> None:
        self.failure: asyncio.Future[BaseException] = asyncio.get_running_loop().create_future()
        """This is set if a consumer has ended for good."""
        self._connection = connection
        self._endpoint = endpoint
        self._receiver = receiver
        self._prefetch = prefetch
        self._consumers: list[IConsumer] = []
        self._stacks: list[AsyncExitStack] = []
        self._closers: set[asyncio.Task[None]] = set()

    @property
    def active(self) -> bool:
        return all(consumer.active for consumer in self._consumers)

    async def open(self) -> None:
        if self._consumers:
            return
        self._stacks.append(stack := AsyncExitStack())
        endpoint, receive = self._endpoint, cast(Callable[[IDelivery], None], self._receiver.receive)
        # Suspects come first, so that after a crash they get to run before anything else can cause another.
        try:
            await self._add(
                stack, SuspectsConsumer(self._connection, suspects_queue(endpoint), self._receiver)
            )
            await self._add(stack, self._connection.consume(endpoint, receive, prefetch=self._prefetch))
        except Exception:
            await self.pause()
            raise

    async def pause(self) -> None:
        """Take no more. The consumers stay open until what they delivered has been acknowledged."""
        if not self._consumers:
            return
        await self.stop()
        self._consumers = []
        closer = asyncio.create_task(self._close_after(list(self._receiver.in_hand), self._stacks[-1]))
        self._closers.add(closer)
        closer.add_done_callback(self._closers.discard)

    async def stop(self) -> None:
        for consumer in self._consumers:
            with suppress(UnavailableError):
                await consumer.stop()

    async def close(self) -> None:
        for closer in self._closers:
            closer.cancel()
        while self._stacks:
            await self._stacks.pop().aclose()

    async def _add(self, stack: AsyncExitStack, consuming: AbstractAsyncContextManager[IConsumer]) -> None:
        self._consumers.append(consumer := await stack.enter_async_context(consuming))
        watcher = asyncio.ensure_future(consumer.failure())
        watcher.add_done_callback(self._fail)
        stack.callback(watcher.cancel)

    async def _close_after(self, in_hand: list[asyncio.Task[Any]], stack: AsyncExitStack) -> None:
        if in_hand:
            await asyncio.wait(in_hand)
        await stack.aclose()
        self._stacks.remove(stack)

    def _fail(self, watcher: asyncio.Future[BaseException]) -> None:
        if not watcher.cancelled() and not self.failure.done():
            self.failure.set_result(watcher.exception() or watcher.result())
