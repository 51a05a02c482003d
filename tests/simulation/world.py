"""One run: traffic in a storm of faults, then a calm in which everything must come right."""

import itertools
import logging
from collections import Counter
from contextlib import contextmanager
from contextvars import Context
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial
from random import Random
from unittest.mock import patch

from servicebus.errors import BrokerUnavailableError, StoreUnavailableError
from servicebus.messages import headers as h
from servicebus.pipeline.poison import PoisonedMessage
from servicebus.pipeline.routing import Router
from servicebus.ports.clock import to_millis
from servicebus.stores import InMemorySagaStore
from servicebus.telemetry.metrics import DROPPED
from servicebus.telemetry.recorder import Telemetry
from servicebus.transports.memory import InMemoryTransport
from tests.simulation.broker import Broker
from tests.simulation.histories import Histories
from tests.simulation.ledger import Check, Ledger
from tests.simulation.loop import PROCESS, VirtualLoop, at_once
from tests.simulation.network import Network
from tests.simulation.processes import WorkerProcess
from tests.simulation.settings import Settings
from tests.simulation.workloads import WORKLOADS

_LONGEST_CALM = 600
_LONGEST_SILENCE = 60
"""Beyond retention. No lease, freeze or sweep takes this long, so nothing more is coming."""
_LOOK_EVERY = 5
_ERRORS = "errors"
_WORTH_A_RETRY = ("WorkerCrashError", "UnhandledMessageError", "MessageRefusedError")


@dataclass
class Result:
    workload: str
    seed: int
    fixed: dict
    settings: Settings
    violations: list
    reached: Counter
    trace: list

    def story(self):
        return [f"{moment:11.6f}  {situation}  {detail}" for moment, situation, detail in self.trace]

    def report(self):
        check, detail = self.violations[0]
        advice = _replay_advice(self.workload, self.seed, self.fixed)
        return f'Seed {self.seed} broke "{check}": {detail}\n{self.settings}\n{advice}'


def _replay_advice(workload, seed, fixed):
    settings = "".join(f" --set {name}={value}" for name, value in fixed.items())
    return f'Replay it: make simulate ARGS="--workload {workload} --seed {seed}{settings} --trace"'


def simulate(workload, seed, **fixed):
    """`fixed` overrides settings that the seed would pick."""
    random = Random(seed)
    settings = replace(WORKLOADS[workload].suited(Settings.drawn(random)), **fixed)
    with VirtualLoop() as loop:
        world = World(loop, random, settings, WORKLOADS[workload])
        ledger = world.ledger
        with _tuned(settings), _errors_told_to(ledger), _drops_told_to(ledger):
            try:
                world.run()
            except BaseException as error:
                # Also for a run that hangs, and is ended by Ctrl-C or the test's time limit.
                error.add_note(_replay_advice(workload, seed, fixed))
                raise
            else:
                seen = ledger.violations[:], ledger.reached.copy(), ledger.trace[:]
            finally:
                world.end()
    return Result(workload, seed, fixed, settings, *seen)


