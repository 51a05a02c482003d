"""A participant runs one step's handler on the step's owner, behind that step's gate.

- A local step has one save, which holds the gate, the handler's sends and the result.
- An external step saves its intent, makes its call, and then saves the outcome. The call holds no lane, so a
  cancel can pass it.
"""

from collections.abc import Awaitable, Callable, Mapping
from copy import copy
from dataclasses import replace
from datetime import datetime, timedelta
from functools import partial
from typing import Any, ClassVar

import msgspec

from servicebus.engine.definition import (
    SagaDefinition,
    SagaHandle,
    SagaState,
    Step,
    Style,
    StyleDescription,
    Transition,
)
from servicebus.errors import InvalidMessageError
from servicebus.messages import headers as h
from servicebus.messages.checks import check_sent_name
from servicebus.messages.codec import message_codec
from servicebus.messages.identity import mark_of
from servicebus.messages.outgoing import Outgoing
from servicebus.pipeline.context import ConsumeContext, Effects
from servicebus.pipeline.functions import UserFunction, is_async
from servicebus.pipeline.incoming import Incoming
from servicebus.pipeline.limit import Limit, check_limit
from servicebus.pipeline.retry import RetryPolicy, check_policy
from servicebus.pipeline.routing import Router
from servicebus.pipeline.runtime import Runtime
from servicebus.ports.clock import to_millis
from servicebus.ports.store import ISagaStore
from servicebus.workflows.core.definition import (
    CancelMode,
    Compensation,
    ResolutionMode,
    StepDefinition,
    WorkflowDefinition,
)
from servicebus.workflows.core.errors import DefinitionError, WorkflowError
from servicebus.workflows.core.gate import Gate
from servicebus.workflows.core.outcomes import CancelOutcome, CompensateOutcome, Outcome
from servicebus.workflows.core.payloads import Payload, PayloadContract
from servicebus.workflows.core.protocol import Command, Identity, Objection, Result, check_command, forged
from servicebus.workflows.core.states import Phase
from servicebus.workflows.storing import check_retention, gate_name, read


class StepContext(ConsumeContext):
    """What it sends is saved with the handler's outcome."""

    __slots__ = ("_command",)

    def __init__(self, incoming: Incoming, effects: Effects, router: Router, command: Command) -> None:
        super().__init__(incoming, effects, router)
        self._command = command

    @property
    def identity(self) -> Identity:
        return self._command.identity

    @property
    def key(self) -> str:
        return self.identity.business_key

    @property
    def effect_id(self) -> str:
        """It is the same for every attempt at this phase, so other systems can deduplicate by it."""
        return self.identity.effect_id

    @property
    def target_phase(self) -> Phase:
        """In `resolve`, it says whether the question is about the execute or the compensation."""
        return self.identity.target_phase

    @property
    def target_effect_id(self) -> str:
        """In `cancel` and `resolve`, it is the `effect_id` of the operation in question."""
        return self.identity.target_effect_id

    @property
    def payload(self) -> Payload:
        """In `execute`, it is what the workflow was started with."""
        if (sealed := self._command.payload or self._command.start) is None:
            raise WorkflowError(
                "payload_missing",
                f"This {self.identity.phase} of step {self.identity.step} has no payload. Only an execute "
                "has one, if start was given it; put what a compensation needs in the step's output.",
                self.identity.step,
            )
        return sealed.open()

    @property
    def outputs(self) -> Mapping[str, Payload]:
        """`execute` gets the earlier steps' outputs. `compensate`, and a `resolve` about it, get its own."""
        return {step: output.open() for step, output in self._command.outputs.items()}


class StepHandler:
    """Override what the step needs. Any method may run more than once for one `effect_id`."""

    # These say what the code was written for. Each that is set must agree with the definition.
    compensation: ClassVar[Compensation | None] = None
    cancel_mode: ClassVar[CancelMode | None] = None
    resolution_mode: ClassVar[ResolutionMode | None] = None
    payload_contract: ClassVar[PayloadContract | None] = None

    async def execute(self, context: StepContext) -> Outcome:
        raise NotImplementedError

    async def compensate(self, context: StepContext) -> CompensateOutcome:
        """Undo the execute, which has succeeded."""
        raise NotImplementedError

    async def cancel(self, context: StepContext) -> CancelOutcome:
        """Make sure that the execute, which may be under way, can never take effect."""
        raise NotImplementedError

    async def resolve(self, context: StepContext) -> Outcome:
        """Say what became of `target_effect_id`. "Not found" is `Rejected` only if it never can happen."""
        raise NotImplementedError


