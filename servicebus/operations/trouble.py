"""The lists behind the overview's figures: what is stuck, being retried, late, stalled or unconfirmed.

Each comes from an index, so its cost follows the trouble and not the number of sagas.
"""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from typing import Final, Literal, TypeAlias

import msgspec
from msgspec.structs import replace

from servicebus.bus import Bus, view_of
from servicebus.drivers.urls import redact
from servicebus.errors import ServiceBusError, StoredFormatError
from servicebus.formats import record
from servicebus.formats.timers import read_payload, saga_of
from servicebus.operations.connections import Connections
from servicebus.operations.definitions import RegisteredSaga
from servicebus.operations.deliveries import Delivery, keeps_notes, recent_deliveries
from servicebus.operations.overview import TimerSource, timer_sources
from servicebus.operations.parked import PoisonQueues
from servicebus.operations.readings import Latest, problem_of
from servicebus.operations.views import error_text
from servicebus.operations.workers import Workers, WorkerView
from servicebus.ports.clock import from_millis
from servicebus.ports.store import IHousekeeping, TimeoutRecord
from servicebus.ports.timers import listing_of

Kind: TypeAlias = Literal["stuck", "retrying", "late", "stalled", "unconfirmed"]

_MOST: Final = 200
"""So many are read from each place in a store."""
_MOST_STUCK: Final = 500
"""So many sagas with a parked message are looked up, to leave out those that have ended."""
_LATE: Final = timedelta(seconds=10)
"""On a busy bus, something is always a moment late."""
_UNCONFIRMED: Final = timedelta(minutes=1)
"""An effect is recorded as sent some seconds late, and a dead worker's are taken over after 30."""
_POISON_PATIENCE_SECONDS: Final = 2
_TIMERS: Final = {"timeout": "timeout", "delayed": "delayed message", "command": "worker command"}
_STALLS: Final = {
    "put_back": "keeps putting messages back",
    "put_off": "has a backlog that is put off",
    "rows": "has overdue timers",
    "pool": "are all taken",
}


class Troubled(msgspec.Struct, frozen=True, kw_only=True):
    """`status` is null unless the saga was found. `entry` is its first entry in the poison queue."""

    saga: str | None = None
    key: str | None = None
    instance: str | None = None
    status: str | None = None
    endpoint: str | None
    what: str
    detail: str = ""
    since: datetime | None = None
    next_try: datetime | None = None
    entry: str | None = None
    messages: int = 1


class TroubleCount(msgspec.Struct):
    """If `more`, there are more than `count`. `problems` and `unknown` say what could not be looked at."""

    count: int = 0
    more: bool = False
    problems: list[str] = []
    unknown: list[str] = []


class TroublePage(TroubleCount):
    items: list[Troubled] = []


class TroubleCounts(msgspec.Struct, frozen=True):
    stuck: TroubleCount
    retrying: TroubleCount
    late: TroubleCount
    stalled: TroubleCount
    unconfirmed: TroubleCount


