"""The routes about the whole system."""

from datetime import datetime
from importlib.metadata import version

import msgspec

from servicebus.dashboard.api import Api
from servicebus.dashboard.routing import route
from servicebus.operations.overview import Overview


class About(msgspec.Struct, frozen=True):
    """`endpoint` is the first of `endpoints`."""

    endpoint: str
    endpoints: list[str]
    read_only: bool
    user: str
    version: str
    now: datetime


@route("GET", "/describe")
async def describe(api: Api, user: str) -> About:
    """The endpoints shown, whether changes are allowed, and who the caller is."""
    names, now = [bus.name for bus in api.connections.buses], api.connections.clock.now()
    return About(names[0], names, api.read_only, user, version("servicebus"), now)


@route("GET", "/overview")
async def overview(api: Api) -> Overview:
    """Queue depths, sagas by status, rates, overdue timeouts, unsent effects and waiting workflows."""
    return await api.overviews.latest()
