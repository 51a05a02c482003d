"""Collecting the replies and failure notices that answer a scatter, and passing on the late ones."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Final

from servicebus.engine.definition import SagaState, Step, Transition
from servicebus.engine.draft import stages_of
from servicebus.errors import ConfigurationError, TerminalError, UnhandledMessageError
from servicebus.formats.notices import NOTICE, Notice, digest_of, notice_codec
from servicebus.formats.scatters import (
    Item,
    ReturnAnswers,
    SendRequests,
    gather_codec,
    returned_id,
    scatter_in,
    write_item,
)
from servicebus.messages import headers as h
from servicebus.messages import limits
from servicebus.messages.carried import printable_header, users_headers
from servicebus.messages.codec import message_codec
from servicebus.messages.identity import mark_of, request_in
from servicebus.messages.lineage import class_named
from servicebus.messages.names import class_of, type_name
from servicebus.messages.outgoing import Outgoing
from servicebus.pipeline.context import ConsumeContext, Effects
from servicebus.pipeline.drops import Drop, record_drop
from servicebus.pipeline.functions import UserFunction
from servicebus.pipeline.incoming import Incoming
from servicebus.pipeline.retry import RetryPolicy
from servicebus.pipeline.runtime import Runtime
from servicebus.ports.clock import to_millis
from servicebus.processes.failures import verify
from servicebus.processes.gather import Gatherer
from servicebus.processes.scatter import Decision, note_batch, return_answers, send_batch, unchanged

_REQUEST: Final = re.compile(r"([0-9a-f]+)\.([0-9]{1,6})")


@dataclass(frozen=True, slots=True)
class _Collector:
    """Decides a reply or a failure notice whose address names a request."""

    name: str
    gatherers: Mapping[str, Gatherer]
    late: Mapping[type, Step]
    """The user's own steps for replies, or for failures, by the class of message."""

    async def __call__(self, incoming: Incoming, state: SagaState, runtime: Runtime) -> Transition | None:
        request = _REQUEST.fullmatch(request_in(incoming.envelope.text(h.RESPONSE_ID)))
        id, place = (request[1], int(request[2])) if request else ("", 0)
        if (scatter := scatter_in(state.notes, id)) is None or place >= scatter.count:
            return await self._pass_on(incoming, state, runtime, "came too late to be gathered")
        if (gatherer := self.gatherers.get(scatter.name)) is None:
            raise UnhandledMessageError(
                f"This answers the scatter {scatter.name!r}, which has no on_gather here. Deploy one."
            )
        is_notice, codec = incoming.codec.name == NOTICE, incoming.reader or incoming.codec
        if not (is_notice or issubclass(codec.type, tuple(map(class_of, gatherer.reply_types)))):
            return await self._pass_on(incoming, state, runtime, f"is not what {scatter.name!r} gathers")
        if scatter.has_answer(place):
            return await self._pass_on(incoming, state, runtime, "is a second answer to its request")
        decision, kept, changed = unchanged(state, runtime), _kept(incoming, state, runtime), None
        if runtime.middleware and not is_notice:
            changed = await self._through_middleware(incoming, decision, runtime, kept)
        decision.append(scatter.answers, write_item(Item(place, kept, changed)))
        what = f"With this one, the set of answers to the scatter {scatter.name!r}"
        limits.check(what, scatter.answers.bytes, limits.SCATTER_BYTES, "Refer to large data instead.")
        scatter.set_answered(place)
        if not scatter.unanswered:
            decision.transition.timeouts.cancel(scatter.gather_timeout)
            scatter.gather_timeout = decision.wake_now(gather_codec(scatter.name).type(id), scatter)
        decision.keep(id, scatter)
        return decision.transition

    async def _through_middleware(
        self, incoming: Incoming, decision: Decision, runtime: Runtime, kept: Outgoing
    ) -> str | None:
        """Middleware sees each reply, as it does any other message. Give the body if it changed that."""

        async def accept(*_: object) -> None: ...

        (_, data_type, key), codec = decision.state.address, incoming.reader or incoming.codec
        effects = Effects(
            runtime.router, (data_type, key, incoming.id, incoming.codec.name), decision.state.now
        )
        context, reply = ConsumeContext(incoming, effects, runtime.router), incoming.take()
        old: dict[str, str] = {}
        new: dict[str, str] = {}
        before = codec.encode(reply, old)
        await UserFunction(accept, self.name).run(runtime, incoming, effects, reply, context)
        decision.transition.effects += effects.messages
        if (after := codec.encode(reply, new)) == before and new == old:
            return None
        if new:
            kept.headers[h.CHANGED_DETAILS] = new[h.DETAILS]
        return after

    def _late_step(self, incoming: Incoming) -> Step | None:
        cls = incoming.codec.type
        if issubclass(cls, Notice):
            name = incoming.peek().type
            found = (class_named(name, base) for base in self.late)
            cls = next((it for it in found if type_name(it) == name), object)
        return _nearest(self.late, cls)

    async def _pass_on(
        self, incoming: Incoming, state: SagaState, runtime: Runtime, why: str
    ) -> Transition | None:
        late, (_, data_type, key) = self._late_step(incoming), state.address
        if late is not None and (not state.closed or late.when_closed == "apply"):
            if (transition := await late.decide(incoming, state, runtime)) is not None:
                transition.stages = stages_of(transition, late)
            return transition
        if incoming.codec.name == NOTICE:
            record_drop(runtime.telemetry, Drop.REQUEST_OVER, saga=data_type, saga_key=key)
            return None
        remedy = "an on_reply handler" + (" with after_complete=True" if state.closed else "")
        raise TerminalError(
            f"This {incoming.codec.name} for saga {data_type} {key!r} {why}, and what it reports may have to "
            f"be undone. Settle it by hand, or add {remedy} and retry it."
        )


