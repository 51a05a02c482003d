"""Where a broker cannot list subscriptions, the tools go by the endpoint's row."""

from contextlib import aclosing

from servicebus.bus import Bus, view_of
from servicebus.endpoint.predecessors import endpoint_row
from servicebus.formats.endpoints import EndpointState
from servicebus.operations.connections import Connections
from servicebus.ports.diagnostics import IExaminedStore
from servicebus.ports.transport import IUnsubscribingTransport


async def forget_subscription(
    bus: Bus, endpoint: str, type_name: str, broker: IUnsubscribingTransport
) -> None:
    def forget(state: EndpointState) -> None:
        topic = broker._topic_of(type_name)
        state.subscriptions = [it for it in state.subscriptions if broker._topic_of(it) != topic]

    if (shared := view_of(bus).adapters().shared) is None:
        return
    if isinstance(shared.rows, IExaminedStore) and not (await shared.rows._examine_sagas()).used:
        return
    async with aclosing(Connections([bus])) as connections, connections.opened(shared.rows):
        await endpoint_row(shared, endpoint).change(forget)
