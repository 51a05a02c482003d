"""The real engine and the real JSON, on memory parts and a clock that the test moves."""

import asyncio
from collections.abc import Awaitable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, nullcontext, suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from typing import Any, Self, TypeVar, cast, overload
from uuid import UUID, uuid4

from servicebus.bus import Bus, view_of
from servicebus.dsl.definition import Definition
from servicebus.endpoint.adapters import Adapters
from servicebus.endpoint.resources import Resource
from servicebus.endpoint.worker import Worker
from servicebus.engine.definition import SagaDefinition
from servicebus.engine.storage import Storage
from servicebus.errors import (
    ConcurrencyError,
    DuplicateSagaError,
    NewerStateError,
    Postpone,
    RetryLater,
    SagaNotFoundError,
    UnavailableError,
    UsageError,
)
from servicebus.formats.notices import NOTICE
from servicebus.messages import headers as h
from servicebus.messages.addresses import is_reply_queue
from servicebus.messages.checks import check_duration
from servicebus.messages.codec import message_codec
from servicebus.messages.envelope import Envelope
from servicebus.messages.identity import key_text
from servicebus.messages.lineage import ancestors
from servicebus.patterns.chunks import is_chunk
from servicebus.pipeline.incoming import FailedCopy
from servicebus.pipeline.lines import PutOff
from servicebus.pipeline.poison import PoisonedMessage
from servicebus.pipeline.routing import Router, with_slip
from servicebus.pipeline.shared_store import ISharedTimers, SharedStore
from servicebus.ports.clock import to_millis
from servicebus.ports.outbox import IOutbox
from servicebus.ports.store import ISagaStore, ITimeoutStore
from servicebus.processes.data import Data, Key
from servicebus.processes.process import Process
from servicebus.stores.memory import InMemorySagaStore
from servicebus.testing.outbox import CommittedOutbox
from servicebus.testing.virtual_time import VirtualClock, watched
from servicebus.transports.memory import InMemoryTransport

T = TypeVar("T")

_SENDER = "servicebus.harness"
_TURNS_TO_SEND = 10
_INTERNAL = frozenset({h.SAGA_TIMEOUT, h.SAGA_LINK, h.PAGE, h.RETURNED})
# These ask for another go, and are no fault of a handler's.
_NOT_FAULTS = (ConcurrencyError, DuplicateSagaError, NewerStateError, Postpone, RetryLater, UnavailableError)
_NOT_THE_TESTS = (Exception, asyncio.CancelledError, GeneratorExit, KeyboardInterrupt, SystemExit)


@dataclass(frozen=True, slots=True)
class _StandInTransactions:
    native: object

    async def check_transactions(self) -> None:
        """A stand-in is always there."""

    def transaction(self) -> AbstractAsyncContextManager[object]:
        return nullcontext(self.native)

    def _blocking_transaction(self, thread: object, context: object) -> AbstractAsyncContextManager[object]:
        return self.transaction()


async def _let_tasks_run() -> None:
    for _ in range(_TURNS_TO_SEND):
        await asyncio.sleep(0)


def _archive_of(saga: SagaDefinition) -> ISagaStore | None:
    """A URL names a real database, which a test must not write to."""
    return InMemorySagaStore() if isinstance(saga.archive, str) else saga.archive