class Troubles:
    def __init__(self, connections: Connections, parked: PoisonQueues, workers: Latest[Workers]) -> None:
        self._connections = connections
        self._parked = parked
        self._workers = workers
        self._lists: dict[Kind, Latest[TroublePage]] = {
            "stuck": Latest(self._stuck),
            "retrying": Latest(self._retrying),
            "late": Latest(self._late),
            "stalled": Latest(self._stalled),
            "unconfirmed": Latest(self._unconfirmed),
        }

    async def counts(self) -> TroubleCounts:
        lists = await asyncio.gather(*(it.get() for it in self._lists.values()))
        return TroubleCounts(*(TroubleCount(len(it.items), it.more, it.problems, it.unknown) for it in lists))

    async def page(self, kind: Kind, *, limit: int, offset: int) -> TroublePage:
        whole = await self._lists[kind].get()
        page = replace(whole, count=len(whole.items), items=whole.items[offset : offset + limit])
        sagas = {it.data_type: it for it in self._connections.catalog}

        async def look_up(saga: RegisteredSaga, place: int) -> None:
            it = page.items[place]
            if (kept := await _bookkeeping(self._connections, saga, it.key or "")) is not None:
                page.items[place] = _with_its_saga(kind, it, kept)

        problems = await asyncio.gather(
            *(
                problem_of(saga.store, look_up(saga, place))
                for place, it in enumerate(page.items)
                if it.key is not None and (saga := sagas.get(it.saga or "")) is not None
            )
        )
        items = [replace(it, detail=redact(it.detail)) for it in page.items]
        return replace(page, items=items, problems=_distinct([*page.problems, *problems]))

    async def _stuck(self) -> TroublePage:
        try:
            # A walk of the queue goes on after this has given up on it.
            listings = await asyncio.wait_for(self._parked.listings(), _POISON_PATIENCE_SECONDS)
        except TimeoutError:
            return TroublePage(unknown=[self._parked.too_slow()])
        except ServiceBusError as error:
            return TroublePage(unknown=[redact(str(error))])
        found: dict[tuple[str, str], Troubled] = {}
        for entry in (entry for listing in listings for entry in listing.entries):
            for it in entry.sagas:
                if entry.told is not None and (entry.told.saga, entry.told.key) == (it.saga, it.key):
                    continue  # It has heard of the failure, and waits no longer.
                if (first := found.get((it.saga, it.key))) is not None:
                    found[it.saga, it.key] = replace(first, messages=first.messages + 1)
                    continue
                guess = ", and has this key in it" if it.relation == "names_key" else ""
                found[it.saga, it.key] = Troubled(
                    saga=it.saga,
                    key=it.key,
                    instance=it.instance,
                    endpoint=entry.queue,
                    what=f"{entry.type or 'A message'} is parked{guess}",
                    detail=error_text(entry.error_type, entry.reason),
                    since=entry.failure_time(),
                    entry=entry.entry,
                )
        latest = dict(list(found.items())[-_MOST_STUCK:])

        async def drop_ended(saga: RegisteredSaga) -> None:
            for key in [key for data_type, key in latest if data_type == saga.data_type]:
                if await _has_ended(self._connections, saga, key, latest[saga.data_type, key].instance):
                    del latest[saga.data_type, key]

        sagas = self._connections.catalog
        problems = await asyncio.gather(*(problem_of(it.store, drop_ended(it)) for it in sagas))
        more = len(found) > _MOST_STUCK or any(it.unindexed for it in listings)
        return TroublePage(items=list(latest.values()), more=more, problems=_distinct(problems))

    async def _retrying(self) -> TroublePage:
        connections = self._connections
        found, workers = await asyncio.gather(
            recent_deliveries(connections, states=["retrying"], limit=_MOST + 1), self._workers.get()
        )
        items = [_being_retried(it) for it in found[:_MOST]]
        # The notes are in the stores that have the heartbeats, and come from the same workers.
        problems = _distinct([it.problem for it in workers.endpoints])
        unknown = [
            f"Retries on {bus.name!r} are not known, since its workers share no store to note them in."
            for bus in connections.buses
            if not keeps_notes(connections, bus.name)
        ]
        return TroublePage(more=len(found) > _MOST, problems=problems, unknown=unknown, items=items)

    async def _late(self) -> TroublePage:
        page, before = TroublePage(), self._connections.clock.now() - _LATE

        async def read(source: TimerSource) -> None:
            async with self._connections.opened(source.store):
                if (due := await source.timeouts.next_due(source.queue)) is None or due > before:
                    return
                if (listing := listing_of(source.timeouts)) is None:
                    page.unknown.append(f"The late timers of {source.endpoint!r} cannot be listed.")
                    return
                rows = [it for it in await listing._first(source.queue, _MOST + 1) if it.due_at <= before]
            page.more |= len(rows) > _MOST
            page.items += (_late_timer(source, row) for row in rows[:_MOST])

        sources = [it for bus in self._connections.buses for it in timer_sources(bus)]
        page.problems = _distinct(await asyncio.gather(*(problem_of(it.store, read(it)) for it in sources)))
        page.items.sort(key=lambda it: it.since or before)
        return page

    async def _stalled(self) -> TroublePage:
        endpoints = (await self._workers.get()).endpoints
        of_buses = zip(self._connections.buses, endpoints, strict=True)
        items = [stall for bus, it in of_buses for stall in _stalls(bus, it.workers)]
        return TroublePage(
            problems=_distinct([it.problem for it in endpoints]),
            unknown=_distinct([it.unknown for it in endpoints]),
            items=sorted(items, key=lambda it: it.since or self._connections.clock.now()),
        )

    async def _unconfirmed(self) -> TroublePage:
        page, before = TroublePage(), self._connections.clock.now() - _UNCONFIRMED

        async def read(saga: RegisteredSaga) -> None:
            if not isinstance(store := saga.store, IHousekeeping):
                page.unknown.append(f"The store of {saga.data_type} cannot search for them.")
                return
            async with self._connections.opened(store):
                keys = await store.find_stranded(saga.data_type, before, _MOST + 1)
            page.more |= len(keys) > _MOST
            page.items += (
                Troubled(saga=saga.data_type, key=key, endpoint=saga.bus.name, what="Not recorded as sent")
                for key in keys[:_MOST]
            )

        sagas = self._connections.catalog
        page.problems = _distinct(await asyncio.gather(*(problem_of(it.store, read(it)) for it in sagas)))
        page.items.sort(key=lambda it: it.saga or "")
        return page


