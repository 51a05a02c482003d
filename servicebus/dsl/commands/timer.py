"""The kind of timer that hands a worker command to its sink.

- Only a valid receipt, or parking, removes a command's row. So a sink may get a command twice.
- A sink's timeout is shorter than the lease, so the call ends while this worker still holds the row.
- Giving up is saved under the claim, like any other outcome. The next claim then parks the row.
"""

import asyncio
import json
from collections import defaultdict
from dataclasses import replace
from datetime import datetime, timedelta
from typing import Final, NamedTuple, cast

from servicebus.dsl.canonical import canonical
from servicebus.dsl.commands.effects import Kind
from servicebus.dsl.commands.model import Command, CommandError, FailureClass, Receipt, Sink
from servicebus.dsl.commands.rows import CODEC, NAME_PREFIX, VERSION, StoredCommand, as_effect
from servicebus.dsl.commands.sinks import LEASE, BusSink, Sinks, is_id
from servicebus.errors import (
    MessageRefusedError,
    NewerStateError,
    QueueNotFoundError,
    RetryLater,
    StoredFormatError,
    TerminalError,
    UnavailableError,
)
from servicebus.formats.timers import text_for, timer_queue
from servicebus.logs import get_logger
from servicebus.messages import headers as h
from servicebus.messages.envelope import Envelope
from servicebus.messages.outgoing import Outgoing
from servicebus.pipeline import retry
from servicebus.pipeline.groups import representative_error
from servicebus.pipeline.incoming import Incoming
from servicebus.pipeline.poison import Failure
from servicebus.pipeline.runtime import Runtime
from servicebus.ports.clock import to_millis
from servicebus.ports.store import ITimeoutStore
from servicebus.telemetry import sentry
from servicebus.telemetry.contexts import adopt, branch
from servicebus.timers.kinds import Claim, Reschedule, TimerKind, row_of

log = get_logger(__name__)

_MILLISECOND: Final = timedelta(milliseconds=1)
_LONGEST_WAIT: Final = timedelta(hours=24)
_FAILURE: Final = "CommandFailure"
_PROGRESS: Final = frozenset({h.RETRY_COUNT, h.ATTEMPTS, _FAILURE})
"""A failed attempt writes these headers into the row. `ATTEMPTS` is there once the last has failed."""
_NOT_REVIVED: Final = h.RESERVED | {h.LANGUAGE, h.CONSUMER_TYPE, _FAILURE}
_FAILURE_CLASSES: Final[dict[type[Exception], FailureClass]] = {
    RetryLater: "rate_limited",
    TimeoutError: "timeout",
    QueueNotFoundError: "misconfigured",
    MessageRefusedError: "rejected",
    TerminalError: "rejected",
}


class CommandFailedError(TerminalError):
    """The poison queue shows this in place of a sink's own error, whose text may hold a secret."""


class _Raised(NamedTuple):
    error: Exception


class CommandInbox:
    """Takes a command that an operator has sent back from the poison queue."""

    name = "command"
    codec = CODEC

    def __init__(self, store: ITimeoutStore, runtime: Runtime) -> None:
        self.retry = runtime.retry
        self._store = store
        self._runtime = runtime

    def accepts(self, envelope: Envelope) -> bool:
        return True

    async def handle(self, incoming: Incoming) -> None:
        envelope, runtime = incoming.envelope, self._runtime
        texts = {name: envelope.text(name) for name in envelope.headers if name not in _NOT_REVIVED}
        headers = {name: text for name, text in texts.items() if text is not None}
        now = to_millis(runtime.clock.now())
        # It gets a row of its own, since the parked one may not be settled yet, and would take this with it.
        row = row_of(as_effect(incoming.id, incoming.take(), headers, runtime.endpoint, now))
        await self._store.schedule(replace(row, id=f"{row.id}:{runtime.random.getrandbits(64):016x}"))


