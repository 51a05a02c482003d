"""A handler's own statements share a transaction with its save."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from typing import Any, Final

import psycopg
from psycopg import AsyncConnection
from psycopg.pq import TransactionStatus

from servicebus.drivers.postgres.failures import LOST_A_RACE, conflict, is_held
from servicebus.drivers.postgres.location import Location
from servicebus.drivers.postgres.lookout import backend_of_transaction
from servicebus.drivers.postgres.parts import DURABLY
from servicebus.drivers.postgres.poolers import set_for_transaction
from servicebus.drivers.postgres.pools import ConnectionSource
from servicebus.drivers.postgres.statements import fetch
from servicebus.errors import ConfigurationError, UsageError
from servicebus.stores.postgres.blame import Blame, Ending, Stage
from servicebus.stores.postgres.rows import Write

# From the save on, the saga's row is locked, and a frozen worker must not keep it so.
_SAVE: Final = (
    "SELECT servicebus_write(%s::jsonb), set_config('idle_in_transaction_session_timeout', %s, true)"
)
_KEPT_FOR_THE_STORE: Final = 3
"""The store keeps two connections for its own statements, and one for the lookout."""


def at_once(connections: int) -> int:
    """Say how many handlers may have a transaction open, with a pool of this size."""
    return connections - min(_KEPT_FOR_THE_STORE, (connections + 1) // 2)


class Transactions:
    def __init__(self, source: ConnectionSource, location: Location) -> None:
        self._source = source
        self._location = location
        self.blame = Blame(source, location)
        self._limit = at_once(source.size)
        self._turns = asyncio.Semaphore(self._limit)
        # By task, since a context variable would be inherited by the tasks that a handler starts.
        self._open: dict[asyncio.Task[Any] | None, AsyncConnection[Any]] = {}
        self._stages: dict[AsyncConnection[Any], Stage] = {}

    async def check(self) -> None:
        """Run an empty transaction, which a pooler in statement mode refuses."""
        self._require_room()
        try:
            async with self._source.connection() as connection, self._block(connection):
                pass
        except psycopg.Error as error:
            raise self._source.translated(error, starting=True) from None

    def current(self) -> AsyncConnection[Any] | None:
        return self._open.get(asyncio.current_task()) if self._open else None

    @asynccontextmanager
    async def begin(self) -> AsyncIterator[AsyncConnection[Any]]:
        self._require_room()
        task = asyncio.current_task()
        if task in self._open:
            raise UsageError(
                "This task is already in a transaction of the store. For a savepoint, use the "
                "connection's own transaction()."
            )
        async with self._turns, self._source.connection() as connection:
            self._open[task], self._stages[connection] = connection, Stage.BEGINNING
            try:
                async with self._block(connection):
                    self._stages[connection] = Stage.HANDLING
                    yield connection
            except Exception as error:
                ending = Ending.of(connection, self._stages[connection])
                if verdict := await self.blame.judge(error, ending, connection):
                    raise verdict from error
                raise
            else:
                self.blame.forget()
            finally:
                del self._open[task], self._stages[connection]

    async def save(self, connection: AsyncConnection[Any], call: Write) -> bool:
        self.require_intact(connection)
        self._stages[connection] = Stage.SAVING
        with self.saving(), self._source.deadline(connection):
            [(done, _)] = await fetch(connection, *self.save_statement(call))
        self._stages[connection] = Stage.SAVED
        return bool(done)

    def save_statement(self, call: Write) -> tuple[str, list[str]]:
        return self._location.qualified(_SAVE), [f"[{call.json}]", f"{self._source.seconds * 1000:.0f}"]

    @contextmanager
    def saving(self) -> Iterator[None]:
        try:
            yield
        except psycopg.Error as error:
            lost = isinstance(error, LOST_A_RACE) or is_held(error)
            raise (conflict if lost else self._source.translated)(error) from None

    @asynccontextmanager
    async def _block(self, connection: AsyncConnection[Any]) -> AsyncIterator[None]:
        """Enter the driver's own block, which forbids `commit()`, with a deadline at either end."""
        async with AsyncExitStack() as ending, AsyncExitStack() as block:
            with self._source.deadline(connection):
                settings = await self._source.pooled_settings(connection)
                await block.enter_async_context(connection.transaction())
                if settings is not None:
                    # The driver names prepared statements alike on every connection, so in another
                    # client's session a handler's statement would run as that client's.
                    connection.prepare_threshold = None
                    path = {"search_path": self._location.search_path}
                    await set_for_transaction(connection, settings | path)
                    self._source.backends[connection] = await backend_of_transaction(connection)
            try:
                with self._source.lookout.watching(connection, self._source.backends[connection]):
                    yield
            except psycopg.Rollback:
                # The driver would swallow it, and the block would seem to have committed.
                raise _ended_early() from None
            finally:
                ending.enter_context(self._source.deadline(connection))
            self.require_intact(connection)
            await fetch(connection, f"SELECT {DURABLY}")

    def _require_room(self) -> None:
        if not self._limit:
            raise ConfigurationError(
                "Transactional handlers need a second connection to PostgreSQL, and the store may have only "
                "one. Raise its max_connections, or the max_size of the pool that it was given."
            )

    def require_intact(
        self,
        connection: psycopg.BaseConnection[Any],
        savepoint: str = "`async with connection.transaction():`",
    ) -> None:
        """PostgreSQL answers the COMMIT of a failed transaction by rolling back, with no error."""
        if connection.broken:
            lost = psycopg.OperationalError("the transaction's connection was lost")
            raise self._source.translated(lost) from lost
        status = connection.pgconn.transaction_status
        if status == TransactionStatus.INERROR:
            raise UsageError(
                "A statement failed in the transaction and its error was caught, so PostgreSQL can commit "
                f"none of it. Let the error through, or put the statement in {savepoint}."
            )
        if status != TransactionStatus.INTRANS:
            raise _ended_early()


def _ended_early() -> UsageError:
    return UsageError(
        "The transaction was ended, closed or left busy by the code inside it. Await every statement, "
        "leave the commit to servicebus, and raise an error of your own to roll back."
    )
