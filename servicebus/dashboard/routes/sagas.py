"""The routes that read one saga."""

from typing import Annotated

from msgspec import Meta

from servicebus.dashboard.api import Api
from servicebus.dashboard.routing import route
from servicebus.dashboard.shapes import Asked, Text
from servicebus.operations.following import Messages, follow
from servicebus.operations.history import Timeline, read_timeline
from servicebus.operations.instances import Instance, instance
from servicebus.ports.store import SagaKey


class MessagesQuery(Asked, frozen=True):
    before: Annotated[str, Meta(description="The `next` of the history's page before.")] | None = None


class HistoryQuery(MessagesQuery, frozen=True):
    limit: Annotated[int, Meta(ge=1, le=100)] = 50


@route("GET", "/instances/{saga}/{key}")
async def get_instance(api: Api, saga: Text, key: Text) -> Instance:
    """One saga: its state, what it waits for, and what it has to do with."""
    return await instance(api.connections, api.parked, api.connections.catalog.find(saga), key)


@route("GET", "/instances/{saga}/{key}/history")
async def get_history(api: Api, saga: Text, key: Text, query: HistoryQuery) -> Timeline:
    """Its transitions, newest first. There are none if its type keeps no history."""
    registered = api.connections.catalog.find(saga)
    async with api.connections.opened(registered.store) as store:
        return await read_timeline(store, registered.data_type, key, limit=query.limit, before=query.before)


@route("GET", "/instances/{saga}/{key}/messages")
async def get_messages(api: Api, saga: Text, key: Text, query: MessagesQuery) -> Messages:
    """What became of the messages in 50 of its transitions. The saga itself has those of the latest."""
    it = api.connections.catalog.find(saga)
    name = SagaKey(it.data_type, key)
    return (await follow(api.connections, api.parked, it.store, name, before=query.before)).messages
