"""Reading figures from servers that may be down or slow."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Final, Generic, TypeVar

from servicebus.drivers.urls import redact
from servicebus.errors import ServiceBusError, UnavailableError
from servicebus.ports.diagnostics import IExaminedStore, IExaminedTransport

T = TypeVar("T")

_PATIENCE_SECONDS: Final = 5
_SLOW_SECONDS: Final = 0.1
_REST: Final = 10
_LONGEST_REST_SECONDS: Final = 10


def server_name(part: object) -> str:
    """Name a store or a transport. Somebody else's repr may show a password."""
    ours = isinstance(part, IExaminedStore | IExaminedTransport)
    return repr(part).strip("<>") if ours else type(part).__name__


async def problem_of(server: object, read: Awaitable[None]) -> str | None:
    """Do a read from a store or a transport, and say why if it fails."""
    try:
        await asyncio.wait_for(read, _PATIENCE_SECONDS)
    except UnavailableError as error:
        return redact(f"{server_name(server)}: {error}")
    except ServiceBusError as error:
        return redact(str(error))
    except TimeoutError:
        name = redact(server_name(server))
        return f"{name} did not answer within {_PATIENCE_SECONDS} seconds. Check that it is up."
    return None


class Latest(Generic[T]):
    """Counting a large store takes time from the workers, so an answer that was slow is used again."""

    def __init__(self, count: Callable[[], Awaitable[T]]) -> None:
        self._count = count
        self._counting = asyncio.Lock()
        self._counted: T | None = None
        self._counted_until = 0.0

    async def get(self) -> T:
        async with self._counting:
            if self._counted is None or time.monotonic() >= self._counted_until:
                began = time.monotonic()
                self._counted = await self._count()
                took = (now := time.monotonic()) - began
                rest = min(_REST * took, _LONGEST_REST_SECONDS) if took > _SLOW_SECONDS else 0
                self._counted_until = now + rest
            return self._counted
