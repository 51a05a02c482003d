"""The routes that read one saga."""

import asyncio
from typing import Annotated, Final

from msgspec import Meta
from msgspec.structs import asdict

from servicebus.dashboard.api import Api
from servicebus.dashboard.routing import route
from servicebus.dashboard.shapes import Asked, Text
from servicebus.drivers.urls import redact
from servicebus.errors import ServiceBusError
from servicebus.operations.history import Timeline, read_timeline
from servicebus.operations.instances import Detail, detail
from servicebus.operations.parked import PoisonPage
from servicebus.operations.poison_entries import Selection

_POISON_SECONDS: Final = 3.0


class HistoryQuery(Asked, frozen=True):
    limit: Annotated[int, Meta(ge=1, le=100)] = 50
    before: Annotated[str, Meta(description="The `next` of the page before.")] | None = None


class Instance(Detail, frozen=True):
    """`poisoned` has the parked messages with its key, unless `poison_problem` says why not."""

    poisoned: PoisonPage | None
    poison_problem: str | None


@route("GET", "/instances/{saga}/{key}")
async def get_instance(api: Api, saga: Text, key: Text) -> Instance:
    """One saga: its state, what it waits for, and what it has to do with."""
    found = asdict(await detail(api.connections, api.connections.catalog.find(saga), key))
    try:
        poisoned = await asyncio.wait_for(api.parked.find(Selection(saga_key=key), limit=50), _POISON_SECONDS)
    except (ServiceBusError, TimeoutError) as error:
        problem = redact(str(error)) or "The poison queue has not been read yet. Ask again soon."
        return Instance(**found, poisoned=None, poison_problem=problem)
    return Instance(**found, poisoned=poisoned, poison_problem=None)


@route("GET", "/instances/{saga}/{key}/history")
async def get_history(api: Api, saga: Text, key: Text, query: HistoryQuery) -> Timeline:
    """Its transitions, newest first. There are none if its type keeps no history."""
    registered = api.connections.catalog.find(saga)
    async with api.connections.opened(registered.store) as store:
        return await read_timeline(store, registered.data_type, key, limit=query.limit, before=query.before)
