"""The stored form of a timer: an `Outgoing` as JSON, in a row that is filed under a timer queue."""

from typing import Final

import msgspec

from servicebus.errors import StoredFormatError
from servicebus.formats.record import LiveTimeout
from servicebus.messages import headers as h
from servicebus.messages.identity import SagaAddress
from servicebus.messages.outgoing import Outgoing

PREFIXES: Final = {"timeout": "", "delayed": "servicebus.delayed:", "command": "servicebus.commands:"}
"""The kinds of effect that wait in the timeout store. A timer queue is a prefix and an endpoint's name."""
_NOT_OF_SAGAS: Final = ("servicebus.outbox:", "servicebus.schedules:", "servicebus.waiting:")

_decode: Final = msgspec.json.Decoder(Outgoing).decode


def timer_queue(kind: str, endpoint: str) -> str:
    return PREFIXES[kind] + endpoint


def outbox_queue(endpoint: str) -> str:
    return f"servicebus.outbox:{endpoint}"


def row_id(effect: Outgoing) -> str:
    # A command's id does not name its endpoint, and endpoints with sagas of one name may share a store.
    return f"{effect.id}:{effect.source}" if effect.kind == "command" else effect.id


def as_timeout(effect: Outgoing, saga: SagaAddress, due_at: int, name: str | None = None) -> LiveTimeout:
    """Make the message come back to this instance, which takes it for as long as the result is live."""
    effect.kind, effect.due_at = "timeout", due_at
    effect.headers[h.SAGA_TIMEOUT] = str(saga)
    return LiveTimeout(effect.id, effect.type, due_at, name)


def write_payload(message: Outgoing) -> str:
    return msgspec.json.encode(message).decode()


def text_for(name: str, value: str | None, *, in_body: bool = False) -> str | None:
    """Give the text by which a store can tell the payloads whose field or header `name` has this value."""
    if value is None:
        return None
    text = msgspec.json.encode({name: value}).decode()[1:-1]
    return msgspec.json.encode(text).decode()[1:-1] if in_body else text


def read_payload(payload: str) -> Outgoing:
    """Raises `StoredFormatError` if the payload is malformed, or has a time that no header can hold."""
    try:
        message = _decode(payload)
        message.envelope()
    except (msgspec.DecodeError, ValueError, OverflowError, OSError, RecursionError) as error:
        raise StoredFormatError(str(error)) from None
    return message


def saga_queue(queue: str) -> tuple[str, str] | None:
    """Give the kind and the endpoint of a timer queue that holds what sagas have asked for."""
    for kind in ("delayed", "command"):
        if queue.startswith(PREFIXES[kind]):
            return kind, queue.removeprefix(PREFIXES[kind])
    return None if queue.startswith(_NOT_OF_SAGAS) else ("timeout", queue)


def saga_of(timer: Outgoing) -> SagaAddress | None:
    """Give the saga that asked for a timeout, a delayed message or a command."""
    return SagaAddress.parse(
        timer.headers.get(h.SAGA_TIMEOUT) or timer.origin or timer.headers.get(h.REQUEST_ID)
    )
