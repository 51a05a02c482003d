"""Putting a worker's machinery together from what is registered: its pipeline, its pumps and its jobs."""

import asyncio
from collections.abc import Iterator, Sequence
from functools import partial

from servicebus.dsl.commands.timer import CommandInbox, WorkerCommands
from servicebus.endpoint import stalls
from servicebus.endpoint.jobs import BackgroundJob
from servicebus.endpoint.moves import Moves
from servicebus.endpoint.search import index_jobs
from servicebus.endpoint.session import Session
from servicebus.endpoint.takeover.queued import NodeTimeoutInbox
from servicebus.endpoint.watchdog import ROUND_SECONDS, Watchdog
from servicebus.engine.inbox import SagaInbox
from servicebus.engine.links import LinkInbox
from servicebus.formats.timers import PREFIXES, outbox_queue, timer_queue
from servicebus.messages import headers as h
from servicebus.patterns.audit import audit
from servicebus.patterns.slips import follow_slip
from servicebus.patterns.streams import StreamReceiver
from servicebus.pipeline.incoming import IHandler
from servicebus.pipeline.plain import PlainHandler
from servicebus.pipeline.receiver import Receiver
from servicebus.pipeline.review import Reviewer
from servicebus.pipeline.runtime import Runtime
from servicebus.pipeline.steps import Pipeline, only_with
from servicebus.ports.store import ITimeoutForecast, ITimeoutStore
from servicebus.ports.transport import IWakingConnection
from servicebus.telemetry import metrics, probes
from servicebus.telemetry.recorder import GAUGE_SECONDS
from servicebus.timers.clock import COMPARE_SECONDS, CheckedClock
from servicebus.timers.kinds import TimerKind
from servicebus.timers.outbox import OutboxRows
from servicebus.timers.pump import Pump
from servicebus.timers.timeouts import Timeouts, restore_recurring

CLEAR_SECONDS = 1.0
SWEEP_SECONDS = 10.0
RETENTION_SECONDS = (0.1, 30.0)


def build_handlers(session: Session, runtime: Runtime) -> list[IHandler]:
    registry, runners = session.registry, session.sagas.runners.values()
    steps = [(step, runner) for runner in runners for step in runner.storage.definition.steps]
    return [
        *(SagaInbox(step, runner, runtime) for step, runner in steps),
        *(LinkInbox(runner.storage, runtime.retry) for runner in runners),
        *(CommandInbox(store, runtime) for store in _stores_with("command", session)[:1]),
        *(PlainHandler(registration, runtime) for registration in registry.handlers),
        *(NodeTimeoutInbox(step, runner, runtime) for step, runner in steps if step.kind == "timeout"),
    ]


def build_pipeline(session: Session, runtime: Runtime, moves: Moves) -> Pipeline:
    registry, handlers = session.registry, build_handlers(session, runtime)
    handled = {handler.codec.name for handler in handlers}
    streams = StreamReceiver(registry.streams, handled, runtime, registry.concurrency)
    chunks = streams.take_chunks if registry.streams else only_with(h.STREAM_ID, streams.take_chunks)
    around_run = [only_with(h.ROUTING_SLIP, partial(follow_slip, runtime))]
    if registry.audit_queue is not None:
        around_run.insert(0, partial(audit, runtime, registry.audit_queue))
    stores = {
        it.data_type: it.timeouts for it in session.adapters.storages.values() if it.timeouts is not None
    }
    recurring = only_with(h.RECURRENCE, partial(restore_recurring, runtime, stores))
    before_match = [chunks, recurring, *moves.steps()]
    pipeline = Pipeline(runtime, handlers, registry.message_types(), before_match, around_run)
    pipeline.failure_observers.append(moves.hear)
    return pipeline


def build_pumps(session: Session, runtime: Runtime, receiver: Receiver) -> list[Pump]:
    kinds = {(id(kind.store), kind.queue): kind for kind in _timer_kinds(session, runtime, receiver)}
    return [Pump(kind, runtime.sender, runtime.clock) for kind in kinds.values()]


def _timer_kinds(session: Session, runtime: Runtime, receiver: Receiver) -> Iterator[TimerKind]:
    registry, adapters = session.registry, session.adapters
    sagas = {storage.data_type: storage for storage in adapters.storages.values()}
    for storage in sagas.values():
        if storage.timeouts is not None:
            yield from storage.definition.style.timers(storage.timeouts, sagas, runtime)
    for store in _stores_with("command", session):
        yield WorkerCommands(store, registry.sinks, runtime)
    if adapters.outbox is not None:
        yield OutboxRows(adapters.outbox.timeouts, runtime)
    assert runtime.admission is not None
    loaders = {data_type: storage.load for data_type, storage in sagas.items()}
    for store in _stores_with("timeout", session):
        yield Timeouts(store, runtime, receiver, runtime.admission.timeout_slots.most, loaders)


def _stores_with(kind: str, session: Session) -> list[ITimeoutStore]:
    storages = session.adapters.storages.values()
    stores = {id(it.timeouts): it.timeouts for it in storages if kind in it.definition.timer_effects}
    return [store for store in stores.values() if store is not None]


