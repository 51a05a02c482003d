"""A limit, and its rules. Nothing here does I/O or reads a clock. Times are in milliseconds."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from datetime import timedelta
from inspect import iscoroutinefunction
from typing import Any, Final, Literal, NamedTuple, TypeAlias
from uuid import UUID

from servicebus.errors import ConfigurationError
from servicebus.formats.waiting import LimitState
from servicebus.messages.checks import check_count, check_duration, check_name

_FIRST_PROBE_PAUSE: Final = 1000
_LONGEST_PROBE_PAUSE: Final = 60_000
_ALL: Final = 2**31

Outcome: TypeAlias = Literal["success", "first failure", "later failure", "no verdict"]


@dataclass(frozen=True, slots=True)
class Limit:
    """Holds back the handlers that take it, over all the workers that share a store. Give it as `limit=`."""

    name: str
    _: KW_ONLY
    rate: int | None = None
    """So many runs may start in each `per`. They are spaced evenly."""
    per: timedelta = timedelta(seconds=1)
    concurrency: int | None = None
    key: Callable[[Any], str | int | UUID] | None = None
    """A function of the message. Each of its values has a limit of its own."""
    trip_after: int | None = None
    """So many failures in a row, on different messages, stop the handlers until a probe succeeds."""

    def __post_init__(self) -> None:
        name = check_name("A limit's name", self.name)
        given = {"rate": self.rate, "concurrency": self.concurrency, "trip_after": self.trip_after}
        for option, value in given.items():
            if value is not None:
                check_count(f"The {option} of the limit {name!r}", value)
        if not any(given.values()):
            raise ConfigurationError(
                f"The limit {name!r} limits nothing. Pass rate, concurrency or trip_after."
            )
        if not check_duration(f"The per of the limit {name!r}", self.per):
            raise ConfigurationError(
                f"The per of the limit {name!r} is zero. Pass the time that rate is for."
            )
        if self.rate is None and self.per != timedelta(seconds=1):
            raise ConfigurationError(f"The limit {name!r} has a per and no rate. Pass both.")
        if self.key is not None and (not callable(self.key) or iscoroutinefunction(self.key)):
            raise ConfigurationError(
                f"The key of the limit {name!r} is {self.key!r:.100}. Pass a plain function of the message."
            )


def check_limit(owner: str, limit: object) -> Limit | None:
    if not isinstance(limit, Limit | None):
        raise ConfigurationError(
            f'The limit of {owner} is {limit!r}. Pass one such as Limit("name", rate=20).'
        )
    return limit


def gap_of(limit: Limit) -> float:
    return 0 if limit.rate is None else limit.per / timedelta(milliseconds=1) / limit.rate


class Room(NamedTuple):
    runs: int
    """So many may be given a time to start now."""
    first_start: float
    """No run may start before this. If it has passed and there is no room, one that is running must end."""


def room_in(limit: Limit, state: LimitState, now: float, ahead: float, running: int) -> Room:
    """Starts are given out for up to `ahead` from now. `running` counts the runs of every worker."""
    gap, runs = gap_of(limit), _ALL
    first = max(now, state.last_start + gap) if gap else now
    if is_tripped(limit, state):
        if state.probe_at > now:
            return Room(0, now if state.probing else max(first, state.probe_at))
        runs = 1
    if gap:
        runs = min(runs, math.floor((now + ahead - first) / gap) + 1)
    if limit.concurrency is not None:
        runs = min(runs, limit.concurrency - running)
    return Room(max(runs, 0), first)


def is_tripped(limit: Limit, state: LimitState) -> bool:
    return limit.trip_after is not None and state.tripped_at is not None


def begin_probe(state: LimitState, now: int) -> None:
    """One that hangs, or whose worker dies, must not be the last."""
    state.probing, state.probe_at = True, now + _LONGEST_PROBE_PAUSE


def judge(limit: Limit, state: LimitState, outcome: Outcome, error: str, now: int, *, probe: bool) -> None:
    """Only a message's first failure counts, so a few bad ones cannot trip the limit by being retried."""
    state.probing = state.probing and not probe and outcome != "success"
    if limit.trip_after is None or outcome == "success":
        state.failures, state.tripped_at, state.error, state.probe_at, state.probe_pause = 0, None, "", 0, 0
    elif state.tripped_at is None and outcome == "first failure":
        state.failures += 1
        if state.failures >= limit.trip_after:
            state.tripped_at, state.error = now, error
            state.probe_at, state.probe_pause = now + _FIRST_PROBE_PAUSE, _FIRST_PROBE_PAUSE
    elif state.tripped_at is not None and probe:
        if outcome != "no verdict":
            state.error, state.probe_pause = error, min(2 * state.probe_pause, _LONGEST_PROBE_PAUSE)
        state.probe_at = now + state.probe_pause
