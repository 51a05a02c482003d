"""What waiting for timeouts costs, and that the saving makes none of them late."""

import asyncio
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from unittest.mock import patch

import pytest

from servicebus import StoreUnavailableError
from servicebus.ports.clock import to_millis
from servicebus.ports.store import TimeoutRecord
from servicebus.stores.memory import InMemorySagaStore, InMemoryTimeoutStore
from servicebus.testing import Harness
from servicebus.testing.virtual_time import VirtualClock, WatchedTimeouts
from servicebus.timers.timeouts import Timeouts
from servicebus.transports import InMemoryTransport
from tests.core.counting import Counted, Open, bus_with, counter
from tests.simulation.loop import VirtualLoop
from tests.timers import PAYLOAD, pump_of, work_off

START = datetime(2030, 1, 1, tzinfo=UTC)
TICK = timedelta(milliseconds=100)


class Rig(InMemoryTimeoutStore):
    def __init__(self):
        super().__init__()
        self.clock, self.asked, self.fired = VirtualClock(START), 0, []
        self.poller = pump_of(self, self.fire, self.clock, unseen_ms=Timeouts.unseen_ms)

    async def fire(self, row):
        self.fired.append(self.clock.time)

    async def next_due(self, endpoint):
        self.asked += 1
        return await super().next_due(endpoint)

    async def claim_due(self, *arguments):
        self.asked += 1
        return await super().claim_due(*arguments)

    async def add(self, ticks):
        await self.schedule(TimeoutRecord("t", "queue", START + ticks * TICK, PAYLOAD))

    async def tick(self, times):
        for _ in range(times):
            await work_off(self.poller)
            self.clock.time += TICK


@pytest.fixture
def rig():
    return Rig()


async def test_an_idle_worker_asks_once_a_second_and_still_fires_on_time(rig):
    await rig.add(ticks=105)
    await rig.tick(100)
    assert rig.asked == 10

    await rig.tick(10)
    assert rig.fired == [START + 105 * TICK]


async def test_a_short_timeout_is_on_time_in_the_worker_that_scheduled_it(rig):
    await rig.tick(1)
    await rig.add(ticks=3)
    rig.poller.expect(to_millis(START + 3 * TICK))
    await rig.tick(20)
    assert rig.fired == [START + 3 * TICK]


async def test_a_short_timeout_of_a_worker_that_died_is_found_within_a_second(rig):
    await rig.tick(1)
    await rig.add(ticks=3)
    await rig.tick(20)
    assert rig.fired == [START + 10 * TICK]


async def test_setting_the_clock_back_does_not_lengthen_the_wait(rig):
    await rig.tick(1)
    await rig.add(ticks=-100)
    rig.clock.time = START - 100 * TICK
    await rig.tick(1)
    assert rig.fired == [START - 100 * TICK]


async def test_a_forecast_that_failed_is_not_taken_for_a_quiet_second(rig):
    await rig.add(ticks=0)
    failing = patch.object(rig, "next_due", side_effect=StoreUnavailableError("down"))
    with failing, pytest.raises(StoreUnavailableError):
        await rig.tick(1)
    await rig.tick(1)
    assert rig.fired == [START]


async def test_a_timeout_scheduled_while_the_forecast_is_on_its_way_is_on_time(rig):
    async def overtaken(endpoint):
        await rig.add(ticks=3)
        rig.poller.expect(to_millis(START + 3 * TICK))

    with patch.object(rig, "next_due", overtaken):
        await rig.tick(1)
    await rig.tick(20)
    assert rig.fired == [START + 3 * TICK]


@dataclass
class Soon:
    pass


async def test_a_worker_tells_its_poller_of_the_timeouts_that_its_handlers_ask_for(monkeypatch):
    # The harness hides the forecast. Not a patched method: `isinstance` would remember it after this test.
    class Forecasting(WatchedTimeouts):
        def next_due(self, endpoint):
            return self.unwatched.next_due(endpoint)

    monkeypatch.setattr("servicebus.testing.harness.watched", Forecasting)

    async def ask(message, data, context):
        context.request_timeout(Soon(), after=3 * TICK)

    process = counter(hook=ask)

    @process.on_timeout
    async def fired(message: Soon, data, context):
        context.publish(Counted(data.correlation_id, 0))

    async with Harness(bus_with(process)) as harness:
        await harness.settle()
        await harness.deliver(Open("one"))
        await harness.advance(3 * TICK)
        assert harness.sent_of(Counted) == [Counted("one", 0)]


async def test_a_worker_wakes_when_its_next_timeout_falls_due_and_no_oftener_while_none_does(rig):
    rig.poller.kind.poll_seconds = Timeouts.poll_seconds
    await rig.add(ticks=20.5)
    wakes = []
    while not rig.fired:
        wakes.append(rig.clock.time)
        await work_off(rig.poller)
        rig.clock.time += timedelta(seconds=rig.poller.seconds_to_next_poll())

    assert wakes == [START + ticks * TICK for ticks in (*range(21), 20.5)]
    assert rig.poller.seconds_to_next_poll() == pytest.approx(Timeouts.poll_seconds / 3)


def test_a_running_worker_fires_its_timeouts_at_their_time_and_not_at_its_next_poll():
    async def ask(message, data, context):
        context.request_timeout(Soon(), after=timedelta(seconds=2.05))

    late, process = [], counter(hook=ask)

    @process.on_timeout
    async def fired(message: Soon, data, context):
        late.append(loop.time() - 2.05)

    async def work():
        bus = bus_with(process, transport=InMemoryTransport(), store=InMemorySagaStore(), clock=loop)
        async with bus.consuming():
            await bus.send(Open("one"))
            await asyncio.sleep(3)

    with VirtualLoop() as loop:
        loop.create_task(work())
        loop.run_for(4)
        loop.unwind()

    assert late == [pytest.approx(0, abs=0.002)]
