"""Reading and mending the instances of a bus's workflow. Nothing that this gives holds a payload."""

from contextlib import suppress
from copy import deepcopy
from datetime import datetime
from difflib import get_close_matches
from itertools import product
from typing import Any, Final, Unpack, get_args
from uuid import uuid4

import msgspec

from servicebus.bus import Bus, view_of
from servicebus.errors import UsageError
from servicebus.formats.deliveries import UNSETTLED
from servicebus.operations import workflow_words as words
from servicebus.operations.connections import Connections
from servicebus.operations.deliveries import Delivery, read_deliveries
from servicebus.operations.ignored import IgnoredFieldsError
from servicebus.operations.views import NotFoundError
from servicebus.workflows import (
    Payload,
    Rejected,
    Status,
    Succeeded,
    WorkflowDefinition,
    WorkflowInstance,
    WorkflowPage,
)
from servicebus.workflows.client import Signature
from servicebus.workflows.core import actions, rulings
from servicebus.workflows.core.errors import WorkflowError
from servicebus.workflows.core.instance import Action, ActionName, Attempt
from servicebus.workflows.core.moves import Moves
from servicebus.workflows.core.names import check_text, command_id, effect_id
from servicebus.workflows.core.payloads import Sealed
from servicebus.workflows.core.states import Fact, Phase
from servicebus.workflows.listing import WorkflowReader

_OUTPUTS_COMPARED: Final = 50


class UnderWay(msgspec.Struct, frozen=True):
    """A step's execute or compensation that has no answer, and could still take effect."""

    step: str
    phase: Phase
    warning: str


class FailingCommand(msgspec.Struct, frozen=True):
    """The latest news of an unanswered command that has not succeeded at its owner."""

    step: str
    phase: Phase
    number: int
    delivery: Delivery


class InstanceView(msgspec.Struct, frozen=True):
    workflow: str
    version: int
    key: str
    saga_id: str
    status: Status
    paused: bool
    direction: str
    current_step: str
    revision: int
    """An action that names it is refused if the instance has changed since."""
    waiting_for: str | None
    """One sentence, unless it has ended."""
    failure_code: str | None
    """Why it last called a person, who may have dealt with that since."""
    why_stopped: str | None
    """Why it needs a person at the current step, late answers included."""
    under_way: list[UnderWay]
    failing: list[FailingCommand]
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

    async def show(self, key: str, connections: Connections | None = None) -> InstanceView:
        """Given `connections`, it also reads what has become of the unanswered commands."""
        instance = await self._get(key)
        view = self._view(instance)
        if connections is None:
            return view
        return msgspec.structs.replace(view, failing=await _failing(connections, instance))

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
            return self._view(await getattr(self._bus.workflow(self._orchestrator.newest), action)(key, **by))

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
            step = definition and definition.step(by.get("step") or instance.current_step)
            verdict = Succeeded(Payload(output, step.output_contract) if step else Payload(output))
        async with self._bus:
            return self._view(await self._bus.workflow(self._orchestrator.newest).settle(key, verdict, **by))

    async def unusual_fields(self, key: str, output: bytes, *, strict: bool = False) -> str | None:
        """Warn of fields in a settlement's output that the step's handler has not given, or raise that.

        A definition names no class for an output, so the outputs of other instances stand in for one.
        """
        step, known = (await self._get(key)).current_step, set[str]()
        for other in await self._listing.sample(Status.COMPLETED, _OUTPUTS_COMPARED):
            settled = any(it.verdict and other.step_of(it) == step for it in other.actions)
            if step in other.outputs and not settled:
                known |= _fields_in(other.outputs[step].data)
        if not known or not (unusual := sorted(_fields_in(output) - known)):
            return None
        named = ", ".join(
            f"{it!r:.100}" + "".join(f" (did you mean {near}?)" for near in get_close_matches(it, known, 1))
            for it in unusual[:10]
        )
        warning = f"Other outputs of step {step} have no field {named}, so later steps may ignore it."
        if strict:
            raise IgnoredFieldsError(f"{warning} Check the spelling.")
        return warning

    def _view(self, instance: WorkflowInstance) -> InstanceView:
        return _view(instance, self._orchestrator.versions.get(instance.version))

    async def _get(self, key: str) -> WorkflowInstance:
        if (instance := await self._listing.get(check_text("The business key", key, 256))) is None:
            raise NotFoundError(
                f"No {self.name} has the key {key!r}. It has not started, or its record has expired."
            )
        return instance


