"""The store in which workers keep what they share beside sagas: schedules, limits and pauses."""

from dataclasses import dataclass
from typing import Protocol, Self, runtime_checkable

from servicebus.ports.store import (
    IHousekeeping,
    ISagaListing,
    ISagaStore,
    ITimeoutForecast,
    ITimeoutLeases,
    ITimeoutStore,
)


@runtime_checkable
class ISharedRows(ISagaStore, IHousekeeping, ISagaListing, Protocol): ...


@runtime_checkable
class ISharedTimers(ITimeoutStore, ITimeoutLeases, Protocol): ...


@dataclass(frozen=True, slots=True)
class SharedStore:
    rows: ISharedRows
    timers: ISharedTimers
    forecast: ITimeoutForecast
    """It is of the same timers. A harness keeps it from their pumps, which would not see its clock move."""

    @classmethod
    def of(cls, store: object) -> Self | None:
        """Give None if the store lacks a port. Each shipped store has them all."""
        timers = getattr(store, "timeouts", None)
        if isinstance(store, ISharedRows) and isinstance(timers, ISharedTimers):
            return cls(store, timers, timers) if isinstance(timers, ITimeoutForecast) else None
        return None