class Participant:
    """Carries out one step of one version of a workflow. Give it to `Bus.include` on the step's owner."""

    def __init__(
        self,
        workflow: WorkflowDefinition,
        step: str,
        handler: StepHandler,
        *,
        transactional: bool = False,
        retry: RetryPolicy | None = None,
        store: ISagaStore | str | None = None,
        keep_completed: timedelta | None = None,
        limit: Limit | None = None,
    ) -> None:
        workflow._check_runnable()
        if (found := workflow.step(step)) is None:
            known = ", ".join(it.name for it in workflow.steps)
            raise DefinitionError(
                "step_unknown", f"{workflow!r} has no step {step!r}. Name one of: {known}.", step
            )
        if (fault := _fault_of(found, handler, transactional)) is not None:
            text = f"{type(handler).__name__}, for step {step!r} of {workflow!r}, {fault[1]}."
            raise DefinitionError(fault[0], text, step)
        name = gate_name(workflow, step)
        self._workflow, self._step, self._handler = workflow, found, handler
        self._limit = check_limit(name, limit)
        engine_step = Step(
            name=name,
            codec=message_codec(Command),
            kind="message",
            key_of=self._key,
            when_missing="start",
            when_closed="apply",
            retry=check_policy(name, retry),
            decide=self._admit if found.external else self._run_local_step,
            transactional=transactional,
            mark_of=_mark,
            limit=limit,
            around=self._run_external_step if found.external else None,
        )
        self._definition = SagaDefinition(
            name=name,
            style=Style(StyleDescription("workflow_step", internal=True)),
            store=store,
            keep_completed=check_retention(repr(self), keep_completed),
            read=partial(read, Gate),
            steps=[engine_step],
        )

    def __repr__(self) -> str:
        return f"Participant({self._workflow!r}, {self._step.name!r})"

    def _key(self, incoming: Incoming) -> str:
        command: Command = incoming.peek()
        if check_command(self._workflow, command) is not self._step:
            raise forged(command.identity, f"was addressed to step {self._step.name}")
        if not (source := incoming.envelope.text(h.SOURCE) or "").strip():
            raise forged(command.identity, f"has no {h.SOURCE} header to answer to")
        check_sent_name(f"The {h.SOURCE} header", source)
        return command.identity.business_key

    async def _run_local_step(self, incoming: Incoming, state: SagaState, runtime: Runtime) -> Transition:
        gate, command = self._gate(state), incoming.peek()
        before, answers = copy(gate), list[Result | bool]()

        async def handle(_: Command, context: StepContext) -> None:
            if (answer := gate.admit(self._step, command)) is True:
                answer = gate.record(self._step, command, await self._call(context, gate))
            answers.append(answer)

        sent = await self._through_middleware(handle, incoming, runtime)
        return _transition(gate, sent + self._reply(before, answers[0], incoming, runtime.router, state.now))

    async def _run_external_step(self, incoming: Incoming, saga: SagaHandle) -> None:
        outcomes = []

        async def handle(_: Command, context: StepContext) -> None:
            intent = await saga.save(self._admit)
            if intent is not None and not intent.marked:
                outcomes.append(await self._call(context, read(Gate, intent.fields, saga.key)))

        async def merge(incoming: Incoming, state: SagaState, runtime: Runtime) -> Transition:
            gate = copy(before := self._gate(state))
            result = gate.record(self._step, incoming.peek(), outcomes[0])
            return _transition(gate, sent + self._reply(before, result, incoming, runtime.router, state.now))

        sent = await self._through_middleware(handle, incoming, saga.runtime)
        if outcomes:
            await saga.save(merge)
        elif sent:
            await saga.runtime.sender.deliver(sent)

    async def _admit(self, incoming: Incoming, state: SagaState, runtime: Runtime) -> Transition:
        gate = copy(before := self._gate(state))
        answer = gate.admit(self._step, incoming.peek())
        # An intent leaves no mark, so a crash during the call brings the command back to the handler.
        sent = self._reply(before, answer, incoming, runtime.router, state.now)
        return _transition(gate, sent, marked=answer is not True)

    async def _through_middleware(
        self, handle: Callable[[Command, StepContext], Awaitable[None]], incoming: Incoming, runtime: Runtime
    ) -> list[Outgoing]:
        """The gate runs inside the middleware, or a cancel that this refuses could still fence the step."""
        command: Command = incoming.peek()
        identity, name = command.identity, self._definition.name
        scope = (name, identity.business_key, identity.command_id, incoming.codec.name)
        effects = Effects(runtime.router, scope, runtime.clock.now())
        context = StepContext(incoming, effects, runtime.router, command)
        limit = self._limit
        if limit is not None and (key := limit.key) is not None:
            limit = replace(limit, key=lambda _: key(context))  # The command is no public type.
        await UserFunction(handle, name, limit=limit).run(runtime, incoming, effects, command, context)
        return effects.messages

    async def _call(self, context: StepContext, gate: Gate) -> Any:
        command = context._command
        if context.target_phase == Phase.COMPENSATE and not command.outputs and gate.output is not None:
            # The step was settled without its output, which the gate has from the handler.
            context._command = msgspec.structs.replace(command, outputs={self._step.name: gate.output})
        return await getattr(self._handler, context.identity.phase)(context)

    def _gate(self, state: SagaState) -> Gate:
        if state.status is None:
            return Gate(self._workflow.digest)
        gate = read(Gate, state.fields, state.address.key)
        if gate.digest != self._workflow.digest:
            raise InvalidMessageError(
                f"Step {self._step.name} of {state.address.key!r} began under other steps than "
                f"{self._workflow!r} has now. Restore them, and give the changed ones a new version."
            )
        return gate

    def _reply(
        self, before: Gate, answer: Result | bool, incoming: Incoming, router: Router, now: datetime
    ) -> list[Outgoing]:
        if isinstance(answer, bool):
            return []
        to = incoming.envelope.text(h.SOURCE)
        message = Objection(answer) if before.objects(incoming.peek(), answer) else answer
        reply = router.compose(message, id=answer.id, to=to, headers=None, now=to_millis(now))
        reply.headers[h.FOR_SAGA] = self._workflow.name
        return [reply]


