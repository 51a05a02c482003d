"""The closed list of reasons for which a message may leave without being applied or parked.

Code that lets such a message go must call `record_drop`. If no reason here fits, it must park the message.
"""

import logging
from contextvars import ContextVar
from enum import Enum

from servicebus.logs import get_logger
from servicebus.telemetry import metrics
from servicebus.telemetry.recorder import Telemetry

log = get_logger(__name__)


class Drop(Enum):
    """The name, in lower case, is the metric's label. The value is the log's level and reason."""

    FILTERED = logging.DEBUG, "middleware kept it from a handler"
    NO_SAGA = logging.WARNING, "there is no saga with its key"
    SAGA_ENDED = logging.WARNING, "its saga has ended"
    TIMEOUT_CANCELLED = logging.DEBUG, "the timeout was cancelled or replaced, or its saga has ended"
    PAST_RETENTION = logging.WARNING, "it was scheduled for after its saga's retention"
    TICK_MISSED = logging.WARNING, "its schedule's missed= skips a tick that is late"
    REQUEST_OVER = logging.INFO, "it answers a request that is over"
    STREAM_OVER = logging.DEBUG, "the handler of its stream has returned or failed"
    OTHER_COPY = logging.DEBUG, "its handlers take another copy of the same publish"


drops_heard: ContextVar[list[Drop] | None] = ContextVar("drops_heard", default=None)
"""A delivery sets this to learn whether its message was dropped."""


def record_drop(telemetry: Telemetry, drop: Drop, count: int = 1, **about: object) -> None:
    level, reason = drop.value
    if (heard := drops_heard.get()) is not None:
        heard.append(drop)
    telemetry.count(metrics.DROPPED, telemetry.endpoint, drop.name.lower(), amount=count)
    log.log(level, "Skipped a message", reason=reason, count=count, **about)
