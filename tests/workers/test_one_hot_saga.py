import asyncio

import pytest

from tests.waiting import eventually
from tests.workers.app import Add, FanOut

# These try the store more than the transport, so each store runs once.
pytestmark = [
    pytest.mark.slow,
    pytest.mark.parametrize("stack", ["sqlite", "postgresql", "rabbitmq+mongodb"], indirect=True),
]


async def test_a_thousand_messages_sent_twice_to_three_workers_count_a_thousand(stack):
    service = await stack.start(workers=3)

    await asyncio.gather(*(stack.bus.send(Add("hot"), message_id=f"m{n // 2}") for n in range(2000)))

    await stack.tally("hot", lambda data: data.count >= 1000)
    await stack.drain(service)
    assert (await stack.tally("hot")).count == 1000
    assert sorted(event["Count"] for event in (await stack.events("Counted")).values()) == list(
        range(1, 1001)
    )
    assert await stack.poisoned() == []


async def test_a_saga_counts_the_replies_to_a_thousand_commands_on_four_workers_and_completes_once(stack):
    service = await stack.start(workers=4)

    await stack.bus.send(FanOut("wide", 1000))

    await eventually(lambda: stack.connection.depth("events"), within=90)
    await stack.drain(service)
    assert (await stack.tally("wide")).count == 1000
    assert list((await stack.events("Finished")).values()) == [{"Count": 1000}]
    assert await stack.poisoned() == []
