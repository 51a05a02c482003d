"""What holds an endpoint's messages back: its pauses, and those of its limits that have tripped."""

from contextlib import AbstractAsyncContextManager, AsyncExitStack
from datetime import datetime

import msgspec

from servicebus.bus import Bus, view_of
from servicebus.endpoint.holds import count_waiting, tripped_keys
from servicebus.formats.waiting import PAUSES
from servicebus.pipeline.pauses import described, pauses_row
from servicebus.pipeline.shared_store import SharedStore
from servicebus.ports.clock import from_millis
from servicebus.ports.diagnostics import Examination, Remark

_MOST_ENDPOINTS = 1000


class PauseView(msgspec.Struct, frozen=True):
    kind: str
    name: str
    actor: str
    reason: str
    at: datetime
    waiting: int | None
    """How many messages wait in the store. Those of a paused endpoint mostly stay in its queue."""
    text: str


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
