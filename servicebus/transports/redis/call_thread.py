"""One thread makes a connection's blocking calls, one at a time and in order."""

import asyncio
import os
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from queue import SimpleQueue
from typing import Any, TypeVar

from redis.exceptions import RedisError

from servicebus.drivers.threads import in_thread, new_queue
from servicebus.errors import UsageError
from servicebus.transports.redis.dialing import dial, explain, outage
from servicebus.transports.redis.queues import Queues
from servicebus.transports.redis.settings import Settings

T = TypeVar("T")


class CallThread:
    """An executor would refuse work once the interpreter exits, and a bus may be closed then."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._pid = os.getpid()
        self._calls: SimpleQueue[tuple[Callable[[Queues], Any], float, Future[Any]] | None] = new_queue()
        self._queues: Queues | None = None
        self._failure: tuple[float, Exception] | None = None
        self._closed = False
        self._ended = in_thread("servicebus-redis", self._work)

    @property
    def inherited(self) -> bool:
        """A forked child inherits a copy, which has no thread."""
        return os.getpid() != self._pid

    def check_usable(self) -> None:
        if self.inherited:
            raise UsageError("This Redis connection was opened before a fork. Open one in this process.")
        if self._closed:
            raise UsageError("This Redis connection is closed. Use it inside its `async with` block.")

    async def call(
        self, function: Callable[[Queues], T], *, asked_at: float | None = None, starting: bool = False
    ) -> T:
        """A refusal is a `ConfigurationError` only when `starting`. Later, the server has changed."""
        self.check_usable()
        result: Future[T] = Future()
        self._calls.put((function, asked_at or time.monotonic(), result))
        try:
            return await asyncio.wrap_future(result)
        except (RedisError, OSError) as error:
            raise (explain if starting else outage)(self._settings, error) from None

    async def aclose(self) -> None:
        if not self.inherited:
            self._closed = True
            self._calls.put(None)
            await asyncio.wrap_future(self._ended)

    def _work(self) -> None:
        with ExitStack() as stack:
            for function, asked_at, result in iter(self._calls.get, None):
                if result.set_running_or_notify_cancel():
                    try:
                        result.set_result(self._attempt(function, asked_at, stack))
                    except Exception as error:
                        result.set_exception(error)

    def _attempt(self, function: Callable[[Queues], T], asked_at: float, stack: ExitStack) -> T:
        # Calls that waited behind a failure share it, or each would wait out a timeout of its own.
        if self._failure is None or asked_at > self._failure[0]:
            try:
                if self._queues is None:
                    self._queues = Queues(stack.enter_context(dial(self._settings)), self._settings)
                return function(self._queues)
            except (RedisError, OSError) as error:
                self._failure = (time.monotonic(), error)
                if self._queues is not None:
                    self._queues.hang_up()
        raise self._failure[1].with_traceback(None)
