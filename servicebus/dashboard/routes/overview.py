"""The routes about the whole system."""

from datetime import datetime
from importlib.metadata import version
from typing import Annotated

import msgspec

from servicebus.dashboard.api import Api
from servicebus.dashboard.routing import route
from servicebus.dashboard.shapes import Asked
from servicebus.operations.overview import Overview
from servicebus.operations.trouble import Kind, TroubleCounts, TroublePage
from servicebus.operations.workers import Workers


class About(msgspec.Struct, frozen=True):
    """`endpoint` is the first of `endpoints`."""

    endpoint: str
    endpoints: list[str]
    read_only: bool
    user: str
    version: str
    now: datetime


class TroubleQuery(Asked, frozen=True):
    limit: Annotated[int, msgspec.Meta(ge=1, le=200)] = 50
    offset: Annotated[int, msgspec.Meta(ge=0)] = 0


@route("GET", "/describe")
async def describe(api: Api, user: str) -> About:
    """The endpoints shown, whether changes are allowed, and who the caller is."""
    names, now = [bus.name for bus in api.connections.buses], api.connections.clock.now()
    return About(names[0], names, api.read_only, user, version("servicebus"), now)


@route("GET", "/overview")
async def overview(api: Api) -> Overview:
    """Queue depths, sagas by status, rates, overdue timeouts, unsent effects and waiting workflows."""
    return await api.overview.get()


@route("GET", "/workers")
async def list_workers(api: Api) -> Workers:
    """Each endpoint's workers, and the messages that they handled, retried and parked in the last hour."""
    return await api.workers.get()


@route("GET", "/trouble")
async def count_trouble(api: Api) -> TroubleCounts:
    """How much there is of each kind of trouble."""
    return await api.troubles.counts()


@route("GET", "/trouble/{kind}")
async def list_trouble(api: Api, kind: Kind, query: TroubleQuery) -> TroublePage:
    """One kind of trouble, with the sagas that it holds up."""
    return await api.troubles.page(kind, limit=query.limit, offset=query.offset)
