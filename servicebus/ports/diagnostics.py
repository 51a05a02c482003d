"""What the shipped transports and stores can tell `servicebus doctor`, and a worker that is starting."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Final, Literal, NamedTuple, Protocol, TypeAlias, runtime_checkable

Level: TypeAlias = Literal["ok", "note", "warning", "error"]

SAMPLE: Final = 1000
"""How many sagas of a store have their format checked."""


class Remark(NamedTuple):
    level: Level
    text: str
    advice: str | None = None


@dataclass(frozen=True, slots=True)
class QueueFacts:
    waiting: int
    consumers: int | None
    """None if the broker cannot tell."""
    unsubscribed: Collection[str] = ()
    """Those of the types asked about that are known not to reach it."""


@dataclass(slots=True)
class Examination:
    remarks: list[Remark] = field(default_factory=list)
    queues: dict[str, QueueFacts] = field(default_factory=dict)
    """Those that exist."""
    sagas: list[tuple[str, str, object]] = field(default_factory=list)
    """A sample: each one's data type, key and bookkeeping."""


@runtime_checkable
class IExaminedTransport(Protocol):
    async def _examine_queues(self, queues: Mapping[str, Collection[str]]) -> Examination:
        """Given the types that each queue should subscribe to."""


@runtime_checkable
class IExaminedStore(Protocol):
    async def _examine_sagas(self) -> Examination: ...


@runtime_checkable
class IWorkerCheck(Protocol):
    """A connection or a store that can tell at start-up whether it will allow all that a worker does."""

    async def _check_for_worker(self, endpoint: str) -> None:
        """Raises `ConfigurationError` with the remedy, or `UnavailableError` if it cannot tell now."""


@runtime_checkable
class IServerClock(Protocol):
    """A store on a server, whose time a worker compares with its own."""

    async def _server_time(self) -> datetime | None:
        """In UTC. None if there is no server to ask."""
