"""Sending a message that an operator wrote as JSON."""

import difflib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime

import msgspec

from servicebus.bus import Bus
from servicebus.errors import ConfigurationError, InvalidMessageError, UsageError
from servicebus.messages import headers as h
from servicebus.messages import limits
from servicebus.messages.checks import check_name
from servicebus.messages.codec import message_codec
from servicebus.messages.identity import key_text
from servicebus.messages.outgoing import Outgoing
from servicebus.operations.ignored import ignored_fields
from servicebus.pipeline.routing import checked_headers as checked_headers
from servicebus.ports.clock import to_millis
from servicebus.ports.transport import ITransport

_SOURCE = "servicebus-cli"


@dataclass(frozen=True, slots=True)
class WrittenMessage:
    type: str
    body: bytes
    message_id: str
    headers: Mapping[str, str]
    to: str | None = None
    publish: bool = False

    def __post_init__(self) -> None:
        try:
            check_name("The message's type", self.type)
            check_name("The message's id", self.message_id)
            checked_headers(self.headers)
            if self.to is not None:
                check_name("The queue's name", self.to)
        except ConfigurationError as error:
            raise UsageError(str(error)) from None


def key_headers(
    correlation: str | None, idempotency: str | None, concurrency: str | None = None
) -> dict[str, str]:
    keys = {h.CORRELATION_KEY: correlation, h.IDEMPOTENCY_KEY: idempotency, h.CONCURRENCY_KEY: concurrency}
    return {name: key_text(key, f"The {name}") for name, key in keys.items() if key is not None}


async def send_through(bus: Bus, written: WrittenMessage, *, strict: bool = False) -> list[str]:
    """Check the message against its class, and route it as the bus does. Gives warnings."""
    types = bus.message_types
    if written.type not in types:
        close = difflib.get_close_matches(written.type, types, n=1)
        advice = f"Did you mean {close[0]}?" if close else f"It knows: {', '.join(sorted(types)) or 'none'}."
        raise UsageError(f"Bus {bus.name!r} neither handles nor routes {written.type!r}. {advice}")
    message: object = message_codec(types[written.type]).decode(written.body)
    ignored = ignored_fields(types[written.type], written.body, strict=strict)
    async with bus:
        if written.publish:
            await bus.publish(message, message_id=written.message_id, headers=written.headers)
        else:
            await bus.send(message, to=written.to, message_id=written.message_id, headers=written.headers)
    return [ignored] if ignored else []


async def send_as_written(transport: ITransport, written: WrittenMessage) -> None:
    """Send to `written.to`, or else publish. With no class to ask, any JSON object passes."""
    envelope = Outgoing(
        id=written.message_id,
        type=written.type,
        body=json_object(written.body),
        source=_SOURCE,
        created_at=to_millis(datetime.now(UTC)),
        to=written.to,
        headers=dict(written.headers),
    ).envelope()
    async with transport.connect() as connection:
        await (
            connection.send(written.to, envelope)
            if written.to
            else connection.publish(written.type, envelope)
        )


def json_object(body: bytes) -> str:
    limits.check("The body", len(body), limits.BODY_BYTES, "Send a reference to the data instead.")
    try:
        text = body.decode("utf-8-sig")
        json.loads(text, parse_int=str)  # Its error has a line, where that of msgspec has a byte.
        msgspec.json.decode(text, type=dict[str, msgspec.Raw])
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise InvalidMessageError(
            f"""The body is not a JSON object: {error}. Write it like '{{"order_id": "A-17"}}'."""
        ) from None
    return text
