"""A handler's transaction fails through the handler, which spends an attempt, or through the server."""

import asyncio
import re
from contextlib import AsyncExitStack
from enum import Enum, auto
from typing import Any, Final, NamedTuple
from weakref import WeakKeyDictionary

import psycopg
from psycopg import AsyncConnection, errors

from servicebus.drivers.postgres.failures import LOST_A_RACE, Fault, cause_of, conflict, fault_of, unavailable
from servicebus.drivers.postgres.location import Location
from servicebus.drivers.postgres.pools import ConnectionSource
from servicebus.drivers.postgres.statements import fetch
from servicebus.errors import ServiceBusError, StoreUnavailableError, UsageError
from servicebus.stores.postgres.schema import PART

_OUTLASTED: Final = ("25P03", "25P04")
"""These are idle_in_transaction_session_timeout and transaction_timeout."""
# PgBouncer's limits have no code of their own, and of an error that the handler caught only the text is left.
_OUTLASTED_TEXT: Final = re.compile(r"(?:idle-in-|idle )?transaction timeout")
_SLOW_STATEMENT_TEXT: Final = re.compile("query timeout")
_DENIED: Final = (errors.InsufficientPrivilege, errors.ReadOnlySqlTransaction)
_NO_ACCIDENT: Final = 3
"""So many unexplained failures in a row, with the store sound after each, are no accident."""
_TRIAL: Final = """
    SELECT current_setting('transaction_read_only') = 'off', ARRAY(SELECT servicebus_write('[]'))
    FROM set_config('search_path', %s, true)"""


class Stage(Enum):
    BEGINNING = auto()
    HANDLING = auto()
    SAVING = auto()
    SAVED = auto()


class Ending(NamedTuple):
    """How a transaction stood when an error left it."""

    stage: Stage
    broken: bool
    last_words: str

    @classmethod
    def of(cls, connection: psycopg.BaseConnection[Any] | None, stage: Stage) -> "Ending":
        if connection is None or not connection.broken:
            # Django closes one that it finds broken.
            lost = connection is None or (connection.closed and stage is Stage.SAVED)
            return cls(stage, lost, "")
        return cls(stage, True, connection.pgconn.error_message.decode(errors="replace"))


class Blame:
    def __init__(self, source: ConnectionSource, location: Location) -> None:
        self._source = source
        self._location = location
        # The task that meets an outage is the one that tries its message again.
        self._unexplained: WeakKeyDictionary[asyncio.Task[Any], int] = WeakKeyDictionary()

    def forget(self) -> int:
        """End this task's run of unexplained failures, and give its length."""
        task = asyncio.current_task()
        return 0 if task is None else self._unexplained.pop(task, 0)

    async def judge(
        self, raised: Exception, ending: Ending, connection: AsyncConnection[Any] | None = None
    ) -> Exception | None:
        """Give what to raise in place of the error that left the transaction, if anything.

        `connection` is the transaction's, if it is one of the store's own.
        """
        earlier, stage = self.forget(), ending.stage
        if (error := _drivers_error(raised)) is None:
            return None
        if isinstance(raised, LOST_A_RACE):
            return conflict(raised)
        replacement = None if isinstance(raised, StoreUnavailableError) else self._outage(error)
        if stage is Stage.BEGINNING or (stage is Stage.SAVED and ending.broken):
            return replacement
        saving = stage is Stage.SAVING
        if ending.broken:
            if limit := _limit_outlasted(error, ending):
                return UsageError(
                    f"The handler outlasted a limit of {self._source.server}, which ended its transaction: "
                    f"{limit}. Do slow work outside a transactional handler, or raise that limit."
                )
        elif isinstance(error, _DENIED) or (saving and fault_of(error) is Fault.TABLES):
            if not await self._store_works(connection):
                if connection is not None:
                    await connection.close()  # After a failover, a new one may reach the primary.
                return replacement
            if not saving:
                return None
            # The store's rights may have come back just before the trial, so once proves nothing.
            if not earlier and (task := asyncio.current_task()):
                self._unexplained[task] = 1
                return replacement
            return UsageError(
                f"The handler left its transaction unable to save: {cause_of(error)}. "
                "Undo its change of role or search_path before it returns, and do not make it read-only."
            )
        elif not (
            isinstance(error, errors.OutOfMemory) or (saving and isinstance(error, errors.QueryCanceled))
        ):
            return replacement if _cannot_write(error) else None
        if await self._store_works(connection) and (task := asyncio.current_task()):
            if earlier + 1 >= _NO_ACCIDENT:
                return UsageError(
                    f"The handler's transaction failed {_NO_ACCIDENT} times in a row while "
                    f"{self._source.server} was working: {cause_of(error)}. Make it shorter or lighter, or "
                    "find what ends it in the logs of the server and of any proxy."
                )
            self._unexplained[task] = earlier + 1
        return replacement

    def _outage(self, error: psycopg.Error) -> Exception:
        if fault_of(error) is Fault.ROW:
            return unavailable(self._source.server, "the transaction's connection was lost")
        return self._source.translated(error)

    async def _store_works(self, connection: AsyncConnection[Any] | None) -> bool:
        """Try the store outside the handler's transaction, and so without whatever the handler did to it."""
        try:
            async with AsyncExitStack() as stack:
                if connection is None or connection.closed:
                    connection = await stack.enter_async_context(self._source.connection())
                with self._source.deadline(connection):
                    trial = await self._source.traceable(connection, self._location.qualified(_TRIAL))
                    [(writable, _)] = await fetch(connection, trial, [self._location.search_path])
                    return writable and not await PART.missing_grants(connection, self._location)
        except (psycopg.Error, ServiceBusError):
            return False


def _drivers_error(error: BaseException | None) -> psycopg.Error | None:
    """The handler may have raised an error of its own for it."""
    seen = set()
    while error is not None and id(error) not in seen and not isinstance(error, psycopg.Error):
        seen.add(id(error))
        error = error.__cause__ or error.__context__
    return error if isinstance(error, psycopg.Error) else None


def _cannot_write(error: psycopg.Error) -> bool:
    state = error.sqlstate or ""
    return state in ("53100", "58000", "58030") or (state == "54000" and fault_of(error) is Fault.SERVER)


def _limit_outlasted(error: psycopg.Error, ending: Ending) -> str | None:
    if error.sqlstate in _OUTLASTED:
        return cause_of(error)
    last_words = f"{cause_of(error)}\n{ending.last_words}"
    found = _OUTLASTED_TEXT.search(last_words)
    if found is None and ending.stage is Stage.HANDLING:
        found = _SLOW_STATEMENT_TEXT.search(last_words)
    return found[0] if found else None
