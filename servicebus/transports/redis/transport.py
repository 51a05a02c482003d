"""This module holds the Redis transport and its connections."""

import asyncio
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, aclosing, asynccontextmanager, suppress
from datetime import timedelta
from functools import partial
from typing import Literal

from servicebus.drivers.batching import Batcher
from servicebus.errors import BrokerUnavailableError, MessageRefusedError, UsageError
from servicebus.logs import get_logger
from servicebus.messages.envelope import Envelope
from servicebus.ports.contents import IContents
from servicebus.ports.diagnostics import Examination
from servicebus.ports.transport import IConnection, IConsumer, IDelivery, ListedQueue
from servicebus.transports.deliveries import PAGE_SIZE, Browser, Message
from servicebus.transports.packing import delay_milliseconds
from servicebus.transports.redis.call_thread import CallThread
from servicebus.transports.redis.consumer import RedisConsumer
from servicebus.transports.redis.contents import Contents
from servicebus.transports.redis.diagnostics import examine, list_queues
from servicebus.transports.redis.queues import Declaration, Post, Queues, pack
from servicebus.transports.redis.rights import check_rights
from servicebus.transports.redis.safety import unsafe_settings
from servicebus.transports.redis.settings import Settings, read_settings
from servicebus.transports.turns import leased_turn

log = get_logger(__name__)


class RedisTransport:
    """This transport uses Redis 7 or later at `redis://user:password@host:6379/0`, or `rediss://` for TLS.

    Each setting can also be an option of the URL, with times in seconds, as in `?lease=10`. An argument wins
    over the URL.

    - `lease`: how long a worker may be silent, 5 s. After two fifths as long again, others get its messages.
    - `confirm_timeout`: how long a call waits for the server's answer, 15 s.
    - `connect_timeout`: how long the server gets to accept a connection, 5 s.
    - `ca_file`: authorities to trust besides the system's.
    - `cert_file`, `key_file`: a client certificate.

    The URL also takes the TLS options of redis-py and Celery, such as `ssl_cert_reqs`.
    """

    networked = True
    _messaging_system = "redis"

    def __init__(
        self,
        url: str,
        *,
        lease: timedelta | float | None = None,
        confirm_timeout: timedelta | float | None = None,
        connect_timeout: timedelta | float | None = None,
        ca_file: str | os.PathLike[str] | None = None,
        cert_file: str | os.PathLike[str] | None = None,
        key_file: str | os.PathLike[str] | None = None,
    ) -> None:
        arguments = {
            "lease": lease,
            "confirm_timeout": confirm_timeout,
            "connect_timeout": connect_timeout,
            "ca_file": ca_file,
            "cert_file": cert_file,
            "key_file": key_file,
        }
        self._settings = read_settings(url, arguments)

    def __repr__(self) -> str:
        return f"<RedisTransport {self._broker_address}>"

    @property
    def _broker_address(self) -> str:
        return f"{self._settings.where}/{self._settings.database}"

    @property
    def _server(self) -> tuple[str, int]:
        return self._settings.host, self._settings.port

    @asynccontextmanager
    async def connect(self) -> AsyncIterator[IConnection]:
        async with open_thread(self._settings) as thread, aclosing(_Connection(thread)) as connection:
            yield connection

    async def unsafe_settings(self) -> list[str]:
        """Ask the server how it is set up. Each sentence names a way in which it can lose a message."""
        async with open_thread(self._settings) as thread:
            return await thread.call(lambda queues: unsafe_settings(queues.client))

    @asynccontextmanager
    async def _contents(self) -> AsyncIterator[IContents]:
        async with open_thread(self._settings) as thread:
            yield Contents(thread)

    def _topic_of(self, type_name: str) -> str:
        return type_name

    async def _unsubscribe(self, queue: str, type_name: str) -> bool:
        async with open_thread(self._settings) as thread:
            return await thread.call(lambda queues: queues.unsubscribe(queue, type_name), starting=True)

    async def _list_queues(
        self, candidates: Collection[str] = (), *, roll_call: bool = False
    ) -> list[ListedQueue]:
        async with open_thread(self._settings) as thread:
            return await thread.call(list_queues, starting=True)

    async def _delete_queue(self, queue: str) -> None:
        async with open_thread(self._settings) as thread:
            await thread.call(lambda queues: queues.remove(queue), starting=True)

    async def _examine_queues(self, queues: Mapping[str, Collection[str]]) -> Examination:
        async with open_thread(self._settings) as thread:
            return await thread.call(lambda server: examine(server, queues), starting=True)


@asynccontextmanager
async def open_thread(settings: Settings) -> AsyncIterator[CallThread]:
    async with aclosing(CallThread(settings)) as thread:
        await thread.call(Queues.check_format, starting=True)
        yield thread


