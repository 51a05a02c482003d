"""The connector turns a URL, or a caller's database, into an open connection."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any, Final

import pymongo
from pymongo import AsyncMongoClient
from pymongo.common import MAX_POOL_SIZE
from pymongo.errors import PyMongoError
from pymongo.topology_description import TopologyDescription

from servicebus.drivers.opening import ConnectionPerLoop
from servicebus.errors import ConfigurationError
from servicebus.stores.mongodb.connection import Connection, Settings
from servicebus.stores.mongodb.rows import Row
from servicebus.stores.mongodb.writes import Kind, Write

DEFAULT_DATABASE: Final = "servicebus"
_STATEMENT_SECONDS: Final = 120
"""By default the server has ended a transaction well before this, so a slow statement has had its answer."""

# The driver's own words are left out, as they can quote part of the password.
_BAD_URL: Final = (
    "The MongoDB URL is not valid. Write it as mongodb://user:password@host:27017/database, check its "
    "options and the files they name, and percent-encode any of : / ? # @ % in the user and password."
)


class Connector(ConnectionPerLoop[Connection]):
    def __init__(self, source: Any, settings: Settings) -> None:
        self._source = source
        self.settings = settings
        super().__init__("MongoSagaStore", self._opened)

    def write(self, kind: Kind, collection: str, *arguments: Row) -> asyncio.Future[int]:
        """The result is the number of rows that the write hit."""
        return self.current().writes.submit(Write(kind, collection, arguments))

    @asynccontextmanager
    async def database(self) -> AsyncIterator[Any]:
        """Give the driver's database, with no collection or index made in it."""
        async with AsyncExitStack() as cleanup:
            source, seconds = self._source, self.settings.server.seconds
            yield _dial(source, seconds, cleanup) if isinstance(source, str) else source

    @asynccontextmanager
    async def _opened(self) -> AsyncIterator[Connection]:
        async with self.database() as database:
            connection = await Connection.open(database, self.settings)
            try:
                yield connection
            finally:
                await connection.drain()


def shown(source: Any) -> str:
    if not isinstance(source, str):
        return f"<database {source.name!r}>"
    scheme, _, rest = source.partition("?")[0].partition("://")
    return repr(f"{scheme}://{rest.rpartition('@')[2]}")


def server_name(source: Any) -> str:
    """Name the server of this URL or database, for errors. Refuse a source that is neither."""
    if isinstance(source, str):
        _check_url(source)
        hosts = source.partition("://")[2].partition("?")[0].rpartition("@")[2].partition("/")[0]
    else:
        _check_database(source)
        topology = getattr(source.client, "topology_description", None)
        addresses = topology.server_descriptions() if isinstance(topology, TopologyDescription) else ()
        hosts = ",".join(host if port is None else f"{host}:{port}" for host, port in sorted(addresses))
    return f"MongoDB at {hosts}" if hosts else "MongoDB"


def _dial(url: str, seconds: float, cleanup: AsyncExitStack) -> Any:
    async def close() -> None:
        with pymongo.timeout(seconds):  # Closing tells the server which sessions have ended.
            await client.close()

    # When its monitor gets no answer within the first of these, the driver cuts the statements under way.
    options = {"connectTimeoutMS": max(seconds, 1) * 1000, "socketTimeoutMS": _STATEMENT_SECONDS * 1000}
    # A timeout does not clear the pool. After a partition, each idle connection would fail one more call.
    options["maxIdleTimeMS"] = options["connectTimeoutMS"]
    # After a partition, calls that queue for a turn to connect can make the driver pause its pool again and
    # again, for a minute or more. With as many turns as the pool has connections, none queues.
    options["maxConnecting"] = MAX_POOL_SIZE
    query = url.partition("?")[2].lower()
    defaults: dict[str, Any] = {name: it for name, it in options.items() if name.lower() not in query}
    try:
        client: AsyncMongoClient[Any] = AsyncMongoClient(url, **defaults)
        cleanup.push_async_callback(close)
        return client.get_default_database(DEFAULT_DATABASE)
    except (PyMongoError, ValueError, OSError):
        raise ConfigurationError(_BAD_URL) from None


def _check_url(url: str) -> None:
    scheme, _, rest = url.partition("://")
    address, _, options = rest.partition("?")
    # After a bare "/" or "?" in a password, the driver would take the start of it for a port, and show it.
    names = [option.partition("=")[0] for option in options.split("&")]
    if scheme not in ("mongodb", "mongodb+srv") or "@" in "".join([address.partition("/")[2], *names]):
        raise ConfigurationError(_BAD_URL)


def _check_database(database: Any) -> None:
    blocking = hasattr(type(getattr(database, "client", None)), "__enter__")
    if blocking or not isinstance(getattr(database, "name", None), str):
        kind = f"{type(database).__module__}.{type(database).__name__}"
        raise ConfigurationError(
            f"MongoSagaStore needs a URL or an asyncio database, not a {kind}. "
            'Pass something like AsyncMongoClient(url)["shop"].'
        )
