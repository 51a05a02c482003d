import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass
from datetime import timedelta
from types import SimpleNamespace

import pytest

from servicebus import (
    BrokerUnavailableError,
    Bus,
    ConfigurationError,
    MessageRefusedError,
    QueueNotFoundError,
    UsageError,
)
from servicebus.patterns import streams
from servicebus.pipeline.sender import Sender
from servicebus.testing import Harness
from tests.waiting import eventually


@dataclass
class Line:
    number: int


@dataclass
class Read:
    lines: int


class Reader:
    def __init__(self, bus):
        self.bus, self.taken, self.whole = bus, [], []
        self.may_read = asyncio.Event()
        self.may_read.set()
        bus.handler(self.read)

    async def read(self, lines: AsyncIterator[Line], context):
        mine = []
        async for line in lines:
            mine.append(line.number)
            self.taken.append(line.number)
            await self.may_read.wait()
        self.whole.append(mine)
        context.publish(Read(len(mine)))


@pytest.fixture
async def reader(network):
    reader = Reader(network.bus("reader", concurrency=8, shutdown_timeout=timedelta(0)))
    await network.start(reader.bus)
    return reader


async def chunk(network, number, *, end=False, body=None, **headers):
    body = body or (b"" if end else b'{"Number":%d}' % number)
    frame = {"StreamId": "s", "SequenceNumber": str(number), "IsEndOfStream": str(end).lower()}
    await network.send_raw("reader", body, messageType="Line", **frame | headers)


async def test_streams_arrive_whole_and_apart(reader):
    sent = [list(range(100)), list(range(100, 150)), []]

    await asyncio.gather(*(reader.bus.stream(Line, map(Line, numbers)) for numbers in sent))

    await eventually(lambda: len(reader.whole) == 3)
    assert sorted(reader.whole) == sorted(sent)


async def test_chunks_are_put_in_order_and_repeats_are_dropped(network, reader):
    await chunk(network, 12, end=True)
    for number in (*range(11, -1, -1), 3, 0):
        await chunk(network, number)

    assert await eventually(lambda: reader.whole) == [list(range(12))]


async def test_a_slow_handler_leaves_the_rest_with_the_broker(network, reader):
    reader.may_read.clear()

    await reader.bus.stream(Line, map(Line, range(50)))

    async def only_a_few_are_held():
        return reader.taken == [0] and await network.wire.depth("reader") == 51 - 10  # Two are spare.

    await eventually(only_a_few_are_held)
    reader.may_read.set()
    assert await eventually(lambda: reader.whole) == [list(range(50))]


async def test_the_senders_error_is_passed_on(network, reader):
    async def failing():
        yield Line(0)
        raise OSError("disk full")

    with pytest.raises(OSError, match="disk full"):
        await reader.bus.stream(Line, failing())

    [parked] = await network.poisoned()
    assert "gave up: disk full" in parked.reason
    assert (reader.taken, reader.whole) == ([0], [])


@pytest.mark.parametrize(
    ("bad", "reason"),
    [
        ({"SequenceNumber": "-1"}, "SequenceNumber"),
        ({"IsEndOfStream": "?"}, "IsEnd"),
        ({"body": b"{"}, "JSON"),
    ],
)
async def test_a_malformed_chunk_is_parked_and_breaks_its_stream(network, reader, bad, reason):
    await chunk(network, 0)
    await chunk(network, 1, **bad)

    parked = await network.poisoned(2)

    assert sorted(it.error_type for it in parked) == ["InvalidMessageError", "StreamError"]
    assert all(reason in it.reason for it in parked)
    assert reader.whole == []


@pytest.mark.parametrize(("limit", "value"), [("EARLY_CHUNKS", 2), ("EARLY_BYTES", 30)])
async def test_the_reorder_buffer_is_bounded(network, reader, monkeypatch, limit, value):
    monkeypatch.setattr(streams, limit, value)

    for number in (1, 2, 3):
        await chunk(network, number)

    assert all("waiting for chunk 0" in it.reason for it in await network.poisoned(2))
    assert reader.taken == []


async def test_a_worker_that_stops_mid_stream_leaves_a_poisoned_message(network, monkeypatch):
    first, second = (Reader(network.bus("reader", shutdown_timeout=timedelta(0))) for _ in range(2))
    async with first.bus.consuming():
        for number in (0, 1):
            await chunk(network, number)
        await eventually(lambda: first.taken == [0, 1])
    await chunk(network, 2)
    await chunk(network, 3, end=True)
    monkeypatch.setattr(streams, "STALL_SECONDS", 0.5)

    await network.start(second.bus)

    [parked] = await network.poisoned()
    assert "chunk 1 did not come" in parked.reason
    assert first.whole == second.whole == []


