"""The shipped transports and stores describe themselves to `servicebus doctor` and to a starting worker."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Final, Literal, NamedTuple, Protocol, TypeAlias, runtime_checkable

Level: TypeAlias = Literal["ok", "note", "warning", "error"]

SAMPLE: Final = 1000
"""This many sagas of a store have their format checked."""


class Remark(NamedTuple):
    level: Level
    text: str
    advice: str | None = None


@dataclass(frozen=True, slots=True)
class QueueFacts:
    waiting: int
    consumers: int | None
    """This is None if the broker cannot tell."""
    unsubscribed: Collection[str] = ()
    """These types were asked about, and are known not to reach the queue."""


@dataclass(slots=True)
class Examination:
    remarks: list[Remark] = field(default_factory=list)
    queues: dict[str, QueueFacts] = field(default_factory=dict)
    """Only queues that exist are here."""
    sagas: list[tuple[str, str, object]] = field(default_factory=list)
    """Each sampled saga has its data type, key and bookkeeping here."""
    used: bool = False
    """Whether a store has its tables, so that opening it changes nothing."""


@runtime_checkable
class IExaminedTransport(Protocol):
    async def _examine_queues(self, queues: Mapping[str, Collection[str]]) -> Examination:
        """`queues` gives the types that each queue should subscribe to."""


@runtime_checkable
class IExaminedStore(Protocol):
    async def _examine_sagas(self) -> Examination: ...


@runtime_checkable
class IWorkerCheck(Protocol):
    """A connection or a store can tell at start-up whether it will allow all that a worker does."""

    async def _check_for_worker(self, endpoint: str) -> None:
        """It raises `ConfigurationError` with the remedy, or `UnavailableError` if it cannot tell now."""


@runtime_checkable
class IServerClock(Protocol):
    """A worker compares its own time with that of the store's server."""

    async def _server_time(self) -> datetime | None:
        """Give the time in UTC, or None if there is no server to ask."""
