from contextlib import suppress
from functools import cache
from itertools import product
from typing import get_args

import pytest

from servicebus.workflows import (
    CancelMode,
    Compensation,
    DefinitionError,
    Status,
    TimeoutPolicy,
)
from servicebus.workflows.core.instance import ActionName
from tests.workflows.search.budgets import SHORT, SHORT_SEEDS
from tests.workflows.search.exhaustive import Bounds, search
from tests.workflows.search.invariants import EDGES, ENDS, Tally, Violation
from tests.workflows.search.mutants import MUTANTS
from tests.workflows.search.seeded import walk
from tests.workflows.search.shapes import define, shapes

# The codes for a plan that cannot be made, or has drifted, are missing: only a damaged record has them.
HONEST_FAILURES = {
    "step_halted",
    "unknown_not_allowed",
    "cancel_attempts_exhausted",
    "resolve_attempts_exhausted",
    "resolution_budget_exhausted",
    "resolution_halted",
    "compensation_attempts_exhausted",
    "compensation_halted",
    "deadline_exceeded",
    "cross_phase_fact_conflict",
    "effect_after_settlement",
    "unknown_after_settlement",
    "repeat_after_settlement",
    "effect_after_close",
}


@cache
def searched(bounds):
    tally = Tally()
    return tally, {(shape, gist[0][0]) for shape, gist in search(bounds, tally)}


@pytest.mark.parametrize("steps", [1, 2])
def test_the_shapes_are_all_the_definitions_that_can_be_built(steps):
    valid = set()
    for shape in product(product(Compensation, CancelMode, TimeoutPolicy), repeat=steps):
        with suppress(DefinitionError):
            define(shape, (1, 1, 1))
            valid.add(shape)

    assert set(shapes(steps)) == valid


@pytest.mark.parametrize("bounds", SHORT, ids=str)
@pytest.mark.slow
def test_the_invariants_hold_in_every_state_and_every_definition_reaches_every_ending(bounds):
    _, reached = searched(bounds)

    assert reached >= set(product(shapes(bounds.steps), ENDS))


def test_the_exhaustive_search_meets_every_edge_action_and_reason_to_call_a_person():
    tallies = [searched(bounds)[0] for bounds in SHORT]

    assert set().union(*(it.edges for it in tallies)) == EDGES
    assert set().union(*(it.actions for it in tallies)) == set(get_args(ActionName))
    assert set().union(*(it.failures for it in tallies)) == HONEST_FAILURES


def test_the_reductions_lose_nothing():
    bounds, reduced, whole = Bounds(1, (1, 1, 1), 0), Tally(), Tally()

    assert search(bounds, reduced) == search(bounds, whole, reduced=False)
    assert reduced.counts["commits"] < whole.counts["commits"]


def test_the_invariants_hold_in_seeded_runs_of_three_steps():
    tally = Tally()

    ended = [walk(seed, tally) for seed in range(SHORT_SEEDS)]

    assert tally.edges == EDGES
    assert tally.failures == HONEST_FAILURES | {"attempt_outcome_conflict"}
    assert {it.status for it in ended} == {*ENDS, Status.MANUAL_INTERVENTION}
    assert {len(it.plan.steps) for it in ended if it.status == Status.COMPENSATED} == {0, 1, 2, 3}
    assert min(tally.counts[it] for it in ("losses", "duplicates", "crashes between saves")) > 500


def test_a_seed_replays_its_run():
    assert [walk(seed, Tally()) for seed in range(8)] == [walk(seed, Tally()) for seed in range(8)]


@pytest.mark.parametrize("name", [name for name, it in MUTANTS.items() if not it.needs_lies])
def test_the_exhaustive_search_catches(name):
    bounds = Bounds(1, (1, 1, 1), 1) if MUTANTS[name].needs_settlement else Bounds(1, (1, 1, 1), 0, held=1)

    with MUTANTS[name].applied(), pytest.raises(Violation) as caught:
        search(bounds, Tally())

    assert caught.value.invariant == MUTANTS[name].breaks


@pytest.mark.parametrize("name", MUTANTS)
def test_the_seeded_runs_catch(name):
    def broken():
        for seed in range(SHORT_SEEDS):
            try:
                walk(seed, Tally())
            except Violation as violation:
                yield violation.invariant

    with MUTANTS[name].applied():
        assert MUTANTS[name].breaks in broken()