async def test_a_stream_to_a_missing_queue_raises(reader):
    with pytest.raises(QueueNotFoundError):
        await reader.bus.stream(Line, map(Line, range(40)), to="typo")


async def test_a_handlers_error_is_not_retried():
    bus = Bus("reader")

    @bus.handler
    async def read(lines: AsyncIterator[Line], context):
        context.publish(Read(0))
        raise OSError("no room")

    async with Harness(bus, raise_errors=False) as harness:
        await bus.stream(Line, [Line(0), Line(1)])
        await harness.settle()

        assert [(it.attempts, "no room" in it.reason) for it in harness.poisoned] == [(1, True)]
        assert harness.sent == [Line(0), Line(1)]


async def test_an_ordinary_message_may_have_a_stream_id_of_its_own():
    reader, got = Reader(Bus("reader")), []

    @reader.bus.handler
    async def single(message: Line, context):
        got.append(message)

    async with Harness(reader.bus) as harness:
        await harness.deliver(Line(1), headers={"StreamId": "account-7"})

    assert (got, reader.taken) == ([Line(1)], [])


def test_a_stream_handler_must_be_async():
    def read(lines: AsyncIterator[Line], context): ...

    with pytest.raises(ConfigurationError, match="async def"):
        Bus("reader").handler(read)


async def test_a_failed_streams_first_chunk_is_parked_again_when_retried(network, reader):
    await chunk(network, 0)
    await chunk(network, 1, end=True, StreamFault="disk full")
    [parked] = await network.poisoned()

    await network.wire.send("reader", parked.revived())

    assert [it.reason for it in await network.poisoned(2)] == [parked.reason] * 2
    assert reader.taken == [0]


async def test_a_first_chunk_that_the_broker_took_back_still_answers_for_its_stream(network, reader):
    await chunk(network, 0)
    await eventually(lambda: reader.taken)
    await chunk(network, 0, InterruptionCount="1")
    await chunk(network, 1, end=True, StreamFault="disk full")

    assert {it.envelope.count("InterruptionCount") for it in await network.poisoned(2)} == {0, 1}


@pytest.mark.parametrize("transport_url", ["memory://"])
async def test_so_does_one_that_runs_uncounted(network, reader, monkeypatch):
    refused = []

    async def refuse(*arguments):
        refused.append(arguments)
        raise MessageRefusedError("The queue is full.")

    await chunk(network, 0)
    await eventually(lambda: reader.taken)
    monkeypatch.setattr(Sender, "requeue", refuse)
    [worker] = reader.bus._workers
    [first] = worker.receiver.in_hand.values()
    again = SimpleNamespace(envelope=first.envelope, redelivered=True, published=False, held=True, ack=list)
    worker.receiver.receive(again)
    await eventually(lambda: refused)
    await chunk(network, 1, end=True, StreamFault="disk full")

    assert len(await network.poisoned(2)) == 2


@pytest.mark.parametrize("transport_url", ["memory://"])
async def test_a_filtered_stream_is_parked_if_what_the_middleware_sent_cannot_leave(network, monkeypatch):
    reader, deliver = Reader(network.bus("reader")), Sender.deliver

    async def fail(sender, messages):
        if messages:
            raise BrokerUnavailableError("It is down.")
        await deliver(sender, messages)

    @reader.bus.incoming
    async def refuse(message, context, proceed):
        context.publish(Read(0))

    monkeypatch.setattr(Sender, "deliver", fail)
    await network.start(reader.bus)
    await chunk(network, 0)

    assert "It is down." in (await network.poisoned())[0].reason


async def test_streams_that_have_arrived_whole_do_not_count_towards_the_limit():
    bus, begun, may_end = Bus("reader", concurrency=4), [], asyncio.Event()

    @bus.handler
    async def read(lines: AsyncIterator[Line], context):
        begun.append([line async for line in lines])
        await may_end.wait()

    async with Harness(bus) as harness:
        for _ in range(8):
            await bus.stream(Line, [])
        await eventually(lambda: len(begun) == 4 or harness.poisoned)
        may_end.set()
        await harness.settle()

        assert (begun, harness.poisoned) == ([[]] * 8, [])


@pytest.mark.parametrize(
    ("chunks", "headers", "reason"),
    [(Line(1), None, "Pass an iterable"), ([Line(1)], {"StreamFault": "none"}, "belongs to the stream")],
)
async def test_a_stream_that_is_wrong_from_the_start_sends_nothing(chunks, headers, reason):
    reader = Reader(Bus("reader"))
    async with Harness(reader.bus) as harness:
        with pytest.raises(UsageError, match=reason):
            await reader.bus.stream(Line, chunks, headers=headers)
        await harness.settle()

        assert (harness.sent, harness.poisoned) == ([], [])
