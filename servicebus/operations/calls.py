"""Signalling and cancelling a saga that an operator has named."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, Final, Literal, TypeAlias

import msgspec

from servicebus import errors
from servicebus.bus import view_of
from servicebus.drivers.urls import redact
from servicebus.engine.definition import SagaState, Step, Transition
from servicebus.logs import get_logger
from servicebus.messages.codec.shape import printable
from servicebus.messages.identity import key_text
from servicebus.operations.definitions import RegisteredSaga
from servicebus.operations.ignored import ignored_fields
from servicebus.pipeline.incoming import Incoming
from servicebus.pipeline.runtime import Runtime

log = get_logger(__name__)

Repeat: TypeAlias = Literal["same_payload", "other_payload", "unknown_payload"]

_ENTRIES_READ: Final = 200
_SPEAK_FOR_THEMSELVES: Final = (
    errors.UsageError,
    errors.InvalidMessageError,
    errors.LimitExceededError,
    errors.UnavailableError,
    errors.ConfigurationError,
    errors.StoredFormatError,
)


class Signalled(msgspec.Struct, frozen=True):
    """If the idempotency key was used before, `applied` is false and `repeat` says with what payload."""

    applied: bool
    repeat: Repeat | None
    warnings: list[str]


async def signal(
    saga: RegisteredSaga,
    key: str,
    name: str,
    payload: bytes | None = None,
    *,
    idempotency_key: str | None = None,
    strict: bool = False,
) -> Signalled:
    """Apply a signal, whose `payload` is a JSON object. `strict` refuses fields that it would ignore."""
    signals = saga.style.signals
    if name not in signals:
        advice = f"Name one of: {', '.join(signals)}." if signals else "It has none; send it a message."
        raise errors.UsageError(f"The saga {saga.data_type} has no signal {name!r:.200}. {advice}")
    step, payload = signals[name], b"{}" if payload is None else payload
    message, ignored = step.codec.decode(payload), ignored_fields(step.codec.hint, payload, strict=strict)
    text, warnings = key_text(key, "The saga key"), [ignored] if ignored else []
    async with saga.bus:
        sagas = view_of(saga.bus).session().sagas
        with _quoting_failure(step, f"The handler of the signal {name}") as watched:
            if await sagas.call(saga.definition, text, watched, message, idempotency_key) is not None:
                return Signalled(True, None, warnings)
        earlier = await _earlier_payload(saga, text, step, idempotency_key)
    if earlier == message:
        return Signalled(False, "same_payload", warnings)
    had = "one that its history does not show" if earlier is None else step.codec.encode(earlier)
    warnings.append(
        f"This payload was not applied. The saga has already had this {name}, with {printable(had, 300)}."
    )
    return Signalled(False, "unknown_payload" if earlier is None else "other_payload", warnings)


async def cancel(saga: RegisteredSaga, key: str, reason: str) -> bool:
    """Cancel the saga. Gives False if it had already ended."""
    if saga.style.cancel is None:
        advice = "Use one of its actions." if saga.style.plans else "Send it a message."
        raise errors.UsageError(
            f"Only a process or a pure saga can be cancelled, and {saga.data_type} is neither. {advice}"
        )
    if not reason.strip():
        raise errors.UsageError("The reason is blank. Say why the saga is cancelled.")
    async with saga.bus:
        with _quoting_failure(saga.style.cancel, "The on_cancel handler") as watched:
            return (
                await view_of(saga.bus).session().sagas.cancel(saga.definition, key, reason.strip(), watched)
            )


async def _earlier_payload(saga: RegisteredSaga, key: str, step: Step, id: str | None) -> Any:
    """Give None if the history does not have it, or cannot be read."""
    with suppress(errors.ServiceBusError):
        for it in await view_of(saga.bus).session().sagas.history(saga.definition, key, _ENTRIES_READ):
            if (it.message_id, it.handler) == (id, step.name) and it.body is not None:
                return step.codec.decode(it.body.encode(), it.headers)
    return None


@contextmanager
def _quoting_failure(step: Step, culprit: str) -> Iterator[Step]:
    """Give a step whose handler's error is quoted. After a store's error, nobody knows what was saved."""
    raised: list[Exception] = []

    async def decide(incoming: Incoming, state: SagaState, runtime: Runtime) -> Transition | None:
        try:
            return await step.decide(incoming, state, runtime)
        except Exception as error:
            raised.append(error)
            raise

    try:
        yield replace(step, decide=decide)
    except Exception as error:
        if error not in raised or isinstance(error, _SPEAK_FOR_THEMSELVES):
            raise
        log.warning(f"{culprit} failed", handler=step.name, exc_info=error)
        said = printable(redact(str(error)), 2000).rstrip(".")
        kind = errors.TerminalError if isinstance(error, errors.TerminalError) else errors.ServiceBusError
        raise kind(
            f"{culprit} raised {type(error).__name__}{said and ': '}{said}. Nothing was saved."
        ) from error
