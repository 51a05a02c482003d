"""All that a step's owner may have come to, given what the orchestrator has sent it and heard from it.

The orchestrator sees an owner only through results, so the owner's own moves need not be interleaved with
anything: it is held as the set of its possible states, closed under those moves. In that set a command that
was sent may arrive at any time and any number of times, and a handler that was let in may have its outcome
saved at any time, or never, which is a crash between the two saves.

Each shortcut adds behaviours and removes none. The gate cannot tell attempts apart, so those that ask the
same share their answers. There is no inbox, so a repeat meets the gate itself. And the paths to one state
pool their running handlers and their answers.
"""

from functools import cache, cached_property
from typing import NamedTuple

from msgspec import UNSET

from servicebus.workflows import Fact, Phase
from servicebus.workflows.core.gate import CLOSED, FENCED, SETTLED, Gate
from servicebus.workflows.core.protocol import Command, Identity
from tests.workflows.search import parties
from tests.workflows.search.invariants import KEY


class Ask(NamedTuple):
    phase: Phase
    target: Phase
    recovery: bool
    ruling: str

    @classmethod
    def of(cls, instance, attempt):
        ruling = ""
        if attempt.is_notice:
            [action] = (it for it in instance.actions if it.operation_id == attempt.recovery_operation_id)
            ruling = str(action.verdict) if action.verdict and attempt.phase == Phase.RESOLVE else "fence"
        elif attempt.phase == Phase.COMPENSATE and instance._settlements(attempt.step):
            ruling = "succeeded"
        return cls(attempt.phase, attempt.target, attempt.recovery_operation_id is not None, ruling)

    @property
    def is_notice(self):
        return bool(self.ruling) and self.phase != Phase.COMPENSATE


class Answer(NamedTuple):
    ask: Ask
    status: Fact
    terminal: Fact | None


class Owner:
    """For one cancel mode, which is all that a gate's decisions take from its step."""

    def __init__(self, definition, step):
        self._definition, self._step = definition, step
        self.possible, self.moves = cache(self._possible), cache(self._moves)
        self.untouched = self.closed(frozenset(), {((*[Fact.NONE] * 4, None), parties.Truth()): frozenset()})

    def closed(self, sent, states):
        """`states` gives, for a gate and a truth, the asks that are running and the answers that are out."""
        todo = set(states)
        while todo:
            state = todo.pop()
            out = states[state]
            for ask in sent:
                for after, news in self.moves(state, ask, ask in out):
                    known = states.get(after)
                    if known is None or not (news <= known and out <= known):
                        states[after] = out | news | (known or news)
                        todo.add(after)
        for (_, truth), out in states.items():
            if any(isinstance(it, Answer) and parties.fences(it.ask.target, *it[1:]) for it in out):
                parties.check_fence(truth)
        return self.possible(sent, frozenset(states.items()))

    def _possible(self, sent, states):
        return Possible(self, sent, dict(states))

    def starts_a_handler(self, columns, ask):
        return ask.phase == ask.target and Gate("", *columns).admit(self._step, self._command(ask)) is True

    def _command(self, ask):
        identity = Identity.of(self._definition, KEY, self._step.name, ask.phase, 1, ask.target)
        recovery = "recovery" if ask.recovery else None
        return Command(identity, recovery_operation_id=recovery, ruling=ask.ruling or UNSET)

    def _moves(self, state, ask, running):
        (columns, truth), step, command, found = state, self._step, self._command(ask), []

        def finish(columns):
            for outcome, after in parties.outcomes(step, ask.phase, ask.target, truth):
                gate = Gate("", *columns)
                answer(gate, after, gate.record(step, command, outcome))

        def answer(gate, truth, result):
            parties.check_answer(command, result)
            said = [Answer(ask, result.status, result.terminal_status)] if result else []
            found.append(((_columns(gate), truth), frozenset(said)))

        gate = Gate("", *columns)
        if (result := gate.admit(step, command)) is not True:
            answer(gate, truth, result)
        elif step.external:
            found.append(((_columns(gate), parties.admitted(truth, ask.phase)), frozenset([ask])))
        else:
            finish(_columns(gate))
        if running:
            finish(columns)
        return found


class Possible:
    """Equal sets are one object, so each question is worked out once."""

    def __init__(self, owner, sent, states):
        self._owner, self._sent, self._states = owner, sent, states
        self.truths = {truth for _, truth in states}
        self.after, self.answers, self.verdicts = (
            cache(self._after),
            cache(self._answers),
            cache(self._verdicts),
        )
        self._known_to_cover = cache(self._covers)

    @cached_property
    def can_start(self):
        """Whether an execute or a compensation that was sent could still be let in."""
        return any(self._owner.starts_a_handler(it, ask) for it, _ in self._states for ask in self._sent)

    def covers(self, other):
        return self is other or self._known_to_cover(other)

    def _covers(self, other):
        mine = self._states
        return self._sent >= other._sent and all(
            it in mine and out <= mine[it] for it, out in other._states.items()
        )

    def _after(self, ask):
        return self if ask in self._sent else self._owner.closed(self._sent | {ask}, dict(self._states))

    def _answers(self, ask):
        """Each answer that may come, with what is still possible once it has."""
        said = {it for out in self._states.values() for it in out if isinstance(it, Answer) and it.ask == ask}
        return [(answer, self._given(answer)) for answer in sorted(said)]

    def _given(self, answer):
        return self._owner.possible(
            self._sent, frozenset(it for it in self._states.items() if answer in it[1])
        )

    def _verdicts(self, heard):
        """The same, for what an honest operator may settle it as."""
        found = {}
        for (columns, truth), out in self._states.items():
            for verdict, after in parties.settlements(truth, heard):
                states = found.setdefault(verdict.fact, {})
                states[columns, after] = out | states.get((columns, after), out)
        return [(fact, self._owner.closed(self._sent, found[fact])) for fact in sorted(found)]


def _columns(gate):
    mark = gate.reason if gate.reason in (SETTLED, FENCED, CLOSED) else None
    return gate.forward, gate.cancel, gate.compensation, gate.resolution, mark
