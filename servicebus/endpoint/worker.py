"""An endpoint that is consuming: how it starts, and how it stops."""

import asyncio
import contextvars
from collections.abc import AsyncIterator
from concurrent.futures import Executor
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

from servicebus.endpoint import assembly, resources
from servicebus.endpoint.django_connections import HandlerThreads, SharedConnections
from servicebus.endpoint.former import FormerEndpoints
from servicebus.endpoint.heartbeat import Heartbeat
from servicebus.endpoint.holds import Holds
from servicebus.endpoint.intake import Intake
from servicebus.endpoint.jobs import BackgroundJob
from servicebus.endpoint.moves import Moves
from servicebus.endpoint.note_writer import NoteWriter
from servicebus.endpoint.session import Session
from servicebus.errors import UnavailableError
from servicebus.logs import get_logger
from servicebus.pipeline.admission import Admission
from servicebus.pipeline.receiver import Receiver
from servicebus.pipeline.review import Reviewer
from servicebus.pipeline.suspects import Suspects
from servicebus.ports.diagnostics import IWorkerCheck
from servicebus.ports.store import ITransactions
from servicebus.telemetry.contexts import django_is_set_up
from servicebus.timers.clock import clock_is_right
from servicebus.timers.schedules.keeper import ScheduleKeeper

log = get_logger(__name__)

_LAST_WRITES_SECONDS = 2.0
_STOP_INTAKE_SECONDS = 0.5
# In this time a busy saga with a quick handler finishes what it has in hand, and so keeps its order.
_GRACE_SECONDS = 0.25
_LARGEST_PREFETCH = 65_535  # AMQP has 16 bits for it.


class Worker:
    def __init__(self, session: Session, threads: Executor, admission: Admission) -> None:
        """Handlers will run in copies of the current context, so the resources must be open in it."""
        self.session = session
        context = contextvars.copy_context()
        middleware = session.runtime.middleware
        if session.adapters.time_passes and django_is_set_up():
            middleware = (SharedConnections(), *middleware)
        self.runtime = replace(
            session.runtime, threads=threads, context=context, admission=admission, middleware=middleware
        )
        moves = Moves(session)
        self.receiver = Receiver(self.runtime, assembly.build_pipeline(session, self.runtime, moves))
        self._runners = session.sagas.runners.values()
        self._admission = admission
        prefetch = min(admission.slots.most, _LARGEST_PREFETCH)
        self._intake = Intake(session.connection, session.registry.name, self.receiver, prefetch)
        admission.lanes += [partial(runner.lanes_of, self.runtime) for runner in self._runners]
        handlers = self.receiver.pipeline.handler_count + len(session.registry.streams)
        self.reviewer = Reviewer(admission, lambda: len(self.receiver.in_hand), handlers=handlers)
        self._pumps = assembly.build_pumps(session, self.runtime, self.receiver)
        self.schedules: ScheduleKeeper | None = None
        self.holds: Holds | None = None
        if (shared := session.adapters.shared) is not None:
            self.schedules = ScheduleKeeper(shared, session.registry.schedules, self.runtime)
            self.holds = Holds(session, shared, self.runtime, self.receiver, self._intake)
            self._pumps += [self.schedules.pump] if session.registry.schedules else []
        assembly.start_metrics(session, self._pumps)
        self.jobs = [*moves.jobs(self._pumps), *assembly.build_jobs(session, self._pumps)]
        if self.schedules is not None and self.holds is not None:
            # It is first, so that a harness finds the timers that it sets in the same round.
            keeper = BackgroundJob("schedules", self.schedules.look, self.schedules.round_seconds)
            self.jobs = [keeper, *self.jobs, *self.holds.jobs()]
            self.schedules.start_metrics()
            session.telemetry.watch(self.holds.gauges)
        self._notes = None if shared is None else NoteWriter(session, shared)
        self.jobs += [] if self._notes is None else [self._notes.job]
        former = FormerEndpoints(session)
        self.jobs += former.jobs()
        watched = [*self._pumps, self.holds.pump] if self.holds and session.registry.limits() else self._pumps
        self.watchdog = assembly.build_watchdog(session, self.receiver, self.reviewer, watched, self.jobs)
        self.watchdog.sources += [] if self.schedules is None else [self.schedules.stalls]
        self.watchdog.sources.append(former.stalls)
        self._background: list[asyncio.Task[None]] = []
        self._stopping = False

    @property
    def busy(self) -> bool:
        return self.receiver.busy or bool(self._timers_in_hand())

    @property
    def ready(self) -> bool:
        return self.consuming and not self.session.outages.ongoing

    @property
    def consuming(self) -> bool:
        ended = self._stopping or self.receiver.broken.done()
        return not ended and self._intake.active

    async def start(self, stack: AsyncExitStack, *, jobs: bool) -> None:
        session = self.session
        stack.callback(self.watchdog.stop)
        for runner, pump in product(self._runners, self._pumps):
            runner.outbox.on_scheduled.add(pump.expect)
            stack.callback(runner.outbox.on_scheduled.discard, pump.expect)
        stack.push_async_callback(self._intake.close)
        # It ends after the drain, so that its last beat has all the counts.
        beating = await stack.enter_async_context(AsyncExitStack())
        try:
            await self.follow_pauses()
        finally:
            stack.push_async_callback(self._stop)
        if jobs:
            self._background = [
                asyncio.create_task(job.repeat(session.adapters.clock, session.outages), name=job.name)
                for job in self.jobs
            ]
            self._background.append(asyncio.create_task(self.reviewer.repeat(), name="review"))
            if (store := session.adapters.seen_by_others) is not None:
                heartbeat = Heartbeat(session, store, self.watchdog, self.receiver.in_hand)
                await beating.enter_async_context(heartbeat.beating())

    async def failure(self) -> BaseException:
        """Wait until intake has ended for good, and give the reason."""
        ends = [self._intake.failure, self.receiver.broken]
        done, _ = await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
        return done.pop().result()

    async def follow_pauses(self) -> None:
        await (self._intake.open() if self.holds is None else self.holds.follow_pauses())

    async def finish(self) -> None:
        """Wait until nothing is in hand."""
        while self.busy:
            await self.receiver.finish()
            if tasks := self._timers_in_hand():
                await asyncio.wait(tasks)

    def _timers_in_hand(self) -> list[asyncio.Task[Any]]:
        pumps = self._pumps if self.holds is None else [*self._pumps, self.holds.pump]
        return [task for pump in pumps for task in pump.tasks]

    async def _stop(self) -> None:
        self._stopping = True
        self._admission.stop()
        for task in self._background:
            task.cancel()
        intake = asyncio.create_task(self._intake.stop())
        closing = asyncio.create_task(self._close_admission(intake))
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(self.session.registry.shutdown_timeout.total_seconds()):
                    await asyncio.shield(intake)
                    await self.finish()
        finally:
            closing.cancel()
            try:
                await self._cut_short(intake)
            finally:
                intake.cancel()
        # The sweeper would get to these too, but by sending them again.
        with suppress(TimeoutError, UnavailableError):
            async with asyncio.timeout(_LAST_WRITES_SECONDS):
                await self.finish()
                if self._admission.permits is not None:
                    await self._admission.permits.flush()
                for runner in self._runners:
                    await runner.sweeper.clear_confirmed(older_than_ms=0)
                if self._notes is not None:
                    await self._notes.flush()
        for task in self._timers_in_hand():
            task.cancel()
        if self._admission.permits is not None:
            self._admission.permits.close()

    async def _close_admission(self, intake: asyncio.Task[None]) -> None:
        await asyncio.sleep(_GRACE_SECONDS)
        # Until intake has stopped, what is put back would only come here again.
        await asyncio.wait([intake], timeout=_STOP_INTAKE_SECONDS)
        self._admission.close()

    async def _cut_short(self, intake: asyncio.Task[None]) -> None:
        abandoned = self.receiver.abandon()
        for runner in self._runners:
            runner.abandon(self.runtime)
        if abandoned:
            log.warning("Returning unfinished messages to the queue", count=len(abandoned))
            # Until intake has stopped, each message handed back draws another, which would count as crashed.
            await asyncio.wait([intake], timeout=_STOP_INTAKE_SECONDS)
            await self.receiver.hand_back(abandoned)


