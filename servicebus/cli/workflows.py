"""`servicebus workflows`."""

import os
import shlex
import sys
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from enum import StrEnum
from typing import Annotated, Final, TypeVar
from uuid import uuid4

import typer
from msgspec import structs

from servicebus.cli import printing
from servicebus.cli.options import Actor, Group, JsonOption, actor_or_login, grouped
from servicebus.cli.printing import say
from servicebus.cli.target import Target, with_bus
from servicebus.operations.connections import Connections
from servicebus.operations.workflows import InstanceView, Workflow
from servicebus.workflows import Status, WorkflowPage, WorkflowSummary
from servicebus.workflows.client import Signature
from servicebus.workflows.core.instance import ActionName

T = TypeVar("T")

app = typer.Typer(no_args_is_help=True, help="Read workflows, and mend those that wait for a person.")

Orchestrator = Annotated[Target, with_bus("The bus that orchestrates it.")]
Key = Annotated[str, typer.Argument(metavar="KEY", help="The instance's business key.")]
Name = Annotated[str | None, typer.Option("--type", help="The workflow's name, if the bus has several.")]
Reason = Annotated[str, typer.Option(help="Why, for the audit trail.")]
OperationId = Annotated[str | None, typer.Option(help="A repeat under the same id does nothing more.")]

_ACTIONS: Final[dict[ActionName, str]] = {
    "pause": "Hold an instance's results and timers, and send nothing new.",
    "resume": "Let a paused instance go on.",
    "retry_compensation": "Try once more to undo the step at which the plan has stopped.",
    "retry_resolution": "Ask the step's owner again what happened.",
    "close": "End an instance that waits for a person, claiming neither success nor rollback.",
}


class Settlement(StrEnum):
    SUCCEEDED = "succeeded"
    REJECTED = "rejected"


def _signature(reason: Reason, actor: Actor = None, operation_id: OperationId = None) -> Signature:
    return Signature(
        actor=actor_or_login(actor),
        reason=reason,
        operation_id=str(uuid4()) if operation_id is None else operation_id,
    )


def _aimed_signature(
    reason: Reason,
    actor: Actor = None,
    operation_id: OperationId = None,
    step: Annotated[str | None, typer.Option(help="Refuse unless the instance is at this step.")] = None,
    revision: Annotated[int | None, typer.Option(help="Refuse unless `show` would still give this.")] = None,
) -> Signature:
    by = _signature(reason, actor, operation_id)
    by["step"], by["revision"] = step, revision
    return by


Signed = Annotated[Signature, Group(_signature)]
Aimed = Annotated[Signature, Group(_aimed_signature)]


@app.command("list")
@grouped
def list_(
    target: Orchestrator,
    workflow: Name = None,
    status: Annotated[Status | None, typer.Option(help="Only this status.")] = None,
    paused: Annotated[bool, typer.Option("--paused", help="Only the paused ones.")] = False,
    limit: Annotated[int, typer.Option(min=1, max=1000, help="The size of a page.")] = 50,
    after: Annotated[str | None, typer.Option(metavar="KEY", help="Where the last page ended.")] = None,
    as_json: JsonOption = False,
) -> None:
    """List a workflow's instances by key.

    Examples:
      servicebus workflows list --bus shop:bus
      servicebus workflows list --bus shop:bus --status manual_intervention --json
    """
    page = _run(target, workflow, lambda it: it.page(status=status, paused=paused, after=after, limit=limit))
    printing.print_result(page, as_json, _print_page)


@app.command()
@grouped
def show(target: Orchestrator, key: Key, workflow: Name = None, as_json: JsonOption = False) -> None:
    """Show an instance's journal, plan and audit trail, without its payloads.

    Examples:
      servicebus workflows show A-17 --bus shop:bus
    """

    async def read(it: Workflow) -> InstanceView:
        async with aclosing(Connections([target.needed_bus("A workflow")])) as connections:
            return await it.show(key, connections)

    printing.print_result(_run(target, workflow, read), as_json, _print_instance)


@app.command()
@grouped
def settle(
    target: Orchestrator,
    key: Key,
    verdict: Annotated[
        Settlement, typer.Argument(help="Rejected promises that no effect exists or ever will.")
    ],
    by: Aimed,
    output: Annotated[str | None, typer.Option(help="What the step would have given, as JSON.")] = None,
    workflow: Name = None,
    as_json: JsonOption = False,
) -> None:
    """Say what became of the current step, and let the instance go on or unwind.

    Examples:
      servicebus workflows settle A-17 rejected --step charge --bus shop:bus --reason "The bank has none"
    """
    succeeded = verdict == Settlement.SUCCEEDED
    data = None if output is None else os.fsencode(output)

    async def work(it: Workflow) -> InstanceView:
        aimed = await _aim(it, key, by)
        doubt = None if data is None else await it.unusual_fields(key, data)
        settled = await it.settle(key, succeeded=succeeded, output=data, **aimed)
        if doubt is not None:
            printing.note(f"Warning: {doubt}")
        return settled

    _act(target, workflow, work, as_json)


