"""A store can be an outbox, to which an application writes messages in its own transaction."""

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

from servicebus.ports.store import Backlog, ITimeoutStore, TimeoutRecord


@runtime_checkable
class IOutbox(Protocol):
    """A saga store offers this port as its `outbox` attribute. Only a worker is sure to open the store."""

    @property
    def timeouts(self) -> ITimeoutStore:
        """Workers claim the committed rows from here."""

    async def prepare(self) -> None:
        """Do what the first `write` would have to. The bus calls this whenever it connects."""

    async def write(self, transaction: object, rows: Sequence[TimeoutRecord], *, blocking: bool) -> None:
        """Add the rows to what the caller passed as `transaction=`, and leave the commit to the caller.

        Raise `UsageError` if that is no open transaction, and `ConfigurationError` if `timeouts` would never
        show its commit. If `blocking`, no event loop runs this call, so it must await nothing that suspends.
        """

    async def backlog(self, endpoint: str) -> Backlog | None:
        """Count the rows with this `endpoint`, leased or not. Give None to leave the gauges out."""
