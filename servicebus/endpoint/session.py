"""An endpoint that is connected: it can send and look sagas up, and does not consume."""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from datetime import timedelta
from typing import Any
from uuid import UUID, uuid4

from servicebus.endpoint.composing import compose_publish, compose_send
from servicebus.endpoint.parts import Parts
from servicebus.endpoint.registry import Registry
from servicebus.endpoint.sagas import SagaAccess
from servicebus.errors import RequestTimeoutError
from servicebus.messages.codec import MessageCodec, message_codec
from servicebus.patterns.chunks import send_stream
from servicebus.patterns.requests import ANSWERS, Question, Replies, Requester, open_requester, reply_classes
from servicebus.pipeline.checks import check_count, check_duration, check_sent_name
from servicebus.pipeline.crashes import suspects_queue
from servicebus.pipeline.outages import Outages
from servicebus.pipeline.runtime import Runtime
from servicebus.pipeline.sender import Sender
from servicebus.ports.clock import to_millis
from servicebus.ports.transport import IConnection
from servicebus.telemetry.recorder import Telemetry, server_of, system_of


class Session:
    def __init__(
        self, registry: Registry, parts: Parts, connection: IConnection, stack: AsyncExitStack
    ) -> None:
        self.registry = registry
        self.parts = parts
        self.connection = connection
        self.router = registry.router()
        self.outages = Outages(parts.clock)
        self.telemetry = Telemetry(
            registry.name, system_of(parts.transport), registry.tally, server_of(parts.transport)
        )
        self.sender = Sender(
            connection,
            registry.name,
            registry.error_queue,
            parts.clock,
            self.outages,
            self.declare_for_worker,
            self.telemetry,
        )
        self._stack = stack
        self._requester: Requester | None = None
        self._stores_open = False
        self._opening = asyncio.Lock()
        # The pool starts no thread unless a replay runs a plain `def`.
        runtime = self.new_runtime(stack.enter_context(ThreadPoolExecutor(1)))
        self.sagas = SagaAccess(registry, parts, runtime, self.open_stores)

    def new_runtime(self, threads: Executor) -> Runtime:
        return Runtime(
            endpoint=self.registry.name,
            retry=self.registry.retry,
            clock=self.parts.clock,
            random=self.parts.new_random(),
            router=self.router,
            sender=self.sender,
            outages=self.outages,
            threads=threads,
            telemetry=self.telemetry,
        )

    async def declare(self) -> None:
        registry = self.registry
        subscriptions = sorted(registry.subscriptions())
        await self.connection.declare(
            registry.name, subscriptions=subscriptions, error_queue=registry.error_queue
        )

    async def declare_for_worker(self) -> None:
        await self.declare()
        await self.connection.declare(suspects_queue(self.registry.name))
        if (audit := self.registry.audit_queue) is not None:
            # ServiceConnect declares it just as it does the poison queue.
            await self.connection.declare(audit, error_queue=audit)

    async def open_stores(self) -> None:
        """Not on connecting: a web process that only sends should not depend on them."""
        async with self._opening:
            if not self._stores_open:
                for store in self.parts.openable:
                    if isinstance(store, AbstractAsyncContextManager):
                        await self._stack.enter_async_context(store)
                self._stack.callback(self.sagas.close)
                self._stores_open = True

    async def send(
        self,
        message: object,
        to: str | Sequence[str] | None,
        then: Sequence[str] | None,
        after: timedelta | None,
        message_id: str | UUID | None,
        headers: Mapping[str, str] | None,
    ) -> None:
        now = self.parts.clock.now()
        messages = compose_send(self.router, now, message, to, then, after, message_id, headers)
        await self.sender.post_each([outgoing.envelope() for outgoing in messages])

    async def publish(
        self, message: object, message_id: str | UUID | None, headers: Mapping[str, str] | None
    ) -> None:
        for outgoing in compose_publish(self.router, self.parts.clock.now(), message, message_id, headers):
            await self.sender.post_each(outgoing.envelopes())

    async def request(
        self,
        message: object,
        reply: object,
        to: str | None,
        timeout: timedelta,
        headers: Mapping[str, str] | None,
    ) -> Any:
        queue = self.router.route(self.router.codec(message).type) if to is None else to
        replies = await self.gather(message, reply, [queue], 1, timeout, headers)
        if replies:
            return replies[0]
        if replies.failures:
            raise replies.failures[0]
        raise RequestTimeoutError(
            f"Endpoint {queue!r} did not answer {type(message).__name__} within {timeout}, and may still "
            "handle it. Check that it is running and calls context.reply, or allow more time."
        )

    async def gather(
        self,
        message: object,
        reply: object,
        to: Sequence[str] | None,
        count: int | None,
        timeout: timedelta,
        headers: Mapping[str, str] | None,
    ) -> Replies[Any]:
        check_duration("A request's timeout", timeout)
        if count is not None:
            check_count("The count of replies", count, ANSWERS)
        queues = (None,) if to is None else self.router.destinations(message, to)
        id, now = str(uuid4()), to_millis(self.parts.clock.now())
        requests = [self.router.compose(message, id=id, to=it, headers=headers, now=now) for it in queues]
        question = Question(type(message), reply_classes(reply), count, None if to is None else len(queues))
        await (self._requester or await self._open_requester()).ask(question, requests, timeout)
        return question.replies

    async def send_stream(
        self,
        of: type,
        chunks: AsyncIterable[object] | Iterable[object],
        to: str | None,
        headers: Mapping[str, str] | None,
    ) -> None:
        codec: MessageCodec[Any] = message_codec(of)
        queue = self.router.route(of) if to is None else check_sent_name("The queue in to=", to)
        await send_stream(self.connection, self.router, codec, chunks, queue, headers)

    async def _open_requester(self) -> Requester:
        """At the first request, so that a process that asks nothing has no reply queue."""
        async with self._opening:
            if self._requester is None:
                name, known = self.registry.name, self.registry.message_types()
                self._requester = await self._stack.enter_async_context(
                    open_requester(self.connection, name, self.sender, known, self.parts.alarm)
                )
            return self._requester


@asynccontextmanager
async def connect(registry: Registry, parts: Parts) -> AsyncIterator[Session]:
    async with AsyncExitStack() as stack:
        session = Session(registry, parts, await stack.enter_async_context(parts.transport.connect()), stack)
        await session.declare()
        yield session
