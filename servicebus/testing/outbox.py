"""The harness uses this outbox with a store that has none. Every send counts as committed."""

from collections.abc import Sequence
from functools import partial

from servicebus.ports.store import ITimeoutStore, TimeoutRecord
from servicebus.stores.outbox import aside


class CommittedOutbox:
    def __init__(self, timeouts: ITimeoutStore) -> None:
        self.timeouts = timeouts

    async def prepare(self) -> None:
        pass

    async def write(self, transaction: object, rows: Sequence[TimeoutRecord], *, blocking: bool) -> None:
        for row in rows:
            await aside(partial(self.timeouts.schedule, row), blocking)

    async def backlog(self, endpoint: str) -> None:
        return None
