"""The steps that every delivery goes through, in order. `Pipeline.__init__` has the list.

`_settle` acknowledges a delivery only after it was applied, was dropped for a listed reason, or has a
confirmed copy in a queue. A crash before that costs a duplicate, and never the message.
"""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Sequence
from contextvars import copy_context
from functools import partial, reduce

from msgspec.structs import replace

from servicebus.errors import Postpone
from servicebus.logs import bind_message, get_logger
from servicebus.messages import headers as h
from servicebus.messages.readable import check_readable, identified
from servicebus.pipeline.drops import record_drop
from servicebus.pipeline.failures import FailureRouter
from servicebus.pipeline.groups import as_failure
from servicebus.pipeline.incoming import (
    FailedCopy,
    Handled,
    HandlerResult,
    IHandler,
    Incoming,
    PipelineStep,
    Proceed,
    Received,
)
from servicebus.pipeline.lines import PutOff
from servicebus.pipeline.matching import Matcher, only_for
from servicebus.pipeline.middleware import Filtered
from servicebus.pipeline.poison import Failure
from servicebus.pipeline.runtime import Runtime
from servicebus.ports.transport import IDelivery
from servicebus.telemetry.contexts import Within, branch
from servicebus.telemetry.messaging import Processing
from servicebus.telemetry.tally import OTHER

log = get_logger(__name__)

_LOGGED_CHARACTERS = 200
_DONE = Handled()
_SUCCEEDED = HandlerResult()


class Pipeline:
    def __init__(
        self,
        runtime: Runtime,
        handlers: Collection[IHandler],
        known_types: Collection[str],
        before_match: Sequence[PipelineStep] = (),
        around_run: Sequence[PipelineStep] = (),
    ) -> None:
        """Metrics name only the `known_types`, since a stranger's could be anything."""
        self.failure_observers: list[Callable[[FailedCopy], None]] = []
        self.handler_count = len(handlers)
        self._runtime = runtime
        self._known_types = known_types
        self._matcher = Matcher(handlers, runtime.telemetry)
        self._failures = FailureRouter(runtime)
        assert runtime.admission is not None
        steps: list[PipelineStep] = [
            runtime.admission.admit,
            only_with(h.NOTED, runtime.sender.notes.note_end),
            only_with(h.UNDELIVERED, self._resend_refused),
            self._check_headers,
            *before_match,
            self._match,
            self._decode,
            *around_run,
        ]
        # The last step runs the handlers, and `process` then settles the delivery.
        run: Proceed = partial(run_handlers, runtime)
        self._first_step = reduce(lambda proceed, step: partial(step, proceed), reversed(steps), run)

    async def process(self, delivery: IDelivery, suspect: bool) -> None:
        """Take a delivery through the steps, and settle it."""
        envelope, id = identified(delivery.envelope)
        type_name = (envelope.type_name or "")[:_LOGGED_CHARACTERS]
        names = id[:_LOGGED_CHARACTERS], type_name
        bind_message(*names)
        label = type_name if type_name in self._known_types else OTHER
        with Processing(self._runtime.telemetry, envelope, label) as processing:
            try:
                handled = await self._first_step(Received(delivery, envelope, id, suspect))
            except BaseException as error:
                failure = Failure(as_failure(error, "The code that reads or handles this message"))
                handled = Handled([FailedCopy(failure, envelope, self._runtime.retry)])
            await self._settle(delivery, handled, processing, names)

    async def _resend_refused(self, _: Proceed, message: Received) -> Handled:
        """A message that the broker refused waits in its sender's queue, to be retried like any failure."""
        ours = h.COUNTS | {h.UNDELIVERED, h.NOTED}
        await self._runtime.sender.post(message.envelope.with_headers({}, without=ours))
        return _DONE

    def _check_headers(self, proceed: Proceed, message: Received) -> Awaitable[Handled]:
        check_readable(message.envelope)
        return proceed(message)

    def _match(self, proceed: Proceed, message: Received) -> Awaitable[Handled]:
        handlers = self._matcher.handlers_for(message.envelope, published=message.delivery.published)
        return proceed(replace(message, handlers=handlers)) if handlers else _nothing_to_run()

    def _decode(self, proceed: Proceed, message: Received) -> Awaitable[Handled]:
        """The handlers say which class to read. A body that does not fit is no single handler's failure."""
        reader = self._matcher.reader(message.envelope, message.handlers)
        return proceed(
            replace(
                message, reader=reader, body=reader.decode(message.envelope.body, message.envelope.headers)
            )
        )

    async def _settle(
        self, delivery: IDelivery, handled: Handled, processing: Processing, names: tuple[str, str]
    ) -> None:
        for failed in handled.failed:
            if not isinstance(failed.failure.error, PutOff | Postpone):
                processing.failed(failed.failure.error)
            for observe in self.failure_observers:
                observe(failed)
            context = copy_context() if failed.context is None else failed.context
            context.run(bind_message, *names)  # The handler may have cleared them.
            if not delivery.held:
                # The broker has the original back, and a copy would make two of it.
                event = "A message failed after it had returned to its queue"
                context.run(log.warning, event, exc_info=failed.failure.error)
                return
            await Within(context, self._failures.retry_or_park(failed, delivery))
        if not handled.taken_back:
            delivery.ack()
        for follow_up in handled.after_ack:
            await follow_up()


