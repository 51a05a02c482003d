"""An operator's word at the gates, in each awkward order, and what is then shown."""

from datetime import timedelta
from unittest.mock import patch

import pytest

from servicebus import Bus
from servicebus.operations.workflows import Workflow
from servicebus.workflows import (
    Fact,
    Halted,
    Rejected,
    Succeeded,
    Unknown,
    WorkflowEnded,
    WorkflowError,
    WorkflowEscalated,
)
from servicebus.workflows.core.protocol import Objection, Result
from tests.workflows.rig import KEY, TYPE, by, running, trip


def operations(rig):
    with patch.object(Bus, "saga_stores", {TYPE: rig.harness.store}):
        return Workflow(rig.shop)


async def shown(rig):
    return await operations(rig).show(KEY)


async def labels(rig, step):
    [entry] = (it for it in (await shown(rig)).journal if it["step"] == step)
    return [entry[it] for it in ("forward", "cancel", "resolution", "compensation", "settled")]


async def gate_is_open(rig, step):
    return (await rig.gate(step))["_saga"]["status"] == "running"


@pytest.fixture
async def in_doubt(rig):
    rig.script("B.execute", Unknown())
    rig.script("B.resolve", Unknown())
    await rig.start()
    await rig.advance(100)
    assert await rig.state() == "manual: resolve_attempts_exhausted"
    return rig


@pytest.fixture
async def silent(rig):
    """B's owner has taken nothing."""
    rig.hold("B.execute", "B.cancel")
    await rig.start()
    await rig.advance(180)
    assert await rig.state() == "manual: cancel_attempts_exhausted"
    rig.stop_holding()
    return rig


@pytest.fixture
async def rejected_unheard(silent):
    silent.hold("B.cancel")
    await silent.act("settle", Rejected())
    assert await silent.state() == "compensated"
    return silent


@pytest.mark.parametrize("notice_is_lost", [False, True])
async def test_a_step_that_is_settled_as_succeeded_is_undone_with_the_output_given(in_doubt, notice_is_lost):
    in_doubt.script("C.execute", Rejected())
    in_doubt.hold(*["B.resolve"] * notice_is_lost)

    await in_doubt.act("settle", Succeeded("ch_1"))

    assert (await in_doubt.state(), in_doubt.calls[-2:]) == ("compensated", ["B.compensate", "A.compensate"])
    assert in_doubt.contexts["B.compensate"][0].outputs["B"].json() == "ch_1"
    assert (
        await in_doubt.shop.replay(
            in_doubt.definitions[0], await in_doubt.shop.history(in_doubt.definitions[0], KEY)
        )
        is None
    )


async def test_a_compensation_gets_the_handlers_output_where_the_settlement_had_none(rig):
    rig.script("B.execute", Succeeded("ch_2"))
    rig.script("C.execute", Rejected())
    rig.hold("B.execute result", "B.cancel result", "B.resolve")
    await rig.start()
    await rig.advance(180)

    await rig.act("settle", Succeeded())

    assert rig.contexts["B.compensate"][0].outputs["B"].json() == "ch_2"


@pytest.mark.parametrize("verdict", [Succeeded(), Rejected()])
async def test_a_settlement_fences_an_execute_that_it_overtakes(silent, verdict):
    [under_way] = (await shown(silent)).under_way
    assert under_way.warning.startswith("The command to execute B has no answer from b.")

    await silent.act("settle", verdict)
    await silent.release("B.execute")

    assert ("B.execute" in silent.calls, (await shown(silent)).under_way) == (False, [])
    assert await silent.state() == ("completed" if verdict == Succeeded() else "compensated")


async def test_an_execute_that_ran_after_a_rejection_calls_a_person_who_undoes_it(rejected_unheard):
    rig = rejected_unheard
    rig.script("B.execute", Succeeded("ch_3"))
    assert [it.step for it in (await shown(rig)).under_way] == ["B"]

    await rig.release("B.execute")
    await rig.release("B.cancel")
    assert rig.harness.sent_of(WorkflowEscalated)[-1].failure_code == "effect_after_settlement"
    assert [it.result.terminal_status for it in rig.harness.sent_of(Objection)] == ["succeeded"]
    await rig.act("retry_compensation")

    assert rig.calls == ["A.execute", "A.compensate", "B.execute", "B.compensate"]
    assert rig.contexts["B.compensate"][0].outputs["B"].json() == "ch_3"
    assert [it.status for it in rig.harness.sent_of(WorkflowEnded)] == ["compensated"]


