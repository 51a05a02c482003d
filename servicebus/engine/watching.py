"""Waiting for a saga, whichever worker runs it. The store is read, so a message pays nothing for this.

- Each key that has waiters has one task, which reads for them all.
- A waiter is shown only reads that began after it came, so it sees its caller's own writes.
- A waiter judges each read in its own task, so nothing that it does can reach another.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import Context
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Final, TypeAlias, TypeVar

from servicebus.drivers.urls import redact
from servicebus.errors import StoreUnavailableError, UnavailableError, UsageError
from servicebus.formats.record import Loaded
from servicebus.logs import get_logger
from servicebus.ports.clock import IClock

T = TypeVar("T")
log = get_logger(__name__)

_SHORTEST_PAUSE: Final = 0.01
_LONGEST_PAUSE: Final = 0.5
_READS_PER_SECOND: Final = 1000
"""With many keys, the longest pause grows to keep to this."""
_READS_AT_ONCE: Final = 32
_READ_SECONDS: Final = 10.0
_LAST_READ_SECONDS: Final = 1.0
"""A wait ends with one more read, for which it may overrun its timeout by this much."""
_NO_ANSWER: Final = "It did not answer in time."


@dataclass(frozen=True, slots=True)
class NotYet:
    """What a waiter saw, and the next move, for its `TimeoutError`."""

    seen: str
    advice: str


Judge: TypeAlias = Callable[[Loaded | None], T | NotYet]
"""It gives the wait's result, or says why there is none. Other waiters share the record that it is given."""


@dataclass(slots=True)
class _Read:
    done: asyncio.Event = field(default_factory=asyncio.Event)
    result: Loaded | Exception | None = None
    following: "_Read | None" = None

    def finish(self, result: Loaded | Exception | None) -> None:
        if not self.done.is_set():
            self.result = result
            self.done.set()


@dataclass(slots=True)
class _Watch:
    task: asyncio.Task[None] = field(init=False)
    waiters: int = 0
    joined_at: float = 0.0
    """When the latest waiter came, by the event loop's clock."""
    due: asyncio.Event = field(default_factory=asyncio.Event)
    """Setting this ends the pause."""
    latest: _Read = field(default_factory=_Read)
    coming: _Read = field(default_factory=_Read)


