import logging

import pytest

from servicebus import SagaNotFoundError
from servicebus.workflows import Halted, Rejected, Succeeded, Unknown, WorkflowError
from tests.workflows.rig import KEY, by, running, trip


@pytest.fixture
async def halted(rig):
    rig.script("B.execute", Halted("fraud_check"))
    await rig.start()
    return rig


async def test_a_pause_holds_results_and_timers_and_resume_takes_results_first(rig):
    rig.hold("A.execute result", "B.execute")
    await rig.start()
    await rig.act("pause")

    await rig.release("A.execute result")
    await rig.advance(60)
    assert (rig.sent, len((await rig.get()).held)) == (["A.execute"], 1)
    await rig.act("resume")

    assert (rig.sent, await rig.state()) == (["A.execute", "B.execute"], "running")


@pytest.mark.parametrize(("pause", "cancelled_at"), [(10, 30), (100, 100)])
async def test_a_pause_moves_no_timer_and_an_overdue_one_fires_once(rig, pause, cancelled_at):
    rig.hold("A.execute", "A.cancel")
    await rig.start()
    await rig.act("pause")
    await rig.advance(pause)

    await rig.act("resume")
    await rig.advance(29)

    assert await rig.sent_after("A", "cancel") == [cancelled_at]


async def test_a_step_that_is_settled_as_succeeded_passes_its_output_on(halted):
    at = halted.harness.now
    await halted.act("settle", Succeeded({"charge": 9}), operation_id="ticket-1")

    instance = await halted.get()
    assert halted.contexts["C.execute"][0].outputs["B"].json() == {"charge": 9}
    [entry] = instance.actions
    assert (entry.action, entry.verdict, entry.operation_id, entry.at) == (
        "settle",
        "succeeded",
        "ticket-1",
        at,
    )
    assert [(it.sequence, it.target, it.trigger) for it in instance.transitions] == [
        (1, "running", "event"),
        (2, "manual_intervention", "event"),
        (3, "running", "admin"),
        (4, "completed", "event"),
    ]
    assert instance.transitions[2].trigger_id == "ticket-1"


async def test_a_repeated_operation_does_nothing_more_and_its_id_serves_no_other(halted):
    await halted.act("settle", Rejected(), operation_id="1")
    before = await halted.tokens()

    assert (await halted.flow.settle(KEY, Rejected(), **by("1"))).status == "compensated"
    for other in (
        halted.flow.close(KEY, **by("1")),
        halted.flow.settle(KEY, Succeeded(), **by("1")),
        halted.flow.settle(KEY, Rejected(), **by("1", actor="day shift")),
        halted.flow.settle(KEY, Rejected(), **by("1", reason="another")),
    ):
        with pytest.raises(WorkflowError, match="operation_id_reused"):
            await other
    assert await halted.tokens() == before


@pytest.mark.parametrize(
    ("action", "signature", "code"),
    [
        ("resume", {}, "instance_not_paused"),
        ("retry_compensation", {}, "plan_not_intact"),
        ("retry_resolution", {}, "nothing_to_resolve"),
        ("close", {"actor": ""}, "identifier_empty"),
        ("close", {"actor": "a" * 129}, "identifier_too_long"),
        ("close", {"reason": "two\nlines"}, "identifier_charset"),
        ("close", {"operation_id": " 1"}, "identifier_untrimmed"),
    ],
)
async def test_a_refused_action_leaves_nothing(halted, action, signature, code):
    before = await halted.tokens()

    with pytest.raises(WorkflowError) as raised:
        await halted.act(action, **signature)

    assert (raised.value.code, await halted.tokens()) == (code, before)


async def test_a_paused_or_ended_instance_takes_no_other_action(halted):
    await halted.act("pause")
    for action in ("pause", "close"):
        with pytest.raises(WorkflowError, match="instance_paused"):
            await halted.act(action)
    await halted.act("resume")
    await halted.act("close")

    with pytest.raises(WorkflowError, match="instance_terminal"):
        await halted.act("pause")
    assert [it.action for it in (await halted.get()).actions] == ["pause", "resume", "close"]


async def test_a_compensation_in_doubt_must_be_asked_about_before_it_is_retried(rig):
    rig.script("C.execute", Rejected())
    rig.script("B.compensate", Unknown())
    rig.script("B.resolve", Halted(), Succeeded())
    await rig.start()
    assert await rig.state() == "manual: resolution_halted"

    with pytest.raises(WorkflowError, match="compensation_unknown"):
        await rig.act("retry_compensation")
    with pytest.raises(WorkflowError, match="already_compensating"):
        await rig.act("settle", Rejected())
    await rig.act("retry_resolution")

    assert (await rig.state(), rig.calls.count("B.compensate")) == ("compensated", 1)


async def test_an_operator_gets_one_more_compensation_beyond_the_limit():
    async with running(trip(compensate_max_attempts=2)) as rig:
        rig.script("B.execute", Rejected())
        rig.hold("A.compensate")
        await rig.start()
        await rig.advance(60)
        assert await rig.state() == "manual: compensation_attempts_exhausted"

        rig.stop_holding()
        await rig.act("retry_compensation", operation_id="again")

        assert [it.recovery_operation_id for it in rig.commands("A.compensate")] == [None, None, "again"]
        assert await rig.state() == "compensated"


def only_leads_close(actor, action):
    return actor == "lead" or action != "close"


async def asks_a_directory(actor, action):
    return only_leads_close(actor, action)


@pytest.mark.parametrize("authorize", [only_leads_close, asks_a_directory])
async def test_authorize_is_asked_before_the_instance_is_read(authorize):
    # The newest version speaks for the instances of the older one.
    async with running(trip(), trip(2, authorize=authorize)) as rig:
        rig.script("A.execute", Halted())
        await rig.start()
        before = await rig.tokens()

        for key in (KEY, "no such key"):
            with pytest.raises(WorkflowError, match="action_forbidden"):
                await rig.act("close", key=key)
        assert await rig.tokens() == before
        with pytest.raises(SagaNotFoundError):
            await rig.act("pause", key="no such key")

        await rig.act("close", actor="lead")
        assert await rig.state() == "manually_closed"


async def test_only_true_authorizes():
    async with running(trip(authorize=lambda actor, action: "denied")) as rig:
        with pytest.raises(WorkflowError, match="action_forbidden"):
            await rig.act("pause")


async def test_calling_a_person_is_logged_once(rig, caplog):
    caplog.set_level(logging.WARNING, "servicebus")
    rig.script("A.execute", Halted())

    await rig.start()
    await rig.act("pause")

    assert [(it.saga_key, it.step, it.failure_code) for it in caplog.records] == [(KEY, "A", "step_halted")]
