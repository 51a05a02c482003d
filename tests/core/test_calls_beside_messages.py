"""A direct call, in a process that is also handling its saga's messages."""

import asyncio
from datetime import timedelta

from servicebus.dsl import define_saga, define_signal
from servicebus.stores import InMemorySagaStore
from servicebus.testing import Harness
from servicebus.transports import InMemoryTransport
from tests.core.counting import Add, Open, bus_with
from tests.waiting import eventually

PING = define_signal("ping")


def pinged():
    def ping(saga, payload):
        saga.state["pings"] += 1

    builder = define_saga("Pinged").state({"pings": 0}).correlate("key").on_signal(PING, ping)
    return builder.on(Open, lambda *_: None).on(Add, lambda *_: None).build()


async def test_middleware_can_cancel_the_saga_of_the_message_in_hand():
    bus = bus_with(saga := pinged())

    @bus.incoming
    async def stop_fraud(message, context, proceed):
        if isinstance(message, Add):
            assert await bus.cancel(saga, message.key, "fraud")
        else:
            await proceed()

    async with Harness(bus) as harness:
        await harness.deliver(Open("a"))
        await harness.deliver(Add("a"))

        assert (await bus.instance(saga, "a")).status == "cancelled"


async def test_a_workers_stop_leaves_a_call_to_finish():
    store, saved, answer, begun = InMemorySagaStore(), asyncio.Event(), asyncio.Event(), asyncio.Event()
    options = {"transport": InMemoryTransport(), "store": store, "shutdown_timeout": timedelta(0)}
    bus, update = bus_with(saga := pinged(), **options), store.update

    async def answer_late(*arguments):
        token = await update(*arguments)
        saved.set()
        await answer.wait()
        return token

    @bus.incoming
    async def hang(message, context, proceed):
        if isinstance(message, Add):
            begun.set()
            await asyncio.Event().wait()
        await proceed()

    async with bus:
        async with bus.consuming():
            await bus.send(Open("a"))
            await eventually(lambda: bus.find(saga, "a"))
            store.update = answer_late
            call = asyncio.create_task(bus.signal(saga, "a", PING))
            await saved.wait()
            await bus.send(Add("a"))
            await begun.wait()
        answer.set()

        assert await call is True
        assert await bus.find(saga, "a") == {"pings": 1}
