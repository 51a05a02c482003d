"""Sending inside the caller's transaction: the message becomes a row, which a worker relays."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Final, Protocol, TypeVar
from uuid import uuid4

from servicebus.endpoint.composing import compose_publish, compose_send
from servicebus.endpoint.registry import Registry
from servicebus.errors import ConfigurationError, UnavailableError, UsageError
from servicebus.formats.timers import outbox_queue, write_payload
from servicebus.messages.outgoing import Outgoing
from servicebus.ports.clock import IClock, from_millis
from servicebus.ports.store import Backlog, ITimeoutStore, TimeoutRecord

T = TypeVar("T")

AT_ONCE: Final = object()
"""The default of `transaction=`. None would not do, since Django's `with atomic() as it` gives None."""


@dataclass(frozen=True, slots=True)
class Caller:
    transaction: object
    blocking: bool
    """If so, the write runs with no event loop, and must await nothing that suspends."""

    async def aside(self, call: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Run a call of the store's own, which needs an event loop."""
        if not self.blocking:
            return await call()
        with ThreadPoolExecutor(1, thread_name_prefix="servicebus-outbox") as thread:
            return thread.submit(lambda: asyncio.run(call())).result()


class IOutbox(Protocol):
    @property
    def timeouts(self) -> ITimeoutStore:
        """Where workers find the rows."""

    async def prepare(self) -> None:
        """Do now what the first `write` would have to."""

    async def write(self, caller: Caller, rows: Sequence[TimeoutRecord]) -> None:
        """Add the rows to the caller's transaction, if it is one whose commit `timeouts` will show."""

    async def backlog(self, line: str) -> Backlog | None:
        """The rows that have not left, whoever has leased them. None if it cannot tell."""


class OutboxSender:
    """Needs no connection to the broker, and so no `async with bus`."""

    def __init__(self, registry: Registry, find: Callable[[], tuple[IOutbox | None, IClock]]) -> None:
        self._registry = registry
        self._find = find

    async def prepare(self) -> None:
        if (outbox := self._find()[0]) is not None:
            # Ordinary sends do not need the database, and the first write tries again.
            with suppress(UnavailableError):
                await outbox.prepare()

    def send(self, caller: Caller, *arguments: Any) -> Coroutine[Any, Any, None]:
        return self._write(caller, compose_send, arguments)

    def publish(self, caller: Caller, *arguments: Any) -> Coroutine[Any, Any, None]:
        return self._write(caller, compose_publish, arguments)

    async def _write(
        self, caller: Caller, compose: Callable[..., list[Outgoing]], arguments: Sequence[object]
    ) -> None:
        if caller.transaction is None:
            raise UsageError(
                "transaction= is None, so the message would leave whatever became of your rows. Nothing was "
                "sent. Pass your session or connection (with Django, django.db.connection), or leave it out."
            )
        outbox, clock = self._find()
        if outbox is None:
            raise ConfigurationError(
                f"Bus {self._registry.name!r} has no outbox, so no worker would relay a message sent with "
                "transaction=. Give the Bus outbox=True for its own store, or outbox=<your database's URL>."
            )
        if messages := compose(self._registry.router(), clock.now(), *arguments):
            await outbox.write(caller, list(map(_row, messages)))


def _row(message: Outgoing) -> TimeoutRecord:
    # An id of its own, since one message id may go to several queues, or be sent again on purpose.
    payload = write_payload(message)
    return TimeoutRecord(str(uuid4()), outbox_queue(message.source), from_millis(message.created_at), payload)


def run_here(write: Awaitable[None]) -> None:
    """Run a blocking caller's write to its end in this thread, which its connection may be bound to."""
    for _ in write.__await__():
        raise AssertionError("A blocking write waited for an event loop.")
