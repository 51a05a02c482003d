"""The SQLite, PostgreSQL and Redis transports can read every message where it lies, and pack it alike."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Collection, Sequence

from servicebus.messages.envelope import Envelope
from servicebus.ports.contents import Queued
from servicebus.transports.packing import pack_fields, unpack_fields

WINDOW = 50_000
"""Where no index has all of a queue's messages in order, one pass over it finds this many of their ids."""


class PackedContents(ABC):
    keeps_order = True

    @abstractmethod
    def read(self, queue: str, types: Collection[str] = ()) -> AsyncGenerator[Queued, None]: ...

    def read_back(self, queue: str, *, parked: bool) -> AsyncGenerator[Queued, None]:
        return self.read(queue)

    async def unread(self, queues: Sequence[str]) -> list[str]:
        return []

    def as_kept(self, envelope: Envelope) -> Envelope:
        return unpack_fields(pack_fields(envelope), envelope.body)
