"""A message is applied, parked, or counted under one of the listed reasons."""

import re
from collections import Counter
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import pytest

from servicebus import Bus, ConfigurationError, Process, ProcessData, RetryPolicy, message
from servicebus.dsl import complete, define_saga, schedule, send
from servicebus.pipeline.drops import Drop
from servicebus.telemetry.metrics import DROPPED
from servicebus.testing import Harness
from tests.core.counting import Add, Close, FourMethodStore, Open, bus_with, counter

SECOND = timedelta(seconds=1)


def drops(bus):
    return Counter(
        {it.labels[1]: it.values[0] for it in bus._registry.tally.counts() if it.metric is DROPPED}
    )


def test_the_manual_has_the_whole_list():
    page = (Path(__file__).parents[2] / "docs/failures.md").read_text()
    table = page.partition("## What is dropped")[2].partition("\n## ")[0]

    assert re.findall(r"^\| `(\w+)` \|", table, re.MULTILINE) == [drop.name.lower() for drop in Drop]


async def test_each_way_to_miss_a_saga_is_counted():
    bus = bus_with(counter(add_options={"on_missing": "discard"}))

    @bus.incoming
    async def no_sevens(message, context, proceed):
        if getattr(message, "amount", 0) != 7:
            await proceed()

    async with Harness(bus) as harness:
        for it in (Add("a"), Open("a"), Add("a", 7), Close("a"), Add("a"), Add("a")):
            await harness.deliver(it)

    assert drops(bus) == {"no_saga": 1, "filtered": 1, "saga_ended": 2}


@dataclass
class Charge: ...


@dataclass
class Charged: ...


def charging(on_missing="retry", **options):
    process = Process("Order", ProcessData, correlate_by="key", **options)

    @process.starts_with
    async def opened(message: Open, data, context):
        context.send(Charge(), to="payments")

    @process.handles
    async def closed(message: Close, data, context):
        context.mark_complete()

    @process.on_reply(on_missing=on_missing)
    async def charged(message: Charged, data, context): ...

    return bus_with(process, name="orders")


@pytest.mark.parametrize("started_again", [False, True])
async def test_a_reply_to_a_saga_that_a_restore_has_lost_is_parked(started_again):
    async with Harness(bus := charging(), raise_errors=False) as harness:
        await harness.deliver(Open("a"))
        await harness.store.delete("orders.Order", "a")
        if started_again:
            await harness.deliver(Open("a"))

        await harness.reply(Charged(), to=Charge)

        [parked] = harness.poisoned
        assert (parked.type_name, parked.saga_key) == ("Charged", "a")
        assert "restored" in parked.reason
        assert not drops(bus)


@pytest.mark.parametrize(
    ("store", "options", "then", "reason"),
    [
        (None, {}, [Close("a"), Open("a")], "saga_ended"),
        (FourMethodStore, {}, [Close("a")], "saga_ended"),
        (None, {"keep_completed": timedelta(0)}, [Close("a")], "saga_ended"),
        (None, {"keep_completed": SECOND, "on_missing": "discard"}, [Close("a")], "no_saga"),
    ],
    ids=["key reused", "four methods", "deletes on completion", "told to discard"],
)
async def test_a_reply_is_dropped_only_if_its_saga_is_known_to_have_ended(store, options, then, reason):
    async with Harness(bus := charging(**options), store=store and store()) as harness:
        for it in (Open("a"), *then):
            await harness.deliver(it)
        await harness.advance(2 * SECOND)

        await harness.reply(Charged(), to=Charge)

        assert (harness.poisoned, drops(bus)) == ([], {reason: 1})


@dataclass
class PayOut:
    seconds: int


