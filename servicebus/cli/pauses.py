"""`servicebus pause` and `servicebus resume`."""

import asyncio
from typing import Annotated, Literal

import typer

from servicebus.bus import view_of
from servicebus.cli import printing
from servicebus.cli.options import Actor, JsonOption, actor_or_login, grouped
from servicebus.cli.printing import say
from servicebus.cli.target import Target, with_bus
from servicebus.operations.pauses import PauseView, pauses_of

OwnBus = Annotated[Target, with_bus("The bus of the endpoint.")]
Type = Annotated[
    str | None, typer.Option("--type", metavar="TYPE", help="Only messages with this wire name.")
]
Handler = Annotated[str | None, typer.Option(metavar="NAME", help="Only this handler.")]
Reason = Annotated[str, typer.Option(help="Why. The workers log it, and their health checks show it.")]


@grouped
def pause(
    target: OwnBus,
    type_name: Type = None,
    handler: Handler = None,
    reason: Reason = "",
    actor: Actor = None,
    as_json: JsonOption = False,
) -> None:
    """Hold back an endpoint's messages, or those of one type or handler. It outlives a restart.

    Examples:
      servicebus pause --bus orders:bus --reason "Moving the database"
      servicebus pause --bus orders:bus --handler Order.placed
    """
    _change("pause", target, type_name, handler, reason, actor, as_json)


@grouped
def resume(
    target: OwnBus,
    type_name: Type = None,
    handler: Handler = None,
    reason: Reason = "",
    actor: Actor = None,
    as_json: JsonOption = False,
) -> None:
    """End the pause of an endpoint, a type or a handler. The messages that waited are then handled.

    Example:
      servicebus resume --bus orders:bus --handler Order.placed
    """
    _change("resume", target, type_name, handler, reason, actor, as_json)


def _change(
    action: Literal["pause", "resume"],
    target: Target,
    type_name: str | None,
    handler: str | None,
    reason: str,
    actor: str | None,
    as_json: bool,
) -> None:
    target.transport()
    bus, who = target.needed_bus("This command"), actor_or_login(actor)

    async def change() -> tuple[bool, list[PauseView]]:
        async with bus:
            call = bus.pause if action == "pause" else bus.resume
            changed = await call(type_name, handler=handler, actor=who, reason=reason)
            store = view_of(bus).session().adapters.shared
            assert store is not None
            return changed, await pauses_of(store, bus.name)

    changed, pauses = asyncio.run(change())
    if as_json:
        printing.print_json({"changed": changed, "pauses": pauses})
        return
    was = "already" if action == "pause" else "not"
    say(
        f"{action.capitalize()}d. Workers follow within two seconds." if changed else f"That is {was} paused."
    )
    for it in pauses:
        say(it.text)
    if not pauses:
        say(f"Nothing is paused on {bus.name!r}.")
