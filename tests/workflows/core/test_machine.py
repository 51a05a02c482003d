"""The edges, the plan, and the rules for facts that come in an awkward order."""

from itertools import product

import pytest

from servicebus.workflows import Fact, PayloadContract, Phase, Status
from servicebus.workflows.core import actions, plan, triggers
from servicebus.workflows.core.instance import Action, JournalEntry
from servicebus.workflows.core.payloads import Sealed
from servicebus.workflows.core.protocol import Result
from servicebus.workflows.core.states import TRANSITIONS, merged
from tests.workflows.core.builders import CHECKOUT, KEY, NOW, identity, refusal
from tests.workflows.search.invariants import EDGES, ENDS, MANUAL

CLOSE = Action("close", "operator", "done by hand", "op-1", NOW)
OUTPUT = Sealed.of("charge-1", PayloadContract(), "It")


def standing_at(status, trigger="admin"):
    moves = triggers.start(CHECKOUT, KEY, None, None, NOW)
    moves.instance.status, moves.trigger = status, (trigger, "id")
    return moves


def answer(moves, step, phase, status, attempt=1, target=None, output=None):
    result = Result(identity(step, phase, attempt, target), Fact(status), output=output)
    triggers.receive(moves, result, CHECKOUT.step(step).owner)


def time_out(moves):
    triggers.fire(moves, moves.instance.timers["step"].id)


def undoing_b():
    moves = standing_at(Status.RUNNING)
    answer(moves, "A", "execute", "succeeded")
    answer(moves, "B", "execute", "succeeded", output=OUTPUT)
    answer(moves, "C", "execute", "rejected")
    return moves


def journal(forwards, steps="ABC"):
    return [JournalEntry(step, Fact(it)) for step, it in zip(steps, forwards.split(), strict=True)]


def test_the_table_has_the_28_edges_and_three_ends():
    assert {(source, target) for source in Status for target in TRANSITIONS[source]} == EDGES
    assert len(EDGES) == 28
    assert {status for status in Status if status.terminal} == ENDS


def test_only_an_edge_of_the_table_can_be_taken():
    for source, target in product(Status, Status):
        moves = standing_at(source)
        moves.instance.actions.append(CLOSE)
        if (source, target) in EDGES:
            moves.go(target)
            assert [(it.sequence, it.source, it.target) for it in moves.instance.transitions] == [
                (1, source, target)
            ]
        else:
            assert refusal(moves.go, target).code == "transition_illegal"
            assert (moves.instance.status, moves.instance.transitions) == (source, [])


def test_the_ways_out_of_manual_intervention_are_guarded():
    for trigger, target in product(["event", "timer"], TRANSITIONS[MANUAL]):
        assert refusal(standing_at(MANUAL, trigger).go, target).code == "transition_illegal"
    moves = standing_at(MANUAL)
    moves.instance.entry("A").compensation = Fact.SUCCEEDED

    assert refusal(moves.go, Status.RUNNING).code == "transition_forward_after_compensation"
    assert refusal(moves.go, Status.MANUALLY_CLOSED).code == "transition_manual_close_unaudited"


@pytest.mark.parametrize(
    ("forwards", "steps"),
    [
        ("rejected pending pending", []),
        ("succeeded cancelled pending", ["A"]),
        ("succeeded succeeded pending", ["B", "A"]),
        ("succeeded succeeded rejected", ["B", "A"]),
    ],
)
def test_the_plan_is_what_succeeded_in_reverse(forwards, steps):
    assert plan.freeze(CHECKOUT, journal(forwards)).steps == steps
    assert plan.freeze(CHECKOUT, journal(forwards)[::-1]).steps == steps


@pytest.mark.parametrize(
    ("entries", "code"),
    [
        (journal("succeeded unknown pending"), "plan_unsettled_step"),
        (journal("succeeded timed_out pending"), "plan_unsettled_step"),
        (journal("succeeded halted pending"), "plan_unsettled_step"),
        (journal("succeeded succeeded succeeded"), "plan_contains_succeeded_pivot"),
        (journal("rejected pending pending pending", "ABCD"), "plan_unknown_step"),
        (journal("rejected pending pending pending", "ABCC"), "plan_duplicate_step"),
        (journal("rejected pending", "AB"), "plan_missing_step"),
    ],
)
def test_a_plan_that_cannot_be_made_calls_a_person(entries, code):
    moves = standing_at(Status.RUNNING, "event")
    moves.instance.journal, moves.commands = entries, []

    moves.unwind()

    instance = moves.instance
    assert (instance.status, instance.failure_code, instance.plan, moves.commands) == (MANUAL, code, None, [])


