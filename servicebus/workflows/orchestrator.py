"""An orchestrator runs all the versions of one workflow as one saga of the engine."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from typing import Literal

import msgspec

from servicebus.engine.definition import (
    Decide,
    PlannedStep,
    SagaDefinition,
    SagaState,
    Step,
    Style,
    StyleDescription,
    Transition,
)
from servicebus.errors import InvalidMessageError, NewerStateError
from servicebus.formats.live_timeouts import LiveTimeouts
from servicebus.formats.record import LiveTimeout
from servicebus.formats.timers import as_timeout
from servicebus.logs import get_logger
from servicebus.messages import headers as h
from servicebus.messages.checks import check_name
from servicebus.messages.codec import message_codec
from servicebus.messages.identity import effect_id, key_text, mark_of
from servicebus.messages.names import message, type_name
from servicebus.messages.outgoing import Outgoing
from servicebus.pipeline.context import ConsumeContext, Effects
from servicebus.pipeline.functions import UserFunction
from servicebus.pipeline.incoming import Incoming
from servicebus.pipeline.middleware import Withheld
from servicebus.pipeline.retry import check_policy
from servicebus.pipeline.runtime import Runtime
from servicebus.ports.clock import IClock, from_millis, to_millis
from servicebus.ports.store import ISagaStore
from servicebus.telemetry.metrics import DUPLICATES
from servicebus.telemetry.recorder import Readings
from servicebus.workflows import metrics
from servicebus.workflows.core import actions, triggers
from servicebus.workflows.core.definition import WorkflowDefinition
from servicebus.workflows.core.errors import DefinitionError, WorkflowError
from servicebus.workflows.core.instance import Action, ActionName, WorkflowInstance
from servicebus.workflows.core.moves import Moves
from servicebus.workflows.core.payloads import Sealed
from servicebus.workflows.core.protocol import Objection, Result
from servicebus.workflows.core.states import Fact, Status
from servicebus.workflows.listing import WorkflowReader
from servicebus.workflows.storing import OPEN_STATUSES, check_retention, gate_name, read, stored_status
from servicebus.workflows.waiting import Waiters

log = get_logger(__name__)

_KEEP_THE_VERSION = "Include that version unchanged until its instances have ended."


@message("ServiceBus.Workflow.Ended")
@dataclass(frozen=True)
class WorkflowEnded:
    """This is published when an instance reaches a terminal status, or another one after it was reopened."""

    workflow: str
    key: str
    status: Status


@message("ServiceBus.Workflow.Escalated")
@dataclass(frozen=True)
class WorkflowEscalated:
    """This is published when an instance begins to wait for a person."""

    workflow: str
    key: str
    step: str
    failure_code: str


@message("ServiceBus.Workflow.Start")
class Start(msgspec.Struct, frozen=True, rename="camel"):
    version: int
    payload: Sealed | None
    deadline: int | None


@message("ServiceBus.Workflow.Action")
class ActionRequest(msgspec.Struct, frozen=True, rename="camel"):
    action: ActionName
    actor: str
    reason: str
    operation_id: str
    verdict: Fact | None = None
    output: Sealed | None = None
    step: str | None = None
    revision: int | None = None


@message("ServiceBus.Workflow.Timer")
class Due(msgspec.Struct, frozen=True):
    kind: str


class Orchestrator(Style):
    open_statuses = OPEN_STATUSES
    does_io = False

    def __init__(self, first: WorkflowDefinition) -> None:
        self._plans: dict[int, list[PlannedStep]] = {}
        super().__init__(StyleDescription("workflow", plans=self._plans))
        self.name = first.name
        self.versions: dict[int, WorkflowDefinition] = {}
        self.waiters = Waiters()
        self._gauges = metrics.Gauges()
        self.saga = SagaDefinition(
            name=first.name,
            style=self,
            data_type=first.data_type,
            store=first.store,
            read=partial(read, WorkflowInstance),
        )
        self.add(first)

    @property
    def newest(self) -> WorkflowDefinition:
        return self.versions[max(self.versions)]

    def add(self, definition: WorkflowDefinition) -> None:
        definition._check_runnable()
        check_policy(repr(definition), definition.retry)
        if definition.data_type is not None:
            check_name(f"The data_type of {definition!r}", definition.data_type)
        if (definition.data_type, definition.store) != (self.saga.data_type, self.saga.store):
            raise DefinitionError(
                "definition_storage_conflict",
                f"{definition!r} has another store or data_type than a version that is already included. "
                "All versions share their keys, so give them the same.",
            )
        check_retention(repr(definition), definition.keep_completed)
        if self.versions.setdefault(definition.version, definition).digest != definition.digest:
            raise DefinitionError(
                "definition_digest_conflict",
                f"{definition!r} is already included with other steps. Give the changed one a new version.",
            )
        self._plans[definition.version] = [
            PlannedStep(it.name, it.owner, it.compensable, it.external, it.timeout.total_seconds())
            for it in definition.steps
        ]
        saga, newest = self.saga, self.newest
        saga.keep_completed, saga.archive = newest.keep_completed, newest.archive
        saga.history = newest.history
        self.start = replace(self._step("start", Start, "call", self._start), when_missing="start")
        self.action = self._step("action", ActionRequest, "call", self._action)
        answers = [self._step(it.__name__.lower(), it, "message", self._result) for it in (Result, Objection)]
        saga.calls = {step.name: step for step in (self.start, self.action)}
        saga.steps = [
            *(replace(it, key_of=_key_of_result, mark_of=_mark_of_result) for it in answers),
            self._step("timer", Due, "timeout", self._timer),
        ]

    def _step(self, name: str, takes: type, kind: Literal["message", "timeout", "call"], do: Decide) -> Step:
        return Step(
            name=f"{self.name}.{name}",
            codec=message_codec(takes),
            kind=kind,
            key_of=None,
            when_missing="poison",
            when_closed="apply",
            retry=self.newest.retry,
            decide=do,
        )

    async def _start(self, incoming: Incoming, state: SagaState, runtime: Runtime) -> Transition | None:
        start: Start = incoming.take()
        definition, key = self.versions[start.version], state.address.key
        deadline = None if start.deadline is None else from_millis(start.deadline)
        request = (definition, key, start.payload, deadline)
        if state.status is not None:
            if state.fields["requestDigest"] == triggers.request_digest(*request):
                return None
            raise WorkflowError(
                "start_conflict",
                f"Workflow {self.name} {key!r} was started with another version, payload or deadline. "
                "Repeat that start exactly, or use a new key.",
            )
        if definition.deprecated:
            raise WorkflowError(
                "definition_deprecated", f"{definition!r} is deprecated. Start a later version."
            )
        return self._after(triggers.start(*request, _now(state)), state, runtime)

    async def _result(self, incoming: Incoming, state: SagaState, runtime: Runtime) -> Transition | None:
        moves, news = self._moves(state), list[bool]()

        async def receive(result: Result, _: object) -> None:
            state.now = effects.now
            moves.now = _now(state)
            news.append(triggers.receive(moves, result, incoming.envelope.text(h.SOURCE)))

        # The result passes the middleware, which is where a service checks who its messages come from.
        effects = Effects(runtime.router, (*state.address[1:], incoming.id, incoming.codec.name), state.now)
        context = ConsumeContext(incoming, effects, runtime.router)
        function = UserFunction(receive, f"{self.name}.result")
        await function.run(runtime, incoming, effects, _result_in(incoming.take()), context)
        if not news[0]:
            runtime.telemetry.count(DUPLICATES, state.address.data_type)
            return None
        transition = self._after(moves, state, runtime)
        transition.effects += effects.messages
        return transition

    async def _timer(self, incoming: Incoming, state: SagaState, runtime: Runtime) -> Transition | None:
        moves = self._moves(state)
        return self._after(moves, state, runtime) if triggers.fire(moves, incoming.id) else None

    async def _action(self, incoming: Incoming, state: SagaState, runtime: Runtime) -> Transition | None:
        moves, asked = self._moves(state), incoming.take()
        action = Action(asked.action, asked.actor, asked.reason, asked.operation_id, moves.now, asked.verdict)
        step = moves.step
        if not actions.act(moves, action, asked.output, asked.step, asked.revision):
            return None
        if asked.output is not None:
            Sealed.of(asked.output.open(), step.output_contract, f"The output for step {step.name}")
        return self._after(moves, state, runtime)

    def _moves(self, state: SagaState) -> Moves:
        instance = read(WorkflowInstance, state.fields, state.address.key)
        if (fault := self.pin_fault(state.address.key, instance.version, instance.digest)) is not None:
            if instance.status.terminal:
                raise InvalidMessageError(f"{fault} It has ended as {instance.status}, and stays so.")
            # Another worker may have that definition, as during a deploy.
            raise NewerStateError(f"{fault} {_KEEP_THE_VERSION}")
        return Moves(self.versions[instance.version], instance, _now(state))

    def _after(self, moves: Moves, state: SagaState, runtime: Runtime) -> Transition:
        was = None if state.status is None else read(WorkflowInstance, state.fields, state.address.key)
        transition = _transition(moves, was, state, runtime)
        if self.saga.keep_completed and any(
            it.is_notice and not it.outcome for it in moves.instance.attempts
        ):
            transition.closed = False  # It must not expire while a gate may yet report a late effect.
        transition.saved = partial(self._saved, was, moves.instance, state.address.data_type, runtime)
        return transition

    def _saved(
        self, was: WorkflowInstance | None, now: WorkflowInstance, data_type: str, runtime: Runtime
    ) -> None:
        metrics.count_changes(runtime.telemetry, data_type, was, now)
        if now.status == Status.MANUAL_INTERVENTION and was and was.transitions != now.transitions:
            about = {"saga": data_type, "saga_key": now.key, "step": now.current_step}
            log.warning("A workflow needs a person", **about, failure_code=now.failure_code)
        self.waiters.tell(now)

    def pin_fault(self, key: str, version: int, digest: str) -> str | None:
        known = self.versions.get(version)
        if known is not None and known.digest == digest:
            return None
        here = "is not included here" if known is None else "has other steps here"
        return f"Workflow {self.name} {key!r} began under version {version}, which {here}."

    async def read_gauges(self, store: ISagaStore, data_type: str, clock: IClock) -> Readings:
        return await self._gauges.read(store, data_type, clock)

    async def check_stored_sagas(self, store: ISagaStore, data_type: str) -> None:
        async for row in WorkflowReader(store, data_type).rows(OPEN_STATUSES):
            version, digest = row.data.get("version"), row.data.get("digest")
            # A damaged row stops its own messages, and should not stop the worker.
            if not isinstance(version, int) or not isinstance(digest, str):
                continue
            if (fault := self.pin_fault(row.key.correlation_id, version, digest)) is not None:
                raise DefinitionError("definition_pin_broken", f"{fault} {_KEEP_THE_VERSION}")


def _result_in(message: Result | Objection) -> Result:
    return message.result if isinstance(message, Objection) else message


def _key_of_result(incoming: Incoming) -> str:
    return key_text(_result_in(incoming.peek()).identity.business_key, "The result's business key")


def _mark_of_result(incoming: Incoming, _: str) -> str:
    """The message's id is not used, since a forgery could borrow that from the genuine result."""
    return mark_of(_result_in(incoming.peek()).id, "result")


