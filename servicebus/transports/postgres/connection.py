"""An open connection of the PostgreSQL transport."""

import asyncio
import contextvars
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from datetime import timedelta
from functools import partial

from servicebus.drivers.batching import Batcher
from servicebus.errors import BrokerUnavailableError, MessageRefusedError, UsageError
from servicebus.messages.envelope import Envelope
from servicebus.ports.transport import IConsumer, IDelivery
from servicebus.transports.deliveries import PAGE_SIZE, Browser, Message
from servicebus.transports.packing import delay_milliseconds, pack_fields
from servicebus.transports.postgres import tables
from servicebus.transports.postgres.bell import Bell
from servicebus.transports.postgres.consumer import PostgresConsumer
from servicebus.transports.postgres.exchange import Exchange, Post
from servicebus.transports.postgres.keeper import Keeper
from servicebus.transports.postgres.schema import PART
from servicebus.transports.postgres.tables import Tables, as_a_broker
from servicebus.transports.turns import leased_turn


class Connection:
    def __init__(self, tables: Tables, lease: float) -> None:
        self._tables = tables
        self._lease = lease
        self._bell = Bell(tables)
        self._exchange = Exchange(tables, self._bell)
        self._keeper: Keeper | None = None

    @asynccontextmanager
    async def running(self) -> AsyncIterator["Connection"]:
        pid = os.getpid()
        # A fresh context, or the task would log under whatever happened to connect.
        work = asyncio.create_task(
            self._exchange.run(), name="postgres-exchange", context=contextvars.Context()
        )
        try:
            yield self
        finally:
            if os.getpid() == pid:  # A forked child has no thread to wait for.
                self._exchange.close()
                try:
                    await asyncio.wait([work])
                    await self._bell.aclose()
                finally:
                    work.cancel()
                    if self._keeper is not None:
                        await self._keeper.aclose()

    async def _check_for_worker(self, endpoint: str) -> None:
        with as_a_broker():
            await PART.check_rights(self._tables.source, self._tables.location, endpoint)

    def _wake_for(self, timer_queue: str, wake: Callable[[], None]) -> None:
        self._exchange.relays[timer_queue] = wake

    async def declare(
        self, queue: str, *, subscriptions: Collection[str] = (), error_queue: str | None = None
    ) -> None:
        await self._tables.declare({queue, error_queue or queue}, queue, subscriptions)

    @asynccontextmanager
    async def temporary_queue(self, queue: str) -> AsyncIterator[None]:
        async def keep_renewing() -> None:
            while True:
                await asyncio.sleep(tables.TEMPORARY_MILLISECONDS / 4000)
                with suppress(BrokerUnavailableError):
                    await self._tables.keep_temporary(queue)

        await self._tables.keep_temporary(queue)
        renewing = asyncio.create_task(keep_renewing(), name=f"renew {queue}")
        try:
            yield
        finally:
            renewing.cancel()
            await asyncio.wait([renewing])
            with suppress(BrokerUnavailableError):
                await self._tables.remove_temporary(queue)

    def send(self, queue: str, envelope: Envelope, *, delay: timedelta | None = None) -> Awaitable[None]:
        return self._post(queue, False, envelope, delay_milliseconds(delay))

    def publish(self, type_name: str, envelope: Envelope) -> Awaitable[None]:
        return self._post(type_name, True, envelope, 0)

    def _post(self, name: str, published: bool, envelope: Envelope, delay: int) -> Awaitable[None]:
        # A name from another program's header may not be valid text.
        name = name.encode(errors="backslashreplace").decode()
        confirm: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        try:
            self._exchange.post(Post(name, published, delay, pack_fields(envelope), envelope.body, confirm))
        except MessageRefusedError as error:
            confirm.set_exception(error)
        return confirm

    @asynccontextmanager
    async def consume(
        self, queue: str, receive: Callable[[IDelivery], None], *, prefetch: int
    ) -> AsyncIterator[IConsumer]:
        await self._tables.require(queue)
        exchange, pid = self._exchange, os.getpid()
        if exchange.closed:
            raise UsageError("This connection is closed. Consume inside its `async with` block.")
        self._keeper = self._keeper or Keeper(self._tables, exchange, self._bell.name, self._lease)
        consumer = PostgresConsumer(queue, receive, prefetch, self._lease, exchange.wake)
        exchange.consumers.append(consumer)
        exchange.wake()
        try:
            yield consumer
        finally:
            if os.getpid() == pid:
                consumer.leave()
                await consumer.left.wait()

    @asynccontextmanager
    async def browse(self, queue: str) -> AsyncIterator[AsyncIterator[IDelivery]]:
        keys = await self._tables.waiting(queue)

        async def pages() -> AsyncIterator[list[Message]]:
            for start in range(0, len(keys), PAGE_SIZE):
                yield await self._tables.read(queue, keys[start : start + PAGE_SIZE])

        removals = Batcher(partial(self._tables.remove, queue), name="postgres-removals")
        async with Browser(removals.submit).reading(pages()) as deliveries:
            yield deliveries

    async def depth(self, queue: str) -> int:
        return (await self._depth_and_newest(queue))[0]

    async def _depth_and_newest(self, queue: str) -> tuple[int, int]:
        return await self._tables.depth_and_newest(queue)

    def _turn_to_take(self, queue: str) -> AbstractAsyncContextManager[Callable[[], Awaitable[None]]]:
        return leased_turn(queue, partial(self._tables.claim_turn, queue))
