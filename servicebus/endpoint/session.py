"""An endpoint that is connected: it can send and look sagas up, and does not consume."""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from contextvars import Context
from datetime import timedelta
from typing import Any
from uuid import UUID, uuid4

from servicebus.endpoint.adapters import Adapters
from servicebus.endpoint.composing import compose_publish, compose_send
from servicebus.endpoint.django_connections import HandlerThreads
from servicebus.endpoint.erasing import Eraser
from servicebus.endpoint.migrations import refuse_half_copied
from servicebus.endpoint.registry import Registry
from servicebus.endpoint.sagas import SagaAccess
from servicebus.engine.runner import SagaRunner
from servicebus.errors import RequestTimeoutError
from servicebus.messages.checks import check_count, check_duration, check_sent_name
from servicebus.messages.codec import MessageCodec, message_codec
from servicebus.patterns.chunks import send_stream
from servicebus.patterns.requests import ANSWERS, Question, Replies, Requester, open_requester, reply_classes
from servicebus.pipeline.outages import Outages
from servicebus.pipeline.runtime import Runtime
from servicebus.pipeline.sender import Sender
from servicebus.pipeline.suspects import suspects_queue
from servicebus.ports.clock import to_millis
from servicebus.ports.transport import IConnection, broker_of
from servicebus.telemetry.recorder import Telemetry


class Session:
    def __init__(
        self, registry: Registry, adapters: Adapters, connection: IConnection, stack: AsyncExitStack
    ) -> None:
        self.registry = registry
        self.adapters = adapters
        self.connection = connection
        self.router = registry.router()
        self.outages = Outages(adapters.clock)
        self.telemetry = Telemetry(registry.name, broker_of(adapters.transport), registry.tally)
        self.sender = Sender(
            connection,
            registry.name,
            registry.error_queue,
            adapters.clock,
            self.outages,
            self.declare_for_worker,
            self.telemetry,
        )
        self._stack = stack
        self._requester: Requester | None = None
        self._stores_open = self.shared_store_is_open = False
        self._opening = asyncio.Lock()
        self.runtime = Runtime(
            endpoint=registry.name,
            retry=registry.retry,
            clock=adapters.clock,
            random=adapters.new_random(),
            router=self.router,
            sender=self.sender,
            outages=self.outages,
            # The pool starts no thread unless a replay or a cancel runs a plain `def`.
            threads=adapters.thread or stack.enter_context(HandlerThreads(1)),
            telemetry=self.telemetry,
            # It is empty, so that direct calls do not keep the context of whoever connected.
            context=Context(),
            middleware=tuple(registry.incoming),
        )
        """What direct calls run on. A worker has a copy, with its own threads and context."""
        self.sagas = SagaAccess(registry, adapters, self.runtime, self.open_stores, self._eraser_of)
        # A wait must end with the connection even if the stores never opened.
        stack.callback(self.sagas.close)

    def _eraser_of(self, runner: SagaRunner) -> Eraser:
        return Eraser(
            runner, self.runtime, self.adapters, self.connection, self.registry, self.open_shared_store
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
        """Open the stores. Connecting does not, since a web process that only sends should not need them."""
        async with self._opening:
            if not self._stores_open:
                for store in self.adapters.openable:
                    if isinstance(store, AbstractAsyncContextManager):
                        await self._stack.enter_async_context(store)
                shared = self.adapters.shared
                if shared is not None and any(it is shared.rows for it in self.adapters.openable):
                    await refuse_half_copied(shared, self.registry.name)
                self._stack.callback(self.sagas.close)
                self._stores_open = True

    async def open_shared_store(self) -> None:
        """It may be none of the stores that `open_stores` opens."""
        if not self.shared_store_is_open and (shared := self.adapters.shared) is not None:
            async with self._opening:
                if not self.shared_store_is_open and isinstance(shared.rows, AbstractAsyncContextManager):
                    await self._stack.enter_async_context(shared.rows)
                self.shared_store_is_open = True

    async def send(
        self,
        message: object,
        to: str | Sequence[str] | None,
        then: Sequence[str] | None,
        after: timedelta | None,
        message_id: str | UUID | None,
        headers: Mapping[str, str] | None,
    ) -> None:
        now = self.adapters.clock.now()
        messages = compose_send(self.router, now, message, to, then, after, message_id, headers)
        await self.sender.post_each([outgoing.envelope() for outgoing in messages])

    async def publish(
        self, message: object, message_id: str | UUID | None, headers: Mapping[str, str] | None
    ) -> None:
        for outgoing in compose_publish(self.router, self.adapters.clock.now(), message, message_id, headers):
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
        id, now = str(uuid4()), to_millis(self.adapters.clock.now())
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
                    open_requester(self.connection, name, self.sender, known, self.adapters.alarm)
                )
            return self._requester


@asynccontextmanager
async def connect(registry: Registry, adapters: Adapters) -> AsyncIterator[Session]:
    async with AsyncExitStack() as stack:
        session = Session(
            registry, adapters, await stack.enter_async_context(adapters.transport.connect()), stack
        )
        await session.declare()
        yield session