def _nearest(steps: Mapping[type, Step], cls: type) -> Step | None:
    return next((steps[base] for base in cls.__mro__ if base in steps), None)


def _kept(incoming: Incoming, state: SagaState, runtime: Runtime) -> Outgoing:
    """An answer is kept as the late one that it becomes if its scatter is abandoned."""
    envelope, codec = incoming.envelope, incoming.reader or incoming.codec
    address, headers = (
        envelope.text(h.RESPONSE_ID) or "",
        users_headers(envelope) | {h.RETURNED: incoming.id},
    )
    if codec.name == NOTICE:
        headers |= {h.RESPONSE_ID: address, h.ON_FAILURE: envelope.text(h.ON_FAILURE) or ""}
    else:
        # Under its own address, its content would mark it as a repeat.
        headers[h.RESPONSE_ID] = state.address.of_request(f"{request_in(address)}.late")
        if (asker := printable_header(envelope, h.REQUEST_ID)) is not None:
            headers[h.REQUEST_ID] = asker
    return Outgoing(
        id=returned_id(address, incoming.id),
        type=codec.name,
        body=envelope.body.decode(),
        source=printable_header(envelope, h.SOURCE) or runtime.endpoint,
        created_at=to_millis(state.now),
        to=runtime.endpoint,
        headers=headers,
    )


def _mark_of_content(incoming: Incoming) -> str:
    """A responder that gives its repeat a new id must not have the reply that was gathered undone as late."""
    codec = incoming.reader or incoming.codec
    content = digest_of(codec.name, codec.encode(incoming.peek()).encode())
    return mark_of(incoming.envelope.text(h.RESPONSE_ID) or "", content)


def scatter_step_name(process: str) -> str:
    return f"{process}.bus:scatter"


def scatter_steps(
    process: str,
    gatherers: Mapping[str, Gatherer],
    own: Sequence[Step],
    for_failures: Mapping[type, Step],
    retry: RetryPolicy | None,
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
    yield replace(usual, codec=message_codec(ReturnAnswers), kind="reply", around=return_answers)
    answers = replace(usual, kind="reply", takes_answers=True)
    yield replace(
        answers,
        codec=notice_codec(),
        decide=_Collector(name, gatherers, for_failures),
        transactional=any(step.transactional for step in for_failures.values()),
        verify=verify,
    )
    for_replies = {step.codec.type: step for step in own if step.kind == "reply" and step.role is None}
    gathered = {class_of(cls): gatherer for gatherer in gatherers.values() for cls in gatherer.reply_types}
    for step in own:
        if step.kind == "message" and (gatherer := gathered.get(step.codec.type)) is not None:
            raise ConfigurationError(
                f"{step.name} would take each {step.codec.name} that {gatherer.decider.function.name} "
                "gathers. Register it with on_reply and a correlate_by, which leaves it all the others."
            )
    hints = {class_of(it): it for gatherer in gatherers.values() for it in gatherer.reply_types}
    for cls, hint in (hints | {cls: step.codec.hint for cls, step in for_replies.items()}).items():
        late = _nearest(for_replies, cls)
        # They share a name, so that a reply whose type derives from another's is taken once.
        yield replace(
            answers,
            codec=message_codec(hint),
            retry=retry if late is None else late.retry,
            decide=_Collector(name, gatherers, for_replies),
            transactional=late is not None and late.transactional,
            second_mark_of=_mark_of_content,
            role="gathered" if cls in gathered else "internal",
        )
