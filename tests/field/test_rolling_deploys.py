"""Two versions of an endpoint, side by side on one queue."""

from dataclasses import dataclass
from datetime import timedelta

from servicebus import RetryPolicy
from tests.core.counting import counter
from tests.field.site import consuming
from tests.waiting import eventually


@dataclass
class Shipped:
    number: int


async def test_no_event_is_lost_to_a_worker_that_does_not_handle_it_yet(site):
    retry = RetryPolicy(attempts=1, wait_for_saga=timedelta(minutes=2))
    old, new = (site.bus(counter(), retry=retry, concurrency=8) for _ in range(2))
    attempts = {}

    @new.handler
    async def shipped(message: Shipped, context):
        attempts[message.number] = context.attempt

    async with new, consuming(old):
        await new.publish(Shipped(0))
        await eventually(lambda: old._workers[0].receiver.last_consumed_at)
        async with consuming(new):
            for number in range(1, 200):
                await new.publish(Shipped(number))
            await eventually(lambda: len(attempts) == 200, within=60)

    assert set(attempts.values()) == {1}
    assert await site.poisoned() == []
