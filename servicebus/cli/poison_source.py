"""How the `errors` commands reach a poison queue."""

import asyncio
import getpass
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import cached_property
from typing import Annotated, TypeVar

from servicebus.cli import options, printing
from servicebus.cli.options import where_option
from servicebus.cli.printing import count, note
from servicebus.cli.target import Target, existing
from servicebus.errors import ConfigurationError
from servicebus.operations.connections import Connections
from servicebus.operations.definitions import Catalog
from servicebus.operations.poison_queue import OnProgress, Outcome, PoisonQueue, Progress
from servicebus.operations.poison_sagas import SagaFinder
from servicebus.operations.recording import Recorder

T = TypeVar("T")

ErrorQueue = Annotated[
    str | None, where_option("--error-queue", "The poison queue. Else the bus's, else errors.")
]


class PoisonSource(Target):
    """These options say which poison queue is meant."""

    def __init__(
        self,
        bus: options.BusOption = None,
        transport: options.TransportOption = None,
        store: options.StoreOption = None,
        error_queue: ErrorQueue = None,
    ) -> None:
        super().__init__(bus, transport, store)
        self._error_queue = error_queue
        self._connections: Connections | None = None

    def needed_connections(self, why: str) -> Connections:
        """They lead to the notes on messages, which are in the bus's store. `ask` closes them."""
        if self._connections is None:
            bus = self.needed_bus(why)
            for store in bus.saga_stores.values():
                existing(store, "--store")
            self._connections = Connections([bus])
        return self._connections

    @cached_property
    def connections(self) -> Connections | None:
        if self.bus is not None:
            with suppress(ConfigurationError):
                return self.needed_connections("Reading the notes on messages")
        return None

    def take(self, call: Callable[[PoisonQueue, OnProgress, Recorder | None], Awaitable[Outcome]]) -> Outcome:
        async def recorded(parked: PoisonQueue, draw: OnProgress) -> Outcome:
            done = 0

            def report(at: Progress) -> None:
                nonlocal done
                done = at.done
                if draw:
                    draw(at)

            recorder = Recorder(self.connections, _user()) if self.connections else None
            try:
                return await call(parked, report, recorder)
            except asyncio.CancelledError:
                note(f"Stopped after taking {count(done, 'message')} from the poison queue.")
                raise
            finally:
                if recorder:
                    await recorder.end()

        return self.ask(recorded)

    def ask(self, call: Callable[[PoisonQueue, OnProgress], Awaitable[T]]) -> T:
        name = self._error_queue or (self.bus.error_queue if self.bus else "errors")
        types = self.bus.message_types if self.bus else None
        finder = SagaFinder(Catalog([self.bus]) if self.bus else ())

        def report(at: Progress) -> None:
            draw(f"{at.done:,} done; read" if at.done else "Reading", at.read, at.total)

        async def connected() -> T:
            async with self.transport().connect() as connection:
                try:
                    return await call(PoisonQueue(connection, name, types=types, finder=finder), report)
                finally:
                    if self._connections:
                        await self._connections.aclose()

        with printing.progress_bar("Reading") as draw:
            return asyncio.run(connected())


def _user() -> str | None:
    with suppress(KeyError, OSError):  # A container may run as a user that has no name.
        return getpass.getuser()
    return None
