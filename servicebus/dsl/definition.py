"""A built saga, and the two functions that name one: `spawn` and `saga_sink`."""

import json
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Any, Final, Generic, cast

from servicebus.dsl.commands.sinks import BusSink
from servicebus.dsl.effects import Effect, Spawn, check_message
from servicebus.dsl.machine import HandlerChain
from servicebus.dsl.model import (
    TERMINAL,
    ChildEnded,
    Context,
    Instance,
    NoPayload,
    Query,
    Saga,
    Signal,
    State,
    Status,
    TimedOut,
)
from servicebus.dsl.rules import Handler, Rules
from servicebus.dsl.steps import engine_definition, handlers_of, key_by_rule
from servicebus.engine.definition import SagaDefinition, Step
from servicebus.errors import ConfigurationError, TerminalError, UsageError
from servicebus.formats.record import Loaded
from servicebus.messages.checks import check_name
from servicebus.messages.identity import key_text
from servicebus.messages.names import class_of
from servicebus.ports.clock import from_millis
from servicebus.processes.failures import Failed

_SOME_TIME: Final = datetime(2030, 1, 1, tzinfo=UTC)


@dataclass(frozen=True, slots=True)
class Outcome(Generic[State]):
    """`Definition.apply` gives this: the result of one input, undo handlers included."""

    saga: Saga[State]
    effects: list[Effect]
    """These leave the saga. The other effects show in its status."""
    result: Any = None
    reason: str | None = None
    compensation_error: str | None = None


@dataclass(frozen=True, slots=True, repr=False, eq=False)
class Definition(Generic[State]):
    """`build` gives this. Pass it to `Bus.include`."""

    _rules: Rules
    _definition: SagaDefinition = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "_definition", engine_definition(self._rules))

    def __repr__(self) -> str:
        return f"Definition({self.name!r})"

    @property
    def name(self) -> str:
        return self._rules.name

    @property
    def message_types(self) -> tuple[type, ...]:
        return tuple(self._rules.forward)

    def apply(
        self, message: object, saga: Saga[State] | None = None, *, now: datetime = _SOME_TIME
    ) -> Outcome[State]:
        """Run the handlers on a copy of `saga`, or on a new instance, with no bus and no I/O."""
        rules = self._rules
        if isinstance(message, Failed):
            handler, name = rules.failure_for(message.message), f"Failed[{type(message.message).__name__}]"
        else:
            handler = rules.forward_for(message) or handlers_of(rules).get(type(message))
            name = type(message).__name__
        if handler is None:
            raise UsageError(f"The saga {self.name} has no handler for {name}. Add one.")
        if saga is None:
            if not handler.can_start or isinstance(message, TimedOut | ChildEnded):
                raise UsageError(f"{name} cannot start the saga {self.name}. Pass a running Saga too.")
            found = key_by_rule(rules, handler, message)
            key = "1" if found is None else key_text(found, "The saga key")
            saga = Saga(rules.form.load(rules.form.initial()), key, rules.instance_id(key, {}), "pending")
        if saga.status in TERMINAL and not handler.after_complete:
            return Outcome(saga, [])
        chain = HandlerChain(
            rules,
            Saga(rules.form.dump(saga.state, {}), saga.key, saga.id, saga.status, saga.version),
            Context(now=now, message_id=f"message-{saga.version + 1}", headers={}, attempt=1),
        )
        chain.forward(handler, message)
        last = chain.changes[-1]
        return Outcome(
            replace(saga, state=rules.form.load(last.fields), status=last.status, version=last.version),
            [effect for change in chain.changes for _, effect in change.effects],
            chain.result,
            chain.reason,
            last.error,
        )

    def _instance(self, key: str, loaded: Loaded) -> Instance[State]:
        bookkeeping = loaded.bookkeeping
        if bookkeeping is None:
            raise UsageError(f"Another program wrote the saga {self.name} {key!r}. Read it with bus.find.")
        return Instance(
            id=self._rules.instance_id(key, bookkeeping.notes),
            key=key,
            state=self._rules.form.load(loaded.fields),
            status=cast(Status, bookkeeping.status),
            version=bookkeeping.revision,
            created_at=from_millis(bookkeeping.created_at),
            updated_at=from_millis(bookkeeping.updated_at),
            completed_at=None if bookkeeping.closed_at is None else from_millis(bookkeeping.closed_at),
            result=json.loads(bookkeeping.notes.get("result", "null")),
            reason=bookkeeping.notes.get("reason"),
            compensation_error=bookkeeping.notes.get("compensationError"),
            parent=bookkeeping.notes.get("parent", {}).get("id"),
        )

    def _signal(self, signal: Signal[Any], payload: object) -> tuple[Step, object]:
        known: tuple[Signal[Any], Handler] | None = self._rules.signals.get(getattr(signal, "name", ""))
        if known is None:
            raise self._unknown("signal", signal, list(self._rules.signals))
        takes = known[0].payload
        message = NoPayload() if payload is None else payload
        if not isinstance(message, class_of(takes)):
            wanted = "no payload" if takes is NoPayload else f"a {takes.__name__}"
            raise UsageError(f"The signal {signal.name} takes {wanted}, not a {type(payload).__name__}.")
        return self._definition.calls[known[1].name], message

    def _answer(self, query: Query[Any], instance: Instance[State]) -> Any:
        if (handler := self._rules.queries.get(getattr(query, "name", ""))) is None:
            raise self._unknown("query", query, list(self._rules.queries))
        return handler(Saga(instance.state, instance.key, instance.id, instance.status, instance.version))

    def _unknown(self, kind: str, given: object, names: list[str]) -> UsageError:
        return UsageError(
            f"The saga {self.name} has no {kind} {getattr(given, 'name', given)!r}. Pass what define_{kind} "
            f"gave for one of these: {', '.join(names) or '(it has none)'}."
        )


def spawn(child: Definition[Any], input: object, *, to: str | None = None) -> Effect:
    """Start an instance of `child` with this message, on this endpoint or on `to`."""
    rule = child._rules.forward_for(check_message("spawn", input)) if hasattr(child, "_definition") else None
    if rule is None or not rule.can_start:
        raise TerminalError(
            f"{type(input).__name__} cannot start {child!r}. Give spawn a built saga, and a message that one "
            "of its `on` handlers starts it with."
        )
    return Spawn(child.name, input, to)


def saga_sink(saga: Definition[Any], *, to: str | None = None) -> BusSink:
    """Make a sink that feeds each command to this saga alone, here or on `to`, if the saga can read it."""
    if not isinstance(saga, Definition):
        raise ConfigurationError(f"saga_sink was given {saga!r}. Pass what define_saga's .build() gave.")
    return BusSink(None if to is None else check_name("The queue of a saga_sink", to), saga._definition)