def build_jobs(session: Session, pumps: Sequence[Pump]) -> Iterator[BackgroundJob]:
    for pump in pumps:
        job = BackgroundJob(
            pump.kind.queue, pump.poll, pump.kind.poll_seconds, next_in=pump.seconds_to_next_poll
        )
        if isinstance(pump.kind, OutboxRows) and isinstance(session.connection, IWakingConnection):
            job.news = asyncio.Event()
            session.connection._wake_for(pump.kind.queue, job.news.set)
        yield job
    for runner in session.sagas.runners.values():
        yield BackgroundJob("clearing", runner.sweeper.clear_confirmed, CLEAR_SECONDS)
        yield BackgroundJob("sweeper", runner.sweeper.send_stranded, SWEEP_SECONDS)
        yield BackgroundJob("retention", runner.retention.sweep_page, *RETENTION_SECONDS)
    yield from index_jobs(session.adapters)
    if isinstance(clock := session.adapters.clock, CheckedClock):
        yield BackgroundJob("clock", clock.compare, COMPARE_SECONDS)
    if session.telemetry.exports_metrics:
        yield BackgroundJob("gauges", session.telemetry.export_gauges, GAUGE_SECONDS)


def build_watchdog(
    session: Session, receiver: Receiver, reviewer: Reviewer, pumps: Sequence[Pump], jobs: list[BackgroundJob]
) -> Watchdog:
    """It watches the `jobs` too, and adds its own to them."""
    runtime = session.runtime
    watchdog, put_back = Watchdog(session.telemetry), stalls.PutBack(runtime.endpoint)
    old_work = stalls.OldWork(receiver.in_hand, session.registry.message_types())
    receiver.pipeline.failure_observers.append(put_back.hear)
    queues = [stalls.OverdueRows(it.kind.queue, it.waiting_since, runtime.clock, taken=True) for it in pumps]
    for store, queue in _without_a_pump(session, pumps):
        queues.append(stalls.OverdueRows(queue, partial(store.next_due, queue), runtime.clock, taken=False))
    jobs += [BackgroundJob(f"overdue:{rows.queue}", rows.read, stalls.READ_ROWS_SECONDS) for rows in queues]
    watchdog.sources += [reviewer.stalls, old_work.stalls, put_back.stalls]
    watchdog.sources += [*(rows.stalls for rows in queues), *(job.stalls for job in jobs)]
    jobs.append(BackgroundJob("watchdog", watchdog.look, ROUND_SECONDS))
    return watchdog


def _without_a_pump(session: Session, pumps: Sequence[Pump]) -> Iterator[tuple[ITimeoutForecast, str]]:
    """The timer queues that only earlier code can have left rows in."""
    endpoint, pumped = session.registry.name, {(id(pump.kind.store), pump.kind.queue) for pump in pumps}
    queues = [timer_queue(kind, endpoint) for kind in PREFIXES]
    if session.adapters.outbox is None:
        queues.append(outbox_queue(endpoint))
    for store in _forecasts(session):
        yield from ((store, queue) for queue in queues if (id(store), queue) not in pumped)


def _forecasts(session: Session) -> list[ITimeoutForecast]:
    stores: list[object] = [it.timeouts for it in session.adapters.storages.values()]
    return list({id(store): store for store in stores if isinstance(store, ITimeoutForecast)}.values())


def start_metrics(session: Session, pumps: Sequence[Pump]) -> None:
    """Start the counters at zero, so that an alert sees the first event, and say how to read the gauges."""
    telemetry, adapters, clock = session.telemetry, session.adapters, session.adapters.clock
    telemetry.reset()
    for counter in (metrics.POISONED, metrics.PUT_OFF):
        telemetry.count(counter, telemetry.endpoint, amount=0)
    for storage in adapters.storages.values():
        store, data_type, style = storage.store, storage.data_type, storage.definition.style
        for counter in (metrics.CONFLICTS, metrics.DUPLICATES):
            telemetry.count(counter, data_type, amount=0)
        probes.watch_effects(telemetry, store, data_type, clock)
        probes.watch_open(telemetry, store, data_type, style.open_statuses)
        telemetry.watch(partial(style.read_gauges, store, data_type, clock))
    for pump in pumps:
        if pump.kind.age_is_a_gauge:
            probes.watch_timer_queue(telemetry, pump.kind.queue, pump.waiting_since, clock)
    if adapters.outbox is not None:
        queue = outbox_queue(telemetry.endpoint)
        probes.watch_backlog(telemetry, queue, partial(adapters.outbox.backlog, queue), clock)
    for forecast, queue in _without_a_pump(session, pumps):
        if queue in (timer_queue("delayed", telemetry.endpoint), outbox_queue(telemetry.endpoint)):
            probes.watch_timer_queue(telemetry, queue, partial(forecast.next_due, queue), clock)
    probes.watch_timeouts(telemetry, _forecasts(session), clock)
