"""The `servicebus sagas` commands that run a saga's own code."""

import asyncio
import os
from typing import Annotated

import typer

from servicebus.cli import printing
from servicebus.cli.exits import Exit
from servicebus.cli.options import JsonOption, SagaKey, SagaType, Yes
from servicebus.cli.printing import count, note, say
from servicebus.cli.target import Target, with_bus
from servicebus.operations import calls
from servicebus.operations.replay import replay_stored

OwnBus = Annotated[Target, with_bus("The bus that includes the saga.")]


def signal(
    key: SagaKey,
    name: Annotated[str, typer.Argument(metavar="SIGNAL", help="The signal's name.")],
    target: OwnBus,
    payload: Annotated[str | None, typer.Argument(metavar="[PAYLOAD]", help="A JSON object.")] = None,
    data_type: SagaType = None,
    idempotency_key: Annotated[
        str | None, typer.Option(metavar="KEY", help="A repeat under the same key does nothing more.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Give a signal to an open pure saga. It is applied and saved before the command returns.

    Example:
      servicebus sagas signal R-3 approve '{"amount": 20}' --bus orders:bus
    """
    saga = target.saga_with(key, data_type)
    body = None if payload is None else os.fsencode(payload)
    outcome = asyncio.run(calls.signal(saga, key, name, body, idempotency_key=idempotency_key))
    for warning in outcome.warnings:
        note(f"Warning: {warning}")
    unchanged = "has had this signal under that idempotency key"
    _report(
        saga.data_type, key, outcome.applied, as_json, f"Gave {name} to", unchanged, repeat=outcome.repeat
    )


def cancel(
    key: SagaKey,
    target: OwnBus,
    reason: Annotated[str, typer.Option(help="Why. The saga keeps it.")],
    data_type: SagaType = None,
    as_json: JsonOption = False,
) -> None:
    """Cancel an open process or pure saga. A process's on_cancel handler runs here.

    Its timeouts end with it. Messages that it has already scheduled still leave.

    Example:
      servicebus sagas cancel R-3 --reason "Asked for twice" --bus orders:bus
    """
    saga = target.saga_with(key, data_type)
    applied = asyncio.run(calls.cancel(saga, key, reason))
    _report(saga.data_type, key, applied, as_json, "Cancelled", "had already ended")


def _report(
    saga: str, key: str, applied: bool, as_json: bool, done: str, unchanged: str, **more: object
) -> None:
    if as_json:
        printing.print_json({"saga": saga, "key": key, "applied": applied, **more})
    else:
        say(f"{done} {saga} {key!r}." if applied else f"Nothing changed: {saga} {key!r} {unchanged}.")


def replay(
    key: SagaKey, target: OwnBus, data_type: SagaType = None, yes: Yes = False, as_json: JsonOption = False
) -> None:
    """Run a saga's history through today's code, and say where it first differs. Nothing is saved or sent.

    Example:
      servicebus sagas replay A-17 --bus orders:bus
    """
    saga = target.saga_with(key, data_type)
    warning = f"This runs the handlers of {saga.data_type}, and so repeats any I/O of their own."
    if not (yes or not saga.definition.style.does_io or printing.agreed(warning)):
        note("Nothing was replayed. Pass --yes to replay without the question.")
        raise typer.Exit(Exit.FAILED)
    found = asyncio.run(replay_stored(saga, key))
    if as_json:
        printing.print_json(found)
    elif found.difference:
        say(found.difference.text)
    else:
        say(f"Today's code gives the same result over {count(found.transitions, 'transition')}.")
    if found.difference:
        raise typer.Exit(Exit.FAILED)
