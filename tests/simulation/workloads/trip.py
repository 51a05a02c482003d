"""Sagas of `define_saga`: undo handlers, delayed messages, a child, and signals from another endpoint."""

from dataclasses import dataclass, field
from datetime import timedelta
from types import SimpleNamespace

from servicebus import SagaNotFoundError, UsageError
from servicebus.dsl import (
    ChildEnded,
    compensate,
    complete,
    define_saga,
    define_signal,
    publish,
    schedule,
    send,
    spawn,
)
from servicebus.endpoint.calls import Calls
from servicebus.engine.replay import replay
from tests.simulation.ledger import Check, Run
from tests.simulation.loop import PROCESS
from tests.simulation.workloads.base import Workload


@dataclass
class Book:
    """Starts the saga if need be, and is given to one that has ended, so it is never skipped."""

    key: str
    remind_in: float | None = None
    spawns: bool = False
    ends: str | None = None


@dataclass
class Unbook:
    label: str
    raises: bool = False


@dataclass
class Booked:
    stamp: str


@dataclass
class Reminder:
    stamp: str


@dataclass
class Board:
    stamp: str
    about: str


@dataclass
class Poke:
    """Has a plain handler send the signal."""

    key: str


@dataclass
class Nudge:
    id: str


@dataclass
class TripState:
    history: list[int] = field(default_factory=list)
    heard: dict[str, int] = field(default_factory=dict)
    """The first run of each child that has reported."""


NUDGE = define_signal("nudge", Nudge)


class Trip(Workload):
    situations = frozenset(
        {
            "handler failure",
            "compensation",
            "undo handler failure",
            "delayed message sent",
            "delayed message dropped",
            "reply applied",
            "signal applied",
            "signal repeated",
            "started after expiry",
            "replayed",
        }
    )

    def buses(self):
        self._recorded = self._run = None
        self._leg = self._define("Leg").on(Board, self.board).build()
        self._trip = (
            self._define("Trip")
            .correlate("key")
            .on(Book, self.book, after_complete=True)
            .on(ChildEnded, self.landed)
            .compensate(Unbook, self.unbook)
            .on_signal(NUDGE, self.nudged)
            .build()
        )
        travel, front = self.bus("travel"), self.bus("front")
        travel.include(self._trip, self._leg)
        front.include(self._trip)
        front.handler(self.poke)
        front.handler(self.remind)
        return [(travel, self.settings.workers), (front, 1)]

    def traffic(self):
        random = self.world.random
        for burst in range(16):
            key = f"k{random.randrange(self.settings.keys)}"
            moment = random.uniform(0, self.settings.traffic_seconds)
            for place in range(random.randint(1, 4)):
                moment += random.choice([0, 0, random.random() / 4])
                message_id = f"m{burst}.{place}"
                if random.random() < 0.25:
                    yield moment, "front", message_id, Poke(key)
                else:
                    queue, message = self.reuse(key, message_id)
                    yield moment, queue, message_id, message

    def reuse(self, key, message_id):
        if not key.startswith("k"):
            return None
        random = self.world.random
        self.ledger.expect(key, f"Book {message_id}")
        ends = random.choices([None, "well", "undone", "badly"], [14, 2, 2, 1])[0]
        return "travel", Book(key, random.choice([None, None, 0.1, 2, 15]), random.random() < 0.2, ends)

    def excuses(self, parked):
        if "scheduled this message, and was then deleted" in parked.reason:
            return self.ledger.stored_anew_after_expiry(self.stamp_of(parked.envelope.body))
        return parked.error_type.endswith("CompensationError")

    async def replay(self, data_type, history):
        process = next(it for it in self.world.processes if it.session and it.name.startswith("travel"))
        storage = process.session.adapters.storages[data_type]
        self._recorded = iter(self.history_of(history[-1].after))
        try:
            return await replay(storage, history, process.session.sagas._runtime)
        finally:
            self._recorded = None
            self.ledger.note("replayed", history[-1].key)

    def book(self, saga, message, context):
        run, effects = self._begin(saga, f"Book {context.message_id}", context.now)
        if message.remind_in is not None:
            after = timedelta(seconds=message.remind_in)
            stamp = run.delays(f"reminder of {saga.id}", context.now + after)
            effects.append(schedule(send(Reminder(stamp), to="front"), after))
        if saga.status not in ("pending", "running"):
            return self._end(run, effects)
        if message.spawns:
            about = f"{saga.id} {run.input}"
            effects.append(spawn(self._leg, Board(run.sends(f"child of {saga.id}"), about)))
            run.awaits(f"ChildEnded {about}")
        run.completes = message.ends is not None
        if message.ends == "well":
            effects.append(complete())
        elif message.ends:
            effects += [compensate(Unbook("car")), compensate(Unbook("room", message.ends == "badly"))]
        return self._end(run, effects)

    def unbook(self, saga, message, context):
        if message.raises:
            self.ledger.note("undo handler failure", saga.key)
            raise LookupError("No such room.")
        self.ledger.note("compensation", saga.key)
        return [publish(Booked(self._run.sends(f"{message.label} of {saga.id}")))]

    def board(self, saga, message, context):
        run, effects = self._begin(saga, f"Board {message.about}", context.now, completes=True)
        return self._end(run, [*effects, complete([message.about, run.number])])

    def landed(self, saga, message, context):
        about, number = message.result
        # Once a child has expired, a repeat of its start is a new child, with an ending of its own.
        again = "" if saga.state.heard.setdefault(about, number) == number else f" by run {number}"
        return self._end(*self._begin(saga, f"ChildEnded {about}{again}", context.now))

    def nudged(self, saga, nudge):
        return self._end(*self._begin(saga, f"Nudge {nudge.id}", self.world.loop.now()))

    async def poke(self, message: Poke, context):
        self.ledger.handled()
        bus, id = Calls(), context.message_id
        bus._shared = SimpleNamespace(get=lambda: PROCESS.get().session)
        try:
            fresh = await bus.signal(self._trip, message.key, NUDGE, Nudge(id), idempotency_key=id)
        except (SagaNotFoundError, UsageError):  # It has not started, or has ended.
            return
        self.ledger.note("signal applied" if fresh else "signal repeated", id)
        saved = self.ledger.ever_applied(message.key, f"Nudge {id}")
        self.ledger.require(saved, Check.ACKNOWLEDGED, f"the signal {id} returned unsaved")

    async def remind(self, message: Reminder, context):
        """The ledger has seen it arrive."""
        self.ledger.handled()

    def _define(self, name):
        return define_saga(name, data_type=name).state(TripState()).retention(self.settings.keep_completed)

    def _begin(self, saga, input, now, **flags):
        if self._recorded is not None:
            run = Run(next(self._recorded), saga.key, input, now)
        else:
            run = self.ledger.begin(saga.key, input, now, starts=saga.status == "pending", **flags)
            if run.starts and self.ledger.ever_applied(saga.key, input):
                self.ledger.note("started after expiry", saga.id)
        self._run = run
        saga.state.history.append(run.number)
        # With the instance's id, since a saga that starts after expiry sends under ids of its own.
        return run, [publish(Booked(run.sends(f"change of {saga.id}")))]

    def _end(self, run, effects):
        if self._recorded is None:
            self.finish_or_fail(run)
        return effects
