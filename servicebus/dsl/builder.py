"""`define_saga` gives a builder, which checks each thing that it is told."""

from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from inspect import isasyncgenfunction, isgeneratorfunction
from types import MappingProxyType
from typing import Any, Generic, Self, TypeVar, cast, get_args, get_origin

from servicebus.dsl.commands.effects import SAGA_NAME_BYTES
from servicebus.dsl.definition import Definition
from servicebus.dsl.model import (
    Answer,
    Context,
    NoPayload,
    Payload,
    Query,
    Saga,
    Signal,
    State,
    TimedOut,
    trimmed,
)
from servicebus.dsl.rules import Handler, HandlerEffects, Rules
from servicebus.dsl.state import StateForm
from servicebus.engine.definition import Default, Upgrade
from servicebus.errors import ConfigurationError, TerminalError
from servicebus.messages.checks import check_count, check_duration, check_name
from servicebus.messages.codec import message_codec
from servicebus.messages.codec.compiler import is_record
from servicebus.messages.names import class_of
from servicebus.pipeline.functions import annotations_of, is_async
from servicebus.pipeline.retry import RetryPolicy, check_policy
from servicebus.ports.store import ISagaStore
from servicebus.processes.data import Key
from servicebus.processes.failures import Failed

Initial = TypeVar("Initial")
Message = TypeVar("Message")


def define_saga(
    name: str, *, store: ISagaStore | str | None = None, data_type: str | None = None, history: bool = True
) -> "SagaBuilder[Any]":
    """Begin a definition. The options are as for a `Process`."""
    name = trimmed("A saga's name", name)
    if ":" in name:
        raise ConfigurationError(f"The saga {name!r} has a colon, which ends its name in ids. Remove it.")
    if data_type is not None:
        check_name(f"The data_type of {name}", data_type)
    return SagaBuilder(Rules(name=name, store=store, data_type=data_type, history=history))


