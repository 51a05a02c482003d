"""What a workflow's record means, in words that are true now. The page and the CLI both show these."""

from typing import Any, Final

import msgspec

from servicebus.workflows import Fact, Phase, Status, WorkflowDefinition, WorkflowInstance
from servicebus.workflows.core.instance import JournalEntry

_IN_DOUBT: Final = {
    "deadline_exceeded": "The workflow's deadline passed.",
    "resolution_halted": "The handler that asks what became of it halted.",
    "resolution_budget_exhausted": "Time ran out before its outcome was known.",
    "resolve_attempts_exhausted": "No poll found out its outcome.",
    "cancel_attempts_exhausted": "No attempt to cancel it was confirmed.",
    "compensation_halted": "The handler that undoes it halted.",
    "compensation_attempts_exhausted": "No attempt to undo it succeeded.",
    "unknown_not_allowed": "It is a local step, yet its outcome is unknown.",
    "unknown_after_settlement": "It was settled as rejected, but had begun, and may have taken effect.",
}
"""A late answer can outdate these reasons."""
_REASONS: Final = _IN_DOUBT | {
    "step_halted": "Its handler halted, and asks for a person to look.",
    "repeat_after_settlement": (
        "Its handler reported a success after it was settled as succeeded. If it was also done by hand, "
        "it was done twice: undo one by hand. Then settle it as succeeded again, or close it."
    ),
    "attempt_outcome_conflict": "One attempt gave two answers that contradict each other.",
    "cross_phase_fact_conflict": "Its answers contradict each other, or an operator's settlement.",
}
_TASKS: Final = {
    Status.RUNNING: "to execute {}",
    Status.CANCELLING: "to cancel {}, which timed out",
    Status.WAITING_RESOLUTION: "to find out what became of {}",
    Status.COMPENSATING: "to undo {}",
}


def owner_of(definition: WorkflowDefinition | None, step: str) -> str:
    declared = definition and definition.step(step)
    return declared.owner if declared else "its owner"


def waiting_for(it: WorkflowInstance, definition: WorkflowDefinition | None) -> str | None:
    step = it.current_step
    if it.status.terminal:
        return None
    if it.paused:
        return "It is paused, and waits for a person to resume it."
    if it.status == Status.MANUAL_INTERVENTION:
        return f"It waits for a person to decide about step {step}."
    what = f"step {step}"
    if it.status == Status.WAITING_RESOLUTION and it.direction == "compensating":
        what = f"the undoing of {what}"
    if "poll" in it.timers:
        return f"It waits to ask {owner_of(definition, step)} again what became of {what}."
    return f"It waits for {owner_of(definition, step)} {_TASKS[it.status].format(what)}."


def why_stopped(it: WorkflowInstance, definition: WorkflowDefinition | None) -> str | None:
    """Say why a person is needed at the current step."""
    if it.status != Status.MANUAL_INTERVENTION:
        return None
    code, entry = it.failure_code or "", it.entry(it.current_step)
    undoing = bool(it.attempts_at(entry.step, Phase.COMPENSATE))
    if code in ("effect_after_settlement", "effect_after_close"):
        when = "the workflow was closed" if code == "effect_after_close" else "it was settled as rejected"
        if undoing:
            return f"It was undone after {when}. Check that nobody has also undone it by hand."
        declared = definition and definition.step(entry.step)
        can = "cannot be undone" if declared and not declared.compensable else "has not been undone"
        return f"Word has come that it took effect, after {when}. It {can}."
    if code in _IN_DOUBT and undoing and entry.compensation == Fact.SUCCEEDED:
        return "A late answer says that it has been undone. Retry the compensation to go on with the plan."
    if code in _IN_DOUBT and not undoing and entry.forward.definite:
        if entry.forward == Fact.HALTED:
            return _REASONS["step_halted"]
        verdict = "succeeded" if entry.forward == Fact.SUCCEEDED else "rejected"
        effect = "took effect" if entry.forward == Fact.SUCCEEDED else "had no effect"
        return f"A late answer says that it {effect}. Settle it as {verdict} to go on."
    if code == "compensation_halted" and entry.reason == "compensation_contract_violation":
        return "Its gate knew of no success, so no handler ran to undo it."
    if code == "compensation_halted" and entry.reason == "operator.closed":
        return "An earlier close has fenced its compensation, so no handler ran to undo it."
    return _REASONS.get(code, "Its journal bears out no plan for undoing it.")


def step_facts(it: WorkflowInstance, entry: JournalEntry) -> dict[str, Any]:
    """Give the journal's entry, in which nothing is pending unless the instance is at work on it."""
    facts, closed = msgspec.structs.asdict(entry), it.status == Status.MANUALLY_CLOSED
    for column, phase in (("forward", Phase.EXECUTE), ("compensation", Phase.COMPENSATE)):
        sent = it.attempts_at(entry.step, phase)
        if facts[column] == Fact.PENDING and (closed or (phase == Phase.EXECUTE and not sent)):
            facts[column] = Fact.UNKNOWN if sent else Fact.NONE
    polling = (it.status, it.current_step) == (Status.WAITING_RESOLUTION, entry.step)
    if entry.resolution == Fact.PENDING and not polling:
        in_doubt = {Fact.UNKNOWN, Fact.TIMED_OUT} & {entry.forward, entry.compensation}
        facts["resolution"] = Fact.UNKNOWN if in_doubt else Fact.NONE
    if entry.cancel == Fact.RESOLUTION_PENDING and not (polling and it.direction == "forward"):
        facts["cancel"] = Fact.NONE if entry.forward.definite else Fact.UNKNOWN
    settled = [each for each in it.actions if each.verdict and it.step_of(each) == entry.step]
    return facts | {"settled": settled[-1].verdict if settled else None}
