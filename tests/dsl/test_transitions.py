"""Keys, and a message changing an instance once."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta
from decimal import Decimal
from typing import Any

import pytest

from servicebus import InvalidMessageError, SagaNotFoundError, TerminalError
from servicebus.dsl import Effect, compensate, complete, define_saga, fail, publish, schedule, send, spawn
from servicebus.testing import Harness
from servicebus.transports import InMemoryTransport
from tests.core.counting import FailingStore
from tests.dsl.scripted import Do, Log, Note, Undo, acting, bus_of, note, running, scripted
from tests.field.site import consuming, open_site
from tests.waiting import eventually

MINUTE = timedelta(minutes=1)


async def test_messages_with_one_key_make_one_instance(store):
    async with running(scripted(), store=store) as rig:
        await rig.do("a")
        began = rig.now
        await rig.advance(MINUTE)
        await rig.do("b", headers={"CorrelationKey": "the rule beats this"})
        await rig.do("c", key="43")

        instance, history = await rig.instance(42), await rig.bus.history(rig.saga, 42)
        assert (instance.id, instance.version, instance.state) == ("order:42", 2, Log(["a", "b"]))
        assert (instance.created_at, instance.updated_at) == (began, rig.now)
        assert [(it.version, it.after) for it in history] == [(1, {"done": ["a"]}), (2, {"done": ["a", "b"]})]
        assert await rig.find(rig.saga, 43) == Log(["c"])
        assert await rig.instance("the rule beats this") is None


async def test_a_types_own_rule_comes_first_and_the_header_last():
    builder = scripted().on(Undo, acting({}), correlate_by=lambda message: message.what.upper())
    async with running(builder) as rig:
        await rig.deliver(Undo("a"))
        await rig.do("b", key=None, headers={"CorrelationKey": "A"})

        assert await rig.find(rig.saga, "A") == Log(["a", "b"])


@pytest.mark.parametrize(
    ("key", "headers", "text"),
    [
        (None, {}, "Do has no key for the saga order"),
        (" ", {"CorrelationKey": "42"}, "missing or blank"),
        (None, {"CorrelationKey": ""}, "missing or blank"),
        ("42", {"IdempotencyKey": "a\0"}, "IdempotencyKey header holds a NUL"),
    ],
)
async def test_a_message_with_no_usable_key_is_parked_at_once(key, headers, text):
    async with running(scripted()) as rig:
        with pytest.raises(InvalidMessageError, match=text):
            await rig.do(key=key, headers=headers, message_id="42")

        assert (len(rig.poisoned), await rig.instance()) == (1, None)


async def test_a_message_that_cannot_start_waits_for_one_that_can():
    async with running(scripted().on(Undo, acting({}), can_start=False)) as rig:
        await rig.deliver(Undo("early"), headers={"CorrelationKey": "42"})
        assert await rig.instance() is None

        await rig.do("start")
        await rig.advance(MINUTE)

        assert await rig.find(rig.saga, 42) == Log(["start", "early"])


async def test_each_subscribed_saga_has_its_own_commit():
    def second_time(saga, context):
        assert context.attempt == 2

    audit = scripted("audit").build()
    async with running(scripted(go=second_time), audit, raise_errors=False) as rig:
        await rig.do("go")
        assert (await rig.instance(), await rig.find(audit, 42)) == (None, Log(["go"]))

        await rig.advance(MINUTE)

        assert await rig.find(rig.saga, 42) == await rig.find(audit, 42) == Log(["go"])


@dataclass
class Basket:
    cart: Any = field(default_factory=lambda: {"lines": []})


@pytest.mark.parametrize("initial", [{"cart": {"lines": []}}, Basket()], ids=["dict", "dataclass"])
async def test_a_handler_that_raises_keeps_nothing_and_its_idempotency_key_stays_free(store, initial):
    def cart_of(state):
        return state["cart"] if isinstance(state, dict) else state.cart

    def add(saga, message, context):
        cart_of(saga.state)["lines"].append(message.what)
        if message.what == "bad":
            raise TerminalError("no")
        return [note(message.what)]

    async with running(
        define_saga("order").state(initial).correlate("order_id").on(Do, add), store=store
    ) as rig:
        for what in ("a", "b"):
            with pytest.raises(TerminalError):
                await rig.do("bad", headers={"IdempotencyKey": what})
            await rig.do(what, headers={"IdempotencyKey": what})

        assert cart_of(await rig.find(rig.saga, 42)) == {"lines": ["a", "b"]}
        assert rig.notes == ["a", "b"]


@pytest.mark.parametrize(
    "same", [{"message_id": "m"}, {"headers": {"IdempotencyKey": "k"}}], ids=["message id", "idempotency key"]
)
async def test_a_committed_message_changes_nothing_after_a_restart(store, same, measured):
    builder = scripted(go=[note("now"), schedule(note("later"), MINUTE)])
    async with running(builder, store=store) as rig:
        await rig.do("go", **same)
        await rig.advance(MINUTE / 2)
    async with running(builder, store=store, start=rig.now) as rig:
        await rig.do("go", **same)
        await rig.advance(5 * MINUTE)

        assert ((await rig.instance()).version, rig.notes) == (1, ["later"])
        assert [point.value for point in measured()["servicebus.saga.duplicates"]] == [1]


async def test_two_workers_that_race_on_one_instance_lose_and_repeat_nothing(store):
    saga = scripted(**{str(n): [note(str(n))] for n in range(30)}).build()
    async with open_site(InMemoryTransport(), store) as one, open_site(InMemoryTransport(), store) as two:
        for site in (sites := [one, two]):
            await site.connection.declare("notes")
        buses = [site.bus(saga, name="orders") for site in sites]
        async with consuming(*buses):
            await asyncio.gather(*(buses[n % 2].send(Do("42", str(n))) for n in range(30)))

            async def sent():
                return {it.message_id: it.body for site in sites for it in await site.messages("notes")}

            async def done():
                return len(set((await sent()).values())) == 30

            await eventually(done)
            instance, history = await buses[0].instance(saga, 42), await buses[0].history(saga, 42)

        assert sorted(map(int, instance.state.done)) == list(range(30))
        assert [entry.version for entry in history] == list(range(1, 31))
        assert len(await sent()) == 30


async def test_the_forward_step_and_its_undo_steps_are_one_write():
    store = FailingStore()
    store.fail(RuntimeError("disk"), 1)
    builder = scripted(go=[compensate(Undo("a")), compensate(Undo("a"))], a=[note("a")])
    async with running(builder, store=store, raise_errors=False) as rig:
        await rig.do("go")
        assert (await rig.instance(), rig.sent) == (None, [])

        await rig.advance(MINUTE)

        assert ((await rig.instance()).version, store.saves, rig.notes) == (3, 2, ["a", "a"])


async def test_an_id_gets_a_suffix_when_its_key_is_reused_after_expiry(store):
    async with running(scripted(end=[note("x"), complete()]).retention(MINUTE), store=store) as rig:
        await rig.do("end", message_id="m")
        await rig.advance(10 * MINUTE)
        assert await rig.instance() is None

        await rig.do("end", message_id="m")

        assert (await rig.instance()).id.startswith("order:42~")
        assert rig.notes == ["x", "x"]


ODD = {"$set": {"a.b": 2**70, "": 1e16, "nul\0": "\0\U0001f9f3"}, "z": [-0.0, None], "a": True}


async def test_any_json_survives_as_state_and_as_result(store):
    def keep(saga, message, context):
        saga.state = ODD
        return [complete(ODD)] if message.what == "end" else [fail("nul\0 and half \ud800")]

    async with running(define_saga("order").state({}).correlate("order_id").on(Do, keep), store=store) as rig:
        await rig.do("end")
        await rig.do("fail", key="43")

        instance = await rig.instance()
        assert {name: repr(instance.state[name]) for name in ODD} == {name: repr(ODD[name]) for name in ODD}
        assert repr(instance.result) == repr(ODD)
        assert (await rig.instance(43)).reason == "nul\0 and half \\ud800"


@dataclass(frozen=True)
class Priced:
    total: Decimal = Decimal(0)
    coupon: str | None = "WELCOME"
    currency: str = "USD"


async def test_state_is_upgraded_and_a_new_field_gets_its_initial_value(store):
    def spend(saga, message, context):
        saga.state = Priced(saga.state.total + 1, None, saga.state.currency)

    def upgrade(fields, version):
        return {"total": str(Decimal(fields["cents"]) / 100)}

    old = define_saga("order").state({"cents": 250}).correlate("order_id").on(Do, lambda *_: None)
    new = define_saga("order").state(Priced(currency="EUR"), version=2, upgrade=upgrade)
    async with running(old, store=store) as rig:
        await rig.do()
    async with running(new.correlate("order_id").on(Do, spend), store=store) as rig:
        await rig.do()

        assert await rig.find(rig.saga, 42) == Priced(Decimal("3.5"), None, "EUR")


def replacing_state(saga, context):
    saga.state = {}


BAD = {
    "one effect": (lambda *_: complete(), "Return a list of effects"),
    "bare message": (lambda *_: [note("a"), Note("b")], "Wrap a message in send"),
    "uncalled": (lambda *_: [complete], "function among its effects"),
    "unknown kind": (lambda *_: [note("a"), Effect()], "unknown effect"),
    "class": (lambda *_: [send(Note, to="notes")], "the class Note"),
    "several queues": (lambda *_: [send(Note("a"), to=["a", "b"])], "Name one queue"),
    "blank key": (lambda *_: [send(Note("a"), to="a", correlation_key=" ")], "blank"),
    "unfit field": (lambda *_: [note("a"), note(1)], "Cannot write Note.text"),
    "published effect": (lambda *_: [publish(complete())], "given an effect"),
    "scheduled effect": (lambda *_: [schedule(complete(), MINUTE)], "given an effect"),
    "undone effect": (lambda *_: [compensate(note("a"))], "given an effect"),
    "no undo handler": (lambda *_: [note("a"), compensate(Note("a"))], "no undo handler"),
    "NaN result": (lambda *_: [complete(float("nan"))], "not plain JSON"),
    "object result": (lambda *_: [complete(object())], "cannot be saved"),
    "huge result": (lambda *_: [complete("x" * 70_000)], "limit"),
    "unbuilt child": (lambda *_: [spawn(scripted(), Do("1"))], "Give spawn a built saga"),
    "wrong input": (lambda *_: [spawn(scripted().build(), Note("a"))], "Note cannot start"),
    "too many": (lambda *_: [note("a")] * 10_001, "limit is 10,000"),
    "state of another type": (replacing_state, "Keep it a Log"),
}


@pytest.mark.parametrize(("handler", "text"), BAD.values(), ids=BAD)
async def test_a_bad_effect_writes_and_sends_nothing(handler, text):
    async with running(scripted(go=handler)) as rig:
        with pytest.raises(TerminalError, match=text):
            await rig.do("go")

        assert (await rig.instance(), rig.sent, len(rig.poisoned)) == (None, [], 1)


async def test_a_send_carries_the_senders_key_unless_it_is_given_one():
    sends = [
        send(Undo("inherited"), to="stock"),
        publish(Undo("published")),
        send(Undo("given"), to="stock", correlation_key=7),
        *[send(Undo("once"), to="stock", correlation_key=7, idempotency_key="k")] * 2,
    ]
    stock = define_saga("stock").state(Log()).on(Undo, acting({})).build()
    async with Harness(bus_of(scripted(go=sends).build()), bus_of(stock, name="stock")) as harness:
        await harness.deliver(Do("42", "go"))

        assert await harness.find(stock, 42) == Log(["inherited", "published"])
        assert await harness.find(stock, 7) == Log(["given", "once"])


async def test_a_reply_reaches_only_the_instance_that_asked():
    other = scripted("other").on(Undo, acting({})).build()
    async with running(scripted(ask=[note("price?")]).on(Undo, acting({})), other) as rig:
        await rig.do("ask")

        await rig.reply(Undo("answer"), to=Note)

        assert (await rig.find(rig.saga, 42), await rig.find(other, 42)) == (
            Log(["ask", "answer"]),
            Log(["ask"]),
        )


async def test_a_reply_to_an_expired_instance_starts_no_other():
    builder = scripted(ask=[note("price?"), complete()]).on(Undo, acting({})).retention(MINUTE)
    async with running(builder) as rig:
        await rig.do("ask")
        await rig.advance(10 * MINUTE)

        with pytest.raises(SagaNotFoundError, match="is gone"):
            await rig.reply(Undo("answer"), to=Note)

        assert await rig.instance() is None
        assert [it.type_name for it in rig.poisoned] == ["Undo"]


async def test_middleware_wraps_handlers_and_their_sends():
    seen = []

    def prepare(bus):
        @bus.incoming
        async def guard(message, context, proceed):
            if message.what != "refused":
                with suppress(KeyError):
                    await proceed()
            seen.append(f"after {message.what}")

        @bus.outgoing
        def censor(message, context, proceed):
            seen.append(message.text)
            if message.text != "secret":
                proceed()

    script = {"go": [note("secret"), schedule(note("secret"), MINUTE), note("open")], "bad": KeyError()}
    async with running(scripted(**script), prepare=prepare) as rig:
        for what in ("refused", "bad", "go"):
            await rig.do(what)
        await rig.advance(MINUTE)

        assert (await rig.find(rig.saga, 42), rig.notes) == (Log(["go"]), ["open"])
        assert seen == ["after refused", "after bad", "secret", "secret", "open", "after go"]


@dataclass
class Placed:
    order_id: int
    total: Decimal


@pytest.mark.parametrize(
    "body",
    [
        b'\xef\xbb\xbf{\r\n  "order_id": 42,\r\n  "total": "4.50"\r\n}\r\n',
        b'{"OrderId": 42, "Total": 4.50, "CorrelationId": "00000000-0000-0000-0000-000000000000"}',
        b'{"total": 4.5, "orderId": "42", "comment": null}',
    ],
    ids=["Notepad", ".NET", "Node"],
)
async def test_a_message_as_others_write_it_reaches_the_same_instance_once(body):
    def add(saga, message, context):
        saga.state = Priced(saga.state.total + message.total)

    saga = define_saga("order").state(Priced()).correlate("order_id").on(Placed, add).build()
    async with open_site(InMemoryTransport(), "memory://") as site, site.bus(saga).consuming() as bus:
        await site.send_raw("Placed", body, {"idempotencyKey": 7})
        await site.send_raw("Placed", body, {"IdempotencyKey": b"7"})
        await site.send_raw("Placed", b'{"order_id": 42, "total": 100}', {"IdempotencyKey": ""})

        async def done():
            return (state := await bus.find(saga, "42")) and state.total > 100 and state.total

        assert await eventually(done) == Decimal("104.5")
