"""A user's handler becomes a step that the engine can run."""

import types
import typing
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

from msgspec.structs import replace

from servicebus.engine.definition import SagaState, Transition
from servicebus.errors import ConfigurationError, InvalidMessageError
from servicebus.formats.journal import Stage
from servicebus.formats.scatters import SCATTERS
from servicebus.messages.codec import MessageCodec, StateCodec
from servicebus.messages.identity import key_text
from servicebus.messages.names import class_of
from servicebus.pipeline.context import Effects
from servicebus.pipeline.functions import UserFunction, annotations_of, message_types_of, name_of
from servicebus.pipeline.incoming import Incoming
from servicebus.pipeline.runtime import Runtime
from servicebus.processes.context import Expectations, ProcessContext
from servicebus.processes.data import Key, ProcessData, ProcessHandler
from servicebus.processes.failures import failed_of, stamp_heard
from servicebus.processes.scatter import Decision, abandon, unchanged

Correlation = str | Callable[[Any], Key | None]


@dataclass(frozen=True, slots=True)
class HandlerDescription:
    name: str
    function: Callable[..., Any]
    takes: Any
    """The annotation of its first parameter."""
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
    if isinstance(data, type) and data not in class_of(data_class).__mro__ and issubclass(data, ProcessData):
        raise ConfigurationError(
            f"{name} is written for {data.__name__}, and {process} keeps {data_class.__name__}. "
            "Register it with its own process, or change its annotation."
        )
    return HandlerDescription(name, function, message, correlate)


def types_within(wrapper: type, handler: HandlerDescription, example: str) -> list[type[Any]]:
    """Give the classes in an annotation such as `Failed[A | B]`, or `Failed[A] | Failed[B]`."""
    is_union = typing.get_origin(handler.takes) in (typing.Union, types.UnionType)
    parts = typing.get_args(handler.takes) if is_union else (handler.takes,)
    if any(
        typing.get_origin(part) is not wrapper or typing.get_args(part) in ((Any,), (object,))
        for part in parts
    ):
        raise ConfigurationError(
            f"The handler {handler.name} does not say what it takes. Annotate its first parameter like "
            f"{wrapper.__name__}[{example}], with classes that are at the top level of the module, above it."
        )
    return [cls for part in parts for cls in message_types_of(typing.get_args(part)[0], handler.name)]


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
    bare: bool = False
    """Whether it runs outside incoming middleware, as a direct call does."""

    async def __call__(
        self, incoming: Incoming, state: SagaState, runtime: Runtime, given: object = None
    ) -> Transition:
        """The handler gets `given`, if there is one, in place of the message."""
        _, data_type, key = state.address
        data = self.state.load(state.fields, key)
        effects = Effects(runtime.router, (data_type, key, incoming.id, incoming.codec.name), state.now)
        context = ProcessContext(incoming, effects, runtime.router, state, self.expected)
        message = incoming.take() if given is None else given
        await self.function.run(runtime, incoming, effects, message, data, context, bare=self.bare)
        state.now = effects.now
        if data.correlation_id != key and str(data.correlation_id) != key:
            raise InvalidMessageError(
                f"{self.function.name} changed correlation_id, which is the saga's key. Use another field."
            )
        transition = context._transition
        transition.fields = self.state.dump(data, state.fields)
        if context._sent:
            heard, notes = self.expected.failures, transition.notes or {}
            transition.notes = stamp_heard(context._sent, heard, state.address, notes, transition.closed)
        if transition.closed and SCATTERS in (transition.notes or ()):
            abandon(Decision(state, transition, runtime.router), runtime)
        if context._paged_requests:
            listed = transition.effects + context._paged_requests
            transition.stages = [Stage(self.function.name, transition.fields, transition.status, listed)]
        return transition

    async def on_failure(
        self, cls: type, incoming: Incoming, state: SagaState, runtime: Runtime
    ) -> Transition:
        return await self(
            incoming, state, runtime, failed_of(incoming.peek(), cls, incoming.envelope.headers)
        )


async def cancel(
    decider: Decider | None, incoming: Incoming, state: SagaState, runtime: Runtime
) -> Transition | None:
    if state.closed:
        return None
    reason = incoming.peek().reason
    ended = replace(state, status="cancelled", closed=True, notes=state.notes | {"reason": reason})
    if decider is not None:
        return await decider(incoming, ended, runtime, reason)
    decision = unchanged(ended, runtime)
    abandon(decision, runtime)
    return decision.transition
