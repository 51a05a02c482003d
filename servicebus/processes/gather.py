"""Handing a scatter's outcome to its handler."""

import sys
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, Generic, TypeVar

from msgspec.structs import replace

from servicebus.engine.definition import SagaState, Transition
from servicebus.engine.pages import Pages
from servicebus.errors import ConfigurationError, InvalidMessageError
from servicebus.formats.notices import NOTICE, Notice, notice_codec
from servicebus.formats.scatters import (
    Item,
    Items,
    RequestType,
    Scatter,
    read_item,
    scatter_in,
    with_scatter,
)
from servicebus.logs import get_logger
from servicebus.messages import headers as h
from servicebus.messages.codec import MessageCodec, message_codec
from servicebus.messages.lineage import class_named
from servicebus.messages.names import type_name
from servicebus.pipeline.drops import record_drop
from servicebus.pipeline.incoming import Incoming
from servicebus.pipeline.middleware import Filtered
from servicebus.pipeline.runtime import Runtime
from servicebus.processes.failures import Failed, failed_of
from servicebus.processes.scatter import abandon, unchanged
from servicebus.processes.steps import Decider

Reply = TypeVar("Reply", covariant=True)

log = get_logger(__name__)


@dataclass(frozen=True, slots=True)
class Gathered(Generic[Reply]):
    """What became of a scatter. Each request is behind one of the three, which are in the order asked."""

    replies: Sequence[Reply] = field(default_factory=list)
    failures: Sequence[Failed[Any]] = field(default_factory=list)
    unanswered: Sequence[Any] = field(default_factory=list)
    """The requests that had no answer at the deadline. They may still be handled."""


@dataclass(frozen=True, slots=True)
class Gatherer:
    """Decides the timeout that ends a scatter, by running the user's handler."""

    decider: Decider
    reply_types: Sequence[type]
    namespace: Mapping[str, object]
    """That of the handler's module."""

    async def __call__(self, incoming: Incoming, state: SagaState, runtime: Runtime) -> Transition | None:
        id = incoming.peek().scatter
        if (scatter := scatter_in(state.notes, id)) is None or state.pages is None:
            return None
        try:
            gathered = await self.read(scatter, state.pages, runtime)
        except InvalidMessageError as error:
            raise InvalidMessageError(
                f"The scatter {scatter.name!r} holds a request or a reply that no longer fits its class. "
                f"{error} Change the class so that it reads the old form too, and then retry this."
            ) from error
        after = replace(state, notes=with_scatter(state.notes, id, None), timeouts=state.timeouts.copy())
        after.timeouts.cancel(scatter.send_timeout)
        try:
            transition = await self.decider(incoming, after, runtime, gathered)
        except Filtered as filtered:
            # Its timeout never comes again, so the scatter would keep its answers for good.
            log.warning(
                "Middleware kept a scatter from its handler, so its answers are late", scatter=scatter.name
            )
            record_drop(runtime.telemetry, filtered.drop, handler=self.decider.function.name)
            decision = unchanged(state, runtime)
            decision.transition.effects += filtered.messages
            abandon(decision, runtime, id)
            return decision.transition
        state.now = after.now
        return transition

    async def read(self, scatter: Scatter, pages: Pages, runtime: Runtime) -> Gathered[Any]:
        replies: dict[int, Any] = {}
        failures: dict[int, Failed[Any]] = {}
        classes: dict[str, type] = {}

        def request_class(name: str) -> type:
            if name not in classes:
                classes[name] = self._request_class(name, scatter, runtime)
            return classes[name]

        codecs: dict[str, MessageCodec[Any]] = {}
        async for item in _each(scatter.answers, pages):
            name, body = item.message.type, (item.changed_body or item.message.body).encode()
            headers = item.message.headers
            if item.changed_body:
                headers = {h.DETAILS: headers.get(h.CHANGED_DETAILS, "")}
            if name == NOTICE:
                notice: Notice = notice_codec().decode(body)
                failures[item.place] = failed_of(notice, request_class(notice.type), headers)
            else:
                codec = codecs.get(name) or codecs.setdefault(name, self._reply_codec(name, scatter))
                replies[item.place] = codec.decode(body, headers)
        unanswered: list[Any] = []
        if scatter.unanswered:
            unanswered = [
                message_codec(request_class(item.message.type)).decode(
                    item.message.body.encode(), item.message.headers
                )
                async for item in _each(scatter.requests, pages)
                if not scatter.has_answer(item.place)
            ]
        return Gathered(
            [replies[place] for place in sorted(replies)],
            [failures[place] for place in sorted(failures)],
            unanswered,
        )

    def _reply_codec(self, name: str, scatter: Scatter) -> MessageCodec[Any]:
        for cls in (class_named(name, base) for base in self.reply_types):
            if type_name(cls) == name:
                return message_codec(cls)
        raise ConfigurationError(
            f"The scatter {scatter.name!r} holds a reply of the type {name}, which "
            f"{self.decider.function.name} does not take. Add that class to its Gathered[...]."
        )

    def _request_class(self, name: str, scatter: Scatter, runtime: Runtime) -> type:
        """This worker may never have sent one. A stored module's name is never imported."""
        for cls in self._candidates(scatter.types[name], runtime):
            if isinstance(cls, type) and type_name(cls) == name:
                return cls
        raise ConfigurationError(
            f"The scatter {scatter.name!r} has a request of the type {name}, and this code has no such class "
            f"in {scatter.types[name].module}. Add the class to the routes of the Bus."
        )

    def _candidates(self, stored: RequestType, runtime: Runtime) -> Iterator[object]:
        module: object = sys.modules.get(stored.module)
        yield reduce(lambda outer, name: getattr(outer, name, None), stored.path.split("."), module)
        yield from runtime.router.known_classes()
        yield from self.namespace.values()


async def _each(items: Items, pages: Pages) -> AsyncIterator[Item]:
    for page in items.page_ids():
        for text in await pages.read(page):
            yield read_item(text)
    for text in items.rest:
        yield read_item(text)
