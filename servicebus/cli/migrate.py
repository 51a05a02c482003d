"""`servicebus migrate`."""

import asyncio
import os
from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from typing import Annotated

import typer

from servicebus.bus import Bus, view_of
from servicebus.cli import printing
from servicebus.cli.exits import Exit
from servicebus.cli.options import JsonOption, StoreOption, TransportOption, Yes
from servicebus.cli.printing import note, say
from servicebus.cli.target import Target, existing, refuse_memory
from servicebus.endpoint.predecessors import retired_into
from servicebus.errors import UsageError
from servicebus.operations.migrate.queues import QueueMigration, Survey
from servicebus.operations.migrate.stores import StoreMigration
from servicebus.operations.migrate.workers import WorkerWatch
from servicebus.ports.store import ISagaStore
from servicebus.ports.transport import IDatabaseTransport, ITransport
from servicebus.stores import SqliteSagaStore, store_from_url
from servicebus.transports import transport_from_url

Migration = StoreMigration | QueueMigration


def migrate(
    bus_path: Annotated[str, typer.Argument(metavar="MODULE:BUS", help="The bus, as it runs now.")],
    to_store: Annotated[str | None, typer.Option(metavar="URL", help="The new store.")] = None,
    to_transport: Annotated[str | None, typer.Option(metavar="URL", help="The new transport.")] = None,
    transport: TransportOption = None,
    store: StoreOption = None,
    yes: Yes = False,
    as_json: JsonOption = False,
) -> None:
    """Copy all that a bus has stored or queued to another store, transport or both. Stop its workers first.

    The source stays as it is. If the command is cut short, run it again.

    Example:
      servicebus migrate orders:bus --to-store postgresql://db/shop
    """
    if to_store is None and to_transport is None:
        raise UsageError("There is nowhere to migrate to. Pass --to-store URL, --to-transport URL or both.")
    new_store = None if to_store is None else store_from_url(to_store)
    new_transport = None if to_transport is None else transport_from_url(to_transport)
    refuse_memory(new_store, "--to-store")
    refuse_memory(new_transport, "--to-transport")
    source = Target(bus_path, transport, store)
    bus = source.needed_bus("This command")
    source.transport()
    if new_store is not None:
        existing(bus.store, "--store")
    elif not view_of(bus).store_is_named() and any(
        isinstance(it, IDatabaseTransport) for it in (bus.transport, new_transport)
    ):
        raise UsageError(
            f"Bus {bus.name!r} names no store, so on the new transport it would look for its sagas "
            f"elsewhere than in {bus.store!r}. Add --to-store to move them, or name that store."
        )
    targets = {"store": new_store, "transport": new_transport}

    def consent(surveys: Mapping[str, Survey]) -> None:
        for part, survey in surveys.items():
            _show(f"From {getattr(bus, part)!r} to {targets[part]!r}:", survey)
        if not (yes or printing.agreed("The source stays as it is.")):
            note("Nothing was copied.")
            raise typer.Exit(Exit.FAILED)

    surveys = asyncio.run(_migrate(bus, new_store, new_transport, consent))
    if as_json:
        printing.print_json({"endpoint": bus.name} | {part: surveys.get(part) for part in targets})
    else:
        parts = " and the ".join(f"{part} {targets[part]!r}" for part in surveys)
        say(f"Copied and verified. Give every process of {bus.name!r} the {parts}, and start them.")


async def _migrate(
    bus: Bus,
    store: ISagaStore | None,
    transport: ITransport | None,
    consent: Callable[[Mapping[str, Survey]], None],
) -> dict[str, Survey]:
    parts: dict[str, Migration] = {}
    if store is not None:
        parts["store"] = StoreMigration(bus, store)
    shared = view_of(bus).adapters().shared
    if shared and isinstance(shared.rows, SqliteSagaStore) and not os.path.exists(shared.rows.path):
        shared = None  # Opening it would make the file.
    async with AsyncExitStack() as stack:
        for it in (shared and shared.rows, store and bus.store, store):
            if isinstance(it, AbstractAsyncContextManager):
                await stack.enter_async_context(it)
        if transport is not None:
            retired = await retired_into(shared, bus.name) if shared else []
            parts["transport"] = QueueMigration(bus, transport, retired)
        workers = WorkerWatch(bus, shared)
        await workers.start()
        with printing.progress_bar("Reading"):
            surveys = {name: await part.survey() for name, part in parts.items()}
        consent(surveys)
        await workers.check()
        for name, part in parts.items():
            await _copy(name, part, sum(surveys[name].counts.values()))
        for name, part in parts.items():
            note(f"Verifying the {name}.")
            with printing.progress_bar("Verifying"):
                await part.verify()
        await workers.check()
        if isinstance(stores := parts.get("store"), StoreMigration):
            await stores.finish()
    return surveys


async def _copy(name: str, part: Migration, total: int) -> None:
    note(f"Copying the {name}.")
    done = 0
    with printing.progress_bar("Copying") as show:

        def advance(count: int) -> None:
            nonlocal done
            done += count
            show("Copying", done, total)

        await part.copy(advance)


def _show(title: str, survey: Survey) -> None:
    note(title)
    for name, count in survey.counts.items():
        note(f"{count:>11,}  {name}")
    if not survey.counts:
        note("  There is nothing to copy.")
    for sentence in survey.notes:
        note(f"  {sentence}")