async def test_a_late_effect_that_a_person_has_closed_calls_nobody_again(rejected_unheard):
    await rejected_unheard.release("B.execute")
    await rejected_unheard.act("close")

    await rejected_unheard.release("B.cancel")

    assert await rejected_unheard.state() == "manually_closed"
    endings = [it.status for it in rejected_unheard.harness.sent_of(WorkflowEnded)]
    assert endings == ["compensated", "manually_closed"]


@pytest.mark.parametrize("ends_first", [False, True])
@pytest.mark.parametrize(("last", "ending"), [(Succeeded(), "completed"), (Rejected(), "compensated")])
async def test_an_execute_that_repeats_what_was_done_by_hand_calls_a_person(silent, last, ending, ends_first):
    silent.script("C.execute", last)
    silent.hold("B.resolve", "C.execute", "B.execute result")
    await silent.act("settle", Succeeded())
    await silent.release("B.execute")
    for name in ("C.execute", "B.execute result")[:: 1 if ends_first else -1]:
        await silent.release(name)
    silent.stop_holding()
    await silent.release("B.resolve")

    assert await silent.state() == "manual: repeat_after_settlement"
    assert silent.harness.sent_of(WorkflowEscalated)[-1].step == "B"
    assert "it was done twice" in (await shown(silent)).why_stopped
    with pytest.raises(WorkflowError, match="verdict_contradicts"):
        await silent.act("settle", Rejected())
    assert await operations(silent).allowed_actions(KEY) == ["pause", "settle", "close"]
    calls = list(silent.calls)

    await silent.act("settle", Succeeded())

    assert (await silent.state(), silent.calls) == (ending, calls)
    assert [it.status for it in silent.harness.sent_of(WorkflowEnded)] == [ending]
    assert [it["step"] for it in (await shown(silent)).actions] == ["B", "B"]


@pytest.mark.parametrize(("verdict", "undone"), [(Succeeded(), 1), (Rejected(), 0)])
@pytest.mark.parametrize("answer", [Unknown(), Halted(), OSError("The line dropped.")])
async def test_an_execute_that_may_have_run_after_a_rejection_must_be_settled_again(answer, verdict, undone):
    async with running(raise_errors=False) as rig:
        rig.hold("B.execute", "B.cancel")
        rig.script("B.execute", answer)
        await rig.start()
        await rig.advance(180)
        await rig.act("settle", Rejected())
        await rig.release("B.execute")
        rig.held = rig.held[-1:]  # The earlier cancels are lost.
        await rig.release("B.cancel")
        assert await rig.state() == "manual: unknown_after_settlement"

        await rig.act("settle", verdict)
        await rig.advance(600)

        assert await rig.state() == "compensated"
        assert [rig.calls.count(it) for it in ("B.execute", "B.compensate", "C.execute")] == [1, undone, 0]


async def test_an_ended_instance_does_not_expire_until_its_gate_has_answered():
    day = timedelta(days=1)
    async with running(trip(keep_completed=day)) as rig:
        rig.hold("B.execute", "B.cancel")
        await rig.start()
        await rig.advance(180)
        await rig.act("settle", Rejected())
        await rig.harness.advance(3 * day)
        assert await rig.state() == "compensated"

        await rig.release("B.execute")
        await rig.release("B.cancel")
        await rig.harness.advance(3 * day)
        await rig.act("retry_compensation")

        assert (await rig.state(), rig.calls[-1]) == ("compensated", "B.compensate")
        await rig.harness.advance(2 * day)
        assert await rig.get() is None


async def test_a_late_effect_interrupts_the_plan_which_goes_on_once_that_is_undone(silent):
    silent.hold("B.cancel", "A.compensate")
    await silent.act("settle", Rejected())
    await silent.release("B.execute")
    silent.stop_holding()

    await silent.act("retry_compensation")

    assert (await silent.state(), silent.calls[-2:]) == ("compensated", ["B.compensate", "A.compensate"])


async def test_a_pivot_that_ran_after_a_rejection_can_only_be_closed(rig):
    rig.hold("C.execute", "C.resolve", "C.cancel")
    await rig.start()
    await rig.advance(130)
    await rig.act("settle", Rejected())

    await rig.release("C.execute")

    assert (await shown(rig)).why_stopped.endswith("It cannot be undone.")
    assert await operations(rig).allowed_actions(KEY) == ["pause", "close"]


