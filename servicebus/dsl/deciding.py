"""The engine's `decide`, for pure handlers."""

import json
from dataclasses import dataclass
from functools import partial
from typing import Any, Final, cast

from servicebus.dsl.emitting import Emitter
from servicebus.dsl.machine import Move, Run
from servicebus.dsl.model import TERMINAL, Cancel, Context, Saga, Status
from servicebus.dsl.rules import Handler, Rules
from servicebus.engine.definition import SagaState, Transition
from servicebus.errors import CompensationError, UsageError
from servicebus.formats.journal import Stage
from servicebus.formats.record import Fields
from servicebus.messages import headers as h
from servicebus.messages.checks import check_sent_name
from servicebus.pipeline.context import ConsumeContext, Effects
from servicebus.pipeline.functions import UserFunction
from servicebus.pipeline.incoming import Incoming
from servicebus.pipeline.runtime import Runtime
from servicebus.telemetry.metrics import SAGA, Metric

COMPENSATIONS: Final = Metric(
    "counter", "servicebus.saga.compensations", "{run}", "Saved runs of undo handlers.", (SAGA,)
)


@dataclass(frozen=True, slots=True)
class Decider:
    rules: Rules
    handler: Handler
    is_signal: bool = False

    async def __call__(self, incoming: Incoming, state: SagaState, runtime: Runtime) -> Transition:
        if self.is_signal and state.closed:
            raise UsageError(
                f"Saga {self.rules.name} {state.address.key!r} has ended as {state.status}, so it takes no "
                "signal. A query still works."
            )
        commit = _Commit(self.rules, incoming, state, runtime)
        outer = ConsumeContext(incoming, commit.effects, runtime.router)
        context = Context(now=state.now, message_id=incoming.id, headers=outer.headers, attempt=outer.attempt)
        run = Run(self.rules, commit.saga, context)

        async def handle(message: object, _: object) -> None:
            run.forward(self.handler, message)
            commit.emit(run.moves, {"result": run.result, "reason": run.reason})

        # Inside the middleware, so that it wraps the sends too, as it does for any other handler.
        function = UserFunction(handle, self.handler.name)
        await function.run(runtime, commit.effects, incoming.take(), outer, bare=self.is_signal)
        transition = commit.transition()
        transition.saved = partial(_report, run, state, runtime)
        return transition


async def cancel(rules: Rules, incoming: Incoming, state: SagaState, runtime: Runtime) -> Transition | None:
    if state.closed:
        return None
    commit, message = _Commit(rules, incoming, state, runtime), cast(Cancel, incoming.take())
    move = Move(cancel_name(rules), state.fields, "cancelled", state.revision + 1)
    commit.emit([move], {"reason": message.reason})
    return commit.transition()


def cancel_name(rules: Rules) -> str:
    """With a colon, which no handler's own name has."""
    return f"{rules.name}.bus:cancel"


def instance_id(rules: Rules, key: str, notes: Fields) -> str:
    return f"{rules.name}:{key}{notes.get('suffix', '')}"


class _Commit:
    """Gathers all that one input does to one instance."""

    def __init__(self, rules: Rules, incoming: Incoming, state: SagaState, runtime: Runtime) -> None:
        _, data_type, key = state.address
        is_new = state.status is None
        self._notes = _first_notes(incoming, state) if is_new else dict(state.notes)
        status = cast(Status, state.status or "pending")
        fields = rules.form.initial() if is_new else state.fields
        self.saga = Saga(fields, key, instance_id(rules, key, self._notes), status, state.revision)
        self.effects = Effects(runtime.router, (data_type, key, incoming.id, incoming.codec.name), state.now)
        self._emitter = Emitter(rules, self.saga.id, state, self.effects, runtime)
        self._timeout = rules.timeout if is_new else None
        self._timeouts = list(state.timeouts)
        self._was_closed = state.closed
        self._stages: list[Stage] = []

    def emit(self, moves: list[Move], outcome: dict[str, Any]) -> None:
        last, emitted = moves[-1], self.effects.messages
        if last.error is not None:
            self._notes["compensationError"] = last.error
        for move in moves:
            start = len(emitted)
            self._emitter.move(move)
            if move is last and not self._was_closed:
                if last.status in TERMINAL:
                    self._end(last.status, outcome)
                elif self._timeout is not None:
                    self._timeouts.append(self._emitter.timeout(self._timeout))
            self._stages.append(Stage(move.handler, move.fields, move.status, emitted[start:], move.error))

    def transition(self) -> Transition:
        last, effects = self._stages[-1], self.effects.messages
        closed = last.status in TERMINAL
        return Transition(
            last.fields, last.status, closed, effects, self._timeouts, self._notes, self._stages
        )

    def _end(self, status: Status, outcome: dict[str, Any]) -> None:
        result = outcome.get("result") if status == "completed" else None
        if result is not None:
            # As text, since PostgreSQL would sort its keys and rewrite its numbers.
            self._notes["result"] = json.dumps(result, ensure_ascii=False, separators=(",", ":"))
        if outcome["reason"] is not None:
            self._notes["reason"] = outcome["reason"]
        self._emitter.ending(status, result, self._notes)


def _first_notes(incoming: Incoming, state: SagaState) -> Fields:
    notes: Fields = {}
    if state.key_reused:
        notes["suffix"] = f"~{state.address.instance[:12]}"
    text = incoming.envelope.text
    if (parent := text(h.SAGA_PARENT)) is not None:
        if text(h.REQUEST_ID):
            # The child's ending will be sent there.
            check_sent_name(f"The {h.SOURCE} header of a child's first message", text(h.SOURCE))
        notes["parent"] = {"id": parent, "endpoint": text(h.SOURCE), "replyTo": text(h.REQUEST_ID)}
    return notes


def _report(run: Run, state: SagaState, runtime: Runtime) -> None:
    _, data_type, key = state.address
    if undone := len(run.moves) - 1:
        runtime.telemetry.count(COMPENSATIONS, data_type, amount=undone)
    if run.failure is not None:
        last = run.moves[-1]
        raise CompensationError(
            f"{last.handler} could not undo saga {data_type} {key!r}, which is saved as {last.status}: "
            f"{last.error.rstrip('.') if last.error else ''}. Undo the rest by hand; a retry changes nothing."
        ) from run.failure
