"""The SQLite store, which can also save on Django's connection."""

import sqlite3
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Executor
from contextlib import asynccontextmanager, contextmanager
from contextvars import Context
from typing import Any, TypeVar

from servicebus.contrib.django.atomic import Atomic, check_autocommit, drivers_error
from servicebus.drivers.sqlite.failures import outage_advice, result_code
from servicebus.drivers.sqlite.transaction import NOT_THE_HANDLERS
from servicebus.errors import UsageError
from servicebus.stores.sqlite import SqliteSagaStore
from servicebus.stores.sqlite.outbox import TAKE_THE_WRITE_LOCK

T = TypeVar("T")


class SqliteStore(SqliteSagaStore):
    def __init__(self, path: str, alias: str) -> None:
        super().__init__(path)
        self._alias = alias

    async def check_transactions(self) -> None:
        check_autocommit(self._alias)

    @asynccontextmanager
    async def _blocking_transaction(
        self, thread: Executor, context: Callable[[], Context]
    ) -> AsyncIterator[Any]:
        async def save(work: Callable[[sqlite3.Connection], T]) -> T:
            with self._blaming(outage_advice):
                if not await atomic.run(lambda driver: driver.in_transaction):
                    raise UsageError(
                        "The handler's transaction was ended by SQLite or by a script. Let the error that "
                        "did it leave the handler, and do not call executescript."
                    )
                return await atomic.run(work)

        async with self._turn(), Atomic(self._alias, thread) as atomic:
            with self._blaming(outage_advice):
                # Projects often relax this, and the message is acknowledged on the strength of the commit.
                connection = await atomic.begin(lambda driver: driver.execute("PRAGMA synchronous = FULL"))
                await atomic.run(lambda driver: driver.execute(TAKE_THE_WRITE_LOCK))
            with self._saving_through(save), self._blaming(lambda it: result_code(it) in NOT_THE_HANDLERS):
                yield connection
            with self._blaming(outage_advice):
                await atomic.commit(context())

    @contextmanager
    def _blaming(self, is_outage: Callable[[Exception], object]) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if is_outage(cause := drivers_error(error)):
                raise self._database.outage(cause) from error
            raise
