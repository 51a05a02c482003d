"""Leading a message to its saga: by its key, by a second key, or by the address on a timeout or a reply."""

import asyncio
from collections.abc import Awaitable
from contextvars import copy_context
from dataclasses import dataclass, replace

from servicebus.engine.definition import Decide, Step, Transition
from servicebus.engine.draft import missing
from servicebus.engine.inputs import Input
from servicebus.engine.pages import Pages
from servicebus.engine.runner import SagaRunner
from servicebus.errors import SagaNotFoundError
from servicebus.formats.record import Fields
from servicebus.logs import get_logger
from servicebus.messages import headers as h
from servicebus.messages.envelope import Envelope
from servicebus.messages.identity import SagaAddress, key_text, mark_of, request_in
from servicebus.pipeline.drops import Drop, record_drop
from servicebus.pipeline.groups import as_failure
from servicebus.pipeline.incoming import HandlerResult, Incoming
from servicebus.pipeline.retry import Retry, decide
from servicebus.pipeline.runtime import Runtime

log = get_logger(__name__)

_ORDER_SECONDS = 1.0


class SagaInbox:
    """One step of a saga, as a handler of the pipeline."""

    def __init__(self, step: Step, runner: SagaRunner, runtime: Runtime) -> None:
        self.name = step.name
        self.codec = step.codec
        self.retry = step.retry or runtime.retry
        self.step = step
        self.runner = runner
        self.runtime = runtime
        self._saga = runner.storage.definition.name

    def accepts(self, envelope: Envelope) -> bool:
        if (h.SAGA_TIMEOUT in envelope.headers) != (self.step.kind == "timeout"):
            return False
        if envelope.headers.get(h.FOR_SAGA, self._saga) != self._saga:
            return False
        if (address := self.address_on(envelope)) is not None:
            is_answer = self.step.kind == "reply" and bool(request_in(envelope.text(h.RESPONSE_ID)))
            return address.data_type == self.runner.storage.data_type and is_answer == self.step.takes_answers
        return self.step.key_of is not None

    def handle(self, incoming: Incoming) -> Awaitable[HandlerResult | None]:
        """What must wait begins as a task, or the message would lose its place while another handler runs."""
        step, runner = self.step, self.runner
        try:
            if (address := self.address_on(incoming.envelope)) is not None:
                key, instance = key_text(address.key, "The key in the saga's address"), address.instance
            else:
                assert step.key_of is not None
                key, instance = step.key_of(incoming), None
            if step.around is not None:
                handle = _Handle(self, incoming, instance, runner.storage.data_type, key, self.runtime)
                return asyncio.create_task(handle.run())
            if runner.link_being_read is None and (step.linked_by is None or instance is not None):
                return self.submit(incoming, key, instance)
        except BaseException as error:
            return _failed(as_failure(error, f"The function that finds the key for {self.name}"))
        earlier, runner.link_being_read = runner.link_being_read, asyncio.Future()
        return asyncio.create_task(
            self._join_in_order(incoming, key, instance, earlier, runner.link_being_read)
        )

    def submit(self, incoming: Incoming, key: str, instance: str | None) -> Awaitable[HandlerResult]:
        conflicts_left = self.retry.conflict_attempts - incoming.envelope.count(h.CONFLICT_COUNT)
        return self.runner.submit(key, self.input(self.step, incoming, key, instance), conflicts_left)

    def input(self, step: Step, incoming: Incoming, key: str, instance: str | None) -> Input:
        mark = (step.mark_of and step.mark_of(incoming, key)) or mark_of(incoming.id, self.codec.name)
        span, second = self.runtime.telemetry.current_span(), step.second_mark_of
        return Input(step, incoming, mark, self.runtime, instance, span, second(incoming) if second else None)

    async def _join_in_order(
        self,
        incoming: Incoming,
        key: str,
        instance: str | None,
        earlier: asyncio.Future[None] | None,
        joined: asyncio.Future[None],
    ) -> HandlerResult | None:
        runner, link = self.runner, self.step.linked_by if instance is None else None
        try:
            found = (
                None if link is None else await runner.outbox.links.follow(link, key, self.runtime.outages)
            )
        finally:
            # The wait is short, since the earlier message may be for another saga.
            if earlier is not None and not (await asyncio.wait([earlier], timeout=_ORDER_SECONDS))[0]:
                log.warning("A message went ahead of one whose link is slow to read")
            joined.set_result(None)
            if runner.link_being_read is joined:
                runner.link_being_read = None
        if found is not None:
            return await self.submit(incoming, found.key, found.instance)
        if link is None:
            return await self.submit(incoming, key, instance)
        data_type = runner.storage.data_type
        try:
            drop = missing(self.step, data_type, key)
        except SagaNotFoundError as error:
            # It waits as any other does, since a new saga may be about to take an erased link.
            is_last_try = not isinstance(decide(self.retry, error, incoming.envelope), Retry)
            if not (is_last_try and await runner.outbox.links.was_erased(link, key)):
                raise
            drop = Drop.SAGA_ENDED
        record_drop(self.runtime.telemetry, drop, saga=data_type)
        return None

    def address_on(self, envelope: Envelope) -> SagaAddress | None:
        if self.step.kind == "message":
            return None
        return SagaAddress.parse(
            envelope.text(h.SAGA_TIMEOUT if self.step.kind == "timeout" else h.RESPONSE_ID)
        )


@dataclass(slots=True)
class _Handle:
    """The `SagaHandle` for one message."""

    _inbox: SagaInbox
    _incoming: Incoming
    _instance: str | None
    data_type: str
    key: str
    runtime: Runtime

    async def run(self) -> HandlerResult | None:
        assert self._inbox.step.around is not None
        try:
            return await self._inbox.step.around(self._incoming, self)
        except BaseException as error:
            self._incoming.context = copy_context()
            return HandlerResult(as_failure(error, self._inbox.name), self.key, saga_type=self.data_type)

    def pages(self) -> Pages:
        return Pages(self._inbox.runner.storage.store, self.data_type, self.key)

    async def notes(self) -> Fields:
        loaded = await self._inbox.runner.storage.load(self.key)
        kept = loaded.bookkeeping if loaded else None
        return kept.notes if kept and kept.instance == self._instance else {}

    def apply(self) -> Awaitable[HandlerResult]:
        return self._inbox.submit(self._incoming, self.key, self._instance)

    async def save(self, decide: Decide) -> Transition | None:
        input = self._inbox.input(replace(self._inbox.step, decide=decide), self._incoming, self.key, None)
        return await self._inbox.runner.call(self.key, input)


async def _failed(error: Exception) -> HandlerResult:
    return HandlerResult(error)