class World:
    def __init__(self, loop, random, settings, workload):
        self.loop, self.random, self.settings = loop, random, settings
        self.stormy, self.over = True, False
        self.processes = []
        self.ledger = Ledger(loop, settings.keep_completed)
        self.store = InMemorySagaStore()
        self.histories = Histories(self)
        self.broker = Broker(self, InMemoryTransport(clock=loop))
        self.to_store = Network(self, "store", StoreUnavailableError)
        self.to_broker = Network(self, "broker", BrokerUnavailableError)
        self.workload = workload(self)
        self._late = itertools.count()
        self._router = Router("client", {}, (), {})

    def chance(self, of):
        """Whether a fault strikes. None does in the calm."""
        return self.stormy and self.random.random() < of

    def run(self):
        random, settings, ledger = self.random, self.settings, self.ledger
        for bus, workers in self.workload.buses():
            subscriptions = sorted(bus._registry.subscriptions())
            at_once(
                self.broker.connection.declare(bus.name, subscriptions=subscriptions, error_queue=_ERRORS)
            )
            for _ in range(workers):
                WorkerProcess(self, bus._registry)
        for moment, queue, message_id, message in self.workload.traffic():
            self.loop.outside(moment, self.send, queue, message_id, message)
        for _ in range(settings.outages):
            network, seconds = random.choice([self.to_store, self.to_broker]), random.choice([0.5, 4, 40])
            self.loop.outside(random.uniform(0, settings.traffic_seconds), self._cut, network, seconds)
        storm = settings.traffic_seconds + random.choice([5, 40])
        while self.loop.time() < storm + _LONGEST_CALM and not ledger.violations:
            self.loop.run_for(_LOOK_EVERY)
            self.stormy = self.loop.time() < storm
            if not self.stormy:
                at_once(self._empty_poison_queue())
                self.workload.calm()
                if next(self._debts(), None) is None:
                    self.histories.check_all()
                    return
                if (
                    self.loop.time() - max(storm, ledger.trace[-1][0])
                    > _LONGEST_SILENCE + settings.keep_seconds
                ):
                    break
        if not ledger.violations:
            for check, detail in self._debts():
                ledger.require(False, check, detail)

    def race_expiry(self, key):
        """Perhaps reuse a key whose delete is on its way. Chance alone seldom hits that moment."""
        message_id = f"late{next(self._late)}"
        if not (self.chance(0.3) and (start := self.workload.reuse(key, message_id))):
            return False
        queue, message = start
        self.loop.outside(0, self.send, queue, message_id, message)
        return True

    def healthy_debts(self, troubled):
        """What must still happen to every saga but this one, its upkeep included."""
        yield from self.ledger.debts(but=troubled)
        if self.settings.four_methods:
            return
        for row in at_once(self.store.list_sagas(limit=10_000)):
            key, books = row.data["correlationId"], row.data.get("_saga", {})
            if key != troubled and books.get("effects"):
                yield Check.NOT_STRANDED, f"{key} still holds effects"
        for key, saga in self.ledger.sagas.items():
            due = not saga.open and self.loop.now() - saga.changed_at > self.settings.keep_completed
            if due and key != troubled:
                yield Check.NOT_STRANDED, f"{key} has completed and never expired"

    def end(self):
        self.over, self.stormy = True, False
        for process in self.processes:
            process.dead = True
            process.drop_connection()
            process.thaw()
        self.loop.unwind()

    def send(self, queue, message_id, message):
        self.ledger.note("message", f"{message_id} {message}")
        now = to_millis(self.loop.now())
        outgoing = self._router.compose(message, id=message_id, to=queue, headers=None, now=now)
        connection = self.broker.connection
        put = partial(connection.send, queue) if queue else partial(connection.publish, outgoing.type)
        self.broker.accept(put, outgoing.envelope())

    def _cut(self, network, seconds):
        network.cut(seconds)
        if network is self.to_broker:
            for process in self.processes:
                process.drop_connection()

    async def _empty_poison_queue(self):
        """As an operator would: retry what only met too many crashes, too much old code or a full queue."""
        connection = self.broker.connection
        async with connection.browse(_ERRORS) as deliveries:
            async for delivery in deliveries:
                parked = PoisonedMessage(delivery.envelope)
                self.workload.parked(parked)
                if parked.error_type.endswith(_WORTH_A_RETRY):
                    self.ledger.note("parked and retried", parked.message_id)
                    fresh = parked.envelope.with_headers({}, without=h.COUNTS | h.FAILURE)
                    await connection.send(parked.queue, fresh)
                elif "that this reply is for is gone" in parked.reason:
                    # If its saga still waits for it, that stays a debt.
                    self.ledger.note("reply parked after expiry", parked.message_id)
                else:
                    detail = f"{parked.message_id} was parked: {parked.reason}"
                    self.ledger.require(self.workload.excuses(parked), Check.NO_ERRORS, detail)
                delivery.ack()

    def _debts(self):
        yield from self.ledger.debts()
        yield from self.workload.debts()
        transport = self.broker.transport
        if transport.busy() or transport.next_due() is not None:
            yield Check.NOT_STRANDED, "the queues are not empty"
        if any(process.frozen for process in self.processes):
            yield Check.NOT_STRANDED, "a worker is still frozen"
        # The row of a cancelled timeout may stay until it is due, which for some is after the run.
        horizon = self.loop.now() + timedelta(seconds=2 * _LONGEST_CALM)
        if timeouts := [id for id, row in self.store.timeouts._timeouts.items() if row.due_at < horizon]:
            yield Check.NOT_STRANDED, f"the store still has the timeouts {timeouts}"
        # Four methods cannot find a record, so there a sent effect may stay until the next save.
        if self.settings.four_methods:
            return
        if effects := at_once(self.store.backlog()).effects:
            yield Check.NOT_STRANDED, f"records still hold {effects} effects"
        for key, saga in self.ledger.sagas.items():
            if not saga.open:
                yield Check.NOT_STRANDED, f"{key} has completed and never expired"


@contextmanager
def _tuned(settings):
    """Side rows come sooner, and sweeps oftener, so they meet more traffic. Idle polls only cost time."""
    sweeps = {"CLEAR_SECONDS": 3, "SWEEP_SECONDS": 3, "RETENTION_SECONDS": (1.5, 3)}
    with (
        patch("servicebus.engine.commit.INLINE_MARKS", settings.inline_marks),
        patch("servicebus.formats.record._INLINE_ENTRIES", settings.inline_entries),
        patch.multiple("servicebus.processes.scatter", _PAGE_ITEMS=3, _PAGES_IN_A_BATCH=1),
        patch.multiple("servicebus.endpoint.assembly", **sweeps),
        patch("servicebus.timers.kinds.TimerKind.poll_seconds", 1.5),
        patch("servicebus.timers.timeouts.Timeouts.poll_seconds", 1.5),
        patch("servicebus.endpoint.session.Context", _empty_context),
    ):
        yield


def _empty_context():
    """Still of the same process, so that a direct call dies and freezes with it."""
    context = Context()
    context.run(PROCESS.set, PROCESS.get())
    return context


def _drops_told_to(ledger):
    count = Telemetry.count

    def counting(telemetry, counter, *labels, **amount):
        if counter is DROPPED:
            ledger.drop_counted(labels[-1])
        count(telemetry, counter, *labels, **amount)

    return patch.object(Telemetry, "count", counting)


@contextmanager
def _errors_told_to(ledger):
    """The engine logs and survives its own errors, so the log is where they show."""

    class Listener(logging.Handler):
        def emit(self, record):
            text = record.getMessage()
            ledger.require("poison queue" in text, Check.NO_ERRORS, f"{text}: {record.exc_info}")

    logger = logging.getLogger("servicebus")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with patch.multiple(logger, handlers=[Listener()], propagate=False):
            yield
    finally:
        logger.setLevel(level)
