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


def belied(instance):
    return instance.status == Status.MANUAL_INTERVENTION and "_after_" in instance.failure_code


def gist(instance, bounds):
    where = (instance.status, instance.paused, instance.plan and instance.plan.digest)
    if not bounds.mends and (instance.status.terminal or belied(instance)):
        # No operator acts from here on, so it is only left to judge the answers.
        return where, tuple((it.forward, it.compensation, _settled(instance, it)) for it in instance.journal)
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
        where,
        (instance.status.terminal and not (forward and instance.status == Status.MANUALLY_CLOSED))
        or (step, spent, forward and (instance.entry(step).timed_out, bool(instance.conflicts))),
        tuple((it.forward, it.compensation, _settled(instance, it)) for it in instance.journal),
        bounds.recoveries and tuple(_told(instance, it) for it in instance.journal),
        belied(instance) and instance.failure_code,
        belied(instance) and instance.failure_code.startswith("repeat") and instance.transitions[-1].source,
        frozenset((kind, timer.fired) for kind, timer in instance.timers.items()),
        tuple(held),
    )


def heard(instance, step):
    return any(it.step == step and it.outcome is not None for it in instance.attempts)


def _told(instance, entry):
    """What decides the notice that an action sends to the step's gate."""
    undos = entry.compensation != Fact.SUCCEEDED and len(instance.attempts_at(entry.step, Phase.COMPENSATE))
    return undos, entry.forward.definite or heard(instance, entry.step)


def _settled(instance, entry):
    """What decides how the answers about a settled or fenced step are judged."""
    closed = instance.status == Status.MANUALLY_CLOSED
    fenced = (
        closed and entry.compensation != Fact.SUCCEEDED and instance.attempts_at(entry.step, Phase.COMPENSATE)
    )
    if not (verdicts := instance._settlements(entry.step)):
        return bool(fenced)
    asked = [it for it in instance.attempts if (it.step, it.target) == (entry.step, Phase.EXECUTE)]
    awaits_fence = [(it.phase, it.outcome) for it in asked if it.is_notice][-1:] == [(Phase.CANCEL, None)]
    known = {it._fate for it in asked} & {Fact.SUCCEEDED, Fact.REJECTED, Fact.CANCELLED}
    successes = sum(Ask.of(instance, it).ruling == "succeeded" for it in asked)
    repeat = successes == 1 and (
        asked[0].outcome == Fact.SUCCEEDED,
        instance.failure_code == "repeat_after_settlement",
        # These count again if it is reopened.
        (len(instance.attempts_at(entry.step, Phase.COMPENSATE)), entry.timed_out, bool(instance.conflicts)),
    )
    return bool(fenced), tuple(verdicts), instance._has_belied_success(), awaits_fence and not known, repeat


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
