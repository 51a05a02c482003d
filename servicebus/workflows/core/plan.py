"""The plan says what must be undone. It is worked out from the journal alone."""

from collections.abc import Sequence

from servicebus.workflows.core import names
from servicebus.workflows.core.definition import WorkflowDefinition
from servicebus.workflows.core.instance import JournalEntry, Plan, WorkflowInstance
from servicebus.workflows.core.states import Fact, FailureCode


def freeze(definition: WorkflowDefinition, journal: Sequence[JournalEntry]) -> Plan | FailureCode:
    """Give the plan, or the code of the reason why there can be none."""
    forward = {entry.step: entry.forward for entry in journal}
    declared = {step.name for step in definition.steps}
    if forward.keys() - declared:
        return "plan_unknown_step"
    if len(forward) < len(journal):
        return "plan_duplicate_step"
    if declared - forward.keys():
        return "plan_missing_step"
    if {Fact.UNKNOWN, Fact.TIMED_OUT, Fact.HALTED} & set(forward.values()):
        return "plan_unsettled_step"
    done = [step for step in reversed(definition.steps) if forward[step.name] == Fact.SUCCEEDED]
    if not all(step.compensable for step in done):
        return "plan_contains_succeeded_pivot"
    numbered = (it for number, step in enumerate(done, 1) for it in (step.name, number))
    return Plan([step.name for step in done], names.digest(definition.digest, len(done), *numbered))


def adopt(definition: WorkflowDefinition, instance: WorkflowInstance) -> FailureCode | None:
    """Give the instance the plan that its journal bears out, or give the reason why there is none."""
    if isinstance(frozen := freeze(definition, instance.journal), str):
        return frozen
    instance.plan, instance.direction = frozen, "compensating"
    for entry in map(instance.entry, frozen.steps):
        if entry.compensation == Fact.NONE:
            entry.compensation = Fact.PENDING
    return None


def unfinished(definition: WorkflowDefinition, instance: WorkflowInstance) -> list[JournalEntry] | None:
    """Give the entries still to be undone, or None unless the journal still gives the frozen plan."""
    if instance.plan is None or freeze(definition, instance.journal) != instance.plan:
        return None
    members = [instance.entry(step) for step in instance.plan.steps]
    # A step that took effect against a settlement has joined at the front, when the rest may have begun.
    joined = [members.pop(0)] if members and Fact.REJECTED in instance._settlements(members[0].step) else []
    while members and members[0].compensation == Fact.SUCCEEDED:
        del members[0]
    if any(entry.compensation != Fact.PENDING for entry in members[1:]):
        return None
    return [entry for entry in joined if entry.compensation != Fact.SUCCEEDED] + members
