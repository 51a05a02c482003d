"""The lookout asks the server, on a connection of its own, about connections that give no answer.

Only the server can tell a slow statement from one whose answer was lost. And a backend outlives a connection
that was given up: it keeps its locks, or goes on waiting for one. So the lookout ends it, and until then the
connection keeps its place in the pool.
"""

import asyncio
import contextvars
import os
import select
import socket
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Final, NamedTuple, TypeAlias

import psycopg
from psycopg import AsyncClientCursor, AsyncConnection
from psycopg.errors import ConnectionTimeout
from psycopg.pq import TransactionStatus
from psycopg.rows import tuple_row

from servicebus.drivers.postgres.failures import cause_of
from servicebus.drivers.postgres.statements import fetch, to_json
from servicebus.logs import get_logger

log = get_logger(__name__)

Connection: TypeAlias = AsyncConnection[Any]

_SHORTEST_PATIENCE: Final = 2.0
_FIRST_PAUSE: Final = 0.05
_REMEMBERED: Final = 100
"""While the server cannot be asked, so many backends are kept in mind."""

_IDENTIFY: Final = """
    SELECT pg_backend_pid(), extract(epoch FROM pg_postmaster_start_time())::text,
        extract(epoch FROM now())::text"""
# A backend that is at work is not ended. If it were committing, other sessions would see the commit before
# a synchronous standby has it. A role that the login takes on could neither see nor end the login's backends.
_LOOK: Final = """
    SET LOCAL ROLE NONE;
    SELECT n, CASE WHEN state LIKE 'idle%%' THEN state_change::text END,
        CASE WHEN given_up AND (state LIKE 'idle%%' OR wait_event_type IN ('Lock', 'Client', 'Timeout'))
            THEN pg_terminate_backend(live.pid) END
    FROM jsonb_to_recordset(%s::jsonb)
        AS ours(n int, given_up bool, pid int, boot text, born_by numeric, began text, tag text)
    JOIN pg_stat_activity AS live ON starts_with(query, tag) AND state = 'active'
        OR live.pid = ours.pid AND boot = extract(epoch FROM pg_postmaster_start_time())::text
            AND (extract(epoch FROM backend_start) <= born_by OR extract(epoch FROM xact_start)::text = began)
    WHERE usename = session_user"""


class Backend(NamedTuple):
    """This finds a backend again, and never another that has since been given its process id."""

    pid: int | None = None
    boot: str | None = None
    """The server started at this time."""
    born_by: str | None = None
    began: str | None = None
    """Behind a pooler, a backend is ours only for the transaction that began at this time."""
    tag: str | None = None
    """Or it is ours for one statement, whose text starts with this."""


async def backend_of_session(connection: Connection) -> Backend:
    [(pid, boot, now)] = await fetch(connection, _IDENTIFY)
    return Backend(pid, boot, born_by=now)


async def backend_of_transaction(connection: Connection) -> Backend:
    [(pid, boot, now)] = await fetch(connection, _IDENTIFY)
    return Backend(pid, boot, began=now)


def cut(connection: Connection) -> None:
    """Fail whatever waits on the connection. Cancelling would wait for a server that does not answer."""
    with suppress(OSError, psycopg.Error), socket.socket(fileno=os.dup(connection.fileno())) as line:
        line.shutdown(socket.SHUT_RDWR)


@dataclass(slots=True)
class _Unanswered:
    backend: Backend
    idle_since: str | None = None
    """The last look found the backend idle since this time, or found it "gone"."""
    seen_at: float = 0