def _transition(gate: Gate, sent: list[Outgoing], *, marked: bool = True) -> Transition:
    status = "completed" if gate.settled else "running"
    return Transition(msgspec.to_builtins(gate), status, gate.settled, sent, marked=marked)


def _mark(incoming: Incoming, _: str) -> str:
    return mark_of(incoming.peek().identity.command_id, incoming.codec.name)


def _fault_of(step: StepDefinition, handler: object, transactional: bool) -> tuple[str, str] | None:
    if not isinstance(handler, StepHandler):
        return "handler_missing", "is no StepHandler object. Subclass that, and pass an instance"
    needed = {
        "execute": True,
        "compensate": step.compensable,
        "cancel": step.cancel_mode == CancelMode.EXTERNALLY_CANCELLABLE,
        "resolve": step.external,
    }
    for name, is_needed in needed.items():
        written = getattr(type(handler), name) is not getattr(StepHandler, name)
        if is_needed and not (written and is_async(getattr(handler, name))):
            return "handler_missing", f"has no `async def {name}`, which that step needs. Write one"
        if written and not step.external and name in ("cancel", "resolve"):
            return "handler_mismatch", f"has {name}, and the step is local. Give the step a cancel_mode"
    declared = {
        "compensation": step.compensation,
        "cancel_mode": step.cancel_mode,
        "resolution_mode": step.resolving.mode,
        "payload_contract": step.payload_contract,
    }
    for name, value in declared.items():
        if getattr(handler, name) not in (None, value):
            return "handler_mismatch", f"declares another {name} than the step has. Make them agree"
    if transactional and step.external:
        return "handler_mismatch", "calls another system, which no transaction covers. Drop transactional="
    return None
