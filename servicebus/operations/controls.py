"""Each endpoint's pauses, limits and schedules, as the overview shows them."""

import asyncio

import msgspec

from servicebus.bus import Bus, view_of
from servicebus.operations.connections import Connections
from servicebus.operations.pauses import LimitView, PauseView, limits_of, pauses_of
from servicebus.operations.readings import problem_of
from servicebus.operations.schedules import Schedules, ScheduleView
from servicebus.pipeline.shared_store import SharedStore


class EndpointControls(msgspec.Struct):
    """`types` and `handlers` may be paused. Without a shared store, nothing is `pausable`."""

    endpoint: str
    pausable: bool
    types: list[str]
    handlers: list[str]
    pauses: list[PauseView] = []
    limits: list[LimitView] = []
    schedules: list[ScheduleView] = []
    problem: str | None = None


class Controls(msgspec.Struct, frozen=True):
    endpoints: list[EndpointControls]


async def controls(connections: Connections) -> Controls:
    return Controls(await asyncio.gather(*(_of_endpoint(connections, bus) for bus in connections.buses)))


async def _of_endpoint(connections: Connections, bus: Bus) -> EndpointControls:
    view = view_of(bus)
    shared, known = view.adapters().shared, view.registry.handlers_and_types()
    types, handlers = sorted({name for _, name in known}), sorted({name for name, _ in known})
    it = EndpointControls(bus.name, shared is not None, types, handlers)

    async def read(store: SharedStore) -> None:
        async with connections.opened(store.rows):
            it.pauses = await pauses_of(store, bus.name)
            it.limits = await limits_of(store, bus)
            it.schedules = await Schedules(bus, connections).list()

    if shared is not None:
        it.problem = await problem_of(shared.rows, read(shared))
    return it
