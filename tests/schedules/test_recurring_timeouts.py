from dataclasses import dataclass, field
from datetime import datetime

import pytest

from servicebus import Bus, ConfigurationError, Process, ProcessData, RetryPolicy, UsageError
from servicebus.formats.timers import read_payload
from servicebus.operations.sagas import Sagas
from servicebus.stores import InMemorySagaStore
from servicebus.testing import Harness
from tests.schedules.fleet import DAY, HOUR, MINUTE, START, open_fleet


@dataclass
class Subscribe:
    hours: int = 1
    key: str = "ada"


@dataclass
class Stop:
    how: str
    key: str = "ada"


@dataclass
class Renew: ...


@dataclass
class Subscription(ProcessData):
    hours: list[int] = field(default_factory=list)


def hour_of(context):
    return (datetime.fromisoformat(context.headers["TickTime"]) - START) // HOUR


def subscriptions(failing=(), last=None, **when):
    process = Process("Subscription", Subscription, correlate_by="key", retry=RetryPolicy(attempts=1))

    @process.starts_with
    async def subscribe(message: Subscribe, data, context):
        context.request_timeout(Renew(), **when or {"every": message.hours * HOUR}, name="renewal")

    @process.handles
    async def stop(message: Stop, data, context):
        if message.how == "end":
            context.mark_complete()
        else:
            context.cancel_timeout("renewal" if message.how == "name" else Renew)

    @process.on_timeout
    async def renew(message: Renew, data, context):
        if hour_of(context) in failing:
            raise ValueError("The card was declined.")
        data.hours.append(hour_of(context))
        if hour_of(context) == last:
            context.cancel_timeout("renewal")

    return process


def including(process, bus=None):
    bus = bus or Bus("app")
    bus.include(process)
    return bus


async def hours(finder, process):
    return (await finder.find(process, "ada", include_completed=True)).hours


async def test_each_tick_is_applied_once_by_three_workers_and_all_come_after_downtime(store):
    async with open_fleet(store) as fleet:
        process = subscriptions()
        await fleet.start(*(buses := [including(process, fleet.bus()) for _ in range(3)]))
        await buses[0].send(Subscribe())
        await fleet.settle()
        await fleet.advance(HOUR, times=3)
        await fleet.stop(*buses)
        await fleet.advance(117 * HOUR)

        await fleet.start(*buses)

        assert await hours(buses[0], process) == list(range(1, 121))


@pytest.mark.parametrize("how", ["name", "type", "end", "tick"])
async def test_it_ends_and_leaves_no_row(how):
    async with Harness(including(process := subscriptions(last=2 if how == "tick" else None))) as harness:
        await harness.deliver(Subscribe())
        await harness.advance(2 * HOUR)
        if how != "tick":
            await harness.deliver(Stop(how))

        assert await harness.store.timeouts.next_due("app") is None
        await harness.advance(DAY)
        assert await hours(harness, process) == [1, 2]


async def test_a_row_that_outlives_its_timeout_ends_at_its_next_tick(monkeypatch):
    async def fail(_):
        raise OSError

    async with Harness(including(process := subscriptions())) as harness:
        await harness.deliver(Subscribe())
        monkeypatch.setattr(harness.store.timeouts, "delete", fail)
        await harness.deliver(Stop("name"))

        await harness.advance(HOUR)

        assert (await hours(harness, process), await harness.store.timeouts.next_due("app")) == ([], None)


async def test_it_is_replaced_under_its_name():
    async with Harness(including(process := subscriptions())) as harness:
        await harness.deliver(Subscribe())
        await harness.advance(2 * HOUR)

        await harness.deliver(Subscribe(hours=5))
        await harness.advance(10 * HOUR)

        assert await hours(harness, process) == [1, 2, 7, 12]


async def test_a_parked_or_filtered_tick_ends_nothing_and_a_retry_applies_it_once():
    async with open_fleet() as fleet:
        bus = including(process := subscriptions(failing := {2}), fleet.bus())

        @bus.incoming
        async def skip_the_third(message, context, proceed):
            if not isinstance(message, Renew) or hour_of(context) != 3:
                await proceed()

        await fleet.start(bus)
        await bus.send(Subscribe())
        await fleet.settle()
        await fleet.advance(HOUR, times=4)
        assert await hours(bus, process) == [1, 4]

        failing.clear()
        (parked,) = fleet.poisoned()
        for _ in range(2):
            await fleet.connection.send("app", parked.revived())
        await fleet.settle()

        (saga,) = await Sagas(bus.saga_stores).show("ada")
        assert saga.state == {"hours": [1, 4, 2]}
        assert [(it.due_at, it.recurs) for it in saga.timeouts] == [(START + 5 * HOUR, "every 1:00:00")]


async def test_only_a_tick_whose_worker_died_counts_as_interrupted():
    async with open_fleet() as fleet:
        await fleet.start(bus := including(process := subscriptions(), fleet.bus()))
        seen, receiver = [], fleet.running[bus][1].receiver
        await bus.send(Subscribe())
        await fleet.settle()
        receive = receiver.receive
        receiver.receive = lambda it, **options: seen.append(it) or receive(it, **options)

        await fleet.advance(HOUR, times=2)
        await fleet.store.timeouts.claim_due("app", START + 3 * HOUR, 1, MINUTE)
        await fleet.advance(HOUR + MINUTE)
        await fleet.advance(HOUR)

        assert [it.redelivered for it in seen if hasattr(it, "acked")] == [False, False, True, False]
        assert await hours(bus, process) == [1, 2, 3, 4]


