"""Steps that succeed, time out, or end in doubt."""

import pytest

from servicebus.workflows import (
    Payload,
    PayloadContract,
    Rejected,
    ResolutionPending,
    Succeeded,
    TimeoutPolicy,
    Unknown,
    WorkflowEnded,
    WorkflowError,
    WorkflowEscalated,
)
from tests.workflows.rig import KEY, running, trip


async def test_steps_that_succeed_run_once_in_order_and_leave_no_timer(rig):
    await rig.start(payload={"total": 5})

    assert rig.sent == rig.calls == ["A.execute", "B.execute", "C.execute"]
    assert [command.payload is not None for command in rig.commands()] == [True, False, False]
    assert (await rig.state(), (await rig.get()).timers) == ("completed", {})
    assert await rig.harness.store.timeouts.next_due("shop") is None
    assert rig.harness.published_of(WorkflowEnded) == [WorkflowEnded("trip", KEY, "completed")]


async def test_a_step_reads_the_start_and_earlier_outputs_and_a_compensation_only_its_own(rig):
    rig.script("A.execute", Succeeded({"seat": 7}))
    rig.script("B.execute", Succeeded("charge-1"))
    rig.script("C.execute", Rejected())

    await rig.start(payload={"total": 5})

    def outputs(name):
        return {step: it.json() for step, it in rig.contexts[name][0].outputs.items()}

    assert [rig.contexts[f"{step}.execute"][0].payload.json() for step in "ABC"] == [{"total": 5}] * 3
    assert (outputs("A.execute"), outputs("C.execute")) == ({}, {"A": {"seat": 7}, "B": "charge-1"})
    assert (outputs("B.compensate"), outputs("A.compensate")) == ({"B": "charge-1"}, {"A": {"seat": 7}})
    with pytest.raises(WorkflowError, match="payload_missing"):
        rig.contexts["A.compensate"][0].payload.json()


async def test_a_payload_needs_the_first_steps_contract_and_arrives_byte_for_byte():
    contract, data = PayloadContract("application/x-protobuf", "order.v1"), bytes(range(256))
    async with running(trip(changes={"A": {"payload_contract": contract}})) as rig:
        with pytest.raises(WorkflowError, match="payload_contract_mismatch"):
            await rig.start(payload=Payload(data, PayloadContract("application/x-protobuf", "order.v2")))
        assert (await rig.tokens(), rig.sent) == ({}, [])

        await rig.start(payload=Payload(data, contract))

        assert rig.contexts["A.execute"][0].payload == Payload(data, contract)


async def test_a_cancel_that_overtakes_its_execute_fences_the_step(rig):
    rig.hold("B.execute")
    await rig.start()

    await rig.advance(30)
    await rig.release("B.execute")

    assert rig.calls == ["A.execute", "A.compensate"]
    assert (await rig.state(), rig.results("B.execute")) == ("compensated", [])


async def test_a_success_that_the_cancel_reveals_is_accepted_with_its_output(rig):
    rig.script("B.execute", Succeeded("charge-1"))
    rig.hold("B.execute result", "C.execute")
    await rig.start()

    await rig.advance(30)
    await rig.release("B.execute result")

    [answer] = rig.results("B.cancel")
    assert (answer.status, answer.terminal_status) == ("already_terminal", "succeeded")
    assert rig.sent == ["A.execute", "B.execute", "B.cancel", "C.execute"]
    assert rig.commands("C.execute")[0].outputs["B"].open().json() == "charge-1"
    assert ((await rig.get()).conflicts, await rig.state()) == ([], "running")


async def test_a_late_success_is_undone_if_its_policy_says_so():
    late = {"timeout_policy": TimeoutPolicy.COMPENSATE_LATE_SUCCESS}
    async with running(trip(changes={"B": late})) as rig:
        rig.hold("B.execute result")
        await rig.start()

        await rig.advance(30)

        assert ((await rig.get()).plan.steps, await rig.state()) == (["B", "A"], "compensated")
        assert rig.calls == ["A.execute", "B.execute", "B.compensate", "A.compensate"]


async def test_a_success_during_a_cancel_is_noted_and_the_cancel_is_still_awaited(rig):
    rig.hold("B.execute result", "B.cancel")
    await rig.start()
    await rig.advance(30)

    await rig.release("B.execute result")

    assert ((await rig.get()).entry("B").forward, await rig.state()) == ("succeeded", "cancelling")
    assert "C.execute" not in rig.sent
    await rig.release("B.cancel")
    assert await rig.state() == "completed"


