import asyncio
from datetime import timedelta

import pytest

from servicebus import Bus, SagaNotFoundError
from servicebus.transports import InMemoryTransport
from servicebus.workflows import Halted, Participant, StepDefinition, Succeeded, WorkflowDefinition
from tests.workflows.rig import KEY, Local, running


async def test_wait_needs_no_help_when_no_time_must_pass(rig):
    began = rig.harness.now
    await rig.flow.start(KEY)

    assert ((await rig.flow.wait(KEY)).status, rig.harness.now) == ("completed", began)


async def test_wait_ends_when_a_person_is_needed(rig):
    rig.script("B.execute", Halted())
    await rig.flow.start(KEY)

    assert (await rig.flow.wait(KEY)).failure_code == "step_halted"


async def test_the_harness_moves_its_clock_to_the_ending_and_no_further(store):
    async with running(store=store) as rig:
        began = rig.harness.now
        rig.hold("B.execute")
        await rig.flow.start(KEY, deadline=began + timedelta(days=1))

        instance = await rig.harness.wait_for(rig.flow.wait(KEY, timeout=timedelta(days=30)))

        assert (instance.status, rig.harness.now - began) == ("compensated", timedelta(seconds=30))


async def test_a_wait_times_out_by_the_harnesss_clock_and_the_workflow_goes_on(rig):
    began = rig.harness.now
    rig.hold("B.execute")
    await rig.start()
    await rig.act("pause")

    with pytest.raises(TimeoutError, match="still paused at step B after 5:00:00"):
        await rig.harness.wait_for(rig.flow.wait(KEY, timeout=timedelta(hours=5)))

    assert rig.harness.now - began == timedelta(hours=5)
    await rig.act("resume")
    assert await rig.state() == "compensated"


async def test_a_wait_times_out_even_if_nobody_moves_the_clock(rig):
    rig.hold("A.execute")
    await rig.start()

    with pytest.raises(TimeoutError, match="still running at step A"):
        await rig.flow.wait(KEY, timeout=timedelta(milliseconds=30))


async def test_a_wait_that_is_cancelled_or_finds_no_instance_leaves_nothing_behind(rig):
    rig.hold("A.execute")
    await rig.start()
    given_up, kept = (asyncio.create_task(rig.flow.wait(KEY)) for _ in range(2))
    await rig.harness.settle()

    given_up.cancel()
    with pytest.raises(SagaNotFoundError):
        await rig.flow.wait("never started")
    await rig.release("A.execute")

    assert (await kept).status == "completed"
    await rig.harness.settle()
    assert not [task for task in asyncio.all_tasks() if task.get_name() == "servicebus-wait"]


async def test_a_process_that_consumes_nothing_starts_a_workflow_and_sees_it_end(store):
    workflow = WorkflowDefinition("trip", 1, [StepDefinition("A", "shop")])
    transport = InMemoryTransport()
    web, worker = (Bus("shop", transport=transport, store=store) for _ in range(2))

    async def double(context):
        return Succeeded(context.payload.json() * 2)

    for bus in (web, worker):
        bus.include(workflow, Participant(workflow, "A", Local(double)))

    async with web:
        await web.workflow(workflow).start(17, 21)
        waiting = asyncio.create_task(web.workflow(workflow).wait("17"))
        async with worker.consuming():
            assert (await waiting).outputs["A"].json() == 42
