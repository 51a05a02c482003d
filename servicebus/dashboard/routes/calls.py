"""The routes that signal or cancel a saga, and publish a message."""

import asyncio
from typing import Annotated, TypeAlias
from uuid import uuid4

import msgspec

from servicebus.dashboard.api import Api
from servicebus.dashboard.routing import route
from servicebus.dashboard.shapes import Asked, Strict, Text
from servicebus.errors import BrokerUnavailableError
from servicebus.operations import calls
from servicebus.operations.readings import server_name
from servicebus.operations.sending import WrittenMessage, key_headers, send_through

PUBLISH_SECONDS = 5.0

# The codec reads the very text that was sent, so digits stay and a key that is given twice is noticed.
Payload: TypeAlias = Annotated[msgspec.Raw, msgspec.Meta(extra_json_schema={"type": ["object", "null"]})]


class SignalCall(Asked, frozen=True):
    name: Text
    payload: Payload = msgspec.field(default_factory=msgspec.Raw)
    idempotency_key: Text | None = None
    strict: Strict = False


class Cancellation(Asked, frozen=True):
    reason: Text


class Publication(Asked, frozen=True):
    """With `to`, it is sent to that queue and not published."""

    type: Text
    payload: Payload = msgspec.field(default_factory=msgspec.Raw)
    correlation_key: Text | None = None
    idempotency_key: Text | None = None
    concurrency_key: Text | None = None
    message_id: Text | None = None
    to: Text | None = None
    traceparent: Text | None = None
    tracestate: Text | None = None
    strict: Strict = False


class Queued(msgspec.Struct, frozen=True):
    message_id: str
    warnings: list[str]


class Applied(msgspec.Struct, frozen=True):
    """`applied` is false if the saga had already ended."""

    applied: bool


@route("POST", "/instances/{saga}/{key}/signal")
async def signal(api: Api, saga: Text, key: Text, body: SignalCall) -> calls.Signalled:
    """Run a pure saga's signal handler, and save the transition."""
    registered, payload = api.connections.catalog.find(saga), _text_of(body.payload)
    return await calls.signal(
        registered, key, body.name, payload, idempotency_key=body.idempotency_key, strict=body.strict
    )


@route("POST", "/instances/{saga}/{key}/cancel")
async def cancel(api: Api, saga: Text, key: Text, body: Cancellation) -> Applied:
    """End a process or a pure saga as cancelled. Messages that it has scheduled still leave."""
    return Applied(await calls.cancel(api.connections.catalog.find(saga), key, body.reason))


@route("POST", "/publish", 202)
async def publish(api: Api, body: Publication) -> Queued:
    """Check a message against its class, and queue it durably. It has not been handled yet."""
    headers = key_headers(body.correlation_key, body.idempotency_key, body.concurrency_key)
    headers |= {name: it for name in ("traceparent", "tracestate") if (it := getattr(body, name))}
    id, buses = body.message_id or str(uuid4()), api.connections.buses
    written = WrittenMessage(body.type, _text_of(body.payload), id, headers, body.to, body.to is None)
    bus = next((it for it in buses if body.type in it.message_types), buses[0])
    sending = asyncio.create_task(send_through(bus, written, strict=body.strict))
    try:
        # Shielded, since a driver that is still dialling can take far longer than this to stop.
        warnings = await asyncio.wait_for(asyncio.shield(sending), PUBLISH_SECONDS)
    except TimeoutError:
        raise BrokerUnavailableError(
            f"{server_name(bus.transport)} did not confirm within {PUBLISH_SECONDS:g} seconds, and may have "
            f"the message. Try again with the message_id {id}, so that no saga applies it twice."
        ) from None
    finally:
        sending.cancel()
    return Queued(id, warnings)


def _text_of(payload: msgspec.Raw) -> bytes:
    return b"{}" if (text := bytes(payload)) in (b"", b"null") else text
