"""Reaching an endpoint's sagas without a message: looking at them, and calling them."""

from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any
from uuid import uuid4

from servicebus.dsl.effects import short_text
from servicebus.endpoint import resources
from servicebus.endpoint.adapters import Adapters
from servicebus.endpoint.erasing import Eraser
from servicebus.endpoint.registry import Registry
from servicebus.endpoint.resources import Resource
from servicebus.engine.definition import SagaDefinition, SagaState, Step, Transition
from servicebus.engine.history import History, HistoryEntry
from servicebus.engine.inputs import Cancel, Input
from servicebus.engine.links import Links
from servicebus.engine.replay import Difference, replay
from servicebus.engine.runner import SagaRunner
from servicebus.engine.storage import Storage
from servicebus.engine.watching import Watcher
from servicebus.errors import UnavailableError, UsageError
from servicebus.formats.record import Loaded
from servicebus.messages import headers as h
from servicebus.messages.envelope import Envelope
from servicebus.messages.identity import key_text, mark_of
from servicebus.pipeline.incoming import Incoming
from servicebus.pipeline.runtime import Runtime


class SagaAccess:
    def __init__(
        self,
        registry: Registry,
        adapters: Adapters,
        runtime: Runtime,
        open_stores: Callable[[], Awaitable[None]],
        eraser_of: Callable[[SagaRunner], Eraser],
    ) -> None:
        self._registry = registry
        self._adapters = adapters
        self._runtime = runtime
        self._open_stores = open_stores
        self._workers_resources: dict[int, Mapping[Resource[Any], object]] = {}
        self.runners = {name: SagaRunner(storage, runtime) for name, storage in adapters.storages.items()}
        self._erasers = {name: eraser_of(runner) for name, runner in self.runners.items()}
        for name, runner in self.runners.items():
            runner.retention.look_again = self._erasers[name].look_again
        self.watchers = {
            name: Watcher(
                it.data_type,
                open_stores,
                partial(self._load_even_if_erased, it.definition),
                adapters.clock,
                adapters.alarm,
            )
            for name, it in adapters.storages.items()
        }

    def close(self) -> None:
        for runner in self.runners.values():
            runner.abandon(self._runtime)
        for watcher in self.watchers.values():
            watcher.close()

    @contextmanager
    def borrowing(self, opened: Mapping[Resource[Any], object]) -> Iterator[None]:
        """Let calls use a worker's resources, some of which could not be opened a second time."""
        self._workers_resources[id(opened)] = opened
        try:
            yield
        finally:
            del self._workers_resources[id(opened)]

    def included(self, saga: SagaDefinition) -> Storage:
        """Give the saga's storage, which may not be open yet."""
        if not any(included is saga for included in self._registry.sagas):
            raise UsageError(
                f"{saga.name} is not part of endpoint {self._registry.name!r}. Call bus.include first."
            )
        return self._adapters.storages[saga.name]

    async def storage(self, saga: SagaDefinition) -> Storage:
        storage = self.included(saga)
        await self._open_stores()
        return storage

    async def eraser(self, saga: SagaDefinition) -> Eraser:
        try:
            await self.storage(saga)
        except UnavailableError as error:
            raise type(error)(f"{error} Nothing was erased.") from error
        return self._erasers[saga.name]

    def watcher(self, saga: SagaDefinition) -> Watcher:
        return self.watchers[self.included(saga).definition.name]

    async def load(self, saga: SagaDefinition, key: str) -> Loaded | None:
        """Load the saga, with its fields in the shape that this code expects."""
        loaded = await self._load_even_if_erased(saga, key)
        return None if loaded is None or loaded.erased else loaded

    async def _load_even_if_erased(self, saga: SagaDefinition, key: str) -> Loaded | None:
        storage = await self.storage(saga)
        if (loaded := await storage.load(key)) is not None and not loaded.erased:
            version = loaded.bookkeeping.state_version if loaded.bookkeeping else 1
            loaded.fields = storage.upgraded(key, loaded.fields, version)
        return loaded

    async def find(
        self, saga: SagaDefinition, key: object, linked_by: str | None, include_completed: bool
    ) -> Any:
        text, link = key_text(key, "The saga key"), None
        if linked_by is not None:
            if (link := await Links(await self.storage(saga)).find(linked_by, text)) is None:
                return None
            text = link.key
        if (loaded := await self.load(saga, text)) is None:
            return None
        bookkeeping = loaded.bookkeeping
        if link is not None and (bookkeeping is None or bookkeeping.instance != link.instance):
            return None
        if bookkeeping is not None and bookkeeping.closed_at is not None and not include_completed:
            return None
        return saga.read(loaded.fields, text)

    async def history(self, saga: SagaDefinition, key: object, last: int | None) -> list[HistoryEntry]:
        storage, text = await self.storage(saga), key_text(key, "The saga key")
        if (loaded := await storage.load(text)) is None or loaded.bookkeeping is None:
            return []
        history = History(storage.store, storage.data_type)
        return await history.read(text, loaded.fields, loaded.bookkeeping, last)

    async def replay(self, saga: SagaDefinition, history: Sequence[HistoryEntry]) -> Difference | None:
        storage, runtime = await self.storage(saga), self._runtime
        needed = self._registry.resources if saga.style.does_io or runtime.middleware else ()
        async with AsyncExitStack() as stack:
            with resources.seeing(await resources.open_all(needed, self._adapters.stand_ins, stack)):
                return await replay(storage, history, runtime)

    async def cancel(self, saga: SagaDefinition, key: object, reason: str, step: Step | None = None) -> bool:
        """Give False if it had ended. A handler gets the resources of a worker here, or else new ones."""
        step, text = step or saga.style.description.cancel, key_text(key, "The saga key")
        assert step is not None
        decide, needed = step.decide, self._registry.resources if step.role is not None else ()
        async with AsyncExitStack() as stack:
            given = next(iter(self._workers_resources.values()), self._adapters.stand_ins)
            opened = await resources.open_all(needed, given, stack)

            async def with_resources(
                incoming: Incoming, state: SagaState, runtime: Runtime
            ) -> Transition | None:
                with resources.seeing(opened):
                    return await decide(incoming, state, runtime)

            step = replace(step, decide=with_resources)
            return await self.call(saga, text, step, Cancel(short_text(reason)), None) is not None

    async def call(
        self, saga: SagaDefinition, key: str, step: Step, message: object, id: object
    ) -> Transition | None:
        """Apply the message as a worker would, once for each `id`. Gives None if nothing changed."""
        await self.storage(saga)
        runner, runtime = self.runners[saga.name], self._runtime
        message_id = str(uuid4()) if id is None else key_text(id, "The idempotency_key")
        headers = {h.MESSAGE_ID: message_id, h.TYPE_NAME: step.codec.name}
        envelope = Envelope(step.codec.encode(message, headers).encode(), headers)
        incoming, mark = Incoming(envelope, message_id, step.codec), mark_of(message_id, step.name)
        try:
            input = Input(step, incoming, mark, runtime, span=runtime.telemetry.current_span())
            return await runner.call(key, input)
        finally:
            # This process may run no worker. If this fails, the sweeper sends the effects once more.
            with suppress(UnavailableError):
                await runner.sweeper.clear_confirmed_of(key)
