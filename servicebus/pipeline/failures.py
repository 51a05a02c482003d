"""What follows a failure: a copy of the message goes back to its queue, or to the poison queue."""

import sys
import traceback
from collections.abc import Awaitable, Callable
from dataclasses import replace
from datetime import timedelta
from functools import partial

from servicebus.errors import (
    MessageRefusedError,
    Postpone,
    RetryLater,
    SagaNotFoundError,
    ServiceBusError,
    TerminalError,
    UnavailableError,
)
from servicebus.logs import get_logger
from servicebus.messages import headers as h
from servicebus.messages.envelope import Envelope
from servicebus.pipeline.incoming import FailedCopy
from servicebus.pipeline.lines import PutOff
from servicebus.pipeline.poison import reason_of
from servicebus.pipeline.retry import Retry, decide
from servicebus.pipeline.runtime import Runtime
from servicebus.pipeline.waiting import MustWait
from servicebus.ports.transport import IDelivery
from servicebus.telemetry import metrics, sentry

log = get_logger(__name__)

_NOT_THE_USERS = sys.stdlib_module_names | {"servicebus", "msgspec", "pydantic", "tenacity"}
_LOOK_AGAIN = timedelta(seconds=5)


class FailureRouter:
    """Each method returns once the broker has the copy. It gives up only if the original is lost."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    async def retry_or_park(self, failed: FailedCopy, original: IDelivery) -> None:
        error, jitter = failed.failure.error, self._runtime.random.random()
        if isinstance(error, MustWait):
            if await self._put_on_list(failed, error, original):
                return
            failed = FailedCopy(failed.failure, failed.envelope.with_headers(error.headers), failed.retry)
            error = PutOff("The store is down.", _LOOK_AGAIN)
        decision = decide(failed.retry, error, failed.envelope, lost_saves=failed.lost_saves, jitter=jitter)
        early = isinstance(error, SagaNotFoundError) and error.may_be_early
        if early and not isinstance(decision, Retry) and await self._others_wait():
            # The message that starts its saga may be one of them, so its own wait begins anew.
            decision = Retry(_LOOK_AGAIN, {h.WAITED_FOR_SAGA: 0})
        copy = failed.envelope.with_headers(decision.counts)
        if not isinstance(decision, Retry):
            await self._park(failed, copy, decision.attempts, original)
            return
        # Admission says once that it puts a line's messages off.
        if not isinstance(error, PutOff):
            _log_retry(failed, decision)
        copy = self._runtime.sender.notes.retrying(copy, failed.failure, decision)
        send = partial(self._runtime.sender.requeue, self._runtime.endpoint, copy, decision.delay)
        # A message that was only put off has done nothing to be parked for, so it waits for room.
        blameless = isinstance(error, PutOff | Postpone)
        try:
            await self._persist(send, original, through_refusals=blameless)
        except MessageRefusedError:
            if blameless:  # The original is no longer held, and will come again.
                raise
            await self._park(failed, copy, max(copy.count(h.RETRY_COUNT), 1), original)
            return
        if isinstance(error, PutOff):
            self._runtime.telemetry.count(metrics.PUT_OFF, self._runtime.endpoint)
        elif isinstance(error, Postpone):
            self._runtime.telemetry.count(metrics.POSTPONED, self._runtime.endpoint)
        else:
            self._runtime.telemetry.count(metrics.RETRIES, self._runtime.endpoint, type(error).__name__)

    async def _put_on_list(self, failed: FailedCopy, wait: MustWait, original: IDelivery) -> bool:
        """Give False if the store is down. The message must not hold a place here until it is back."""
        runtime, tracer = self._runtime, self._runtime.telemetry.tracer
        assert runtime.admission is not None
        assert runtime.admission.lists is not None
        copy = failed.envelope if tracer is None else tracer.keep_in_trace(failed.envelope)
        copy = runtime.sender.notes.waiting(copy, failed.failure, wait)
        try:
            await runtime.admission.lists.put(wait, copy)
        except UnavailableError:
            return False
        except (MessageRefusedError, TerminalError) as error:
            failure = replace(failed.failure, error=error)
            await self._park(FailedCopy(failure, copy, failed.retry), copy, 1, original)
        else:
            runtime.telemetry.count(metrics.HELD, runtime.endpoint, wait.where.kind, wait.where.name)
        return True

    async def _others_wait(self) -> bool:
        assert self._runtime.admission is not None
        return (lists := self._runtime.admission.lists) is not None and await lists.in_use()

    async def _persist(
        self, send: Callable[[], Awaitable[None]], original: IDelivery, *, through_refusals: bool
    ) -> None:
        errors = (UnavailableError, MessageRefusedError) if through_refusals else (UnavailableError,)
        try:
            await send()
        except errors:
            await self._runtime.outages.wait_out(send, while_=lambda: original.held, errors=errors)

    async def _park(self, failed: FailedCopy, copy: Envelope, attempts: int, original: IDelivery) -> None:
        send = partial(self._runtime.sender.park, copy, failed.failure, attempts)
        await self._persist(send, original, through_refusals=True)
        error, details = failed.failure.error, {"attempts": attempts, **_details(failed)}
        sentry.report(error, **details)
        with sentry.without_events():
            log.error("Moved a message to the poison queue", exc_info=worth_tracing(error), **details)


def worth_tracing(error: Exception) -> Exception | None:
    """Give the error if its traceback helps. For a refusal by the bus alone, the reason says it all."""
    if not isinstance(error, ServiceBusError):
        return error
    for link in (error, error.__cause__):
        for frame, _ in traceback.walk_tb(link.__traceback__ if link else None):
            if str(frame.f_globals.get("__name__")).partition(".")[0] not in _NOT_THE_USERS:
                return error
    return None


def _log_retry(failed: FailedCopy, retry: Retry) -> None:
    error = failed.failure.error
    details = _details(failed) | {"delay": retry.delay.total_seconds()}
    if h.CONFLICT_COUNT in retry.counts:
        log.debug("Another writer was first; the message will come again", **details)
    elif isinstance(error, Postpone):
        log.debug("The handler postponed the message", **details)
    elif isinstance(error, SagaNotFoundError | RetryLater):
        log.info("The message will come again", **details)
    elif h.WAITED_FOR_HANDLER in retry.counts and failed.envelope.count(h.WAITED_FOR_HANDLER):
        log.debug("The message still waits for a worker that handles it", **details)
    elif h.RETRY_COUNT in retry.counts:
        attempt = retry.counts[h.RETRY_COUNT]
        traced = worth_tracing(error)
        log.warning("The message failed and will come again", attempt=attempt, exc_info=traced, **details)
    else:
        log.warning("The message has to wait and will come again", **details)


def _details(failed: FailedCopy) -> dict[str, object]:
    failure = failed.failure
    details = {"handler": failure.handler, "saga_key": failure.saga_key, "error": reason_of(failure.error)}
    return {name: value for name, value in details.items() if value is not None}
