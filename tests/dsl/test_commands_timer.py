"""From a saved command to a receipt, or to the poison queue."""

import asyncio
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta

import pytest

from servicebus import (
    BrokerUnavailableError,
    Bus,
    ConcurrencyError,
    ConsumeContext,
    RetryLater,
    RetryPolicy,
    StoreUnavailableError,
    TerminalError,
)
from servicebus.dsl import CommandError, complete, define_saga, endpoint_sink, saga_sink
from servicebus.errors import MessageRefusedError, QueueNotFoundError
from servicebus.operations.poison_queue import PoisonQueue, Selection
from servicebus.pipeline.sender import Sender
from servicebus.ports.store import TimeoutRecord
from servicebus.testing import Harness
from servicebus.testing.virtual_time import VirtualClock
from servicebus.timers.kinds import Reschedule
from tests.dsl.commands import (
    LINE,
    SECOND,
    Media,
    Placed,
    Resize,
    job,
    order_saga,
    receipt,
    resize,
    shop,
)
from tests.field.conftest import addresses  # noqa: F401
from tests.timers import MESSAGE, PAYLOAD, pump_of, work_off
from tests.waiting import eventually

START = datetime(2030, 1, 1, tzinfo=UTC)
TWICE = RetryPolicy(attempts=2)


@dataclass
class Resized:
    photo: str


def gallery(name="gallery"):
    def add(saga, message, context):
        saga.state["seen"].append([context.message_id, context.headers["IdempotencyKey"]])

    return define_saga(name).state({"seen": []}).on(Resize, add).build()


async def test_a_relay_that_dies_before_settling_delivers_the_same_id_after_the_lease(store, monkeypatch):
    media, claims = Media(), []

    async def die(claimed):
        claims.append(claimed)
        raise StoreUnavailableError("down")

    with monkeypatch.context() as patch:
        patch.setattr(store.timeouts, "settle", die)
        async with Harness(shop(media), store=store) as harness:
            await harness.deliver(Placed("42"))

    async def retaken(command):
        media.got.append(command)
        claims.append(await store.timeouts.settle(claims[0]))
        return receipt()

    async with Harness(shop(retaken), store=store) as harness:
        await harness.advance(59 * SECOND)
        assert len(media.got) == 1
        await harness.advance(SECOND)
        assert await store.timeouts.next_due(LINE) is None

    assert media.got == [media.got[0]] * 2
    assert claims[-1] is False


@pytest.mark.parametrize("late", [None, Reschedule(START, MESSAGE)], ids=["settle", "release"])
async def test_a_claim_is_retaken_after_30_seconds_and_the_late_outcome_is_ignored(store, late):
    clock, claimed, finish = VirtualClock(START), asyncio.Queue(), asyncio.Event()

    async def slowly(row):
        claimed.put_nowait(row)
        await finish.wait()
        return late

    async def crash(row):
        claimed.put_nowait(row)
        raise RuntimeError

    await store.timeouts.schedule(row := TimeoutRecord("a", "queue", START, PAYLOAD))
    first = asyncio.create_task(work_off(pump_of(store.timeouts, slowly, clock)))
    await claimed.get()
    second = pump_of(store.timeouts, crash, clock)
    clock.time = START + timedelta(seconds=29.999)
    await work_off(second)
    assert claimed.empty()
    clock.time = START + 30 * SECOND
    await work_off(second)
    finish.set()
    await first

    assert [claimed.get_nowait(), claimed.empty()] == [replace(row, claims=2), True]
    assert await store.timeouts.next_due("queue") == START + 60 * SECOND


async def test_a_late_failure_under_an_old_claim_parks_nothing():
    async def overtaken(command):
        await harness.store.timeouts.claim_due(LINE, harness.now + 60 * SECOND, 1, 60 * SECOND)
        raise TerminalError

    async with Harness(shop(overtaken)) as harness:
        await harness.deliver(Placed("42"))

        assert (harness.poisoned, await harness.store.timeouts.next_due(LINE)) == ([], START + 120 * SECOND)


