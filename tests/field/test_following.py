"""On every broker and store, a saga's view follows its request from a failure to its answer."""

from contextlib import AsyncExitStack, aclosing
from datetime import timedelta

from servicebus import RetryPolicy
from servicebus.operations.connections import Connections
from servicebus.operations.deliveries import read_deliveries, recent_deliveries
from servicebus.operations.instances import instance
from servicebus.operations.whereabouts import timer_rows
from tests.operations.orders import OrderPlaced, Shop
from tests.waiting import eventually


async def test_a_failing_request_is_noted_and_so_is_its_end(addresses):
    retry = RetryPolicy(attempts=1000, first_delay=timedelta(milliseconds=200), factor=1)
    options = {"transport": addresses[0], "store": addresses[1], "retry": retry}
    shop = Shop(errors={"charge": ValueError("declined")}, options=options, ships=True)
    async with AsyncExitStack() as stack:
        for bus in shop.buses:
            await stack.enter_async_context(bus.consuming())
        connections = await stack.enter_async_context(aclosing(Connections(shop.buses)))
        saga = connections.catalog.find("Order")
        await shop.orders.send(OrderPlaced("42", 100))

        await eventually(lambda: recent_deliveries(connections))
        order = await instance(connections, None, saga, "42")
        [request], [timeout] = order.messages.failing, order.messages.timers
        assert (request.type, request.state, request.reason) == ("ChargeCard", "retrying", "declined")
        rows = await timer_rows(
            connections, shop.orders, saga.data_type, saga.store, [timeout.id, request.message_id]
        )
        assert [row and row.due_at for row in rows.values()] == [timeout.due_at, None]

        async def handled():
            notes = await read_deliveries(connections, [request.message_id])
            return [it.state for it in notes[request.message_id]] == ["handled"]

        shop.errors.clear()
        await eventually(handled)
        assert await recent_deliveries(connections) == []
