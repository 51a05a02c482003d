"""A stream is sent and read as chunks, in the protocol of ServiceConnect for Node."""

import asyncio
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from uuid import uuid4

from servicebus.errors import InvalidMessageError, ServiceBusError, UsageError
from servicebus.messages import headers as h
from servicebus.messages.codec import MessageCodec
from servicebus.messages.envelope import Envelope
from servicebus.messages.identity import key_text
from servicebus.pipeline.middleware import Withheld
from servicebus.pipeline.poison import reason_of
from servicebus.pipeline.routing import Router, checked_headers
from servicebus.ports.transport import IConnection

_UNCONFIRMED = 16
_ABORT_SECONDS = 2
_FRAME = {h.STREAM_ID, h.SEQUENCE, h.STREAM_START, h.STREAM_END, h.STREAM_FAULT}


@dataclass(frozen=True, slots=True)
class Chunk:
    number: int
    message: Any
    size: int
    is_end: bool
    fault: str | None


def is_chunk(envelope: Envelope) -> bool:
    # An ordinary message may well have a StreamId header of its own.
    headers = envelope.headers
    return h.STREAM_ID in headers and (h.STREAM_END in headers or h.TYPE_NAME not in headers)


def stream_id(envelope: Envelope) -> str:
    return key_text(envelope.text(h.STREAM_ID), f"The chunk's {h.STREAM_ID} header")


def read_chunk(envelope: Envelope, codec: MessageCodec[Any]) -> Chunk:
    number, end = envelope.text(h.SEQUENCE) or "", (envelope.text(h.STREAM_END) or "false").lower()
    if not (number.isascii() and number.isdecimal() and len(number) < 19):
        raise InvalidMessageError(f"The chunk's {h.SEQUENCE} is {number[:40]!r}. Number chunks from 0.")
    if end not in ("true", "false"):
        raise InvalidMessageError(f"The chunk's {h.STREAM_END} is {end[:40]!r}. Use true or false.")
    fault = envelope.text(h.STREAM_FAULT)
    if fault is None and end == "false":
        return Chunk(
            int(number), codec.decode(envelope.body, envelope.headers), len(envelope.body), False, None
        )
    if fault is None and envelope.body:
        raise InvalidMessageError("The stream's end marker has a body. Send that as a chunk before it.")
    return Chunk(int(number), None, len(fault or ""), True, fault)


async def send_stream(
    connection: IConnection,
    router: Router,
    codec: MessageCodec[Any],
    chunks: AsyncIterable[object] | Iterable[object],
    to: str,
    headers: Mapping[str, str] | None,
) -> None:
    if not isinstance(chunks, AsyncIterable | Iterable):
        raise UsageError(
            f"The chunks of {codec.name} are a {type(chunks).__name__}. Pass an iterable or an async one, "
            "such as a list or what a generator function returns."
        )
    id, number = str(uuid4()), 0
    own = checked_headers(headers or {})
    if taken := sorted(_FRAME & own.keys()):
        raise UsageError(f"The header {taken[0]} belongs to the stream. Choose another name.")
    confirms: deque[asyncio.Future[None]] = deque()

    def post(body: bytes, more: Mapping[str, str]) -> None:
        nonlocal number
        frame = {
            "messageType": codec.name,
            h.STREAM_ID: id,
            h.SEQUENCE: str(number),
            h.STREAM_START: "false" if number else "true",
            h.STREAM_END: "false" if body else "true",
        }
        confirms.append(asyncio.ensure_future(connection.send(to, Envelope(body, {**more, **frame}))))
        number += 1

    try:
        async for chunk in _each(chunks):
            if not isinstance(chunk, codec.type):
                raise UsageError(f"A stream of {codec.name} was given a {type(chunk).__name__}. Convert it.")
            with suppress(Withheld):
                outgoing = router.compose(chunk, id=id, to=to, headers=headers, now=0)
                post(outgoing.body.encode(), outgoing.headers)
            if len(confirms) >= _UNCONFIRMED:
                await confirms.popleft()
        while confirms:
            await confirms.popleft()
    except (Exception, asyncio.CancelledError) as error:
        with suppress(ServiceBusError, TimeoutError):
            post(b"", {**own, h.STREAM_FAULT: reason_of(error)})
            async with asyncio.timeout(_ABORT_SECONDS):
                await asyncio.gather(*confirms, return_exceptions=True)
        raise
    post(b"", own)
    await confirms.pop()


async def _each(chunks: AsyncIterable[object] | Iterable[object]) -> AsyncIterator[object]:
    if isinstance(chunks, AsyncIterable):
        async for chunk in chunks:
            yield chunk
    else:
        for chunk in chunks:
            yield chunk
