import asyncio
import re
import threading
from dataclasses import dataclass
from datetime import timedelta
from itertools import pairwise

import pytest

from servicebus import (
    Bus,
    ConcurrencyError,
    DuplicateSagaError,
    QueueNotFoundError,
    RetryLater,
    RetryPolicy,
    StoreUnavailableError,
    TerminalError,
)
from servicebus.messages.envelope import Envelope
from servicebus.testing import Harness
from tests.core.counting import Add, Counted, FailingStore, Open, books_of, bus_with, counter

HOUR = timedelta(hours=1)


def failing_bus(error, **options):
    bus, runs = Bus("failing", **options), []

    @bus.handler
    async def fail(message: Open, context):
        runs.append((context.attempt, context.now))
        context.publish(Counted("never", 0))
        raise error

    return bus, runs


def gaps(runs):
    return [(later[1] - earlier[1]).total_seconds() for earlier, later in pairwise(runs)]


async def raw(harness, queue, body, headers, **properties):
    await harness._workers[0].session.connection.send(queue, Envelope(body, headers, **properties))
    await harness.settle()


@pytest.mark.parametrize(("own", "attempts"), [({}, 2), ({"retry": RetryPolicy(attempts=3)}, 3)])
async def test_the_policy_of_a_process_serves_the_handlers_that_have_none(own, attempts):
    async def refuse(message, data, context):
        if isinstance(message, Add):
            raise ValueError("out of stock")

    process = counter(hook=refuse, add_options=own, retry=RetryPolicy(attempts=2))
    async with Harness(bus_with(process), raise_errors=False) as harness:
        await harness.deliver(Open("a"))
        await harness.deliver(Add("a", 1))
        await harness.advance(HOUR)

        assert [it.attempts for it in harness.poisoned] == [attempts]


async def test_a_failing_handler_is_retried_with_growing_delays_then_parked_and_sends_nothing():
    bus, runs = failing_bus(ValueError("out of stock"))
    async with Harness(bus, raise_errors=False) as harness:
        await harness.deliver(Open("a"), message_id="m1", headers={"Tenant": "north"})
        await harness.advance(HOUR)

        assert [attempt for attempt, _ in runs] == list(range(1, 11))
        assert gaps(runs) == [1, 2, 4, 8, 16, 32, 64, 128, 256]
        assert harness.sent == []
        [parked] = harness.poisoned
        assert (parked.message_id, parked.queue, parked.handler) == ("m1", "failing", "fail")
        assert (parked.error_type, parked.reason, parked.attempts) == ("ValueError", "out of stock", 10)
        assert "raise error" in parked.traceback
        assert parked.envelope.body == b'{"Key":"a"}'
        assert parked.envelope.headers["Tenant"] == "north"


async def test_delays_stop_growing_at_the_maximum():
    bus, runs = failing_bus(
        ValueError(), retry=RetryPolicy(attempts=5, factor=1e300, max_delay=timedelta(seconds=9))
    )
    async with Harness(bus, raise_errors=False) as harness:
        await harness.deliver(Open("a"))
        await harness.advance(HOUR)

    assert gaps(runs) == [1, 9, 9, 9]


async def test_retry_later_picks_the_delay():
    bus, runs = failing_bus(RetryLater(timedelta(minutes=7)), retry=RetryPolicy(attempts=3))
    async with Harness(bus) as harness:
        await harness.deliver(Open("a"))
        await harness.advance(HOUR)

        assert gaps(runs) == [420, 420]
        assert len(harness.poisoned) == 1


async def test_a_terminal_error_is_parked_at_once():
    bus, runs = failing_bus(TerminalError("no such customer"))
    async with Harness(bus, raise_errors=False) as harness:
        await harness.deliver(Open("a"))

        assert len(runs) == 1
        assert harness.poisoned[0].envelope.headers["TerminalFailure"] == "true"


async def test_the_harness_raises_a_handlers_error_by_default():
    async with Harness(failing_bus(KeyError("sku"))[0]) as harness:
        with pytest.raises(KeyError, match="sku"):
            await harness.deliver(Open("a"))


async def test_a_handler_that_leaks_a_cancellation_has_failed():
    bus, runs = failing_bus(asyncio.CancelledError(), retry=RetryPolicy(attempts=2))
    async with Harness(bus, raise_errors=False) as harness:
        await harness.deliver(Open("a"))
        await harness.advance(HOUR)

        assert len(runs) == 2
        assert "cancelled" in harness.poisoned[0].reason


async def test_a_handler_past_its_timeout_has_failed():
    bus = Bus("slow")

    @bus.handler(timeout=timedelta(milliseconds=1), retry=RetryPolicy(attempts=1))
    async def hang(message: Open, context):
        await asyncio.Event().wait()

    async with Harness(bus, raise_errors=False) as harness:
        await harness.deliver(Open("a"))

        assert harness.poisoned[0].reason == "hang ran past its timeout of 0:00:00.001000."