async def test_a_silent_owner_gets_five_cancels_and_then_a_person_is_called(rig):
    rig.hold("B.execute", "B.cancel")
    await rig.start()

    await rig.advance(179)
    assert await rig.state() == "cancelling"
    await rig.advance(1)

    cancels = [command.identity for command in rig.commands("B.cancel")]
    assert await rig.sent_after("B", "cancel") == [30, 60, 90, 120, 150]
    assert (len({it.effect_id for it in cancels}), len({it.command_id for it in cancels})) == (1, 5)
    assert (await rig.state(), rig.calls) == ("manual: cancel_attempts_exhausted", ["A.execute"])
    assert rig.harness.published_of(WorkflowEscalated) == [
        WorkflowEscalated("trip", KEY, "B", "cancel_attempts_exhausted")
    ]


async def test_a_cancel_that_settles_nothing_is_followed_by_a_poll_about_the_execute(rig):
    rig.script("B.execute", Unknown())
    rig.script("B.cancel", ResolutionPending())
    rig.script("B.resolve", Rejected())
    rig.hold("B.execute result")
    await rig.start()

    await rig.advance(30)

    assert rig.calls == ["A.execute", "B.execute", "B.cancel", "B.resolve", "A.compensate"]
    [executed], [asked] = rig.contexts["B.execute"], rig.contexts["B.resolve"]
    assert (asked.target_phase, asked.target_effect_id) == ("execute", executed.effect_id)
    assert asked.effect_id != executed.effect_id
    assert await rig.state() == "compensated"


async def test_a_poll_that_overtakes_its_execute_fences_a_step_that_cannot_be_cancelled(rig):
    rig.hold("C.execute")
    await rig.start()

    await rig.advance(30)
    await rig.release("C.execute")

    assert rig.sent[3:] == ["C.resolve", "B.compensate", "A.compensate"]
    assert [(it.status, it.reason) for it in rig.results("C.resolve")] == [("rejected", "never_started")]
    assert rig.calls == ["A.execute", "B.execute", "B.compensate", "A.compensate"]
    assert (await rig.state(), (await rig.get()).conflicts) == ("compensated", [])


@pytest.mark.parametrize(
    ("answered", "polls", "ends_at", "code"),
    [
        (True, list(range(0, 100, 10)), 90, "resolve_attempts_exhausted"),
        (False, [0, 30, 60, 90], 100, "resolution_budget_exhausted"),
    ],
)
async def test_polling_is_bounded_undoes_nothing_and_can_be_taken_up_again(
    rig, answered, polls, ends_at, code
):
    rig.script("C.execute", Unknown())
    rig.script("C.resolve", Unknown())
    if not answered:
        rig.hold("C.resolve")
    await rig.start()

    await rig.advance(ends_at - 1)
    assert await rig.state() == "waiting_resolution"
    await rig.advance(1)
    assert await rig.state() == f"manual: {code}"
    await rig.advance(3600)
    assert await rig.sent_after("C", "resolve") == polls
    assert not [name for name in rig.sent if "compensate" in name]

    rig.stop_holding()
    rig.script("C.resolve", Succeeded())
    await rig.act("retry_resolution", actor="night shift", reason="the bank is back")

    assert await rig.state() == "completed"
    assert [(it.action, it.actor, it.reason) for it in (await rig.get()).actions] == [
        ("retry_resolution", "night shift", "the bank is back")
    ]


async def test_a_local_step_that_answers_unknown_halts_until_it_is_settled(rig):
    rig.script("A.execute", Unknown())
    await rig.start()
    assert await rig.state() == "manual: step_halted"
    assert (await rig.get()).entry("A").reason == "unknown_not_allowed"

    await rig.act("settle", Rejected())

    assert (await rig.state(), rig.sent) == ("compensated", ["A.execute", "A.resolve"])


async def test_an_exception_is_no_outcome_and_the_handler_runs_again():
    async with running(raise_errors=False) as rig:
        rig.script("A.execute", OSError("the disk is full"), Succeeded())
        await rig.start()
        assert (await rig.gate("A"), rig.results("A.execute"), await rig.state()) == (None, [], "running")

        await rig.advance(1)

        assert rig.calls == ["A.execute", "A.execute", "B.execute", "C.execute"]
        assert (await rig.state(), len(rig.commands("A.execute"))) == ("completed", 1)


@pytest.mark.parametrize(
    "key", ["日本語 🧾", "a:b/c%20", "' OR 1", "k" * 256, "0B9D7A4C-3E61-4F0B-8A52-6D14E9C7F3A8"]
)
async def test_any_text_is_a_key_for_results_and_timers_too(rig, key):
    rig.hold("B.execute")
    await rig.start(key)

    await rig.advance(30)

    assert (await rig.state(key), rig.contexts["A.compensate"][0].key) == ("compensated", key)
