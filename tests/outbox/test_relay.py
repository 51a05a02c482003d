"""What workers do with outbox rows, and that such a send is like any other."""

import asyncio
import sqlite3
from contextlib import closing, nullcontext, suppress
from datetime import UTC, datetime, timedelta

import pytest
from opentelemetry.sdk.trace import TracerProvider

from servicebus import BrokerUnavailableError, Bus, RetryPolicy, StoreUnavailableError
from servicebus.pipeline.poison import PoisonedMessage
from servicebus.pipeline.sender import Sender
from servicebus.ports.store import TimeoutRecord
from servicebus.stores import InMemorySagaStore, SqliteSagaStore
from servicebus.telemetry import metrics
from servicebus.testing import Harness
from servicebus.testing.virtual_time import VirtualClock
from tests.outbox.callers import Placed, Undo, path_of, query, waiting
from tests.outbox.shop import relay_all, shop
from tests.outbox.test_transactions import kinds
from tests.timers import PAYLOAD, pump_of, work_off
from tests.waiting import eventually

START = datetime(2030, 1, 1, tzinfo=UTC)


@pytest.fixture
def file(new_database):
    return new_database("sqlite")


@pytest.fixture
def db(file):
    with closing(sqlite3.connect(path_of(file))) as connection:
        yield connection


@kinds("sqlite3", "psycopg", "pymongo")
async def test_workers_share_a_backlog_and_send_nothing_twice(kind, url):
    ids = [f"{number:04}" for number in range(1200)]

    async def script(app):
        async with app.transaction():
            for id in ids:
                await app.send(id)

    await kind.run(shop(url)[0], url, script)
    workers = [shop(url) for _ in range(3)]
    await asyncio.gather(*(relay_all(bus, url) for bus, _ in workers))

    assert sorted(id for _, got in workers for id in got) == ids


async def test_a_send_is_as_an_ordinary_one(file, db):
    bus, _ = shop(True)
    seen = []

    @bus.outgoing
    def stamp(message, context, proceed):
        context.headers["Tenant"] = "acme"
        if message.id != "withheld":
            proceed()

    def stop(name):
        other = Bus(name)

        @other.handler
        async def note(message: Placed, context):
            seen.append((name, message.id, context.message_id, context.headers["Tenant"], context.now))

        return other

    async with Harness(bus, stop("a"), stop("b"), store=SqliteSagaStore(file)) as harness:
        with db:
            await bus.send(Placed("both"), to=["a", "b"], message_id="m1", transaction=db)
            await bus.send(Placed("later"), to="a", after=timedelta(hours=1), transaction=db)
            await bus.send(Placed("slip"), to="a", then=["b"], transaction=db)
            await bus.send(Placed("withheld"), to="a", transaction=db)
            bus.blocking().publish(Placed("news"), transaction=db)
        with suppress(Undo), db:
            await bus.publish(Placed("rolled back"), transaction=db)
            raise Undo
        await harness.advance(timedelta(hours=2))

    assert sorted((name, id) for name, id, *_ in seen) == [
        *(("a", id) for id in ("both", "later", "news", "slip")),
        *(("b", id) for id in ("both", "news", "slip")),
    ]
    assert {message_id for _, id, message_id, *_ in seen if id == "both"} == {"m1"}
    assert {tenant for *_, tenant, _ in seen} == {"acme"}
    assert [now - START for _, id, *_, now in seen if id == "later"] == [timedelta(hours=1)]


async def test_the_trace_is_the_callers(file, db):
    with db, TracerProvider().get_tracer("test").start_as_current_span("view") as span:
        shop(file)[0].blocking().send(Placed("A"), transaction=db)

    assert (
        f"{span.get_span_context().trace_id:032x}"
        in query(file, "SELECT payload FROM servicebus_timeouts")[0]
    )


async def test_a_harness_in_memory_takes_every_send_as_committed(tmp_path):
    bus, got = shop(f"sqlite:///{tmp_path}/production.db")

    async with Harness(bus) as harness:
        await bus.send(Placed("A"), transaction=object())
        bus.blocking().send(Placed("B"), transaction=object())
        await harness.settle()

        assert harness.sent == [Placed("A"), Placed("B")]
    assert (got, list(tmp_path.iterdir())) == (["A", "B"], [])


async def test_refused_and_damaged_rows_are_parked_and_hold_up_nothing(file, db):
    bus, got = shop(file, retry=RetryPolicy(attempts=1))
    with db:
        for id in ("cut", "timeless", "good"):
            await bus.send(Placed(id), transaction=db)
        await bus.send(Placed("lost"), to="mistyped", message_id="m1", transaction=db)
        db.execute("UPDATE servicebus_timeouts SET payload = substr(payload, 9) WHERE number = 1")
        beyond_time = "json_set(payload, '$.createdAt', 1 << 62)"
        db.execute(f"UPDATE servicebus_timeouts SET payload = {beyond_time} WHERE number = 2")
    damaged = query(file, "SELECT payload FROM servicebus_timeouts WHERE number < 3")

    await relay_all(bus, file)

    async with bus.transport.connect() as wire, wire.browse("errors") as deliveries:
        parked = [PoisonedMessage(delivery.envelope) async for delivery in deliveries]
    assert got == ["good"]
    assert [it.envelope.body.decode() for it in parked if "damaged" in it.reason] == damaged
    assert [(it.message_id, it.queue) for it in parked if "damaged" not in it.reason] == [("m1", "mistyped")]


