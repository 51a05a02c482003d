"""Faults that the simulation found, each without its noise."""

import asyncio
from datetime import timedelta

from servicebus.engine.commit import INLINE_MARKS
from servicebus.stores import InMemorySagaStore
from servicebus.testing import Harness
from tests.core.counting import Add, Open, bus_with, counter
from tests.simulation.world import simulate
from tests.waiting import eventually


class SlowSideRows(InMemorySagaStore):
    clock = None
    updates = 0

    async def find_marks(self, *arguments):
        if self.clock is not None:
            self.clock.time += timedelta(seconds=1)
        return await super().find_marks(*arguments)

    async def update(self, *arguments):
        self.updates += 1
        return await super().update(*arguments)


async def make_old(harness):
    await harness.deliver(Open("a"))
    for _ in range(INLINE_MARKS + 1):
        await harness.deliver(Add("a"))


async def test_a_handler_is_told_the_time_after_slow_reads_not_before():
    store, times = SlowSideRows(), []

    async def note_time(message, data, context):
        times.append(context.now)

    async with Harness(bus_with(counter(hook=note_time)), store=store) as harness:
        await make_old(harness)
        store.clock, before = harness._clock, harness.now
        await harness.deliver(Add("a"))

        assert times[-1] == before + timedelta(seconds=1)


async def test_slow_reads_do_not_stop_waiting_messages_from_sharing_a_save():
    store, bus = SlowSideRows(), bus_with(counter())
    async with Harness(bus, store=store) as harness:
        await make_old(harness)
        store.clock, store.updates = harness._clock, 0
        for _ in range(5):
            await bus.send(Add("a"))
        await harness.settle()

        assert store.updates == 1


async def test_a_handler_is_told_the_time_after_its_wait_for_a_slot():
    times, released = {}, asyncio.Event()

    async def hold(message, data, context):
        if isinstance(message, Add):
            times[message.key] = context.now
            await released.wait()

    bus = bus_with(counter(hook=hold), concurrency=2)
    async with Harness(bus) as harness:
        for key in "abc":
            await harness.deliver(Open(key))
        for key in "abc":
            await bus.send(Add(key))
        await eventually(lambda: len(times) == 2)
        harness._clock.time += timedelta(seconds=1)
        released.set()
        await harness.settle()

        assert times["c"] == times["a"] + timedelta(seconds=1)


def test_a_worker_with_few_slots_outlasts_a_handler_that_hangs_in_them_all():
    runs = (simulate("trouble", seed, concurrency=2, workers=2, outages=0) for seed in range(100))
    run = next(run for run in runs if run.reached["handler hangs"])

    assert not run.violations, run.report()