class WorkerCommands(TimerKind):
    lease = LEASE
    # Each call has a timeout within the lease, so a slow sink need not cost the others their places.
    most_at_once = fewest_at_once = 64

    def __init__(self, store: ITimeoutStore, sinks: Sinks, runtime: Runtime) -> None:
        super().__init__(store, timer_queue("command", runtime.endpoint))
        self._sinks = sinks.by_name
        self._overrunning: defaultdict[str, set[asyncio.Task[object]]] = defaultdict(set)
        """By sink, the calls that were cancelled and have not ended."""
        self._runtime = runtime

    async def fire(self, effect: Outgoing, claim: Claim) -> Reschedule | None:
        envelope = effect.envelope()
        try:
            stored = CODEC.decode(envelope.body)
            command = _command(effect, stored, envelope.count(h.RETRY_COUNT) + 1)
        except (TerminalError, ValueError, OverflowError, RecursionError):
            raise StoredFormatError("it holds no command") from None
        claim.saga = text_for(h.REQUEST_ID, effect.headers.get(h.REQUEST_ID))
        claim.destination = text_for("Destination", stored.destination, in_body=True)
        if h.ATTEMPTS in effect.headers:
            await self._park(envelope, command, stored.destination)
            return None
        try:
            await self._hand_over(stored.destination, command)
        except ExceptionGroup as group:
            return self._after_failure(cast(Exception, representative_error(group)), effect, stored)
        except Exception as error:
            return self._after_failure(error, effect, stored)
        return None

    async def _hand_over(self, name: str, command: Command) -> None:
        if (destination := self._sinks.get(name)) is None or not destination.takes(command):
            raise CommandError("misconfigured")
        if len(overrunning := self._overrunning[name]) >= self.most_at_once:
            raise TimeoutError(
                f"The sink {name} has {len(overrunning)} calls that ran past its timeout and will not be "
                "cancelled. It gets no more until some end. Have it let CancelledError through."
            )
        # The sink has its own task, so nothing that it cancels reaches the pump or a command.
        context = branch(self._runtime.context, new_unit=True)
        call = asyncio.create_task(self._call(destination.sink, command), context=context)
        try:
            await asyncio.wait([call], timeout=destination.timeout.total_seconds())
        finally:
            adopt(context)  # This task ends with the command, and reports its failure.
            if late := call.cancel():
                overrunning.add(call)
                call.add_done_callback(overrunning.discard)
        if late or call.cancelled():
            raise CommandError("timeout")
        if isinstance(answer := call.result(), _Raised):
            raise answer.error
        if not _is_receipt_for(answer, command):
            raise CommandError("invalid_response")

    async def _call(self, sink: Sink | BusSink, command: Command) -> object:
        try:
            return await (sink.send(command, self._runtime) if isinstance(sink, BusSink) else sink(command))
        except asyncio.CancelledError:
            raise
        except Exception as error:
            return _Raised(error)
        except BaseException as error:
            # An exit that left this task would end the event loop.
            failure = CommandError("unavailable")
            failure.__cause__ = error
            return _Raised(failure)

    def _after_failure(self, error: Exception, effect: Outgoing, stored: StoredCommand) -> Reschedule:
        destination, envelope = self._sinks.get(stored.destination), effect.envelope()
        policy = (destination and destination.retry) or self._runtime.retry
        failure, cause = _class_of(error), error
        if isinstance(error, RetryLater) and not timedelta(0) < error.after <= _LONGEST_WAIT:
            failure, cause = "misconfigured", TerminalError()
        elif not isinstance(error, RetryLater | TerminalError | UnavailableError):
            cause = CommandError(failure)  # Even what would be a conflict in a handler spends an attempt.
        verdict, due_at = retry.decide(policy, cause, envelope), self._runtime.clock.now()
        effect.headers = {**effect.headers, **{name: str(n) for name, n in verdict.counts.items()}}
        effect.headers[_FAILURE] = failure
        if isinstance(verdict, retry.Park):
            effect.headers[h.ATTEMPTS] = str(verdict.attempts)
            sentry.report(error, command=effect.id, sink=stored.destination, attempts=verdict.attempts)
        else:
            due_at += max(verdict.delay, _MILLISECOND)
        log.warning(
            "A sink did not take a command",
            command=effect.id,
            sink=stored.destination,
            failure=failure,
            exc_info=error,
        )
        return Reschedule(due_at, effect)

    async def _park(self, envelope: Envelope, command: Command, destination: str) -> None:
        reason = (
            f"{envelope.text(_FAILURE)}: the sink {destination} did not take the {command.kind} "
            f"{command.worker}, of the topic {command.topic}. The log has the cause. Mend it, and retry this."
        )
        failure = Failure(CommandFailedError(reason), f"sink:{destination}", command.correlation_key)
        await self._runtime.sender.park(envelope, failure, envelope.count(h.ATTEMPTS))
        with sentry.without_events():
            log.error("Moved a command to the poison queue", command=command.id, reason=reason)


def _command(effect: Outgoing, stored: StoredCommand, attempt: int) -> Command:
    if stored.version > VERSION:
        raise NewerStateError(f"A newer release saved the command {effect.id}. It waits for a newer worker.")
    kind, _, worker = stored.name.removeprefix(NAME_PREFIX).partition(":")
    # Integers are read as floats, since RFC 8785 spells 1e20 in full.
    payload = canonical(json.loads(stored.payload, parse_int=float), "A stored payload")
    if stored.version != VERSION or kind not in ("job", "task") or payload != stored.payload:
        raise ValueError(effect.id)
    return Command(
        id=effect.id,
        kind=cast(Kind, kind),
        worker=worker,
        topic=stored.topic,
        payload=payload,
        correlation_key=stored.correlation_key,
        execution_id=stored.execution_id,
        headers={name: value for name, value in effect.headers.items() if name not in _PROGRESS},
        attempt=attempt,
    )


def _is_receipt_for(receipt: object, command: Command) -> bool:
    return (
        isinstance(receipt, Receipt)
        and (receipt.kind, receipt.worker) == (command.kind, command.worker)
        and is_id(receipt.run_id)
        and isinstance(receipt.accepted_at, datetime)
        and receipt.accepted_at.utcoffset() is not None
    )


def _class_of(error: Exception) -> FailureClass:
    if isinstance(error, CommandError):
        return error.failure
    return next((name for cls, name in _FAILURE_CLASSES.items() if isinstance(error, cls)), "unavailable")