@dataclass(frozen=True, slots=True, repr=False)
class SagaBuilder(Generic[State]):
    """Each call gives a new builder, and leaves this one as it is."""

    _rules: Rules

    def __repr__(self) -> str:
        return f"define_saga({self._rules.name!r})"

    def state(
        self, initial: Initial, *, version: int = 1, upgrade: Upgrade | None = None
    ) -> "SagaBuilder[Initial]":
        """Set the first state: a dataclass instance or a JSON object. Each saga starts with its own copy."""
        name = self._rules.name
        self._check_once("state", self._rules.state)
        if check_count(f"The version of {name}", version) == 1 and upgrade is not None:
            raise self._error("has an upgrade that would never run. Raise its version to 2")
        if isinstance(initial, type):
            raise self._error(f"has a class for its state. Pass an instance: {initial.__name__}()")
        with self._naming_the_saga():
            form = StateForm(name, initial)
        return SagaBuilder(replace(self._rules, state=form, version=version, upgrade=upgrade))

    def correlate(self, by: str | Callable[[Any], Key | None]) -> Self:
        """Name the field with a message's key, or give a function. A key of None leaves it to the header."""
        self._check_once("correlate", self._rules.correlate_by)
        return self._with(correlate_by=self._correlation(by))

    def on(
        self,
        message: type[Message],
        handler: Callable[[Saga[State], Message, Context], HandlerEffects],
        *,
        correlate_by: str | Callable[[Message], Key | None] | None = None,
        can_start: bool = True,
        after_complete: bool = False,
    ) -> Self:
        """Add a handler. With `after_complete` it also runs on an ended saga, whose status then stays."""
        checked = self._handler("on", message, handler, self._rules.forward)
        for other in map(class_of, self._rules.forward):
            if issubclass(class_of(message), other) or issubclass(other, class_of(message)):
                raise self._error(
                    f"handles both {other.__name__} and {message.__name__}, so one message would change it "
                    "twice. Keep the handler of the parent class, and branch in it"
                )
        by = None if correlate_by is None else self._correlation(correlate_by)
        rule = replace(checked, correlate_by=by, can_start=can_start, after_complete=after_complete)
        return self._with(forward=MappingProxyType({**self._rules.forward, message: rule}))

    def compensate(
        self, message: type[Message], handler: Callable[[Saga[State], Message, Context], HandlerEffects]
    ) -> Self:
        """Add an undo handler. It subscribes to nothing: `compensate` and `fail` effects run it."""
        rule = self._handler("compensate", message, handler, self._rules.undo)
        return self._with(undo=MappingProxyType({**self._rules.undo, message: rule}))

    def on_failure(
        self,
        message: type[Message],
        handler: Callable[[Saga[State], Failed[Message], Context], HandlerEffects],
        *,
        after_complete: bool = False,
    ) -> Self:
        """Add a handler that hears when a message of this type, which the instance sent, is parked."""
        rule = self._handler("on_failure", message, handler, self._rules.failures)
        rule = replace(rule, can_start=False, after_complete=after_complete)
        return self._with(failures=MappingProxyType({**self._rules.failures, message: rule}))

    def on_signal(
        self, signal: Signal[Payload], handler: Callable[[Saga[State], Payload], HandlerEffects]
    ) -> Self:
        if not isinstance(signal, Signal):
            raise self._error(f"was given {signal!r} for a signal. Make one with define_signal")
        self._check_handler(
            f"the signal {signal.name}", handler, ("saga", "payload"), signal.name in self._rules.signals
        )

        def call(saga: Saga[State], payload: Any, _: Context) -> HandlerEffects:
            return handler(saga, cast(Payload, None if signal.payload is NoPayload else payload))

        rule = Handler(f"{self._rules.name}.signal:{signal.name}", call)
        return self._with(signals=MappingProxyType({**self._rules.signals, signal.name: (signal, rule)}))

    def on_query(self, query: Query[Answer], handler: Callable[[Saga[State]], Answer]) -> Self:
        if not isinstance(query, Query):
            raise self._error(f"was given {query!r} for a query. Make one with define_query")
        self._check_handler(f"the query {query.name}", handler, ("saga",), query.name in self._rules.queries)
        return self._with(queries=MappingProxyType({**self._rules.queries, query.name: handler}))

    def retry(self, policy: RetryPolicy) -> Self:
        """Use this policy in place of the bus's. A sender's own policy overrides both."""
        self._check_once("retry", self._rules.retry)
        return self._with(retry=check_policy(self._rules.name, policy))

    def timeout(self, after: timedelta) -> Self:
        """An instance that is still open this long after its start gets `TimedOut`."""
        self._check_once("timeout", self._rules.timeout)
        if not check_duration(f"The timeout of {self._rules.name}", after):
            raise self._error("has a timeout of zero. Give it time to finish")
        return self._with(timeout=after)

    def concurrency(self, limit: int, key: Callable[[Any], object] | None = None) -> Self:
        """In each worker, at most `limit` messages with one key are under way. The others wait."""
        self._check_once("concurrency", self._rules.concurrency)
        if key is not None:
            if not callable(key):
                raise self._error(f"has {key!r} for its concurrency key. Pass a function of the message")
            self._check_pure("the concurrency key", key, ("message",))
        return self._with(concurrency=(check_count(f"The concurrency of {self._rules.name}", limit), key))

    def retention(self, keep_completed: timedelta | None, *, archive: ISagaStore | str | None = None) -> Self:
        """Set how long an instance stays after its end, and the store that then gets a copy."""
        self._check_once("retention", None if isinstance(self._rules.keep_completed, Default) else True)
        if keep_completed is not None and not check_duration(
            f"The keep_completed of {self._rules.name}", keep_completed
        ):
            raise self._error(
                "has a keep_completed of zero, so a late message would start it again. Raise it"
            )
        return self._with(keep_completed=keep_completed, archive=archive)

    def searchable(self, *fields: str) -> Self:
        """Have the store index these fields of the state, for `bus.search`."""
        self._check_once("searchable", self._rules.searchable)
        return self._with(searchable=fields)

    def durable_worker_commands(self) -> Self:
        """Permit `worker_job` and `worker_task`. The state must then be I-JSON."""
        if len(self._rules.name.encode()) > SAGA_NAME_BYTES:
            raise self._error(f"has worker commands, and a name of over {SAGA_NAME_BYTES} bytes. Shorten it")
        return self._with(commands=True)

    def build(self) -> Definition[State]:
        rules = self._rules
        if not rules.forward:
            raise self._error("handles no message. Give it a state, and then a handler with .on()")
        if rules.timeout is None and TimedOut in {*rules.forward, *rules.undo}:
            raise self._error("handles TimedOut, which would never come. Give it a .timeout()")
        return Definition(rules)

    def _handler(
        self, verb: str, message: type, function: Callable[..., HandlerEffects], table: Container[type]
    ) -> Handler:
        with self._naming_the_saga():
            name = message_codec(message).name
        what = f"{verb}({name})"
        _, takes, _ = self._check_handler(what, function, ("saga", "message", "context"), message in table)
        if verb == "on_failure" and Failed in (takes, get_origin(takes)):
            takes = next(iter(get_args(takes)), None)
        elif verb == "on_failure" and isinstance(takes, type) and is_record(takes):
            raise self._error(f"has a handler for {what} that takes {takes.__name__}. Make it Failed[{name}]")
        if isinstance(takes, type) and is_record(takes) and takes not in class_of(message).__mro__:
            raise self._error(f"has a handler for {what} that takes {takes.__name__}. Make the two agree")
        own = getattr(function, "__name__", "")
        return Handler(f"{self._rules.name}.{own if own.isidentifier() else f'{verb}:{name}'}", function)

    def _check_handler(
        self, what: str, function: Callable[..., Any], takes: tuple[str, ...], taken: bool
    ) -> list[Any]:
        if self._rules.state is None:
            raise self._error(f"has a handler for {what} before its state. Call .state() first")
        if taken:
            raise self._error(f"has two handlers for {what}. Merge them")
        return self._check_pure(what, function, takes)

    def _check_pure(self, what: str, function: Callable[..., Any], takes: tuple[str, ...]) -> list[Any]:
        """Refuse a function that is async or yields, and give its annotations."""
        annotations = annotations_of(function, f"for {what} of {self._rules.name}", takes)
        if any(test(function) for test in (is_async, isgeneratorfunction, isasyncgenfunction)):
            raise self._error(
                f"has a function for {what} that is async or yields. Make it a plain one that returns "
                "its result, or write a Process if it needs I/O"
            )
        return annotations

    def _correlation(self, by: Any) -> Any:
        if not isinstance(by, str) and not callable(by):
            raise self._error(f"correlates by {by!r}. Pass a field's name, or a function of the message")
        if callable(by):
            self._check_pure("the key", by, ("message",))
        return by

    def _check_once(self, verb: str, present: object) -> None:
        if present is not None:
            raise self._error(f"calls .{verb}() twice. Keep one")

    def _with(self, **changes: Any) -> Self:
        return replace(self, _rules=replace(self._rules, **changes))

    def _error(self, fault: str) -> ConfigurationError:
        return ConfigurationError(f"The saga {self._rules.name} {fault}.")

    @contextmanager
    def _naming_the_saga(self) -> Iterator[None]:
        try:
            yield
        except (ConfigurationError, TerminalError) as error:
            raise ConfigurationError(f"The saga {self._rules.name} is wrong. {error}") from None
