"""What holds an endpoint's messages back: its pauses and its limits."""

from contextlib import AbstractAsyncContextManager, AsyncExitStack, suppress
from datetime import datetime
from typing import Literal

import msgspec

from servicebus.bus import Bus, view_of
from servicebus.drivers.urls import redact
from servicebus.endpoint.holds import count_waiting, tripped_keys
from servicebus.errors import StoredFormatError
from servicebus.formats.timers import read_payload
from servicebus.formats.waiting import PAUSES, WaitingList, lists_queue
from servicebus.pipeline.pauses import described, pauses_row
from servicebus.pipeline.shared_store import SharedStore
from servicebus.ports.clock import from_millis
from servicebus.ports.diagnostics import Examination, Remark
from servicebus.ports.timers import listing_of

_MOST_ENDPOINTS = 1000
_MOST_LISTS = 50


class PauseView(msgspec.Struct, frozen=True):
    kind: str
    name: str
    actor: str
    reason: str
    at: datetime
    waiting: int | None
    """How many messages wait in the store. Those of a paused endpoint mostly stay in its queue."""
    text: str


class LimitView(msgspec.Struct, frozen=True):
    """`tripped` describes the first keys that are. With `more_waiting`, only some keys were counted."""

    name: str
    rate: int | None
    per_seconds: float
    concurrency: int | None
    trip_after: int | None
    keyed: bool
    state: Literal["open", "limiting", "tripped"]
    tripped: list[str]
    waiting: int | None
    more_waiting: bool


async def limits_of(store: SharedStore, bus: Bus) -> list[LimitView]:
    """The store must be open. Only the messages of this endpoint are counted."""
    limits, views = view_of(bus).limits(), []
    in_use, more = (
        await _lists_in_use(store, bus.name) if any(it.key for it in limits.values()) else ((), False)
    )
    for name, it in sorted(limits.items()):
        keyed = it.key is not None
        lists = (
            [w for w in in_use if (w.kind, w.name) == ("limit", name)]
            if keyed
            else [WaitingList("limit", name)]
        )
        counts = [await count_waiting(store, bus.name, waiting) for waiting in lists]
        waiting = None if None in counts else sum(filter(None, counts))
        tripped = list(map(redact, (await tripped_keys(store, name)).values())) if it.trip_after else []
        state: Literal["open", "limiting", "tripped"] = (
            "tripped" if tripped else "limiting" if waiting else "open"
        )
        rule = it.rate, it.per.total_seconds(), it.concurrency, it.trip_after
        views.append(LimitView(name, *rule, keyed, state, tripped, waiting, keyed and more))
    return views


async def _lists_in_use(store: SharedStore, endpoint: str) -> tuple[set[WaitingList], bool]:
    """Each waiting list that is not empty has a timer. Also say whether there are more."""
    if (timers := listing_of(store.timers)) is None:
        return set(), True
    found, rows = set(), await timers._first(lists_queue(endpoint), _MOST_LISTS + 1)
    for row in rows[:_MOST_LISTS]:
        with suppress(StoredFormatError):
            found.add(WaitingList.in_timer(read_payload(row.payload)))
    return found, len(rows) > _MOST_LISTS


async def pauses_of(store: SharedStore, endpoint: str) -> list[PauseView]:
    """The store must be open."""
    views = []
    for it in (await pauses_row(store, endpoint).read()).pauses:
        waiting = await count_waiting(store, endpoint, it.target)
        text = described(it) + (f" Messages that wait for it in the store: {waiting:,}." if waiting else "")
        views.append(
            PauseView(it.target.kind, it.target.name, it.actor, it.reason, from_millis(it.at), waiting, text)
        )
    return views


async def examine_holds(store: SharedStore, bus: Bus | None) -> Examination:
    """Without a bus, tell of every endpoint and limit in the store."""
    remarks: list[Remark] = []
    async with AsyncExitStack() as stack:
        if isinstance(store.rows, AbstractAsyncContextManager):
            await stack.enter_async_context(store.rows)
        rows = [] if bus else await store.rows.list_sagas(data_type=PAUSES, limit=_MOST_ENDPOINTS)
        for endpoint in [bus.name] if bus else [row.key.correlation_id for row in rows]:
            advice = f"End it with servicebus resume, on the bus {endpoint!r}."
            remarks += (Remark("warning", it.text, advice) for it in await pauses_of(store, endpoint))
        advice = "Mend what its handlers call. The first probe that succeeds ends this."
        for name in view_of(bus).limits() if bus else [None]:
            remarks += (Remark("warning", it, advice) for it in (await tripped_keys(store, name)).values())
    return Examination(remarks)
