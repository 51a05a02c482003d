"""A start, a result or a timer triggers an instance's next move.

Silence proves nothing, so no timer leads straight to compensation: a cancel or a poll comes first.
"""

from datetime import datetime

from servicebus.workflows.core import names, rulings
from servicebus.workflows.core.definition import CancelMode, WorkflowDefinition
from servicebus.workflows.core.instance import Attempt, Conflict, JournalEntry, Timer, WorkflowInstance
from servicebus.workflows.core.moves import Moves
from servicebus.workflows.core.payloads import Sealed
from servicebus.workflows.core.protocol import Result, check_result, forged
from servicebus.workflows.core.states import NO_EFFECT, Fact, Phase, Status, merged

_AWAITED = {
    Status.RUNNING: Phase.EXECUTE,
    Status.CANCELLING: Phase.CANCEL,
    Status.COMPENSATING: Phase.COMPENSATE,
    Status.WAITING_RESOLUTION: Phase.RESOLVE,
}


def request_digest(
    definition: WorkflowDefinition, key: str, payload: Sealed | None, deadline: datetime | None
) -> str:
    content = () if payload is None else (payload.content_type, payload.schema_id, payload.open().data)
    due = "" if deadline is None else round(deadline.timestamp() * 1000)
    return names.digest(definition.name, definition.version, definition.digest, key, due, *content)


def start(
    definition: WorkflowDefinition, key: str, payload: Sealed | None, deadline: datetime | None, now: datetime
) -> Moves:
    saga_id = names.saga_id(definition.name, key)
    instance = WorkflowInstance(
        *(definition.name, definition.version, definition.digest, key, saga_id),
        request_digest(definition, key, payload, deadline),
        Status.RUNNING,
        definition.steps[0].name,
        now,
        [JournalEntry(step.name) for step in definition.steps],
        payload,
    )
    if deadline is not None:
        instance.timers["deadline"] = Timer(names.timer_id(saga_id, "", "deadline", 1), deadline)
    moves = Moves(definition, instance, now)
    moves.send(Phase.EXECUTE)
    return moves


def receive(moves: Moves, result: Result, sender: str | None) -> bool:
    """Say whether it was news. Raises `InvalidMessageError` if no honest owner could have sent it."""
    check_result(moves.definition, result, sender)
    instance, attempt = moves.instance, _attempt_of(moves.instance, result)
    known = [*(it.result_id for it in instance.conflicts), *(it.id for it in instance.held)]
    repeated = (attempt.outcome, attempt.terminal_status) == (result.status, result.terminal_status)
    if repeated or result.id in known:
        return False
    if instance.paused:
        instance.held.append(result)
    else:
        apply(moves, result)
    return True


def apply(moves: Moves, result: Result) -> None:
    instance, attempt = moves.instance, _attempt_of(moves.instance, result)
    moves.trigger = ("event", result.id)
    if attempt.outcome is not None:
        kept, refused = attempt.terminal_status or attempt.outcome, result.terminal_status or result.status
        _conflict(moves, Conflict("attempt_terminal", *_place(attempt), result.id, kept, refused))
        rulings.review(moves)
        return
    attempt.outcome, attempt.terminal_status = result.status, result.terminal_status
    attempt.reason, attempt.answered_at = result.reason, moves.now
    awaited = (attempt.step, attempt.phase) == (instance.current_step, _AWAITED.get(instance.status))
    if awaited and attempt.phase == Phase.RESOLVE:
        awaited = attempt.round == instance.rounds
    known = moves.entry._fate_of(attempt.target)
    if not awaited:
        _take_late(moves, attempt, result)
    elif attempt.phase in (Phase.RESOLVE, Phase.COMPENSATE) and known == Fact.SUCCEEDED:
        if result.status == Fact.SUCCEEDED:
            _merge(moves, attempt, result)  # It may bring the output that the first word of success lacked.
        _act(moves, attempt, Fact.SUCCEEDED)
    elif _merge(moves, attempt, result):
        _act(moves, attempt, result.fate)
    rulings.review(moves)


def fire(moves: Moves, timer_id: str) -> bool:
    """Say whether the timer was armed."""
    instance = moves.instance
    kind = next((kind for kind, timer in instance.timers.items() if timer.id == timer_id), None)
    if kind is None:
        return False
    if instance.paused:
        instance.timers[kind].fired = True
        return True
    del instance.timers[kind]
    moves.trigger = ("timer", timer_id)
    match instance.status, kind:
        case Status.MANUAL_INTERVENTION, _:
            pass
        case Status.RUNNING, _:
            _time_out(moves)
        case _, "deadline":
            moves.escalate("deadline_exceeded")
        case _, "budget":
            moves.escalate("resolution_budget_exhausted")
        case Status.CANCELLING, _:
            moves.cancel()
        case Status.WAITING_RESOLUTION, _:
            moves.poll_again()
        case Status.COMPENSATING, _:
            moves.compensate_again()
    return True


