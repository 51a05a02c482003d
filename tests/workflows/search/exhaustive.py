"""Every state within the bounds, breadth first, so that a failure comes with a short way to it.

Any armed timer may fire, and any attempt may get any answer that its owner can have given, at any moment or
never. An attempt gets one answer, since the owner's inbox keeps one; `commit` repeats each input itself.

Three reductions keep it small. The core is run once for each gist and input. A state is skipped when one
already found has the same gist and allows all that it does. And the deadline is armed again after it has
fired, which only adds behaviours.
"""

import gc
from collections import deque
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from typing import NamedTuple
from unittest.mock import patch

from servicebus.workflows import Phase, Status
from servicebus.workflows.core import names, triggers
from servicebus.workflows.core.instance import Action
from servicebus.workflows.core.protocol import Identity, Result
from tests.workflows.search import parties
from tests.workflows.search.invariants import (
    ENDS,
    EPOCH,
    KEY,
    MANUAL,
    UNDER_WAY,
    commit,
    handle,
    most_timers,
    require,
)
from tests.workflows.search.owners import Owner, Possible
from tests.workflows.search.shapes import define, describe, shapes
from tests.workflows.search.summaries import Question, bag, bag_after, belied, gist, heard, unanswered


class Bounds(NamedTuple):
    steps: int
    attempts: tuple[int, int, int]
    """The limits for cancels, compensations and the polls of a round."""
    recoveries: int
    """Retries and settlements by an operator, who may also close whenever it waits for a person."""
    held: int | None = None
    """Results and timers that come during each of any number of pauses. None for no pauses."""
    mends: bool = False
    """Whether it goes on, with any further actions, once an answer has belied an operator's word."""


def search(bounds, tally, *, reduced=True):
    """Gives the gists that were reached. Unless `reduced`, the core decides every input in every state."""
    owners, gists = {}, set()
    for shape in shapes(bounds.steps):
        definition = define(shape, bounds.attempts)
        for step in definition.steps:
            if step.cancel_mode not in owners:
                owners[step.cancel_mode] = Owner(definition, step)
        one = _Search(definition, bounds, tally, reduced)
        with _hurried():
            one.run([owners[step.cancel_mode] for step in definition.steps])
        gists.update((shape, it) for it in one.nodes)
        tally.counts["definitions"] += 1
    return gists


@contextmanager
def _hurried():
    """Hashing the same few ids again, and looking for garbage in a growing graph, would be slow."""
    gc.disable()
    try:
        with patch.object(names, "_uuid", cache(names._uuid)):
            yield
    finally:
        gc.enable()


class _Node:
    """What the states with one gist share."""

    def __init__(self, instance):
        self.status, self.paused = instance.status, instance.paused
        self.step = instance.journal.index(instance.entry(instance.current_step))
        self.heard = heard(instance, instance.current_step)
        self.belied = belied(instance)
        self.timers = [("timer", kind) for kind, timer in instance.timers.items() if not timer.fired]
        self.held = len(instance.held) + len(instance.timers) - len(self.timers)
        self.edges, self.states, self.timers_left = {}, [], None


class _Edge(NamedTuple):
    node: _Node
    asked: tuple[Question, ...]
    round_goes_on: bool


class _State:
    def __init__(self, node, questions, possible, spent, before=None, label=None):
        self.node, self.questions, self.possible, self.spent = node, questions, possible, spent
        self.before, self.label, self.instance, self.covered = before, label, None, False

    def covers(self, other):
        """Given that it awaits all the answers that the other does."""
        return self.spent <= other.spent and all(map(Possible.covers, self.possible, other.possible))

    def path(self):
        return [] if self.before is None else [*self.before.path(), self.label]


