"""What the exhaustive search hashes of an instance: all that its future depends on.

Left out are ids, times, the logs, most of what answered attempts said, and the journal's cancel and
resolution columns, which are written and decide nothing.
"""

from collections import Counter
from functools import cache
from typing import NamedTuple

from servicebus.workflows import Fact, Phase, Status
from tests.workflows.search.owners import Ask


class Question(NamedTuple):
    """An attempt, as far as the handling of its answer goes."""

    step: int
    ask: Ask
    newest: bool
    in_open_round: bool

    @classmethod
    def of(cls, instance, attempt):
        return cls(
            instance.journal.index(instance.entry(attempt.step)),
            Ask.of(instance, attempt),
            attempt is instance.attempts_at(attempt.step, attempt.phase)[-1],
            instance.status == Status.WAITING_RESOLUTION and attempt.round == instance.rounds,
        )


def gist(instance):
    step, forward = instance.current_step, instance.direction == "forward"
    polls = [it for it in instance.attempts if it.round == instance.rounds]
    spent = (
        instance.status == Status.CANCELLING and len(instance.attempts_at(step, Phase.CANCEL)),
        instance.status == Status.WAITING_RESOLUTION and len(polls),
        len(instance.attempts_at(step, Phase.COMPENSATE)),
    )
    held = [
        (Question.of(instance, _attempt(instance, it)), it.status, it.terminal_status) for it in instance.held
    ]
    return (
        (instance.status, instance.paused, instance.plan and instance.plan.digest),
        (instance.status.terminal and not (forward and instance.status == Status.MANUALLY_CLOSED))
        or (step, spent, forward and (instance.entry(step).timed_out, bool(instance.conflicts))),
        tuple((it.forward, it.compensation, _rulings(instance, it)) for it in instance.journal),
        instance.status == Status.MANUAL_INTERVENTION
        and "_after_" in instance.failure_code
        and instance.failure_code,
        frozenset((kind, timer.fired) for kind, timer in instance.timers.items()),
        tuple(held),
    )


def heard(instance, step):
    return any(it.step == step and it.outcome is not None for it in instance.attempts)


def _rulings(instance, entry):
    """What decides an operator's notice to the step's gate, and how its answers are judged."""
    undos = entry.compensation != Fact.SUCCEEDED and len(instance.attempts_at(entry.step, Phase.COMPENSATE))
    if not (verdicts := instance._settlements(entry.step)):
        if entry.forward == Fact.SUCCEEDED:
            return undos
        return entry.forward.definite or heard(instance, entry.step)
    asked = [it for it in instance.attempts if (it.step, it.target) == (entry.step, Phase.EXECUTE)]
    said = {it._fate for it in asked}
    fence = [(it.phase, it.outcome is None) for it in asked if it.is_notice][-1:]
    return (
        tuple(verdicts),
        undos,
        instance._has_belied_success(),
        fence == [(Phase.CANCEL, True)] and not said & {Fact.SUCCEEDED, Fact.REJECTED, Fact.CANCELLED},
    )


def unanswered(instance):
    held = [_attempt(instance, result) for result in instance.held]
    attempts = [it for it in instance.attempts if it.outcome is None and it not in held]
    return [(Question.of(instance, it), it) for it in attempts]


def bag(questions):
    """Equal ones are numbered, so that one bag is within another just when the sets are."""
    return frozenset((it, copy) for it, count in Counter(questions).items() for copy in range(count))


@cache
def bag_after(questions, answered, asked, round_goes_on):
    left = [question for question, _ in questions]
    if answered is not None:
        left.remove(answered)
    overtaken = {(it.step, it.ask.phase) for it in asked}
    aged = (
        it._replace(
            newest=it.newest and (it.step, it.ask.phase) not in overtaken,
            in_open_round=it.in_open_round and round_goes_on,
        )
        for it in left
    )
    return bag([*aged, *asked])


def _attempt(instance, result):
    return instance.attempts_at(result.identity.step, result.identity.phase)[result.identity.attempt - 1]