async def test_only_the_failed_handler_runs_again():
    bus, runs = Bus("shared"), []

    @bus.handler
    async def steady(message: Open, context):
        runs.append("steady")

    @bus.handler
    async def shaky(message: Open, context):
        runs.append("shaky")
        if context.attempt < 3:
            raise ValueError

    @bus.handler
    async def hopeless(message: Open, context):
        runs.append("hopeless")
        raise TerminalError

    async with Harness(bus, raise_errors=False) as harness:
        await harness.deliver(Open("a"))
        await harness.advance(HOUR)

        assert runs == ["steady", "shaky", "hopeless", "shaky", "shaky"]
        assert [parked.handler for parked in harness.poisoned] == ["hopeless"]


@pytest.mark.parametrize("error", [ConcurrencyError, DuplicateSagaError])
async def test_a_store_that_always_conflicts_parks_the_message_and_sends_nothing(error):
    store = FailingStore()
    async with Harness(bus_with(counter()), store=store) as harness:
        await harness.deliver(Open("a"))
        store.fail(error("always"))
        store.saves = 0
        await harness.deliver(Add("a"))
        await harness.advance(HOUR)

        [parked] = harness.poisoned
        assert (parked.error_type, parked.saga_key) == (error.__name__, "a")
        assert store.saves == parked.attempts == 100
        assert harness.sent == []


@pytest.mark.parametrize("error", [ConcurrencyError, DuplicateSagaError])
async def test_one_conflict_ends_with_the_message_applied_once_and_spends_no_attempt(error):
    tally, store = counter(), FailingStore()
    async with Harness(bus_with(tally, retry=RetryPolicy(attempts=1)), store=store) as harness:
        store.fail(error("once"), 1)
        await harness.deliver(Open("a"))
        await harness.advance(timedelta(seconds=1))

        assert (await harness.find(tally, "a")).seen == ["Open"]
        assert harness.poisoned == []


async def test_a_duplicate_insert_is_redelivered_and_not_tried_again_in_place():
    store = FailingStore()
    async with Harness(bus_with(counter()), store=store) as harness:
        store.fail(DuplicateSagaError("once"), 1)
        await harness.deliver(Open("a"))

        assert store.saves == 1


async def test_a_long_store_outage_spends_no_attempt():
    tally, store = counter(), FailingStore()
    async with Harness(bus_with(tally, retry=RetryPolicy(attempts=1)), store=store) as harness:
        store.fail(StoreUnavailableError("down"))
        await harness.deliver(Open("a"))
        await harness.advance(timedelta(minutes=5))
        store.fail(None, 0)
        await harness.advance(timedelta(seconds=5))

        assert (await harness.find(tally, "a")).seen == ["Open"]
        assert harness.poisoned == []


async def test_an_early_message_waits_for_its_saga():
    tally = counter()
    async with Harness(bus_with(tally, retry=RetryPolicy(attempts=1))) as harness:
        await harness.deliver(Add("a"))
        await harness.advance(timedelta(minutes=14))
        await harness.deliver(Open("a"))
        await harness.advance(timedelta(seconds=30))

        assert (await harness.find(tally, "a")).count == 1


@pytest.mark.parametrize(
    ("on_missing", "parked_after"),
    [("retry", timedelta(minutes=15)), ("poison", timedelta(0)), ("discard", None)],
)
async def test_on_missing_decides_the_fate_of_a_message_with_no_saga(on_missing, parked_after):
    async with Harness(bus_with(counter(on_missing=on_missing)), raise_errors=False) as harness:
        start = harness.now
        await harness.deliver(Add("nobody"))
        await harness.advance(HOUR)

        if parked_after is None:
            assert harness.poisoned == []
        else:
            [parked] = harness.poisoned
            assert parked.failed_at == f"{start + parked_after:%FT%T}.000Z"
            assert "no saga counting.Tally 'nobody'" in parked.reason


