"""Which workers there are and how many messages they take, going by their heartbeats."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from typing import Final, Literal

import msgspec

from servicebus.bus import Bus, view_of
from servicebus.engine.paging import rows_of
from servicebus.formats.heartbeats import HEARTBEATS, KEPT_MS, MINUTE_MS, HeartbeatState, key_prefix
from servicebus.operations.connections import Connections
from servicebus.operations.readings import problem_of
from servicebus.pipeline.shared_store import SharedStore
from servicebus.ports.clock import from_millis, to_millis
from servicebus.ports.diagnostics import Examination, Remark
from servicebus.ports.store import SagaKey

_SILENT_AFTER_MS: Final = 30_000
"""This is three beats."""
_MOST_ENDED: Final = 20
_STATES: Final = ("live", "silent", "stopped")


class StallView(msgspec.Struct, frozen=True):
    kind: str
    name: str
    since: datetime
    detail: str
    key: str | None


class WorkerView(msgspec.Struct, frozen=True):
    """All is as of `seen_at`. A `silent` worker was killed, hangs, or cannot write to its store."""

    id: str
    host: str
    pid: int
    state: Literal["live", "silent", "stopped"]
    started_at: datetime
    seen_at: datetime
    in_hand: int
    outage: str | None
    stalls: list[StallView]


class Minute(msgspec.Struct):
    """The messages of the minute that begins at `at`."""

    at: datetime
    handled: int = 0
    retried: int = 0
    parked: int = 0


class EndpointWorkers(msgspec.Struct):
    """If no worker is known to be live, `live` is null, and `unknown` or `problem` says why.

    `workers` has all the live ones, and the latest others. `minutes` leaves out those in which none reported.
    """

    endpoint: str
    live: int | None = None
    silent: int = 0
    workers: list[WorkerView] = []
    minutes: list[Minute] = []
    unknown: str | None = None
    problem: str | None = None


class Workers(msgspec.Struct, frozen=True):
    at: datetime
    endpoints: list[EndpointWorkers]


async def workers(connections: Connections) -> Workers:
    endpoints = await asyncio.gather(*(_of_endpoint(connections, bus) for bus in connections.buses))
    return Workers(connections.clock.now(), endpoints)


async def _heartbeats(store: SharedStore, endpoint: str, now: datetime) -> dict[str, HeartbeatState]:
    """Give them by the worker's id. A row that is damaged or has expired is left out."""
    found, prefix = {}, key_prefix(endpoint)
    async for row in rows_of(store.rows, HEARTBEATS, prefix):
        with suppress(msgspec.ValidationError):
            it = msgspec.convert(row.data, HeartbeatState)
            if it.endpoint == endpoint and it.seen_at > to_millis(now) - KEPT_MS:
                found[row.key.correlation_id.removeprefix(prefix)] = it
    return found


def _views(beats: dict[str, HeartbeatState], now: datetime) -> list[WorkerView]:
    """The live ones come first, in an order that holds still, and then the latest to fall silent or stop."""

    def order(it: WorkerView) -> tuple[int, float]:
        return _STATES.index(it.state), -(it.started_at if it.state == "live" else it.seen_at).timestamp()

    return sorted((_view(id, it, to_millis(now)) for id, it in beats.items()), key=order)


async def examine_workers(connections: Connections, bus: Bus) -> Examination:
    """Tell `doctor` what the live workers name as stalled."""
    stalls = {(it.kind, it.name): it.detail for it in await _live_stalls(connections, bus)}
    return Examination([Remark("warning", f"{name} has stalled. {it}") for (_, name), it in stalls.items()])


async def stalled_since(connections: Connections, bus: Bus, saga: SagaKey) -> datetime | None:
    """Say since when this saga has made no progress, if a live worker names it as stalled."""
    stalls = await _live_stalls(connections, bus)
    return min((it.since for it in stalls if (it.name, it.key) == saga), default=None)


async def _live_stalls(connections: Connections, bus: Bus) -> list[StallView]:
    found = await _of_endpoint(connections, bus)
    return [stall for worker in found.workers if worker.state == "live" for stall in worker.stalls]


async def _of_endpoint(connections: Connections, bus: Bus) -> EndpointWorkers:
    it = EndpointWorkers(bus.name)

    async def read() -> None:
        assert store is not None
        async with connections.opened(store.rows):
            beats = await _heartbeats(store, bus.name, now)
        views = _views(beats, now)
        live, it.silent = (sum(view.state == state for view in views) for state in ("live", "silent"))
        it.live, it.workers = live or None, views[: live + _MOST_ENDED]
        it.minutes = _minutes(list(beats.values()), to_millis(now))
        if not live:
            it.unknown = (
                f"No worker of {bus.name!r} is reporting, so it is not known whether any runs. "
                "One of the first release does not report, nor does one that cannot write to its store."
            )

    now, store = connections.clock.now(), view_of(bus).adapters().seen_by_others
    if store is None:
        it.unknown = (
            f"The workers of {bus.name!r} are not known, since they share no store to report in. "
            "Give its Bus a store= that is not in memory."
        )
    else:
        it.problem = await problem_of(store.rows, read())
    return it


def _view(id: str, it: HeartbeatState, now: int) -> WorkerView:
    return WorkerView(
        id,
        it.host,
        it.pid,
        "stopped" if it.stopped else "silent" if now - it.seen_at > _SILENT_AFTER_MS else "live",
        from_millis(it.started_at),
        from_millis(it.seen_at),
        it.in_hand,
        it.outage,
        [StallView(s.kind, s.name, from_millis(s.since), s.detail, s.key) for s in it.stalls],
    )


def _minutes(beats: Sequence[HeartbeatState], now: int) -> list[Minute]:
    latest = now - now % MINUTE_MS
    minutes = {
        at: Minute(from_millis(at))
        for at in range(latest - KEPT_MS + MINUTE_MS, latest + 1, MINUTE_MS)
        if any(it.started_at < at + MINUTE_MS and at <= it.seen_at for it in beats)
    }
    for at, handled, retried, parked in (counts for it in beats for counts in it.minutes):
        if (minute := minutes.get(at)) is not None:
            minute.handled += handled
            minute.retried += retried
            minute.parked += parked
    return list(minutes.values())
