"""Batches, on real workers that are killed."""

import pytest

from tests.patterns import aggregating
from tests.waiting import eventually
from tests.workers.conftest import stack  # noqa: F401

pytestmark = pytest.mark.slow


@pytest.fixture
def app():
    return aggregating


async def test_every_message_is_in_one_batch_through_kills_and_repeats(stack):  # noqa: F811
    for value in [*range(200), *range(0, 200, 5)]:
        await stack.bus.send(aggregating.Reading(value), message_id=f"m-{value}")

    service = stack.project.start("--workers", "2", ready=False)

    async def batches():
        return [event["Values"] for event in (await stack.events("Counted")).values()]

    async def all_counted():
        return len({value for batch in await batches() for value in batch}) == 200

    await eventually(all_counted, within=120)
    await stack.drain(service)
    found = await batches()
    assert sorted(value for batch in found for value in batch) == list(range(200))
    assert all(len(batch) <= 7 and len({value % 3 for value in batch}) == 1 for batch in found)
    assert len(list(stack.project.path.glob("died-*"))) == 2
    assert await stack.poisoned() == []