@pytest.mark.parametrize(
    ("answer", "failure"),
    [
        (None, "invalid_response"),
        (True, "invalid_response"),
        (receipt(worker="crop"), "invalid_response"),
        (receipt(kind="task"), "invalid_response"),
        (receipt(run_id=" "), "invalid_response"),
        (receipt(run_id=7), "invalid_response"),
        (receipt(run_id="é" * 129), "invalid_response"),
        (receipt(run_id="\ud800"), "invalid_response"),
        (receipt(accepted_at="today"), "invalid_response"),
        (receipt(accepted_at=START.replace(tzinfo=None)), "invalid_response"),
        (CommandError("rejected"), "rejected"),
        (ExceptionGroup("hunter2", [CommandError("rate_limited")]), "rate_limited"),
        (RetryLater(SECOND), "rate_limited"),
        (OSError("hunter2"), "unavailable"),
        (ConcurrencyError("hunter2"), "unavailable"),
        (TimeoutError("hunter2"), "timeout"),
        (asyncio.CancelledError("hunter2"), "timeout"),
    ],
)
async def test_without_a_matching_receipt_a_command_is_tried_again_and_then_parked(answer, failure):
    media = Media(answer, answer)
    async with Harness(shop(media, retry=TWICE)) as harness:
        await harness.deliver(Placed("42"))
        assert await harness.store.timeouts.next_due(LINE) == START + SECOND
        await harness.advance(timedelta(days=1))
        assert await harness.store.timeouts.next_due(LINE) is None

    [parked] = harness.poisoned
    assert [command.attempt for command in media.got] == [1, 2]
    assert (parked.message_id, parked.attempts, parked.saga_key) == (media.got[0].id, 2, "42")
    assert parked.reason.startswith(f"{failure}: the sink media did not take the job resize")
    assert "hunter2" not in repr(parked.envelope.headers)


async def test_retries_keep_their_times_and_store_only_the_class(store, monkeypatch):
    times, stored, release = [], [], store.timeouts.release
    media = Media(*[OSError("hunter2")] * 3, RetryLater(timedelta(hours=24)))

    async def timed(command):
        times.append((harness.now - START).total_seconds())
        return await media(command)

    monkeypatch.setattr(store.timeouts, "release", lambda *row: stored.append(row[2]) or release(*row))
    async with Harness(shop(timed), store=store) as harness:
        await harness.deliver(Placed("42"))
        await harness.advance(timedelta(days=2))

    assert (times, harness.poisoned) == ([0, 1, 3, 7, 7 + 86_400], [])
    assert '"CommandFailure":"unavailable"' in stored[0]
    assert "hunter2" not in "".join(stored)
    assert media.got[-1].headers == media.got[0].headers


@pytest.mark.parametrize(
    ("answer", "failure"),
    [
        (RetryLater(timedelta(0)), "misconfigured"),
        (RetryLater(timedelta(hours=25)), "misconfigured"),
        (TerminalError("hunter2"), "rejected"),
    ],
)
async def test_a_terminal_error_or_an_impossible_retry_time_ends_a_command_at_once(answer, failure):
    async with Harness(shop(Media(answer))) as harness:
        await harness.deliver(Placed("42"))

    assert [(it.reason.partition(":")[0], it.attempts) for it in harness.poisoned] == [(failure, 1)]


async def test_a_sink_that_hangs_times_out_and_stops_no_other_command():
    media = Media()

    async def sink(command):
        return await (asyncio.Event().wait() if command.topic == "slow" else media(command))

    saga = order_saga(lambda: [job(topic="slow"), job()]).build()
    async with Harness(shop(sink, saga, timeout=SECOND / 20, retry=RetryPolicy(attempts=1))) as harness:
        await harness.deliver(Placed("42"))

    assert ([it.reason[:8] for it in harness.poisoned], len(media.got)) == (["timeout:"], 1)


@pytest.mark.parametrize("effect", [job(destination="typo"), job(topic="typo"), job(topic="crops")])
async def test_an_unknown_destination_or_topic_is_misconfigured(effect):
    media, topics = Media(), {"Resize": resize, "crops": replace(resize, id="crop")}
    async with Harness(shop(media, order_saga(lambda: [effect, job()]).build(), topics=topics)) as harness:
        await harness.deliver(Placed("42"))
        await harness.advance(timedelta(days=1))

    assert [(it.reason[:14], it.attempts) for it in harness.poisoned] == [("misconfigured:", 10)]
    assert [command.topic for command in media.got] == ["Resize"]


async def test_an_operator_retries_a_parked_command_under_its_own_id(addresses):  # noqa: F811
    media = Media(TerminalError())
    bus = shop(media)
    bus.configure(transport=addresses[0], store=addresses[1])
    async with bus.consuming(), bus.transport.connect() as connection:
        await bus.send(Placed("42"))
        parked = PoisonQueue(connection, "errors")

        async def retried():
            return (await parked.retry(Selection(error="rejected"))).done

        await eventually(retried)
        await eventually(lambda: len(media.got) == 2)

    assert media.got[1] == media.got[0]


async def test_retention_drops_no_pending_command(store):
    media = Media(*[RetryLater(timedelta(hours=24))] * 9)
    saga = order_saga(lambda: [job(), complete()]).build()
    async with Harness(shop(media, saga), store=store) as harness:
        await harness.deliver(Placed("42"))
        await harness.advance(timedelta(days=8))
        assert await store.find_by_correlation_id("orders.order", "42") is None
        await harness.advance(timedelta(days=1))

    assert (len(media.got), harness.poisoned) == (10, [])


