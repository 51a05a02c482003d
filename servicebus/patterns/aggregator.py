"""An aggregator gathers messages into batches, with a saga for each key.

The save that empties a buffer also holds its batch, as one message to this endpoint. So a message is in
a buffer or in one batch, never both. The batch then starts a short saga of its own: a repeat of it is
skipped, and its retries hold up no buffer.
"""

from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from datetime import timedelta
from functools import partial
from typing import Any, Final, Generic, TypeVar, cast
from uuid import uuid4

from msgspec import UNSET, UnsetType, structs

from servicebus.engine.definition import (
    Decide,
    SagaDefinition,
    SagaState,
    Transition,
)
from servicebus.engine.storage import KEEP_COMPLETED
from servicebus.errors import ConfigurationError
from servicebus.messages import headers as h
from servicebus.messages import limits, names
from servicebus.messages.checks import check_count, check_duration, check_name
from servicebus.messages.codec import message_codec
from servicebus.messages.envelope import Envelope
from servicebus.messages.lineage import descendants
from servicebus.pipeline.context import ConsumeContext
from servicebus.pipeline.functions import annotations_of, is_async, name_of
from servicebus.pipeline.incoming import Incoming
from servicebus.pipeline.retry import RetryPolicy, check_policy
from servicebus.pipeline.routing import Router
from servicebus.pipeline.runtime import Runtime
from servicebus.ports.store import ISagaStore
from servicebus.processes.context import ProcessContext
from servicebus.processes.data import Key, ProcessData
from servicebus.processes.process import Process
from servicebus.processes.registrars import Options

Message = TypeVar("Message")
BatchHandler = Callable[[list[Message], ConsumeContext], Awaitable[None]]

_USUAL_SIZE: Final = 1000
_LARGEST_SIZE: Final = 10_000
# Together, and doubled by escaping, these two still fit one message's body.
_FULL_BYTES: Final = 512 * 1024
_MESSAGE_BYTES: Final = 1024 * 1024
_ONLY_KEY: Final = "all"

_earlier: ContextVar[dict[str, Any]] = ContextVar("servicebus_earlier_messages")
"""The fields that a buffer had before the step that is running. `_past_the_codec` sets it."""


@dataclass
class Buffer(ProcessData):
    messages: list[tuple[str, str]] = field(default_factory=list)
    """The wire name and the body of each. A step sees only those that it adds."""
    bytes: int = 0
    timed: bool = False
    """Whether it has its timeout. One that began before `within` was set has none."""
    details: dict[int, str] | UnsetType = UNSET
    """The details of those messages that have any, by their places. A step sees only those that it adds."""


# These two are private, or their subclasses would count as a user's types of the same names.
@dataclass
class _Batch:
    id: str
    messages: list[tuple[str, str]]
    details: dict[int, str] | UnsetType = UNSET


@dataclass
class _Due:
    pass


