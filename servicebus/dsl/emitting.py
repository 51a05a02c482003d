"""The effects that pure handlers return become one transition, which the engine saves.

An effect's id depends on how many came before it, so the order in which they are added may never change.
"""

import json
from contextlib import AbstractContextManager, nullcontext, suppress
from datetime import timedelta
from typing import cast

from servicebus.dsl.commands.effects import WorkerEffect
from servicebus.dsl.commands.rows import command_effect
from servicebus.dsl.effects import Effect, Publish, Schedule, Send, Spawn
from servicebus.dsl.machine import Change
from servicebus.dsl.model import TERMINAL, ChildEnded, Saga, Status, TimedOut
from servicebus.dsl.rules import Rules
from servicebus.engine.definition import SagaState, Transition
from servicebus.errors import TerminalError
from servicebus.formats.journal import Stage
from servicebus.formats.record import Fields
from servicebus.formats.timers import as_timeout
from servicebus.messages import headers as h
from servicebus.messages.checks import check_sent_name
from servicebus.messages.identity import effect_id, key_text
from servicebus.messages.names import class_of
from servicebus.messages.outgoing import Outgoing
from servicebus.pipeline.context import Effects
from servicebus.pipeline.incoming import Incoming
from servicebus.pipeline.middleware import Withheld
from servicebus.pipeline.retry import policy_header
from servicebus.pipeline.runtime import Runtime
from servicebus.ports.clock import due_millis, to_millis
from servicebus.processes.failures import stamp_heard


class TransitionBuilder:
    """Gathers all that one input does to one instance."""

    def __init__(self, rules: Rules, incoming: Incoming, state: SagaState, runtime: Runtime) -> None:
        _, data_type, key = state.address
        is_new = state.status is None
        self._rules, self._state, self._runtime = rules, state, runtime
        self._notes = _first_notes(incoming, state) if is_new else dict(state.notes)
        self._timeouts = state.timeouts.copy()
        self._stages: list[Stage] = []
        self._sent: list[tuple[Outgoing, type]] = []
        fields, id = rules.form.initial() if is_new else state.fields, rules.instance_id(key, self._notes)
        self.saga = Saga(fields, key, id, cast(Status, state.status or "pending"), state.revision)
        self.effects = Effects(runtime.router, (data_type, key, incoming.id, incoming.codec.name), state.now)

    def add(self, changes: list[Change], result: object, reason: str | None) -> None:
        last, emitted = changes[-1], self.effects.messages
        if last.error is not None:
            self._notes["compensationError"] = last.error
        for change in changes:
            start = len(emitted)
            with self._span("compensate") if change.undoes else nullcontext():
                for place, effect in change.effects:
                    with self._span(type(effect).__name__.lower()):
                        self._emit(effect, change, place)
            if change is last and not self._state.closed:
                if last.status in TERMINAL:
                    self._end(last.status, result, reason)
                elif self._state.status is None and self._rules.timeout is not None:
                    self._start_timeout(self._rules.timeout)
            self._stages.append(
                Stage(change.handler, change.fields, change.status, emitted[start:], change.error)
            )

    def transition(self) -> Transition:
        last, sent = self._stages[-1], self.effects.messages
        closed, heard = last.status in TERMINAL, self._rules.failures
        if heard:
            # This comes last, since a scheduled message is given its id after it is added.
            after_end = {class_of(cls): handler.after_complete for cls, handler in heard.items()}
            self._notes = stamp_heard(self._sent, after_end, self._state.address, self._notes, closed)
        return Transition(last.fields, last.status, closed, sent, self._timeouts, self._notes, self._stages)

    def _start_timeout(self, after: timedelta) -> None:
        effect = self._add(TimedOut(), self._runtime.endpoint, {})
        self._timeouts.add(as_timeout(effect, self._state.address, due_millis(self._state.now, after)))

    def _end(self, status: Status, result: object, reason: str | None) -> None:
        if result is not None:
            # It is kept as text, since PostgreSQL would sort its keys and rewrite its numbers.
            self._notes["result"] = json.dumps(result, ensure_ascii=False, separators=(",", ":"))
        if reason is not None:
            self._notes["reason"] = reason
        with self._span("complete"):
            if (parent := self._notes.get("parent")) and parent["replyTo"]:
                ended = ChildEnded(self._rules.name, self.saga.key, status, result, self._notes.get("reason"))
                self._add(ended, parent["endpoint"], {h.RESPONSE_ID: parent["replyTo"]})

    def _emit(self, effect: Effect, change: Change, place: int) -> None:
        if isinstance(effect, Spawn):
            self._spawn(effect, f"{self.saga.id}:{change.version}:{place}")
            return
        with suppress(Withheld):
            if isinstance(effect, Send):
                self._send(effect)
            elif isinstance(effect, Publish):
                self._add(effect.message, None, self._addressing() | dict(effect.headers))
            elif isinstance(effect, Schedule):
                self._schedule(effect)
            elif isinstance(effect, WorkerEffect):
                origin = (self._rules.name, self.saga.id, change.version, place)
                router, now = self._runtime.router, to_millis(self._state.now)
                self.effects.messages.append(command_effect(effect, origin, self._addressing(), router, now))
            else:
                raise TerminalError(f"{change.handler} returned {type(effect).__name__}, an unknown effect.")

    def _send(self, send: Send) -> Outgoing:
        [queue] = self._runtime.router.destinations(send.message, send.to)
        effect = self._add(send.message, queue, self._addressing() | dict(send.headers))
        if send.retry is not None:
            effect.headers[h.RETRY_POLICY] = policy_header(send.retry)
        return effect

    def _schedule(self, schedule: Schedule) -> None:
        effect, when = self._send(schedule.send), schedule.when
        effect.kind, effect.origin = "delayed", str(self._state.address)
        effect.due_at = due_millis(self._state.now, when) if isinstance(when, timedelta) else due_millis(when)
        if (key := schedule.send.headers.get(h.IDEMPOTENCY_KEY)) is not None:
            target = (effect.type, effect.to or "", effect.headers.get(h.CORRELATION_KEY, ""))
            effect.id = effect_id(effect.origin, key, effect.due_at, *target)

    def _spawn(self, spawn: Spawn, key: str) -> None:
        headers = {h.CORRELATION_KEY: key_text(key, f"The key of the child {spawn.child}")}
        if ChildEnded in self._rules.forward:
            headers[h.REQUEST_ID] = str(self._state.address)
        queue = self._runtime.endpoint if spawn.to is None else check_sent_name("The queue in to=", spawn.to)
        self._add(spawn.input, queue, headers).headers.update(
            {h.FOR_SAGA: spawn.child, h.SAGA_PARENT: self.saga.id}
        )

    def _addressing(self) -> dict[str, str]:
        # A reply echoes the request id, and so finds its way back with no key of its own.
        return {h.CORRELATION_KEY: self._state.address.key, h.REQUEST_ID: str(self._state.address)}

    def _add(self, message: object, to: str | None, headers: dict[str, str]) -> Outgoing:
        # An input's id is not enough: a key is reused after expiry, and two signals may share an id.
        salt = (self._state.address.instance, str(self._state.revision))
        effect = self.effects.add(message, to=to, headers=headers, salt=salt)
        self._sent.append((effect, type(message)))
        return effect

    def _span(self, kind: str) -> AbstractContextManager[None]:
        return self._runtime.telemetry.span(f"saga.cascade.{kind}", {"servicebus.saga.id": self.saga.id})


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
