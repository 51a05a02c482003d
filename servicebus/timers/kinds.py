"""What a kind of timer tells the pump, and what the pump hands it."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import NamedTuple

from servicebus.formats.timers import row_id, timer_queue, write_payload
from servicebus.messages.outgoing import Outgoing
from servicebus.ports.clock import from_millis
from servicebus.ports.store import ITimeoutStore, TimeoutRecord


@dataclass(slots=True)
class Claim:
    """This worker's hold on a due row. The pump renews it if it claims the row again while it is firing."""

    row: TimeoutRecord
    until: datetime
    saga: str | None = None
    destination: str | None = None
    """`fire` may set these two with `text_for`. The pump then lets other rows pass a crowd of either."""


class Reschedule(NamedTuple):
    """The row is not done. A store without `ITimeoutLeases` brings it back unchanged, after its lease."""

    due_at: datetime
    message: Outgoing


class TimerKind(ABC):
    """The rows of one timer queue, and what to do with each when it falls due."""

    lease = timedelta(seconds=30)
    most_at_once = 500
    fewest_at_once = 1
    """The pump takes fewer rows at once, down to this, while they outlast half their lease."""
    poll_seconds = 0.2
    unseen_ms = 0
    """How long a row that another process has scheduled may go unseen. A longer time saves queries."""
    never_early = False
    """If set, nothing fires while this machine's clock is far from the store's."""
    reuses_ids = False
    """If set, a row that was deleted may at once be scheduled again, under the same id."""
    age_is_a_gauge = False
    """If set, `servicebus.effects.unsent.age` shows how long the oldest due row has waited."""

    def __init__(self, store: ITimeoutStore, queue: str) -> None:
        self.store = store
        self.queue = queue

    @abstractmethod
    def fire(self, message: Outgoing, claim: Claim, /) -> Awaitable[Reschedule | None]:
        """Do the row's work, which may happen more than once. None deletes the row.

        `StoredFormatError` parks the row. After any other error it comes back when its lease ends.
        """

    async def deleted(self, row: TimeoutRecord, /) -> None:  # noqa: B027
        """Hear that a row which was fired is now gone."""


def row_of(effect: Outgoing) -> TimeoutRecord:
    due_at = from_millis(effect.due_at or effect.created_at)
    return TimeoutRecord(
        row_id(effect), timer_queue(effect.kind, effect.source), due_at, write_payload(effect)
    )