@pytest.mark.parametrize(
    ("body", "headers", "properties", "reason"),
    [
        (b'{"Key": "a", "Amount": "lots"}', {}, {}, "(?i)amount"),
        (b"{}", {}, {}, "(?i)key"),
        (b'{"Key": " "}', {}, {}, "Add.key is missing or blank"),
        (b'{"Key": "' + b"k" * 513 + b'"}', {}, {}, "limit is 512"),
        (b"{broken", {}, {}, "JSON"),
        (b"\xff\xfe", {}, {}, "UTF-8"),
        (b'{"Key": "a"}', {}, {"content_type": "application/x-python-serialize"}, "content type"),
        (b'{"Key": "a"}', {"TypeName": ""}, {}, "no TypeName"),
        (b'{"Key": "a"}', {"HandledBy": "{"}, {}, "HandledBy"),
        (b'{"Key": "a"}', {"Blob": "x" * 70_000}, {}, "headers"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_an_unreadable_message_is_parked_whole_and_the_worker_carries_on(
    body, headers, properties, reason
):
    tally = counter()
    async with Harness(bus_with(tally), raise_errors=False) as harness:
        await harness.deliver(Open("a"))
        await raw(harness, "counting", body, {"TypeName": "Add"} | headers, **properties)
        await harness.deliver(Add("a"))

        [parked] = harness.poisoned
        assert parked.envelope.body == body
        assert re.search(reason, parked.reason)
        assert (await harness.find(tally, "a")).count == 1


async def test_a_message_without_an_id_is_given_one_that_its_retries_keep():
    bus, ids = Bus("anonymous", retry=RetryPolicy(attempts=3)), []

    @bus.handler
    async def fail(message: Open, context):
        ids.append(context.message_id)
        raise ValueError

    async with Harness(bus, raise_errors=False) as harness:
        await raw(harness, "anonymous", b'{"Key": "a"}', {"TypeName": "Open"})
        await harness.advance(HOUR)

        assert ids == [harness.poisoned[0].message_id] * 3


async def test_a_sent_type_that_nothing_handles_is_retried_then_parked():
    async with Harness(bus_with(counter()), raise_errors=False) as harness:
        await harness.deliver(Counted("a", 1), to="counting")
        assert harness.poisoned == []
        await harness.advance(HOUR)

        assert "no handler for 'Counted'" in harness.poisoned[0].reason


async def test_a_late_reply_that_nothing_handles_is_skipped(caplog):
    caplog.set_level("INFO")

    @dataclass
    class Retired:
        pass

    bus = bus_with(counter())
    async with Harness(bus) as harness:
        await harness.deliver(Retired(), to="counting", headers={"ResponseMessageId": "long ago"})
        await harness.advance(HOUR)

        assert harness.poisoned == []
        assert [it.reason for it in caplog.records] == ["it answers a request that is over"]


async def test_an_effect_that_the_broker_keeps_refusing_is_parked_under_its_own_id_and_destination():
    async def mistype(message, data, context):
        if isinstance(message, Open):
            context.send(Counted("a", 0), to="paymnets")

    tally = counter(hook=mistype)
    async with Harness(bus_with(tally), raise_errors=False) as harness:
        harness._transport._create_queues = False
        await harness.deliver(Open("a"))
        [effect] = (await books_of(harness.store, "a"))["effects"]
        await harness.deliver(Add("a"))
        await harness.advance(HOUR)

        [parked] = harness.poisoned
        assert (parked.message_id, parked.queue, parked.type_name) == (effect["id"], "paymnets", "Counted")
        assert parked.error_type == "QueueNotFoundError"
        assert "Undelivered" not in parked.revived().headers
        assert (await harness.find(tally, "a")).count == 1
        assert not (await books_of(harness.store, "a")).get("effects")


async def test_a_refused_effect_arrives_once_its_queue_exists():
    async def send_early(message, data, context):
        context.send(Counted("a", 0), to="late")

    async with Harness(bus_with(counter(hook=send_early)), raise_errors=False) as harness:
        harness._transport._create_queues = False
        await harness.deliver(Open("a"))
        await harness._workers[0].session.connection.declare("late")
        await harness.advance(HOUR)

        [arrived] = harness._transport.peek("late")
        assert not arrived.headers.keys() & {"Undelivered", "RetryCount"}


async def test_an_effect_that_its_own_queue_refuses_too_is_parked_at_once(monkeypatch):
    async def send(message, data, context):
        context.send(Counted("a", 0), to="full")

    def refuse(queue, envelope, delay):
        if envelope.type_name == "Counted" and queue != "errors":
            raise QueueNotFoundError("full")
        accept(queue, envelope, delay)

    async with Harness(bus_with(counter(hook=send))) as harness:
        accept = harness._transport._send
        monkeypatch.setattr(harness._transport, "_send", refuse)
        await harness.deliver(Open("a"))

        assert [(it.type_name, it.queue) for it in harness.poisoned] == [("Counted", "full")]


async def test_a_failed_pytest_check_in_a_saga_reaches_the_test():
    async def check(message, data, context):
        pytest.fail("not this one")

    async with Harness(bus_with(counter(hook=check))) as harness:
        with pytest.raises(pytest.fail.Exception, match="not this one"):
            await harness.deliver(Open("a"))


async def test_the_wait_for_a_thread_does_not_count_towards_a_timeout():
    bus, release = Bus("threads", threads=1), threading.Event()

    @bus.handler
    def occupy(message: Open, context):
        release.wait(30)

    @bus.handler(timeout=timedelta(hours=1))
    def queued(message: Add, context):
        pass

    loop = asyncio.get_running_loop()
    async with Harness(bus) as harness:
        await bus.send(Open("a"))
        await bus.send(Add("a"))
        for _ in range(10):
            await asyncio.sleep(0)
        deadlines = [timer for timer in loop._scheduled if timer.when() > loop.time() + 3000]
        release.set()
        await harness.settle()

    assert deadlines == []