@pytest.mark.parametrize("order", ["delete, send", "send, delete", "send, send"])
async def test_a_row_that_a_worker_of_the_first_release_passed_on_recurs_again(order):
    async with open_fleet() as fleet:
        await fleet.start(bus := including(process := subscriptions(), fleet.bus()))
        await bus.send(Subscribe())
        await fleet.settle()
        (row,) = await fleet.store.timeouts.claim_due("app", START + HOUR, 1, MINUTE)
        for step in order.split(", "):
            if step == "delete":
                await fleet.store.timeouts.delete(row.id)
            else:
                await fleet.connection.send("app", read_payload(row.payload).envelope())
            await fleet.settle()

        await fleet.advance(HOUR, times=3)

        assert await hours(bus, process) == [1, 2, 3]
        rows = await fleet.store.timeouts.claim_due("app", START + DAY, 10, MINUTE)
        assert len(rows) == (1 if "delete" in order else 2)


async def test_a_tick_in_a_queue_has_an_address_that_the_first_release_leaves_for_a_newer_worker():
    async with Harness(including(subscriptions({1})), raise_errors=False) as harness:
        await harness.deliver(Subscribe())
        await harness.advance(HOUR)

        # That release knows no ticks. It would drop one that named its data type, as a cancelled timeout.
        assert harness.poisoned[0].revived().text("SagaTimeout").split(":")[2] == "app.Subscription/recurring"


async def test_it_recurs_on_a_timeout_store_with_only_three_methods():
    class Plain:
        def __init__(self, inner):
            self.schedule, self.claim_due, self.delete = inner.schedule, inner.claim_due, inner.delete

    store = InMemorySagaStore()
    store.timeouts = Plain(store.timeouts)
    async with Harness(including(process := subscriptions()), store=store) as harness:
        await harness.deliver(Subscribe())

        await harness.advance(3 * HOUR)

        assert await hours(harness, process) == [1, 2, 3]


async def test_its_history_has_each_tick_and_replays():
    bus = including(process := subscriptions(last=3 * 24 + 8, cron="0 9 * * *", timezone="Europe/Berlin"))
    async with Harness(bus) as harness:
        await harness.deliver(Subscribe())
        await harness.advance(9 * DAY)

        history = await bus.history(process, "ada")

        assert [entry.message_type for entry in history] == ["Subscribe", *["Renew"] * 4]
        assert await bus.replay(process, history, allow_io=True) is None


@pytest.mark.parametrize(
    ("when", "cause"),
    [
        ({"cron": "0 9 1 * *", "timezone": "berlin"}, "The timeout Renew of Subscription.*Europe/Berlin"),
        ({"cron": "0 9 1 * *"}, "no timezone="),
        ({"every": -HOUR}, "from 10 ms"),
        ({"every": HOUR, "after": HOUR}, "which come once"),
    ],
)
async def test_a_wrong_recurrence_is_refused_before_the_save(when, cause):
    async with Harness(including(process := subscriptions(**when))) as harness:
        with pytest.raises((ConfigurationError, UsageError), match=cause):
            await harness.deliver(Subscribe())

        assert await harness.find(process, "ada") is None


@pytest.mark.parametrize(
    ("when", "expected"),
    [
        # In UTC, this is still January.
        ({"cron": "0 9 1 * *", "timezone": "Pacific/Auckland"}, "2030-02-01T09:00:00+13:00"),
        ({"every": 20 * DAY}, "2030-01-21T00:00:00+00:00"),
    ],
)
async def test_a_tick_knows_its_time_in_its_zone_even_when_it_is_retried(when, expected):
    process, seen = Process("Subscription", Subscription, correlate_by="key"), []

    @process.starts_with
    async def subscribe(message: Subscribe, data, context):
        with pytest.raises(UsageError, match="Subscribe is no tick of a recurring timeout"):
            _ = context.tick_time
        context.request_timeout(Renew(), **when)

    @process.on_timeout
    async def renew(message: Renew, data, context):
        seen.append(context.tick_time.isoformat())
        if context.attempt == 1:
            raise ValueError("Not yet.")

    async with Harness(including(process), raise_errors=False) as harness:
        await harness.deliver(Subscribe())
        await harness.advance(35 * DAY)

    assert seen == [expected, expected]


@pytest.mark.parametrize("when", [{"every": HOUR}, {"cron": "0 * * * *", "timezone": "Asia/Tokyo"}])
async def test_a_replay_is_told_each_ticks_time(when):
    process = Process("Subscription", Subscription, correlate_by="key")

    @process.starts_with
    async def subscribe(message: Subscribe, data, context):
        context.request_timeout(Renew(), **when, name="renewal")

    @process.on_timeout
    async def renew(message: Renew, data, context):
        data.hours.append(context.tick_time.hour)

    async with Harness(bus := including(process)) as harness:
        await harness.deliver(Subscribe())
        await harness.advance(2 * HOUR)

        assert len(history := await bus.history(process, "ada")) == 3
        assert await bus.replay(process, history, allow_io=True) is None
