"""`servicebus sagas erase`."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

import typer

from servicebus.bus import view_of
from servicebus.cli import printing
from servicebus.cli.exits import Exit
from servicebus.cli.options import JsonOption, SagaKey, SagaType, Yes
from servicebus.cli.printing import count, note, say
from servicebus.cli.saga_calls import OwnBus
from servicebus.cli.target import existing
from servicebus.endpoint.erasing import Erased
from servicebus.errors import UnavailableError, UsageError
from servicebus.messages.identity import key_text
from servicebus.operations.definitions import Catalog, RegisteredSaga
from servicebus.operations.views import NotFoundError


def erase(
    key: SagaKey, target: OwnBus, data_type: SagaType = None, yes: Yes = False, as_json: JsonOption = False
) -> None:
    """Remove one saga's data from the stores, the archive and the poison queue. It asks first.

    Example:
      servicebus sagas erase A-17 --type Order --bus orders:bus
    """
    catalog = Catalog([target.needed_bus("This command")])
    target.transport()
    sagas = list(catalog) if data_type is None else [catalog.find(data_type)]
    for it in sagas:
        existing(it.store, "--store")
    key = key_text(key, "The saga key")
    if data_type is None or not yes:
        saga, found = asyncio.run(_only_one(sagas, key))
        if not yes and not printing.agreed(_warning(found)):
            note("Nothing was erased. Pass --yes to erase without the question.")
            raise typer.Exit(Exit.FAILED)
    else:
        saga = sagas[0]
    erased = asyncio.run(_erase(saga, key))
    if as_json:
        printing.print_json(erased)
        return
    name = f"{erased.saga} {key!r}"
    say(f"Erased {name}: {_listed(erased)}." if erased.removed else f"Found nothing to erase of {name}.")
    for sentence in erased.not_reached:
        say(sentence)


async def _only_one(sagas: list[RegisteredSaga], key: str) -> tuple[RegisteredSaga, Erased]:
    """The record may be gone, so a type has the key if anything of it is left."""
    found, erased_before = [], []
    for saga in sagas:
        async with _connected(saga):
            access = view_of(saga.bus).session().sagas
            preview = await (await access.eraser(saga.definition)).preview(key)
            if preview.removed:
                found.append((saga, preview))
            elif await saga.store.find_by_correlation_id(saga.data_type, key):
                erased_before.append((saga, preview))
    if len(found) > 1:
        names = ", ".join(saga.data_type for saga, _ in found)
        raise UsageError(f"Several sagas have the key {key!r}. Erase each with --type: {names}.")
    if not (found or erased_before):
        names = " or ".join(saga.data_type for saga in sagas) or "any saga"
        raise NotFoundError(f"Nothing of {names} has the key {key!r}. Check the key, and the bus.")
    return (found or erased_before)[0]


async def _erase(saga: RegisteredSaga, key: str) -> Erased:
    async with _connected(saga):
        return await (await view_of(saga.bus).session().sagas.eraser(saga.definition)).erase(key)


@asynccontextmanager
async def _connected(saga: RegisteredSaga) -> AsyncIterator[None]:
    async with AsyncExitStack() as stack:
        try:
            await stack.enter_async_context(saga.bus)
        except UnavailableError as error:
            raise type(error)(f"{error} Nothing was erased.") from error
        yield


def _warning(found: Erased) -> str:
    what = f"{found.saga} {found.key!r}"
    lines = [f"This erases {what} for good: {_listed(found) or 'nothing is left of it'}."]
    if "records" in found.removed:
        lines.append("If it is open, it ends here. No handler runs, and nothing is undone.")
    return " ".join(lines + found.not_reached)


def _listed(erased: Erased) -> str:
    return ", ".join(count(number, kind[:-1].replace("_", " ")) for kind, number in erased.removed.items())
