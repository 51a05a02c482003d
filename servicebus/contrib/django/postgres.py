"""The PostgreSQL store, which can also save on Django's connection."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import Executor
from contextlib import asynccontextmanager
from contextvars import Context
from dataclasses import dataclass
from typing import Any, TypeVar

import psycopg

from servicebus.contrib.django.atomic import Atomic, check_autocommit, drivers_error
from servicebus.drivers.postgres.failures import unavailable
from servicebus.drivers.postgres.lookout import cut
from servicebus.stores.postgres import PostgresSagaStore
from servicebus.stores.postgres.blame import Ending, Stage
from servicebus.stores.postgres.rows import Write
from servicebus.transports.postgres import PostgresTransport

T = TypeVar("T")


@dataclass(slots=True)
class _Open:
    atomic: Atomic
    stage: Stage = Stage.BEGINNING


class TestsTransport(PostgresTransport):
    _connects_for_each_send = True


class PostgresStore(PostgresSagaStore):
    def __init__(self, url: str, alias: str, *, is_for_tests: bool) -> None:
        super().__init__(url)
        if is_for_tests:
            # No thread then watches for commits on a connection of its own. Workers find the rows by polling.
            self._outbox.on_written = lambda transaction_id, name: None
        self._alias = alias
        self._open: dict[asyncio.Task[Any] | None, _Open] = {}

    async def check_transactions(self) -> None:
        check_autocommit(self._alias)
        await super().check_transactions()

    @asynccontextmanager
    async def _blocking_transaction(
        self, thread: Executor, context: Callable[[], Context]
    ) -> AsyncIterator[Any]:
        blame, task = self._database().transactions.blame, asyncio.current_task()
        async with Atomic(self._alias, thread) as atomic:
            self._open[task] = opened = _Open(atomic)
            try:
                connection = await self._in_time(atomic, atomic.begin())
                opened.stage = Stage.HANDLING
                yield connection
                await self._in_time(atomic, atomic.commit(context()))
            except Exception as error:
                ending = Ending.of(atomic.driver, opened.stage)
                if verdict := await blame.judge(drivers_error(error), ending):
                    raise verdict from error
                raise
            else:
                blame.forget()
            finally:
                del self._open[task]

    def _save(self, call: Write) -> Awaitable[bool]:
        if (opened := self._open.get(asyncio.current_task())) is None:
            return super()._save(call)
        return self._save_in(opened, call)

    async def _save_in(self, opened: _Open, call: Write) -> bool:
        transactions = self._database().transactions
        statement = transactions.save_statement(call)

        def save(driver: psycopg.Connection[Any]) -> bool:
            transactions.require_intact(driver, "an inner `with atomic():`")
            opened.stage = Stage.SAVING
            with transactions.saving(), psycopg.Cursor(driver) as cursor:
                [(done, _)] = cursor.execute(*statement, prepare=False).fetchall()
            opened.stage = Stage.SAVED
            return bool(done)

        return await self._in_time(opened.atomic, opened.atomic.run(save))

    async def _in_time(self, atomic: Atomic, call: asyncio.Future[T]) -> T:
        source = self._database().source
        try:
            await asyncio.wait([call], timeout=source.seconds)
            if call.done() or atomic.committed:
                return await call
        finally:
            call.cancel()
        if atomic.driver is not None:
            cut(atomic.driver)
        raise unavailable(source.server, f"no answer to Django in {source.seconds:g} s")
