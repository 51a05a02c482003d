import json
from dataclasses import dataclass, field
from datetime import timedelta

import pytest

from servicebus import (
    Bus,
    Failed,
    LimitExceededError,
    Process,
    ProcessData,
    ProcessHandler,
    RetryPolicy,
    TerminalError,
)
from servicebus.dsl import Saga, define_saga, fail, publish, schedule, send
from servicebus.messages.envelope import Envelope
from servicebus.testing import Harness
from tests.core.counting import Close, Open, bus_with

MINUTE = timedelta(minutes=1)


@dataclass
class ChargeCard:
    key: str
    note: str = ""


@dataclass
class ChargeAgain(ChargeCard):
    times: int = 2


@dataclass
class Ship:
    key: str


@dataclass
class Order(ProcessData):
    heard: list[str] = field(default_factory=list)


def charge(context):
    context.send(ChargeCard("a"), to="payments")


def orders(act=charge, heard=None, **options):
    process = Process("Order", Order, correlate_by="key")

    @process.starts_with
    async def opened(message: Open, data, context):
        act(context)

    @process.handles
    async def closed(message: Close, data, context):
        context.mark_complete()

    class NotCharged(ProcessHandler[Order, Failed[ChargeCard]]):
        async def handle(self, message, data, context):
            data.heard.append(message.endpoint)
            if heard is not None:
                heard.append((message, dict(context.headers)))

    process.on_failure(NotCharged(), **options)
    return process


def declining(name="payments", attempts=1, handlers=1):
    bus = Bus(name, retry=RetryPolicy(attempts=attempts, first_delay=MINUTE, factor=1))

    async def decline(message: ChargeCard | Ship, context):
        raise ConnectionError("No answer from https://shop:hunter2@bank.example/pay")

    for number in range(handlers):
        bus.handler(decline, name=f"decline{number or ''}")
    return bus


async def heard_by(harness, process):
    return (await harness.find(process, "a", include_completed=True)).heard


async def post(harness, queue, envelope):
    await harness._workers[0].session.connection.send(queue, envelope)
    await harness.settle()


async def test_a_saga_hears_once_its_message_has_failed_for_good():
    def act(context):
        context.send(ChargeAgain("a", "é\0"), to="payments", headers={"Tenant": "acme"})

    bus = bus_with(process := orders(act, heard := []))
    async with Harness(bus, declining(attempts=3), raise_errors=False) as harness:
        await harness.deliver(Open("a"))
        await harness.advance(MINUTE)
        assert heard == []

        await harness.advance(MINUTE)

        [(failed, headers)], [entry] = heard, harness.poisoned
        assert failed == Failed(
            ChargeAgain("a", "é\0"),
            message_id=entry.message_id,
            endpoint="payments",
            handler="decline",
            error_type="ConnectionError",
            reason="No answer from https://shop:***@bank.example/pay",
            attempts=3,
        )
        assert (entry.told, headers["Tenant"]) == (True, "acme")
        assert harness.sent == [ChargeAgain("a", "é\0")]
        history = await bus.history(process, "a")
        assert history[-1].message_type == "ServiceBus.Failed[ChargeCard]"
        assert await bus.replay(process, history, allow_io=True) is None


async def test_it_hears_once_from_each_endpoint_that_parks_a_publish():
    process = orders(lambda context: context.publish(ChargeAgain("a")))
    services = declining("one", handlers=2), declining("two")
    async with Harness(bus_with(process), *services, raise_errors=False) as harness:
        await harness.deliver(Open("a"))
        assert (sorted(await heard_by(harness, process)), len(harness.poisoned)) == (["one", "two"], 3)

        for entry in harness.poisoned:
            await post(harness, entry.queue, entry.revived())

        assert (sorted(await heard_by(harness, process)), len(harness.poisoned)) == (["one", "two"], 6)


async def test_it_hears_of_a_later_stop_of_a_routing_slip():
    first = Bus("first")

    @first.handler
    async def passes(message: ChargeCard, context): ...

    process = orders(lambda context: context.send(ChargeCard("a"), to="first", then=["payments"]))
    async with Harness(bus_with(process), first, declining(), raise_errors=False) as harness:
        await harness.deliver(Open("a"))

        assert await heard_by(harness, process) == ["payments"]


