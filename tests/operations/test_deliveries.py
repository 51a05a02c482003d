"""Tools learn from notes what became of the messages that did not succeed at once."""

from dataclasses import dataclass
from datetime import timedelta

from servicebus import Bus, Process, ProcessData, RetryPolicy
from servicebus.operations.connections import Connections
from servicebus.operations.deliveries import read_deliveries, recent_deliveries, saga_deliveries
from servicebus.testing import Harness

SECOND = timedelta(seconds=1)


@dataclass
class Pay:
    key: str


def failing_bus(errors, **options):
    """Its saga raises each of the errors in turn."""
    process = Process("Order", ProcessData, correlate_by="key")

    @process.starts_with
    async def pay(message: Pay, data, context):
        if errors:
            raise errors.pop(0)

    bus = Bus("orders", retry=RetryPolicy(attempts=3), **options)
    bus.include(process)
    return bus


async def states(connections, id="m"):
    return [(it.state, it.attempt) for it in (await read_deliveries(connections, [id])).get(id, ())]


async def test_a_message_is_followed_from_its_failure_to_its_success():
    bus = failing_bus([ValueError("no funds")])
    async with Harness(bus, raise_errors=False) as harness:
        connections = Connections([bus])
        await harness.deliver(Pay("42"), message_id="m")

        [failing] = await saga_deliveries(connections, "orders.Order", "42")
        assert (failing.state, failing.error_type, failing.reason) == ("retrying", "ValueError", "no funds")
        assert failing.next_try == harness.now + SECOND
        assert await recent_deliveries(connections) == [failing]

        await harness.advance(SECOND)
        assert await states(connections) == [("handled", 2)]
        assert await saga_deliveries(connections, "orders.Order", "42") == []
        assert await recent_deliveries(connections) == []
        await connections.aclose()
