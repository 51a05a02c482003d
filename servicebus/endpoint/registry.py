"""An endpoint's settings, and all that is registered on it."""

from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Any, get_args, get_origin

from servicebus.dsl.commands.sinks import Sinks
from servicebus.endpoint.resources import Resource
from servicebus.engine.definition import Includable, SagaDefinition
from servicebus.errors import ConfigurationError
from servicebus.messages.codec import MessageCodec, message_codec
from servicebus.messages.names import has_chosen_name, type_name
from servicebus.pipeline.functions import UserFunction, annotations_of, is_async, message_types_of, name_of
from servicebus.pipeline.limit import Limit
from servicebus.pipeline.middleware import IncomingMiddleware, OutgoingMiddleware
from servicebus.pipeline.plain import PlainRegistration
from servicebus.pipeline.retry import RetryPolicy, check_policy
from servicebus.pipeline.routing import Router
from servicebus.processes.transactional import as_saga
from servicebus.telemetry.tally import Tally
from servicebus.telemetry.throughput import Throughput
from servicebus.timers.schedules.definition import Schedule
from servicebus.workflows.core.definition import WorkflowDefinition
from servicebus.workflows.registry import Workflows


@dataclass(slots=True, kw_only=True)
class Registry:
    name: str
    error_queue: str
    retry: RetryPolicy
    routes: Mapping[type, str]
    concurrency: int
    threads: int
    shutdown_timeout: timedelta
    audit_queue: str | None = None
    incoming: list[IncomingMiddleware] = field(default_factory=list)
    outgoing: list[OutgoingMiddleware] = field(default_factory=list)
    streams: list[PlainRegistration] = field(default_factory=list)
    handlers: list[PlainRegistration] = field(default_factory=list)
    sagas: list[SagaDefinition] = field(default_factory=list)
    workflows: Workflows = field(default_factory=Workflows)
    sinks: Sinks = field(default_factory=Sinks)
    schedules: dict[str, Schedule] = field(default_factory=dict)
    resources: list[Resource[Any]] = field(default_factory=list)
    sent: dict[type, MessageCodec[Any]] = field(default_factory=dict)
    tally: Tally = field(default_factory=Tally)
    throughput: Throughput = field(default_factory=Throughput)

    def add_handler(
        self,
        function: Callable[..., Any],
        name: str | None,
        retry: RetryPolicy | None,
        timeout: timedelta | None,
        transactional: bool,
        limit: Limit | None,
        data_type: str | None,
    ) -> None:
        name = name or name_of(function)
        if data_type is not None and not transactional:
            raise ConfigurationError(
                f"{name} has a data_type, and stores nothing. Drop that, or add transactional=True."
            )
        annotation, _ = annotations_of(function, name, ("message", "context"))
        call = UserFunction(function, name, timeout, plain=True, limit=limit)
        if get_origin(annotation) in (AsyncIterator, AsyncIterable):
            if retry is not None or transactional or limit or not is_async(function):
                raise ConfigurationError(
                    f"{name} takes a stream, which is read once. "
                    "Make it an `async def` with no retry=, transactional= or limit=."
                )
            for codec in map(message_codec, message_types_of(next(iter(get_args(annotation)), None), name)):
                self._add_stream(call, codec)
            return
        for codec in map(message_codec, message_types_of(annotation, name)):
            self._check_type(codec)
            others = [(other.function.name, other.codec) for other in self.handlers]
            if (name, codec) in others + [(it.name, it.codec) for saga in self.sagas for it in saga.steps]:
                raise ConfigurationError(
                    f"Two handlers of {codec.name} are called {name}, and retries go by name. "
                    "Rename one, or pass name= to bus.handler."
                )
            handler = PlainRegistration(call, codec, check_policy(name, retry))
            if transactional:
                self.add_saga(as_saga(handler, data_type))
            else:
                self.handlers.append(handler)

    def add_incoming(self, middleware: IncomingMiddleware) -> None:
        annotations_of(middleware, name := name_of(middleware), ("message", "context", "proceed"))
        if not is_async(middleware):
            raise ConfigurationError(
                f"The incoming middleware {name} awaits proceed. Make it an `async def`."
            )
        self.incoming.append(middleware)

    def add_outgoing(self, middleware: OutgoingMiddleware) -> None:
        annotations_of(middleware, name := name_of(middleware), ("message", "context", "proceed"))
        if is_async(middleware):
            raise ConfigurationError(
                f"The outgoing middleware {name} runs inside context.send, which is not awaited. "
                "Make it a plain `def`."
            )
        self.outgoing.append(middleware)

    def definition_of(self, saga: Includable | WorkflowDefinition) -> SagaDefinition:
        if isinstance(saga, WorkflowDefinition):
            return self.workflows.orchestrator_of(saga).saga
        return saga._definition

    def add_saga(self, saga: SagaDefinition) -> None:
        data_type = saga.data_type_in(self.name)
        if any(other.name == saga.name or other.data_type_in(self.name) == data_type for other in self.sagas):
            raise ConfigurationError(
                f"Endpoint {self.name!r} already has a saga called {saga.name} or stored as {data_type}. "
                "Include each once, under a name of its own."
            )
        for step in saga.steps:
            self._check_type(step.codec)
        self.sagas.append(saga)

    def check(self) -> None:
        """What can only be judged once everything is registered."""
        for codec in self._codecs():
            self._check_type(codec)
        self._check_generics()
        for saga in self.sagas:
            if not any(step.when_missing == "start" for step in (*saga.steps, *saga.calls.values())):
                raise ConfigurationError(f"Nothing starts {saga.name}. Give it a handler with starts_with.")
        self.workflows.check(self.name)
        self.sinks.check(self.name, self.sagas)
        for schedule in self.schedules.values():
            schedule.check_route(self.router())

    def needs_shared_store(self) -> list[str]:
        """Name all that is registered and cannot work without one."""
        return [f"The limit {it!r}" for it in self.limits()] + [f"Schedule {it!r}" for it in self.schedules]

    def limits(self) -> dict[str, Limit]:
        """Raises if two of one name differ in more than how they find a key."""
        found: dict[str, Limit] = {}
        of_sagas = (step.limit for saga in self.sagas for step in saga.steps)
        for limit in filter(None, (*of_sagas, *(handler.function.limit for handler in self.handlers))):
            first = found.setdefault(limit.name, limit)
            if replace(limit, key=limit.key and str) != replace(first, key=first.key and str):
                raise ConfigurationError(
                    f"Two limits are called {limit.name!r}, and they differ. Share one, or rename the other."
                )
        return found

    def handlers_and_types(self) -> list[tuple[str, str]]:
        """Give the name of each handler that can be paused, with that of each type that it takes."""
        steps = (step for saga in self.sagas for step in saga.steps if step.role != "internal")
        plain = [(it.function.name, it.codec.name) for it in self.handlers]
        return plain + [(it.name, it.codec.name) for it in steps]

    def message_types(self) -> dict[str, type]:
        return {codec.name: codec.hint for codec in self._codecs()}

    def subscriptions(self) -> set[str]:
        """The types that are handled whoever sends them, unlike timeouts and replies."""
        keyed = (step.codec.name for saga in self.sagas for step in saga.steps if step.key_of is not None)
        return {*keyed, *(handler.codec.name for handler in self.handlers)}

    def router(self) -> Router:
        handled = self.subscriptions() | {stream.codec.name for stream in self.streams}
        return Router(self.name, self.routes, handled, self.sent, self.outgoing, self._check_sent_type)

    def _add_stream(self, function: UserFunction, codec: MessageCodec[Any]) -> None:
        self._check_type(codec)
        if any(other.codec is codec for other in self.streams):
            raise ConfigurationError(f"Streams of {codec.name} have a handler, and are read once. Keep one.")
        if self.concurrency < 2:
            raise ConfigurationError(
                f"{function.name} takes a stream, which needs a concurrency of 2 or more."
            )
        self.streams.append(PlainRegistration(function, codec, None))

    def _codecs(self) -> Iterator[MessageCodec[Any]]:
        yield from map(message_codec, self.routes)
        yield from self._taken_codecs()

    def _taken_codecs(self) -> Iterator[MessageCodec[Any]]:
        yield from (handler.codec for handler in (*self.handlers, *self.streams))
        yield from (step.codec for saga in self.sagas for step in saga.steps)

    def _check_type(self, codec: MessageCodec[Any]) -> None:
        for other in self._codecs():
            if other.name == codec.name and other.type is not codec.type:
                raise _name_clash(other.type, codec.type)

    def _check_generics(self) -> None:
        taken: dict[type, object] = {}
        for codec in self._taken_codecs():
            if (other := taken.setdefault(codec.type, codec.hint)) != codec.hint:
                raise ConfigurationError(
                    f"Handlers take both {other} and {codec.hint}, which are both called {codec.name} on the "
                    f"wire. Give each a class of its own, such as `class Items({codec.type.__name__}[Item])`."
                )

    def _check_sent_type(self, cls: type) -> None:
        """Two classes may share a name, as two versions of a message do, only if `@message` chose it."""
        for other in (codec.type for codec in (*self._codecs(), *self.sent.copy().values())):
            same_name = type_name(cls) == type_name(other) and _path(cls) != _path(other)
            if same_name and not (has_chosen_name(cls) or has_chosen_name(other)):
                raise _name_clash(other, cls)


def _path(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def _name_clash(first: type, second: type) -> ConfigurationError:
    return ConfigurationError(
        f"{_path(first)} and {_path(second)} are both called {type_name(second)} on the wire. "
        'Give one another name with @message("...").'
    )
