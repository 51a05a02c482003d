"""One commit of the real core, and the invariants that can be judged from it alone.

1. Only the 28 edges are taken, and logged without a gap. Only a person leaves MANUAL, and an end is final
   unless an operator has settled or closed.
2. COMPLETED means that every effect exists, and COMPENSATED that every effect there will ever be is undone.
   A rejection that its owner could not vouch for counts once the gate has answered, or a person is called.
3. Compensation follows the plan in order, and nothing is executed once there is one. Only a step that took
   effect against a settlement joins it.
4. A step takes effect and is undone at most once each, and takes no effect after a fence.
5. An input that is replayed after a crash gives the same commit, and one that is repeated changes nothing.
6. Outcomes and definite facts are written once, and honest answers conflict only over a HALTED.
7. An instance under way has a timer, and timers alone bring it to a person within the limits.
8. Nothing is sent while it is paused, waits for a person or has ended. Each action is audited once.
9. An operator's word reaches the gate. A settled success can be undone, and once the gates of an ended
   instance have answered, no handler can start. An effect that ran all the same calls a person, who
   can undo it.

2, 4 and 9 need to know what really happened, and so are also in `parties` and `owners`.
"""

from collections import Counter
from datetime import UTC, datetime

import msgspec

from servicebus.workflows import Fact, Phase, Status, WorkflowError, WorkflowInstance
from servicebus.workflows.core import actions, triggers
from servicebus.workflows.core.instance import Action
from servicebus.workflows.core.moves import Moves
from servicebus.workflows.core.protocol import Result
from servicebus.workflows.core.states import NO_EFFECT
from tests.workflows.search.shapes import OWNER

KEY = "order-1"
EPOCH = datetime(2030, 1, 1, tzinfo=UTC)
MANUAL = Status.MANUAL_INTERVENTION
ENDS = {Status.COMPLETED, Status.COMPENSATED, Status.MANUALLY_CLOSED}
UNDER_WAY = {
    Status.RUNNING: Phase.EXECUTE,
    Status.CANCELLING: Phase.CANCEL,
    Status.WAITING_RESOLUTION: Phase.RESOLVE,
    Status.COMPENSATING: Phase.COMPENSATE,
}
# Written out here, so that a wrong table in the core is not its own judge.
_FORWARD = "running completed waiting_resolution compensating manual_intervention"
EDGES = {
    (Status(source), Status(target))
    for source, targets in {
        "running": f"{_FORWARD} cancelling",
        "cancelling": f"{_FORWARD} cancelling",
        "waiting_resolution": _FORWARD,
        "compensating": "compensating waiting_resolution compensated manual_intervention",
        "manual_intervention": "compensating waiting_resolution running manually_closed",
        **dict.fromkeys(ENDS, "manual_intervention"),
    }.items()
    for target in targets.split()
}
_DEFINITE = {*Fact} - {Fact.NONE, Fact.PENDING, Fact.TIMED_OUT, Fact.UNKNOWN, Fact.RESOLUTION_PENDING}
_save, _load = msgspec.json.Encoder().encode, msgspec.json.Decoder(WorkflowInstance).decode


class Violation(AssertionError):
    def __init__(self, invariant, text):
        super().__init__(f"Invariant {invariant} is broken: {text}.")
        self.invariant = invariant


def require(holds, invariant, text):
    if not holds:
        raise Violation(invariant, text)


class Tally:
    """How much was searched, and what occurred in it."""

    def __init__(self):
        self.counts = Counter()
        self.edges, self.failures, self.actions = set(), set(), set()


class _Watched(Moves):
    """A resume makes many moves in one commit, so each command is judged at the moment it is issued."""

    def send(self, phase, recovery=None):
        instance = self.instance
        require(not instance.paused and UNDER_WAY.get(instance.status) == phase, 8, "a command out of turn")
        if phase == Phase.COMPENSATE:
            _check_compensation(self.definition, instance)
        require(phase != Phase.EXECUTE or instance.plan is None, 3, "an execute after the freeze")
        super().send(phase, recovery)


def commit(definition, before, input, now, tally, *, honest=True):
    """The moves that a result, an action or a timer's id leads to, or None if it changes nothing."""
    moves = handle(definition, before, input, now)
    if moves is None:
        return None
    after = moves.instance
    replayed = handle(definition, before, input, now)
    same = replayed is not None and (replayed.instance, replayed.commands) == (after, moves.commands)
    require(same, 5, "a crash before the commit changes it")
    armed = {timer.id for timer in after.timers.values()}
    for again in (input, *(timer.id for timer in before.timers.values() if timer.id not in armed)):
        repeated = handle(definition, after, again, now)
        same = repeated is None or (repeated.instance, repeated.commands) == (after, [])
        require(same, 5, "a repeated input or a dropped timer has an effect")
    _check_log(before, after, input, tally)
    _check_facts(before, after, input, honest)
    if before.plan not in (None, after.plan):
        joined, *rest = after.plan.steps or [None]
        require(rest == before.plan.steps and joined in _rejected(after), 3, "the plan has changed")
    if after.status == Status.COMPLETED:
        settled = {after.step_of(it) for it in after.actions if it.verdict}
        belied = any(it.step in settled and it.refused in NO_EFFECT for it in after.conflicts)
        require(not belied, 9, "completed, though an owner denies a settled success")
    if honest:
        _check_late_effect(definition, before, after, input, now)
    require(after.status not in UNDER_WAY or after.timers.keys() - {"deadline"}, 7, "no timer is armed")
    require(len(moves.commands) == len(after.attempts) - len(before.attempts), 8, "a command is not logged")
    audited = [input] if isinstance(input, Action) else []
    require(after.actions == before.actions + audited, 8, "the audit trail is wrong")
    tally.actions.update(it.action for it in audited)
    tally.failures.update(filter(None, [after.failure_code]))
    tally.counts["commits"] += 1
    return moves


