"""Reading and mending the instances of a bus's workflow. Nothing that this gives holds a payload."""

from contextlib import suppress
from copy import deepcopy
from datetime import datetime
from itertools import product
from typing import Any, Unpack, get_args
from uuid import uuid4

import msgspec

from servicebus.bus import Bus, view_of
from servicebus.errors import UsageError
from servicebus.operations.views import NotFoundError
from servicebus.workflows import Payload, Rejected, Status, Succeeded, WorkflowInstance, WorkflowPage
from servicebus.workflows.client import Signature
from servicebus.workflows.core import actions
from servicebus.workflows.core.errors import WorkflowError
from servicebus.workflows.core.instance import Action, ActionName
from servicebus.workflows.core.moves import Moves
from servicebus.workflows.core.names import check_text, effect_id
from servicebus.workflows.core.payloads import Sealed
from servicebus.workflows.core.states import Fact
from servicebus.workflows.listing import WorkflowReader


class InstanceView(msgspec.Struct, frozen=True):
    workflow: str
    version: int
    key: str
    saga_id: str
    status: Status
    paused: bool
    direction: str
    current_step: str
    failure_code: str | None
    created_at: datetime
    payload: str | None
    """Its contract and size."""
    plan: list[str] | None
    timers: dict[str, datetime]
    held_results: int
    journal: list[dict[str, Any]]
    attempts: list[dict[str, Any]]
    transitions: list[dict[str, Any]]
    conflicts: list[dict[str, Any]]
    actions: list[dict[str, Any]]


def workflow_names(bus: Bus) -> list[str]:
    return sorted(view_of(bus).orchestrators)


class Workflow:
    """To read, the bus's stores must be open. Only an action needs the broker."""

    def __init__(self, bus: Bus, name: str | None = None) -> None:
        """`name` may be left out if the bus orchestrates just one."""
        names = workflow_names(bus)
        if not names:
            raise NotFoundError(f"Bus {bus.name!r} orchestrates no workflow. Name the bus that includes it.")
        if name is None and len(names) > 1:
            raise UsageError(f"Bus {bus.name!r} has several workflows. Name one of: {', '.join(names)}.")
        if name is not None and name not in names:
            name = name.removeprefix(f"{bus.name}.")  # As `sagas list` shows it.
        if name is not None and name not in names:
            raise NotFoundError(
                f"Bus {bus.name!r} has no workflow {name!r}. Name one of: {', '.join(names)}."
            )
        self.name = name or names[0]
        self._bus = bus
        self._orchestrator = view_of(bus).orchestrators[self.name]
        data_type = self._orchestrator.saga.data_type_in(bus.name)
        self._listing = WorkflowReader(bus.saga_stores[data_type], data_type)

    async def page(
        self, *, status: Status | None = None, paused: bool = False, after: str | None = None, limit: int
    ) -> WorkflowPage:
        return await self._listing.page(status=status, paused=paused, after=after, limit=limit)

    async def show(self, key: str) -> InstanceView:
        return _view(await self._get(key))

    async def allowed_actions(self, key: str) -> list[ActionName]:
        """Find the actions that the instance would take now, by trying each on a copy."""
        instance = await self._get(key)
        if (definition := self._orchestrator.versions.get(instance.version)) is None:
            return []
        allowed: dict[ActionName, None] = {}
        for name, verdict in product(get_args(ActionName), (Fact.SUCCEEDED, Fact.REJECTED)):
            moves = Moves(definition, deepcopy(instance), instance.created_at)
            with suppress(WorkflowError):
                actions.act(moves, Action(name, "trial", "trial", str(uuid4()), moves.now, verdict))
                allowed[name] = None
        return list(allowed)

    async def act(self, key: str, action: ActionName, **by: Unpack[Signature]) -> InstanceView:
        """Take any action but `settle`."""
        async with self._bus:
            return _view(await getattr(self._bus.workflow(self._orchestrator.newest), action)(key, **by))

    async def settle(
        self, key: str, *, succeeded: bool, output: bytes | None = None, **by: Unpack[Signature]
    ) -> InstanceView:
        """`output` is taken to have the contract that the current step declares."""
        verdict: Succeeded | Rejected = Succeeded() if succeeded else Rejected()
        if output is not None:
            if not succeeded:
                raise UsageError("A step that was rejected has no output. Leave the output out.")
            instance = await self._get(key)
            definition = self._orchestrator.versions.get(instance.version)
            step = definition and definition.step(instance.current_step)
            verdict = Succeeded(Payload(output, step.output_contract) if step else Payload(output))
        async with self._bus:
            return _view(await self._bus.workflow(self._orchestrator.newest).settle(key, verdict, **by))

    async def _get(self, key: str) -> WorkflowInstance:
        if (instance := await self._listing.get(check_text("The business key", key, 256))) is None:
            raise NotFoundError(
                f"No {self.name} has the key {key!r}. It has not started, or its record has expired."
            )
        return instance


def _view(it: WorkflowInstance) -> InstanceView:
    return InstanceView(
        workflow=it.workflow,
        version=it.version,
        key=it.key,
        saga_id=it.saga_id,
        status=it.status,
        paused=it.paused,
        direction=it.direction,
        current_step=it.current_step,
        failure_code=it.failure_code,
        created_at=it.created_at,
        payload=_described(it.start),
        plan=None if it.plan is None else it.plan.steps,
        timers={kind: timer.due_at for kind, timer in it.timers.items()},
        held_results=len(it.held),
        journal=[_whole(each) | {"output": _described(each.output)} for each in it.journal],
        # The effect's id is what a person looks up in the other system.
        attempts=[
            _whole(each) | {"target_effect_id": effect_id(it.saga_id, it.version, each.step, each.target)}
            for each in it.attempts
        ],
        transitions=[_whole(each) for each in it.transitions],
        conflicts=[_whole(each) for each in it.conflicts],
        actions=[_whole(each) for each in it.actions],
    )


def _whole(entry: msgspec.Struct) -> dict[str, Any]:
    """Give the fields under Python's names, with the defaults that the stored form leaves out."""
    return msgspec.structs.asdict(entry)


def _described(sealed: Sealed | None) -> str | None:
    if sealed is None:
        return None
    payload = sealed.open()
    return f"{payload.contract}, {len(payload.data):,} bytes"
