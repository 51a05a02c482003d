"""What depends on storage, on every store."""

import asyncio
from datetime import timedelta

import pytest

from servicebus import ConcurrencyError, StoreUnavailableError
from servicebus.stores import store_from_url
from servicebus.workflows import (
    AlreadyExists,
    CancelConfirmed,
    DefinitionError,
    Halted,
    Rejected,
    Started,
    Succeeded,
    Unknown,
    WorkflowError,
    listing,
)
from servicebus.workflows.core.protocol import Command, Result
from tests.servers.mongodb import ReplicaSet, fresh_name
from tests.transactional.ledger import entries, write
from tests.workflows.rig import KEY, TYPE, Rig, running, trip

GATE_B = "b.trip:v1:B"


def fail_saves(monkeypatch, store, data_type, errors, *, after_writing=False):
    """The next updates of that type's rows raise these. Gives those that are still to come."""
    update, errors = store.update, list(errors)

    async def failing(kind, *arguments):
        if kind != data_type or not errors:
            return await update(kind, *arguments)
        if after_writing:
            await update(kind, *arguments)
        raise errors.pop(0)

    monkeypatch.setattr(store, "update", failing)
    return errors


async def test_two_processes_that_race_to_start_make_one_instance_and_one_command(store, monkeypatch):
    async with running(store=store) as one, running(store=store) as two:
        insert, both = store.insert, asyncio.Barrier(2)

        async def insert_together(*arguments):
            await both.wait()
            return await insert(*arguments)

        for rig in (one, two):
            rig.hold("A.execute")
        with monkeypatch.context() as patch:
            patch.setattr(store, "insert", insert_together)
            answers = await asyncio.gather(*(rig.flow.start(KEY, {"total": 5}) for rig in (one, two)))

        assert {type(it) for it in answers} == {Started, AlreadyExists}
        assert answers[0].instance == answers[1].instance
        assert (one.sent + two.sent, await store.count_by_status(TYPE)) == (["A.execute"], {"running": 1})
        for payload, deadline in (({"total": 5}, one.harness.now), ({"total": 6}, None), (None, None)):
            with pytest.raises(WorkflowError, match="start_conflict"):
                await one.flow.start(KEY, payload, deadline=deadline)


async def test_a_start_whose_save_got_no_answer_is_still_the_first(store, monkeypatch):
    insert, errors = store.insert, [StoreUnavailableError("The connection was cut.")]

    async def unanswered(*arguments):
        token = await insert(*arguments)
        if errors:
            raise errors.pop()
        return token

    async with running(store=store) as rig:
        monkeypatch.setattr(store, "insert", unanswered)

        assert isinstance(await rig.start(), Started)
        assert (errors, await rig.state(), len(rig.calls)) == ([], "completed", 3)


@pytest.mark.parametrize("paused", [False, True])
async def test_a_worker_does_not_start_without_the_version_of_an_open_instance(store, monkeypatch, paused):
    monkeypatch.setattr(listing, "_BATCH", 1)
    second = trip(2, changes={"A": {"name": "A2"}})
    async with running(trip(), second, store=store) as rig:
        rig.script("B.execute", Halted())
        await rig.shop.workflow(second).start("an earlier key")
        await rig.start()
        if paused:
            await rig.act("pause")

    for definitions in ([second], [trip(changes={"A": {"timeout": timedelta(seconds=1)}}), second]):
        with pytest.raises(DefinitionError, match=r"'order-1' began under version 1.*definition_pin_broken"):
            await running(*definitions, store=store).__aenter__()

    async with running(second, trip(), store=store) as rig:
        with pytest.raises(WorkflowError, match="start_conflict"):
            await rig.start()
        if paused:
            await rig.act("resume")
        await rig.act("settle", Rejected())
        assert [(it.identity.step, it.identity.version) for it in rig.commands()] == [("B", 1), ("A", 1)]
        [answer] = rig.results("A.compensate")

    async with running(second, store=store, raise_errors=False) as rig:
        assert await rig.state() == "compensated"
        await rig.send(Result(answer.identity, Halted.fact))
        assert ["has ended as compensated" in it.reason for it in rig.harness.poisoned] == [True]


async def test_a_result_waits_for_a_worker_that_has_its_version(store):
    async with running(store=store) as old, running(trip(2), store=store) as new:
        new.hold("A.execute")
        await new.start()

        await old.send(Result(new.commands()[0].identity, Succeeded.fact))
        await old.advance(20)

        assert (old.harness.poisoned, (await new.get()).entry("A").forward) == ([], "pending")


async def test_an_external_step_saves_its_intent_before_the_call(store):
    async with running(store=store) as rig:

        async def look(context):
            gate = await rig.gate("B")
            return Succeeded([gate["forward"], gate["_saga"].get("marks", [])])

        rig.script("B.execute", look)
        await rig.start()

        assert (await rig.get()).outputs["B"].json() == ["pending", []]
        assert (await rig.gate("B"))["forward"] == "succeeded"


@pytest.mark.parametrize(
    ("errors", "after_writing"),
    [
        ([ConcurrencyError("Another writer won.")] * 20, False),
        ([StoreUnavailableError("The store is away.")] * 3, False),
        ([StoreUnavailableError("The connection was cut.")], True),
        ([RuntimeError("The worker got no further.")], True),
    ],
    ids=["conflicts", "outage", "no answer", "crash after it"],
)
async def test_trouble_with_the_second_save_never_repeats_the_call(store, monkeypatch, errors, after_writing):
    async with running(store=store, raise_errors=False) as rig:
        left = fail_saves(monkeypatch, store, GATE_B, errors, after_writing=after_writing)

        await rig.start()
        await rig.advance(5)

        assert (left, rig.calls) == ([], ["A.execute", "B.execute", "C.execute"])
        assert (await rig.state(), len(rig.results("B.execute"))) == ("completed", 1)


