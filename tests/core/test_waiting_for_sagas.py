"""`bus.wait`."""

import asyncio
import subprocess
import sys
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import pytest

from servicebus import Process, SagaNotFoundError, StoreUnavailableError, UsageError
from servicebus.dsl import complete, define_saga
from servicebus.engine import watching
from servicebus.errors import NewerStateError
from servicebus.stores import InMemorySagaStore
from servicebus.testing import Harness
from servicebus.transports import InMemoryTransport
from servicebus.workflows import StepDefinition, WorkflowDefinition
from tests.core.counting import Add, Close, FourMethodStore, Open, Tally, bus_with, counter
from tests.waiting import eventually

HOUR = timedelta(hours=1)


class Watched(InMemorySagaStore):
    """Counts the reads of tallies. They can fail, or be held after they have read."""

    def __init__(self):
        super().__init__()
        self.reads = self.held = 0
        self.down = False
        self.gate = asyncio.Event()
        self.gate.set()

    async def find_by_correlation_id(self, data_type, correlation_id):
        found = await super().find_by_correlation_id(data_type, correlation_id)
        if asyncio.current_task().get_name() == "servicebus-wait":
            self.reads += 1
            if self.down:
                raise StoreUnavailableError("Cannot reach postgresql://shop:hunter2@db/shop.")
            self.held += 1
            await self.gate.wait()
            self.held -= 1
        return found


@dataclass
class Rig:
    harness: Harness
    bus: object
    tally: Process
    store: Watched

    async def waiting(self, key="a", **options):
        task = asyncio.create_task(self.bus.wait(self.tally, key, **options))
        await self.harness.settle()
        return task

    async def deliver(self, *kinds, key="a"):
        for kind in kinds:
            await self.harness.deliver(kind(key))

    async def timed_out(self, **options):
        with pytest.raises(TimeoutError) as caught:
            await self.harness.wait_for(self.bus.wait(self.tally, "a", **options))
        return str(caught.value)


@pytest.fixture
async def rig(request):
    tally, store = counter(**getattr(request, "param", {})), Watched()
    async with Harness(bus := bus_with(tally), store=store) as harness:
        yield Rig(harness, bus, tally, store)


def tally_with(**options):
    return pytest.mark.parametrize("rig", [options], indirect=True)


def readers():
    return [task for task in asyncio.all_tasks() if task.get_name() == "servicebus-wait"]


async def test_it_waits_for_the_start_and_then_for_the_end_or_the_condition(rig):
    ended, counted = await rig.waiting(), await rig.waiting(until=lambda data: data.count > 0)

    await rig.deliver(Open, Add)
    assert (counted.result().count, ended.done()) == (1, False)
    await rig.deliver(Add, Close)

    assert ended.result() == Tally(2, ["Open", "Add", "Add", "Close"], correlation_id="a")
    await eventually(lambda: not readers())


async def test_a_pure_saga_is_awaited_however_it_ends():
    saga = (
        define_saga("pure")
        .state({"open": False})
        .correlate("key")
        .on(Open, lambda saga, message, context: saga.state.update(open=True))
        .on(Close, lambda saga, message, context: [complete()])
        .build()
    )
    async with Harness(bus := bus_with(saga)) as harness:
        await harness.deliver(Open("7"))
        waits = [asyncio.create_task(bus.wait(saga, 7)) for _ in range(2)]
        await bus.cancel(saga, 7, "not wanted")

        first, second = await asyncio.gather(*waits)
        assert first == second == {"open": True}
        assert first is not second
        with pytest.raises(SagaNotFoundError, match="has ended as cancelled, and `until` does not hold"):
            await bus.wait(saga, 7, until=lambda state: False)


async def test_a_timeout_says_what_was_seen_and_takes_a_minute_by_default(rig):
    began = rig.harness.now
    assert "counting.Tally 'a' has not started after 0:01:00" in await rig.timed_out()
    assert rig.harness.now - began == timedelta(minutes=1)

    await rig.deliver(Open)
    assert "is still running after 1:00:00" in await rig.timed_out(timeout=HOUR)

    rig.store.down = True
    text = await rig.timed_out(timeout=HOUR)
    assert "was down after 1:00:00: Cannot reach postgresql://" in text
    assert "hunter2" not in text