async def _bookkeeping(connections: Connections, saga: RegisteredSaga, key: str) -> record.Bookkeeping | None:
    async with connections.opened(saga.store):
        found = await saga.store.find_by_correlation_id(saga.data_type, key)
    return None if found is None else record.split(saga.data_type, found.data)[1]


async def _has_ended(connections: Connections, saga: RegisteredSaga, key: str, instance: str | None) -> bool:
    """A saga that is missing or damaged is not known to have ended."""
    with suppress(StoredFormatError):
        if (kept := await _bookkeeping(connections, saga, key)) is not None:
            return kept.closed_at is not None or instance not in (None, kept.instance)
    return False


def _with_its_saga(kind: Kind, it: Troubled, kept: record.Bookkeeping) -> Troubled:
    if it.instance not in (None, kept.instance):
        return replace(it, what=f"{it.what}, for an earlier saga with this key")
    if kind == "unconfirmed" and kept.effects:
        types = ", ".join(dict.fromkeys(effect.type for effect in kept.effects))
        oldest = min(effect.created_at for effect in kept.effects)
        it = replace(it, detail=f"{types:.300}", since=from_millis(oldest), messages=len(kept.effects))
    return replace(it, status=kept.status)


def _stalls(bus: Bus, workers: Sequence[WorkerView]) -> Iterator[Troubled]:
    """Give each once, however many workers name it. A name may be a saga's data type or a handler."""
    live = (stall for worker in workers if worker.state == "live" for stall in worker.stalls)
    stalls = {(it.kind, it.name, it.key): it for it in sorted(live, key=lambda it: it.since, reverse=True)}
    sagas, takers = dict[str, str](), view_of(bus).registry.handlers_and_types()
    for saga in view_of(bus).sagas:
        data_type = saga.data_type_in(bus.name)
        sagas |= dict.fromkeys([data_type, *(step.name for step in saga.steps)], data_type)
        takers += ((data_type, step.codec.name) for step in saga.steps)
    # A handler that hangs also shows as a message that is long in hand, which tells nothing more.
    hanging = {name for kind, name, _ in stalls if kind == "work"}
    explained = {("work", type_name, None) for name, type_name in takers if name in hanging - {type_name}}
    for it in (stall for name, stall in stalls.items() if name not in explained):
        what = f"{it.name} {_STALLS.get(it.kind, 'makes no progress')}"
        yield Troubled(
            saga=sagas.get(it.name),
            key=it.key,
            endpoint=bus.name,
            what=what,
            detail=it.detail,
            since=it.since,
        )


def _being_retried(it: Delivery) -> Troubled:
    item = Troubled(
        endpoint=it.endpoint,
        what=f"{it.type} failed" + (f" on attempt {it.attempt}" if it.attempt else ""),
        detail=error_text(it.error_type, it.reason),
        since=it.at,
        next_try=it.next_try,
    )
    if it.overdue:
        item = replace(item, what=f"{item.what}, and there is no news of its next try")
    saga = it.saga or it.sender
    return item if saga is None else replace(item, saga=saga.saga, key=saga.key, instance=saga.instance)


def _late_timer(source: TimerSource, row: TimeoutRecord) -> Troubled:
    detail = "It was taken, and has not been finished." if row.claims else "No worker has taken it."
    it = Troubled(endpoint=source.endpoint, what="A damaged timer", detail=detail, since=row.due_at)
    with suppress(StoredFormatError):
        timer = read_payload(row.payload)
        it = replace(it, what=f"The {_TIMERS[source.kind]} {timer.type}")
        if (saga := saga_of(timer)) is not None:
            it = replace(it, saga=saga.data_type, key=saga.key, instance=saga.instance)
    return it


def _distinct(texts: list[str | None]) -> list[str]:
    return list(dict.fromkeys(filter(None, texts)))