async def test_the_age_of_the_backlog_is_a_gauge(file, db):
    bus, _ = shop(True)

    async def age():
        gauges = await harness._workers[0].session.telemetry.read_gauges()
        return {(gauge, labels): value for gauge, labels, (value,) in gauges}[
            metrics.UNSENT_AGE, ("servicebus.outbox:shop",)
        ]

    async with Harness(bus, store=SqliteSagaStore(file)) as harness:
        with db:
            await bus.send(Placed("A"), transaction=db)
        harness._clock.time += timedelta(seconds=7)
        assert await age() == 7
        await harness.settle()
        assert await age() == 0


async def test_a_worker_that_stops_finishes_its_batch(file, db, monkeypatch):
    bus, _ = shop(file)
    deliver, claimed = Sender.deliver, asyncio.Event()

    async def slowly(sender, messages):
        claimed.set()
        await eventually(lambda: not bus.ready)
        await deliver(sender, messages)

    monkeypatch.setattr(Sender, "deliver", slowly)
    with db:
        await bus.send(Placed("A"), transaction=db)
    async with bus.consuming():
        await claimed.wait()

    assert waiting(file) == []


class Line:
    def __init__(self):
        self.store, self.clock = InMemorySagaStore().timeouts, VirtualClock(START)
        self.done, self.errors = [], {}
        self.relay = self.new_relay()

    def new_relay(self):
        return pump_of(self.store, self.carry_out, self.clock, most_at_once=2, lease=timedelta(seconds=10))

    async def add(self, *ids):
        for id in ids:
            await self.store.schedule(TimeoutRecord(id, "queue", START, PAYLOAD))

    async def carry_out(self, record):
        if record.id in self.errors:
            raise self.errors.pop(record.id)
        self.done.append(record.id)


@pytest.mark.parametrize("error", [BrokerUnavailableError("down"), ValueError("a bug")])
async def test_a_row_that_fails_is_nobodys_until_its_lease_ends(error):
    line = Line()
    line.errors["a"] = error
    await line.add("a", "b", "c")

    # An outage is passed on, so that the worker waits it out.
    with (
        pytest.raises(BrokerUnavailableError) if isinstance(error, BrokerUnavailableError) else nullcontext()
    ):
        await work_off(line.relay)
    line.clock.time += timedelta(seconds=9)
    await work_off(line.new_relay())
    assert (line.done, await line.relay.waiting_since()) == (["b", "c"], START)

    line.clock.time += timedelta(seconds=1)
    await work_off(line.new_relay())
    await work_off(line.relay)
    assert (line.done, await line.relay.waiting_since()) == (["b", "c", "a"], None)


async def test_a_settle_that_meets_an_outage_is_repeated_without_the_work(monkeypatch):
    line = Line()
    await line.add("a")

    async def down(record):
        raise StoreUnavailableError("down")

    with monkeypatch.context() as patch:
        patch.setattr(line.store, "settle", down)
        for _ in range(2):
            with pytest.raises(StoreUnavailableError):
                await work_off(line.relay)
    line.clock.time += timedelta(minutes=1)
    await work_off(line.relay)

    assert (line.done, await line.store.next_due("queue")) == (["a"], None)


async def test_batches_shrink_until_they_fit_their_lease_so_that_a_slow_line_ends():
    line, lease = Line(), timedelta(seconds=10)
    await line.add(*"abcdefgh")
    in_hand = set()

    async def slowly(record):
        line.done.append(record.id)
        assert len(line.done) < 100
        in_hand.add(record.id)
        line.clock.time += timedelta(seconds=4)
        await asyncio.sleep(0)
        if len(in_hand) * timedelta(seconds=4) >= lease:
            # A rival takes whatever has lapsed, and is as slow.
            await line.store.claim_due("queue", line.clock.time, 8, timedelta(0))
        await asyncio.sleep(0)
        in_hand.discard(record.id)

    pump = pump_of(line.store, slowly, line.clock, most_at_once=8, lease=lease)
    while await line.store.next_due("queue") is not None:
        await work_off(pump)

    assert await line.store.next_due("queue") is None


async def test_a_stop_in_the_middle_of_a_claim_strands_nothing(monkeypatch):
    line = Line()
    await line.add("a")
    claim_due = line.store.claim_due

    async def claim_and_stop(*arguments):
        claimed = await claim_due(*arguments)
        polling.cancel()
        await asyncio.wait([polling])
        return claimed

    monkeypatch.setattr(line.store, "claim_due", claim_and_stop)
    polling = asyncio.create_task(line.relay.poll())
    await asyncio.wait([polling])
    while line.relay.tasks:
        await asyncio.wait(line.relay.tasks)

    assert line.done == ["a"]


async def test_rows_wait_out_a_broker_outage(file, db, monkeypatch):
    bus, got = shop(file)
    post, down = Sender.post, True

    async def refuse():
        raise BrokerUnavailableError("down")

    monkeypatch.setattr(Sender, "post", lambda *arguments: refuse() if down else post(*arguments))
    async with bus.consuming():
        with db:
            await bus.send(Placed("A"), transaction=db)
        await eventually(lambda: not bus.ready)
        assert len(waiting(file)) == 1
        down = False
        await eventually(lambda: got == ["A"] and not waiting(file))
