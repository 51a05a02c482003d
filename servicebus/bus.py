"""The bus: one endpoint, as its users see it."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager
from datetime import timedelta
from typing import Any, NoReturn, Self, TypeVar, overload

from servicebus.dsl.builder import SagaBuilder
from servicebus.dsl.commands.effects import Worker as WorkerDefinition
from servicebus.dsl.commands.model import Sink
from servicebus.dsl.commands.sinks import BusSink, Destination
from servicebus.endpoint.adapters import Adapters
from servicebus.endpoint.blocking import BlockingSender
from servicebus.endpoint.calls import Calls
from servicebus.endpoint.health import IDLE_AFTER, Checkup
from servicebus.endpoint.outbox import OutboxSender
from servicebus.endpoint.pausing import Pausing
from servicebus.endpoint.registry import Registry
from servicebus.endpoint.resources import Resource
from servicebus.endpoint.scheduling import Scheduling
from servicebus.endpoint.search import Search
from servicebus.endpoint.sends import Sends
from servicebus.endpoint.session import Session, connect
from servicebus.endpoint.shared import SharedSession
from servicebus.endpoint.view import BusView
from servicebus.endpoint.waits import Waits
from servicebus.endpoint.wiring import Wiring
from servicebus.endpoint.worker import Worker, work
from servicebus.engine.definition import Includable
from servicebus.errors import ConfigurationError, UsageError
from servicebus.messages.checks import check_count, check_duration, check_name
from servicebus.messages.names import class_of
from servicebus.pipeline.context import ConsumeContext
from servicebus.pipeline.limit import Limit
from servicebus.pipeline.middleware import IncomingMiddleware, OutgoingMiddleware
from servicebus.pipeline.retry import RetryPolicy, check_policy
from servicebus.ports.clock import IClock
from servicebus.ports.database import AppDatabase
from servicebus.ports.outbox import IOutbox
from servicebus.ports.store import ISagaStore, ITimeoutStore
from servicebus.ports.transport import ITransport
from servicebus.telemetry.health import Check, Health
from servicebus.workflows import Participant, WorkflowDefinition

T = TypeVar("T")
Handler = TypeVar("Handler", bound=Callable[[Any, ConsumeContext], Awaitable[None] | None])
Incoming = TypeVar("Incoming", bound=IncomingMiddleware)
OwnCheck = TypeVar("OwnCheck", bound=Check)
Outgoing = TypeVar("Outgoing", bound=OutgoingMiddleware)


class Bus(Sends, Calls, Search, Waits, Scheduling, Pausing):
    """An endpoint. `name` is also its queue. Making one does no I/O."""

    def __init__(
        self,
        name: str,
        *,
        transport: ITransport | AppDatabase | str | None = None,
        store: ISagaStore | AppDatabase | str | None = None,
        timeout_store: ITimeoutStore | ISagaStore | str | None = None,
        outbox: ISagaStore | AppDatabase | str | bool | None = None,
        retry: RetryPolicy | None = None,
        routes: Mapping[type, str] | None = None,
        error_queue: str = "errors",
        audit_queue: str | None = None,
        concurrency: int = 512,
        threads: int = 16,
        shutdown_timeout: timedelta = timedelta(seconds=25),
        clock: IClock | None = None,
    ) -> None:
        self._registry = Registry(
            name=check_name("A bus's name", name),
            error_queue=check_name("The error_queue", error_queue),
            audit_queue=None if audit_queue is None else check_name("The audit_queue", audit_queue),
            retry=check_policy(name, retry) or RetryPolicy(),
            routes={
                class_of(cls): check_name(f"The route of {cls!r}", queue)
                for cls, queue in (routes or {}).items()
            },
            concurrency=check_count("The concurrency", concurrency, 65_535),
            threads=check_count("The number of threads", threads, 1024),
            shutdown_timeout=check_duration("The shutdown_timeout", shutdown_timeout),
        )
        if error_queue == name:
            raise ConfigurationError(f"Bus {name!r} would consume its own poison queue. Rename one of them.")
        if audit_queue in (name, error_queue):
            raise ConfigurationError(f"The audit_queue {audit_queue!r} has another use here. Rename it.")
        self._registry.check()
        self._wiring = Wiring(clock, timeout_store, False if outbox is None else outbox)
        self._wiring.choose(transport, store)
        self._test_adapters: Adapters | None = None
        self._shared = SharedSession(name, self._connect)
        self._outbox = OutboxSender(self._registry, self._find_outbox)
        self._blocking = BlockingSender(name, self._connect, self._outbox)
        self._workers: list[Worker] = []
        self._checkup = Checkup(self._registry, self._shared, self._workers)

    def __repr__(self) -> str:
        return f"Bus({self.name!r})"

    # Registering

    @overload
    def handler(
        self,
        function: Handler,
        /,
        *,
        name: str | None = None,
        retry: RetryPolicy | None = None,
        timeout: timedelta | None = None,
        transactional: bool = False,
        limit: Limit | None = None,
        data_type: str | None = None,
    ) -> Handler: ...
    @overload
    def handler(
        self,
        /,
        *,
        name: str | None = None,
        retry: RetryPolicy | None = None,
        timeout: timedelta | None = None,
        transactional: bool = False,
        limit: Limit | None = None,
        data_type: str | None = None,
    ) -> Callable[[Handler], Handler]: ...
    def handler(
        self,
        function: Handler | None = None,
        /,
        *,
        name: str | None = None,
        retry: RetryPolicy | None = None,
        timeout: timedelta | None = None,
        transactional: bool = False,
        limit: Limit | None = None,
        data_type: str | None = None,
    ) -> Handler | Callable[[Handler], Handler]:
        """Register a stateless `(message, context)` function. A plain `def` runs in a pool of threads.

        If the message is annotated `AsyncIterator[Chunk]`, the function takes streams. With
        `transactional=True`, what it writes through `context.transaction` happens once for each message.
        """

        def register(function: Handler) -> Handler:
            self._check_unconnected("register a handler")
            self._registry.add_handler(function, name, retry, timeout, transactional, limit, data_type)
            return function

        return register if function is None else register(function)

    def incoming(self, middleware: Incoming, /) -> Incoming:
        """Wrap each run of each handler in `async (message, context, proceed)`. The first is outermost."""
        self._check_unconnected("add middleware")
        self._registry.add_incoming(middleware)
        return middleware

    def outgoing(self, middleware: Outgoing, /) -> Outgoing:
        """Pass each message through `(message, context, proceed)` before it is saved or sent."""
        self._check_unconnected("add middleware")
        self._registry.add_outgoing(middleware)
        return middleware

    def include(self, *sagas: Includable | WorkflowDefinition) -> None:
        """Run these sagas, workflows and workflow steps on this endpoint."""
        self._check_unconnected("include a saga")
        for saga in sagas:
            if isinstance(saga, WorkflowDefinition | Participant):
                if (definition := self._registry.workflows.add(saga)) is not None:
                    self._registry.add_saga(definition)
                continue
            if not isinstance(saga, Includable):
                advice = "Call its .build()." if isinstance(saga, SagaBuilder) else "Pass a Process, for one."
                raise ConfigurationError(f"bus.include takes a saga, not {saga!r}. {advice}")
            self._registry.add_saga(saga._definition)

    def command_sink(
        self,
        name: str,
        sink: Sink | BusSink,
        *,
        topics: Mapping[str, WorkerDefinition[Any]] | None = None,
        retry: RetryPolicy | None = None,
        timeout: timedelta = timedelta(seconds=30),
    ) -> None:
        """Hand the worker commands whose destination is `name` to an `async (command) -> Receipt` function.

        With `topics`, it is given only those whose topic leads to their worker there.
        """
        self._check_unconnected("add a sink")
        topics = None if topics is None else dict(topics)
        self._registry.sinks.add(name, Destination(sink, topics, retry, timeout))

    def resource(self, factory: Callable[[], AbstractAsyncContextManager[T]]) -> Resource[T]:
        """Have each worker open this before its first message, and close it after its last."""
        self._check_unconnected("add a resource")
        self._registry.resources.append(resource := Resource(factory))
        return resource

    def health_check(self, check: OwnCheck, /) -> OwnCheck:
        """Add an `async () -> Health` function to `health` and to `/ready`, under its own name."""
        self._check_unconnected("add a health check")
        self._checkup.add(check)
        return check

    # Connecting

    async def __aenter__(self) -> Self:
        """Connect and declare this endpoint's queue, without consuming from it."""
        if self._test_adapters is None:
            await self._outbox.prepare()
        await self._shared.enter()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._shared.leave()

    def blocking(self) -> BlockingSender:
        """`send` and `publish` for synchronous code. It needs no `async with`, and any thread may use it."""
        return self._blocking

    # Consuming

    @asynccontextmanager
    async def consuming(self) -> AsyncIterator[Self]:
        """Handle messages in the background. Leaving the block drains, for up to `shutdown_timeout`."""
        async with self._working():
            yield self

    async def run(self) -> NoReturn:
        """Handle messages until cancelled, then drain. Raises if intake dies."""
        async with self._working() as worker:
            raise await worker.failure()

    @property
    def ready(self) -> bool:
        """Whether it is consuming, and is not waiting for the broker or a store."""
        return bool(self._workers) and all(worker.ready for worker in self._workers)

    async def health(self, *, idle_after: timedelta = IDLE_AFTER) -> dict[str, Health]:
        """Run every check, by name. One that raises, or takes over five seconds, is unhealthy."""
        return await self._checkup.everything(check_duration("idle_after", idle_after))

    # For hosts and tools. The reference says which of these are public.

    @property
    def name(self) -> str:
        return self._registry.name

    @property
    def error_queue(self) -> str:
        return self._registry.error_queue

    @property
    def shutdown_timeout(self) -> timedelta:
        return self._registry.shutdown_timeout

    @property
    def transport(self) -> ITransport:
        return self._wiring.transport

    @property
    def store(self) -> ISagaStore:
        return self._wiring.store

    @property
    def message_types(self) -> Mapping[str, type]:
        """The classes that it handles or has routes for, by wire name."""
        return self._registry.message_types()

    @property
    def saga_stores(self) -> Mapping[str, ISagaStore]:
        """The store of each of its sagas, by data type."""
        stores = self._wiring.stores(self._registry)
        return {saga.data_type_in(self.name): stores[saga.name] for saga in self._registry.sagas}

    def configure(
        self,
        *,
        transport: ITransport | AppDatabase | str | None = None,
        store: ISagaStore | AppDatabase | str | None = None,
    ) -> None:
        """Replace the transport or the store that the constructor or the environment chose."""
        self._check_unconnected("configure it")
        self._blocking.close()
        self._wiring.choose(transport, store)

    def check(self) -> None:
        """Raise `ConfigurationError` if a registration or a setting is wrong. Connecting does this too."""
        self._adapters()

    def _adapters(self) -> Adapters:
        self._registry.check()
        return self._test_adapters or self._wiring.adapters(self._registry)

    def _find_outbox(self) -> tuple[IOutbox | None, IClock]:
        source = self._test_adapters or self._wiring
        return source.outbox, source.clock

    @contextmanager
    def _running_on(self, adapters: Adapters) -> Iterator[None]:
        self._check_unconnected("put it in a harness")
        self._blocking.close()
        self._test_adapters = adapters
        try:
            yield
        finally:
            self._blocking.close()
            self._test_adapters = None

    def _connect(self) -> AbstractAsyncContextManager[Session]:
        return connect(self._registry, self._adapters())

    @asynccontextmanager
    async def _working(self, *, jobs: bool = True) -> AsyncIterator[Worker]:
        self._checkup.meant_to_consume = True
        async with self, work(self._shared.get(), jobs=jobs) as worker:
            self._workers.append(worker)
            try:
                yield worker
            finally:
                self._workers.remove(worker)

    def _check_unconnected(self, action: str) -> None:
        if self._shared.in_use:
            raise UsageError(f"Bus {self.name!r} is connected, so it is too late to {action}. Do that first.")


def view_of(bus: Bus) -> BusView:
    registry = bus._registry
    return BusView(
        registry=registry,
        sagas=registry.sagas,
        orchestrators=registry.workflows.orchestrators,
        routes=registry.routes,
        schedules=registry.schedules,
        subscriptions=registry.subscriptions,
        limits=registry.limits,
        sent_types=registry.sent,
        has_outbox=bus._wiring.has_outbox,
        store_is_named=bus._wiring.store_is_named,
        clock=(bus._test_adapters or bus._wiring).clock,
        adapters=bus._adapters,
        session=bus._shared.get,
        workers=bus._workers,
        checkup=bus._checkup,
        tally=registry.tally,
        running_on=bus._running_on,
        working_without_jobs=lambda: bus._working(jobs=False),
    )
