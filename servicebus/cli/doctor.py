"""`servicebus doctor`."""

import asyncio
from collections import Counter
from itertools import groupby
from typing import Annotated

import typer

from servicebus.cli import printing
from servicebus.cli.exits import Exit
from servicebus.cli.options import JsonOption, StoreOption, TransportOption, where_option
from servicebus.cli.printing import count, say
from servicebus.cli.target import Target
from servicebus.operations.doctor import (
    Finding,
    examine_bus,
    examine_endpoints,
    examine_shared_store,
    examine_store,
    examine_transport,
)
from servicebus.pipeline.shared_store import SharedStore


def doctor(
    bus: Annotated[
        str | None,
        typer.Argument(metavar="[MODULE:BUS]", help="Check this bus's queues, routes and sagas too."),
    ] = None,
    as_json: JsonOption = False,
    transport: TransportOption = None,
    store: StoreOption = None,
    error_queue: Annotated[
        str, where_option("--error-queue", "The poison queue, if no bus names it.")
    ] = "errors",
) -> None:
    """Check connections, topology and durability settings, and say what to change.

    It changes no message or saga. On RabbitMQ it sends a probe through the delay queues.

    Exits with 0 if all is well, 1 for a warning, 3 for an error, and 4 if a server does not answer.

    Examples:
      servicebus doctor orders:bus
      servicebus doctor --transport postgresql://localhost/shop
      servicebus doctor --transport redis://localhost --store postgresql://localhost/shop --json
    """
    target = Target(bus, transport, store)
    findings = asyncio.run(examine_bus(target.bus) if target.bus else _examine(target, error_queue))
    levels = Counter(it.level for it in findings)
    if as_json:
        printing.print_json({"errors": levels["error"], "warnings": levels["warning"], "findings": findings})
    else:
        _print(findings)
        say(f"{count(levels['error'], 'error')}, {count(levels['warning'], 'warning')}.")
    if any(it.check == "connection" for it in findings):
        raise typer.Exit(Exit.UNAVAILABLE)
    if levels["error"] or levels["warning"]:
        raise typer.Exit(Exit.CONFIGURATION if levels["error"] else Exit.FAILED)


async def _examine(target: Target, error_queue: str) -> list[Finding]:
    transport, store = target.wiring.transport, target.wiring.store
    findings = await examine_transport(transport, error_queue) + await examine_store(store, {})
    findings += await examine_shared_store(SharedStore.of(store), None)
    return findings + await examine_endpoints(transport, store, None, findings)


def _print(findings: list[Finding]) -> None:
    for subject, group in groupby(findings, lambda it: it.subject):
        say(subject)
        for it in group:
            say(f"  {it.level:<7}  {it.text}")
            if it.advice:
                say(f"           {it.advice}")
        say()