def only_with(header: str, step: PipelineStep) -> PipelineStep:
    """Make a step that is skipped by the messages which lack this header."""
    return lambda proceed, it: step(proceed, it) if header in it.envelope.headers else proceed(it)


async def run_handlers(runtime: Runtime, message: Received) -> Handled:
    """Run the message's handlers one after another. One that fails does not stop the others."""
    envelope, body = message.envelope, message.body
    started: list[tuple[Incoming, Awaitable[HandlerResult | None]]] = []
    assert runtime.admission is not None
    pauses = runtime.admission.pauses
    for handler in message.handlers:
        incoming = Incoming(envelope, message.id, handler.codec, body, message.reader)
        if pauses.current and (wait := pauses.of_handler(handler.name, handler.codec.name)) is not None:
            started.append((incoming, _held(wait)))
            continue
        if len(message.handlers) == 1:
            started.append((incoming, handler.handle(incoming)))
        else:
            # What one handler sets, such as its tenant, must not reach the next.
            context = incoming.context = branch(copy_context())
            started.append((incoming, Within(context, context.run(handler.handle, incoming))))
        body = None
    failed, after_ack, filtered = [], [], 0
    try:
        for handler in message.handlers:
            incoming, work = started.pop(0)
            try:
                result = await work or _SUCCEEDED
            except BaseException as error:
                result = HandlerResult(as_failure(error, handler.name))
            if isinstance(result.error, Filtered):
                filtered += 1
                result = await _finish_filtered(runtime, handler, result.error, result.saga_key)
            if result.error is not None:
                failure = Failure(result.error, handler.name, result.saga_key, result.saga_type)
                copy = only_for({handler.name}, message.handlers, envelope)
                failed.append(FailedCopy(failure, copy, handler.retry, result.lost_saves, incoming.context))
            elif result.after_ack is not None:
                after_ack.append(result.after_ack)
    finally:
        # Some are left only if this delivery was cancelled.
        for _, unfinished in started:
            asyncio.ensure_future(unfinished.work if isinstance(unfinished, Within) else unfinished).cancel()
    return Handled(failed, after_ack, filtered)


async def _nothing_to_run() -> Handled:
    return _DONE


async def _held(wait: Exception) -> HandlerResult:
    return HandlerResult(wait)


async def _finish_filtered(
    runtime: Runtime, handler: IHandler, filtered: Filtered, saga_key: str | None
) -> HandlerResult:
    try:
        await runtime.sender.deliver(filtered.messages)
    except Exception as error:
        return HandlerResult(error, saga_key)
    record_drop(runtime.telemetry, filtered.drop, handler=handler.name)
    return _SUCCEEDED