async def test_a_type_with_no_handler_is_parked_and_nobody_is_told():
    process = orders(lambda context: context.send(Ship("a"), to="payments"))
    async with Harness(bus_with(process), declining(), raise_errors=False) as harness:
        await harness.deliver(Open("a"))

        assert [(entry.type_name, entry.told) for entry in harness.poisoned] == [("Ship", False)]


@pytest.mark.parametrize("after_complete", [False, True])
async def test_an_ended_saga_hears_only_if_it_asked_to(after_complete):
    process = orders(after_complete=after_complete)
    async with Harness(bus_with(process), declining(attempts=2), raise_errors=False) as harness:
        await harness.deliver(Open("a"))
        await harness.deliver(Close("a"))
        await harness.advance(MINUTE)

        assert await heard_by(harness, process) == ["payments"] * after_complete
        assert [entry.type_name for entry in harness.poisoned] == ["ChargeCard"]


@pytest.mark.parametrize("after_complete", [False, True])
async def test_the_last_message_of_a_saga_is_called_told_only_if_a_handler_can_hear(after_complete):
    process = orders(
        lambda context: (charge(context), context.mark_complete()), after_complete=after_complete
    )
    async with Harness(bus_with(process), declining(), raise_errors=False) as harness:
        await harness.deliver(Open("a"))

        assert [entry.told for entry in harness.poisoned] == [after_complete]


async def test_the_next_saga_of_a_key_does_not_hear_of_the_last_ones_message():
    acts = iter([charge, lambda context: None])
    process = orders(lambda context: next(acts)(context))
    async with Harness(bus_with(process), declining(attempts=2), raise_errors=False) as harness:
        for message in (Open("a"), Close("a"), Open("a")):
            await harness.deliver(message)
        await harness.advance(MINUTE)

        assert await heard_by(harness, process) == []


async def genuine_notice(harness):
    """Have a stand-in for the sender's queue take the notice, so that the saga has not seen it."""
    await harness.deliver(Open("a"))
    [request] = harness._transport.peek("elsewhere")
    await post(harness, "payments", request.with_headers({"SourceAddress": "aside"}))
    [notice] = harness._transport.peek("aside")
    return notice


def with_body(**changes):
    return lambda it: Envelope(json.dumps(json.loads(it.body) | changes).encode(), it.headers)


def with_stamp(change):
    return lambda it: it.with_headers(
        {"SagaOnFailure": json.dumps(change(json.loads(it.headers["SagaOnFailure"])))}
    )


FORGERIES = {
    "another message": with_body(Body='{"Key":"b","Note":""}'),
    "another type": with_body(Type="ChargeAgain"),
    "another message's id": with_body(MessageId="other"),
    "another endpoint": with_body(Endpoint="other"),
    "a new id": lambda it: it.with_headers({"MessageId": "new"}),
    "a missing field": with_body(Attempts=None),
    "half a body": lambda it: Envelope(it.body[:20], it.headers),
    "no stamp": lambda it: it.with_headers({}, without={"SagaOnFailure"}),
    "a stamp that is no JSON": lambda it: it.with_headers({"SagaOnFailure": b"\xff["}),
    "a guessed seal": with_stamp(lambda stamp: [*stamp[:4], "0" * 32]),
    "a seal that is no ASCII": with_stamp(lambda stamp: [*stamp[:4], "é"]),
    "no address": lambda it: it.with_headers({}, without={"ResponseMessageId"}),
    "another saga": lambda it: it.with_headers({"ResponseMessageId": it.headers["ResponseMessageId"] + "b"}),
}


