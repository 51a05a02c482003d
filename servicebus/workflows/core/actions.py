"""An operator may take these actions. Each accepted action has one entry in the audit trail."""

from typing import NoReturn

from servicebus.errors import UsageError
from servicebus.workflows.core import names, plan, rulings, triggers
from servicebus.workflows.core.errors import WorkflowError
from servicebus.workflows.core.instance import Action
from servicebus.workflows.core.moves import Moves
from servicebus.workflows.core.payloads import Sealed
from servicebus.workflows.core.states import Fact, Status, merged


def check_signature(
    actor: object, reason: object, operation_id: object, step: object = None, revision: object = None
) -> None:
    if step is not None:
        names.check_text("The step", step, 128)
    if revision is not None and type(revision) is not int:
        raise UsageError(f"The revision is {revision!r:.100}. Pass the instance's `revision`.")
    names.check_text("The actor", actor, 128)
    names.check_text("The reason", reason, 512)
    names.check_text("The operation_id", operation_id, 190)


def act(
    moves: Moves,
    action: Action,
    output: Sealed | None = None,
    step: str | None = None,
    revision: int | None = None,
) -> bool:
    """Take the action, or give False if it was taken already.

    `output` goes with a verdict of success. `step` and `revision` are what the operator was looking at.
    """
    instance = moves.instance
    for done in instance.actions:
        if done.operation_id == action.operation_id:
            if _gist(done) != _gist(action):
                text = "has had that operation_id for another action. Use a new one"
                _refuse(moves, "operation_id_reused", text)
            return False
    _check_unchanged(moves, step, revision)
    moves.trigger = ("admin", action.operation_id)
    if not instance.paused:
        rulings.review(moves)
    instance.actions.append(action)
    if action.action == "resume":
        _resume(moves)
    elif instance.paused:
        _refuse(moves, "instance_paused", "is paused. Resume it first")
    elif instance.status.terminal:
        _refuse(moves, "instance_terminal", f"has ended as {instance.status}. Nothing more can be done to it")
    elif action.action == "pause":
        instance.paused = True
    elif instance.status != Status.MANUAL_INTERVENTION:
        _refuse(moves, "instance_not_manual", f"is {instance.status}, and waits for no person. Let it run")
    elif instance.failure_code == "repeat_after_settlement" and action.action != "close":
        _settle_repeat(moves, action)
    elif action.action == "retry_compensation":
        _retry_compensation(moves, action.operation_id)
    elif action.action == "retry_resolution":
        _retry_resolution(moves, action.operation_id)
    elif action.action == "settle":
        _settle(moves, action, output)
    else:
        rulings.announce_close(moves, action.operation_id)
        moves.go(Status.MANUALLY_CLOSED)
    rulings.review_repeats(moves)
    return True


def _check_unchanged(moves: Moves, step: str | None, revision: int | None) -> None:
    instance = moves.instance
    now = f"is {instance.status} at step {instance.current_step}"
    if step not in (None, instance.current_step):
        _refuse(moves, "instance_changed", f"{now}, and this action is for {step!r:.140}. Look at it again")
    if revision not in (None, instance.revision):
        _refuse(moves, "instance_changed", f"has changed since you looked, and {now}. Look at it again")


def _resume(moves: Moves) -> None:
    instance = moves.instance
    if not instance.paused:
        _refuse(moves, "instance_not_paused", "is not paused. Let it run")
    held, instance.held, instance.paused = instance.held, [], False
    overdue = [timer for timer in instance.timers.values() if timer.fired or timer.due_at <= moves.now]
    for result in held:
        triggers.apply(moves, result)
    for timer in sorted(overdue, key=lambda timer: timer.due_at):
        triggers.fire(moves, timer.id)


def _retry_compensation(moves: Moves, operation_id: str) -> None:
    if moves.instance.plan is None and moves.instance.failure_code == "effect_after_close":
        plan.adopt(moves.definition, moves.instance)
    if (left := plan.unfinished(moves.definition, moves.instance)) is None:
        _refuse(moves, "plan_not_intact", "has no plan that its journal bears out. Settle or close it")
    if left and left[0].compensation == Fact.UNKNOWN:
        way = "Ask with retry_resolution" if moves.step.external else "Look for yourself, and close it"
        _refuse(moves, "compensation_unknown", f"may have undone {left[0].step}. {way}")
    if left:
        left[0].compensation = Fact.PENDING
    moves.compensate_next(operation_id)


def _retry_resolution(moves: Moves, operation_id: str) -> None:
    entry = moves.entry
    target = entry.forward if moves.instance.direction == "forward" else entry.compensation
    if not moves.step.external or target not in (Fact.UNKNOWN, Fact.TIMED_OUT):
        _refuse(moves, "nothing_to_resolve", f"has nothing to ask about {entry.step}. Choose another action")
    moves.open_round(operation_id)


def _settle_repeat(moves: Moves, action: Action) -> None:
    """Return to the ending that the instance had, without running any step again."""
    instance = moves.instance
    ending = instance.transitions[-1].source
    confirmed = (action.action, action.verdict) == ("settle", Fact.SUCCEEDED)
    if not confirmed or ending == Status.MANUALLY_CLOSED:
        move = "Close it" if ending == Status.MANUALLY_CLOSED else "Settle it as succeeded, or close it"
        _refuse(moves, "verdict_contradicts", f"had ended as {ending}. {move}")
    rulings.announce_settlement(moves, action.operation_id, Fact.SUCCEEDED)
    if ending == Status.COMPLETED:
        instance.current_step = instance.journal[-1].step
        moves.advance()
    else:
        moves.compensate_next()


def _settle(moves: Moves, action: Action, output: Sealed | None) -> None:
    instance, entry, verdict = moves.instance, moves.entry, action.verdict
    if verdict is None or verdict not in (Fact.SUCCEEDED, Fact.REJECTED):
        _refuse(moves, "verdict_invalid", "needs a verdict. Pass Succeeded() or Rejected()")
    if instance.direction != "forward" and instance.failure_code != "unknown_after_settlement":
        _refuse(moves, "already_compensating", "is being undone. Retry its compensation, or close it")
    if instance.conflicts and instance.direction == "forward":
        _refuse(moves, "instance_has_conflicts", "has contradicting answers. Mend it by hand, and close it")
    if verdict == Fact.SUCCEEDED:
        entry.output = entry.output or output
    if entry.forward in (Fact.TIMED_OUT, Fact.UNKNOWN, Fact.HALTED):
        entry.forward = verdict
        rulings.announce_settlement(moves, action.operation_id, verdict)
    elif not entry.forward.definite or merged(entry.forward, verdict) is None:
        _refuse(moves, "verdict_contradicts", f"has {entry.step} as {entry.forward}. Agree with that")
    if verdict == Fact.SUCCEEDED and instance.direction == "forward":
        moves.succeed()
    elif verdict == Fact.SUCCEEDED and not moves.step.compensable:
        moves.escalate("effect_after_settlement")
    else:
        moves.unwind()


def _gist(action: Action) -> object:
    return action.action, action.actor, action.reason, action.verdict


def _refuse(moves: Moves, code: str, text: str) -> NoReturn:
    instance = moves.instance
    raise WorkflowError(code, f"Workflow {instance.workflow} {instance.key!r} {text}.")
