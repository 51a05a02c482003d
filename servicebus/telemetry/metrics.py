"""What can be measured. A style of saga declares its own metrics the same way, beside its code."""

from typing import Final, Literal

import msgspec

SECONDS: Final = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0)

DESTINATION: Final = "messaging.destination.name"
OPERATION: Final = "messaging.operation.name"
MESSAGE_TYPE: Final = "servicebus.message.type"
SAGA: Final = "servicebus.saga.type"
ERROR: Final = "error.type"


class Metric(msgspec.Struct, frozen=True, cache_hash=True):
    """Named as in OpenTelemetry. Never label one by a key or an id."""

    kind: Literal["counter", "histogram", "gauge"]
    """The gauges of several workers are never added up. The highest counts."""
    name: str
    unit: str
    description: str
    labels: tuple[str, ...] = ()
    buckets: tuple[float, ...] = ()
    """A histogram's upper bounds."""
    counter: "Metric | None" = None
    """Counts a histogram's observations, under the same labels, at no further cost."""


_PROCESSED = (DESTINATION, OPERATION, MESSAGE_TYPE, ERROR)
_SENT = (DESTINATION, OPERATION, ERROR)

PROCESSING: Final = Metric(
    "histogram",
    "messaging.process.duration",
    "s",
    "From a delivery until its handlers have run, their state is saved and their messages are out.",
    _PROCESSED,
    SECONDS,
    Metric("counter", "messaging.client.consumed.messages", "{message}", "Deliveries.", _PROCESSED),
)
SENDING: Final = Metric(
    "histogram",
    "messaging.client.operation.duration",
    "s",
    "From a send or a publish until the broker's confirm.",
    _SENT,
    SECONDS,
    Metric("counter", "messaging.client.sent.messages", "{message}", "Tries to send or publish.", _SENT),
)
RETRIES: Final = Metric(
    "counter", "servicebus.retries", "{message}", "Failures that will be tried again.", (DESTINATION, ERROR)
)
PUT_OFF: Final = Metric(
    "counter",
    "servicebus.put_off",
    "{message}",
    "Times that a message could not run yet, and went back to its queue with a delay.",
    (DESTINATION,),
)
POSTPONED: Final = Metric(
    "counter", "servicebus.postponed", "{message}", "Times that a handler raised Postpone.", (DESTINATION,)
)
FORWARDED: Final = Metric(
    "counter",
    "servicebus.forwarded",
    "{message}",
    "Messages sent on to a saga that has moved.",
    (DESTINATION,),
)
_LIMIT = ("servicebus.limit.name",)
_WAIT = (DESTINATION, "servicebus.wait.kind", "servicebus.wait.name")
LIMIT_RUNS: Final = Metric(
    "counter", "servicebus.limit.runs", "{run}", "Runs that a limit let start.", _LIMIT
)
LIMIT_TRIPPED: Final = Metric(
    "gauge", "servicebus.limit.tripped", "{key}", "The keys of a limit that let only probes through.", _LIMIT
)
PAUSED: Final = Metric("gauge", "servicebus.paused", "{pause}", "Pauses that are in force.", (DESTINATION,))
HELD: Final = Metric(
    "counter", "servicebus.held", "{message}", "Times that a limit or a pause held a message back.", _WAIT
)
WAITING: Final = Metric(
    "gauge",
    "servicebus.waiting",
    "{message}",
    "Messages that wait for a pause, or a limit with no key.",
    _WAIT,
)
WAITED: Final = Metric(
    "histogram",
    "servicebus.waited",
    "s",
    "How long a message had been held back when it was let go.",
    _WAIT,
    (1.0, 10.0, 60.0, 600.0, 3600.0, 86_400.0),
)
POISONED: Final = Metric(
    "counter", "servicebus.poisoned", "{message}", "Messages moved to the poison queue.", (DESTINATION,)
)
"""With no error label, so that it can start at zero and an alert sees the first one."""
DROPPED: Final = Metric(
    "counter",
    "servicebus.dropped",
    "{message}",
    "Messages that were let go unapplied, for a reason that the manual lists.",
    (DESTINATION, "servicebus.drop.reason"),
)
CONFLICTS: Final = Metric(
    "counter", "servicebus.saga.conflicts", "{save}", "Saves that lost to another writer.", (SAGA,)
)
DUPLICATES: Final = Metric(
    "counter", "servicebus.saga.duplicates", "{message}", "Messages that a saga had already applied.", (SAGA,)
)
RETENTION_DROPS: Final = Metric(
    "counter",
    "servicebus.retention.drops",
    "{message}",
    "Delayed messages dropped because the saga that scheduled them had expired.",
    (SAGA,),
)
OPEN: Final = Metric("gauge", "servicebus.saga.open", "{saga}", "Sagas that have not ended.", (SAGA,))
UNSENT: Final = Metric(
    "gauge", "servicebus.effects.unsent", "{effect}", "Saved effects not yet recorded as sent.", (SAGA,)
)
UNSENT_AGE: Final = Metric(
    "gauge", "servicebus.effects.unsent.age", "s", "The age of the oldest unsent effect.", (SAGA,)
)
OVERDUE: Final = Metric(
    "gauge",
    "servicebus.timeouts.overdue",
    "s",
    "How long the most overdue timeout has waited for a worker.",
    (DESTINATION,),
)
STALLED: Final = Metric(
    "gauge",
    "servicebus.stalled",
    "s",
    "How long something has made no progress. It is zero once it moves again.",
    (DESTINATION, "servicebus.stall.kind", "servicebus.stall.name"),
)