@asynccontextmanager
async def work(session: Session, *, jobs: bool = True) -> AsyncIterator[Worker]:
    """Consume until the block ends, then drain. Without `jobs`, the caller runs `Worker.jobs` itself."""
    registry, adapters = session.registry, session.adapters
    await session.open_stores()
    await session.declare_for_worker()
    for adapter in (session.connection, *adapters.openable):
        if isinstance(adapter, IWorkerCheck):
            await adapter._check_for_worker(registry.name)
    await clock_is_right(adapters.clock)
    for storage in adapters.storages.values():
        await storage.definition.style.check_stored_sagas(storage.store, storage.data_type)
        if isinstance(transactions := storage.transactions or storage.blocking_transactions, ITransactions):
            await transactions.check_transactions()
        if storage.deletes_on_completion:
            log.warning(
                "Completed sagas are deleted at once, so a repeated message can start one again and reusing "
                "keys is unsafe. Set keep_completed to prevent it.",
                saga=storage.data_type,
            )
    async with AsyncExitStack() as stack:
        values = await resources.open_all(registry.resources, adapters.stand_ins, stack)
        stack.enter_context(session.sagas.borrowing(values))
        suspects = Suspects(registry.name, session.sender, registry.concurrency)
        admission = Admission(suspects, registry.concurrency, 1 if adapters.thread else registry.threads)
        threads = adapters.thread or HandlerThreads(admission.threads.most, f"servicebus-{registry.name}")
        stack.callback(threads.shutdown, wait=False, cancel_futures=True)
        with resources.seeing(values):
            worker = Worker(session, threads, admission)
        await worker.start(stack, jobs=jobs)
        yield worker
