"""Django renews its database connections around each request. Where it is set up, so does each message.

Its connections belong to threads. A `def` handler has its thread to itself. The `async` handlers share the
one in which Django's async ORM runs, since a thread for each would need hundreds of connections.
"""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from servicebus.errors import UsageError
from servicebus.logs import get_logger
from servicebus.telemetry.contexts import django_is_set_up

T = TypeVar("T")
log = get_logger(__name__)


class HandlerThreads(ThreadPoolExecutor):
    def submit(self, function: Callable[..., T], /, *arguments: Any, **options: Any) -> Future[T]:
        def call() -> T:
            _renew()
            try:
                result = function(*arguments, **options)
            finally:
                # The thread's next handler would write inside such a block, and commit nothing.
                for connection in (unfinished := [it for it in _connections() if it.in_atomic_block]):
                    roll_back_blocks(connection)
                _renew()
            if unfinished:
                raise left_open()
            return result

        return super().submit(call)


def roll_back_blocks(connection: Any, *, keep: int = 0) -> None:
    from django.db.transaction import atomic

    while len(connection.atomic_blocks) > keep:
        atomic(using=connection.alias).__exit__(UsageError, None, None)


def left_open() -> UsageError:
    return UsageError(
        "The handler left an atomic() block open, so its rows were rolled back. Enter the block with `with`, "
        "and not in a generator that outlives the handler."
    )


class SharedConnections:
    """Incoming middleware, for the async ORM's thread.

    It does not wait for that thread, so a slow query holds up no handler that makes none. The thread takes
    its calls in order, so a renewal still comes before the handler's first query.
    """

    def __init__(self) -> None:
        self._running = 0
        self._queued: set[bool] = set()
        self._tasks: set[asyncio.Task[None]] = set()

    async def __call__(
        self, message: object, context: object, proceed: Callable[[], Awaitable[None]]
    ) -> None:
        self._queue_renewal()
        self._running += 1
        try:
            await asyncio.sleep(0)
            await proceed()
        finally:
            self._running -= 1
            if not self._running:
                self._queue_renewal()

    def _queue_renewal(self) -> None:
        from asgiref.sync import sync_to_async

        def renew() -> None:
            self._queued.discard(in_use)
            _renew(in_use=in_use)

        if (in_use := self._running > 0) not in self._queued:
            self._queued.add(in_use)
            self._tasks.add(task := asyncio.create_task(sync_to_async(renew)()))
            task.add_done_callback(self._tasks.discard)


def _connections() -> list[Any]:
    """Give this thread's open ones."""
    if not django_is_set_up():
        return []
    from django import db

    return [it for it in db.connections.all(initialized_only=True) if it.connection is not None]


def _renew(*, in_use: bool = False) -> None:
    """One that is `in_use` may have a cursor open for another handler, so it is closed only if it is dead."""
    if not (connections := _connections()):
        return
    from django import db

    try:
        if any(it.in_atomic_block for it in connections):
            return  # It is a TestCase's.
        if not in_use:
            db.close_old_connections()
        for connection in connections if in_use else ():
            if not connection.is_usable():
                connection.close()
    except Exception:
        log.exception("Django's database connections could not be renewed")
