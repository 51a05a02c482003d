"""A caller borrows connections, and gets a prompt answer when the server is away."""

import asyncio
import logging
import math
import secrets
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from functools import partial
from typing import Any, Final, Self
from weakref import WeakKeyDictionary

import psycopg
from psycopg import AsyncConnection
from psycopg.conninfo import conninfo_to_dict
from psycopg.pq import TransactionStatus
from psycopg_pool import AsyncConnectionPool, PoolTimeout

from servicebus.drivers.opening import resolved
from servicebus.drivers.postgres.failures import LOST_A_RACE, Fault, fault_of, translated, unavailable
from servicebus.drivers.postgres.lookout import Backend, Lookout, backend_of_session, cut
from servicebus.drivers.postgres.poolers import settings_in
from servicebus.drivers.postgres.statements import Row, fetch
from servicebus.errors import ConfigurationError, ServiceBusError

# The driver's own words are left out, as they can quote part of the password.
_BAD_URL: Final = (
    "The PostgreSQL URL is not valid. Write it as postgresql://user:password@host:5432/database, with only "
    "libpq's own options, lease and max_connections. Percent-encode any of : / ? # @ % in the user and "
    "password."
)
_DIAGNOSIS_SECONDS: Final = 2
_RACES: Final = 10
_SPARE_SECONDS: Final = 3
"""The pool closes one connection each time that it has had one to spare for so long."""
_OWN_POOL: Final = "servicebus"


def _is_about_another_pool(record: logging.LogRecord) -> bool:
    """Our pool's callers are told why it cannot connect, and its own warnings would bury what they say."""
    return not (isinstance(record.args, tuple) and record.args[:1] == (_OWN_POOL,))


logging.getLogger("psycopg.pool").addFilter(_is_about_another_pool)


def read_url(url: str) -> dict[str, Any]:
    try:
        options = conninfo_to_dict(url)
    except (psycopg.Error, ValueError):
        raise ConfigurationError(_BAD_URL) from None
    # After a bare "@" or "/" in a password, libpq takes a part of it for the address, and would show it.
    host, port, database = (str(options.get(name, "")) for name in ("host", "port", "dbname"))
    misread = "@" in host or port.strip("0123456789,") or ("@" in database and "%40" not in url)
    if misread or not url.startswith(("postgresql://", "postgres://")):
        raise ConfigurationError(_BAD_URL)
    return options


def _has_died(idle: AsyncConnection[Any]) -> bool:
    """Say whether a restart or a proxy closed it while it lay in the pool. This costs no round trip."""
    with suppress(psycopg.OperationalError):
        # The server's farewell comes first, and then the end of the stream.
        idle.pgconn.consume_input()
        idle.pgconn.consume_input()
    return idle.closed


def _name_of(host: object, port: object, database: object) -> str:
    return f"PostgreSQL at {host}:{port}/{database}"


async def _given(setting: Any) -> Any:
    """A pool takes each of its connection's arguments as a value, or as a function that gives one."""
    return await resolved(setting() if callable(setting) else setting)


