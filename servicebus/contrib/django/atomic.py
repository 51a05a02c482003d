"""Django's `atomic()` around a `def` handler and its save. The event loop drives it, in one thread."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Executor
from contextlib import ExitStack
from contextvars import Context, copy_context
from typing import Any, Final, Self, TypeVar

from django import db
from django.db import transaction

from servicebus.endpoint.django_connections import left_open, roll_back_blocks
from servicebus.errors import ConfigurationError, UsageError
from servicebus.logs import get_logger
from servicebus.telemetry.contexts import run_in_thread

T = TypeVar("T")
log = get_logger(__name__)

_ROLLBACK_SECONDS: Final = 1.0


class Atomic:
    """Leaving `async with` rolls back whatever `commit` has not committed."""

    def __init__(self, alias: str, thread: Executor) -> None:
        self.committed = False
        """This is set before the `on_commit` callbacks run."""
        self.driver: Any = None
        """The driver's own connection, once it has begun."""
        self._alias = alias
        self._thread = thread
        self._block = ExitStack()
        self._depth = 0

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, error_type: Any, error: BaseException | None, traceback: Any) -> None:
        if error is not None:
            # It queues behind whatever the thread still runs, such as a handler that has timed out.
            rollback = self._thread.submit(self._block.__exit__, error_type, error, traceback)
            await asyncio.wait([asyncio.wrap_future(rollback)], timeout=_ROLLBACK_SECONDS)

    def begin(self, prepare: Callable[[Any], object] = lambda _: None) -> asyncio.Future[Any]:
        """Give Django's connection. `prepare` has the driver's before the transaction begins."""

        def begin() -> Any:
            connection = db.connections[self._alias]
            connection.cursor().close()  # This connects, or checks the connection's health.
            self.driver = connection.connection
            prepare(self.driver)
            self._block.enter_context(transaction.atomic(using=self._alias))
            self._depth = len(connection.atomic_blocks)
            self._block.callback(roll_back_blocks, connection, keep=self._depth)
            transaction.on_commit(lambda: setattr(self, "committed", True), using=self._alias)
            return connection

        return self._call(begin)

    def run(self, work: Callable[[Any], T]) -> asyncio.Future[T]:
        """Call `work` with the driver's connection."""

        def run() -> T:
            self._check_intact()
            return work(self.driver)

        return self._call(run)

    def commit(self, handlers: Context) -> asyncio.Future[None]:
        """The `on_commit` callbacks see the handler's context."""

        def commit() -> None:
            self._check_intact()
            try:
                self._block.close()
            except Exception:
                if not self.committed:
                    raise
                log.exception("An on_commit callback failed. Its message was handled, and is not retried")

        return run_in_thread(self._thread, handlers.copy(), commit)

    def _check_intact(self) -> None:
        """`atomic()` would commit nothing and raise no error, and the message would pass for handled."""
        if len(db.connections[self._alias].atomic_blocks) > self._depth:
            raise left_open()
        if transaction.get_rollback(using=self._alias):
            raise UsageError(
                "The handler's transaction is marked for rollback, by set_rollback() or by a database error "
                "that was caught. Raise an error to roll back, and catch one only around an atomic() block."
            )

    def _call(self, work: Callable[[], T]) -> asyncio.Future[T]:
        return asyncio.wrap_future(self._thread.submit(copy_context().run, work))


def drivers_error(error: Exception) -> Exception:
    """Django wraps each error of the driver in one of its own."""
    cause = error.__cause__
    return cause if isinstance(error, db.Error) and isinstance(cause, Exception) else error


def check_autocommit(alias: str) -> None:
    if not db.connections[alias].settings_dict["AUTOCOMMIT"]:
        raise ConfigurationError(
            f"Django's database {alias!r} has AUTOCOMMIT off, so atomic() would never commit a transactional "
            "handler's work. Turn it on for the workers."
        )
