"""A command is stored as an effect in its saga's record, and then as a row of the timeout store."""

import re
from dataclasses import dataclass
from typing import Final

from servicebus.dsl.canonical import digest
from servicebus.dsl.commands.effects import WorkerEffect, identifier
from servicebus.errors import InvalidMessageError
from servicebus.messages import headers as h
from servicebus.messages.codec import message_codec
from servicebus.messages.names import message
from servicebus.messages.outgoing import Outgoing
from servicebus.pipeline.routing import Router

VERSION: Final = 1
NAME_PREFIX: Final = "saga.worker-"
_TRACEPARENT: Final = re.compile(r"(?!ff)[0-9a-f]{2}-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}")


@message("ServiceBus.Command")
@dataclass(frozen=True)
class StoredCommand:
    """This is the body of the effect, and of the message that stands for it in the poison queue."""

    name: str
    version: int
    destination: str
    topic: str
    payload: str
    correlation_key: str
    execution_id: str


CODEC: Final = message_codec(StoredCommand)


def command_effect(
    effect: WorkerEffect, place: tuple[str, str, int, int], headers: dict[str, str], router: Router, now: int
) -> Outgoing:
    """`place` is the saga, the instance, its next version and the effect's place in the list."""
    id, worker = f"sgwc-v1:{digest(*place)}", effect.worker
    key = effect.correlation_key or identifier(headers[h.CORRELATION_KEY], "The key of a saga with commands")
    # The payload is composed as a send, so that it gets the trace and passes outgoing middleware.
    payload = message_codec(worker.schema).decode(effect.payload.encode())
    headers = {**headers, h.CORRELATION_KEY: key, h.IDEMPOTENCY_KEY: id}
    sent = router.compose(payload, id=id, to=effect.destination, headers=headers, now=now)
    is_traced = "traceparent" in sent.headers or "tracestate" in sent.headers
    if is_traced and not _TRACEPARENT.fullmatch(sent.headers.get("traceparent", "")):
        raise InvalidMessageError(
            f"The {effect.kind} {worker.id} has a trace with no valid W3C traceparent. Correct the outgoing "
            "middleware that sets it."
        )
    stored = StoredCommand(
        name=f"{NAME_PREFIX}{effect.kind}:{worker.id}",
        version=VERSION,
        destination=effect.destination,
        topic=effect.topic,
        payload=effect.payload,
        correlation_key=key,
        execution_id=f"sgtx-v1:{digest(*place[:3])}",
    )
    return as_effect(id, stored, sent.headers, router.endpoint, now)


def as_effect(id: str, stored: StoredCommand, headers: dict[str, str], endpoint: str, now: int) -> Outgoing:
    effect = Outgoing(id=id, type=CODEC.name, body=CODEC.encode(stored), source=endpoint, created_at=now)
    effect.kind, effect.to, effect.headers = "command", endpoint, headers
    return effect
