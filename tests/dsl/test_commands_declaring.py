"""What a command is called, and all that is refused before a write."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import Any

import pydantic
import pytest

from servicebus import Bus, ConfigurationError, TerminalError
from servicebus.dsl import (
    compensate,
    complete,
    define_saga,
    define_worker,
    endpoint_sink,
    saga_sink,
    schedule,
    send,
    worker_job,
    worker_task,
)
from servicebus.dsl.canonical import digest
from servicebus.stores import InMemorySagaStore
from servicebus.testing import Harness
from tests.dsl.commands import LINE, Media, Placed, Resize, job, order_saga, receipt, resize, shop


@dataclass
class Anything:
    value: Any


@dataclass
class Charge:
    amount: Decimal
    at: datetime


class Shouted(pydantic.BaseModel):
    text: str

    @pydantic.field_validator("text")
    @classmethod
    def louder(cls, text):
        return text + "!"


def job_of(schema, payload):
    return worker_job(define_worker("any", schema), payload, destination="media")


def nested(depth):
    return [nested(depth - 1)] if depth else 0


def cycle():
    items = []
    items.append(items)
    return items


async def test_identities_are_hashes_of_the_saga_instance_version_and_place(store):
    media = Media()
    saga = order_saga(lambda: [send(Resize("b"), to="elsewhere"), job()]).build()
    async with Harness(shop(media, saga), store=store) as harness:
        for _ in range(2):
            await harness.deliver(Placed("42"), headers={"IdempotencyKey": "k1"})
        found = await store.find_by_correlation_id("orders.order", "42")

    [command] = media.got
    assert command.id == "sgwc-v1:efa758fa8f632a711f25e760c21cfaa47bcf64c9a294c397cf8c53e7abba14e6"
    assert found.data["_saga"]["marks"] == [
        "207407c14ce49a797d3ea318d00a5df97dca4d5755e8c8827a27a15a3b310854"
    ]
    assert command.execution_id == "sgtx-v1:" + digest("order", "order:42", 1)
    assert (command.kind, command.worker, command.topic) == ("job", "resize", "Resize")
    assert (command.payload, command.correlation_key) == ('{"Photo":"a.png","Width":100}', "42")


async def test_a_key_that_is_reused_after_expiry_repeats_no_id():
    media = Media()
    async with Harness(shop(media, order_saga(lambda: [job(), complete()]).build())) as harness:
        await harness.deliver(Placed("42"))
        await harness.advance(timedelta(days=8))
        await harness.deliver(Placed("42"))

    assert len({command.id for command in media.got}) == 2


def test_a_payload_is_a_snapshot_in_canonical_json():
    value = {"\uffff": 1.0, "😀": -0.0, "é": 1e-7, "b": 1e21, "a": 2**53 - 1}
    effect = job_of(Anything, {"Value": value})
    value.clear()

    assert effect.payload == '{"Value":{"a":9007199254740991,"b":1e+21,"é":1e-7,"😀":0,"\uffff":1}}'


def test_an_instance_is_written_as_its_class_says_and_equals_its_json():
    effect = job_of(Charge, Charge(Decimal("19.90"), datetime(2030, 1, 1, tzinfo=UTC)))

    assert effect == job_of(Charge, {"At": "2030-01-01T00:00:00Z", "Amount": 19.9})


def test_nested_records_pass_whatever_their_own_equality_says():
    class Size(pydantic.BaseModel):
        width: int = 1

    @dataclass(eq=False)
    class Album:
        sizes: tuple[Size, ...]
        ratio: float
        at: datetime

    effect = job_of(Album, Album((Size(),), 2.0, datetime(2030, 1, 1, 0, 0, 0, 123456, tzinfo=UTC)))

    assert effect.payload == '{"At":"2030-01-01T00:00:00.123456Z","Ratio":2,"Sizes":[{"Width":1}]}'


REFUSED = {
    "NaN": (lambda: [job_of(Anything, {"Value": float("nan")})], "NaN"),
    "NaN in an instance": (lambda: [job_of(Anything, Anything(float("nan")))], "Anything.value"),
    "a datetime": (lambda: [job_of(Anything, {"Value": datetime.now(UTC)})], "has a datetime"),
    "a datetime in an instance": (lambda: [job_of(Anything, Anything(datetime.now(UTC)))], "Anything.value"),
    "a tuple": (lambda: [job_of(Anything, {"Value": (1,)})], "has a tuple"),
    "a key that is a number": (lambda: [job_of(Anything, {"Value": {1: 2}})], "no str"),
    "half a pair": (lambda: [job_of(Anything, {"Value": "\ud800"})], "surrogate"),
    "half a pair in a key": (lambda: [job_of(Anything, {"Value": {"\ud800": 1}})], "surrogate"),
    "a huge integer": (lambda: [job(Resize("a", 2**53))], "integer beyond"),
    "a cycle": (lambda: [job_of(Anything, {"Value": cycle()})], "contains itself"),
    "65 levels": (lambda: [job_of(Anything, {"Value": nested(64)})], "nested deeper"),
    "10,001 parts": (lambda: [job_of(Anything, {"Value": [0] * 9998})], "values and keys"),
    "a large payload": (lambda: [job(Resize("x" * 2**20))], "1,048,576"),
    "large payloads together": (lambda: [job(Resize("x" * 2**19))] * 2, "sum of"),
    "text for a number": (lambda: [job({"Photo": "a", "Width": "5"})], "(?i)Resize.width"),
    "text for a number in an instance": (lambda: [job(Resize("a", "5"))], "Resize.width"),
    "a default left out": (lambda: [job({"Photo": "a"})], "would change .* Resize.Width"),
    "a field too many": (lambda: [job({"Photo": "a", "Width": 1, "x": 2})], "would change .* Resize.x"),
    "a coercing schema": (lambda: [job_of(Shouted, {"Text": "a"})], "would change .* Shouted.Text"),
    "lost digits": (
        lambda: [job_of(Charge, Charge(Decimal("0.1234567890123456789"), datetime.now(UTC)))],
        "would change .* Charge.amount",
    ),
    "another class": (lambda: [job(Placed("1"))], "Pass a Resize"),
    "257 effects": (lambda: [send(Resize("a"), to="media")] * 256 + [job()], "257 effects"),
    "inside schedule": (lambda: [schedule(job(), timedelta(1))], "given an effect"),
    "inside compensate": (lambda: [compensate(job())], "given an effect"),
    "a blank destination": (lambda: [job(destination=" ")], "destination of the job resize"),
    "a long topic": (lambda: [job(topic="é" * 101)], "200 bytes"),
    "a long key": (lambda: [job(correlation_key="k" * 201)], "201 bytes"),
    "no worker": (lambda: [worker_job("resize", {}, destination="media")], "define_worker"),
}


async def assert_nothing_is_written(bus, media, reason):
    async with Harness(bus) as harness:
        with pytest.raises(TerminalError, match=reason):
            await harness.deliver(Placed("42"))
        assert list(await harness.store.list_sagas()) == []
        assert await harness.store.timeouts.next_due(LINE) is None
    assert (media.got, harness.sent, len(harness.poisoned)) == ([], [], 1)


@pytest.mark.parametrize("case", REFUSED)
async def test_a_bad_command_writes_nothing(case):
    (effects, reason), media = REFUSED[case], Media()

    await assert_nothing_is_written(shop(media, order_saga(effects).build()), media, reason)


async def test_what_is_just_inside_the_limits_is_delivered(store):
    media = Media(*[receipt(worker="any")] * 256)
    edges = [job_of(Anything, {"Value": it}) for it in (nested(63), [0] * 9997, 1e20, '"' * 400_000)]
    effects = edges + [job_of(Anything, Anything("\0"))] * 252
    async with Harness(shop(media, order_saga(lambda: effects).build()), store=store) as harness:
        await harness.deliver(Placed("42"))

    assert sorted(it.payload for it in media.got) == sorted(it.payload for it in effects)
    assert (len({command.id for command in media.got}), harness.poisoned) == (256, [])


async def test_a_command_without_the_opt_in_writes_nothing():
    saga = define_saga("order").state({}).correlate("order_id").on(Placed, lambda *_: [job()]).build()
    media = Media()

    await assert_nothing_is_written(shop(media, saga), media, "has not opted in")


async def test_state_that_is_not_i_json_writes_nothing():
    def count(saga, message, context):
        saga.state["count"] = 2**53

    saga = define_saga("order").state({}).correlate("order_id").durable_worker_commands().on(Placed, count)
    media = Media()

    await assert_nothing_is_written(shop(media, saga.build()), media, "state of order has an integer")


@pytest.mark.parametrize("headers", [{"traceparent": f"00-{'0' * 32}-{'1' * 16}-01"}, {"tracestate": "a=b"}])
async def test_a_broken_trace_writes_nothing(headers):
    bus = shop(media := Media())

    @bus.outgoing
    def trace(message, context, proceed):
        context.headers.pop("traceparent", None)
        context.headers.update(headers)
        proceed()

    await assert_nothing_is_written(bus, media, "traceparent")


async def test_an_undo_handler_yields_no_command():
    saga = order_saga(lambda: [compensate(Placed("42"))]).compensate(Placed, lambda *_: [job()]).build()
    media = Media()
    async with Harness(shop(media, saga)) as harness:
        with pytest.raises(TerminalError, match="is an undo handler"):
            await harness.deliver(Placed("42"))
        assert await harness.store.timeouts.next_due(LINE) is None

    assert (media.got, saga.apply(Placed("42")).saga.status) == ([], "failed")


@pytest.mark.parametrize(
    "today",
    [
        job(),
        job(Resize("b.png")),
        job(topic="photos"),
        worker_task(resize, Resize("a.png"), destination="media"),
    ],
)
async def test_replay_compares_commands_and_delivers_none(today):
    effects, media = [job()], Media()
    saga = order_saga(lambda: effects).build()
    async with Harness(bus := shop(media, saga)) as harness:
        await harness.deliver(Placed("42"))
        await harness.deliver(Placed("42"))
        effects[:] = [today]
        difference = await bus.replay(saga, await bus.history(saga, "42"))
        await harness.settle()

    assert (difference and difference.what, len(media.got)) == (None if today == job() else "effects", 2)


async def test_a_saga_with_commands_needs_a_sink():
    bus = Bus("orders", transport="memory://", store="memory://")
    bus.include(order_saga().build())

    with pytest.raises(ConfigurationError, match=r"order has durable worker commands.*bus\.command_sink"):
        bus.check()


async def test_a_saga_with_commands_needs_a_store_with_leases():
    class Plain:
        schedule = claim_due = delete = lambda *_: pytest.fail("The store was called.")

    store = InMemorySagaStore()
    store.timeouts = Plain()
    bus = shop(Media())
    bus.configure(transport="memory://", store=store)

    for start in (bus.consuming(), Harness(bus, store=store)):
        with pytest.raises(ConfigurationError, match="ITimeoutLeases"):
            await start.__aenter__()


@pytest.mark.parametrize(
    ("mistake", "reason"),
    [
        (lambda: shop(lambda command: None), "async def"),
        (lambda: shop("media"), "takes .command."),
        (lambda: shop(Media()).command_sink("media", Media()), "Two sinks"),
        (lambda: shop(Media(), timeout=timedelta(minutes=1)), "inside its lease"),
        (lambda: shop(Media(), topics={}), "number of topics"),
        (lambda: shop(Media(), topics={"a": "resize"}), "define_worker"),
        (lambda: shop(saga_sink(order_saga().build())).check(), "not part of endpoint"),
        (lambda: saga_sink(order_saga()), r"\.build\(\)"),
        (lambda: endpoint_sink(""), "queue of an endpoint_sink"),
        (lambda: define_worker("resize", dict), "Cannot use dict"),
        (lambda: define_worker(" ", Resize), "worker's id"),
        (lambda: define_saga("n" * 101).durable_worker_commands(), "100 bytes"),
    ],
)
def test_a_wrong_registration_fails_where_it_is_made(mistake, reason):
    with pytest.raises(ConfigurationError, match=reason):
        mistake()
