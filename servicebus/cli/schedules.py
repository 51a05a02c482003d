"""`servicebus schedules`."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from datetime import UTC, datetime
from typing import Annotated, TypeVar

import typer

from servicebus.bus import view_of
from servicebus.cli import printing
from servicebus.cli.options import Actor, JsonOption, actor_or_login, grouped
from servicebus.cli.printing import say
from servicebus.cli.target import Target, existing, with_bus
from servicebus.operations.connections import Connections
from servicebus.operations.schedules import Schedules, ScheduleView, Sent

T = TypeVar("T")

app = typer.Typer(no_args_is_help=True, help="List, run, pause and resume schedules.")

Owner = Annotated[Target, with_bus("The bus that has the schedules.")]
Name = Annotated[str, typer.Argument(metavar="NAME", help="The schedule's name.")]
Reason = Annotated[str | None, typer.Option(help="Why, for the audit trail.")]

_OWED = {"all": "each is sent", "latest": "only the latest is sent", "none": "they are skipped"}


def _time(text: str) -> datetime:
    try:
        return datetime.fromisoformat(text.strip())
    except ValueError:
        raise typer.BadParameter(f"{text!r} is not a time. Write it like 2030-01-31T02:00:00Z.") from None


@app.command("list")
@grouped
def list_(target: Owner, as_json: JsonOption = False) -> None:
    """List the schedules, each with its last and next tick.

    Examples:
      servicebus schedules list --bus billing:bus
    """
    printing.print_result(_run(target, Schedules.list), as_json, _print_schedules)


@app.command()
@grouped
def run(
    target: Owner,
    name: Name,
    at: Annotated[
        datetime | None,
        typer.Option(parser=_time, metavar="TIME", help="Send the tick of this time, under its own id."),
    ] = None,
    reason: Reason = None,
    actor: Actor = None,
    as_json: JsonOption = False,
) -> None:
    """Send an extra tick now, even in a pause.

    Examples:
      servicebus schedules run nightly --bus billing:bus
      servicebus schedules run nightly --bus billing:bus --at 2030-01-31T01:00:00Z
    """
    target.transport()  # A tick sent to a broker that no worker reads would be lost.
    sent = _run(target, lambda it: it.run(name, actor=actor_or_login(actor), reason=reason, at=at))
    printing.print_result(sent, as_json, _print_sent)


@app.command()
@grouped
def pause(
    target: Owner, name: Name, reason: Reason = None, actor: Actor = None, as_json: JsonOption = False
) -> None:
    """Send no ticks until the schedule is resumed, through restarts and deploys.

    Examples:
      servicebus schedules pause nightly --bus billing:bus --reason "The bank is down"
    """
    paused = _run(target, lambda it: it.pause(name, actor=actor_or_login(actor), reason=reason))
    printing.print_result(paused, as_json, _print_schedule)


@app.command()
@grouped
def resume(
    target: Owner, name: Name, reason: Reason = None, actor: Actor = None, as_json: JsonOption = False
) -> None:
    """End a pause. The schedule's missed= says what becomes of the ticks that fell in it.

    Examples:
      servicebus schedules resume nightly --bus billing:bus
    """
    resumed = _run(target, lambda it: it.resume(name, actor=actor_or_login(actor), reason=reason))
    printing.print_result(resumed, as_json, _print_schedule)


def _run(target: Target, work: Callable[[Schedules], Awaitable[T]]) -> T:
    bus = target.needed_bus("A schedule")
    if (shared := view_of(bus).adapters().shared) is not None:
        existing(shared.rows, "--store")

    async def opened() -> T:
        async with aclosing(Connections([bus])) as connections:
            return await work(Schedules(bus, connections))

    return asyncio.run(opened())


def _print_schedules(schedules: list[ScheduleView]) -> None:
    if not schedules:
        say("There are no schedules.")
        return
    printing.print_table(
        ["Name", "When", "Missed", "Status", "Last tick", "Next tick"],
        ([it.name, it.when, it.missed, _status(it), it.last_tick, it.next_tick] for it in schedules),
        whole="Name",
    )
    for it in schedules:
        if it.last_error is not None:
            say(f"The last tick of {it.name!r} was parked: {it.last_error}")


def _print_schedule(it: ScheduleView) -> None:
    if it.pause is not None or it.next_tick is None:
        say(f"Schedule {it.name!r} is {_status(it)}.")
    elif it.next_tick > datetime.now(UTC):
        say(f"Schedule {it.name!r} is active. Its next tick is at {it.next_tick:%Y-%m-%dT%H:%M:%SZ}.")
    else:
        since = f"{it.next_tick:%Y-%m-%dT%H:%M:%SZ}"
        say(f"Schedule {it.name!r} is active. It has missed its ticks since {since}, and {_OWED[it.missed]}.")


def _print_sent(it: Sent) -> None:
    say(f"Sent {it.type} to {it.to!r} as {it.message_id}.")


def _status(it: ScheduleView) -> str:
    if it.pause is None:
        return it.status
    return f"paused by {it.pause.actor}" + (f" ({it.pause.reason})" if it.pause.reason else "")
