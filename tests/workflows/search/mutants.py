"""Small ways to break the core, each of which the search must notice."""

from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass
from pkgutil import resolve_name
from unittest.mock import patch

from servicebus.workflows import Fact, Phase, Status
from servicebus.workflows.core.instance import Plan

MUTANTS = {}

_MOVES = "servicebus.workflows.core.moves.Moves"
_TRIGGERS = "servicebus.workflows.core.triggers"
_RULINGS = "servicebus.workflows.core.rulings"
_GATE = "servicebus.workflows.core.gate.Gate"


@dataclass(frozen=True)
class Mutant:
    target: str
    stand_in: Callable
    """It is given the original first."""
    breaks: int
    needs_lies: bool
    needs_settlement: bool

    @contextmanager
    def applied(self):
        original = resolve_name(self.target)
        with patch(self.target, lambda *args, **options: self.stand_in(original, *args, **options)):
            yield


def mutant(target, breaks, needs_lies=False, needs_settlement=False):
    def register(stand_in):
        MUTANTS[stand_in.__name__] = Mutant(target, stand_in, breaks, needs_lies, needs_settlement)

    return register


# The barrier: silence proves nothing.


@mutant(f"{_TRIGGERS}._time_out", breaks=2)
def a_timeout_unwinds_without_the_barrier(_, moves):
    moves.entry.forward = Fact.CANCELLED
    moves.unwind()


@mutant(f"{_MOVES}.escalate", breaks=2)
def unanswered_polls_count_as_a_rejection(escalate, moves, code):
    if code == "resolve_attempts_exhausted" and not moves.entry.forward.definite:
        moves.entry.forward = Fact.REJECTED
        moves.unwind()
    else:
        escalate(moves, code)


# The freeze: the plan is made once, from settled facts.


@mutant(f"{_MOVES}.compensate_next", breaks=3)
def the_plan_is_made_anew_for_each_entry(_, moves, recovery=None):
    instance = moves.instance
    done = [it for it in instance.journal[::-1] if it.forward == Fact.SUCCEEDED]
    instance.plan = Plan([it.step for it in done if it.compensation != Fact.SUCCEEDED], "")
    moves.go(Status.COMPENSATING)
    if instance.plan.steps:
        instance.current_step = instance.plan.steps[0]
        moves.send(Phase.COMPENSATE, recovery)
    else:
        moves.go(Status.COMPENSATED)


@mutant(f"{_TRIGGERS}._conflict", breaks=3, needs_lies=True)
def a_late_success_joins_the_plan(note, moves, conflict):
    plan = moves.instance.plan
    if plan and conflict.refused == Fact.SUCCEEDED and conflict.step not in plan.steps:
        plan.steps.insert(0, conflict.step)
    note(moves, conflict)


# The fence: what a gate has called off stays off.


@mutant(f"{_GATE}._cancel", breaks=4)
def a_cancel_leaves_no_fence(cancel, gate, *rest):
    return _forgetting(cancel, gate, *rest)


@mutant(f"{_GATE}._resolve", breaks=4)
def a_poll_leaves_no_fence(resolve, gate, *rest):
    return _forgetting(resolve, gate, *rest)


def _forgetting(decide, gate, *rest):
    was, answer = gate.forward, decide(gate, *rest)
    gate.forward = was
    return answer


# An operator's word: it reaches the gate, and an answer that belies it calls a person.


@mutant(f"{_RULINGS}.announce_settlement", breaks=2, needs_settlement=True)
def a_rejection_does_not_reach_the_gate(announce, moves, operation_id, verdict):
    if verdict == Fact.SUCCEEDED:
        announce(moves, operation_id, verdict)


@mutant(f"{_RULINGS}._fence_came_late", breaks=2, needs_settlement=True)
def an_execute_that_had_begun_calls_nobody(*_):
    return False


@mutant(f"{_GATE}._take_ruling", breaks=9, needs_settlement=True)
def a_gate_ignores_a_settled_success(take, gate, command):
    if command.ruling != "succeeded":
        take(gate, command)


@mutant(f"{_MOVES}.escalate", breaks=9, needs_settlement=True)
def an_effect_after_a_settlement_calls_nobody(escalate, moves, code):
    if code != "effect_after_settlement":
        escalate(moves, code)


@mutant("servicebus.workflows.WorkflowInstance._has_belied_success", breaks=9, needs_lies=True)
def a_denied_success_calls_nobody(*_):
    return False


@mutant(f"{_RULINGS}.announce_close", breaks=9)
def a_close_fences_nothing(*_):
    pass


@mutant(f"{_RULINGS}._review_close", breaks=9)
def an_effect_after_a_close_calls_nobody(*_):
    pass


# One for each of the other invariants.


@mutant(f"{_MOVES}.go", breaks=1)
def an_escalation_is_not_logged(go, moves, target):
    go(moves, target)
    if target == Status.MANUAL_INTERVENTION:
        moves.instance.transitions.pop()


@mutant(f"{_TRIGGERS}.fire", breaks=5)
def a_dropped_timer_counts(fire, moves, timer_id):
    step = moves.instance.timers.get("step")
    return fire(moves, timer_id) or (step is not None and fire(moves, step.id))


@mutant(f"{_TRIGGERS}.merged", breaks=6)
def the_last_word_wins(_, old, new, **options):
    return new


@mutant(f"{_MOVES}.cancel", breaks=7)
def a_cancel_arms_no_timer(cancel, moves):
    cancel(moves)
    moves.instance.timers.pop("step", None)


@mutant(f"{_TRIGGERS}.fire", breaks=8)
def timers_ignore_a_pause(fire, moves, timer_id):
    instance = moves.instance
    paused, instance.paused = instance.paused, False
    fired = fire(moves, timer_id)
    instance.paused = paused
    return fired