class ConnectionSource:
    """It lends the connections of a pool, and leaves them as it found them."""

    def __init__(self, pool: AsyncConnectionPool[Any], seconds: float) -> None:
        self.pool = pool
        self.size = pool.max_size
        self.seconds = seconds
        self.server = "PostgreSQL"
        """The name gains the server's address once that is known."""
        self.starting = True
        self._has_lost_a_race = False
        """That is a sign of a default isolation above READ COMMITTED, at which workers fail each other."""
        self._pooled_settings: WeakKeyDictionary[AsyncConnection[Any], dict[str, str] | None]
        self._pooled_settings = WeakKeyDictionary()
        self._diagnosing = asyncio.Lock()
        self.backends: WeakKeyDictionary[AsyncConnection[Any], Backend] = WeakKeyDictionary()
        self.lookout = Lookout(self.connect_aside, pool.putconn, seconds)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.lookout.aclose()

    def translated(self, error: psycopg.Error, *, starting: bool = False) -> ServiceBusError:
        return translated(error, self.server, starting=starting or self.starting)

    async def pooled_settings(self, connection: AsyncConnection[Any]) -> dict[str, str] | None:
        """Give the settings that a connection asked of a pooler in vain, or None on a direct one."""
        if connection not in self._pooled_settings:
            info = connection.info
            self.server = _name_of(info.host, info.port, info.dbname)
            backend = await backend_of_session(connection)
            # A pooler greets with a process id that it made up, since no one process will serve its client.
            if backend.pid == info.backend_pid:
                self._pooled_settings[connection], self.backends[connection] = None, backend
            else:
                self._pooled_settings[connection] = settings_in(info.options)
        return self._pooled_settings[connection]

    async def traceable(self, connection: AsyncConnection[Any], sql: str) -> str:
        """Give the statement in a form whose backend the lookout can find, behind a pooler too."""
        if await self.pooled_settings(connection) is None:
            return sql
        tag = f"/* {secrets.token_hex(8)} */"
        self.backends[connection] = Backend(tag=tag)
        return tag + sql

    async def connect_aside(self) -> AsyncConnection[Any]:
        """Open a connection like the pool's, which takes none of its places and works on any event loop."""
        arguments = {**(await _given(self.pool.kwargs) or {}), "autocommit": True}
        arguments.setdefault("connect_timeout", math.ceil(self.seconds))
        kind: type[AsyncConnection[Any]] = self.pool.connection_class
        return await kind.connect(await _given(self.pool.conninfo), **arguments)

    @asynccontextmanager
    async def connection(self) -> AsyncIterator[AsyncConnection[Any]]:
        """Lend a connection in autocommit, so that a statement is one round trip."""
        try:
            while _has_died(connection := await self._take()):
                await self._give_back(connection)
        except PoolTimeout as error:
            raise self.translated(await self._why_it_cannot_connect() or error) from None
        except psycopg.Error as error:
            raise self.translated(error) from None
        autocommit, prepare_threshold = connection.autocommit, connection.prepare_threshold
        try:
            await connection.set_autocommit(True)
            yield connection
        except psycopg.errors.ReadOnlySqlTransaction:
            await connection.close()  # After a failover, a new one may reach the primary.
            raise
        finally:
            connection.prepare_threshold = prepare_threshold
            if connection.pgconn.transaction_status == TransactionStatus.IDLE:
                await connection.set_autocommit(autocommit)
            else:
                await connection.close()
            await self._give_back(connection)

    async def run(self, sql: str, parameters: Sequence[object], *, binary: bool = False) -> list[Row]:
        """Run one statement as a transaction, with a deadline. The driver's errors are left as they are."""
        async with self.connection() as connection:
            with self.deadline(connection):
                sql = await self.traceable(connection, sql)
                attempt = partial(fetch, connection, sql, parameters, binary=binary)
                for _ in range(_RACES):
                    try:
                        return await attempt(read_committed=self._has_lost_a_race)
                    except LOST_A_RACE:
                        self._has_lost_a_race = True
                return await attempt(read_committed=True)

    @asynccontextmanager
    async def for_start_up(self) -> AsyncIterator[AsyncConnection[Any]]:
        """Lend a connection with a deadline. A wrong set-up is a `ConfigurationError`, and no outage."""
        try:
            async with self.connection() as connection:
                with self.deadline(connection):
                    await self.pooled_settings(connection)
                    yield connection
        except psycopg.Error as error:
            raise self.translated(error, starting=True) from None

    @contextmanager
    def deadline(self, connection: AsyncConnection[Any], seconds: float | None = None) -> Iterator[None]:
        """Cut the connection when time is up."""
        seconds, expired = seconds or self.seconds, False

        def expire() -> None:
            nonlocal expired
            expired = True
            cut(connection)

        timer = asyncio.get_running_loop().call_later(seconds, expire)
        try:
            yield
        except psycopg.OperationalError:
            if expired:
                raise unavailable(self.server, f"no answer in {seconds:g} s") from None
            raise
        finally:
            timer.cancel()

    async def _why_it_cannot_connect(self) -> psycopg.Error | None:
        """A pool only says that it had nothing to lend."""
        if self.pool.get_stats().get("connections_errors"):
            try:
                async with asyncio.timeout(_DIAGNOSIS_SECONDS), self._diagnosing:
                    await (await self.connect_aside()).close()
            except psycopg.Error as error:
                return error
            except TimeoutError:
                pass
        return None

    async def _take(self) -> AsyncConnection[Any]:
        try:
            # The pool's own timeout does not cover its `check` of a connection.
            async with asyncio.timeout(self.seconds + 1):
                connection: AsyncConnection[Any] = await self.pool.getconn(self.seconds)
        except TimeoutError:
            raise PoolTimeout(f"no connection in {self.seconds:g} s") from None
        return connection

    async def _give_back(self, connection: AsyncConnection[Any]) -> None:
        if connection.closed and not self.lookout.closed and (backend := self.backends.pop(connection, None)):
            self.lookout.end(backend, then_give_back=connection)
        else:
            await self.pool.putconn(connection)