class Harness:
    """Runs buses together inside `async with`. Each action returns when all that it caused is done.

    `resources` replaces resources with stand-ins, and `store` replaces the memory store. On a store with no
    transactions, `transaction` stands in for `context.transaction`. With `raise_errors=False`, a handler's
    error only follows the retry policy.
    """

    def __init__(
        self,
        *buses: Bus,
        resources: Mapping[Resource[Any], object] | None = None,
        store: ISagaStore | None = None,
        transaction: object = None,
        raise_errors: bool = True,
        start: datetime = datetime(2030, 1, 1, tzinfo=UTC),
    ) -> None:
        if not buses or not all(isinstance(bus, Bus) for bus in buses):
            raise UsageError("A Harness needs the buses to run, as in Harness(orders, payments).")
        if start.utcoffset() is None:
            raise UsageError(f"The Harness's start, {start}, has no time zone. Give it a tzinfo.")
        self.store: ISagaStore = InMemorySagaStore() if store is None else store
        self._buses = buses
        self._stand_ins = dict(resources or {})
        self._transactions = None if transaction is None else _StandInTransactions(transaction)
        self._raise_errors = raise_errors
        self._clock = VirtualClock(start.astimezone(UTC))
        self._transport = InMemoryTransport(clock=self._clock, create_queues=True)
        self._transport.observer = self._observe
        timeouts = getattr(self.store, "timeouts", None)
        self._timeouts = watched(
            timeouts if isinstance(timeouts, ITimeoutStore) else InMemorySagaStore().timeouts, self._clock
        )
        shared = SharedStore.of(self.store) or SharedStore.of(InMemorySagaStore())
        assert shared is not None
        timers = self._timeouts if shared.timers is timeouts else watched(shared.timers, self._clock)
        self._shared = replace(shared, timers=cast(ISharedTimers, timers), notes=InMemorySagaStore())
        handled = {name for bus in buses for name in view_of(bus).subscriptions()}
        self._router = Router(_SENDER, {}, handled, {})
        self._stack = AsyncExitStack()
        self._workers: list[Worker] = []
        self._errors: list[BaseException] = []
        self._sent: dict[tuple[str | None, ...], Envelope] = {}
        self._answered: set[str | None] = set()
        self._delivered: set[str | None] = set()
        self._traffic = 0

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as stack:
            for bus in self._buses:
                stack.enter_context(view_of(bus).running_on(self._adapters_for(bus)))
                # Every subscription exists before any bus can publish.
                await stack.enter_async_context(bus)
            for bus in self._buses:
                worker = await stack.enter_async_context(view_of(bus).working_without_jobs())
                worker.receiver.pipeline.failure_observers.append(self._note)
                self._workers.append(worker)
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        self._workers.clear()
        await self._stack.aclose()

    # Acting

    async def deliver(
        self,
        message: object,
        *,
        to: str | None = None,
        then: Sequence[str] | None = None,
        message_id: str | UUID | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        """Give a message to the endpoint `to`, or else to each bus that handles its type."""
        name = self._router.codec(message).name
        kinds = {name, *ancestors(type(message))}
        queues = [to] if to else [bus.name for bus in self._buses if kinds & view_of(bus).subscriptions()]
        if not queues:
            raise UsageError(
                f"No bus in this harness handles {name}. For a reply use harness.reply, and for a timeout "
                "harness.advance."
            )
        if to and all(bus.name != to for bus in self._buses) and not is_reply_queue(to):
            raise UsageError(f"This harness has no bus called {to!r}. Check its spelling, or add that bus.")
        id = str(uuid4()) if message_id is None else key_text(message_id, "The message_id")
        self._delivered.add(id)
        headers = headers if then is None else with_slip(headers, then)
        for queue in dict.fromkeys(queues):
            outgoing = self._router.compose(
                message, id=id, to=queue, headers=headers, now=to_millis(self.now)
            )
            await self._running()[0].session.sender.post(outgoing.envelope())
        await self.settle()

    async def reply(self, message: object, *, to: object) -> None:
        """Answer a message that a bus sent. `to` is that message, or its class for the oldest unanswered."""
        await self.settle()
        cls: type[Any] = to if isinstance(to, type) else type(to)
        codec = message_codec(cls)
        matches = [e for e in self._of(cls) if to is cls or codec.decode(e.body, e.headers) == to]
        if not matches:
            raise AssertionError(f"There is no {to!r} to reply to. These were sent: {self.sent}")
        request = next((e for e in matches if e.message_id not in self._answered), matches[-1])
        self._answered.add(request.message_id)
        address = request.text(h.REQUEST_ID)
        await self.deliver(
            message, to=request.text(h.SOURCE), headers={h.RESPONSE_ID: address} if address else None
        )

    async def advance(self, by: timedelta) -> None:
        """Move the clock, stopping at each timeout and retry on the way."""
        end = self.now + check_duration("The time to advance by", by)
        await self.settle()
        while self.now < end:
            self._clock.time = min(filter(None, (self._clock.next_stop(), self._transport.next_due(), end)))
            await self.settle()

    async def wait_for(self, call: Awaitable[T]) -> T:
        """Await a request, a gather or a `wait`, moving the clock towards its deadline."""
        task = asyncio.ensure_future(call)
        try:
            while not task.done():
                traffic = self._traffic
                await self.settle()
                await asyncio.wait([task], timeout=0.001)
                # A message that has just passed may have changed a saga, which its waiters must see first.
                quiet = not (task.done() or self._busy()) and traffic == self._traffic
                if quiet and (deadline := self._clock.next_alarm) is not None:
                    stops = (self._clock.next_stop(), self._transport.next_due(), deadline)
                    self._clock.time = max(self.now, min(stop for stop in stops if stop is not None))
            await self.settle()
            return task.result()
        finally:
            task.cancel()

    async def settle(self) -> None:
        """Finish all that can happen now. Needed only after the test itself has used `bus.send`."""
        workers = self._running()
        # A request that the test has just begun in a task needs a few turns of the loop to reach its queue.
        await _let_tasks_run()
        while True:
            self._transport.release_due()
            while self._busy():
                await asyncio.sleep(0)
                for worker in workers:
                    await worker.finish()
                    if worker.receiver.broken.done():
                        raise worker.receiver.broken.result()
            started = False
            for job in (job for worker in workers for job in worker.jobs):
                with suppress(UnavailableError):
                    while await job.work():
                        pass
                # What one job starts may end during the next, and leave more to do.
                started = started or self._busy()
            if started:
                continue
            for watcher in (it for worker in workers for it in worker.session.sagas.watchers.values()):
                if await watcher.read_all():
                    await _let_tasks_run()
            if not self._busy():
                break
        for keeper in (worker.schedules for worker in workers):
            if keeper is not None and keeper.is_asking:
                self._clock.stop_at(self.now + timedelta(seconds=10))
        self._clock.ring_alarms()
        errors, self._errors = self._errors, []
        if errors:
            raise errors[0]

    # Looking

    @property
    def now(self) -> datetime:
        return self._clock.now()

    @property
    def sent(self) -> list[object]:
        """All that the buses sent or published, in order. A repeat under one id counts once."""
        codecs = {codec.name: codec for bus in self._buses for codec in view_of(bus).sent_types.values()}
        known = {name: cls for bus in self._buses for name, cls in bus.message_types.items()}
        # Only a handler's annotation has the types of a generic class.
        codecs = {name: it for name, it in codecs.items() if isinstance(known.get(name, object), type)}
        codecs = {name: message_codec(cls) for name, cls in known.items()} | codecs
        return [
            codecs[name].decode(e.body, e.headers) if (name := e.type_name or "") in codecs else e
            for e in self._sent.values()
        ]

    def sent_of(self, cls: type[T], *, to: str | None = None) -> list[T]:
        """Those of `sent` that have this type; with `to`, only those sent to that queue."""
        envelopes = [e for e in self._of(cls) if to is None or e.text(h.DESTINATION) == to]
        return [message_codec(cls).decode(envelope.body, envelope.headers) for envelope in envelopes]

    def published_of(self, cls: type[T]) -> list[T]:
        """Those of `sent` that have this type and were published."""
        return [
            message_codec(cls).decode(e.body, e.headers)
            for e in self._of(cls)
            if h.DESTINATION not in e.headers
        ]

    @property
    def poisoned(self) -> list[PoisonedMessage]:
        queues = dict.fromkeys(bus.error_queue for bus in self._buses)
        return [PoisonedMessage(envelope) for queue in queues for envelope in self._transport.peek(queue)]

    @overload
    async def find(
        self, saga: Process[Data], key: Key, *, linked_by: str | None = None, include_completed: bool = False
    ) -> Data | None: ...
    @overload
    async def find(self, saga: Definition[T], key: Key, *, include_completed: bool = False) -> T | None: ...
    async def find(self, saga: Any, key: Key, **options: Any) -> Any:
        """`Bus.find`, on the bus that includes the saga."""
        owners = (bus for bus in self._buses if any(it is saga._definition for it in view_of(bus).sagas))
        return await next(owners, self._buses[0]).find(saga, key, **options)

    def _adapters_for(self, bus: Bus) -> Adapters:
        storages = {
            saga.name: Storage.of(
                saga, bus.name, self.store, self._timeouts, self._transactions, _archive_of(saga)
            )
            for saga in view_of(bus).sagas
        }
        return Adapters(
            self._transport,
            storages,
            (self.store, *(storage.archive for storage in storages.values())),
            self._clock,
            stand_ins=self._stand_ins,
            alarm=self._clock.set_alarm,
            outbox=self._outbox() if view_of(bus).has_outbox else None,
            shared=self._shared,
            time_passes=False,
        )

    def _outbox(self) -> IOutbox:
        outbox = getattr(self.store, "outbox", None)
        return outbox if isinstance(outbox, IOutbox) else CommittedOutbox(self._timeouts)

    def _running(self) -> list[Worker]:
        if not self._workers:
            raise UsageError(
                "This harness is not running. Use it inside `async with Harness(...) as harness:`."
            )
        return self._workers

    def _busy(self) -> bool:
        return self._transport.busy() or any(worker.busy for worker in self._workers)

    def _of(self, cls: type) -> list[Envelope]:
        name = message_codec(cls).name
        return [envelope for envelope in self._sent.values() if envelope.type_name == name]

    def _observe(self, queue: str | None, envelope: Envelope, delay: timedelta | None) -> None:
        self._traffic += 1
        if is_chunk(envelope):
            if envelope.body:
                self._sent.setdefault((envelope.text(h.STREAM_ID), envelope.text(h.SEQUENCE)), envelope)
            return
        # A forwarded slip keeps its source, and has a new id.
        ours = envelope.text(h.SOURCE) == _SENDER and envelope.message_id in self._delivered
        internal = not _INTERNAL.isdisjoint(envelope.headers)
        if not ours and not internal and not (envelope.type_name or "").startswith((h.FAULT_TYPE, NOTICE)):
            self._sent.setdefault(
                (envelope.message_id, envelope.type_name, envelope.text(h.DESTINATION)), envelope
            )

    def _note(self, failed: FailedCopy) -> None:
        error = failed.failure.error
        early = isinstance(error, SagaNotFoundError) and error.may_be_early
        if self._raise_errors and not early and not isinstance(error, (PutOff, *_NOT_FAULTS)):
            # A failed check of pytest's is no Exception, and should reach the test as it was raised.
            cause = error.__cause__ if isinstance(error, UsageError) else None
            self._errors.append(error if cause is None or isinstance(cause, _NOT_THE_TESTS) else cause)
