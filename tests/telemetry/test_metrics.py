from datetime import UTC, datetime, timedelta

from prometheus_client.parser import text_string_to_metric_families

from servicebus import ConcurrencyError, TerminalError
from servicebus.hosting.channel import Report
from servicebus.hosting.metrics import Totals
from servicebus.ports.store import TimeoutRecord
from servicebus.stores import InMemorySagaStore
from servicebus.telemetry.metrics import Metric
from servicebus.telemetry.tally import MOST_VALUES, Tally
from servicebus.testing import Harness
from tests.core.counting import Add, Counted, FailingStore, Open, bus_with, counter

THINGS = Metric("counter", "test.things", "{thing}", "Things.", ("name",))
WAITS = Metric("histogram", "test.wait", "s", "Waits.", (), (1.0, 2.0))
LEVEL = Metric("gauge", "test.level", "{thing}", "A level.", ("name",))


def total(points, **labels):
    wanted = {name.replace("_", "."): value for name, value in labels.items()}
    return sum(point.value for point in points if wanted.items() <= dict(point.attributes).items())


def exposed(*tallies):
    totals = Totals()
    for tally in tallies:
        totals.hear(Report(counts=tally.take_counts()))
    families = text_string_to_metric_families(totals.text([], []).decode())
    return [(it.name, it.labels, it.value) for f in families for it in f.samples if it.name[:5] == "test_"]


async def test_each_kind_of_event_is_counted(measured):
    async def fail(message, data, context):
        if message == Add("a", 13):
            raise TerminalError("unlucky")
        if message == Add("a", 2) and context.attempt == 1:
            raise OSError("not yet")

    store = FailingStore()
    async with Harness(bus_with(counter(hook=fail)), store=store, raise_errors=False) as harness:
        await harness.deliver(Open("a"), message_id="twice")
        await harness.deliver(Open("a"), message_id="twice")
        await harness.deliver(Add("a", 13))
        await harness.deliver(Add("a", 2))
        await harness.advance(timedelta(seconds=5))
        store.fail(ConcurrencyError("lost"), 1)
        await harness.deliver(Add("a"))

    found = measured()
    for name in ("saga.duplicates", "saga.conflicts", "poisoned", "retries"):
        assert total(found[f"servicebus.{name}"]) == 1, name
    consumed = found["messaging.client.consumed.messages"]
    assert (total(consumed), total(consumed, servicebus_message_type="Open")) == (6, 2)
    assert total(consumed, error_type="OSError") == total(consumed, error_type="TerminalError") == 1
    assert total(found["messaging.client.sent.messages"], messaging_operation_name="publish") == 2
    assert sum(point.count for point in found["messaging.process.duration"]) == 6
    assert all(point.sum > 0 for point in found["messaging.client.operation.duration"])


async def test_a_strangers_type_is_not_a_label(measured):
    async with Harness(bus_with(counter()), raise_errors=False) as harness:
        await harness.deliver(Counted("a", 1), to="counting")

    assert total(measured()["messaging.client.consumed.messages"], servicebus_message_type="other") == 1


async def test_unsent_effects_are_gauged_until_the_sweeper_has_sent_them(measured):
    store = FailingStore()
    async with Harness(bus_with(counter()), store=store, raise_errors=False) as harness:
        await harness.deliver(Open("a"))
        store.fail(RuntimeError("after the write"), 1, after_writing=True)
        await harness.deliver(Add("a"))

    async with Harness(bus_with(counter()), store=store) as harness:
        await harness.advance(timedelta(seconds=20))
        found = measured()
        assert total(found["servicebus.effects.unsent"]) == 1
        assert total(found["servicebus.effects.unsent.age"]) == 20

        await harness.advance(timedelta(seconds=20))
        assert [point.value for point in measured()["servicebus.effects.unsent"]] == [0]


async def test_an_overdue_timeout_is_gauged():
    store, due_at = InMemorySagaStore(), datetime.now(UTC) - timedelta(hours=1)
    bus = bus_with(tally := counter(), transport="memory://", store=store)

    @tally.on_timeout
    async def late(message: Counted, data, context): ...

    async with bus._working(jobs=False) as worker:
        await store.timeouts.schedule(TimeoutRecord("1", "counting", due_at, "{}"))
        gauges = await worker.session.telemetry.read_gauges()

    [seconds] = {it.metric.name: it.values for it in gauges}["servicebus.timeouts.overdue"]
    assert 3599 < seconds < 3700


async def test_a_style_can_add_spans_and_metrics_of_its_own(spans, measured):
    async def broken():
        raise OSError("the store is away")

    async def level(store, data_type, clock):
        return [(LEVEL, (data_type,), 5)]

    tally = counter()
    tally._definition.style.read_gauges = level
    async with Harness(bus_with(tally)) as harness:
        telemetry = harness._workers[0].session.telemetry
        telemetry.watch(broken)
        with telemetry.span("outer", {}), telemetry.span("inner", {"step": "pay"}):
            telemetry.count(THINGS, "a", amount=2)
            telemetry.observe(WAITS, 1.5)
        await harness.settle()

    found = measured()
    assert spans.path_to(spans.named("inner")[0]) == ["outer", "inner"]
    assert (total(found["test.things"], name="a"), total(found["test.level"])) == (2, 5)
    assert list(found["test.wait"][0].bucket_counts) == [0, 1, 0]


def test_histograms_add_up_and_a_bound_belongs_to_its_bucket():
    one, two = Tally(), Tally()
    for tally, value in ((one, 1.0), (two, 1.5), (two, 9.0)):
        tally.observe(WAITS, (), value)

    assert [value for _, _, value in exposed(one, two, one)] == [1, 2, 3, 3, 11.5]


def test_label_text_stays_text():
    tally = Tally()
    tally.count(THINGS, ('a"} 1\nforged\\ \ud800é',))

    assert exposed(tally) == [("test_things_total", {"name": 'a"} 1\ufffdforged\\ \ufffdé'}, 1)]


def test_labels_are_bounded_and_nothing_goes_uncounted():
    tally = Tally()
    for n in range(1000):
        tally.count(THINGS, (f"{n}" + "x" * 500,))

    samples = exposed(tally)
    assert (len(samples), sum(value for _, _, value in samples)) == (MOST_VALUES + 1, 1000)
    assert max(len(labels["name"]) for _, labels, _ in samples) == 200
