"""A `Harness` for synchronous tests, whose handlers run on the test's own database connection.

Its event loop runs only during a call, in another thread. Meanwhile the test's thread waits in
`async_to_sync`, and so runs the `def` handlers and the async ORM's queries.
"""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from concurrent.futures import Executor, Future
from contextlib import ExitStack
from contextvars import Context, copy_context
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any, Self, TypeVar, overload
from uuid import UUID

from asgiref.sync import async_to_sync, sync_to_async
from django.db import DEFAULT_DB_ALIAS, connections

from servicebus.bus import Bus
from servicebus.contrib.django.database import DjangoDatabase
from servicebus.contrib.django.memory import MemoryStore
from servicebus.dsl.definition import Definition
from servicebus.endpoint.adapters import Adapters
from servicebus.endpoint.outbox import outbox_in
from servicebus.endpoint.resources import Resource
from servicebus.errors import UsageError
from servicebus.formats.timers import read_payload
from servicebus.pipeline.poison import PoisonedMessage
from servicebus.ports.store import ITimeoutStore, TimeoutRecord
from servicebus.processes.data import Data, Key
from servicebus.processes.process import Process
from servicebus.stores.memory import InMemoryTimeoutStore
from servicebus.testing.harness import Harness

T = TypeVar("T")


class DjangoHarness:
    """Runs buses together inside `with`. It is a `Harness` whose calls block.

    What a view sends is in `sent` at once, and is handled by the next call, such as `settle`. `using` is the
    alias of the database that has the outbox and the transactional handlers' tables.
    """

    def __init__(
        self,
        *buses: Bus,
        using: str = DEFAULT_DB_ALIAS,
        resources: Mapping[Resource[Any], object] | None = None,
        transaction: object = None,
        raise_errors: bool = True,
        start: datetime = datetime(2030, 1, 1, tzinfo=UTC),
    ) -> None:
        self._outbox = _TestOutbox(using)
        self._harness = _OnTheTestsThread(
            *buses,
            resources=resources,
            store=MemoryStore(using, self._outbox),
            transaction=transaction,
            raise_errors=raise_errors,
            start=start,
        )
        self._runner: asyncio.Runner | None = None
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            # With a factory, it does not make its loop this thread's own.
            self._runner = stack.enter_context(asyncio.Runner(loop_factory=asyncio.new_event_loop))
            stack.callback(setattr, self, "_runner", None)
            self._run(self._harness.__aenter__)
            stack.callback(self._run, self._harness.__aexit__)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    # Acting

    def settle(self) -> None:
        """Handle what has been sent, and all that follows from it now."""
        self._act(self._harness.settle)

    def deliver(
        self,
        message: object,
        *,
        to: str | None = None,
        then: Sequence[str] | None = None,
        message_id: str | UUID | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        """Give a message to the endpoint `to`, or else to each bus that handles its type."""
        self._act(
            partial(self._harness.deliver, message, to=to, then=then, message_id=message_id, headers=headers)
        )

    def reply(self, message: object, *, to: object) -> None:
        """Answer a message that a bus sent. `to` is that message, or its class for the oldest unanswered."""
        self._act(partial(self._harness.reply, message, to=to))

    def advance(self, by: timedelta) -> None:
        """Move the clock, stopping at each timeout and retry on the way."""
        self._act(partial(self._harness.advance, by))

    def wait_for(self, call: Awaitable[T]) -> T:
        """Await any call of a bus, such as `cancel`, moving the clock towards its deadline."""
        return self._act(partial(self._harness.wait_for, call))

    # Looking

    @property
    def now(self) -> datetime:
        return self._harness.now

    @property
    def sent(self) -> list[object]:
        """All that the buses sent or published, in order, but for what was rolled back."""
        return self._up_to_date().sent

    def sent_of(self, cls: type[T], *, to: str | None = None) -> list[T]:
        return self._up_to_date().sent_of(cls, to=to)

    def published_of(self, cls: type[T]) -> list[T]:
        return self._up_to_date().published_of(cls)

    @property
    def poisoned(self) -> list[PoisonedMessage]:
        return self._harness.poisoned

    @overload
    def find(
        self, saga: Process[Data], key: Key, *, linked_by: str | None = None, include_completed: bool = False
    ) -> Data | None: ...
    @overload
    def find(self, saga: Definition[T], key: Key, *, include_completed: bool = False) -> T | None: ...
    def find(self, saga: Any, key: Key, **options: Any) -> Any:
        """Handle what has been sent, and then give the saga's state."""
        self.settle()
        return self._run(partial(self._harness.find, saga, key, **options))

    def _up_to_date(self) -> Harness:
        for row in self._outbox.take_committed():
            self._harness.see(row)
        return self._harness

    def _act(self, action: Callable[[], Coroutine[Any, Any, T]]) -> T:
        async def act() -> T:
            await self._outbox.hand_over()
            result = await action()
            while await sync_to_async(self._outbox.take_committed)():  # A handler has sent in a transaction.
                await self._outbox.hand_over()
                await self._harness.settle()
            return result

        self._up_to_date()
        return self._run(act)

    def _run(self, action: Callable[[], Coroutine[Any, Any, T]]) -> T:
        if (runner := self._runner) is None:
            raise UsageError(
                "This harness is not running. Use it inside `with DjangoHarness(...) as harness:`."
            )
        tests_own = copy_context()

        def on_our_loop() -> T:
            context = copy_context()
            self._harness.lead_back(context, tests_own)
            return runner.run(action(), context=context)

        async def run() -> T:
            try:
                return await sync_to_async(on_our_loop, thread_sensitive=False)()
            finally:
                # A thread's next `async_to_sync` goes to the loop that last called it, and ours has paused.
                await sync_to_async(lambda: None)()

        return async_to_sync(run)()


class _TestsThread(Executor):
    def submit(self, function: Callable[..., T], /, *arguments: Any, **options: Any) -> Future[T]:
        call = sync_to_async(function)(*arguments, **options)
        return asyncio.run_coroutine_threadsafe(call, asyncio.get_running_loop())


class _OnTheTestsThread(Harness):
    def see(self, row: TimeoutRecord) -> None:
        self._observe(None, read_payload(row.payload).envelope(), None)

    def lead_back(self, context: Context, tests_own: Context) -> None:
        """Give handlers the variables by which `sync_to_async` finds this call's waiting thread."""
        added = [(it, value) for it, value in context.items() if tests_own.get(it, it) is not value]
        for worker in self._workers:
            for handlers in (worker.runtime.context, worker.session.runtime.context):
                for variable, value in added:
                    handlers.run(variable.set, value)

    def _adapters_for(self, bus: Bus) -> Adapters:
        return replace(super()._adapters_for(bus), thread=_TestsThread())


class _TestOutbox:
    """It writes to the test database, where only the test's connection can see which rows were kept."""

    def __init__(self, alias: str) -> None:
        self.timeouts: ITimeoutStore = InMemoryTimeoutStore()
        self._alias = alias
        self._database = DjangoDatabase(alias)
        self._written: list[TimeoutRecord] = []
        self._committed: list[TimeoutRecord] = []

    async def prepare(self) -> None:
        pass

    async def write(self, transaction: object, rows: Sequence[TimeoutRecord], *, blocking: bool) -> None:
        await outbox_in(self._database._as_store()).write(transaction, rows, blocking=blocking)
        self._written += rows

    async def backlog(self, endpoint: str) -> None:
        return None

    def take_committed(self) -> list[TimeoutRecord]:
        written, self._written = self._written, []
        connection, kept = connections[self._alias], []
        # On SQLite, a rollback may have taken the table too.
        if written and "servicebus_timeouts" in connection.introspection.table_names():
            with connection.cursor() as cursor:
                for row in written:
                    cursor.execute("DELETE FROM servicebus_timeouts WHERE id = %s", [row.id])
                    kept += [row] * cursor.rowcount
        self._committed += kept
        return kept

    async def hand_over(self) -> None:
        """Put the rows that were kept where the workers relay them from."""
        while self._committed:
            await self.timeouts.schedule(self._committed.pop(0))
