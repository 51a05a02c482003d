"""From a handler's effects to those that the engine saves."""

from contextlib import AbstractContextManager, suppress
from datetime import timedelta

from servicebus.dsl.commands.effects import WorkerEffect
from servicebus.dsl.commands.rows import command_effect
from servicebus.dsl.effects import Effect, Publish, Schedule, Send, Spawn
from servicebus.dsl.machine import Move
from servicebus.dsl.model import ChildEnded, TimedOut
from servicebus.dsl.rules import Rules
from servicebus.engine.definition import SagaState
from servicebus.errors import TerminalError
from servicebus.formats.record import Fields, LiveTimeout
from servicebus.formats.timers import as_timeout
from servicebus.messages import headers as h
from servicebus.messages.checks import check_sent_name
from servicebus.messages.identity import effect_id, key_text
from servicebus.messages.outgoing import Outgoing
from servicebus.pipeline.context import Effects
from servicebus.pipeline.middleware import Withheld
from servicebus.pipeline.retry import policy_header
from servicebus.pipeline.runtime import Runtime
from servicebus.ports.clock import due_millis, to_millis


class Emitter:
    """Adds to `effects`, whose ids depend on the order of these calls."""

    def __init__(self, rules: Rules, id: str, state: SagaState, effects: Effects, runtime: Runtime) -> None:
        self._rules = rules
        self._id = id
        self._state = state
        self._effects = effects
        self._runtime = runtime

    def move(self, move: Move) -> None:
        if not move.undoes:
            self._each(move)
            return
        with self._span("compensate"):
            self._each(move)

    def timeout(self, after: timedelta) -> LiveTimeout:
        effect = self._add(TimedOut(), self._runtime.endpoint, {})
        return as_timeout(effect, self._state.address, due_millis(self._state.now, after))

    def ending(self, status: str, result: object, notes: Fields) -> None:
        with self._span("complete"):
            if (parent := notes.get("parent")) and parent["replyTo"]:
                key = self._state.address.key
                ended = ChildEnded(self._rules.name, key, status, result, notes.get("reason"))
                self._add(ended, parent["endpoint"], {h.RESPONSE_ID: parent["replyTo"]})

    def _each(self, move: Move) -> None:
        for place, effect in move.effects:
            with self._span(type(effect).__name__.lower()):
                self._one(effect, move, place)

    def _one(self, effect: Effect, move: Move, place: int) -> None:
        if isinstance(effect, Spawn):
            self._spawn(effect, f"{self._id}:{move.version}:{place}")
            return
        with suppress(Withheld):
            if isinstance(effect, Send):
                self._send(effect)
            elif isinstance(effect, Publish):
                self._add(effect.message, None, self._addressing() | dict(effect.headers))
            elif isinstance(effect, Schedule):
                self._schedule(effect)
            elif isinstance(effect, WorkerEffect):
                self._command(effect, (self._rules.name, self._id, move.version, place))
            else:
                raise TerminalError(f"{move.handler} returned {type(effect).__name__}, an unknown effect.")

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

    def _command(self, effect: WorkerEffect, place: tuple[str, str, int, int]) -> None:
        router, now = self._runtime.router, to_millis(self._state.now)
        self._effects.messages.append(command_effect(effect, place, self._addressing(), router, now))

    def _spawn(self, spawn: Spawn, key: str) -> None:
        headers = {h.CORRELATION_KEY: key_text(key, f"The key of the child {spawn.child}")}
        if ChildEnded in self._rules.forward:
            headers[h.REQUEST_ID] = str(self._state.address)
        queue = self._runtime.endpoint if spawn.to is None else check_sent_name("The queue in to=", spawn.to)
        self._add(spawn.input, queue, headers).headers.update(
            {h.FOR_SAGA: spawn.child, h.SAGA_PARENT: self._id}
        )

    def _addressing(self) -> dict[str, str]:
        # A reply echoes the second, and so finds its way back with no key of its own.
        return {h.CORRELATION_KEY: self._state.address.key, h.REQUEST_ID: str(self._state.address)}

    def _add(self, message: object, to: str | None, headers: dict[str, str]) -> Outgoing:
        # An input's id is not enough: a key is reused after expiry, and two signals may share an id.
        salt = (self._state.address.instance, str(self._state.revision))
        return self._effects.add(message, to=to, headers=headers, salt=salt)

    def _span(self, kind: str) -> AbstractContextManager[None]:
        return self._runtime.telemetry.span(f"saga.cascade.{kind}", {"servicebus.saga.id": self._id})
