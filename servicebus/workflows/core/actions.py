"""An operator may take these actions. Each accepted action has one entry in the audit trail."""

from typing import NoReturn

from servicebus.workflows.core import names, plan, triggers
from servicebus.workflows.core.errors import WorkflowError
from servicebus.workflows.core.instance import Action
from servicebus.workflows.core.moves import Moves
from servicebus.workflows.core.payloads import Sealed
from servicebus.workflows.core.states import Fact, Status, merged


def check_signature(actor: object, reason: object, operation_id: object) -> None:
    names.check_text("The actor", actor, 128)
    names.check_text("The reason", reason, 512)
    names.check_text("The operation_id", operation_id, 190)


def act(moves: Moves, action: Action, output: Sealed | None = None) -> bool:
    """Take the action, or give False if it was taken already. `output` goes with a verdict of success."""
    instance = moves.instance
    for done in instance.actions:
        if done.operation_id == action.operation_id:
            if _gist(done) != _gist(action):
                text = "has had that operation_id for another action. Use a new one"
                _refuse(moves, "operation_id_reused", text)
            return False
    instance.actions.append(action)
    moves.trigger = ("admin", action.operation_id)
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
    elif action.action == "retry_compensation":
        _retry_compensation(moves, action.operation_id)
    elif action.action == "retry_resolution":
        _retry_resolution(moves, action.operation_id)
    elif action.action == "settle":
        _settle(moves, action.verdict, output)
    else:
        moves.go(Status.MANUALLY_CLOSED)
    return True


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


def _settle(moves: Moves, verdict: Fact | None, output: Sealed | None) -> None:
    instance, entry = moves.instance, moves.entry
    if verdict is None or verdict not in (Fact.SUCCEEDED, Fact.REJECTED):
        _refuse(moves, "verdict_invalid", "needs a verdict. Pass Succeeded() or Rejected()")
    if instance.direction != "forward":
        _refuse(moves, "already_compensating", "is being undone. Retry its compensation, or close it")
    if instance.conflicts:
        _refuse(moves, "instance_has_conflicts", "has contradicting answers. Mend it by hand, and close it")
    if entry.forward in (Fact.TIMED_OUT, Fact.UNKNOWN, Fact.HALTED):
        entry.forward = verdict
    elif not entry.forward.definite or merged(entry.forward, verdict) is None:
        _refuse(moves, "verdict_contradicts", f"has {entry.step} as {entry.forward}. Agree with that")
    if verdict == Fact.SUCCEEDED:
        entry.output = entry.output or output
        moves.succeed()
    else:
        moves.unwind()


def _gist(action: Action) -> object:
    return action.action, action.actor, action.reason, action.verdict


def _refuse(moves: Moves, code: str, text: str) -> NoReturn:
    instance = moves.instance
    raise WorkflowError(code, f"Workflow {instance.workflow} {instance.key!r} {text}.")
