"""The store in which workers keep what they share beside sagas: schedules, limits and pauses."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from random import SystemRandom
from typing import Final, Generic, Protocol, Self, TypeVar, runtime_checkable

import msgspec

from servicebus.errors import ConcurrencyError, DuplicateSagaError, StoreUnavailableError
from servicebus.formats.record import BOOKKEEPING, KEY
from servicebus.ports.store import (
    FoundSaga,
    IHousekeeping,
    ISagaListing,
    ISagaStore,
    ITimeoutForecast,
    ITimeoutLeases,
    ITimeoutStore,
)

State = TypeVar("State", bound=msgspec.Struct)
T = TypeVar("T")

_MOST_LOSSES: Final = 50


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
    notes: ISharedRows
    """It has the notes on messages. A harness keeps them out of the store that its test looks at."""

    @classmethod
    def of(cls, store: object) -> Self | None:
        """Give None if the store lacks a port. Each shipped store has them all."""
        timers = getattr(store, "timeouts", None)
        if isinstance(store, ISharedRows) and isinstance(timers, ISharedTimers):
            return cls(store, timers, timers, store) if isinstance(timers, ITimeoutForecast) else None
        return None


class SharedRow(Generic[State]):
    """A side row that any worker may change."""

    def __init__(self, store: SharedStore, data_type: str, key: str, shape: type[State]) -> None:
        self._store = store.rows
        self._data_type = data_type
        self._key = key
        self._shape = shape
        self._written: FoundSaga | None = None

    async def read(self) -> State:
        return self._state_in(await self._store.find_by_correlation_id(self._data_type, self._key))

    async def change(
        self, edit: Callable[[State], T], index: Callable[[State], dict[str, object]] = lambda _: {}
    ) -> T:
        """Edit the state in place, again after each lost race. `index` gives what the store finds it by."""
        losses, known, self._written = 0, self._written, None
        while True:
            found = known or await self._store.find_by_correlation_id(self._data_type, self._key)
            before = msgspec.to_builtins(state := self._state_in(found))
            result = edit(state)
            guessed, known = known is not None, None
            if (after := msgspec.to_builtins(state)) == before:
                if guessed:
                    continue  # Only a write would show that the row is still as it was left.
                return result
            row = {KEY: self._key, **after, BOOKKEEPING: index(state)}
            try:
                if found is None:
                    token = await self._store.insert(self._data_type, row)
                else:
                    token = await self._store.update(self._data_type, row, found.concurrency_token)
            except (ConcurrencyError, DuplicateSagaError):
                if (losses := losses + 1) == _MOST_LOSSES:
                    raise
                await asyncio.sleep(SystemRandom().random() * min(losses - 1, 10) / 200)
            else:
                self._written = FoundSaga(row, token)
                return result

    def _state_in(self, found: FoundSaga | None) -> State:
        try:
            return msgspec.convert(found.data if found else {}, self._shape)
        except msgspec.ValidationError as error:
            # It is no fault of the message or the timer that needs the row, so neither may be parked for it.
            raise StoreUnavailableError(
                f"The row {self._key!r} of {self._data_type} is damaged ({error}), and holds up all that "
                "depends on it. Mend it, or delete it to start afresh."
            ) from None