def _take_late(moves: Moves, attempt: Attempt, result: Result) -> None:
    instance, fate = moves.instance, result.fate
    entry = instance.entry(attempt.step)
    verdicts = instance._settlements(attempt.step) if attempt.target == Phase.EXECUTE else []
    if verdicts[-1:] == [Fact.REJECTED]:
        # `review` takes a success from the log of attempts. Its compensation will need the output.
        entry.output = entry.output or result.output
        if fate in NO_EFFECT and entry.forward == Fact.UNKNOWN:
            entry.forward = fate
    elif verdicts or instance.status == Status.MANUALLY_CLOSED:
        # After an operator's word any attempt can bring a verdict, and a call for a person is no news.
        if fate == Fact.SUCCEEDED or fate in NO_EFFECT:
            _merge(moves, attempt, result)
    elif attempt is instance.attempts_at(attempt.step, attempt.phase)[-1]:
        _merge(moves, attempt, result)


def _time_out(moves: Moves) -> None:
    moves.entry.timed_out = True
    if moves.step.cancel_mode == CancelMode.RESOLVE_ONLY:
        moves.entry.forward = Fact.UNKNOWN
        moves.open_round()
    else:
        moves.entry.forward = Fact.TIMED_OUT
        moves.cancel()


def _act(moves: Moves, attempt: Attempt, fate: Fact) -> None:
    """`fate` is what the awaited answer says of its target."""
    undoing, polled = attempt.target == Phase.COMPENSATE, attempt.phase == Phase.RESOLVE
    if polled and fate.definite:
        moves.entry.resolution = fate
    if fate == Fact.HALTED:
        moves.escalate("resolution_halted" if polled else "compensation_halted" if undoing else "step_halted")
    elif fate == Fact.UNKNOWN and polled:
        moves.poll_later(attempt)
    elif fate == Fact.UNKNOWN:
        moves.open_round()
    elif undoing and fate == Fact.SUCCEEDED:
        moves.compensate_next()
    elif undoing:
        moves.compensate_again()
    elif fate == Fact.SUCCEEDED:
        moves.succeed()
    else:
        moves.unwind()


def _merge(moves: Moves, attempt: Attempt, result: Result) -> bool:
    """Write the result into the journal, or give False if the journal contradicts it."""
    entry, fate = moves.instance.entry(attempt.step), result.fate
    undoing = attempt.target == Phase.COMPENSATE
    verdicts = (Fact.SUCCEEDED,) if undoing else (Fact.SUCCEEDED, Fact.REJECTED)
    if attempt.phase != Phase.RESOLVE or fate in verdicts:
        old = entry._fate_of(attempt.target)
        if (new := merged(old, fate, compensation=undoing)) is None:
            _conflict(moves, Conflict("cross_phase_fact", *_place(attempt), result.id, old, fate))
            return False
        if undoing:
            entry.compensation = new
        else:
            entry.forward = new
            if fate == Fact.SUCCEEDED:
                entry.output = entry.output or result.output
    # Honest answers to two cancels can differ and mean the same, so only the forward column judges them.
    if attempt.phase == Phase.CANCEL and not entry.cancel.definite:
        entry.cancel = result.status
    entry.reason = result.reason or entry.reason
    return True


def _conflict(moves: Moves, conflict: Conflict) -> None:
    moves.instance.conflicts.append(conflict)
    if moves.instance.status in _AWAITED:
        attempt = conflict.kind == "attempt_terminal"
        moves.escalate("attempt_outcome_conflict" if attempt else "cross_phase_fact_conflict")


def _attempt_of(instance: WorkflowInstance, result: Result) -> Attempt:
    identity = result.identity
    attempts = instance.attempts_at(identity.step, identity.phase)
    if identity.saga_id != instance.saga_id or identity.attempt > len(attempts):
        raise forged(identity, "answers a command that was never sent")
    if (attempt := attempts[identity.attempt - 1]).target != identity.target_phase:
        raise forged(identity, "answers another question than was asked")
    return attempt


def _place(attempt: Attempt) -> tuple[str, Phase, int]:
    return attempt.step, attempt.phase, attempt.number
