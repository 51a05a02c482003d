"""An endpoint that is consuming: how it starts, and how it stops."""

import asyncio
import contextvars
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from servicebus.dsl.commands.relaying import Commands
from servicebus.endpoint import resources
from servicebus.endpoint.chores import Chore
from servicebus.endpoint.outbox import line_of
from servicebus.endpoint.session import Session
from servicebus.engine.clocks import COMPARE_SECONDS, CheckedClock, clock_is_right
from servicebus.engine.delayed import DelayedMessages
from servicebus.engine.inbox import SagaInbox
from servicebus.engine.links import LinkInbox
from servicebus.engine.relay import Relay, send_stored
from servicebus.engine.runner import SagaRunner
from servicebus.engine.timeouts import LINES, TimeoutPoller
from servicebus.engine.upkeep import Upkeep
from servicebus.errors import UnavailableError
from servicebus.logs import get_logger
from servicebus.patterns.dispatch import PatternDispatcher
from servicebus.patterns.streams import StreamHandler, Streams
from servicebus.pipeline.crashes import suspects_queue
from servicebus.pipeline.incoming import IHandler
from servicebus.pipeline.plain import PlainHandler
from servicebus.pipeline.receiver import Receiver
from servicebus.ports.examination import IWorkerCheck
from servicebus.ports.transport import IConsumer, IDelivery
from servicebus.telemetry import metrics
from servicebus.telemetry.probes import watch_backlog, watch_line, watch_timeouts
from servicebus.telemetry.recorder import GAUGE_SECONDS

log = get_logger(__name__)

POLL_SECONDS = 0.1
RELAY_SECONDS = 0.2
CLEAR_SECONDS = 1.0
SWEEP_SECONDS = 10.0
RETENTION_SECONDS = (0.1, 30.0)
_LAST_WRITES_SECONDS = 2.0
_STOP_INTAKE_SECONDS = 0.5


