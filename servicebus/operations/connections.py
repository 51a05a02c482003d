"""The brokers and stores of some buses, each opened when it is first needed."""

import asyncio
import contextvars
from collections.abc import AsyncIterator, Callable, Hashable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext, suppress
from typing import Any, Final, Generic, TypeVar

from servicebus.bus import Bus, view_of
from servicebus.errors import ConfigurationError
from servicebus.operations.definitions import Catalog
from servicebus.ports.clock import IClock
from servicebus.ports.transport import IConnection, broker_of

T = TypeVar("T")

_IDLE_SECONDS: Final = 60


class Connections:
    """Nothing opens at start-up: a mounted app has none, and one server's outage must spare the others."""

    def __init__(self, buses: Sequence[Bus]) -> None:
        if not buses or not all(isinstance(bus, Bus) for bus in buses):
            raise ConfigurationError(f"The dashboard shows one or more buses, not {buses!r}. Pass each Bus.")
        self.buses = list(dict.fromkeys(buses))
        self._held: dict[Hashable, _Held[Any]] = {}

    @property
    def catalog(self) -> Catalog:
        return Catalog(self.buses)

    @property
    def clock(self) -> IClock:
        return view_of(self.buses[0]).clock

    def opened(self, store: T) -> AbstractAsyncContextManager[T]:
        if not isinstance(store, AbstractAsyncContextManager):
            return nullcontext(store)
        return self.use(id(store), lambda: _entered(store))

    def connection(self, bus: Bus) -> AbstractAsyncContextManager[IConnection]:
        """Connect to the bus's broker, and declare nothing."""
        return self.use(broker_of(bus.transport), bus.transport.connect)

    async def aclose(self) -> None:
        await asyncio.gather(*(held.close() for held in self._held.values()))

    def use(
        self, name: Hashable, open: Callable[[], AbstractAsyncContextManager[T]]
    ) -> AbstractAsyncContextManager[T]:
        if name not in self._held or self._held[name].over:
            self._held[name] = _Held(open)
        return self._held[name].use()


@asynccontextmanager
async def _entered(store: Any) -> AsyncIterator[Any]:
    async with store:
        yield store


class _Held(Generic[T]):
    """A connection stays open in its own task, until nobody has used it for a while or the loop ends."""

    def __init__(self, open: Callable[[], AbstractAsyncContextManager[T]]) -> None:
        self._users, self._used, self._closing = 0, True, False
        self._value: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._task = asyncio.create_task(self._hold(open), context=contextvars.Context())

    @property
    def over(self) -> bool:
        return self._closing or self._task.done()

    @asynccontextmanager
    async def use(self) -> AsyncIterator[T]:
        self._users += 1
        try:
            yield await asyncio.shield(self._value)
        finally:
            self._users, self._used = self._users - 1, True

    async def close(self) -> None:
        if not self.over:
            self._closing = True
            self._task.cancel()
        await asyncio.wait([self._task])

    async def _hold(self, open: Callable[[], AbstractAsyncContextManager[T]]) -> None:
        try:
            async with open() as value:
                self._value.set_result(value)
                while self._users or self._used:
                    self._used = False
                    await asyncio.sleep(_IDLE_SECONDS)
                self._closing = True
        except Exception as error:
            with suppress(asyncio.InvalidStateError):
                self._value.set_exception(error)
                self._value.exception()  # Its users may all have given up.
        finally:
            self._value.cancel()
