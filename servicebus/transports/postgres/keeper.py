"""A thread with a connection of its own renews the consumers' leases, and listens for senders.

So a lease holds while a handler blocks the event loop, or while others have taken the whole pool. Nothing
depends on it for being right: a round trip renews too, and consumers poll while nobody listens.
"""

import asyncio
import threading
from collections.abc import Collection
from contextlib import suppress
from typing import Any, Final

import psycopg
from psycopg import AsyncConnection

from servicebus.drivers.postgres.failures import LOST_A_RACE, cause_of
from servicebus.drivers.postgres.lookout import backend_of_session, cut
from servicebus.drivers.postgres.statements import fetch
from servicebus.errors import ServiceBusError
from servicebus.logs import get_logger
from servicebus.transports.postgres.bell import CHANNEL, read_ring
from servicebus.transports.postgres.exchange import Exchange
from servicebus.transports.postgres.schema import NOW
from servicebus.transports.postgres.tables import Tables

log = get_logger(__name__)

_RENEWALS_IN_A_LEASE: Final = 5
# A row that is locked is being renewed or removed, and to wait for it could hold up the others.
_RENEW: Final = f"""
    UPDATE servicebus_consumers SET expires_at = {NOW} + %s WHERE id IN (
        SELECT id FROM servicebus_consumers WHERE id = ANY (%s::bigint[]) FOR UPDATE SKIP LOCKED
    ) RETURNING set_config('synchronous_commit', 'off', true)"""


class Keeper:
    def __init__(self, tables: Tables, exchange: Exchange, own_bell: str, lease: float) -> None:
        self._tables = tables
        self._exchange = exchange
        self._own_bell = own_bell
        self._lease = lease
        self._pause = min(lease / _RENEWALS_IN_A_LEASE, 5)
        self._home = asyncio.get_running_loop()
        self._ended = asyncio.Event()
        self._connection: AsyncConnection[Any] | None = None
        self._loop = asyncio.new_event_loop()
        self._task = self._loop.create_task(self._keep())
        threading.Thread(target=self._run, name="servicebus-postgres-leases", daemon=True).start()

    async def aclose(self) -> None:
        with suppress(RuntimeError):  # Its loop has closed already.
            self._loop.call_soon_threadsafe(self._stop)
        await self._ended.wait()

    # On the thread.

    def _run(self) -> None:
        try:
            with suppress(asyncio.CancelledError):
                self._loop.run_until_complete(self._task)
        finally:
            self._loop.close()
            with suppress(RuntimeError):
                self._home.call_soon_threadsafe(self._ended.set)

    def _stop(self) -> None:
        if self._connection is not None:
            cut(self._connection)  # Cancelling a statement would wait for a server that may not answer.
        self._task.cancel()

    async def _keep(self) -> None:
        failures = 0
        while not self._home.is_closed() and not self._task.cancelling():
            began = self._loop.time()
            try:
                connection = self._connection = await self._tables.source.connect_aside()
                try:
                    await self._serve(connection)
                finally:
                    self._connection = None
                    await connection.close()
            except (psycopg.Error, ServiceBusError) as error:
                self._tell(listening=False)
                failures = 1 if self._loop.time() - began > 2 * self._lease else failures + 1
                if failures == _RENEWALS_IN_A_LEASE:
                    log.warning(
                        "The connection that renews leases keeps failing", reason=cause_of(str(error))
                    )
            if not self._task.cancelling():
                await asyncio.sleep(self._pause / 2)

    async def _serve(self, connection: AsyncConnection[Any]) -> None:
        renew = self._tables.location.qualified(_RENEW)
        # A connection that has gone silent must be replaced before the lease runs out.
        deadline = self._lease / 3
        with self._tables.source.deadline(connection, deadline):
            # Behind a pooler, the session that listened would go on to serve other clients.
            if (await backend_of_session(connection)).pid == connection.info.backend_pid:
                await fetch(connection, f"LISTEN {CHANNEL}")
                self._tell(listening=True)
        connection.add_notify_handler(self._hear)
        while not self._home.is_closed():
            if ids := [consumer.id for consumer in list(self._exchange.consumers)]:
                with self._tables.source.deadline(connection, deadline), suppress(*LOST_A_RACE):
                    await fetch(connection, renew, [int(self._lease * 1000), ids])
            await self._listen(connection)

    async def _listen(self, connection: AsyncConnection[Any]) -> None:
        """The driver's own way to wait would wake ten times a second."""
        line, until = connection.pgconn, self._loop.time() + self._pause
        socket, readable = line.socket, asyncio.Event()
        self._loop.add_reader(socket, readable.set)
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout_at(until):
                    while True:
                        await readable.wait()
                        readable.clear()
                        line.consume_input()
                        while notice := line.notifies():
                            self._pass_on(notice.extra.decode(errors="replace"))
        finally:
            self._loop.remove_reader(socket)

    def _hear(self, notice: psycopg.Notify) -> None:
        self._pass_on(notice.payload)

    def _pass_on(self, text: str) -> None:
        if (ring := read_ring(text)).sender != self._own_bell:
            self._call_home(ring.queues)

    def _tell(self, *, listening: bool) -> None:
        if self._exchange.listening != listening:
            self._exchange.listening = listening
            self._call_home(None)

    def _call_home(self, queues: Collection[str] | None) -> None:
        with suppress(RuntimeError):  # The loop has closed, and this thread is about to end.
            self._home.call_soon_threadsafe(self._exchange.hear, queues)
