"""A client starts a workflow, waits for it, and mends it."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import NotRequired, Protocol, TypedDict, Unpack
from uuid import UUID

from servicebus.engine.definition import SagaDefinition, Step, Transition
from servicebus.engine.storage import Storage
from servicebus.engine.watching import Watcher
from servicebus.errors import SagaNotFoundError, UsageError
from servicebus.formats.record import Loaded
from servicebus.messages.checks import check_duration
from servicebus.messages.identity import key_text
from servicebus.ports.clock import to_millis
from servicebus.workflows.core import actions, names
from servicebus.workflows.core.definition import WorkflowDefinition
from servicebus.workflows.core.errors import WorkflowError
from servicebus.workflows.core.instance import ActionName, WorkflowInstance
from servicebus.workflows.core.outcomes import Rejected, Succeeded
from servicebus.workflows.core.payloads import Payload, Sealed
from servicebus.workflows.core.states import Fact, Status
from servicebus.workflows.listing import WorkflowPage, WorkflowReader, check_time
from servicebus.workflows.orchestrator import ActionRequest, Orchestrator, Start
from servicebus.workflows.storing import read


class ISagas(Protocol):
    def watcher(self, saga: SagaDefinition) -> Watcher: ...
    async def storage(self, saga: SagaDefinition) -> Storage: ...
    async def load(self, saga: SagaDefinition, key: str) -> Loaded | None: ...
    async def call(
        self, saga: SagaDefinition, key: str, step: Step, message: object, id: object
    ) -> Transition | None: ...


class Signature(TypedDict):
    """It says who acts, and why. Repeating an `operation_id` does nothing more."""

    actor: str
    reason: str
    operation_id: str
    step: NotRequired[str | None]
    revision: NotRequired[int | None]
    """The action is refused unless these two are still the instance's `current_step` and `revision`."""


@dataclass(frozen=True, slots=True)
class Started:
    instance: WorkflowInstance


@dataclass(frozen=True, slots=True)
class AlreadyExists:
    """The same start had been made before, and nothing was sent."""

    instance: WorkflowInstance


class WorkflowClient:
    """`Bus.workflow` gives this. It starts its own version, and reads and mends instances of any."""

    def __init__(
        self, definition: WorkflowDefinition, orchestrator: Orchestrator, sagas: Callable[[], ISagas]
    ) -> None:
        self._workflow = definition
        self._orchestrator = orchestrator
        self._saga = orchestrator.saga
        self._sagas = sagas

    async def start(
        self, key: str | int | UUID, payload: object = None, *, deadline: datetime | None = None
    ) -> Started | AlreadyExists:
        """Start it, once for each key. Another payload, deadline or version raises `WorkflowError`."""
        key, sealed = _key(key), None
        if payload is not None:
            sealed = Sealed.of(payload, self._workflow.steps[0].payload_contract, "The start's payload")
        check_time("deadline", deadline)
        start = Start(self._workflow.version, sealed, None if deadline is None else to_millis(deadline))
        started = await self._sagas().call(self._saga, key, self._orchestrator.start, start, None)
        if started is None:
            return AlreadyExists(await self._existing(key))
        return Started(read(WorkflowInstance, started.fields, key))

    async def get(self, key: str | int | UUID) -> WorkflowInstance | None:
        """Give the instance, with its status, journal, plan and audit trail."""
        loaded = await self._sagas().load(self._saga, key := _key(key))
        return None if loaded is None else read(WorkflowInstance, loaded.fields, key)

    async def wait(
        self, key: str | int | UUID, *, timeout: timedelta = timedelta(minutes=1)
    ) -> WorkflowInstance:
        """Wait until it has ended or needs a person. After a `TimeoutError`, the workflow goes on."""
        key, timeout = _key(key), check_duration("The timeout", timeout)
        watcher = self._sagas().watcher(self._saga)
        return await self._orchestrator.waiters.wait(watcher, self._saga.name, key, timeout)

    async def page(
        self,
        *,
        status: Status | None = None,
        paused: bool = False,
        created_after: datetime | None = None,
        created_before: datetime | None = None,
        after: str | None = None,
        limit: int = 50,
    ) -> WorkflowPage:
        """List instances in order of key, without payloads. `paused` lists only the paused ones."""
        storage = await self._sagas().storage(self._saga)
        reader = WorkflowReader(storage.store, storage.data_type)
        return await reader.page(status, paused, after, limit, (created_after, created_before))

    # These are for operators. Each gives the changed instance, or raises `WorkflowError` and changes nothing.

    async def pause(self, key: str | int | UUID, **by: Unpack[Signature]) -> WorkflowInstance:
        """Hold its results and timers, and send nothing new."""
        return await self._act(key, "pause", by)

    async def resume(self, key: str | int | UUID, **by: Unpack[Signature]) -> WorkflowInstance:
        return await self._act(key, "resume", by)

    async def retry_compensation(self, key: str | int | UUID, **by: Unpack[Signature]) -> WorkflowInstance:
        """Try the plan's first unfinished entry once more, even if it had halted."""
        return await self._act(key, "retry_compensation", by)

    async def retry_resolution(self, key: str | int | UUID, **by: Unpack[Signature]) -> WorkflowInstance:
        """Begin a new round of polls."""
        return await self._act(key, "retry_resolution", by)

    async def settle(
        self, key: str | int | UUID, verdict: Succeeded | Rejected, **by: Unpack[Signature]
    ) -> WorkflowInstance:
        """Say what became of the current step. The promise is as binding as its handler's."""
        if not isinstance(verdict, Succeeded | Rejected):
            raise UsageError(f"settle takes Succeeded() or Rejected(), not a {type(verdict).__name__}.")
        output = None
        if isinstance(verdict, Succeeded) and verdict.output is not None:
            payload = Payload.of(verdict.output)
            output = Sealed.of(payload, payload.contract, "The output")
        return await self._act(key, "settle", by, verdict.fact, output)

    async def close(self, key: str | int | UUID, **by: Unpack[Signature]) -> WorkflowInstance:
        """End it, claiming neither success nor rollback. Its gates are told to start nothing more."""
        return await self._act(key, "close", by)

    async def _act(
        self,
        key: object,
        action: ActionName,
        by: Signature,
        verdict: Fact | None = None,
        output: Sealed | None = None,
    ) -> WorkflowInstance:
        if isinstance(by.get("reason"), str):
            by["reason"] = by["reason"].strip()  # It is prose that a person typed, and identifies nothing.
        actions.check_signature(**by)
        key, authorize = _key(key), self._orchestrator.newest.authorize
        allowed = authorize is None or authorize(by["actor"], action)
        if (await allowed if inspect.isawaitable(allowed) else allowed) is not True:
            text = f"{by['actor']!r} may not {action} a {self._saga.name}. Ask someone who may."
            raise WorkflowError("action_forbidden", text)
        request = ActionRequest(action, **by, verdict=verdict, output=output)
        await self._sagas().call(self._saga, key, self._orchestrator.action, request, None)
        return await self._existing(key)

    async def _existing(self, key: str) -> WorkflowInstance:
        if (instance := await self.get(key)) is None:
            raise SagaNotFoundError.of(self._saga.name, key)
        return instance


def _key(value: object) -> str:
    text = value if isinstance(value, str) else key_text(value, "The business key")
    return names.check_text("The business key", text, 256)