class Aggregator(Generic[Message]):
    """Hands over a batch when it has `size` messages, or `within` after its first. Give it to `Bus.include`.

    `correlate_by` names the field, or gives the function, that keeps batches apart.
    """

    def __init__(
        self,
        name: str,
        message: type[Message],
        *,
        size: int | None = None,
        within: timedelta | None = None,
        correlate_by: str | Callable[[Message], Key | None] | None = None,
        retry: RetryPolicy | None = None,
        timeout: timedelta | None = None,
        store: ISagaStore | str | None = None,
        keep_completed: timedelta | None = KEEP_COMPLETED,
        data_type: str | None = None,
    ) -> None:
        self.name = check_name("An aggregator's name", name)
        if size is None and within is None:
            raise ConfigurationError(f"{name} does not say when a batch is ready. Pass size, within or both.")
        if keep_completed == timedelta(0):
            raise ConfigurationError(
                f"With a keep_completed of zero, {name} could put a message in two batches. "
                "Pass a longer time, or None."
            )
        self._size = _USUAL_SIZE if size is None else check_count(f"The size of {name}", size, _LARGEST_SIZE)
        self._within = None if within is None else check_duration(f"The within of {name}", within)
        self._codec = message_codec(message)
        self._options = cast(Options, {"retry": check_policy(name, retry), "timeout": timeout})
        self._handler: str | None = None
        self._batch, self._due = _own_type(name, _Batch), _own_type(name, _Due)
        self._process = Process(
            name, Buffer, store=store, keep_completed=keep_completed, history=False, data_type=data_type
        )
        self._process._forbid_cancel()  # It would drop the messages in a buffer.
        self._process.starts_with(
            _step("gather", message, self._gather),
            correlate_by=(lambda _: _ONLY_KEY) if correlate_by is None else correlate_by,
        )
        self._skip_middleware_in_last_step(outgoing=True)
        # It is registered even without `within`, so that taking that away strands no timeout.
        self._process.on_timeout(_step("flush", self._due, self._flush))
        self._skip_middleware_in_last_step(incoming=True, outgoing=True)
        steps = self._process._definition.steps
        steps[:] = [replace(step, decide=partial(_past_the_codec, step.decide)) for step in steps]

    def __repr__(self) -> str:
        return f"Aggregator({self.name!r}, {self._codec.type.__name__})"

    def handler(self, function: BatchHandler[Message]) -> BatchHandler[Message]:
        """Register the async `(messages, context)` function that is given each batch."""
        name = name_of(function)
        if self._handler is not None:
            raise ConfigurationError(
                f"{self._handler} and {name} both handle the batches of {self.name}. Merge them."
            )
        annotations_of(function, name, ("messages", "context"))
        if not is_async(function):
            raise ConfigurationError(f"The handler {name} of {self.name} must be an async def.")

        async def handle(batch: _Batch, _: Buffer, context: ProcessContext) -> None:
            await function(self._read(batch), context)
            context.mark_complete()

        options = self._options | Options(correlate_by=lambda batch: f"batch:{batch.id}")
        self._process.starts_with(_step(name, self._batch, handle), **options)
        self._skip_middleware_in_last_step(incoming=True)
        self._handler = name
        return function

    @property
    def _definition(self) -> SagaDefinition:
        if self._handler is None:
            raise ConfigurationError(
                f"Nothing handles the batches of {self.name}. Register its handler before including it."
            )
        return self._process._definition

    def _skip_middleware_in_last_step(self, *, incoming: bool = False, outgoing: bool = False) -> None:
        """Keep middleware from our own two messages. A filter would drop messages that it had let in."""
        steps = self._process._definition.steps
        inner = steps[-1].decide

        def decide(message: Incoming, state: SagaState, runtime: Runtime) -> Awaitable[Transition | None]:
            if incoming:
                runtime = replace(runtime, middleware=())
            if outgoing:
                router = Router(runtime.endpoint, {self._batch: runtime.endpoint}, (), {})
                runtime = replace(runtime, router=router)
            return inner(message, state, runtime)

        steps[-1] = replace(steps[-1], decide=decide)

    def _read(self, batch: _Batch) -> list[Message]:
        base, details = self._codec.hint, batch.details or {}
        classes: dict[str, type[Message]] = {names.type_name(cls): cls for cls in (*descendants(base), base)}
        return [
            message_codec(classes.get(name, base)).decode(body.encode(), {h.DETAILS: details.get(place)})
            for place, (name, body) in enumerate(batch.messages)
        ]

    async def _gather(self, message: Message, buffer: Buffer, context: ProcessContext) -> None:
        codec = self._codec if type(message) is self._codec.type else message_codec(type(message))
        headers: dict[str, str] = {}
        body, place = codec.encode(message, headers), len(_earlier.get().get("messages", ()))
        size = len((codec.name + body).encode())
        limits.check(f"A message for {self.name}", size, _MESSAGE_BYTES, "Refer to large data instead.")
        buffer.messages.append((codec.name, body))
        buffer.bytes += size
        if headers:
            buffer.details = {place: headers[h.DETAILS]}
            buffer.bytes += len(headers[h.DETAILS].encode())
        if place + 1 >= self._size or buffer.bytes >= _FULL_BYTES:
            await self._flush(None, buffer, context)
        elif not buffer.timed and self._within is not None:
            buffer.timed = True
            context.request_timeout(self._due(), after=self._within)

    async def _flush(self, _: _Due | None, buffer: Buffer, context: ProcessContext) -> None:
        earlier = _earlier.get()
        messages = [*map(tuple, earlier.get("messages", ())), *buffer.messages]
        details = {int(place): it for place, it in earlier.get("details", {}).items()} | (
            buffer.details or {}
        )
        context.send(self._batch(str(uuid4()), messages, details or UNSET))
        buffer.messages, buffer.details, buffer.bytes = [], UNSET, 0
        context.mark_complete()


async def _past_the_codec(
    decide: Decide, message: Incoming, state: SagaState, runtime: Runtime
) -> Transition | None:
    """Reading and writing a whole buffer for each message would make a batch cost the square of its size."""
    _earlier.set(earlier := state.fields)
    emptied = structs.replace(state, fields=earlier | {"messages": [], "details": None})
    transition = await decide(message, emptied, runtime)
    state.now = emptied.now
    if transition is not None and not transition.closed:
        transition.fields["messages"] = earlier.get("messages", []) + transition.fields["messages"]
        if "details" in earlier:
            transition.fields["details"] = earlier["details"] | transition.fields.get("details", {})
    return transition


def batched_in(message: object) -> list[Envelope]:
    """Give the messages in an aggregator's batch. Any other message has none."""
    gathered = message.messages if isinstance(message, _Batch) else ()
    return [Envelope(body.encode(), {h.TYPE_NAME: name}) for name, body in gathered]


def _own_type(aggregator: str, base: type) -> Any:
    """Each aggregator has its own wire names, so that two never take each other's messages."""
    return names.renamed(base, f"{aggregator}.{base.__name__.removeprefix('_')}")


def _step(name: str, takes: type, work: Callable[[Any, Buffer, ProcessContext], Awaitable[None]]) -> Any:
    async def step(message: Any, data: Buffer, context: ProcessContext) -> None:
        await work(message, data, context)

    step.__name__ = name
    step.__annotations__["message"] = takes
    return step