@pytest.mark.parametrize("first", ["retention", "servicebus.delayed:pay"])
async def test_what_fell_due_before_the_deadline_leaves_however_late_the_worker_is(first):
    def opened(saga, message, context):
        return [*(schedule(send(PayOut(n), to="bank"), n * SECOND) for n in (6, 12, 13, 99)), complete()]

    saga = define_saga("Pay").state({}).correlate("key").on(Open, opened).retention(12 * SECOND).build()
    async with Harness(bus := bus_with(saga, name="pay")) as harness:
        await harness.deliver(Open("a"))
        harness._clock.time += 20 * SECOND
        [job] = [job for job in harness._workers[0].jobs if job.name == first]
        await job.work()

        await harness.advance(200 * SECOND)

        assert sorted(it.seconds for it in harness.sent) == [6, 12]
        assert drops(bus) == {"past_retention": 2}


async def test_what_a_saga_had_scheduled_is_parked_if_the_saga_is_deleted_by_hand():
    builder = define_saga("Pay").state({}).correlate("key")
    saga = builder.on(Open, lambda *_: [schedule(send(PayOut(1), to="bank"), timedelta(days=30))]).build()
    async with Harness(bus_with(saga, name="pay")) as harness:
        await harness.deliver(Open("a"))
        await harness.store.delete("pay.Pay", "a")

        await harness.advance(timedelta(days=31))

        assert [(it.type_name, it.queue) for it in harness.poisoned] == [("PayOut", "bank")]
        assert harness._transport.peek("bank") == []


async def test_an_event_that_nothing_handles_waits_for_a_deploy_and_is_then_parked():
    orders, shop = bus_with(counter(), name="big orders", retry=RetryPolicy(attempts=1)), Bus("shop")
    async with Harness(orders, shop, raise_errors=False) as harness:
        await harness._workers[0].session.connection.declare("big orders", subscriptions=["Charged"])
        await shop.publish(Charged())

        await harness.advance(890 * SECOND)
        assert harness.poisoned == []
        await harness.advance(20 * SECOND)

        [parked] = harness.poisoned
        assert "servicebus endpoints unsubscribe 'big orders' Charged" in parked.reason
        assert not drops(orders)


async def test_a_retry_for_a_handler_that_this_version_lacks_is_not_taken_for_done():
    bus, runs = Bus("orders", retry=RetryPolicy(attempts=1)), []

    @bus.handler
    async def old(message: Charged, context):
        runs.append(message)

    async with Harness(bus, raise_errors=False) as harness:
        outgoing = bus._registry.router().compose(Charged(), id="1", to="orders", headers=None, now=0)
        await harness._workers[0].session.sender.post(
            outgoing.envelope().with_headers({"HandledBy": '["old"]'})
        )
        await harness.settle()

        assert runs == []
        assert "does not have here" in harness.poisoned[0].reason


class Order:
    @dataclass
    class Cancelled: ...


class Subscription:
    @dataclass
    class Cancelled: ...


@dataclass
class Lapsed(Subscription.Cancelled): ...


@message("Cancelled")
@dataclass
class CancelledV2: ...


@pytest.mark.parametrize("handled", [True, False])
@pytest.mark.parametrize("second", [Subscription.Cancelled, Lapsed])
async def test_two_classes_are_not_sent_under_one_name_by_accident(handled, second):
    bus, heard = Bus("shop"), []

    async def cancelled(message: Order.Cancelled, context):
        heard.append(message)

    if handled:
        bus.handler(cancelled)
    async with Harness(bus) as harness:
        await bus.publish(Order.Cancelled())
        with pytest.raises(
            ConfigurationError, match=r"Order\.Cancelled and .*Subscription\.Cancelled are both"
        ):
            await bus.publish(second())
        await bus.publish(CancelledV2())
        await harness.settle()

    assert len(heard) == (2 if handled else 0)


async def test_a_send_does_not_travel_under_the_name_of_its_base_class():
    async with Harness(bus := Bus("shop")) as harness:
        for it in (Order.Cancelled(), Lapsed()):
            await bus.send(it, to="elsewhere")

        assert harness.sent == [Order.Cancelled(), Lapsed()]
