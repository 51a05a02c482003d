"""After a commit, a sender tells other connections' consumers to look. Without that, they find it by polling.

A `NOTIFY` takes a lock across the whole server until its commit has reached the disk. So it has a transaction
of its own, which does not wait for the disk, and one speaks for all the sends of some milliseconds.
"""

import asyncio
import contextvars
import secrets
from collections.abc import Collection
from contextlib import suppress
from typing import Final

import msgspec

from servicebus.errors import ServiceBusError
from servicebus.transports.postgres.tables import Tables

CHANNEL: Final = "servicebus"

_RING: Final = f"SELECT pg_notify('{CHANNEL}', %s), set_config('synchronous_commit', 'off', true)"
QUIET_SECONDS: Final = 0.01
_LONGEST_TEXT: Final = 7000


class Ring(msgspec.Struct, array_like=True):
    sender: str
    queues: list[str] | None
    """None means any queue."""


def write_ring(sender: str, queues: Collection[str] | None) -> str:
    text = msgspec.json.encode(Ring(sender, None if queues is None else list(queues)))
    return text.decode() if len(text) <= _LONGEST_TEXT else write_ring(sender, None)


def read_ring(text: str) -> Ring:
    """Any other program may notify the channel too, and whatever it says means any queue."""
    try:
        return msgspec.json.decode(text, type=Ring)
    except msgspec.DecodeError:
        return Ring("", None)


class Bell:
    def __init__(self, tables: Tables) -> None:
        self.name = secrets.token_hex(8)
        self._tables = tables
        self._queues: set[str] = set()
        self._for_any = False
        self._closing = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    def ring(self, queues: Collection[str] | None) -> None:
        self._for_any = self._for_any or queues is None
        self._queues.update(queues or ())
        if self._task is None:
            self._task = asyncio.create_task(self._ring_until_quiet(), context=contextvars.Context())

    async def aclose(self) -> None:
        self._closing.set()
        if self._task is not None:
            await self._task

    async def _ring_until_quiet(self) -> None:
        try:
            while self._queues or self._for_any:
                text = write_ring(self.name, None if self._for_any else self._queues)
                self._queues, self._for_any = set(), False
                with suppress(ServiceBusError):
                    await self._tables.run(_RING, [text])
                with suppress(TimeoutError):
                    async with asyncio.timeout(QUIET_SECONDS):
                        await self._closing.wait()
        finally:
            self._task = None
