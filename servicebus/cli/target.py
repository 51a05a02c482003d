"""Which broker and store a command works on."""

import asyncio
import os
import sys
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, redirect_stdout
from functools import cached_property
from typing import Annotated, TypeVar

import typer

from servicebus.bus import Bus
from servicebus.cli.options import BusOption, Group, StoreOption, TransportOption
from servicebus.endpoint.wiring import Wiring
from servicebus.errors import ConfigurationError, UsageError
from servicebus.hosting.loading import load_bus
from servicebus.operations.definitions import Catalog, RegisteredSaga
from servicebus.operations.sagas import Sagas
from servicebus.ports.transport import ITransport
from servicebus.stores import InMemorySagaStore, SqliteSagaStore
from servicebus.transports import InMemoryTransport, SqliteTransport

T = TypeVar("T")


class Target:
    """The command line comes first, then the bus, then the environment."""

    def __init__(
        self, bus: BusOption = None, transport: TransportOption = None, store: StoreOption = None
    ) -> None:
        self._named = bus, transport, store

    @cached_property
    def bus(self) -> Bus | None:
        """This imports the user's module, so a command asks for it before it starts an event loop."""
        bus, transport, store = self._named
        # What the module prints must not land in the output of --json.
        with redirect_stdout(sys.stderr):
            return None if bus is None else load_bus(bus, transport=transport, store=store)

    @cached_property
    def wiring(self) -> Wiring:
        """Without a bus, the transport and the store are those that a bus would choose."""
        _, transport, store = self._named
        wiring = Wiring(clock=None, timeout_store=None, outbox=False)
        wiring.choose(transport, store)
        return wiring

    def transport(self) -> ITransport:
        return existing((self.bus or self.wiring).transport, "--transport")

    def needed_bus(self, why: str) -> Bus:
        if self.bus is None:
            raise UsageError(f"{why} needs the sagas' definitions. Add --bus MODULE:BUS.")
        return self.bus

    def saga_with(self, key: str, data_type: str | None) -> RegisteredSaga:
        """Find the bus's one type of saga that has the key."""
        self.transport()
        found = self.read_sagas(lambda sagas: sagas.type_with(key, data_type))
        return Catalog([self.needed_bus("This command")]).find(found)

    def read_sagas(self, read: Callable[[Sagas], Awaitable[T]]) -> T:
        """Run `read` while the stores are open."""
        stores = self.bus.saga_stores if self.bus else {"": self.wiring.store}

        async def opened() -> T:
            async with AsyncExitStack() as stack:
                for store in {id(store): store for store in stores.values()}.values():
                    existing(store, "--store")
                    if isinstance(store, AbstractAsyncContextManager):
                        await stack.enter_async_context(store)
                return await read(Sagas(stores) if self.bus else await Sagas.in_store(stores[""]))

        return asyncio.run(opened())


Where = Annotated[Target, Group(Target)]


def with_bus(help: str) -> Group:
    """Give the same options as `Where`, for a command that cannot do without a bus."""
    needed = typer.Option("--bus", metavar="MODULE:BUS", help=help)

    def make(
        bus: Annotated[str, needed], transport: TransportOption = None, store: StoreOption = None
    ) -> Target:
        return Target(bus, transport, store)

    return Group(make)


def refuse_memory(part: object, option: str) -> None:
    if isinstance(part, InMemoryTransport | InMemorySagaStore):
        raise ConfigurationError(
            f"memory:// lives inside one process, where this command cannot reach it. Pass another {option}."
        )


def existing(part: T, option: str) -> T:
    """Opening a SQLite file makes it, and an empty one would pass for "nothing has failed"."""
    refuse_memory(part, option)
    if isinstance(part, SqliteTransport | SqliteSagaStore) and not os.path.exists(part.path):
        raise ConfigurationError(
            f"There is no database at {os.path.abspath(part.path)}. "
            f"Change to the directory where the workers run, or pass {option}."
        )
    return part
