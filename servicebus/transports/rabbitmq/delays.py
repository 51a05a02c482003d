"""A delayed message climbs down a ladder of fixed-TTL queues, inside the broker.

A delay is a sum of distinct rungs, and the message carries a mark for each. A rung's exchange puts a marked
message into the rung's queue and passes any other to the exchange below, which is also where the queue sends
what expires. So every message in a queue waits equally long, and no consumer takes part.

A policy can rewrite the routing key or shorten a TTL. So the destination and the due time travel in headers,
and a consumer sends round again what comes early. Each destination has an exit queue of its own, where
messages wait while it is full, so that they jam no rung.

A broker that starts can move a message before the next queue is up, and tries again only after 3 minutes.
With 32 such messages, the whole rung waits. No client can end that wait, so workers report it. A message
that is interrupted for the first time skips the ladder.
"""

import hashlib
import time
from collections.abc import Mapping
from datetime import UTC, timedelta
from typing import Any, Final, NamedTuple

from servicebus.errors import MessageRefusedError

RUNGS: Final = (*(10 << power for power in range(7)), *(1000 << power for power in range(26)))
"""Rungs are in milliseconds. None is more than twice the one before, so every delay is such a sum."""
PREFIX: Final = "servicebus.delay."
BOTTOM: Final = f"{PREFIX}v2.bottom"
"""This exchange picks the exit queue, by the header `TO`."""
DUE: Final = f"{PREFIX}due"
"""This exchange picks the destination, by routing key. The first ladder ends in it too."""
UNDELIVERABLE: Final = f"{PREFIX}undeliverable"
"""This queue keeps messages whose own queue was deleted while they waited."""
TURN: Final = f"{PREFIX}keeper"
"""The worker that consumes this queue keeps the rungs, so more workers cost no more. Its probes end here."""
MARKED: Final = "1"
TO: Final = f"{PREFIX}to"
HELD_UP_ADVICE: Final = (
    "After a restart or a full queue, RabbitMQ can wait minutes before it moves delayed messages again. "
    "Set dead_letter_worker_publisher_confirm_timeout to 10000 in its advanced.config."
)

_TIMES = f"{PREFIX}times"
_LONGEST = timedelta(days=730)
_FRESH_FOR = 10.0
"""A brief delay sent within these seconds starts on arrival, so that a slow send does not use it up."""


def _span(rung: int) -> str:
    return f"{rung}ms" if rung < 1000 else f"{rung // 1000}s"


def name_of(rung: int) -> str:
    """A rung's exchange and queue share a name. The first ladder's have other arguments, and no "v2"."""
    return f"{PREFIX}v2.{_span(rung)}"


def mark_of(rung: int) -> str:
    return f"{PREFIX}{_span(rung)}"


HEADERS: Final = frozenset({TO, _TIMES, *map(mark_of, RUNGS)})


def exit_of(queue: str) -> str:
    fits = len(queue.encode()) <= 200
    return f"{PREFIX}v2.to.{queue if fits else hashlib.sha256(queue.encode()).hexdigest()}"


def exchange_below(rung: int) -> str:
    index = RUNGS.index(rung)
    return name_of(RUNGS[index - 1]) if index else BOTTOM


def rungs_for(delay: timedelta) -> tuple[int, ...]:
    """The longest rung comes first. Together they take the delay, rounded up to the shortest rung."""
    if delay > _LONGEST:
        raise MessageRefusedError(
            f"A delay of {delay.days} days is more than the {_LONGEST.days} that RabbitMQ is asked to hold. "
            "Use a saga timeout instead."
        )
    remaining = -(-delay // timedelta(milliseconds=RUNGS[0])) * RUNGS[0]
    chosen = []
    for rung in reversed(RUNGS):
        if rung <= remaining:
            chosen.append(rung)
            remaining -= rung
    return tuple(chosen)


def headers_for(queue: str, rungs: tuple[int, ...]) -> dict[str, str]:
    return {TO: queue} | due_after(rungs) | dict.fromkeys(map(mark_of, rungs), MARKED)


def due_after(rungs: tuple[int, ...]) -> dict[str, str]:
    """With this header alone, a message goes straight to its queue, and its consumer waits."""
    return {_TIMES: f"{int(time.time() * 1000)}+{sum(rungs)}"}


class Early(NamedTuple):
    """Both times are in seconds."""

    waited: float
    left: float


def how_early(headers: Mapping[str, Any]) -> Early | None:
    """Say how early a message has come down the ladder, or None if it is due.

    The broker notes the second in which it left each queue. That bounds the harm of a sender's clock that
    is ahead, and of ours if it is behind.
    """
    if (times := _read_times(headers)) is None:
        return None
    sent, delay, exits = times
    now = time.time()
    if TO not in headers and now - sent < _FRESH_FOR:
        return Early(0.0, min(delay, _FRESH_FOR))
    if exits:
        sent = min(sent, min(exits) + 1)
        now = now if now >= max(exits) else max(exits) + 1
    waited = max(now - sent, 0.0)
    return Early(waited, min(delay - waited, _LONGEST.total_seconds())) if waited < delay else None


def how_late(headers: Mapping[str, Any]) -> float:
    """Give the seconds that a message stayed on the ladder after it was due."""
    # The first release sends its retries down its own ladder, with our stale times still on them.
    on_our_ladder = str(headers.get("x-first-death-queue")).startswith(f"{PREFIX}v2.")
    if not on_our_ladder or (times := _read_times(headers)) is None:
        return 0.0
    sent, delay, exits = times
    return max([0.0, *(left_at - sent - delay for left_at in exits)])


def _read_times(headers: Mapping[str, Any]) -> tuple[float, float, list[float]] | None:
    try:
        sent, delay = (int(part) / 1000 for part in headers[_TIMES].split("+"))
        exits = [death["time"].replace(tzinfo=UTC).timestamp() for death in headers.get("x-death", ())]
    except (LookupError, ValueError, TypeError, AttributeError, OverflowError):
        return None
    return sent, delay, exits