@pytest.mark.parametrize("ended", [False, True])
@pytest.mark.parametrize("forge", FORGERIES.values(), ids=FORGERIES)
async def test_a_forged_or_damaged_notice_changes_nothing_and_is_parked(forge, ended):
    process = orders(lambda context: context.send(ChargeCard("a"), to="elsewhere"))
    async with Harness(bus_with(process), declining(), raise_errors=False) as harness:
        notice = await genuine_notice(harness)
        if ended:
            await harness.deliver(Close("a"))

        await post(harness, "counting", forge(notice))
        await harness.advance(60 * MINUTE)

        assert await heard_by(harness, process) == []
        assert [(it.queue, it.told) for it in harness.poisoned] == [("payments", True), ("counting", False)]
        await post(harness, "counting", notice)
        assert await heard_by(harness, process) == ([] if ended else ["payments"])


@pytest.mark.parametrize(
    "change",
    [
        lambda it: Envelope(b'{"Key":"a reply that copied its headers"}', it.headers),
        lambda it: it.with_headers({"SagaOnFailure": "[1, 2]"}),
        lambda it: it.with_headers({"SourceAddress": "\0"}),
        lambda it: it.with_headers({}, without={"SourceAddress"}),
        with_stamp(lambda stamp: ["x" * 300, *stamp[1:]]),
    ],
)
async def test_a_message_with_a_wrong_stamp_is_parked_and_not_marked_as_told(change):
    process = orders(lambda context: context.send(ChargeCard("a"), to="elsewhere"))
    async with Harness(bus_with(process), declining(), raise_errors=False) as harness:
        await harness.deliver(Open("a"))

        await post(harness, "payments", change(*harness._transport.peek("elsewhere")))

        assert [(entry.queue, entry.told) for entry in harness.poisoned] == [("payments", False)]
        assert await heard_by(harness, process) == []


async def test_a_message_is_refused_if_its_notice_could_be_too_large():
    largest = '"' * (2**19 - 20)
    notes = iter([largest, largest + "x" * 100])
    process = orders(lambda context: context.send(ChargeCard("a", next(notes)), to="payments"))
    async with Harness(bus_with(process), declining(), raise_errors=False) as harness:
        await harness.deliver(Open("a"))
        assert await heard_by(harness, process) == ["payments"]

        await harness.deliver(Open("b"))
        assert harness.poisoned[-1].error_type == LimitExceededError.__name__


async def test_a_failing_on_failure_parks_its_notice_and_starts_no_loop():
    process = Process("Order", Order, correlate_by="key")

    @process.starts_with
    async def opened(message: Open, data, context):
        charge(context)

    @process.on_failure
    async def broken(failed: Failed[ChargeCard | Ship], data, context):
        raise TerminalError("A bug.")

    async with Harness(bus_with(process), declining(), raise_errors=False) as harness:
        await harness.deliver(Open("a"))

        assert [(it.handler, it.told) for it in harness.poisoned] == [
            ("decline", True),
            ("Order.broken", False),
        ]


def pure(effect):
    def not_charged(saga, failed: Failed[ChargeCard], context):
        saga.state["heard"] = failed.message.key
        return [fail(failed.error_type)]

    builder = define_saga("Order").state({}).correlate("key").on(Open, lambda *_: [effect])
    return builder.on_failure(ChargeCard, not_charged).build()


@pytest.mark.parametrize(
    "effect",
    [
        send(ChargeCard("a"), to="payments"),
        publish(ChargeAgain("a")),
        schedule(send(ChargeCard("a"), to="payments", idempotency_key="once"), MINUTE),
    ],
)
async def test_a_pure_saga_hears_too(effect):
    bus = bus_with(saga := pure(effect))
    async with Harness(bus, declining(), raise_errors=False) as harness:
        await harness.deliver(Open("a"))
        await harness.advance(MINUTE)

        it = await bus.instance(saga, "a")
        assert (it.state, it.status, it.reason) == ({"heard": "a"}, "failed", "ConnectionError")
        assert await bus.replay(saga, await bus.history(saga, "a")) is None


def test_a_pure_handler_of_failures_runs_with_no_bus():
    outcome = pure(publish(Ship("a"))).apply(Failed(ChargeCard("b"), error_type="Declined"), Saga({}, "a"))

    assert (outcome.saga.state, outcome.reason) == ({"heard": "b"}, "Declined")
