"""The stored form of an endpoint's schedules: one side row for all. Times are milliseconds since 1970."""

from typing import Literal, TypeAlias

import msgspec

from servicebus.timers.recurrence import Recurrence

Missed: TypeAlias = Literal["latest", "all", "none"]


class Action(msgspec.Struct, frozen=True):
    action: Literal["pause", "resume", "run"]
    at: int
    actor: str
    reason: str | None = None


class StoredSchedule(msgspec.Struct, kw_only=True, rename="camel", omit_defaults=True):
    name: str
    recurrence: Recurrence
    missed: Missed
    next_at: int
    """The first tick that is neither sent, parked nor skipped."""
    timer: str
    """The id of its row in the timeout store. A row with another id is stale."""
    last_at: int | None = None
    last_error: str | None = None
    """Why the tick at `last_at` was parked."""
    pause: Action | None = None
    actions: list[Action] = []
    """The latest, oldest first."""
    removed_at: int | None = None

    def overdue(self, now: int) -> float:
        """Give the seconds for which its next tick has been due."""
        return 0.0 if self.pause else max(now - self.next_at, 0) / 1000


class StoredSchedules(msgspec.Struct, kw_only=True, rename="camel", omit_defaults=True):
    versions: list[str] = []
    """A digest of each set of schedules that has been deployed. The last is in force."""
    asked: bool = False
    """Whether a worker of another version wants to know if the one in force still runs."""
    answers: int = 0
    schedules: list[StoredSchedule] = []

    @property
    def version(self) -> str | None:
        return self.versions[-1] if self.versions else None

    def in_force(self) -> dict[str, StoredSchedule]:
        return {it.name: it for it in self.schedules if it.removed_at is None}
