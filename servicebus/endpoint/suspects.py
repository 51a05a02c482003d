"""A worker takes its suspects one at a time, and passes over one that takes long."""

import asyncio
from contextlib import AsyncExitStack, suppress
from typing import Any, Self

from servicebus.errors import UnavailableError
from servicebus.pipeline.receiver import Receiver
from servicebus.pipeline.suspects import seconds_alone
from servicebus.ports.transport import IConnection, IConsumer, IDelivery

_MOST_CONSUMERS = 32
_PAUSE_AFTER_OUTAGE = 1.0


class SuspectsConsumer:
    """Only the newest of its consumers takes messages. Each older one holds a suspect that is still running.

    A larger prefetch would not do: a crash would count against the suspects that only waited in it.
    """

    def __init__(self, connection: IConnection, queue: str, receiver: Receiver) -> None:
        self._connection = connection
        self._queue = queue
        self._receiver = receiver
        self._open: list[AsyncExitStack] = []
        self._arrivals: asyncio.Queue[tuple[asyncio.Task[None], float]] = asyncio.Queue()
        self._failure: asyncio.Future[BaseException] = asyncio.Future()
        self._closers: set[asyncio.Task[None]] = set()

    async def __aenter__(self) -> Self:
        self._newest = await self._consume()
        self._watching = asyncio.create_task(self._pass_over_slow_suspects())
        return self

    async def __aexit__(self, *_: object) -> None:
        for task in (tasks := [self._watching, *self._closers]):
            task.cancel()
        await asyncio.wait(tasks)
        await asyncio.gather(*(stack.aclose() for stack in self._open))

    @property
    def active(self) -> bool:
        return self._newest.active

    async def stop(self) -> None:
        self._watching.cancel()
        await self._newest.stop()

    async def failure(self) -> BaseException:
        return await asyncio.shield(self._failure)

    async def _consume(self) -> IConsumer:
        stack = AsyncExitStack()
        consumer = await stack.enter_async_context(
            self._connection.consume(self._queue, self._receive, prefetch=1)
        )
        self._open.append(stack)
        watcher = asyncio.ensure_future(consumer.failure())
        watcher.add_done_callback(lambda it: None if it.cancelled() else self._fail(it.result()))
        stack.callback(watcher.cancel)
        return consumer

    def _receive(self, delivery: IDelivery) -> None:
        if (handling := self._receiver.receive(delivery, suspect=True)) is not None:
            self._arrivals.put_nowait((handling, seconds_alone(delivery.envelope)))

    async def _pass_over_slow_suspects(self) -> None:
        try:
            while True:
                handling, seconds = await self._arrivals.get()
                await asyncio.wait([handling], timeout=seconds)
                while not handling.done() and not await self._pass_over(handling):
                    await asyncio.wait([handling], timeout=_PAUSE_AFTER_OUTAGE)
        except Exception as error:
            self._fail(error)

    async def _pass_over(self, handling: asyncio.Task[None]) -> bool:
        if len(self._open) >= _MOST_CONSUMERS:
            return False
        older, its_stack = self._newest, self._open[-1]
        try:
            self._newest = await self._consume()
        except UnavailableError:
            return False
        closer = asyncio.create_task(self._close_after(handling, older, its_stack))
        self._closers.add(closer)
        closer.add_done_callback(self._closers.discard)
        return True

    async def _close_after(
        self, handling: asyncio.Task[Any], older: IConsumer, stack: AsyncExitStack
    ) -> None:
        with suppress(UnavailableError):
            await older.stop()
        await asyncio.wait([handling])
        await stack.aclose()
        self._open.remove(stack)

    def _fail(self, error: BaseException) -> None:
        if not self._failure.done():
            self._failure.set_result(error)