async def test_an_owner_that_denies_a_settled_success_reopens_a_completed_instance(silent):
    silent.script("B.execute", Rejected())
    silent.hold("B.resolve")
    await silent.act("settle", Succeeded())
    assert await silent.state() == "completed"

    await silent.release("B.execute")

    assert await silent.state() == "manual: cross_phase_fact_conflict"


async def test_a_close_fences_even_a_compensation_that_an_operator_had_asked_for(rig):
    rig.script("C.execute", Rejected())
    rig.script("B.compensate", Halted(), Succeeded())
    await rig.start()
    rig.hold("B.compensate")
    await rig.act("retry_compensation")
    await rig.advance(180)

    await rig.act("close")
    await rig.release("B.compensate")

    assert (await rig.state(), rig.calls.count("B.compensate")) == ("manually_closed", 1)
    assert await labels(rig, "A") == ["succeeded", "none", "none", "none", None]


async def test_a_compensation_that_ran_after_a_close_calls_a_person(rig):
    rig.script("C.execute", Rejected())
    rig.hold("B.compensate", "B.resolve")
    await rig.start()
    await rig.advance(150)
    await rig.act("close")

    await rig.release("B.compensate")

    assert await rig.state() == "manual: effect_after_close"
    assert "Check that nobody has also undone it by hand" in (await shown(rig)).why_stopped


async def test_an_execute_that_ran_after_a_close_can_be_undone(silent):
    silent.hold("B.resolve")
    await silent.act("close")
    await silent.release("B.execute")
    await silent.release("B.resolve")
    assert await silent.state() == "manual: effect_after_close"

    await silent.act("retry_compensation")

    assert (await silent.state(), silent.calls[-2:]) == ("compensated", ["B.compensate", "A.compensate"])


async def test_an_action_is_refused_once_an_answer_has_come_but_its_own_repeat_is_not(silent):
    seen = await silent.get()
    await silent.release("B.execute")
    with pytest.raises(WorkflowError, match=r"changed since you looked.*instance_changed"):
        await silent.flow.close(KEY, **by(), step="B", revision=seen.revision)

    aimed = by() | {"step": "B", "revision": (await silent.get()).revision}
    for _ in range(2):
        await silent.flow.settle(KEY, Succeeded(), **aimed)
        await silent.harness.settle()

    assert [(it["action"], it["step"]) for it in (await shown(silent)).actions] == [("settle", "B")]


@pytest.mark.parametrize(
    ("action", "expected"),
    [
        (("settle", Rejected()), ["rejected", "none", "none", "none", "rejected"]),
        (("close",), ["unknown", "none", "unknown", "none", None]),
    ],
)
async def test_nothing_of_an_ended_instance_is_pending(in_doubt, action, expected):
    await in_doubt.act(*action)

    assert await labels(in_doubt, "B") == expected
    assert await labels(in_doubt, "C") == ["none"] * 4 + [None]
    assert ((await shown(in_doubt)).waiting_for, await gate_is_open(in_doubt, "B")) == (None, False)


async def test_a_late_success_outdates_the_reason_for_calling_a_person(silent):
    assert (await shown(silent)).why_stopped == "No attempt to cancel it was confirmed."

    await silent.send(Result(silent.identity("B.execute"), Fact.SUCCEEDED))

    assert (await shown(silent)).why_stopped.startswith("A late answer says that it took effect.")
    await silent.act("settle", Succeeded())
    assert (await shown(silent)).why_stopped is None


async def test_one_sentence_says_what_an_open_instance_waits_for(rig):
    said = []

    async def look():
        said.append((await shown(rig)).waiting_for)

    rig.hold("B.execute", "B.cancel", "B.compensate", "B.resolve")
    rig.script("C.execute", Rejected())
    rig.script("B.compensate", Unknown())
    rig.script("B.resolve", Unknown())
    await rig.start()
    for then in (
        lambda: rig.advance(30),
        lambda: rig.release("B.execute"),
        lambda: rig.release("B.cancel"),
        lambda: rig.release("B.compensate"),
        lambda: rig.release("B.resolve"),
        lambda: rig.advance(100),
        lambda: rig.act("pause"),
    ):
        await look()
        await then()
    await look()

    assert list(dict.fromkeys(said)) == [
        "It waits for b to execute step B.",
        "It waits for b to cancel step B, which timed out.",
        "It waits for b to undo step B.",
        "It waits for b to find out what became of the undoing of step B.",
        "It waits to ask b again what became of the undoing of step B.",
        "It waits for a person to decide about step B.",
        "It is paused, and waits for a person to resume it.",
    ]
