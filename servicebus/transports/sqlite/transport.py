"""This module holds the SQLite transport and its connections."""

import asyncio
import os
import sqlite3
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping
from contextlib import AbstractAsyncContextManager, aclosing, asynccontextmanager
from datetime import timedelta
from functools import partial

from servicebus.drivers.sqlite import Database, absolute_path
from servicebus.drivers.sqlite.diagnostics import examine
from servicebus.drivers.sqlite.own_thread import on_own_thread
from servicebus.errors import BrokerUnavailableError, MessageRefusedError
from servicebus.messages.envelope import Envelope
from servicebus.ports.contents import IContents
from servicebus.ports.diagnostics import Examination
from servicebus.ports.transport import IConnection, IConsumer, IDelivery, ListedQueue
from servicebus.transports.deliveries import PAGE_SIZE, Browser, Message
from servicebus.transports.packing import delay_milliseconds, pack_fields
from servicebus.transports.sqlite import listing, tables, temporary
from servicebus.transports.sqlite.consumer import SqliteConsumer
from servicebus.transports.sqlite.contents import Contents
from servicebus.transports.turns import leased_turn


class SqliteTransport:
    """Every send is synced to disk. A dead or frozen worker's messages return within about five seconds."""

    networked = False
    _messaging_system = "sqlite"

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = absolute_path(path)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self.path)!r})"

    @property
    def _broker_address(self) -> str:
        return str(self.path)

    @asynccontextmanager
    async def connect(self) -> AsyncIterator[IConnection]:
        async with self._opened() as database:
            yield _Connection(database)

    @asynccontextmanager
    async def _opened(self) -> AsyncIterator[Database]:
        database = Database(self.path, tables.SCHEMA, BrokerUnavailableError)
        await database.open()
        try:
            yield database
        finally:
            await database.close()

    def _contents(self) -> AbstractAsyncContextManager[IContents]:
        return aclosing(Contents(Database(self.path, tables.SCHEMA, BrokerUnavailableError)))

    def _topic_of(self, type_name: str) -> str:
        return type_name

    async def _unsubscribe(self, queue: str, type_name: str) -> bool:
        async with self._opened() as database:
            await database.check_writable()
            return await database.change(partial(tables.unsubscribe, queue=queue, type_name=type_name))

    async def _list_queues(
        self, candidates: Collection[str] = (), *, roll_call: bool = False
    ) -> list[ListedQueue]:
        found = await on_own_thread(listing.read, self.path)
        if roll_call and any(it.unsure for it in found):
            async with self._opened() as database:
                await database.change(listing.forget_idle_consumers)
            await asyncio.sleep(listing.ROLL_CALL_SECONDS)
            found = await on_own_thread(listing.read, self.path)
        return [it.queue for it in found]

    async def _delete_queue(self, queue: str) -> None:
        async with self._opened() as database:
            await database.check_writable()
            await database.change(partial(tables.remove, queue=queue))

    async def _examine_queues(self, queues: Mapping[str, Collection[str]]) -> Examination:
        return await on_own_thread(examine, self.path, tables.SCHEMA, partial(tables.survey, queues))


class _Connection:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._starting = True

    async def declare(
        self, queue: str, *, subscriptions: Collection[str] = (), error_queue: str | None = None
    ) -> None:
        routes = [("queue", name, name) for name in (queue, error_queue) if name is not None]
        routes += [("type", type_name, queue) for type_name in subscriptions]

        def change(db: sqlite3.Connection) -> None:
            tables.declare(db, routes)
            temporary.remove_lapsed(db)

        if self._starting:
            await self._database.check_writable()
        await self._database.change(change)
        self._starting = False

    def temporary_queue(self, queue: str) -> AbstractAsyncContextManager[None]:
        return temporary.temporary_queue(self._database, queue)

    def send(self, queue: str, envelope: Envelope, *, delay: timedelta | None = None) -> Awaitable[None]:
        delay_ms = delay_milliseconds(delay)
        return self._post(("queue", queue), envelope, tables.now() + delay_ms if delay_ms else 0)

    def publish(self, type_name: str, envelope: Envelope) -> Awaitable[None]:
        return self._post(("type", type_name), envelope, 0)

    def _post(self, route: tables.Route, envelope: Envelope, due_at: int) -> Awaitable[None]:
        # A name from another program's header may not be valid text.
        route = route[0], route[1].encode(errors="backslashreplace").decode()
        try:
            post = tables.Post(route, due_at, pack_fields(envelope), envelope.body)
        except MessageRefusedError as error:
            refusal: asyncio.Future[None] = asyncio.get_running_loop().create_future()
            refusal.set_exception(error)
            return refusal
        return self._database.write(tables.enqueue, post)

    @asynccontextmanager
    async def consume(
        self, queue: str, receive: Callable[[IDelivery], None], *, prefetch: int
    ) -> AsyncIterator[IConsumer]:
        await self._database.query(partial(tables.require, queue=queue))
        async with SqliteConsumer(self._database, queue, receive, prefetch).running() as consumer:
            yield consumer

    @asynccontextmanager
    async def browse(self, queue: str) -> AsyncIterator[AsyncIterator[IDelivery]]:
        ids = await self._database.query(partial(tables.waiting_ids, queue=queue))

        async def pages() -> AsyncIterator[list[Message]]:
            for start in range(0, len(ids), PAGE_SIZE):
                page = ids[start : start + PAGE_SIZE]
                yield await self._database.query(partial(tables.read_waiting, queue=queue, ids=page))

        browser = Browser(lambda message_id: self._database.write(tables.remove_waiting, (queue, message_id)))
        async with browser.reading(pages()) as deliveries:
            yield deliveries

    async def depth(self, queue: str) -> int:
        return await self._database.query(partial(tables.depth, queue=queue))

    async def _depth_and_newest(self, queue: str) -> tuple[int, int]:
        return await self._database.query(partial(tables.depth_and_newest, queue=queue))

    def _turn_to_take(self, queue: str) -> AbstractAsyncContextManager[Callable[[], Awaitable[None]]]:
        return leased_turn(
            queue, lambda **claim: self._database.change(partial(tables.claim_turn, queue=queue, **claim))
        )
