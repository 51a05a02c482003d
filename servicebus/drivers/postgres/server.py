"""These settings say where a database is. All who open it on one event loop share a pool."""

import re
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from datetime import timedelta
from functools import partial
from typing import Any, Final

from psycopg_pool import AsyncConnectionPool

from servicebus.drivers.opening import ConnectionPerLoop, seconds_of
from servicebus.drivers.postgres.pools import ConnectionSource, OwnPool, read_url
from servicebus.drivers.urls import redact
from servicebus.errors import ConfigurationError

TIMEOUT: Final = timedelta(seconds=10)
_CONNECTIONS: Final = 10
_OUR_OPTION: Final = re.compile(r"(?<=[?&])(lease|max_connections)=([^&@]*)(?:&|$)")


class Server:
    def __init__(
        self,
        owner: str,
        database: str | AsyncConnectionPool[Any],
        max_connections: int | None,
        timeout: timedelta,
    ) -> None:
        seconds = seconds_of(timeout, owner)
        self.given = database
        self.new_source: Callable[[], ConnectionSource]
        self.address: object = id(database)
        """It is equal for two URLs that differ only in who logs in."""
        self.host_and_port: tuple[str, int] | tuple[()] = ()
        self.lease: str | None = None
        """The URL gives this for the transport. A store passes it over, so that one URL serves both."""
        if isinstance(database, str):
            ours = dict(_OUR_OPTION.findall(database))
            self.lease = ours.get("lease")
            if max_connections is None and (text := ours.get("max_connections")) is not None:
                max_connections = int(text) if text.isdecimal() else text
            self.size = _CONNECTIONS if max_connections is None else max_connections
            if not isinstance(self.size, int) or self.size < 1:
                raise ConfigurationError(f"{owner} needs max_connections of 1 or more, not {self.size!r}.")
            options = read_url(_OUR_OPTION.sub("", database))
            self.new_source = partial(OwnPool, options, self.size, seconds)
            self.shown = repr(redact(database))
            host, port = str(options.get("host", "localhost")), str(options.get("port", 5432))
            self.address = (host, port, options.get("dbname", options.get("user")), options.get("options"))
            self.host_and_port = (host.partition(",")[0], int(port.partition(",")[0] or 5432))
        elif not isinstance(database, AsyncConnectionPool):
            raise ConfigurationError(
                f"{owner} needs a URL or a psycopg_pool.AsyncConnectionPool, "
                f"not a {type(database).__module__}.{type(database).__name__}."
            )
        elif max_connections is not None:
            raise ConfigurationError("max_connections goes with a URL. Set max_size on your pool instead.")
        else:
            self.size = database.max_size
            self.new_source = partial(ConnectionSource, database, seconds)
            self.shown = f"<pool {database.name!r}>"
        self._sources = ConnectionPerLoop[ConnectionSource](owner, self.new_source)

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[ConnectionSource]:
        await self._sources.acquire()
        try:
            yield self._sources.current()
        finally:
            await self._sources.release()
