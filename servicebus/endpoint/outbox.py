"""A message that is sent in the caller's transaction becomes a row, which a worker relays."""

from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Final
from uuid import uuid4

from servicebus.endpoint.composing import compose_publish, compose_send
from servicebus.endpoint.registry import Registry
from servicebus.errors import ConfigurationError, UnavailableError, UsageError
from servicebus.formats.timers import outbox_queue, write_payload
from servicebus.messages.outgoing import Outgoing
from servicebus.ports.clock import IClock, from_millis
from servicebus.ports.outbox import IOutbox
from servicebus.ports.store import TimeoutRecord

AT_ONCE: Final = object()
"""`transaction=` defaults to this, and not to None, which Django's `with atomic() as it` gives."""


@dataclass(frozen=True, slots=True)
class Caller:
    transaction: object
    blocking: bool


def outbox_in(store: object) -> IOutbox:
    if not isinstance(outbox := getattr(store, "outbox", None), IOutbox):
        raise ConfigurationError(
            f"The outbox cannot be in a store of type {type(store).__name__}, which shares no transaction "
            "with an application. Give outbox= the URL of the application's PostgreSQL, MongoDB or SQLite "
            "database, or give your store an `outbox` that is an IOutbox."
        )
    return outbox


class OutboxSender:
    """It needs no connection to the broker, and so no `async with bus`."""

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

    def compose(self, compose: Callable[..., list[Outgoing]], arguments: Sequence[object]) -> list[Outgoing]:
        return compose(self._registry.router(), self._find()[1].now(), *arguments)

    async def _write(
        self, caller: Caller, compose: Callable[..., list[Outgoing]], arguments: Sequence[object]
    ) -> None:
        if caller.transaction is None:
            raise UsageError(
                "transaction= is None, so the message would leave whatever became of your rows. Nothing was "
                "sent. Pass your session or connection (with Django, django.db.connection), or leave it out."
            )
        if (outbox := self._find()[0]) is None:
            raise ConfigurationError(
                f"Bus {self._registry.name!r} has no outbox, so no worker would relay a message sent with "
                "transaction=. Give the Bus outbox=True for its own store, or outbox=<your database's URL>."
            )
        if messages := self.compose(compose, arguments):
            await outbox.write(caller.transaction, list(map(_row, messages)), blocking=caller.blocking)


def _row(message: Outgoing) -> TimeoutRecord:
    # A row has its own id, since one message id may go to several queues, or be sent again on purpose.
    payload = write_payload(message)
    return TimeoutRecord(str(uuid4()), outbox_queue(message.source), from_millis(message.created_at), payload)


def run_here(write: Awaitable[None]) -> None:
    """Run a blocking caller's write to its end in this thread, which its connection may be bound to."""
    for _ in write.__await__():
        raise UsageError(
            "The outbox awaited an event loop, and bus.blocking() has none. Use `await bus.send`."
        )