async def test_a_timeout_of_zero_reads_once(rig):
    await rig.deliver(Open, Close)

    assert (await rig.bus.wait(rig.tally, "a", timeout=timedelta(0))).seen == ["Open", "Close"]
    assert rig.store.reads == 1


async def test_an_outage_only_delays_the_result_and_is_logged_once(rig, caplog):
    rig.store.down = True
    waits = [await rig.waiting(key) for key in "ab"]
    for key in "ab":
        await rig.deliver(Open, Close, key=key)
    assert not any(wait.done() for wait in waits)

    rig.store.down = False

    assert [data.correlation_id for data in await asyncio.gather(*waits)] == ["a", "b"]
    assert caplog.messages.count("Waiting for a server") == 1


async def test_a_store_that_hangs_holds_no_wait_past_its_deadline(rig, monkeypatch):
    monkeypatch.setattr(watching, "_LAST_READ_SECONDS", 0.01)
    rig.store.gate.clear()

    with pytest.raises(TimeoutError, match=r"was down after .* did not answer in time"):
        await rig.bus.wait(rig.tally, "a", timeout=timedelta(0))


async def test_a_read_that_hangs_is_given_up_and_made_again(rig, monkeypatch):
    monkeypatch.setattr(watching, "_READ_SECONDS", 0.01)
    await rig.deliver(Open, Close)
    rig.store.gate.clear()
    wait = asyncio.create_task(rig.bus.wait(rig.tally, "a"))
    await eventually(lambda: rig.store.reads > 1)

    rig.store.gate.set()

    assert (await wait).seen == ["Open", "Close"]


async def test_waiters_share_a_read_and_each_gets_its_own_copy(rig):
    await rig.deliver(Open, Close)

    results = await asyncio.gather(*(rig.bus.wait(rig.tally, "a") for _ in range(200)))

    assert rig.store.reads == 1
    assert len({id(data.seen) for data in results}) == 200


async def test_a_late_waiter_is_not_shown_a_read_from_before_its_own_write(rig):
    await rig.deliver(Open)
    rig.store.gate.clear()
    early = asyncio.create_task(rig.bus.wait(rig.tally, "a", until=lambda data: True))
    await eventually(lambda: rig.store.held)
    await rig.bus.send(Add("a"), to="counting")

    async def added():
        return (await rig.bus.find(rig.tally, "a")).count

    await eventually(added)
    late = asyncio.create_task(rig.bus.wait(rig.tally, "a", until=lambda data: True))
    await asyncio.sleep(0)
    rig.store.gate.set()

    assert [(await wait).count for wait in (early, late)] == [0, 1]


async def test_waits_for_many_keys_take_turns_at_the_store(rig):
    rig.store.gate.clear()
    waits = [asyncio.create_task(rig.bus.wait(rig.tally, key, timeout=HOUR)) for key in range(1000)]
    await eventually(lambda: len(readers()) == 1000 and rig.store.held)
    assert rig.store.held == 32

    rig.store.gate.set()
    await rig.deliver(Open, Close, key="999")

    assert [wait.result().correlation_id for wait in waits if wait.done()] == ["999"]
    for wait in waits:
        wait.cancel()
    await eventually(lambda: not readers())


async def test_a_condition_that_raises_or_scribbles_or_is_cancelled_harms_no_other(rig):
    def scribble(data):
        done = "Close" in data.seen
        data.seen.clear()
        return done

    def broken(data):
        raise TimeoutError("mine")

    cancelled = await rig.waiting()
    raising, scribbling, plain = [await rig.waiting(until=it) for it in (broken, scribble, None)]
    cancelled.cancel()
    await rig.deliver(Open, Close)

    assert str(raising.exception()) == "mine"
    assert scribbling.result().seen == plain.result().seen == ["Open", "Close"]