class _Connection:
    def __init__(self, thread: CallThread) -> None:
        self._thread = thread
        self._posts = Batcher(self._post_all, name="redis posts")
        self._declared: set[Declaration] = set()
        self._server_checked = False

    async def aclose(self) -> None:
        if not self._thread.inherited:
            await self._posts.drain()

    async def declare(
        self, queue: str, *, subscriptions: Collection[str] = (), error_queue: str | None = None
    ) -> None:
        declarations = [] if error_queue is None else [Declaration(error_queue)]
        await self._declare(*declarations, Declaration(queue, frozenset(subscriptions)))

    @asynccontextmanager
    async def temporary_queue(self, queue: str) -> AsyncIterator[None]:
        declaration = Declaration(queue, temporary=True)
        await self._declare(declaration)
        try:
            yield
        finally:
            self._declared.discard(declaration)
            if not self._thread.inherited:
                with suppress(BrokerUnavailableError):  # It expires.
                    await self._thread.call(lambda queues: queues.remove(queue))

    def send(self, queue: str, envelope: Envelope, *, delay: timedelta | None = None) -> Awaitable[None]:
        return self._post("queue", queue, envelope, delay_milliseconds(delay))

    def publish(self, type_name: str, envelope: Envelope) -> Awaitable[None]:
        return self._post("type", type_name, envelope, 0)

    @asynccontextmanager
    async def consume(
        self, queue: str, receive: Callable[[IDelivery], None], *, prefetch: int
    ) -> AsyncIterator[IConsumer]:
        await self.depth(queue)
        # One that only waits for replies is not a worker.
        if Declaration(queue, temporary=True) not in self._declared:
            await self._warn_once()
        queues = await self._thread.call(lambda queues: queues)
        async with RedisConsumer(queues, self._declared, queue, receive, prefetch).running() as consumer:
            yield consumer

    @asynccontextmanager
    async def browse(self, queue: str) -> AsyncIterator[AsyncIterator[IDelivery]]:
        _, last = await self._thread.call(lambda queues: queues.survey(queue))

        async def pages() -> AsyncIterator[list[Message]]:
            after, read = b"0", partial(Queues.browse, queue=queue, last=last, limit=PAGE_SIZE)
            while page := await self._thread.call(partial(read, after=after)):
                yield page
                after = page[-1].id

        async def discard(ids: Sequence[bytes]) -> list[None]:
            await self._thread.call(lambda queues: queues.discard(queue, ids))
            return [None] * len(ids)

        async with Browser(Batcher(discard, name="redis discards").submit).reading(pages()) as deliveries:
            yield deliveries

    async def depth(self, queue: str) -> int:
        waiting, _ = await self._thread.call(lambda queues: queues.survey(queue))
        return waiting

    async def _depth_and_newest(self, queue: str) -> tuple[int, int]:
        waiting, last = await self._thread.call(lambda queues: queues.survey(queue))
        return waiting, int(last)

    def _turn_to_take(self, queue: str) -> AbstractAsyncContextManager[Callable[[], Awaitable[None]]]:
        return leased_turn(
            queue, lambda **claim: self._thread.call(lambda queues: queues.claim_turn(queue, **claim))
        )

    async def _check_for_worker(self, endpoint: str) -> None:
        declared = [declaration.queue for declaration in self._declared]
        await self._thread.call(lambda queues: check_rights(queues, endpoint, declared), starting=True)

    async def _declare(self, *declarations: Declaration) -> None:
        await self._thread.call(lambda queues: queues.declare(declarations), starting=not self._declared)
        self._declared.update(declarations)

    def _post(
        self, kind: Literal["queue", "type"], name: str, envelope: Envelope, delay_ms: int
    ) -> Awaitable[None]:
        try:
            self._thread.check_usable()
            # A name from another program's header may not be valid text, and must not fail its whole batch.
            route = name.encode(errors="backslashreplace")
            post = Post(kind, route, delay_ms, pack(envelope, published=kind == "type"))
        except (MessageRefusedError, UsageError) as error:
            refusal: asyncio.Future[None] = asyncio.get_running_loop().create_future()
            refusal.set_exception(error)
            return refusal
        return self._posts.submit((post, time.monotonic()))

    async def _post_all(self, calls: Sequence[tuple[Post, float]]) -> list[Exception | None]:
        posts = [post for post, _ in calls]
        return await self._thread.call(lambda queues: queues.post(posts), asked_at=calls[-1][1])

    async def _warn_once(self) -> None:
        if not self._server_checked:
            found = await self._thread.call(lambda queues: unsafe_settings(queues.client))
            self._server_checked = True
            if found:
                log.warning("Redis may lose messages that it has confirmed", advice=" ".join(found))
