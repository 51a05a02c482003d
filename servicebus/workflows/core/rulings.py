"""An operator's settlement or close is sent to the gates, and their answers are held against it.

- A notice is logged as a cancel or a poll that has the action's id and belongs to no round. So the record has
  no field that the first release would refuse, and a gate of that release still fences an execute.
- An operator who rejects a step whose owner has never answered cannot know that its execute will not run. The
  gate is then only fenced, and says whether it had begun.
- `review` judges the record, not the input. So it also finds what a worker of the first release took in.
"""

from servicebus.workflows.core import plan
from servicebus.workflows.core.gate import CLOSED, SETTLED
from servicebus.workflows.core.instance import Attempt, JournalEntry, WorkflowInstance
from servicebus.workflows.core.moves import Moves
from servicebus.workflows.core.states import NO_EFFECT, Fact, Phase, Status


def announce_settlement(moves: Moves, operation_id: str, verdict: Fact) -> None:
    step = moves.instance.current_step
    heard = any(it.step == step and it.outcome is not None for it in moves.instance.attempts)
    if verdict == Fact.SUCCEEDED:
        moves.notify(step, Phase.RESOLVE, Phase.EXECUTE, operation_id, "succeeded")
    elif heard:
        moves.notify(step, Phase.RESOLVE, Phase.EXECUTE, operation_id, "rejected")
    else:
        moves.notify(step, Phase.CANCEL, Phase.EXECUTE, operation_id, "fence")


def announce_close(moves: Moves, operation_id: str) -> None:
    instance = moves.instance
    for entry in reversed(instance.journal):
        if instance.attempts_at(entry.step, Phase.EXECUTE) and not entry.forward.definite:
            moves.notify(entry.step, Phase.RESOLVE, Phase.EXECUTE, operation_id, "fence")
        elif instance.attempts_at(entry.step, Phase.COMPENSATE) and entry.compensation != Fact.SUCCEEDED:
            moves.notify(entry.step, Phase.RESOLVE, Phase.COMPENSATE, operation_id, "fence")


def review(moves: Moves) -> None:
    """Call a person if the answers so far belie an operator's word, even if the instance has ended."""
    instance = moves.instance
    # The first release called a person for a late effect under this code, and that person has closed it.
    dealt_with = (instance.status, instance.failure_code) == (
        Status.MANUALLY_CLOSED,
        "cross_phase_fact_conflict",
    )
    if not instance.actions:
        return
    disputed = {it.step for it in instance.conflicts}
    for entry in instance.journal:
        if instance._settlements(entry.step)[-1:] == [Fact.REJECTED] and not (
            dealt_with and entry.step in disputed
        ):
            _review_rejection(moves, entry)
    if instance.status == Status.COMPLETED and instance._has_belied_success():
        moves.escalate("cross_phase_fact_conflict")
    if instance.status == Status.MANUALLY_CLOSED:
        _review_close(moves)
    review_repeats(moves)


def review_repeats(moves: Moves) -> None:
    """Call a person if a handler carried out a step that an operator may have carried out by hand.

    The later steps are sound either way, so the call waits until the instance has ended.
    """
    instance = moves.instance
    if not instance.status.terminal:
        return
    if instance.failure_code == "repeat_after_settlement" and instance.status == Status.MANUALLY_CLOSED:
        return  # A person has been called for this, and has closed it.
    successes = {it.operation_id for it in instance.actions if it.verdict == Fact.SUCCEEDED}
    settled = [it.step for it in instance.attempts if it.recovery_operation_id in successes]
    for it in instance.attempts:
        ran = (it.phase, it.outcome) == (Phase.EXECUTE, Fact.SUCCEEDED) and it.reason not in (SETTLED, CLOSED)
        # A second settlement of the step is a person's answer to this call.
        if ran and settled.count(it.step) == 1:
            instance.current_step = it.step
            moves.escalate("repeat_after_settlement")
            return


def could_still_run(it: WorkflowInstance) -> list[Attempt]:
    """Give the executes and compensations that have no answer, and that no other answer has ruled out."""

    def is_ruled_out(command: Attempt) -> bool:
        about = [each for each in it.attempts if (each.step, each.target) == (command.step, command.phase)]
        if any(each.is_notice and each.outcome is not None for each in about):
            return True
        if command.phase == Phase.COMPENSATE:
            return it.entry(command.step).compensation == Fact.SUCCEEDED
        return any(each._fate is not None and each._fate.definite for each in about)

    unanswered = (each for each in it.attempts if each.outcome is None and each.phase == each.target)
    return [each for each in unanswered if not is_ruled_out(each)]


def _review_rejection(moves: Moves, entry: JournalEntry) -> None:
    instance = moves.instance
    asked = [it for it in instance.attempts if (it.step, it.target) == (entry.step, Phase.EXECUTE)]
    said = {it._fate for it in asked}
    if Fact.SUCCEEDED in said:
        before = entry.forward, instance.plan
        entry.forward = Fact.SUCCEEDED
        plan.adopt(moves.definition, instance)
        if before != (entry.forward, instance.plan):
            instance.current_step = entry.step
            moves.escalate("effect_after_settlement")
    elif entry.forward == Fact.REJECTED and not said & NO_EFFECT and _fence_came_late(asked):
        entry.forward, instance.current_step = Fact.UNKNOWN, entry.step
        moves.escalate("unknown_after_settlement")


def _fence_came_late(asked: list[Attempt]) -> bool:
    notices = [it for it in asked if it.is_notice]
    return bool(notices) and notices[-1].phase == Phase.CANCEL and notices[-1].outcome is not None


def _review_close(moves: Moves) -> None:
    instance = moves.instance
    for it in instance.attempts:
        fenced = it.recovery_operation_id == instance.actions[-1].operation_id
        if fenced and instance.entry(it.step)._fate_of(it.target) == Fact.SUCCEEDED:
            instance.current_step = it.step
            moves.escalate("effect_after_close")