async def test_a_command_is_in_the_commit_and_outlives_a_crash_right_after_it(store, monkeypatch):
    async def down(row):
        raise StoreUnavailableError("down")

    media = Media()
    with monkeypatch.context() as patch:
        patch.setattr(store.timeouts, "schedule", down)
        async with Harness(shop(media), store=store) as harness:
            await harness.deliver(Placed("42"))
    async with Harness(shop(media), store=store) as harness:
        assert media.got == []
        await harness.advance(30 * SECOND)
        await harness.settle()

    assert len(media.got) == 1


async def test_endpoints_with_sagas_of_one_name_share_a_store(store):
    first, second = Media(OSError()), Media()
    async with Harness(shop(first), shop(second, name="returns"), store=store) as harness:
        await harness.deliver(Placed("42"))
        await harness.advance(SECOND)

    assert (len(first.got), len(second.got)) == (2, 1)


async def test_a_damaged_row_is_parked_whole():
    async with Harness(shop(media := Media())) as harness:
        await harness.store.timeouts.schedule(TimeoutRecord("a", LINE, START, '{"id": 1'))
        await harness.settle()

    assert ([it.envelope.body for it in harness.poisoned], media.got) == ([b'{"id": 1'], [])


async def test_a_sink_has_the_resources_of_its_worker():
    @asynccontextmanager
    async def connect():
        yield media

    async def sink(command):
        return await client.get()(command)

    media, bus = Media(), shop(sink)
    client = bus.resource(connect)
    async with Harness(bus) as harness:
        await harness.deliver(Placed("42"))

    assert len(media.got) == 1


async def test_the_endpoint_sink_sends_a_message_whose_reply_finds_the_saga():
    saga = order_saga().on(Resized, lambda *_: [complete()], can_start=False).build()
    orders, media, got = shop(endpoint_sink("media"), saga), Bus("media"), []

    @orders.outgoing
    def tenant(message, context, proceed):
        context.headers["Tenant"] = message.photo
        proceed()

    @media.handler
    async def work(message: Resize, context: ConsumeContext):
        got.extend(
            [context.message_id, *map(context.headers.get, ["IdempotencyKey", "CorrelationKey", "Tenant"])]
        )
        context.reply(Resized(message.photo))

    async with Harness(orders, media) as harness:
        await harness.deliver(Placed("42"))
        assert (await orders.instance(saga, "42")).status == "completed"

    assert harness.sent_of(Resize, to="media") == [Resize("a.png")]
    assert (got[0][:8], got[1:]) == ("sgwc-v1:", [got[0], "42", "a.png"])


async def test_the_saga_sink_changes_its_saga_once_and_no_other(store, monkeypatch):
    async def lost(claimed):
        return False

    fed, other = gallery(), gallery("other")
    bus = shop(saga_sink(fed), order_saga(lambda: [job(correlation_key=7)]).build())
    bus.include(fed, other)
    async with Harness(bus, store=store) as harness:
        with monkeypatch.context() as patch:
            patch.setattr(store.timeouts, "settle", lost)
            await harness.deliver(Placed("42"))
        await harness.advance(60 * SECOND)

        [[id, key]] = (await harness.find(fed, "7"))["seen"]
        assert (id[:8], key) == ("sgwc-v1:", id)
        assert (await harness.find(other, "7"), await store.timeouts.next_due(LINE)) == (None, None)


@pytest.mark.parametrize(("topic", "failure"), [("Unknown", "misconfigured"), ("Placed", "rejected")])
async def test_the_saga_sink_sends_nothing_that_its_saga_cannot_read(topic, failure):
    saga = order_saga(lambda: [job(topic=topic)]).build()
    async with Harness(shop(saga_sink(saga), saga, retry=TWICE)) as harness:
        await harness.deliver(Placed("42"))
        await harness.advance(SECOND)

    assert [it.reason.partition(":")[0] for it in harness.poisoned] == [failure]
    assert harness.sent_of(Placed) == []


@pytest.mark.parametrize(
    "sink", [endpoint_sink("media"), saga_sink(gallery(), to="media")], ids=["endpoint", "saga"]
)
@pytest.mark.parametrize(
    ("error", "failures"),
    [
        (MessageRefusedError, ["rejected"]),
        (QueueNotFoundError, ["misconfigured"]),
        (BrokerUnavailableError, []),
    ],
)
async def test_a_refusal_by_the_broker_settles_nothing_and_an_outage_spends_no_attempt(
    sink, error, failures, monkeypatch
):
    post = Sender.post

    async def refuse(sender, envelope):
        if envelope.type_name == "Resize" and harness.now < START + 60 * SECOND:
            raise error("no")
        await post(sender, envelope)

    monkeypatch.setattr(Sender, "post", refuse)
    async with Harness(shop(sink, retry=TWICE)) as harness:
        await harness.deliver(Placed("42"))
        await harness.advance(60 * SECOND)

    assert [it.reason.partition(":")[0] for it in harness.poisoned] == failures
    assert len(harness.sent_of(Resize)) == (not failures)