class Lookout:
    def __init__(
        self,
        connect: Callable[[], Awaitable[Connection]],
        give_back: Callable[[Connection], Awaitable[None]],
        seconds: float,
    ) -> None:
        self._connect = connect
        self._give_back = give_back
        self._seconds = seconds
        self._unanswered: dict[Connection, _Unanswered] = {}
        self._given_up: dict[Backend, Connection | None] = {}
        self._news = asyncio.Event()
        self._task: asyncio.Task[None] | None = None
        self.closed = False

    @contextmanager
    def watching(self, connection: Connection, backend: Backend) -> Iterator[None]:
        """Cut the connection if it waits for an answer that the server is not working on."""
        loop = asyncio.get_running_loop()
        timer: asyncio.TimerHandle

        def check() -> None:
            nonlocal timer
            timer = loop.call_later(self._seconds / 2, check)
            if _awaits_an_answer(connection):
                self._unanswered.setdefault(connection, _Unanswered(backend))
                self._start()

        timer = loop.call_later(self._seconds, check)
        try:
            yield
        finally:
            timer.cancel()
            self._unanswered.pop(connection, None)

    def end(self, backend: Backend, *, then_give_back: Connection | None = None) -> None:
        self._given_up[backend] = then_give_back or self._given_up.get(backend)
        self._news.set()
        self._start()

    async def aclose(self) -> None:
        self.closed = True
        if (task := self._task) is not None:
            task.cancel()
            await asyncio.wait([task])
        if self._given_up:
            await self._try_to_look(_SHORTEST_PATIENCE)
            await self._free_places()

    def _start(self) -> None:
        if not self.closed and (self._task is None or self._task.done()):
            self._task = asyncio.create_task(
                self._keep_looking(), name="postgres-lookout", context=contextvars.Context()
            )

    async def _keep_looking(self) -> None:
        pause = _FIRST_PAUSE
        while self._unanswered or self._given_up:
            if self._news.is_set():
                pause = _FIRST_PAUSE
                self._news.clear()
            await self._try_to_look(max(self._seconds, _SHORTEST_PATIENCE))
            # A backend that was told to end is soon gone, and its place is wanted.
            pause = min(2 * pause, _SHORTEST_PATIENCE)
            with suppress(TimeoutError):
                async with asyncio.timeout(pause if self._given_up else self._seconds / 2):
                    await self._news.wait()

    async def _try_to_look(self, patience: float) -> None:
        loop = asyncio.get_running_loop()
        try:
            async with asyncio.timeout(patience):
                aside = await self._connect()
            timer = loop.call_later(patience, cut, aside)
            try:
                await self._look(aside)
            finally:
                timer.cancel()
                await aside.close()
        except (TimeoutError, ConnectionTimeout):
            pass
        except Exception as error:
            # The server is down or refuses, which callers hear at once only if the pool tries to connect.
            await self._free_places()
            if not isinstance(error, psycopg.OperationalError):
                log.warning("Cannot look for PostgreSQL's lost backends", error=cause_of(str(error)))
                self._given_up.clear()

    async def _look(self, aside: Connection) -> None:
        unanswered, given_up = list(self._unanswered.items()), list(self._given_up)
        backends = [*given_up, *(it.backend for _, it in unanswered)]
        asked = [{"n": n, "given_up": n < len(given_up), **it._asdict()} for n, it in enumerate(backends)]
        # This cursor sends both statements as one, which a pooler in any mode allows.
        cursor = await AsyncClientCursor(aside, row_factory=tuple_row).execute(_LOOK, [to_json(asked)])
        cursor.nextset()
        found = {n: idle_since for n, idle_since, _ in await cursor.fetchall()}
        for n, (connection, it) in enumerate(unanswered, len(given_up)):
            idle_since = found.get(n, "gone")
            if self._unanswered.get(connection) is not it:
                continue
            if not _awaits_an_answer(connection):
                del self._unanswered[connection]
            elif idle_since is None or idle_since != it.idle_since:
                # One look proves nothing, since the statement or its answer may be on the way.
                it.idle_since, it.seen_at = idle_since, time.monotonic()
            elif time.monotonic() - it.seen_at >= self._seconds / 2:
                log.warning("A handler's connection to PostgreSQL went silent, and is given up")
                del self._unanswered[connection]
                cut(connection)
        for n, backend in enumerate(given_up):
            if n not in found and (held := self._given_up.pop(backend)) is not None:
                await self._give_back(held)

    async def _free_places(self) -> None:
        for backend, held in list(self._given_up.items()):
            if held is not None:
                self._given_up[backend] = None
                await self._give_back(held)
        for backend in list(self._given_up)[:-_REMEMBERED]:
            if self._given_up[backend] is None:
                del self._given_up[backend]


def _awaits_an_answer(connection: Connection) -> bool:
    """A handler that streams rows, and is slow to take them, does not."""
    pgconn = connection.pgconn
    if pgconn.transaction_status != TransactionStatus.ACTIVE or not connection.lock.locked():
        return False
    poller = select.poll()
    poller.register(pgconn.socket, select.POLLIN)
    return bool(pgconn.is_busy()) and not poller.poll(0)
