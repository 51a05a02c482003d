"""A store on a server has one connection for each event loop, which all who opened it there share."""

import asyncio
import inspect
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, Generic, Self, TypeVar

from servicebus.errors import ConfigurationError, UsageError

Connection = TypeVar("Connection")


@dataclass(slots=True)
class _Shared(Generic[Connection]):
    users: int = 0
    connection: Connection | None = None
    opening: asyncio.Lock = field(default_factory=asyncio.Lock)
    cleanup: AsyncExitStack = field(default_factory=AsyncExitStack)


class ConnectionPerLoop(Generic[Connection]):
    """A forked child runs a loop of its own, so it never touches its parent's sockets."""

    def __init__(self, owner: str, connect: Callable[[], AbstractAsyncContextManager[Connection]]) -> None:
        self._owner = owner
        self._connect = connect
        self._by_loop: dict[asyncio.AbstractEventLoop, _Shared[Connection]] = {}

    def current(self) -> Connection:
        shared = self._by_loop.get(asyncio.get_running_loop())
        if shared is None or shared.connection is None:
            raise UsageError(
                f"This {self._owner} is not open on this event loop. Use it inside `async with store:`, "
                "or in a handler of a bus that has it."
            )
        return shared.connection

    async def acquire(self) -> None:
        shared = self._by_loop.setdefault(asyncio.get_running_loop(), _Shared())
        shared.users += 1
        try:
            async with shared.opening:
                if shared.connection is None:
                    shared.connection = await shared.cleanup.enter_async_context(self._connect())
        except BaseException:
            await self.release()
            raise

    async def release(self) -> None:
        loop = asyncio.get_running_loop()
        shared = self._by_loop[loop]
        shared.users -= 1
        if shared.users == 0:
            del self._by_loop[loop]
            await shared.cleanup.aclose()


class ServerStore:
    """A store opens when it is first entered on an event loop, and closes when it is last left."""

    _connector: ConnectionPerLoop[Any]
    _shown: str
    """This says where the store is, and holds no password."""
    _on_callers_client: bool
    """The caller's client or pool works only on its own event loop."""

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._shown})"

    async def __aenter__(self) -> Self:
        await self._connector.acquire()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._connector.release()


async def resolved(result: Any) -> Any:
    """Libraries differ in which of their calls are awaited."""
    return await result if inspect.isawaitable(result) else result


def seconds_of(timeout: timedelta, owner: str) -> float:
    if not isinstance(timeout, timedelta) or timeout <= timedelta(0):
        raise ConfigurationError(f"{owner} needs a positive timedelta as timeout, not {timeout!r}.")
    return timeout.total_seconds()
