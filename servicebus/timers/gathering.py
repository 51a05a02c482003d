"""Timers follow their saga. They are filed by endpoint, so a worker moves its sagas' rows to its own.

It reads all rows as it starts, if a data type is new to its endpoint or another includes it too. Then it
watches for others' rows that are overdue, since the old workers may have written more before they stopped.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Final
from urllib.parse import quote

from msgspec.structs import replace

from servicebus.errors import StoredFormatError
from servicebus.formats.timers import read_payload, saga_of, saga_queue, timer_queue, write_payload
from servicebus.logs import get_logger
from servicebus.messages.outgoing import Outgoing
from servicebus.ports.clock import IClock
from servicebus.ports.store import TimeoutRecord
from servicebus.ports.timers import ITimerListing, all_timers

log = get_logger(__name__)

LOOK_SECONDS: Final = 5.0
_OVERDUE: Final = timedelta(seconds=3)
_READ_AGAIN: Final = timedelta(minutes=10)
_AT_ONCE: Final = 100


@dataclass(frozen=True, slots=True)
class TimersOfSaga:
    kinds: frozenset[str]
    types: frozenset[str]
    """The wire names of the messages and timeouts that the saga takes."""
    has_sink_for: Callable[[Outgoing], bool]
    has_own_name: bool
    """Whether its data type was given, as a renamed or moved saga's is."""


class Gatherer:
    """It serves the sagas that keep their timers in one store."""

    def __init__(
        self, store: ITimerListing, endpoint: str, sagas: Mapping[str, TimersOfSaga], clock: IClock
    ) -> None:
        self.sagas = sagas
        self.wanted = False
        """Set this to have all rows read."""
        self.on_moved: Callable[[set[str]], None] = lambda _: None
        """It is given the endpoints that rows were taken from."""
        self.readings = 0
        """How often all rows have been read."""
        self._store = store
        self._endpoint = endpoint
        self._clock = clock
        self._pages: AsyncIterator[Sequence[TimeoutRecord]] | None = None
        self._read_at = clock.now()

    async def take_overdue(self) -> bool:
        """Take the first of the rows that no other endpoint fires, and say whether there were any."""
        now, moved = self._clock.now(), False
        for queue, due_at in (await self._store._queues()).items():
            if self._is_anothers(queue) and now - due_at >= _OVERDUE:
                moved |= await self._take(await self._store._first(queue, _AT_ONCE))
                # Ours may lie behind the rows of a saga that nobody includes.
                if now - self._read_at > _READ_AGAIN and any(it.has_own_name for it in self.sagas.values()):
                    self.wanted = True
        self.wanted |= moved
        return moved

    async def read_page(self) -> bool:
        """Go on reading all rows, if that is wanted, and say whether there are more."""
        if self._pages is None:
            if not self.wanted:
                return False
            if any(map(self._is_anothers, await self._store._queues())):
                self._pages = all_timers(self._store, [f":{quote(name, safe='')}" for name in self.sagas])
            self.wanted, self._read_at = False, self._clock.now()
        try:
            if self._pages is not None and (rows := await anext(self._pages, None)) is not None:
                for start in range(0, len(rows), _AT_ONCE):
                    await self._take(rows[start : start + _AT_ONCE])
                return True
        except BaseException:
            self._pages, self.wanted = None, True
            raise
        self._pages, self.readings = None, self.readings + 1
        return False

    def _is_anothers(self, queue: str) -> bool:
        return (found := saga_queue(queue)) is not None and found[1] != self._endpoint

    async def _take(self, rows: Sequence[TimeoutRecord]) -> bool:
        others = [row for row in rows if self._is_anothers(row.endpoint)]
        taken = [it for it in await asyncio.gather(*map(self._move, others)) if it]
        if taken:
            log.info("Took over sagas' timers", count=len(taken), endpoints=sorted(set(taken)))
            self.on_moved(set(taken))
        return bool(taken)

    async def _move(self, row: TimeoutRecord) -> str | None:
        """Give the endpoint that it was taken from."""
        try:
            timer = read_payload(row.payload)
        except StoredFormatError:
            return None  # It names no saga. `doctor` reports it once it is overdue.
        address, filed = saga_of(timer), saga_queue(row.endpoint)
        assert filed is not None
        kind, former = filed
        if address is None or (saga := self.sagas.get(address.data_type)) is None or kind not in saga.kinds:
            return None
        # Two endpoints may include one saga, each with its own handlers and sinks.
        if kind == "timeout" and timer.type not in saga.types:
            return None
        if kind == "command" and not saga.has_sink_for(timer):
            return None
        comes_back = timer.to == former and (kind != "delayed" or timer.type in saga.types)
        timer = replace(timer, source=self._endpoint, to=self._endpoint if comes_back else timer.to)
        moved = await self._store._move(row, timer_queue(kind, self._endpoint), write_payload(timer))
        return former if moved else None