async def test_a_wrong_argument_is_refused_with_its_cause(rig):
    async def ready(data):
        return False

    await rig.deliver(Open)
    for until in (ready, lambda data: ready(data), True):
        with pytest.raises(UsageError, match="plain function"):
            await rig.bus.wait(rig.tally, "a", until=until)
    with pytest.raises(UsageError, match="not part of endpoint"):
        await rig.bus.wait(counter(), "a")
    with pytest.raises(UsageError, match=r"bus\.workflow\(definition\)\.wait"):
        await rig.bus.wait(WorkflowDefinition("trip", 1, [StepDefinition("A", "shop")]), "a")


async def test_an_end_at_which_the_condition_fails_is_told_at_once(rig):
    wait = await rig.waiting(until=lambda data: data.count > 0)

    await rig.deliver(Open, Close)

    with pytest.raises(SagaNotFoundError, match="has ended as completed, and `until` does not hold"):
        wait.result()


@tally_with(add_options={"after_complete": True})
async def test_a_handler_that_runs_after_the_end_can_still_meet_the_condition(rig):
    wait = await rig.waiting(until=lambda data: data.count > 0)

    await rig.deliver(Open, Close, Add)

    assert wait.result().seen == ["Open", "Close", "Add"]


async def test_a_condition_waits_for_an_ended_key_to_restart(rig):
    await rig.deliver(Open, Close)
    assert "has ended as completed" in await rig.timed_out(until=lambda data: data.count > 0)
    wait = await rig.waiting(until=lambda data: data.count > 0)

    await rig.deliver(Open, Add)

    assert wait.result().seen == ["Open", "Add"]


async def test_the_next_saga_under_a_key_is_never_taken_for_the_awaited_one(rig):
    await rig.deliver(Open, Add)
    wait = await rig.waiting()
    rig.store.down = True
    await rig.deliver(Close, Open, Close)
    rig.store.down = False

    with pytest.raises(SagaNotFoundError, match="its key was used again"):
        await wait


async def test_a_process_that_is_deleted_as_it_ends_neither_hangs_nor_lies():
    async with Harness(bus := bus_with(tally := counter()), store=FourMethodStore()) as harness:
        rig = Rig(harness, bus, tally, None)
        with pytest.raises(UsageError, match="keep_completed=None"):
            await bus.wait(tally, "a")
        counted, never = [await rig.waiting(until=lambda data, n=n: data.count == n) for n in (1, 2)]

        await rig.deliver(Open, Add, Close)

        assert counted.result().count == 1
        assert isinstance(never.exception(), SagaNotFoundError)
        assert "has not started, or has ended and been deleted" in await rig.timed_out(until=bool)


async def test_a_store_with_four_methods_serves_a_process_that_is_kept():
    bus = bus_with(tally := counter(keep_completed=None))
    async with Harness(bus, store=FourMethodStore()) as harness:
        await harness.deliver(Open("a"))
        await bus.send(Close("a"), to="counting")

        assert (await bus.wait(tally, "a")).seen == ["Open", "Close"]


async def test_a_handler_may_wait_for_another_saga_and_not_for_its_own():
    async def hook(message, data, context):
        if isinstance(message, Add):
            data.count = len((await bus.wait(tally, "a")).seen)

    async with Harness(bus := bus_with(tally := counter(hook=hook))) as harness:
        for message in (Open("a"), Open("b")):
            await harness.deliver(message)
        with pytest.raises(UsageError, match="waits for that very saga"):
            await harness.deliver(Add("a"))
        for message in (Close("a"), Add("b")):
            await harness.deliver(message)

        assert (await harness.find(tally, "b")).count == 2


async def test_older_state_is_upgraded_and_newer_state_is_refused_at_once(rig):
    newer = counter(version=2, upgrade=lambda fields, _: fields | {"count": 100})
    await rig.deliver(Open)
    wait = await rig.waiting()
    async with Harness(bus := bus_with(newer), store=rig.store) as deployed:
        assert (await bus.wait(newer, "a", until=lambda data: True)).count == 100
        await deployed.deliver(Add("a"))

    with pytest.raises(NewerStateError, match="Deploy the newer code here"):
        await wait


class NeverOpens(InMemorySagaStore):
    async def __aenter__(self):
        raise StoreUnavailableError("It is away.")

    async def __aexit__(self, *_): ...