def _now(state: SagaState) -> datetime:
    """The time is in whole milliseconds, as in the history, so that a replay gives the same record."""
    return from_millis(to_millis(state.now))


def _transition(moves: Moves, was: WorkflowInstance | None, state: SagaState, runtime: Runtime) -> Transition:
    instance, effects = moves.instance, []
    compose = partial(runtime.router.compose, headers=None, now=to_millis(moves.now))
    for command in moves.commands:
        step = moves.definition.step(command.identity.step)
        assert step is not None
        effects.append(effect := compose(command, id=command.identity.command_id, to=step.owner))
        effect.headers[h.FOR_SAGA] = gate_name(moves.definition, step.name)
    effects += _announcements(instance, was, compose)
    armed = {timer.id for timer in was.timers.values()} if was else set()
    timeouts = LiveTimeouts()
    for kind, timer in instance.timers.items():
        if not timer.fired:
            timeouts.add(LiveTimeout(timer.id, type_name(Due), to_millis(timer.due_at), kind))
        if timer.id not in armed:
            effects.append(effect := compose(Due(kind), id=timer.id, to=runtime.endpoint))
            as_timeout(effect, state.address, to_millis(timer.due_at))
    return Transition(
        msgspec.to_builtins(instance),
        stored_status(instance.status, instance.paused),
        instance.status.terminal,
        effects,
        timeouts,
    )


def _announcements(
    instance: WorkflowInstance, was: WorkflowInstance | None, compose: Callable[..., Outgoing]
) -> list[Outgoing]:
    effects, names = [], (instance.workflow, instance.key)
    for move in instance.transitions[len(was.transitions) if was else 0 :]:
        if move.target.terminal:
            endings = [it.source for it in instance.transitions[: move.sequence] if it.source.terminal]
            if endings[-1:] == [move.target]:
                continue  # It was reopened and has ended as before. A handler must not act on that twice.
            event: object = WorkflowEnded(*names, move.target)
        elif move.target == Status.MANUAL_INTERVENTION:
            event = WorkflowEscalated(*names, instance.current_step, instance.failure_code or "")
        else:
            continue
        with suppress(Withheld):
            effects.append(compose(event, id=effect_id(instance.saga_id, move.sequence), to=None))
    return effects
