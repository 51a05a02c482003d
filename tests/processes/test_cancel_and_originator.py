from contextlib import asynccontextmanager
from dataclasses import dataclass
from datetime import timedelta

import pytest

from servicebus import (
    Aggregator,
    Gathered,
    InvalidMessageError,
    Process,
    ProcessHandler,
    SagaNotFoundError,
    UsageError,
)
from servicebus.messages.envelope import Envelope
from servicebus.testing import Harness
from tests.core.counting import Add, Close, Counted, Open, Tally, books_of, bus_with, counter

HOUR = timedelta(hours=1)


@dataclass
class Due: ...


class Refund(ProcessHandler[Tally, str]):
    async def handle(self, message, data, context):
        data.seen.append(message)
        context.send(Counted(data.correlation_id, -data.count), to="payments")


async def test_cancel_ends_a_process_once_and_sends_its_undoing():
    async def remind(message, data, context):
        if isinstance(message, Open):
            context.request_timeout(Due(), after=HOUR)

    process = counter(hook=remind, add_options={"after_complete": True})
    process.on_cancel(Refund())

    @process.on_timeout
    async def due(message: Due, data, context):
        data.seen.append("Due")

    async with Harness(bus := bus_with(process)) as harness:
        await harness.deliver(Open("a"))
        await harness.deliver(Add("a", 5))

        assert [await bus.cancel(process, "a", why) for why in ("Fraud", "Again")] == [True, False]
        await harness.advance(2 * HOUR)
        await harness.deliver(Add("a"))

        assert harness.sent_of(Counted, to="payments") == [Counted("a", -5)]
        assert await bus.find(process, "a") is None
        history = await bus.history(process, "a")
        assert history[-1].after["seen"] == ["Open", "Add", "Fraud", "Add"]
        assert [entry.status for entry in history] == ["running", "running", "cancelled", "cancelled"]
        assert await bus.replay(process, history, allow_io=True) is None


async def test_a_process_with_no_handler_can_be_cancelled_too():
    async with Harness(bus := bus_with(process := counter())) as harness:
        with pytest.raises(SagaNotFoundError):
            await bus.cancel(process, "a", "Too soon")
        await harness.deliver(Open("a"))

        assert await bus.cancel(process, "a", "Asked for twice")

        books = await books_of(harness.store, "a")
        assert (books["status"], books["notes"]["reason"]) == ("cancelled", "Asked for twice")


async def test_a_cancel_whose_handler_fails_changes_nothing():
    process = counter()

    @process.on_cancel
    async def too_late(reason: str, data, context):
        context.publish(Counted("a", 0))
        raise ValueError("It has been shipped.")

    async with Harness(bus := bus_with(process)) as harness:
        await harness.deliver(Open("a"))

        with pytest.raises(ValueError, match="shipped"):
            await bus.cancel(process, "a", "No.")

        assert (await bus.find(process, "a") is not None, harness.sent) == (True, [])


async def test_on_cancel_has_the_resources_of_the_bus_with_a_worker_or_without():
    bus, events = bus_with(process := counter(), transport="memory://", store="memory://"), []

    @asynccontextmanager
    async def client():
        events.append("opened")
        yield "the client"
        events.append("closed")

    resource = bus.resource(client)

    @process.on_cancel
    async def cancelled(reason, data, context):
        events.append(resource.get())

    async with bus:
        async with bus.consuming():
            for key in "ab":
                await bus.send(Open(key))
                await bus.wait(process, key, until=lambda data: True)
            await bus.cancel(process, "a", "No.")
        await bus.cancel(process, "b", "No.")

    assert events == ["opened", "the client", "closed"] * 2


async def test_an_aggregator_cannot_be_cancelled_since_that_would_drop_its_messages():
    batches = Aggregator("Batches", Add, size=2)

    @batches.handler
    async def take(messages, context): ...

    async with Harness(bus := bus_with(batches)) as harness:
        await harness.deliver(Add("a"))
        with pytest.raises(UsageError, match="is for a Process"):
            await bus.cancel(batches, "all", "No.")


def answering():
    async def answer(message, data, context):
        if isinstance(message, Close):
            context.reply_to_originator(Counted(data.correlation_id, data.count))

    return counter(hook=answer)


async def test_a_request_gets_its_answer_from_a_later_handler():
    @(bus := bus_with(answering())).handler
    async def carry_on(message: Open, context):
        context.send(Add(message.key, 3))
        context.send(Close(message.key))

    async with Harness(bus) as harness:
        assert await harness.wait_for(bus.request(Open("a"), reply=Counted)) == Counted("a", 3)


async def test_a_saga_gathers_the_results_of_the_sagas_that_it_started():
    parent = Process("Parent", Tally, correlate_by="key")

    @parent.starts_with
    async def begin(message: Add, data, context):
        context.scatter([Open("x"), Open("y")], to="counting", within=HOUR, name="children")

    @parent.on_gather("children")
    async def done(gathered: Gathered[Counted], data, context):
        data.seen = [reply.key for reply in gathered.replies]

    async with Harness(bus_with(answering()), bus_with(parent, name="parents")) as harness:
        await harness.deliver(Add("p"), to="parents")
        await harness.deliver(Close("y"))
        await harness.deliver(Close("x"))

        assert (await harness.find(parent, "p")).seen == ["x", "y"]


async def test_each_saga_of_a_key_answers_its_own_originator():
    async with Harness(bus_with(answering())) as harness:
        for source in ("first", "second"):
            await harness._workers[0].session.connection.send(
                "counting", Envelope(b'{"Key": "a"}', {"TypeName": "Open", "SourceAddress": source})
            )
            await harness.deliver(Open("a"))
            await harness.deliver(Close("a"))

            assert harness.sent_of(Counted, to=source) == [Counted("a", 0)]


@pytest.mark.parametrize("headers", [{}, {"SourceAddress": "\0\ud800"}])
async def test_a_saga_with_no_originator_says_so(headers):
    async with Harness(bus_with(answering())) as harness:
        start = Envelope(b'{"Key": "a"}', {"TypeName": "Open", **headers})
        await harness._workers[0].session.connection.send("counting", start)
        await harness.settle()

        with pytest.raises(InvalidMessageError, match="has no originator"):
            await harness.deliver(Close("a"))