class Worker:
    def __init__(self, session: Session, threads: ThreadPoolExecutor) -> None:
        registry, parts, telemetry = session.registry, session.parts, session.telemetry
        telemetry.reset()
        telemetry.count(metrics.POISONED, registry.name, amount=0)
        runtime = replace(session.new_runtime(threads), middleware=tuple(registry.incoming))
        self.session = session
        self.context = contextvars.copy_context()
        """In which its resources are open."""
        self.runners = [SagaRunner(storage, runtime) for storage in parts.storages.values()]
        handlers: list[IHandler] = [
            SagaInbox(step, runner, registry.retry)
            for runner in self.runners
            for step in runner.storage.definition.steps
        ]
        handlers += [LinkInbox(storage, registry.retry) for storage in parts.storages.values()]
        commands = Commands(registry.sinks, parts.storages.values(), runtime)
        handlers.append(commands)
        handlers += [PlainHandler(registration, runtime) for registration in registry.handlers]
        streams = Streams(most=registry.concurrency // 2)
        readers = [StreamHandler(registration, runtime, streams) for registration in registry.streams]
        dispatcher = PatternDispatcher(runtime, handlers, readers, registry.audit_queue)
        self.receiver = Receiver(runtime, dispatcher, registry.message_types())
        self._upkeep = [Upkeep(runner, parts.clock) for runner in self.runners]
        timeout_stores = {
            id(storage.timeouts): storage.timeouts
            for storage in parts.storages.values()
            if storage.timeouts is not None and storage.definition.has_timeouts
        }
        self._pollers = [
            TimeoutPoller(store, runtime, self.receiver.receive, registry.concurrency)
            for store in timeout_stores.values()
        ]
        for runner in self.runners:
            runner.outbox.on_scheduled = self._expect_timeout
            runner.watch_gauges()
        delayed = DelayedMessages(parts.storages.values(), runtime).carry_out
        delay_stores = {
            id(it.timeouts): it.timeouts for it in parts.storages.values() if it.definition.delays
        }
        self._relays = [
            Relay(store, LINES["delayed"] + registry.name, delayed, parts.clock, timed=True)
            for store in delay_stores.values()
            if store is not None
        ]
        for relay in self._relays:
            watch_line(telemetry, relay.line, relay.waiting_since, parts.clock)
        self._relays += commands.relays
        if parts.outbox is not None:
            line, send = line_of(registry.name), partial(send_stored, session.sender)
            self._relays.append(Relay(parts.outbox.timeouts, line, send, parts.clock))
            watch_backlog(telemetry, line, partial(parts.outbox.backlog, line), parts.clock)
        self.chores = [
            *(Chore(relay.line, relay.poll, RELAY_SECONDS) for relay in self._relays),
            *(Chore("timeouts", poller.poll, POLL_SECONDS) for poller in self._pollers),
            *(Chore("clearing", upkeep.clear_confirmed, CLEAR_SECONDS) for upkeep in self._upkeep),
            *(Chore("sweeper", upkeep.sweep, SWEEP_SECONDS) for upkeep in self._upkeep),
            *(Chore("retention", it.retention.sweep_page, *RETENTION_SECONDS) for it in self.runners),
        ]
        watch_timeouts(telemetry, timeout_stores.values(), parts.clock)
        if isinstance(parts.clock, CheckedClock):
            self.chores.append(Chore("clock", parts.clock.compare, COMPARE_SECONDS))
        if telemetry.exports_metrics:
            self.chores.append(Chore("gauges", telemetry.export_gauges, GAUGE_SECONDS))
        self._consumers: list[IConsumer] = []
        self._background: list[asyncio.Task[None]] = []
        self._stopping = False

    @property
    def ready(self) -> bool:
        return self.consuming and not self.session.outages.ongoing

    @property
    def consuming(self) -> bool:
        ended = self._stopping or self.receiver.broken.done()
        return not ended and all(consumer.active for consumer in self._consumers)

    async def start(self, stack: AsyncExitStack, *, chores: bool) -> None:
        session, registry = self.session, self.session.registry
        # Suspects first, so that after a crash they get to run before anything else can cause another.
        try:
            for queue, suspect in ((suspects_queue(registry.name), True), (registry.name, False)):
                prefetch = 1 if suspect else registry.concurrency
                consume = session.connection.consume(
                    queue, partial(self._receive, suspect), prefetch=prefetch
                )
                self._consumers.append(await stack.enter_async_context(consume))
        finally:
            stack.push_async_callback(self._stop)
        if chores:
            self._background = [
                asyncio.create_task(chore.repeat(session.parts.clock, session.outages), name=chore.name)
                for chore in self.chores
            ]

    async def failure(self) -> BaseException:
        """Wait until intake has ended for good, and give the reason."""
        watchers = [asyncio.ensure_future(consumer.failure()) for consumer in self._consumers]
        try:
            done, _ = await asyncio.wait(
                [*watchers, self.receiver.broken], return_when=asyncio.FIRST_COMPLETED
            )
            return done.pop().result()
        finally:
            for watcher in watchers:
                watcher.cancel()

    async def finish(self) -> None:
        """Wait until nothing is in hand."""
        await self.receiver.finish()
        if tasks := self._claimed_work():
            await asyncio.wait(tasks)

    def _claimed_work(self) -> list[asyncio.Task[Any]]:
        claimers: list[TimeoutPoller | Relay] = [*self._pollers, *self._relays]
        return [task for claimer in claimers for task in claimer.tasks]

    def _expect_timeout(self, due_at: int) -> None:
        for poller in self._pollers:
            poller.expect(due_at)

    def _receive(self, suspect: bool, delivery: IDelivery) -> None:
        self.receiver.receive(delivery, suspect=suspect)

    async def _stop(self) -> None:
        self._stopping = True
        for task in self._background:
            task.cancel()
        intake = asyncio.create_task(self._stop_intake())
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(self.session.registry.shutdown_timeout.total_seconds()):
                    await asyncio.shield(intake)
                    await self.finish()
        finally:
            try:
                await self._cut_short(intake)
            finally:
                intake.cancel()
        # The sweeper would get to these too, but by sending them again.
        with suppress(TimeoutError, UnavailableError):
            async with asyncio.timeout(_LAST_WRITES_SECONDS):
                await self.finish()
                for upkeep in self._upkeep:
                    await upkeep.clear_confirmed(older_than_ms=0)
        for task in self._claimed_work():
            task.cancel()

    async def _stop_intake(self) -> None:
        for consumer in self._consumers:
            with suppress(UnavailableError):
                await consumer.stop()

    async def _cut_short(self, intake: asyncio.Task[None]) -> None:
        abandoned = self.receiver.abandon()
        for runner in self.runners:
            runner.lanes.cancel()
        if abandoned:
            log.warning("Returning unfinished messages to the queue", count=len(abandoned))
            # Until intake has stopped, each message handed back draws another, which would count as crashed.
            await asyncio.wait([intake], timeout=_STOP_INTAKE_SECONDS)
            await self.receiver.hand_back(abandoned)


@asynccontextmanager
async def work(session: Session, *, chores: bool = True) -> AsyncIterator[Worker]:
    """Consume until the block ends, then drain. Without `chores`, the caller runs `Worker.chores` itself."""
    registry, parts = session.registry, session.parts
    await session.open_stores()
    await session.declare_for_worker()
    for adapter in (session.connection, *parts.openable):
        if isinstance(adapter, IWorkerCheck):
            await adapter._check_for_worker(registry.name)
    await clock_is_right(parts.clock)
    for storage in parts.storages.values():
        if storage.definition.check is not None:
            await storage.definition.check(storage)
        if storage.transactions is not None:
            await storage.transactions.check_transactions()
        if storage.deletes_on_completion:
            log.warning(
                "Completed sagas are deleted at once, so a repeated message can start one again and reusing "
                "keys is unsafe. Set keep_completed to prevent it.",
                saga=storage.data_type,
            )
    async with AsyncExitStack() as stack:
        values = await resources.open_all(registry.resources, parts.stand_ins, stack)
        threads = ThreadPoolExecutor(registry.threads, thread_name_prefix=f"servicebus-{registry.name}")
        stack.callback(threads.shutdown, wait=False, cancel_futures=True)
        with resources.seeing(values):
            worker = Worker(session, threads)
        await worker.start(stack, chores=chores)
        yield worker
