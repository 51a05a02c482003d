"""Leading a message to its saga: by its key, or by the address on a timeout or a reply."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial

from servicebus.engine.definition import Step
from servicebus.engine.rounds import Turn, missing
from servicebus.engine.runner import SagaRunner
from servicebus.logs import get_logger
from servicebus.messages import headers as h
from servicebus.messages.envelope import Envelope
from servicebus.messages.identity import SagaAddress, key_text, mark_of
from servicebus.pipeline.drops import record_drop
from servicebus.pipeline.incoming import Incoming
from servicebus.pipeline.retry import RetryPolicy

log = get_logger(__name__)

_ORDER_SECONDS = 1.0


class SagaInbox:
    """One step of a saga, as the pipeline sees it."""

    def __init__(self, step: Step, runner: SagaRunner, retry: RetryPolicy) -> None:
        self.name = step.name
        self.codec = step.codec
        self.retry = step.retry or retry
        self._step = step
        self._runner = runner
        self._saga = runner.storage.definition.name

    def accepts(self, envelope: Envelope) -> bool:
        if (h.SAGA_TIMEOUT in envelope.headers) != (self._step.kind == "timeout"):
            return False
        if envelope.headers.get(h.FOR_SAGA, self._saga) != self._saga:
            return False
        if (address := self._address(envelope)) is not None:
            return address.data_type == self._runner.storage.data_type
        return self._step.key_of is not None

    def receive(self, incoming: Incoming) -> Callable[[], Awaitable[None]]:
        try:
            return self._lead(incoming, *self._find(incoming))
        except Exception as error:
            return partial(_fail, error)

    def _lead(self, incoming: Incoming, key: str, instance: str | None) -> Callable[[], Awaitable[None]]:
        runner = self._runner
        if (drive := self._step.drive) is not None:
            incoming.saga_key = key
            return _begin(drive(incoming, key, runner, lambda: self._submit(incoming, key, instance)()))
        link = self._step.linked_by if instance is None else None
        if link is None and runner.last_to_find_its_key is None:
            return self._submit(incoming, key, instance)
        earlier, joined = runner.last_to_find_its_key, asyncio.get_running_loop().create_future()
        runner.last_to_find_its_key = joined

        async def join_in_order() -> None:
            try:
                address = SagaAddress(instance or "", "", key)
                found = address if link is None else await runner.follow_link(link, key)
            finally:
                # Not for long, since the earlier message may be for another saga.
                if earlier is not None and not (await asyncio.wait([earlier], timeout=_ORDER_SECONDS))[0]:
                    log.warning("A message went ahead of one whose link is slow to read")
                joined.set_result(None)
                if runner.last_to_find_its_key is joined:
                    runner.last_to_find_its_key = None
            if found is not None:
                await self._submit(incoming, found.key, found.instance or None)()
            elif (drop := missing(self._step, runner.storage.data_type, key).dropped) is not None:
                record_drop(runner.runtime.telemetry, drop, saga=runner.storage.data_type)

        return _begin(join_in_order())

    def _submit(self, incoming: Incoming, key: str, instance: str | None) -> Callable[[], Awaitable[None]]:
        incoming.saga_key = key
        conflicts_left = self.retry.conflict_attempts - incoming.envelope.count(h.CONFLICT_COUNT)
        own = self._step.mark_of
        mark = (own(incoming, key) if own else None) or mark_of(incoming.id, self.codec.name)
        turn = Turn(self._step, incoming, mark, instance, conflicts_left, alone=self._step.transactional)
        return self._runner.submit(key, turn)

    def _find(self, incoming: Incoming) -> tuple[str, str | None]:
        if (address := self._address(incoming.envelope)) is not None:
            return key_text(address.key, "The key in the saga's address"), address.instance
        return self._step.key_in(incoming), None

    def _address(self, envelope: Envelope) -> SagaAddress | None:
        if self._step.kind == "message":
            return None
        return SagaAddress.parse(
            envelope.text(h.SAGA_TIMEOUT if self._step.kind == "timeout" else h.RESPONSE_ID)
        )


def _begin(work: Awaitable[None]) -> Callable[[], Awaitable[None]]:
    """Start now, or the message would lose its place in line while another of its handlers runs."""
    task = asyncio.ensure_future(work)
    if (delivery := asyncio.current_task()) is not None:
        delivery.add_done_callback(lambda _: task.cancel())
    return lambda: task


async def _fail(error: Exception) -> None:
    raise error
