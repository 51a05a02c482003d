"""What the broker and the timeout store can tell of a message that there is no news of."""

import asyncio
from collections.abc import Collection
from contextlib import AsyncExitStack, suppress
from datetime import datetime, timedelta
from typing import Final

from servicebus.bus import Bus, view_of
from servicebus.errors import QueueNotFoundError, ServiceBusError
from servicebus.operations.connections import Connections
from servicebus.pipeline.pauses import pauses_row
from servicebus.ports.store import ISagaStore, TimeoutRecord
from servicebus.ports.timers import listing_of
from servicebus.ports.transport import IQueueListing

_PATIENCE_SECONDS: Final = 2.0
_USUAL_WAIT: Final = timedelta(seconds=5)
_NEIGHBOURS: Final = 4


async def about_queue(
    connections: Connections, sender: Bus, source: str, queue: str, since: datetime
) -> str | None:
    """Give a clause on how the queue stands now, or None if the broker does not tell in time."""
    with suppress(ServiceBusError, TimeoutError):
        async with asyncio.timeout(_PATIENCE_SECONDS):
            if await _is_paused(connections, queue):
                return f"{queue} is paused"
            async with connections.connection(sender) as connection:
                try:
                    depth = await connection.depth(queue)
                except QueueNotFoundError:
                    await connection.depth(source)  # Without the saga's own queue, this is another broker.
                    return f"the broker has no queue called {queue}"
            if not depth:
                return f"no message is ready in {queue}"
            waiting = f"{depth:,} {'message waits' if depth == 1 else 'messages wait'} in {queue}"
            if connections.clock.now() - since > _USUAL_WAIT and isinstance(sender.transport, IQueueListing):
                listed = await sender.transport._list_queues([queue])
                if any(it.name == queue and it.consumers == 0 for it in listed):
                    return f"{waiting}, which has no worker"
            return waiting
    return None


async def _is_paused(connections: Connections, endpoint: str) -> bool:
    for bus in connections.buses:
        if bus.name == endpoint and (shared := view_of(bus).adapters().shared) is not None:
            async with connections.opened(shared.rows):
                pauses = (await pauses_row(shared, endpoint).read()).pauses
            return any(it.target.kind == "endpoint" for it in pauses)
    return False


async def timer_rows(
    connections: Connections, bus: Bus, saga: str, store: ISagaStore, ids: Collection[str]
) -> dict[str, TimeoutRecord | None]:
    """Give each timer's row, or None if it has none. If the store cannot tell, the result is empty."""
    with suppress(ServiceBusError, TimeoutError):
        async with asyncio.timeout(_PATIENCE_SECONDS), AsyncExitStack() as stack:
            adapters = view_of(bus).adapters()
            storage = next((it for it in adapters.storages.values() if it.data_type == saga), None)
            timeouts = getattr(store, "timeouts", None) if storage is None else storage.timeouts
            if not ids or (listing := listing_of(timeouts)) is None:
                return {}
            for owner in adapters.openable:
                if getattr(owner, "timeouts", owner) is timeouts:
                    await stack.enter_async_context(connections.opened(owner))
            # A command's row has its endpoint behind its id.
            pages = await asyncio.gather(*(listing._scan(id[:-1], _NEIGHBOURS, ()) for id in ids))
            return {
                id: next((row for row in page.rows if row.id in (id, f"{id}:{bus.name}")), None)
                for id, page in zip(ids, pages, strict=True)
            }
    return {}
