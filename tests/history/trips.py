"""A pure saga that does as each message says, and ways to look into its store."""

from collections import Counter
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from servicebus.dsl import compensate, complete, define_saga, define_signal, fail, publish, schedule, send
from servicebus.telemetry.metrics import RETENTION_DROPS

DAY = timedelta(days=1)
MOMENT = timedelta(milliseconds=1)
NUDGE = define_signal("nudge")


@dataclass
class Step:
    key: str
    note: str = ""
    ends: str | None = None
    undos: int = 0
    timers: list[int] = field(default_factory=list)
    """In days."""
    timer_key: str | None = None


@dataclass
class Undo:
    note: str


@dataclass
class Stepped:
    count: int


@dataclass
class Ring:
    day: int


@dataclass
class Trip:
    count: int = 0
    note: str = ""
    at: datetime | None = None


def stepped(saga, message, context):
    saga.state = Trip(saga.state.count + 1, message.note, context.now)
    rings = [send(Ring(day), idempotency_key=message.timer_key) for day in message.timers]
    return [
        publish(Stepped(saga.state.count)),
        *(schedule(ring, ring.message.day * DAY) for ring in rings),
        *(compensate(Undo(f"{number}{message.note}")) for number in range(message.undos)),
        *{None: [], "completed": [complete()], "failed": [fail("no")]}[message.ends],
    ]


def undone(saga, message, context):
    saga.state.note = message.note


def nudged(saga, _):
    saga.state.count += 100


def rang(saga, message, context):
    saga.state["days"].append(message.day)


def trips(handler=stepped, name="Trip", **options):
    builder = define_saga(name, **options).state(Trip()).correlate("key")
    return builder.on(Step, handler).compensate(Undo, undone).on_signal(NUDGE, nudged)


bell = define_saga("Bell").state({"days": []}).on(Ring, rang).build()


async def rows_in(store):
    """How many of each data type, but for retention's own notes."""
    types = [row.key.data_type for row in await store.list_sagas(limit=1000)]
    return Counter(name for name in types if not name.startswith("servicebus:retention:"))


def drops_of(bus):
    return sum(it.values[0] for it in bus._registry.tally.counts() if it.metric is RETENTION_DROPS)


def retention_of(harness):
    return next(iter(harness._workers[0].session.sagas.runners.values())).retention
