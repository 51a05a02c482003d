"""A user's handler becomes a step that the engine can run."""

import typing
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

from servicebus.engine.definition import SagaState, Transition
from servicebus.errors import ConfigurationError, InvalidMessageError
from servicebus.messages.codec import MessageCodec, StateCodec
from servicebus.messages.identity import key_text
from servicebus.pipeline.context import Effects
from servicebus.pipeline.functions import UserFunction, annotations_of, message_types_of, name_of
from servicebus.pipeline.incoming import Incoming
from servicebus.pipeline.runtime import Runtime
from servicebus.processes.context import Expectations, ProcessContext
from servicebus.processes.data import Key, ProcessData, ProcessHandler

Correlation = str | Callable[[Any], Key | None]


@dataclass(frozen=True, slots=True)
class HandlerDescription:
    name: str
    function: Callable[..., Any]
    message_types: Sequence[type[Any]]
    correlate: Correlation | None


def describe(handler: object, process: str, data_class: type[ProcessData]) -> HandlerDescription:
    if isinstance(handler, type):
        raise ConfigurationError(
            f"{process} was given the class {handler.__name__}. Pass {handler.__name__}()."
        )
    name, correlate = f"{process}.{name_of(handler)}", None
    function: Any = handler.handle if isinstance(handler, ProcessHandler) else handler
    message, data, _ = annotations_of(function, name, ("message", "data", "context"))
    if isinstance(handler, ProcessHandler):
        declared_data, declared_message = _type_arguments(type(handler))
        message, data = declared_message or message, declared_data or data
        if type(handler).correlate is not ProcessHandler.correlate:
            correlate = handler.correlate
    if isinstance(data, type) and data not in data_class.__mro__ and issubclass(data, ProcessData):
        raise ConfigurationError(
            f"{name} is written for {data.__name__}, and {process} keeps {data_class.__name__}. "
            "Register it with its own process, or change its annotation."
        )
    return HandlerDescription(name, function, message_types_of(message, name), correlate)


def _type_arguments(cls: type) -> Sequence[Any]:
    """Find the data and message in `ProcessHandler[Data, Message]`, also through a user's generic bases."""

    def resolve(cls: type, given: Sequence[Any]) -> Sequence[Any] | None:
        if cls is ProcessHandler:
            return given or None
        bound = dict(zip(getattr(cls, "__parameters__", ()), given, strict=False))
        for base in cls.__dict__.get("__orig_bases__", cls.__bases__):
            arguments = [
                bound.get(a, a) if isinstance(a, typing.TypeVar) else a for a in typing.get_args(base)
            ]
            if found := resolve(typing.get_origin(base) or base, arguments):
                return found
        return None

    unknown = (typing.TypeVar, typing.ForwardRef)
    return [None if isinstance(it, unknown) else it for it in resolve(cls, ()) or (None, None)]


def key_finder(correlation: Correlation, codec: MessageCodec[Any], handler: str) -> Callable[[Incoming], str]:
    """Make the function that finds a message's saga key."""
    cls = codec.type
    if isinstance(correlation, str):
        if correlation not in codec.fields and not hasattr(cls, correlation):
            near = get_close_matches(correlation, list(codec.fields), n=1)
            advice = f"Did you mean {near[0]!r}?" if near else "Add the field, or pass another correlate_by."
            raise ConfigurationError(
                f"{handler} finds its saga by {correlation!r}, and {cls.__name__} has no such field. {advice}"
            )
        what = f"The saga key {cls.__name__}.{correlation}"
        return lambda incoming: key_text(getattr(incoming.peek(), correlation), what)
    if not callable(correlation):
        raise ConfigurationError(f"The correlate_by of {handler} must be a field's name or a function.")
    return lambda incoming: key_text(
        correlation(incoming.peek()), f"The saga key that {handler} found in {cls.__name__}"
    )


@dataclass(frozen=True, slots=True)
class Decider:
    """Runs the handler on a private copy of the state, and says what it came to."""

    function: UserFunction
    state: StateCodec[Any]
    expected: Expectations

    async def __call__(self, incoming: Incoming, state: SagaState, runtime: Runtime) -> Transition:
        _, data_type, key = state.address
        data = self.state.load(state.fields, key)
        effects = Effects(runtime.router, (data_type, key, incoming.id, incoming.codec.name), state.now)
        context = ProcessContext(incoming, effects, runtime.router, state, self.expected)
        await self.function.run(runtime, incoming, effects, incoming.take(), data, context)
        state.now = effects.now
        if data.correlation_id != key and str(data.correlation_id) != key:
            raise InvalidMessageError(
                f"{self.function.name} changed correlation_id, which is the saga's key. Use another field."
            )
        fields = self.state.dump(data, state.fields)
        status = "completed" if context.is_complete else "running"
        return Transition(fields, status, context.is_complete, effects.messages, context._timeouts)