@pytest.mark.parametrize("store", [InMemorySagaStore, NeverOpens])
async def test_a_bus_that_closes_ends_its_waits(store):
    async with bus_with(tally := counter(), transport=InMemoryTransport(), store=store()) as bus:
        wait = asyncio.create_task(bus.wait(tally, "a", timeout=timedelta(seconds=5)))
        await eventually(readers)

    with pytest.raises(UsageError, match="The bus closed during a wait"):
        await wait
    await eventually(lambda: not readers())


@dataclass
class Tick: ...


async def test_the_harness_stops_its_clock_at_the_very_timer_that_meets_the_condition():
    ticking = Process("Ticking", Tally, correlate_by="key")

    @ticking.starts_with
    async def opened(message: Open, data, context):
        context.request_timeout(Tick(), after=HOUR)

    @ticking.on_timeout
    async def ticked(message: Tick, data, context):
        data.count += 1
        context.request_timeout(Tick(), after=HOUR)

    async def request(count):
        await bus.send(Open(str(count)), to="counting")
        return await bus.wait(ticking, count, until=lambda data: data.count == count, timeout=100 * HOUR)

    async with Harness(bus := bus_with(ticking)) as harness:
        for count in (0, 5):
            began = harness.now
            assert (await harness.wait_for(request(count))).count == count
            assert harness.now - began == count * HOUR


async def test_the_harness_keeps_its_clock_still_for_a_change_that_came_just_after_a_read(rig):
    await rig.deliver(Open)
    began, wait = rig.harness.now, await rig.waiting()
    rig.store.gate.clear()
    driving = asyncio.create_task(rig.harness.wait_for(wait))
    await eventually(lambda: rig.store.held)
    await rig.bus.send(Close("a"), to="counting")
    await eventually(lambda: not rig.harness._busy())

    rig.store.gate.set()

    assert ((await driving).seen, rig.harness.now) == (["Open", "Close"], began)


TYPED = """
from dataclasses import dataclass
from pydantic import BaseModel, Field
from servicebus import Bus, Process, ProcessContext, ProcessData, ProcessHandler
from servicebus.dsl import define_saga

@dataclass
class Placed:
    correlation_id: str

class Order(ProcessData, BaseModel, validate_assignment=True):
    paid: bool = Field(default=False)

class Trip(BaseModel, ProcessData):
    legs: int = 0

class Place(ProcessHandler[Order, Placed]):
    async def handle(self, message: Placed, data: Order, context: ProcessContext) -> None:
        data.paid = data == Order(paid=True, correlation_id="1")
        data.paid = "yes"  # wrong

bus, order, trip = Bus("shop"), Process("Order", Order), Process("Trip", Trip)
pure = define_saga("pure").state(Trip(legs=1, correlation_id="1")).build()
order.starts_with(Place())
trip.starts_with(Place())  # wrong

def arrived(data: Trip) -> bool:
    return data.legs > 1

async def later(data: Order) -> bool:
    return data.paid

async def call() -> Order:
    (await bus.wait(pure, 1, until=arrived)).legs
    (await bus.wait(pure, 1)).paid  # wrong
    await bus.wait(order, 1, until=arrived)  # wrong
    await bus.wait(order, 1, until=later)  # wrong
    await bus.wait(order, 1, until=lambda data: data.legs > 1)  # wrong
    await bus.wait(pure, 1, until=lambda state: state.paid)  # wrong
    await bus.wait(order, 1, timeout=5)  # wrong
    return await bus.wait(order, 1, until=lambda data: data.paid)
"""


@pytest.mark.slow
def test_mypy_knows_a_models_state_and_refuses_a_condition_on_another(tmp_path):
    (path := tmp_path / "typed.py").write_text(TYPED)
    mypy = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", path]
    report = subprocess.run(mypy, cwd=Path(__file__).parents[2], capture_output=True, text=True).stdout

    refused = {int(line.split(":")[1]) for line in report.splitlines() if ": error:" in line}
    assert refused == {n for n, line in enumerate(TYPED.splitlines(), 1) if line.endswith("# wrong")}, report
