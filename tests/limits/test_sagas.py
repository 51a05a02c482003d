"""All that comes to a saga can wait for a limit or a pause."""

from datetime import timedelta

import pytest

from servicebus import Bus, Failed, Limit, Process, TerminalError
from servicebus.testing import Harness
from servicebus.workflows import Participant, StepDefinition, StepHandler, Succeeded, WorkflowDefinition
from tests.core.counting import Open, Tally, bus_with
from tests.limits.provider import Call, Other
from tests.processes.albums import Upload, albums, images

HOUR, DAY = timedelta(hours=1), timedelta(days=1)
SLOW = Limit("provider", rate=1, per=2 * HOUR)


@pytest.mark.parametrize("paused", [False, True])
async def test_replies_that_came_in_time_are_gathered_although_the_gather_waits_past_its_deadline(paused):
    bus = bus_with(process := albums(gather={} if paused else {"limit": SLOW}))
    async with Harness(bus, images()) as harness:
        if paused:
            await bus.pause(handler="Album.resized", actor="on-call")
        for key in "abc":
            await harness.deliver(Upload(key, 3))
        await harness.advance(1.5 * HOUR)
        assert (await harness.find(process, "c")).gathers == 0

        await bus.resume(handler="Album.resized", actor="on-call")
        await harness.advance(DAY)

        found = [await harness.find(process, key) for key in "abc"]
        assert [(it.gathers, it.resized) for it in found] == [(1, [0, 1, 2])] * 3


async def test_ticks_and_failure_notices_keep_to_a_limit_and_each_is_applied_once():
    process, provider, times = Process("Tally", Tally, correlate_by="key"), Bus("provider"), []

    @process.starts_with
    async def opened(message: Open, data, context):
        context.request_timeout(Other(), every=HOUR)

    @process.on_timeout(limit=SLOW)
    async def tick(message: Other, data, context):
        times.append(context.now)
        data.seen.append(context.headers["TickTime"][11:13])
        context.send(Call(len(data.seen)), to="provider")
        if len(data.seen) == 4:
            context.cancel_timeout(Other)

    @process.on_failure(limit=SLOW)
    async def refused(failed: Failed[Call], data, context):
        times.append(context.now)
        data.count += 1

    @provider.handler
    async def call(message: Call, context):
        raise TerminalError("It is refused.")

    async with Harness(bus_with(process), provider, raise_errors=False) as harness:
        await harness.deliver(Open("a"))
        await harness.advance(2 * DAY)

        tally = await harness.find(process, "a")
        assert (tally.seen, tally.count) == (["01", "02", "03", "04"], 4)
        assert times == [times[0] + 2 * n * HOUR for n in range(8)]


async def test_a_participant_can_be_paused():
    checkout, calls = WorkflowDefinition("checkout", 1, [StepDefinition("charge", "billing")]), []

    class Charge(StepHandler):
        async def execute(self, context):
            calls.append(context.now)
            return Succeeded()

        compensate = execute

    bus = Bus("billing")
    bus.include(checkout, Participant(checkout, "charge", Charge()))
    async with Harness(bus) as harness:
        await bus.pause(handler="checkout:v1:charge", actor="on-call")
        await bus.workflow(checkout).start("a")
        await harness.advance(timedelta(seconds=5))
        assert calls == []

        await bus.resume(handler="checkout:v1:charge", actor="on-call")
        await harness.settle()

        assert len(calls) == 1
