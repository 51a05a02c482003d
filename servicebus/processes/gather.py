"""Taking in the answers to a scatter, and handing them to its handler. `scatter.py` has the rules."""

import re
import sys
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any, Final, Generic, TypeVar

from servicebus.engine.definition import SagaState, Step, Transition
from servicebus.engine.draft import stages_of
from servicebus.engine.pages import Pages
from servicebus.errors import ConfigurationError, TerminalError, UnhandledMessageError
from servicebus.formats.notices import NOTICE, Notice, digest_of, notice_codec
from servicebus.formats.scatters import (
    Item,
    Items,
    RequestType,
    ReturnReplies,
    Scatter,
    SendRequests,
    gather_codec,
    read_item,
    scatter_in,
    with_scatter,
    write_item,
)
from servicebus.messages import headers as h
from servicebus.messages import limits
from servicebus.messages.codec import MessageCodec, message_codec
from servicebus.messages.identity import SagaAddress, effect_id, mark_of
from servicebus.messages.lineage import class_named
from servicebus.messages.names import type_name
from servicebus.messages.outgoing import Outgoing
from servicebus.pipeline.context import ConsumeContext, Effects
from servicebus.pipeline.drops import Drop, record_drop
from servicebus.pipeline.functions import UserFunction
from servicebus.pipeline.incoming import Incoming
from servicebus.pipeline.retry import RetryPolicy
from servicebus.pipeline.runtime import Runtime
from servicebus.ports.clock import to_millis
from servicebus.processes.failures import Failed, failed_of, verify
from servicebus.processes.scatter import note_batch, return_replies, send_batch, unchanged
from servicebus.processes.steps import Decider

Reply = TypeVar("Reply", covariant=True)