class Watcher:
    """Reads the sagas of one type for those who wait for them."""

    def __init__(
        self,
        data_type: str,
        open_store: Callable[[], Awaitable[None]],
        load: Callable[[str], Awaitable[Loaded | None]],
        clock: IClock,
        set_alarm: Callable[[timedelta, Callable[[], None]], Callable[[], None]],
    ) -> None:
        self._data_type = data_type
        self._open_store = open_store
        self._load = load
        self._clock = clock
        self._set_alarm = set_alarm
        self._watches: dict[str, _Watch] = {}
        self._slots = asyncio.Semaphore(_READS_AT_ONCE)
        self._store_is_down = False
        self._answered_at = 0.0
        self._closed = False

    async def wait(self, key: str, judge: Judge[T], timeout: timedelta) -> T:
        loop, due_at = asyncio.get_running_loop(), self._clock.now() + timeout
        # Real time counts too, so that a test that forgets to move its clock does not hang.
        real_end = loop.time() + timeout.total_seconds()
        limit = asyncio.timeout_at(real_end + _LAST_READ_SECONDS)
        verdict: NotYet | None = None
        outage: UnavailableError | None = None
        cancel_alarm: Callable[[], None] | None = None
        token: str | None = None
        rang = False

        def ring() -> None:
            nonlocal rang
            rang = True
            self.read_now(key)

        try:
            with self._watching(key) as read:
                async with limit:
                    while True:
                        await read.done.wait()
                        if isinstance(found := read.result, UnavailableError):
                            outage = found
                        elif isinstance(found, Exception):
                            raise found
                        else:
                            outage = None
                            if found is None or found.token != token:
                                if not isinstance(result := judge(found), NotYet):
                                    return result
                                verdict, token = result, found.token if found else None
                        left = due_at - self._clock.now()
                        if rang or left <= timedelta(0) or loop.time() >= real_end:
                            break
                        # A harness moves its clock only while an alarm is set, so not before the first read.
                        cancel_alarm = cancel_alarm or self._set_alarm(left, ring)
                        assert read.following is not None
                        read = read.following
        except TimeoutError:
            if not limit.expired():
                raise
            # If the store has answered others meanwhile, this read only had too many before it.
            if verdict is None or self._answered_at < real_end:
                outage = outage or StoreUnavailableError(_NO_ANSWER)
        finally:
            if cancel_alarm is not None:
                cancel_alarm()
        raise self._timed_out(key, timeout, verdict, outage) from outage

    def read_now(self, key: str) -> None:
        if (watch := self._watches.get(key)) is not None:
            watch.due.set()

    async def read_all(self) -> bool:
        """Read now for every waiter, and say whether there are any. A harness does so as its clock moves."""
        keys = [key for key, watch in self._watches.items() if watch.waiters]
        with ExitStack() as stack:
            for read in [stack.enter_context(self._watching(key)) for key in keys]:
                await read.done.wait()
        return bool(keys)

    def close(self) -> None:
        self._closed = True
        for key, watch in self._watches.items():
            watch.task.cancel()
            for read in (watch.latest, watch.coming):
                read.finish(self._bus_closed(key))

    @contextmanager
    def _watching(self, key: str) -> Iterator[_Read]:
        """Give the next read of the key, and keep more coming until the block ends."""
        if self._closed:
            raise self._bus_closed(key)
        loop = asyncio.get_running_loop()
        if (watch := self._watches.get(key)) is None:
            watch = self._watches[key] = _Watch()
            # The task outlives its first waiter, and must not keep that one's context.
            watch.task = loop.create_task(self._poll(key, watch), name="servicebus-wait", context=Context())
        watch.waiters += 1
        watch.joined_at = loop.time()
        watch.due.set()
        try:
            yield watch.coming
        finally:
            watch.waiters -= 1
            if not watch.waiters:
                watch.due.set()

    async def _poll(self, key: str, watch: _Watch) -> None:
        loop = asyncio.get_running_loop()
        try:
            while watch.waiters:
                async with self._slots:
                    if not watch.waiters:
                        return
                    watch.due.clear()
                    read = watch.latest = watch.coming
                    watch.coming = read.following = _Read()
                    read.finish(await self._read(key))
                # A saga that has already taken long is unlikely to end in the next moment.
                longest = max(_LONGEST_PAUSE, len(self._watches) / _READS_PER_SECOND)
                pause = min(max((loop.time() - watch.joined_at) / 2, _SHORTEST_PAUSE), longest)
                timer = loop.call_later(pause, watch.due.set)
                await watch.due.wait()
                timer.cancel()
        finally:
            del self._watches[key]

    async def _read(self, key: str) -> Loaded | Exception | None:
        limit = None
        try:
            await self._open_store()
            async with asyncio.timeout(_READ_SECONDS) as limit:
                loaded = await self._load(key)
        except Exception as raised:
            error = StoreUnavailableError(_NO_ANSWER) if limit is not None and limit.expired() else raised
            if isinstance(error, UnavailableError) and not self._store_is_down:
                self._store_is_down = True
                log.warning("Waiting for a server", saga=self._data_type, error=redact(str(error)))
            return error
        self._store_is_down, self._answered_at = False, asyncio.get_running_loop().time()
        return loaded

    def _timed_out(
        self, key: str, timeout: timedelta, verdict: NotYet | None, outage: UnavailableError | None
    ) -> TimeoutError:
        if outage is None and verdict is not None:
            return TimeoutError(f"{verdict.seen} after {timeout}. {verdict.advice}")
        before = "" if verdict is None else f" The last read that worked said: {verdict.seen}."
        return TimeoutError(
            f"The store of saga {self._data_type} {key!r} was down after {timeout}: "
            f"{redact(str(outage)).rstrip('.')}.{before} Check the store, and wait again."
        )

    def _bus_closed(self, key: str) -> UsageError:
        return UsageError(
            f"The bus closed during a wait for saga {self._data_type} {key!r}, which goes on. "
            "End the waits before leaving `async with bus:`."
        )
