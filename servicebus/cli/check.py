"""`servicebus check`."""

import asyncio
from typing import Annotated

import typer

from servicebus.cli import printing
from servicebus.cli.exits import Exit
from servicebus.cli.options import JsonOption, StoreOption, TransportOption
from servicebus.cli.printing import count, say
from servicebus.cli.target import Target, refuse_memory
from servicebus.operations.check import DeployReport, check_with_progress


def check(
    bus: Annotated[str, typer.Argument(metavar="MODULE:BUS", help="The code that you mean to deploy.")],
    everything: Annotated[bool, typer.Option("--all", help="Read everything, and not a sample.")] = False,
    strict: Annotated[bool, typer.Option("--strict", help="Fail on a warning too.")] = False,
    as_json: JsonOption = False,
    transport: TransportOption = None,
    store: StoreOption = None,
) -> None:
    """Before a deploy, find the running sagas, timers and messages that this code would break.

    It changes nothing. Exits with 1 for a break, and 4 if a server does not answer.

    Examples:
      servicebus check orders:bus
      servicebus check orders:bus --all --json
    """
    loaded = Target(bus, transport, store).needed_bus("A check")
    refuse_memory(loaded.transport, "--transport")
    for it in loaded.saga_stores.values():
        refuse_memory(it, "--store")
    with printing.progress_bar("Checking") as progress:
        report = asyncio.run(check_with_progress(loaded, everything, progress))
    printing.print_result(report, as_json, _print)
    if report.breaks or (strict and report.warnings):
        raise typer.Exit(Exit.FAILED)


def _print(report: DeployReport) -> None:
    for level, findings in (("break", report.breaks), ("warning", report.warnings), ("note", report.notes)):
        for it in findings:
            example = "" if it.example is None else f", such as {it.example!r}"
            say(f"{level:<7}  {it.subject}" + (f": {it.count:,}{example}" if it.count else ""))
            say(f"         {it.text}")
            say(f"         {it.remedy}")
            say()
    for reading in report.read:
        say(f"Read the {reading.what}: {'all' if reading.complete else 'a sample of'} {reading.count:,}.")
    if report.sampled:
        say("The counts are mostly those of a sample. Add --all to read everything.")
    say(f"{count(len(report.breaks), 'break')}, {count(len(report.warnings), 'warning')}.")