def _view(it: WorkflowInstance, definition: WorkflowDefinition | None) -> InstanceView:
    # A worker of the first release files an answer that belies a settlement, and calls nobody.
    judged = deepcopy(it)
    if definition is not None and not it.paused:
        rulings.review(Moves(definition, judged, it.created_at))
    running = dict.fromkeys((each.step, each.phase) for each in rulings.could_still_run(it))
    return InstanceView(
        workflow=it.workflow,
        version=it.version,
        key=it.key,
        saga_id=it.saga_id,
        status=it.status,
        paused=it.paused,
        direction=it.direction,
        current_step=it.current_step,
        revision=it.revision,
        waiting_for=words.waiting_for(judged, definition),
        failure_code=it.failure_code,
        why_stopped=words.why_stopped(judged, definition),
        under_way=[UnderWay(step, phase, _warning(definition, step, phase)) for step, phase in running],
        failing=[],
        created_at=it.created_at,
        payload=_described(it.start),
        plan=None if it.plan is None else it.plan.steps,
        timers={kind: timer.due_at for kind, timer in it.timers.items()},
        held_results=len(it.held),
        journal=[words.step_facts(it, each) | {"output": _described(each.output)} for each in it.journal],
        # The effect's id is what a person looks up in the other system.
        attempts=[
            _whole(each)
            | {"target_effect_id": effect_id(it.saga_id, it.version, each.step, each.target)}
            | {"command_id": _command_id(it, each), "notice": each.is_notice}
            for each in it.attempts
        ],
        transitions=[_whole(each) for each in it.transitions],
        conflicts=[_whole(each) for each in it.conflicts],
        actions=[_whole(each) | {"step": it.step_of(each)} for each in it.actions],
    )


def _warning(definition: WorkflowDefinition | None, step: str, phase: Phase) -> str:
    command = "execute" if phase == Phase.EXECUTE else "undo"
    return (
        f"The command to {command} {step} has no answer from {words.owner_of(definition, step)}. "
        "It may be queued, running or waiting for a retry, and could still take effect."
    )


def _command_id(it: WorkflowInstance, attempt: Attempt) -> str:
    return command_id(effect_id(it.saga_id, it.version, attempt.step, attempt.phase), attempt.number)


async def _failing(connections: Connections, it: WorkflowInstance) -> list[FailingCommand]:
    unanswered = {_command_id(it, each): each for each in it.attempts if each.outcome is None}
    found = await read_deliveries(connections, unanswered)
    return [
        FailingCommand(attempt.step, attempt.phase, attempt.number, found[id][0])
        for id, attempt in unanswered.items()
        if id in found and found[id][0].state in UNSETTLED
    ]


def _fields_in(data: bytes) -> set[str]:
    """Give the paths of the fields in JSON. A key that is no identifier may be data, and is left out."""

    def within(value: object, path: str) -> set[str]:
        if isinstance(value, list):
            return {found for item in value for found in within(item, path)}
        items = [it for it in value.items() if it[0].isidentifier()] if isinstance(value, dict) else []
        return {found for key, item in items for found in (path + key, *within(item, f"{path}{key}."))}

    try:
        return within(msgspec.json.decode(data), "")
    except (ValueError, msgspec.DecodeError, RecursionError):
        return set()  # It has another contract, or the settlement will refuse it.


def _whole(entry: msgspec.Struct) -> dict[str, Any]:
    """Give the fields under Python's names, with the defaults that the stored form leaves out."""
    return msgspec.structs.asdict(entry)


def _described(sealed: Sealed | None) -> str | None:
    if sealed is None:
        return None
    payload = sealed.open()
    return f"{payload.contract}, {len(payload.data):,} bytes"
