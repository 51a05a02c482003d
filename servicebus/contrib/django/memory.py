"""In tests the sagas are in memory. The outbox and the handlers' transactions are still Django's."""

from collections.abc import AsyncIterator, Callable
from concurrent.futures import Executor
from contextlib import asynccontextmanager
from contextvars import Context
from pathlib import Path
from typing import Any

from servicebus.contrib.django.atomic import Atomic
from servicebus.ports.outbox import IOutbox
from servicebus.stores.memory import InMemorySagaStore, InMemoryTimeoutStore
from servicebus.stores.outbox import Sql, wrong_database
from servicebus.stores.sqlite.outbox import SqliteOutbox


class MemoryStore(InMemorySagaStore):
    def __init__(self, alias: str, outbox: IOutbox) -> None:
        super().__init__()
        self.outbox = outbox
        self._alias = alias

    @asynccontextmanager
    async def _blocking_transaction(
        self, thread: Executor, context: Callable[[], Context]
    ) -> AsyncIterator[Any]:
        async with Atomic(self._alias, thread) as atomic:
            yield await atomic.begin()
            await atomic.commit(context())


class MemoryOutbox(SqliteOutbox):
    """It is in a SQLite database that only Django's connection can reach, as its test runner makes one."""

    def __init__(self, alias: str) -> None:
        self.timeouts = InMemoryTimeoutStore()
        self._path = Path(":memory:")
        self._alias = alias

    async def backlog(self, endpoint: str) -> None:
        return None

    async def _check_place(self, transaction: object, sql: Sql) -> None:
        if (theirs := getattr(transaction, "alias", None)) != self._alias:
            raise wrong_database(f"Django's database {theirs!r}", f"its database {self._alias!r}")