@pytest.mark.parametrize(
    ("column", "value"),
    [("forward", Fact.REJECTED), ("compensation", Fact.NONE), ("compensation", Fact.HALTED)],
)
def test_a_journal_that_has_drifted_from_the_plan_calls_a_person(column, value):
    moves = undoing_b()
    setattr(moves.instance.entry("A"), column, value)
    moves.commands.clear()

    answer(moves, "B", "compensate", "succeeded")

    assert (moves.instance.status, moves.instance.failure_code) == (MANUAL, "compensation_plan_drift")
    assert (moves.instance.plan.steps, moves.commands) == (["B", "A"], [])


@pytest.mark.parametrize(
    ("old", "new", "forward", "compensation"),
    [
        ("timed_out", "unknown", "unknown", "unknown"),
        ("unknown", "halted", "halted", "halted"),
        ("succeeded", "unknown", "succeeded", "succeeded"),
        ("succeeded", "succeeded", "succeeded", "succeeded"),
        ("rejected", "cancelled", "rejected", "rejected"),
        ("cancelled", "rejected", "cancelled", "cancelled"),
        ("cancelled", "succeeded", None, None),
        ("halted", "succeeded", None, "succeeded"),
        ("succeeded", "halted", None, "succeeded"),
    ],
)
def test_facts_merge(old, new, forward, compensation):
    assert merged(Fact(old), Fact(new)) == forward
    assert merged(Fact(old), Fact(new), compensation=True) == compensation


def test_a_timer_does_not_move_the_plan_on_even_after_a_late_success():
    moves = undoing_b()
    answer(moves, "B", "compensate", "unknown")
    time_out(moves)
    answer(moves, "B", "resolve", "rejected", 1, "compensate")
    answer(moves, "B", "resolve", "succeeded", 2, "compensate")

    time_out(moves)

    assert moves.commands[-1].identity == identity("B", "compensate", 3)
    assert moves.instance.entry("B").compensation == Fact.SUCCEEDED
    answer(moves, "B", "compensate", "unknown", 3)
    assert moves.commands[-1].identity == identity("A", "compensate")


def test_a_poll_does_not_lift_a_late_halt():
    moves = undoing_b()
    time_out(moves)
    answer(moves, "B", "compensate", "unknown", 1)
    answer(moves, "B", "compensate", "halted", 2)

    answer(moves, "B", "resolve", "rejected", 1, "compensate")

    assert (moves.instance.status, moves.instance.failure_code) == (MANUAL, "compensation_halted")


def test_a_poll_about_a_compensation_has_the_steps_output():
    moves = undoing_b()

    answer(moves, "B", "compensate", "unknown")

    assert (moves.commands[-1].identity.phase, moves.commands[-1].outputs) == (Phase.RESOLVE, {"B": OUTPUT})


def test_an_output_is_kept_when_only_the_second_word_of_success_has_it():
    moves = standing_at(Status.RUNNING)
    answer(moves, "A", "execute", "succeeded")
    time_out(moves)
    answer(moves, "B", "cancel", "resolution_pending")
    answer(moves, "B", "execute", "succeeded")

    answer(moves, "B", "resolve", "succeeded", output=OUTPUT)

    assert (moves.commands[-1].identity.step, moves.commands[-1].outputs) == ("C", {"B": OUTPUT})


def test_nobody_is_told_to_poll_a_local_step():
    moves = undoing_b()
    answer(moves, "B", "compensate", "succeeded")
    answer(moves, "A", "compensate", "unknown")

    error = refusal(actions.act, moves, Action("retry_compensation", "operator", "again", "op-1", NOW))

    assert error.code == "compensation_unknown"
    assert "retry_resolution" not in str(error)
