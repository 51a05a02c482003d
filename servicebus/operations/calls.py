"""Signalling and cancelling a saga that an operator has named."""

from servicebus.bus import view_of
from servicebus.errors import UsageError
from servicebus.messages.identity import key_text
from servicebus.operations.definitions import RegisteredSaga


async def signal(
    saga: RegisteredSaga,
    key: str,
    name: str,
    payload: bytes | None = None,
    *,
    idempotency_key: str | None = None,
) -> bool:
    """Apply a signal, whose `payload` is a JSON object. Gives False for a repeated idempotency key."""
    signals = saga.style.signals
    if name not in signals:
        advice = f"Name one of: {', '.join(signals)}." if signals else "It has none; send it a message."
        raise UsageError(f"The saga {saga.data_type} has no signal {name!r:.200}. {advice}")
    message = signals[name].codec.decode(b"{}" if payload is None else payload)
    text = key_text(key, "The saga key")
    async with saga.bus:
        sagas = view_of(saga.bus).session().sagas
        return await sagas.call(saga.definition, text, signals[name], message, idempotency_key) is not None


async def cancel(saga: RegisteredSaga, key: str, reason: str) -> bool:
    """Cancel the saga. Gives False if it had already ended."""
    if saga.style.cancel is None:
        advice = "Use one of its actions." if saga.style.plans else "Send it a message."
        raise UsageError(
            f"Only a process or a pure saga can be cancelled, and {saga.data_type} is neither. {advice}"
        )
    if not reason.strip():
        raise UsageError("The reason is blank. Say why the saga is cancelled.")
    async with saga.bus:
        return await view_of(saga.bus).session().sagas.cancel(saga.definition, key, reason)
