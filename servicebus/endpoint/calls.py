"""The bus's calls that look at a saga, or act on it, without a message."""

from collections.abc import Sequence
from typing import Any, overload

from servicebus.dsl.definition import Definition
from servicebus.dsl.model import Answer, Instance, Payload, Query, Signal, State
from servicebus.endpoint.erasing import Erased
from servicebus.endpoint.registry import Registry
from servicebus.endpoint.shared import SharedSession
from servicebus.engine.definition import Includable
from servicebus.engine.history import HistoryEntry
from servicebus.engine.replay import Difference
from servicebus.errors import SagaNotFoundError, UsageError
from servicebus.messages.checks import check_count
from servicebus.messages.identity import key_text
from servicebus.processes.data import Data, Key
from servicebus.processes.process import Process
from servicebus.workflows import Participant, WorkflowClient, WorkflowDefinition


class Calls:
    _registry: Registry
    _shared: SharedSession

    @overload
    async def find(
        self, saga: Process[Data], key: Key, *, linked_by: str | None = None, include_completed: bool = False
    ) -> Data | None: ...
    @overload
    async def find(
        self, saga: Definition[State], key: Key, *, include_completed: bool = False
    ) -> State | None: ...
    async def find(
        self, saga: Includable, key: Key, *, linked_by: str | None = None, include_completed: bool = False
    ) -> Any:
        """A copy of the saga's data, or None. With `linked_by`, `key` is the value of that second key."""
        return await self._shared.get().sagas.find(saga._definition, key, linked_by, include_completed)

    async def history(
        self, saga: Includable | WorkflowDefinition, key: Key, *, last: int | None = None
    ) -> list[HistoryEntry]:
        """The transitions under this key, oldest first: all that are kept, or the `last` few."""
        if last is not None:
            check_count("The number of entries in last=", last)
        return await self._shared.get().sagas.history(self._registry.definition_of(saga), key, last)

    async def replay(
        self,
        saga: Includable | WorkflowDefinition,
        history: Sequence[HistoryEntry],
        *,
        allow_io: bool = False,
    ) -> Difference | None:
        """Run a history through today's handlers, and give the first difference. Nothing is saved or sent."""
        definition = self._registry.definition_of(saga)
        if definition.style.does_io and not allow_io:
            raise UsageError(
                f"Replaying {definition.name} runs its handlers again, with any call that they make to other "
                "systems. If that is harmless here, pass allow_io=True."
            )
        return await self._shared.get().sagas.replay(definition, history)

    def workflow(self, definition: WorkflowDefinition) -> WorkflowClient:
        """The way to start, await and mend the instances of a workflow that this bus includes."""
        orchestrator = self._registry.workflows.orchestrator_of(definition)
        included = orchestrator.versions[definition.version]
        return WorkflowClient(included, orchestrator, lambda: self._shared.get().sagas)

    async def cancel(self, saga: Process[Any] | Definition[Any], key: Key, reason: str) -> bool:
        """End an open instance as cancelled, running a process's `on_cancel` here. False if it had ended."""
        if not isinstance(saga, Includable) or saga._definition.style.description.cancel is None:
            raise UsageError(
                f"bus.cancel is for a Process, or what define_saga(...).build() gives, not {saga!r}."
            )
        return await self._shared.get().sagas.cancel(saga._definition, key, reason)

    async def erase(self, saga: Includable | WorkflowDefinition | Participant, key: Key) -> Erased:
        """Remove the saga's data from its stores and the poison queue. An open one ends, and no handler runs.

        If this raises, call it again.
        """
        if not isinstance(saga, Includable | WorkflowDefinition):
            raise UsageError(f"bus.erase takes what was given to bus.include, not {saga!r:.100}.")
        text = key_text(key, "The saga key")
        return await (await self._shared.get().sagas.eraser(self._registry.definition_of(saga))).erase(text)

    # For sagas that `define_saga` made.

    async def instance(self, saga: Definition[State], key: Key) -> Instance[State] | None:
        """Give the saga's state, status and outcome, whether it is open or has ended."""
        text = key_text(key, "The saga key")
        loaded = await self._shared.get().sagas.load(_built(saga)._definition, text)
        return None if loaded is None else saga._instance(text, loaded)

    @overload
    async def signal(
        self, saga: Definition[Any], key: Key, signal: Signal[None], *, idempotency_key: Key | None = None
    ) -> bool: ...
    @overload
    async def signal(
        self,
        saga: Definition[Any],
        key: Key,
        signal: Signal[Payload],
        payload: Payload,
        *,
        idempotency_key: Key | None = None,
    ) -> bool: ...
    async def signal(
        self,
        saga: Definition[Any],
        key: Key,
        signal: Signal[Any],
        payload: object = None,
        *,
        idempotency_key: Key | None = None,
    ) -> bool:
        """Run its handler here, and save the transition. False if it has had that idempotency key."""
        step, message = _built(saga)._signal(signal, payload)
        sagas, text = self._shared.get().sagas, key_text(key, "The saga key")
        return await sagas.call(saga._definition, text, step, message, idempotency_key) is not None

    async def query(self, saga: Definition[Any], key: Key, query: Query[Answer]) -> Answer:
        """Give the query's answer, from a copy of the saved state. Nothing is written."""
        if (instance := await self.instance(saga, key)) is None:
            raise SagaNotFoundError.of(saga.name, str(key))
        answer: Answer = saga._answer(query, instance)
        return answer


def _built(saga: Definition[State]) -> Definition[State]:
    if not isinstance(saga, Definition):
        raise UsageError(f"This call is for what define_saga(...).build() gives, not for {saga!r}.")
    return saga
