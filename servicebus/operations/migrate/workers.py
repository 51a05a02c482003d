"""Making sure that no worker of an endpoint is running."""

import asyncio
from typing import Final

from servicebus.bus import Bus
from servicebus.endpoint.migrations import PAUSED_WORKERS
from servicebus.errors import ServiceBusError
from servicebus.pipeline.shared_store import SharedStore
from servicebus.ports.contents import IMovableTransport

_SILENCE_SECONDS: Final = 5.0
"""A paused worker saves its row every two seconds."""


class WorkerWatch:
    """`store` is the bus's shared store, which must be open."""

    def __init__(self, bus: Bus, store: SharedStore | None) -> None:
        self._bus = bus
        self._store = store
        self._last_save: str | None = None

    async def start(self) -> None:
        self._last_save = await self._save()
        if self._last_save is not None:
            await asyncio.sleep(_SILENCE_SECONDS)
        await self.check()

    async def check(self) -> None:
        """Raise if a worker consumes now, or a paused one has been alive since the start."""
        name, transport = self._bus.name, self._bus.transport
        if await self._save() != self._last_save:
            raise ServiceBusError(
                f"Endpoint {name!r} has workers running, though it is paused. Stop them, and run this again."
            )
        if isinstance(transport, IMovableTransport):
            async with transport._contents() as contents:  # noqa: SLF001
                consumers = await contents.consumers(name)
            if consumers:
                raise ServiceBusError(
                    f"Endpoint {name!r} has workers running. Stop them, and run this again. "
                    "One that was killed counts until the broker has noticed."
                )

    async def _save(self) -> str | None:
        found = self._store and await self._store.rows.find_by_correlation_id(PAUSED_WORKERS, self._bus.name)
        return found.concurrency_token if found else None
