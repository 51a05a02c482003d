"""Signals, queries, `cancel`, and children."""

import asyncio
from dataclasses import dataclass
from datetime import timedelta

import pytest

from servicebus import CompensationError, Process, ProcessData, SagaNotFoundError, UsageError
from servicebus.dsl import (
    ChildEnded,
    compensate,
    complete,
    define_query,
    define_saga,
    define_signal,
    fail,
    schedule,
    spawn,
)
from servicebus.testing import Harness
from servicebus.transports import InMemoryTransport
from tests.dsl.scripted import Do, Log, Undo, acting, bus_of, note, running, scripted
from tests.field.site import open_site
from tests.waiting import eventually

MINUTE = timedelta(minutes=1)
ACT, PING, PONG = define_signal("act", Undo), define_signal("ping"), define_signal("pong")
DRAIN = define_query("drain")


def callable_saga(**script):
    def drain(saga):
        return saga.status, [saga.state.done.pop() for _ in list(saga.state.done)]

    return (
        scripted(**script)
        .on_signal(ACT, lambda saga, payload: acting(script)(saga, payload, None))
        .on_signal(PING, lambda saga, payload: [note(f"ping {payload}")])
        .on_signal(PONG, lambda saga, payload: [note(f"pong {payload}")])
        .on_query(DRAIN, drain)
    )


async def test_a_signal_is_a_transition_and_happens_once_for_an_idempotency_key(store):
    async with running(callable_saga(end=[note("end"), complete()]), store=store) as rig:
        await rig.do("start")

        answers = [await rig.bus.signal(rig.saga, 42, ACT, Undo("end"), idempotency_key=1) for _ in range(2)]

        history = await rig.bus.history(rig.saga, 42)
        assert (answers, rig.notes) == ([True, False], ["end"])
        assert [(it.handler, it.status) for it in history[1:]] == [("order.signal:act", "completed")]
        assert await rig.bus.replay(rig.saga, history) is None


async def test_two_signals_under_one_idempotency_key_send_under_different_ids():
    async with running(callable_saga()) as rig:
        await rig.do()

        for signal in (PING, PONG):
            assert await rig.bus.signal(rig.saga, 42, signal, idempotency_key="request-1")

        assert rig.notes == ["ping None", "pong None"]


async def test_a_query_reads_a_copy_whether_or_not_the_saga_has_ended(store):
    async with running(callable_saga(end=[complete()]), store=store) as rig:
        await rig.do("start")
        before = await store.find_by_correlation_id("orders.order", "42")

        assert await rig.bus.query(rig.saga, 42, DRAIN) == ("running", ["start"])

        assert await store.find_by_correlation_id("orders.order", "42") == before
        await rig.do("end")
        assert await rig.bus.query(rig.saga, 42, DRAIN) == ("completed", ["end", "start"])


async def test_no_call_creates_an_instance(store):
    async with running(callable_saga(), store=store) as rig:
        for call, argument in ((rig.bus.signal, PING), (rig.bus.query, DRAIN), (rig.bus.cancel, "why")):
            with pytest.raises(SagaNotFoundError, match="order '42'"):
                await call(rig.saga, 42, argument)

        assert (await rig.instance(), rig.sent) == (None, [])


WRONG = {
    "unknown signal": (
        lambda bus, it: bus.signal(it, 42, define_signal("nap")),
        "no signal 'nap'.*act, ping",
    ),
    "signal by name": (lambda bus, it: bus.signal(it, 42, "ping"), "define_signal"),
    "unknown query": (lambda bus, it: bus.query(it, 42, define_query("sum")), "no query 'sum'.*drain"),
    "no payload": (lambda bus, it: bus.signal(it, 42, ACT), "act takes a Undo"),
    "unwanted payload": (lambda bus, it: bus.signal(it, 42, PING, Undo("a")), "takes no payload"),
    "ended": (lambda bus, it: bus.signal(it, 43, PING), "ended as completed"),
    "not included": (lambda bus, it: bus.signal(callable_saga().build(), 42, PING), "bus.include"),
    "a process": (lambda bus, it: bus.signal(Process("P", ProcessData), 42, PING), "define_saga"),
}


@pytest.mark.parametrize(("call", "text"), WRONG.values(), ids=WRONG)
async def test_a_wrong_call_changes_nothing(call, text):
    async with running(callable_saga(end=[complete()])) as rig:
        await rig.do()
        await rig.do("end", key="43")

        with pytest.raises(UsageError, match=text):
            await call(rig.bus, rig.saga)

        assert (await rig.statuses(42), await rig.statuses(43), rig.sent) == (["running"], ["completed"], [])


async def test_the_caller_of_a_signal_gets_its_errors():
    async with running(callable_saga(bad=KeyError("bad"), go=[compensate(Undo("bad"))])) as rig:
        await rig.do()

        with pytest.raises(KeyError):
            await rig.bus.signal(rig.saga, 42, ACT, Undo("bad"))
        with pytest.raises(CompensationError):
            await rig.bus.signal(rig.saga, 42, ACT, Undo("go"))

        assert (await rig.statuses(), rig.poisoned) == (["running", "compensating", "failed"], [])


