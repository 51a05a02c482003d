"""The routes that list types of saga, and find and watch instances."""

from collections.abc import AsyncGenerator
from datetime import datetime, timedelta
from typing import Annotated

import msgspec
from msgspec import Meta

from servicebus.dashboard.api import Api
from servicebus.dashboard.routing import route
from servicebus.dashboard.shapes import Asked, Limit, Seconds, Text
from servicebus.operations.definitions import Description
from servicebus.operations.events import Event
from servicebus.operations.search import Found, Search, search

HEARTBEAT_SECONDS = 30.0


class InstanceQuery(Asked, frozen=True):
    saga: Text | None = None
    status: Annotated[Text, Meta(description="A status, or `open`, or `paused`.")] | None = None
    key: Annotated[Text, Meta(description="The whole key.")] | None = None
    key_prefix: Annotated[str, Meta(max_length=1024)] = ""
    find: Annotated[str, Meta(max_length=1024, description="A key, its start, or a second key.")] = ""
    where: Annotated[list[str], Meta(description="A searchable field and its value: `tenant=acme`.")] = (
        msgspec.field(default_factory=list)
    )
    older_than: Seconds | None = None
    newer_than: Seconds | None = None
    limit: Limit = 50
    offset: Annotated[int, Meta(ge=0, le=10_000, description="To go further, use `after`.")] = 0
    after: Annotated[str, Meta(description="The `next` of the page before.")] | None = None
    count: Annotated[bool, Meta(description="Count for `total`, by `saga` and `status` only.")] = False


class FeedQuery(Asked, frozen=True):
    saga: Text | None = None
    key: Annotated[Text, Meta(description="Only this key, which is then watched however old.")] | None = None


class Descriptions(msgspec.Struct, frozen=True):
    items: list[Description]


@route("GET", "/sagas")
async def list_definitions(api: Api) -> Descriptions:
    """Every type of saga."""
    return Descriptions([it.describe() for it in api.connections.catalog])


@route("GET", "/sagas/{saga}")
async def get_definition(api: Api, saga: Text) -> Description:
    """One type of saga: its style, messages, signals and steps."""
    return api.connections.catalog.find(saga).describe()


@route("GET", "/instances")
async def list_instances(api: Api, query: InstanceQuery) -> Found:
    """Search by type, status, key, age and searchable fields."""
    wanted = Search(
        saga=query.saga,
        status=query.status,
        key=query.key,
        prefix=query.key_prefix,
        find=query.find,
        created_since=_ago(api, query.newer_than),
        created_before=_ago(api, query.older_than),
        where=tuple(query.where),
    )
    return await search(
        api.connections,
        wanted,
        after=query.after,
        limit=query.limit,
        offset=query.offset,
        count=query.count,
    )


@route("GET", "/subscribe")
async def subscribe(api: Api, query: FeedQuery) -> AsyncGenerator[Event, None]:
    """Server-sent events, each with an Event as its data."""
    saga = query.saga and api.connections.catalog.find(query.saga).data_type
    return api.feed.events(saga, query.key, HEARTBEAT_SECONDS)


def _ago(api: Api, seconds: float | None) -> datetime | None:
    return None if seconds is None else api.connections.clock.now() - timedelta(seconds=seconds)