_REQUEST: Final = re.compile(r"([0-9a-f]+)\.([0-9]{1,6})")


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
        gathered = await self._read(scatter, state.pages, runtime)
        after = replace(state, notes=with_scatter(state.notes, id, None), timeouts=state.timeouts.copy())
        after.timeouts.cancel(scatter.send_timeout)
        transition = await self.decider(incoming, after, runtime, gathered)
        state.now = after.now
        return transition

    async def _read(self, scatter: Scatter, pages: Pages, runtime: Runtime) -> Gathered[Any]:
        replies: dict[int, Any] = {}
        failures: dict[int, Failed[Any]] = {}
        classes: dict[str, type] = {}

        def request_class(name: str) -> type:
            if name not in classes:
                classes[name] = self._request_class(name, scatter, runtime)
            return classes[name]

        codecs: dict[str, MessageCodec[Any]] = {}
        async for item in _each(scatter.answers, pages):
            name, body = item.message.type, item.message.body.encode()
            if name.startswith(NOTICE):
                notice: Notice = notice_codec().decode(body)
                failures[item.place] = failed_of(notice, request_class(notice.type))
            else:
                codec = codecs.get(name) or codecs.setdefault(name, self._reply_codec(name, scatter))
                replies[item.place] = codec.decode(body)
        unanswered: list[Any] = []
        if scatter.unanswered:
            unanswered = [
                message_codec(request_class(item.message.type)).decode(item.message.body.encode())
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


@dataclass(frozen=True, slots=True)
class _Collector:
    """Decides a reply or a failure notice whose address names a request."""

    name: str
    gatherers: Mapping[str, Gatherer]
    late: Step | None
    """The user's own step for this type."""

    async def __call__(self, incoming: Incoming, state: SagaState, runtime: Runtime) -> Transition | None:
        address = SagaAddress.parse(incoming.envelope.text(h.RESPONSE_ID))
        assert address is not None
        request = _REQUEST.fullmatch(address.request)
        id, place = (request[1], int(request[2])) if request else ("", 0)
        if (scatter := scatter_in(state.notes, id)) is None or place >= scatter.count:
            return await self._pass_on(incoming, state, runtime, "came too late to be gathered")
        if (gatherer := self.gatherers.get(scatter.name)) is None:
            raise UnhandledMessageError(
                f"This answers the scatter {scatter.name!r}, which has no on_gather here. Deploy one."
            )
        is_notice, codec = incoming.codec.name.startswith(NOTICE), incoming.reader or incoming.codec
        if not (is_notice or issubclass(codec.type, tuple(gatherer.reply_types))):
            return await self._pass_on(incoming, state, runtime, f"is not what {scatter.name!r} gathers")
        if scatter.has_answer(place):
            return await self._pass_on(incoming, state, runtime, "is a second answer to its request")
        change = unchanged(state, runtime)
        if runtime.middleware and not is_notice:
            change.transition.effects += await self._through_middleware(incoming, state, runtime)
        change.append(
            scatter.answers, write_item(place, _kept(incoming, codec.name, address, state, runtime))
        )
        what = f"With this one, the set of answers to the scatter {scatter.name!r}"
        limits.check(what, scatter.answers.bytes, limits.SCATTER_BYTES, "Refer to large data instead.")
        scatter.set_answered(place)
        if not scatter.unanswered:
            change.transition.timeouts.cancel(scatter.gather_timeout)
            scatter.gather_timeout = change.wake_now(gather_codec(scatter.name).type(id), scatter)
        change.keep(id, scatter)
        return change.transition

    async def _through_middleware(
        self, incoming: Incoming, state: SagaState, runtime: Runtime
    ) -> list[Outgoing]:
        """A filter must see each reply, as it would any other message."""

        async def accept(*_: object) -> None: ...

        _, data_type, key = state.address
        effects = Effects(runtime.router, (data_type, key, incoming.id, incoming.codec.name), state.now)
        context = ConsumeContext(incoming, effects, runtime.router)
        await UserFunction(accept, self.name).run(runtime, incoming, effects, incoming.take(), context)
        return effects.messages

    async def _pass_on(
        self, incoming: Incoming, state: SagaState, runtime: Runtime, why: str
    ) -> Transition | None:
        late, (_, data_type, key) = self.late, state.address
        if late is not None and (not state.closed or late.when_closed == "apply"):
            if (transition := await late.decide(incoming, state, runtime)) is not None:
                transition.stages = stages_of(transition, late)
            return transition
        if incoming.codec.name.startswith(NOTICE):
            record_drop(runtime.telemetry, Drop.REQUEST_OVER, saga=data_type, saga_key=key)
            return None
        remedy = "an on_reply handler" + (" with after_complete=True" if state.closed else "")
        raise TerminalError(
            f"This {incoming.codec.name} for saga {data_type} {key!r} {why}, and what it reports may have to "
            f"be undone. Settle it by hand, or add {remedy} and retry it."
        )


def _kept(
    incoming: Incoming, name: str, address: SagaAddress, state: SagaState, runtime: Runtime
) -> Outgoing:
    """An answer is kept as the late reply that it becomes if its saga ends before the gather."""
    envelope = incoming.envelope
    headers = envelope.users_headers() | {
        h.RESPONSE_ID: str(state.address.of_request(f"{address.request}.late"))
    }
    headers[h.RETURNED] = incoming.id
    if (asker := envelope.plain_text(h.REQUEST_ID)) is not None:
        headers[h.REQUEST_ID] = asker
    return Outgoing(
        id=effect_id(address.instance, "late"),
        type=name,
        body=envelope.body.decode(),
        source=envelope.plain_text(h.SOURCE) or runtime.endpoint,
        created_at=to_millis(state.now),
        to=runtime.endpoint,
        headers=headers,
    )


def _mark_of_content(incoming: Incoming) -> str:
    """A responder that gives its repeat a new id must not have the reply that was gathered undone as late."""
    envelope = incoming.envelope
    return mark_of(envelope.text(h.RESPONSE_ID) or "", digest_of(envelope.type_name or "", envelope.body))


def scatter_step_name(process: str) -> str:
    return f"{process}.bus:scatter"


def scatter_steps(
    process: str, gatherers: Mapping[str, Gatherer], own: Sequence[Step], retry: RetryPolicy | None
) -> Iterator[Step]:
    """Give the steps that a process with scatters needs, beside its `own`."""
    name = scatter_step_name(process)
    usual = Step(
        name=name,
        codec=message_codec(SendRequests),
        kind="timeout",
        key_of=None,
        when_missing="poison",
        when_closed="apply",
        retry=retry,
        decide=note_batch,
        role="internal",
    )
    yield replace(usual, around=send_batch)
    yield replace(usual, codec=message_codec(ReturnReplies), kind="reply", around=return_replies)
    for_late = {step.codec.type: step for step in own if step.kind == "reply"}
    gathered = [cls for gatherer in gatherers.values() for cls in gatherer.reply_types]
    for cls in dict.fromkeys((*gathered, *for_late, notice_codec().type)):
        late = next((for_late[base] for base in cls.__mro__ if base in for_late), None)
        is_notice = issubclass(cls, Notice)
        # They share a name, so that a reply whose type derives from another's is taken once.
        yield replace(
            usual,
            codec=message_codec(cls),
            kind="reply",
            retry=retry if late is None else late.retry,
            decide=_Collector(name, gatherers, late),
            transactional=late is not None and late.transactional,
            takes_answers=True,
            second_mark_of=None if is_notice else _mark_of_content,
            verify=verify if is_notice else None,
            role="gathered" if cls in gathered else "internal",
        )
