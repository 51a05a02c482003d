"""The routes that signal or cancel a saga, and publish a message."""

import asyncio
from typing import Any
from uuid import uuid4

import msgspec

from servicebus.dashboard.api import Api
from servicebus.dashboard.routing import route
from servicebus.dashboard.shapes import Asked, Text, as_written
from servicebus.errors import BrokerUnavailableError
from servicebus.operations import calls
from servicebus.operations.sending import WrittenMessage, key_headers, send_through

PUBLISH_SECONDS = 5.0


class SignalCall(Asked, frozen=True):
    name: Text
    payload: dict[str, Any] | None = None
    idempotency_key: Text | None = None


class Cancellation(Asked, frozen=True):
    reason: Text


class Publication(Asked, frozen=True):
    """With `to`, it is sent to that queue and not published."""

    type: Text
    payload: dict[str, Any] = msgspec.field(default_factory=dict)
    correlation_key: Text | None = None
    idempotency_key: Text | None = None
    concurrency_key: Text | None = None
    message_id: Text | None = None
    to: Text | None = None
    traceparent: Text | None = None
    tracestate: Text | None = None


class Queued(msgspec.Struct, frozen=True):
    message_id: str


class Applied(msgspec.Struct, frozen=True):
    """`applied` is false for a repeated idempotency key, and for cancelling what has ended."""

    applied: bool


@route("POST", "/instances/{saga}/{key}/signal")
async def signal(api: Api, saga: Text, key: Text, body: SignalCall) -> Applied:
    """Run a pure saga's signal handler, and save the transition."""
    registered, payload = api.connections.catalog.find(saga), as_written(body.payload or {})
    return Applied(
        await calls.signal(registered, key, body.name, payload, idempotency_key=body.idempotency_key)
    )


@route("POST", "/instances/{saga}/{key}/cancel")
async def cancel(api: Api, saga: Text, key: Text, body: Cancellation) -> Applied:
    """End a pure saga as cancelled, running no handler."""
    return Applied(await calls.cancel(api.connections.catalog.find(saga), key, body.reason))


@route("POST", "/publish", 202)
async def publish(api: Api, body: Publication) -> Queued:
    """Check a message against its class, and queue it durably. It has not been handled yet."""
    headers = key_headers(body.correlation_key, body.idempotency_key, body.concurrency_key)
    headers |= {name: it for name in ("traceparent", "tracestate") if (it := getattr(body, name))}
    id, buses = body.message_id or str(uuid4()), api.connections.buses
    written = WrittenMessage(body.type, as_written(body.payload), id, headers, body.to, body.to is None)
    bus = next((it for it in buses if body.type in it.message_types), buses[0])
    try:
        await asyncio.wait_for(send_through(bus, written), PUBLISH_SECONDS)
    except TimeoutError:
        raise BrokerUnavailableError(
            f"The broker did not confirm within {PUBLISH_SECONDS:g} seconds, and may have the message. "
            f"Try again with the message_id {id}, so that no saga applies it twice."
        ) from None
    return Queued(id)
