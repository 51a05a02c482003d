"""The shipped transports let `servicebus migrate` read all that a queue has, and add copies of it."""

import time
from collections.abc import AsyncGenerator, Collection, Sequence
from contextlib import AbstractAsyncContextManager
from datetime import timedelta
from typing import NamedTuple, Protocol, runtime_checkable

from servicebus.errors import ConfigurationError
from servicebus.messages.envelope import Envelope
from servicebus.ports.transport import ITransport


class Queued(NamedTuple):
    envelope: Envelope
    published: bool
    due: float = 0
    """A delayed message is due at this `time.time()`, or a little before. The others have 0."""

    @property
    def delay(self) -> timedelta | None:
        left = self.due - time.time()
        return timedelta(seconds=left) if left > 0 else None


def due_in(milliseconds: float) -> float:
    """Give `Queued.due` for a wait that a server has measured on its own clock."""
    return time.time() + milliseconds / 1000 if milliseconds > 0 else 0


class IContents(Protocol):
    """A missing queue counts as empty. Only `declare` and `append` make anything."""

    @property
    def keeps_order(self) -> bool:
        """This says whether a queue is read in the same order even after a reader was killed."""

    async def identity(self) -> object:
        """Tell this broker from all others, whatever address led to it, or give None."""

    async def consumers(self, queue: str) -> int | None:
        """Count those that are alive. It gives None if the queue is missing."""

    async def subscriptions(self, queue: str) -> set[str] | None:
        """It gives None if the broker cannot tell."""

    async def unread(self, queues: Sequence[str]) -> list[str]:
        """Say in sentences what `read` leaves out, and what it leaves changed."""

    def read(self, queue: str, types: Collection[str] = ()) -> AsyncGenerator[Queued, None]:
        """Give the waiting, held and delayed messages, oldest first. The queue subscribes to `types`."""

    def read_back(self, queue: str, *, parked: bool) -> AsyncGenerator[Queued, None]:
        """Give what `append` has added, delayed or not, without making any of it look redelivered.

        Whatever else the queue has is given too, or raises `UsageError`.
        """

    def as_kept(self, envelope: Envelope) -> Envelope:
        """Give what would be read back of this message, or raise `MessageRefusedError`."""

    async def declare(self, queue: str, *, types: Collection[str] = (), parked: bool = False) -> None: ...

    async def append(self, queue: str, messages: Sequence[Queued], *, parked: bool) -> None:
        """Add them in order and for good. If this process is killed, all or none are added."""


@runtime_checkable
class IMovableTransport(Protocol):
    def _contents(self) -> AbstractAsyncContextManager[IContents]: ...


def contents_of(transport: ITransport) -> AbstractAsyncContextManager[IContents]:
    if not isinstance(transport, IMovableTransport):
        raise ConfigurationError(
            f"Queues cannot be copied to or from a {type(transport).__name__}. "
            "Use SQLite, PostgreSQL, Redis or RabbitMQ on both sides."
        )
    return transport._contents()
