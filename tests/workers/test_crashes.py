"""Workers that die with messages in hand."""

import asyncio
from collections import Counter

import pytest

from tests.waiting import eventually
from tests.workers import crashing
from tests.workers.crashing import Announce, Job

pytestmark = pytest.mark.slow


@pytest.fixture
def app():
    return crashing


async def test_a_message_that_kills_workers_is_parked_and_those_that_died_beside_it_are_applied_once(stack):
    # The slow ones are still running at the crash, and one waits behind the killer for the same saga.
    slow = [Job(f"slow {n}", seconds=0.2) for n in range(4)]
    innocent = [*slow, *(Job(f"quick {n}") for n in range(30)), Job("killer")]
    for job in (*innocent[:2], Job("killer", seconds=0.05, deadly=True), *innocent[2:]):
        await stack.bus.send(job, message_id="deadly" if job.deadly else None)

    service = stack.project.start("--workers", "2", ready=False)

    await eventually(lambda: stack.connection.depth("errors"), within=120)
    for job in innocent:
        await stack.tally(job.key)
    await stack.drain(service)
    assert [(it.message_id, it.error_type) for it in await stack.poisoned()] == [
        ("deadly", "WorkerCrashError")
    ]
    assert [(await stack.tally(job.key)).count for job in innocent] == [1] * len(innocent)
    assert 3 <= len((stack.project.path / "deaths").read_text().split()) <= 5
    assert await stack.connection.depth("app.Suspects") == 0


async def test_saved_messages_leave_under_the_same_ids_after_a_kill_half_way_through_sending(stack):
    await stack.bus.send(Announce("a", 1000, die_after=400))

    service = stack.project.start(ready=False)

    async def all_sent():
        return await stack.connection.depth("events") >= 1400

    await eventually(all_sent, within=60)
    await asyncio.to_thread(service.wait_ready)
    await stack.drain(service)
    assert sorted(event["Count"] for event in (await stack.events("Counted")).values()) == list(range(1000))
    copies = Counter(envelope.message_id for envelope in await stack.messages("events"))
    assert Counter(copies.values()) == {2: 400, 1: 600}
    assert ((await stack.tally("a")).count, await stack.poisoned()) == (1, [])