def _add_action(action: ActionName, summary: str) -> None:
    name = action.replace("_", "-")
    example = f'servicebus workflows {name} A-17 --bus shop:bus --reason "Ticket 4711"'

    def at_any_time(
        target: Orchestrator, key: Key, by: Signed, workflow: Name = None, as_json: JsonOption = False
    ) -> None:
        _act(target, workflow, lambda it: it.act(key, action, **by), as_json)

    def remedy(
        target: Orchestrator, key: Key, by: Aimed, workflow: Name = None, as_json: JsonOption = False
    ) -> None:
        async def work(it: Workflow) -> InstanceView:
            return await it.act(key, action, **await _aim(it, key, by))

        _act(target, workflow, work, as_json)

    command = at_any_time if action in ("pause", "resume") else remedy
    app.command(name, help=f"{summary}\n\nExamples:\n  {example}")(grouped(command))


for _action in _ACTIONS.items():
    _add_action(*_action)


async def _aim(workflow: Workflow, key: str, by: Signature) -> Signature:
    """Name the step that the instance is at, unless the operator has named one."""
    if by.get("step") is not None:
        return by
    it, aimed = await workflow.show(key), by.copy()
    aimed["step"] = it.current_step
    last = next((each for each in reversed(it.actions) if each["step"]), None)
    # A script can have a terminal too, so it asks only if somebody else has moved the instance on.
    if it.why_stopped and last and last["step"] != it.current_step and last["actor"] != by["actor"]:
        moved = (
            f"{it.workflow} {key!r} is now at step {it.current_step}, "
            f"after a {last['action']} of step {last['step']} by {last['actor']!r}."
        )
        if not sys.stdin.isatty():
            printing.note(f"Warning: {moved} Pass --step, so that an action for another step is refused.")
        elif not printing.agreed(moved):
            raise typer.Exit(1)
    return aimed


def _run(target: Target, name: str | None, work: Callable[[Workflow], Awaitable[T]]) -> T:
    workflow = Workflow(target.needed_bus("A workflow"), name)
    return target.read_sagas(lambda _: work(workflow))


def _act(
    target: Target, name: str | None, work: Callable[[Workflow], Awaitable[InstanceView]], as_json: bool
) -> None:
    target.transport()  # Commands sent to a broker that no worker reads would be lost.
    it = _run(target, name, work)
    if as_json:
        printing.print_json(it)
    else:
        status = _status(it.status, it.paused)
        say(f"{it.workflow} {it.key!r} is {status}, at step {it.current_step}.")
    if it.actions[-1]["action"] in ("settle", "close"):
        printing.note(f"The {it.actions[-1]['action']} was for step {it.actions[-1]['step']}.")
        for each in it.under_way:
            if each.step == it.actions[-1]["step"] or it.status.terminal:
                printing.note(f"Warning: {each.warning}")


def _status(status: Status, paused: bool) -> str:
    return f"{status} (paused)" if paused else status


def _failure(it: WorkflowSummary | InstanceView) -> str | None:
    return it.failure_code if it.status in (Status.MANUAL_INTERVENTION, Status.MANUALLY_CLOSED) else None


def _print_page(page: WorkflowPage) -> None:
    if page.instances:
        printing.print_table(
            ["Key", "Version", "Status", "Step", "Failure", "Created"],
            (
                [i.key, i.version, _status(i.status, i.paused), i.current_step, _failure(i), i.created_at]
                for i in page.instances
            ),
            whole="Key",
        )
    else:
        say("No instances found.")
    if page.next is not None:
        say(f"For the next page, add --after {shlex.quote(page.next)}")


def _print_instance(it: InstanceView) -> None:
    printing.print_fields(
        {
            "Workflow": f"{it.workflow}, version {it.version}",
            "Key": it.key,
            "Status": _status(it.status, it.paused),
            "Step": it.current_step,
            "Revision": it.revision,
            "Waiting": it.waiting_for,
            "Why": it.why_stopped,
            "Failure": _failure(it),
            "Plan": None if it.plan is None else ", ".join(it.plan) or "nothing to undo",
            "Payload": it.payload,
            "Held results": it.held_results or None,
            "Created": it.created_at,
            **{f"{kind.capitalize()} timer": due_at for kind, due_at in it.timers.items()},
        }
    )
    for each in it.under_way if it.why_stopped or it.status.terminal else ():
        say(f"Warning: {each.warning}")
    failing = [structs.asdict(each) | structs.asdict(each.delivery) for each in it.failing]
    for title, entries, columns in (
        ("Not got through", failing, "step phase number state attempt next_try error_type reason"),
        ("Journal", it.journal, "step forward cancel compensation resolution reason settled output"),
        (
            "Attempts",
            it.attempts,
            "step phase number sent_at outcome terminal_status reason target_effect_id",
        ),
        ("Transitions", it.transitions, "sequence at source target trigger"),
        ("Conflicts", it.conflicts, "kind step phase attempt kept refused"),
        ("Operators' actions", it.actions, "at action step verdict actor reason"),
    ):
        if entries:
            printing.print_heading(title)
            printing.print_table(
                [column.replace("_", " ").capitalize() for column in columns.split()],
                ([entry[column] for column in columns.split()] for entry in entries),
                whole="Target effect id",
            )
