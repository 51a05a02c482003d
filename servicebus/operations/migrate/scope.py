"""Which rows and timers are one endpoint's, in a database that other services may share."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Final, Self

import msgspec

from servicebus.bus import Bus, view_of
from servicebus.errors import StoredFormatError
from servicebus.formats.endpoints import ENDPOINTS, EndpointState
from servicebus.formats.heartbeats import HEARTBEATS
from servicebus.formats.record import SIDE_ROWS
from servicebus.formats.timers import read_payload, saga_of, saga_queue
from servicebus.formats.waiting import PAUSES, limit_type
from servicebus.operations.migrate.reading import Side
from servicebus.ports.store import TimeoutRecord

_OF_THE_ENDPOINT: Final = {
    "outbox rows": "servicebus\\.outbox:{}",
    "schedules' timers": "servicebus\\.schedules:{}:[^:]*",
    "rows of waiting lists": "servicebus\\.waiting:{}(:[0-9a-f-]{{36}})?",
}
_OF_SAGAS: Final = {"timeout": "timeouts", "delayed": "delayed messages", "command": "worker commands"}
_SIDE_ROWS: Final = {
    "erasure": "rows of erasures",
    "history": "history pages",
    "link": "links",
    "page": "scatter pages",
    "retention": "retention notes",
}
BY_ENDPOINT: Final = {PAUSES: "rows of pauses", ENDPOINTS: "rows that describe the endpoint"}
"""Of these data types, only the row with the endpoint's name is its own."""
LIMITS: Final = "rows of limits"
OUTBOX: Final = "outbox rows"


@dataclass(frozen=True, slots=True)
class Scope:
    """Each `kind_of` method gives the name under which a thing is counted, or None if it is another's."""

    endpoint: str
    included: Collection[str]
    had: Collection[str]
    limits: Collection[str]
    theirs: Mapping[str, str]
    """The data types that other endpoints include, each with one of those endpoints."""
    longer_prefixes: tuple[str, ...]
    """`orders.eu.Order` has the prefix of `orders`, but belongs to `orders.eu` if there is one."""

    @classmethod
    async def of(cls, bus: Bus, sides: Sequence[Side]) -> Self:
        had, theirs, endpoints = set[str](), dict[str, str](), set[str]()
        for side in sides:
            queues = await side.timers._queues()
            endpoints.update(it[1] for it in map(saga_queue, queues) if it)
            async for name, document in side.rows_of(ENDPOINTS):
                endpoints.add(name)
                try:
                    state = msgspec.convert(document, EndpointState)
                except msgspec.ValidationError as error:
                    raise StoredFormatError(
                        f"The row {name!r} of {ENDPOINTS} in {side} is damaged ({error}). Mend or delete it."
                    ) from None
                if name == bus.name:
                    had.update(state.had, state.sagas)
                else:
                    theirs.update(dict.fromkeys(state.sagas, name))
        longer = tuple(f"{name}." for name in endpoints if name.startswith(f"{bus.name}."))
        limits = set(map(limit_type, view_of(bus).limits()))
        return cls(bus.name, set(bus.saga_stores), had, limits, theirs, longer)

    def kind_of_rows(self, data_type: str) -> str | None:
        if not data_type.startswith(SIDE_ROWS):
            return f"records of {data_type}" if self._owns(data_type) else None
        if data_type in BY_ENDPOINT:
            return BY_ENDPOINT[data_type]
        if data_type == HEARTBEATS:
            return None  # They are of workers that ran on this store, and they expire.
        _, kind, name = (*data_type.split(":", 2), "")[:3]
        if kind == "limit":
            return LIMITS if data_type in self.limits else None
        if kind == "schedules":
            return "rows of schedules" if name == self.endpoint else None
        if kind == "link":
            # The link's own name follows the data type, and either may have a colon.
            known = (it for it in (*self.included, *self.theirs, *self.had) if name.startswith(f"{it}:"))
            name = max(known, key=len, default=name)
        return _SIDE_ROWS.get(kind, f"rows of the kind {kind}") if self._owns(name) else None

    def kind_of_timer(self, timer: TimeoutRecord) -> str | None:
        if (queue := saga_queue(timer.endpoint)) is None:
            name = re.escape(self.endpoint)
            kinds = (
                it for it, form in _OF_THE_ENDPOINT.items() if re.fullmatch(form.format(name), timer.endpoint)
            )
            return next(kinds, None)
        kind, endpoint = queue
        try:
            saga = saga_of(read_payload(timer.payload))
        except StoredFormatError:
            saga = None
        # A timer stays with its saga, under whichever endpoint it is filed.
        if saga is not None and self._owns(saga.data_type):
            return _OF_SAGAS[kind]
        moved_away = saga is not None and saga.data_type in self.theirs
        return _OF_SAGAS[kind] if endpoint == self.endpoint and not moved_away else None

    def _owns(self, data_type: str) -> bool:
        if data_type in self.included:
            return True
        if data_type in self.theirs:
            return False
        has_prefix = data_type.startswith(f"{self.endpoint}.") and not data_type.startswith(
            self.longer_prefixes
        )
        return has_prefix or data_type in self.had