async def crash_during_the_call(store):
    """Gives the command that was in hand, and the key that the other system was given."""
    rig, calling = Rig(), asyncio.Event()
    rig.buses["b"]._registry.shutdown_timeout = timedelta(0)

    async def hang(context):
        calling.set()
        await asyncio.Event().wait()

    rig.script("B.execute", hang)
    async with rig.running(store=store):
        await rig.flow.start(KEY)
        await calling.wait()
    return rig.commands("B.execute")[0], rig.contexts["B.execute"][0].effect_id


async def test_a_crash_between_the_saves_brings_the_call_back_under_the_same_key(store):
    command, effect_id = await crash_during_the_call(store)

    async with running(store=store) as rig:
        await rig.send(command)

        assert [it.effect_id for it in rig.contexts["B.execute"]] == [effect_id]
        assert await rig.state() == "completed"


async def test_after_a_crash_between_the_saves_a_cancel_asks_and_the_call_is_never_repeated(store):
    command, effect_id = await crash_during_the_call(store)

    async with running(store=store) as rig:
        await rig.advance(30)
        await rig.send(command)

        assert (rig.calls, await rig.state()) == (["B.cancel", "A.compensate"], "compensated")
        assert rig.contexts["B.cancel"][0].target_effect_id == effect_id


async def test_a_cancel_passes_a_call_that_is_under_way_whose_answer_is_still_told(store):
    async with running(store=store) as rig:
        cancelled = asyncio.Event()

        async def slow(context):
            await rig.harness._workers[0].session.sender.post(rig.envelope(Command(rig.identity("B.cancel"))))
            await cancelled.wait()
            return Rejected("voided")

        def void(context):
            cancelled.set()
            return CancelConfirmed()

        rig.script("B.execute", slow)
        rig.script("B.cancel", void)
        rig.hold("B.cancel result")
        await rig.start()

        assert rig.calls == ["A.execute", "B.execute", "B.cancel", "A.compensate"]
        assert [it.status for it in rig.results("B.execute") + rig.results("B.cancel")] == [
            "rejected",
            "cancel_confirmed",
        ]


@pytest.fixture(scope="module")
def replica_set():
    with ReplicaSet() as started:
        yield started


@pytest.fixture(params=["sqlite", "postgres", "mongo"])
def ledger_url(request, tmp_path):
    if request.param == "sqlite":
        url = f"sqlite:///{tmp_path}/ledger.db"
    elif request.param == "postgres":
        url = request.getfixturevalue("postgres_url")
    else:
        url = request.getfixturevalue("replica_set").url(fresh_name())
    entries(url, create=True)
    return url


async def test_a_local_steps_writes_commit_with_its_gate_or_not_at_all(ledger_url, monkeypatch):
    async def book(context):
        await write(context.transaction, f"{context.identity.phase} {context.key}")
        if context.attempt == 1:
            raise OSError("after the write")
        return Succeeded()

    store, options = store_from_url(ledger_url), {"A": {"transactional": True}}
    async with running(store=store, participant=options, raise_errors=False) as rig:
        rig.script("A.execute", book)
        rig.script("A.compensate", book)
        rig.script("B.execute", Rejected())
        left = fail_saves(monkeypatch, store, "a.trip:v1:A", [ConcurrencyError("Another writer won.")])
        await rig.start()
        assert (entries(ledger_url), await rig.gate("A")) == ([], None)

        await rig.advance(2)
        await rig.send(rig.commands("A.execute")[0], RetryCount="1")
        rig.hold("A.execute")
        await rig.start("fenced")
        await rig.advance(30)
        await rig.release("A.execute")
        await rig.advance(2)

        assert (left, await rig.state(), await rig.state("fenced")) == ([], "compensated", "compensated")
        assert entries(ledger_url) == [f"compensate {KEY}", f"execute {KEY}"]


async def test_instances_and_gates_are_kept_for_ever_by_default(store):
    async with running(store=store) as rig:
        await rig.start()

        await rig.harness.advance(timedelta(days=3650))

        assert isinstance(await rig.start(), AlreadyExists)
        assert [(await rig.gate(step))["forward"] for step in "ABC"] == ["succeeded"] * 3


async def test_a_retention_removes_only_what_has_ended_or_is_settled(store):
    day = timedelta(days=1)
    gates = {step: {"keep_completed": 2 * day} for step in "ABC"}
    async with running(trip(keep_completed=day), participant=gates, store=store) as rig:
        await rig.start()
        rig.script("C.execute", Unknown())
        rig.script("C.resolve", Halted())
        await rig.start("in doubt")

        await rig.harness.advance(day + timedelta(seconds=1))
        assert (await rig.get(), (await rig.gate("C"))["forward"]) == (None, "succeeded")
        await rig.harness.advance(day)

        assert [await rig.gate(step) for step in "ABC"] == [None] * 3
        assert await rig.state("in doubt") == "manual: resolution_halted"
        assert (await rig.gate("C", "in doubt"))["forward"] == "unknown"