def most_timers(definition):
    """The step's own, and then one for each attempt of the phase that follows."""
    limits = ("cancel_max_attempts", "compensate_max_attempts", "resolve_max_attempts")
    return 1 + max(getattr(definition, limit) for limit in limits)


def handle(definition, instance, input, now):
    """On a copy that has been through its stored form."""
    stored = _save(instance)
    moves = _Watched(definition, _load(stored), now)
    if isinstance(input, Result):
        changed = triggers.receive(moves, input, OWNER)
    elif isinstance(input, str):
        changed = triggers.fire(moves, input)
    else:
        try:
            changed = actions.act(moves, input)
        except WorkflowError as error:
            require(not error.code.startswith("transition_"), 1, str(error))
            return None
    require(changed or (_save(moves.instance) == stored and not moves.commands), 5, "a change is not saved")
    return moves if changed else None


def _rejected(instance):
    return {instance.step_of(it) for it in instance.actions if it.verdict == Fact.REJECTED}


def _check_late_effect(definition, before, after, input, now):
    if before.paused or not isinstance(input, Result) or input.fate != Fact.SUCCEEDED:
        return
    step, target = input.identity.step, input.identity.target_phase
    known = before.entry(step)._fate_of(target)
    if known == Fact.SUCCEEDED or (known, target) == (Fact.HALTED, Phase.EXECUTE):
        return
    belied = target == Phase.EXECUTE and step in _rejected(before)
    if belied or before.status == Status.MANUALLY_CLOSED:
        require(after.status == MANUAL, 9, "an effect ran all the same, and nobody is called")
        if target == Phase.EXECUTE and definition.step(step).compensable and not after.conflicts:
            undo = handle(definition, after, Action("retry_compensation", "a", "b", "undo", now), now)
            sent = [(it.identity.step, it.identity.phase) for it in undo.commands] if undo else []
            require(sent == [(step, Phase.COMPENSATE)], 9, "a late effect cannot be undone")


def _check_log(before, after, input, tally):
    known, status = len(before.transitions), before.status
    require(after.transitions[:known] == before.transitions, 1, "the log is rewritten")
    for sequence, move in enumerate(after.transitions[known:], known + 1):
        require((move.sequence, move.source) == (sequence, status), 1, "the log has a gap")
        require((status, move.target) in EDGES, 1, "an edge is not in the table")
        by_person = isinstance(input, Action) and input.action != "resume" and move.trigger == "admin"
        require(status != MANUAL or by_person, 1, "it stops waiting for a person by itself")
        ruled = any(it.action in ("settle", "close") for it in before.actions)
        require(status not in ENDS or ruled, 1, "an end is not final")
        tally.edges.add((status, move.target))
        status = move.target
    require(status == after.status, 1, "a move is not logged")
    require(not (before.paused and after.paused) or status == before.status, 8, "it moves during a pause")


def _check_facts(before, after, input, honest):
    for old, new in zip(before.attempts, after.attempts, strict=False):
        require(old.outcome is None or old == new, 6, "an attempt's outcome is rewritten")
    action = input.action if isinstance(input, Action) else None
    for old, new in zip(before.journal, after.journal, strict=True):
        if old == new:
            continue
        for column, mended_by in (
            ("forward", "settle"),
            ("cancel", ""),
            ("compensation", "retry_compensation"),
        ):
            was, now = getattr(old, column), getattr(new, column)
            outranked = column == "compensation" and now == Fact.SUCCEEDED
            mended = was == Fact.HALTED and (action == mended_by or outranked)
            belied = column == "forward" and was in NO_EFFECT and old.step in _rejected(before)
            mended |= belied and now in (Fact.SUCCEEDED, Fact.UNKNOWN)
            require(was not in _DEFINITE or was == now or mended, 6, f"{column} goes from {was} to {now}")
    for conflict in after.conflicts if honest else ():
        require(Fact.HALTED in (conflict.kept, conflict.refused), 6, "honest answers conflict")


def _check_compensation(definition, instance):
    forward = {entry.step: entry.forward for entry in instance.journal}
    unsettled = {Fact.UNKNOWN, Fact.TIMED_OUT, Fact.HALTED} & {*forward.values()}
    require(not unsettled, 3, "a compensation while a step is unsettled")
    done = [step for step in reversed(definition.steps) if forward[step.name] == Fact.SUCCEEDED]
    require(all(step.compensable for step in done), 3, "a compensation after the pivot")
    members = [step.name for step in done]
    require(instance.plan and instance.plan.steps == members, 3, "the plan is not what has succeeded")
    require(instance.current_step in members, 3, "a compensation outside the plan")
    earlier = members[: members.index(instance.current_step)]
    in_order = all(instance.entry(step).compensation == Fact.SUCCEEDED for step in earlier)
    require(in_order, 3, "a compensation out of order")
