"""A builder's rules become the definition that the engine runs."""

from collections.abc import Callable, Mapping
from difflib import get_close_matches
from functools import partial
from typing import Any

from servicebus.dsl import deciding
from servicebus.dsl.canonical import digest
from servicebus.dsl.concurrency import ConcurrencyLimit
from servicebus.dsl.deciding import Decider
from servicebus.dsl.delayed import DelayedMessages
from servicebus.dsl.effects import fail
from servicebus.dsl.model import ChildEnded, TimedOut
from servicebus.dsl.rules import Handler, Rules
from servicebus.engine.definition import Default, SagaDefinition, Step, StoredSaga, Style, StyleDescription
from servicebus.engine.inputs import Cancel, cancel_name
from servicebus.engine.searchable import searchable_fields
from servicebus.engine.storage import KEEP_COMPLETED
from servicebus.errors import ConfigurationError, InvalidMessageError
from servicebus.formats.notices import notice_codec
from servicebus.messages import headers as h
from servicebus.messages.codec import message_codec
from servicebus.messages.identity import key_text
from servicebus.pipeline.incoming import Incoming
from servicebus.pipeline.runtime import Runtime
from servicebus.ports.store import ITimeoutLeases, ITimeoutStore
from servicebus.processes.failures import verify
from servicebus.timers.kinds import TimerKind


class _PureStyle(Style):
    open_statuses = ("pending", "running", "compensating")
    does_io = False
    tracks_key_reuse = True

    def __init__(self, rules: Rules, signals: Mapping[str, Step], cancel: Step) -> None:
        super().__init__(
            StyleDescription(
                "pure",
                signals=signals,
                cancel=cancel,
                undoable=tuple(rules.undo),
                any_message_may_be_a_reply=True,
                has_children=True,
            )
        )
        self.timer_effects = ("delayed", "command") if rules.commands else ("delayed",)
        self._name = rules.name

    def check_timeout_store(self, store: ITimeoutStore) -> None:
        if "command" in self.timer_effects and not isinstance(store, ITimeoutLeases):
            raise ConfigurationError(
                f"{self._name} has durable worker commands, and its timeout store has no settle and "
                "release. Implement ITimeoutLeases, or lend it a shipped store with Bus(timeout_store=...)."
            )

    def timers(
        self, store: ITimeoutStore, sagas: Mapping[str, StoredSaga], runtime: Runtime
    ) -> list[TimerKind]:
        return [DelayedMessages(store, sagas, runtime)]


def engine_definition(rules: Rules) -> SagaDefinition:
    signals = {
        signal.name: _call(rules, handler.name, signal.payload, Decider(rules, handler, is_signal=True))
        for signal, handler in rules.signals.values()
    }
    cancel = _call(rules, cancel_name(rules.name), Cancel, partial(deciding.cancel, rules))
    definition = SagaDefinition(
        name=rules.name,
        style=_PureStyle(rules, signals, cancel),
        data_type=rules.data_type,
        store=rules.store,
        # The store's default may be to delete at once, and a late message would then start it again.
        keep_completed=KEEP_COMPLETED if isinstance(rules.keep_completed, Default) else rules.keep_completed,
        version=rules.version,
        upgrade=rules.upgrade,
        read=lambda fields, _: rules.form.load(fields),
        state=rules.form.codec,
        history=rules.history,
        archive=rules.archive,
        searchable=searchable_fields(rules.name, rules.searchable or (), rules.form.codec),
        calls={step.name: step for step in (*signals.values(), cancel)},
    )
    limit = None if rules.concurrency is None else ConcurrencyLimit(*rules.concurrency)
    for cls, handler in handlers_of(rules).items():
        definition.add(_step(rules, cls, handler, limit))
    for cls, handler in rules.failures.items():
        definition.add(_failure_step(rules, cls, handler))
    if not any(step.when_missing == "start" for step in definition.steps):
        raise ConfigurationError(f"Nothing starts the saga {rules.name}. Let one of its handlers start it.")
    _check_field(rules, rules.correlate_by, list(rules.forward))
    return definition


def handlers_of(rules: Rules) -> dict[type, Handler]:
    if rules.timeout is None:
        return dict(rules.forward)
    reason = f"It was still open after {rules.timeout}."
    return {TimedOut: Handler(f"{rules.name}.timeout", lambda *_: [fail(reason)]), **rules.forward}


def key_by_rule(rules: Rules, handler: Handler, message: object) -> object:
    by = handler.correlate_by or rules.correlate_by
    return None if by is None else getattr(message, by, None) if isinstance(by, str) else by(message)


def _step(rules: Rules, cls: type, handler: Handler, limit: ConcurrencyLimit | None) -> Step:
    _check_field(rules, handler.correlate_by, [cls])
    addressed = cls in (TimedOut, ChildEnded)
    return Step(
        name=handler.name,
        codec=message_codec(cls),
        # Any message may be a reply, and then goes to the instance that asked.
        kind="timeout" if cls is TimedOut else "reply",
        key_of=None if addressed else partial(_key, rules, handler),
        when_missing="start" if handler.can_start and not addressed else "retry",
        when_closed="apply" if handler.after_complete else "skip",
        retry=rules.retry,
        decide=Decider(rules, handler),
        mark_of=partial(_mark, rules.name),
        around=None if addressed else limit,
    )


def _failure_step(rules: Rules, cls: type, handler: Handler) -> Step:
    return Step(
        name=handler.name,
        codec=notice_codec(message_codec(cls).name),
        kind="reply",
        key_of=None,
        when_missing="poison",
        when_closed="apply" if handler.after_complete else "skip",
        retry=rules.retry,
        decide=Decider(rules, handler, failure_of=cls),
        verify=verify,
        role="failure",
    )


def _call(rules: Rules, name: str, payload: type, decide: Callable[..., Any]) -> Step:
    return Step(
        name=name,
        codec=message_codec(payload),
        kind="call",
        key_of=None,
        when_missing="poison",
        when_closed="apply",
        retry=rules.retry,
        decide=decide,
    )


def _key(rules: Rules, handler: Handler, incoming: Incoming) -> str:
    envelope, name = incoming.envelope, incoming.codec.name
    key = None if h.SAGA_PARENT in envelope.headers else key_by_rule(rules, handler, incoming.peek())
    if key is None and (key := envelope.text(h.CORRELATION_KEY)) is None:
        raise InvalidMessageError(
            f"{name} has no key for the saga {rules.name}. Set the field that it correlates by, or send "
            f"it with a {h.CORRELATION_KEY} header."
        )
    return key_text(key, f"The key of {name} for the saga {rules.name}")


def _mark(saga: str, incoming: Incoming, key: str) -> str | None:
    header = h.IDEMPOTENCY_KEY
    given = incoming.envelope.text(header)
    if not given or given.isspace():
        return None
    # The instance's id needs no suffix here: a mark is in its instance's record, and goes with it.
    return digest("saga-inbound-v1", saga, f"{saga}:{key}", key_text(given, f"The {header} header"))


def _check_field(rules: Rules, by: object, classes: list[type]) -> None:
    fields = [name for cls in classes for name in message_codec(cls).fields]
    if isinstance(by, str) and by not in fields and not any(hasattr(cls, by) for cls in classes):
        near = get_close_matches(by, fields, n=1)
        raise ConfigurationError(
            f"The saga {rules.name} correlates by {by!r}, which is no field of "
            f"{' or '.join(cls.__name__ for cls in classes)}. "
            + (f"Did you mean {near[0]!r}?" if near else "Add the field, or name another.")
        )
