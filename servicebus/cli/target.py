"""Which broker and store a command works on."""

import os
import sys
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, redirect_stdout
from typing import TypeVar

from servicebus.bus import Bus
from servicebus.endpoint.wiring import DEFAULT_URL, STORE_VARIABLE, TRANSPORT_VARIABLE
from servicebus.errors import ConfigurationError, UsageError
from servicebus.hosting.loading import load_bus
from servicebus.operations.definitions import Catalog, Known
from servicebus.operations.sagas import Sagas
from servicebus.ports.store import ISagaStore
from servicebus.ports.transport import ITransport
from servicebus.stores import InMemorySagaStore, SqliteSagaStore, store_from_url
from servicebus.transports import InMemoryTransport, SqliteTransport, transport_from_url

Part = TypeVar("Part")


class Target:
    """The command line comes first, then the bus, then the environment."""

    def __init__(self, bus: str | None, transport: str | None, store: str | None) -> None:
        # What the module prints must not land in the output of --json.
        with redirect_stdout(sys.stderr):
            self.bus = None if bus is None else load_bus(bus, transport=transport, store=store)
        self.transport_url = _url(transport, TRANSPORT_VARIABLE)
        self.store_url = _url(store, STORE_VARIABLE)

    @property
    def error_queue(self) -> str:
        return self.bus.error_queue if self.bus else "errors"

    def transport(self) -> ITransport:
        transport = self.bus.transport if self.bus else transport_from_url(self.transport_url)
        return existing(transport, "--transport")

    def needed_bus(self, why: str) -> Bus:
        if self.bus is None:
            raise UsageError(f"{why} needs the sagas' definitions. Add --bus MODULE:BUS.")
        return self.bus

    async def saga_with(self, key: str, data_type: str | None) -> Known:
        """The bus's one type of saga that has the key."""
        assert self.bus is not None
        self.transport()
        async with self.sagas() as sagas:
            first, *others = await sagas.show(key, data_type=data_type)
        if others:
            types = ", ".join(it.type for it in (first, *others))
            raise UsageError(f"Several sagas have the key {key!r}. Name the type of one: {types}.")
        return Catalog([self.bus]).find(first.type)

    @asynccontextmanager
    async def sagas(self) -> AsyncIterator[Sagas]:
        async with AsyncExitStack() as stack:

            async def opened(store: ISagaStore) -> ISagaStore:
                if isinstance(existing(store, "--store"), AbstractAsyncContextManager):
                    await stack.enter_async_context(store)  # type: ignore[arg-type]
                return store

            if self.bus is None:
                yield await Sagas.in_store(await opened(store_from_url(self.store_url)))
                return
            stores = self.bus.saga_stores
            for store in {id(store): store for store in stores.values()}.values():
                await opened(store)
            yield Sagas(stores)


def refuse_memory(part: object, option: str) -> None:
    if isinstance(part, InMemoryTransport | InMemorySagaStore):
        raise ConfigurationError(
            f"memory:// lives inside one process, where this command cannot reach it. Pass another {option}."
        )


def _url(given: str | None, variable: str) -> str:
    # An empty option is an unset shell variable, and must not quietly mean another database.
    return given if given is not None else os.environ.get(variable) or DEFAULT_URL


def existing(part: Part, option: str) -> Part:
    """Opening a SQLite file makes it, and an empty one would pass for "nothing has failed"."""
    refuse_memory(part, option)
    if isinstance(part, SqliteTransport | SqliteSagaStore) and not os.path.exists(part.path):
        raise ConfigurationError(
            f"There is no database at {os.path.abspath(part.path)}. "
            f"Change to the directory where the workers run, or pass {option}."
        )
    return part
