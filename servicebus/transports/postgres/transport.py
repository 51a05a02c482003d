"""The PostgreSQL transport's settings."""

from collections.abc import AsyncIterator, Collection, Mapping
from contextlib import AbstractAsyncContextManager, aclosing, asynccontextmanager
from datetime import timedelta
from typing import Any, Final

from psycopg_pool import AsyncConnectionPool

from servicebus.drivers.postgres.server import TIMEOUT, Server
from servicebus.errors import ConfigurationError
from servicebus.ports.contents import IContents
from servicebus.ports.diagnostics import Examination
from servicebus.ports.store import ISagaStore
from servicebus.ports.transport import IConnection, ListedQueue
from servicebus.stores.postgres import PostgresSagaStore
from servicebus.transports.options import Option, read_options, seconds
from servicebus.transports.postgres.commits import CommitWatch
from servicebus.transports.postgres.connection import Connection
from servicebus.transports.postgres.contents import Contents
from servicebus.transports.postgres.diagnostics import examine, list_queues
from servicebus.transports.postgres.tables import Tables

_LEASE: Final = timedelta(seconds=5)
_OPTIONS: Final = {"lease": Option("a number of seconds from 1 to 3600", seconds, lambda it: 1 <= it <= 3600)}


class PostgresTransport:
    """It keeps queues in PostgreSQL. Every send waits for the disk, and concurrent calls share a commit.

    `database`, `max_connections` and `timeout` are as for `PostgresSagaStore`. Unless it has settings of its
    own, the transport shares the pool of a bus's store that has the same `database`. A process that consumes
    opens one more connection.

    A worker that has been silent for `lease` loses its messages to the others. The URL may give that in
    seconds, and `max_connections` too, as in `?lease=10&max_connections=20`. An argument wins over the URL.
    """

    networked = True
    _messaging_system = "postgresql"

    def __init__(
        self,
        database: str | AsyncConnectionPool[Any],
        *,
        max_connections: int | None = None,
        timeout: timedelta = TIMEOUT,
        lease: timedelta = _LEASE,
    ) -> None:
        if not isinstance(lease, timedelta) or not timedelta(seconds=1) <= lease <= timedelta(hours=1):
            raise ConfigurationError(
                f"PostgresTransport needs a timedelta of a second to an hour as lease, not {lease!r}."
            )
        self._database = Server("PostgresTransport", database, max_connections, timeout)
        self._settings = (max_connections, timeout)
        self._may_share = self._settings == (None, TIMEOUT)
        self._lease = lease.total_seconds()
        if lease is _LEASE and (text := self._database.lease) is not None:
            self._lease = read_options("PostgreSQL", _OPTIONS, {"lease": text}, {})["lease"]
        self._broker_address = self._database.address
        self._server = self._database.host_and_port

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._database.shown})"

    @asynccontextmanager
    async def connect(self) -> AsyncIterator[IConnection]:
        async with Tables.opened(self._database) as tables, Connection(tables, self._lease).running() as it:
            yield it

    def _own_store(self) -> ISagaStore:
        size, timeout = self._settings
        store = PostgresSagaStore(self._database.given, max_connections=size, timeout=timeout)
        self._database, self._may_share = store._server, False
        return store

    def _share_with(self, store: object) -> None:
        if not isinstance(store, PostgresSagaStore):
            return
        if self._may_share and store._server.given == self._database.given:
            self._database, self._may_share = store._server, False
        if store._outbox.on_written is None:
            # The ring goes to the outbox's database. Workers hear it only if their queues are there too.
            store._outbox.on_written = CommitWatch(store._server).watch

    def _contents(self) -> AbstractAsyncContextManager[IContents]:
        return aclosing(Contents(self._database))

    def _topic_of(self, type_name: str) -> str:
        return type_name

    async def _unsubscribe(self, queue: str, type_name: str) -> bool:
        async with Tables.opened(self._database) as tables:
            return await tables.unsubscribe(queue, type_name)

    async def _list_queues(
        self, candidates: Collection[str] = (), *, roll_call: bool = False
    ) -> list[ListedQueue]:
        return await list_queues(self._database.new_source())

    async def _delete_queue(self, queue: str) -> None:
        async with Tables.opened(self._database) as tables:
            await tables.delete_queue(queue)

    async def _examine_queues(self, queues: Mapping[str, Collection[str]]) -> Examination:
        return await examine(self._database.new_source(), queues)
