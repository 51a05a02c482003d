"""The routes of pauses, limits and schedules."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from servicebus.bus import Bus, view_of
from servicebus.dashboard.api import Api
from servicebus.dashboard.routing import route
from servicebus.dashboard.shapes import Asked, Text
from servicebus.errors import UsageError
from servicebus.operations.controls import Controls, controls
from servicebus.operations.schedules import Schedules, ScheduleView, Sent
from servicebus.operations.views import NotFoundError


class Reasoned(Asked, frozen=True):
    reason: Annotated[str, Meta(max_length=200)] = ""


class PauseCall(Reasoned, frozen=True):
    """With neither a type nor a handler, it is for the whole endpoint."""

    type: Text | None = None
    handler: Text | None = None


class Changed(msgspec.Struct, frozen=True):
    """`changed` is false if it was so already."""

    changed: bool


@route("GET", "/controls")
async def list_controls(api: Api) -> Controls:
    """Each endpoint's pauses, limits and schedules."""
    return await controls(api.connections)


@route("POST", "/endpoints/{endpoint}/{action}")
async def change_pause(
    api: Api, endpoint: Text, action: Literal["pause", "resume"], body: PauseCall, user: str
) -> Changed:
    """Pause or resume an endpoint, a type of message or a handler. Workers follow within two seconds."""
    bus = _bus(api, endpoint)
    async with bus:
        change = bus.pause if action == "pause" else bus.resume
        return Changed(await change(body.type, handler=body.handler, actor=user, reason=body.reason.strip()))


@route("POST", "/endpoints/{endpoint}/schedules/{name}/run", 202)
async def run_schedule(api: Api, endpoint: Text, name: Text, body: Reasoned, user: str) -> Sent:
    """Queue an extra tick now, even in a pause. It has not been handled yet."""
    return await Schedules(_bus(api, endpoint), api.connections).run(name, actor=user, reason=body.reason)


@route("POST", "/endpoints/{endpoint}/schedules/{name}/{action}")
async def change_schedule(
    api: Api, endpoint: Text, name: Text, action: Literal["pause", "resume"], body: Reasoned, user: str
) -> ScheduleView:
    """Pause or resume a schedule."""
    schedules = Schedules(_bus(api, endpoint), api.connections)
    change = schedules.pause if action == "pause" else schedules.resume
    return await change(name, actor=user, reason=body.reason)


def _bus(api: Api, endpoint: str) -> Bus:
    buses = {bus.name: bus for bus in api.connections.buses}
    if endpoint not in buses:
        raise NotFoundError(f"There is no endpoint {endpoint!r:.200}. Those here are: {', '.join(buses)}.")
    if view_of(buses[endpoint]).adapters().shared is None:
        raise UsageError(
            f"The workers of {endpoint!r} share no store to keep this in. Give its Bus a store=."
        )
    return buses[endpoint]