class _Search:
    def __init__(self, definition, bounds, tally, reduced):
        self._definition, self._bounds, self._tally, self._reduced = definition, bounds, tally, reduced
        self.nodes, self._seen = {}, set()

    def run(self, owners):
        instance = triggers.start(self._definition, KEY, None, EPOCH + timedelta(hours=1), EPOCH).instance
        self._deadline = instance.timers["deadline"]
        asked = [question for question, _ in unanswered(instance)]
        path = list
        try:
            first = _State(self._node(instance), bag(asked), _sent([it.untouched for it in owners], asked), 0)
            first.instance, queue = instance, deque([first])
            while queue:
                if (state := queue.popleft()).covered:
                    continue
                path = state.path
                for label, possible, spent in self._inputs(state):
                    path = lambda state=state, label=label: [*state.path(), label]  # noqa: E731
                    if (edge := self._edge(state, label)) is None:
                        continue
                    answered = label[1] if label[0] == "result" else None
                    questions = bag_after(state.questions, answered, edge.asked, edge.round_goes_on)
                    after = _State(edge.node, questions, _sent(possible, edge.asked), spent, state, label)
                    # A state that covers this one may still await a notice's answer, and so promise less.
                    self._check_ending(after)
                    if self._is_new(after):
                        queue.append(after)
                self._tally.counts["states"] += 1
            for node in self.nodes.values():
                if node.status in UNDER_WAY and not node.paused:
                    path = node.states[0].path if node.states else list
                    _count_timers(node, most_timers(self._definition))
        except Exception as error:
            error.add_note("\n".join([f"In {describe(self._definition)}, after:", *map(str, path())]))
            raise

    def _inputs(self, state):
        node, possible, spent, bounds = state.node, state.possible, state.spent, self._bounds
        if node.belied and not bounds.mends:
            return
        if not node.paused or node.held < bounds.held:
            for label in node.timers:
                yield label, possible, spent
            for question, _ in sorted(state.questions):
                for answer, left in possible[question.step].answers(question.ask):
                    yield ("result", question, *answer[1:]), _with(possible, question.step, left), spent
        if node.paused:
            yield ("action", "resume", None), possible, spent
            return
        if bounds.held is not None:
            yield ("action", "pause", None), possible, spent
        if node.status == MANUAL:
            yield ("action", "close", None), possible, spent
        spent += not node.belied
        if node.status == MANUAL and spent <= bounds.recoveries:
            yield ("action", "retry_compensation", None), possible, spent
            yield ("action", "retry_resolution", None), possible, spent
            for verdict, left in possible[node.step].verdicts(node.heard):
                yield ("action", "settle", verdict), _with(possible, node.step, left), spent

    def _is_new(self, state):
        if (key := (state.node, state.questions, state.possible, state.spent)) in self._seen:
            return False
        self._seen.add(key)
        rivals = state.node.states
        if self._reduced:
            questions = state.questions
            if any(rival.covers(state) for rival in rivals if rival.questions >= questions):
                return False
            for rival in rivals:
                rival.covered = questions >= rival.questions and state.covers(rival)
            rivals[:] = [rival for rival in rivals if not rival.covered]
        rivals.append(state)
        return True

    def _edge(self, state, label):
        edges = state.node.edges
        if label not in edges:
            edges[label] = self._commit(state, label)
        elif not self._reduced:
            assert edges[label] == self._commit(state, label), "The gist leaves out something that decides."
        return edges[label]

    def _commit(self, state, label):
        before = self._instance(state)
        if (
            moves := commit(self._definition, before, self._input(before, label), EPOCH, self._tally)
        ) is None:
            return None
        after = self._rearmed(moves.instance)
        asked = tuple(Question.of(after, it) for it in after.attempts[len(before.attempts) :])
        rulings = [it.ruling or "" for it in moves.commands]
        require(rulings == [it.ask.ruling for it in asked], 9, "a command lacks the operator's word")
        round_goes_on = after.status == Status.WAITING_RESOLUTION and after.rounds == before.rounds
        return _Edge(self._node(after), asked, round_goes_on)

    def _instance(self, state):
        """Made only when the core must be asked something new, by really going the way that led here."""
        if state.instance is None:
            before = self._instance(state.before)
            moves = handle(self._definition, before, self._input(before, state.label), EPOCH)
            state.instance = made = self._rearmed(moves.instance)
            found = (
                self.nodes.get(gist(made, self._bounds)),
                bag(question for question, _ in unanswered(made)),
            )
            assert found == (state.node, state.questions), "The gist leaves out something that decides."
        return state.instance

    def _input(self, instance, label):
        match label:
            case "timer", kind:
                return instance.timers[kind].id
            case "action", name, verdict:
                return Action(name, "operator", "search", f"op-{len(instance.actions)}", EPOCH, verdict)
            case "result", question, status, terminal:
                it = dict(unanswered(instance))[question]
                identity = Identity.of(self._definition, KEY, it.step, it.phase, it.number, it.target)
                return Result(identity, status, terminal)

    def _rearmed(self, instance):
        if instance.status not in ENDS:
            instance.timers.setdefault("deadline", self._deadline)
        return instance

    def _node(self, instance):
        if (key := gist(instance, self._bounds)) not in self.nodes:
            self.nodes[key] = _Node(instance)
        return self.nodes[key]

    def _check_ending(self, state):
        for step, possible in enumerate(state.possible if state.node.status in ENDS else ()):
            notices = {it.ask.phase for it, _ in state.questions if it.step == step and it.ask.is_notice}
            for truth in () if Phase.CANCEL in notices else possible.truths:
                parties.check_ending(state.node.status, truth)
            require(notices or not possible.can_start, 9, "a handler can start after the end")


def _count_timers(node, most):
    """The most timers that can fire from here before a person is called."""
    if node.status == MANUAL:
        return 0
    require(node.status in UNDER_WAY and most > 0, 7, "timers alone do not call a person")
    if node.timers_left is None:
        node.timers_left = 1 + max(_count_timers(node.edges[it].node, most - 1) for it in node.timers)
    require(node.timers_left <= most, 7, "timers go on beyond the limits")
    return node.timers_left


def _sent(possible, questions):
    for question in questions:
        possible = _with(possible, question.step, possible[question.step].after(question.ask))
    return possible


def _with(possible, step, one):
    return (*possible[:step], one, *possible[step + 1 :])