class OwnPool(ConnectionSource):
    """Left alone, a pool hides why it cannot connect, keeps callers waiting, and backs off for minutes."""

    def __init__(self, options: dict[str, Any], size: int, seconds: float) -> None:
        self._waiting: set[asyncio.Timeout] = set()
        self._failure: psycopg.Error | None = None
        owner = self

        class Connection(AsyncConnection[Any]):
            @classmethod
            async def connect(cls, *args: Any, **kwargs: Any) -> Self:
                # The pool asks twice, and PgBouncer would let the second wait out its server_login_retry.
                if owner.starting and owner._failure and fault_of(owner._failure) is Fault.LOGIN:
                    raise owner._failure
                try:
                    connection = await cls._connect_to_a_writer(*args, **kwargs)
                except psycopg.Error as error:
                    owner._failure = error
                    raise
                owner._failure = None
                return connection

            @classmethod
            async def _connect_to_a_writer(cls, *args: Any, **kwargs: Any) -> Self:
                """libpq goes by the greeting, which a pooler repeats long after its server was promoted."""
                try:
                    return await cls._connect_with_options(*args, **kwargs)
                except psycopg.OperationalError as error:
                    if "session is read-only" not in str(error):
                        raise
                    kwargs["target_session_attrs"] = "any"
                    async with AsyncExitStack() as unless_kept:
                        connection = await cls._connect_with_options(*args, **kwargs)
                        unless_kept.push_async_callback(connection.close)
                        with owner.deadline(connection):
                            if await fetch(connection, "SHOW transaction_read_only") != [("off",)]:
                                raise
                        unless_kept.pop_all()
                    return connection

            @classmethod
            async def _connect_with_options(cls, *args: Any, **kwargs: Any) -> Self:
                try:
                    return await super().connect(*args, **kwargs)
                except psycopg.OperationalError as error:
                    if error.pgconn is None or "unsupported startup parameter" not in str(error):
                        raise
                    refused = error.pgconn.options.decode()
                kwargs["options"] = ""
                connection = await super().connect(*args, **kwargs)
                owner._pooled_settings[connection] = settings_in(refused)
                return connection

        defaults = {
            "fallback_application_name": "servicebus",
            "connect_timeout": math.ceil(seconds),
            # A standby's rows can be stale.
            "target_session_attrs": "read-write",
            # A handler's statement has no deadline of ours, and the lookout cannot ask a vanished server.
            "keepalives_idle": 10,
            "keepalives_interval": 5,
            "keepalives_count": 3,
        }
        pool = AsyncConnectionPool(
            connection_class=Connection,
            kwargs={**defaults, **options, "client_encoding": "UTF8", "autocommit": True},
            name=_OWN_POOL,
            min_size=0,
            max_size=size - 1 if size > 2 else size,  # The last is for the lookout.
            max_idle=_SPARE_SECONDS,
            open=False,
            reconnect_timeout=0,
            reconnect_failed=self._could_not_connect,
        )
        super().__init__(pool, seconds)
        self.size = size
        if "host" in options:
            self.server = _name_of(options["host"], options.get("port", 5432), options.get("dbname", ""))

    async def __aenter__(self) -> Self:
        await self.pool.open()
        return self

    async def __aexit__(self, *_: object) -> None:
        try:
            await self.pool.close()
        finally:
            await super().__aexit__()

    def _could_not_connect(self, pool: AsyncConnectionPool[Any]) -> None:
        # While it has other connections, the server may only be full, and one of them will come free.
        if pool.get_stats()["pool_size"] == 0:
            while self._waiting:
                self._waiting.pop().reschedule(0)

    async def _take(self) -> AsyncConnection[Any]:
        try:
            async with asyncio.timeout(None) as wait:
                self._waiting.add(wait)
                try:
                    return await super()._take()
                finally:
                    self._waiting.discard(wait)
        except TimeoutError:
            failure = self._failure or psycopg.OperationalError("the connection failed")
            raise self.translated(failure) from None

    async def _why_it_cannot_connect(self) -> psycopg.Error | None:
        return self._failure

    async def _give_back(self, connection: AsyncConnection[Any]) -> None:
        await super()._give_back(connection)
        if connection.closed:
            # The idle ones may have been cut off without a word, and each would then fail a call.
            known = list(self.backends)
            await self.pool.drain()
            for idle in known:
                if idle.closed and (backend := self.backends.get(idle)):
                    self.lookout.end(backend)
