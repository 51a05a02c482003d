"""Which endpoints there are, going by the broker's queues and by what the stores have under their names."""

import re
from collections import Counter
from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from datetime import datetime
from typing import Final, Literal, NamedTuple, Self, TypeAlias

import msgspec

from servicebus.bus import Bus, view_of
from servicebus.endpoint.predecessors import read_endpoints
from servicebus.errors import ConfigurationError
from servicebus.formats.endpoints import EndpointState
from servicebus.formats.timers import outbox_queue, saga_queue
from servicebus.formats.waiting import PAUSES, lists_queue
from servicebus.operations.sagas import data_types_in
from servicebus.pipeline.pauses import pauses_row
from servicebus.pipeline.shared_store import SharedStore
from servicebus.pipeline.suspects import suspects_queue
from servicebus.ports.diagnostics import IExaminedStore
from servicebus.ports.store import ISagaListing
from servicebus.ports.timers import ITimerListing, all_timers, listing_of
from servicebus.ports.transport import IQueueListing, ITransport, ListedQueue

RowKind: TypeAlias = Literal["timeout", "delayed", "command", "outbox", "schedule", "waiting", "list"]

OF_SAGAS: Final = ("timeout", "delayed", "command")
_SUSPECTS: Final = suspects_queue("")
_WAITING_LIST: Final = re.compile(r"(.*):[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_MOST_PAUSED: Final = 1000


class TimerQueue(NamedTuple):
    store: ITimerListing
    name: str
    kind: RowKind
    """The rows of `waiting` are messages, and those of `list` are the timers that let them go."""
    endpoint: str
    next_due: datetime


class EndpointView(msgspec.Struct, frozen=True):
    """What the broker cannot tell is null."""

    name: str
    has_queue: bool
    waiting: int
    delayed: int | None
    consumers: int | None
    subscriptions: list[str] | None
    timers: int
    outbox: int
    held: int
    """The messages on its waiting lists in the store."""
    paused: bool
    forwards_to: str | None


@dataclass(frozen=True, slots=True)
class System:
    """A broker and the stores beside it, which are open."""

    transport: ITransport
    broker: IQueueListing
    bus: Bus | None
    shared: SharedStore | None
    stores: Sequence[ISagaListing]
    timers: Sequence[ITimerListing]


@asynccontextmanager
async def opened(transport: ITransport, store: object, bus: Bus | None) -> AsyncIterator[System]:
    """A store that no worker has used is left out, since opening it would make its tables."""
    if not isinstance(transport, IQueueListing):
        raise ConfigurationError(
            f"This command cannot list the queues of a {type(transport).__name__}. Use that broker's tools."
        )
    adapters = None if bus is None else view_of(bus).adapters()
    shared = SharedStore.of(store) if adapters is None else adapters.shared
    parts = [*(adapters.openable if adapters else [store]), *([shared.rows] if shared else [])]
    async with AsyncExitStack() as stack:
        used = []
        for part in {id(it): it for it in parts}.values():
            if not isinstance(part, IExaminedStore) or (await part._examine_sagas()).used:
                used.append(part)
                if isinstance(part, AbstractAsyncContextManager):
                    await stack.enter_async_context(part)
        timers = {id(it): it for part in used if (it := listing_of(getattr(part, "timeouts", part)))}
        shared = shared if shared and any(it is shared.rows for it in used) else None
        stores = [it for it in used if isinstance(it, ISagaListing)]
        yield System(transport, transport, bus, shared, stores, list(timers.values()))


@dataclass(frozen=True, slots=True)
class Survey:
    queues: dict[str, ListedQueue]
    rows: dict[str, EndpointState]
    timer_queues: list[TimerQueue]
    data_types: dict[str, ISagaListing]
    paused: set[str]
    """The endpoints that are paused as a whole. Their workers have no consumers."""

    @classmethod
    async def of(cls, system: System, names: Collection[str] = (), *, roll_call: bool = False) -> Self:
        """`names` are more to ask a broker about that cannot list its queues."""
        rows, paused = {}, set()
        if (shared := system.shared) is not None:
            rows = await read_endpoints(shared)
            for row in await shared.rows.list_sagas(data_type=PAUSES, limit=_MOST_PAUSED):
                pauses = (await pauses_row(shared, row.key.correlation_id).read()).pauses
                paused |= {row.key.correlation_id for it in pauses if it.target.kind == "endpoint"}
        timer_queues = [
            TimerQueue(store, name, *_filed_under(name), due_at)
            for store in system.timers
            for name, due_at in sorted((await store._queues()).items())
        ]
        data_types = {name: store for store in system.stores for name in await data_types_in(store)}

        known = {*names, *rows, *paused, *(it.endpoint for it in timer_queues)}
        known.update(name for it in rows.values() for name in (*it.took_over_from, *it.forwarded_from))
        if (bus := system.bus) is not None:
            known.update([bus.name, *view_of(bus).routes.values()])
        known.update(it.rpartition(".")[0] for it in (*data_types, *(bus.saga_stores if bus else ())))
        listed = await system.broker._list_queues({*known, *map(suspects_queue, known)}, roll_call=roll_call)
        return cls({it.name: it for it in listed}, rows, timer_queues, data_types, paused)

    def endpoints(self) -> list[str]:
        """A poison or audit queue has no subscription, no queue of suspects, and nothing in the store."""
        names = {*self.rows, *(it.endpoint for it in self.timer_queues)}
        names.update(name for it in self.rows.values() for name in it.forwarded_from)
        names.update(it.name for it in self.queues.values() if it.subscriptions)
        names.update(name.removesuffix(_SUSPECTS) for name in self.queues if name.endswith(_SUSPECTS))
        return sorted(names)

    def successor_of(self, name: str) -> str | None:
        """Give the endpoint that it was retired into. One that has been started since has a row again."""
        found = (other for other, row in self.rows.items() if name in row.forwarded_from)
        return None if name in self.rows else next(found, None)

    def heir_of(self, name: str) -> str | None:
        """Give an endpoint that has its sagas. One of the first release has no row to list those."""
        own = self.rows.get(name)
        for other, row in self._others(name):
            named = name in row.took_over_from or any(it.rpartition(".")[0] == name for it in row.sagas)
            if named if own is None else row.sagas.keys() & {*own.sagas, *own.had}:
                return other
        return None

    def home_of(self, data_type: str, leaving: str) -> str | None:
        """Give another endpoint that includes the data type."""
        return next((other for other, row in self._others(leaving) if data_type in row.sagas), None)

    def _others(self, name: str) -> list[tuple[str, EndpointState]]:
        """The one whose code changed last comes first."""
        return sorted((it for it in self.rows.items() if it[0] != name), key=lambda it: -it[1].changed_at)

    def view(self, name: str, counts: Counter[str]) -> EndpointView:
        """Its suspects count as its queue's messages."""
        both = [it for it in map(self.queues.get, (name, suspects_queue(name))) if it]
        own, row = self.queues.get(name), self.rows.get(name)
        subscriptions = own.subscriptions if own else []

        def rows_of(*kinds: str) -> int:
            return sum(
                counts[queue]
                for queue in {it.name for it in self.timer_queues if it.endpoint == name and it.kind in kinds}
            )

        return EndpointView(
            name=name,
            has_queue=own is not None,
            waiting=sum(it.waiting for it in both),
            delayed=None if any(it.delayed is None for it in both) else sum(it.delayed or 0 for it in both),
            consumers=own.consumers if own else 0,
            subscriptions=row.subscriptions if subscriptions is None and row else subscriptions,
            timers=rows_of(*OF_SAGAS),
            outbox=rows_of("outbox"),
            held=rows_of("waiting"),
            paused=name in self.paused,
            forwards_to=self.successor_of(name),
        )


async def count_rows(system: System) -> Counter[str]:
    """Count the rows of each timer queue, by reading them all."""
    counts: Counter[str] = Counter()
    for store in system.timers:
        async for rows in all_timers(store):
            counts.update(row.endpoint for row in rows)
    return counts


async def list_endpoints(system: System, names: Collection[str]) -> list[EndpointView]:
    survey, counts = await Survey.of(system, names, roll_call=True), await count_rows(system)
    shown = {*survey.endpoints(), *survey.queues.keys() & names}
    return [survey.view(name, counts) for name in sorted(shown)]


def _filed_under(queue: str) -> tuple[RowKind, str]:
    if (found := saga_queue(queue)) is not None:
        return next(kind for kind in OF_SAGAS if kind == found[0]), found[1]
    rest = queue.partition(":")[2]
    if queue == outbox_queue(rest):
        return "outbox", rest
    if queue == lists_queue(rest):
        return ("waiting", match[1]) if (match := _WAITING_LIST.fullmatch(rest)) else ("list", rest)
    return "schedule", rest.rpartition(":")[0]