async def test_cancel_ends_an_open_instance_once_and_runs_no_handler(store):
    async with running(scripted().timeout(MINUTE), store=store) as rig:
        await rig.do("start")

        answers = [await rig.bus.cancel(rig.saga, 42, reason) for reason in ("changed their mind", "again")]
        await rig.do("late")
        await rig.advance(MINUTE)

        instance = await rig.instance()
        assert (answers, instance.state, instance.version) == ([True, False], Log(["start"]), 2)
        assert (instance.status, instance.reason) == ("cancelled", "changed their mind")


async def test_processes_that_run_no_worker_signal_query_and_cancel(store):
    script = {str(n): [note(str(n))] for n in range(12)}
    saga = callable_saga(remind=[schedule(note("reminder"), timedelta(0))], **script).build()
    async with open_site(InMemoryTransport(), store) as site:
        await site.connection.declare("notes")
        async with site.bus(saga).consuming() as worker:
            await worker.send(Do("42"))
            await eventually(lambda: worker.find(saga, 42))

        async with site.bus(saga) as one, site.bus(saga) as two:
            await asyncio.gather(*((one, two)[n % 2].signal(saga, 42, ACT, Undo(str(n))) for n in range(12)))
            await one.signal(saga, 42, ACT, Undo("remind"))
            assert await two.cancel(saga, 42, "enough")
            status, done = await one.query(saga, 42, DRAIN)

        assert (status, sorted(done)) == ("cancelled", sorted([*script, "nothing", "remind"]))
        assert await site.connection.depth("notes") == 12
        async with site.bus(saga).consuming():
            await site.holds("notes", 13)
        assert b"reminder" in (await site.messages("notes"))[-1].body


@dataclass
class Ship:
    order_id: str
    what: str


def shipping(name="shipment", **script):
    builder = define_saga(name).state(Log()).correlate("order_id")
    return builder.on(Ship, acting(script)).compensate(Undo, acting(script)).timeout(MINUTE).build()


def parent_of(heard, *spawns):
    return scripted(go=list(spawns)).on(ChildEnded, lambda saga, message, context: heard.append(message))


async def test_a_replayed_spawn_makes_one_child_for_each_place_in_the_list(store):
    child, bystander = shipping(), shipping("bystander")
    builder = scripted(go=[note("x"), spawn(child, Ship("42", "a")), spawn(child, Ship("42", "b"))])
    async with running(builder, child, bystander, store=store) as rig:
        for _ in range(2):
            await rig.do("go", message_id="m")

        children = [await rig.bus.instance(child, f"order:42:1:{place}") for place in (1, 2)]
        assert [(it.state, it.parent) for it in children] == [
            (Log(["a"]), "order:42"),
            (Log(["b"]), "order:42"),
        ]
        assert len(rig.sent_of(Ship)) == 2
        assert await rig.find(child, 42) is await rig.find(bystander, "order:42:1:1") is None


ENDINGS = {
    "completed": ([complete({"Tracking_Id": [1]})], {"result": {"Tracking_Id": [1]}}),
    "failed": ([fail("lost")], {"reason": "lost"}),
    "compensated": ([compensate(Undo("a"), "returned")], {"reason": "returned"}),
    "cancelled": ([], {"reason": "stop"}),
}


@pytest.mark.parametrize("status", ENDINGS)
async def test_a_parent_hears_once_how_its_child_on_another_endpoint_ended(status):
    (effects, details), heard = ENDINGS[status], []
    child = shipping(go=effects)
    parent = parent_of(heard, spawn(child, Ship("42", "go"), to="depot")).build()
    depot = bus_of(child, name="depot")
    async with Harness(bus_of(parent), depot) as harness:
        await harness.deliver(Do("42", "go"))
        await depot.cancel(child, "order:42:1:0", "stop")
        await harness.advance(MINUTE)

    assert heard == [ChildEnded("shipment", "order:42:1:0", status, **details)]


async def test_a_parent_hears_of_its_childs_timeout(store):
    child, heard = shipping(), []
    async with running(parent_of(heard, spawn(child, Ship("42", "go"))), child, store=store) as rig:
        await rig.do("go")

        await rig.advance(MINUTE)

        assert ([it.status for it in heard], (await rig.instance()).version) == (["failed"], 2)


async def test_a_parent_that_does_not_listen_is_sent_nothing():
    child = shipping(go=[complete()])
    async with running(scripted(go=[spawn(child, Ship("42", "go"))]), child) as rig:
        await rig.do("go")

        assert (await rig.bus.instance(child, "order:42:1:0")).status == "completed"
        assert (rig.sent, rig.poisoned) == ([Ship("42", "go")], [])
