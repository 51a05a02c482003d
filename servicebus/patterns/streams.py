"""A worker receives a stream as chunks, and gives them to one run of a handler.

The first chunk to arrive runs the handler and stays unacknowledged until that ends, so a stream that breaks,
even by a crash, leaves a message to say so. A chunk in order is acknowledged when the handler takes it, which
makes the broker hold the rest. One that is early is acknowledged at once, or it could block the missing one.
"""

import asyncio
from collections import OrderedDict
from collections.abc import Awaitable, Collection, Iterable
from dataclasses import dataclass, field
from typing import Any, Self

from msgspec.structs import replace

from servicebus.errors import (
    InvalidMessageError,
    LimitExceededError,
    StreamError,
    TerminalError,
    UnhandledMessageError,
)
from servicebus.messages import headers as h
from servicebus.messages.envelope import Envelope
from servicebus.patterns.chunks import Chunk, is_chunk, read_chunk, stream_id
from servicebus.pipeline.context import ConsumeContext, Effects
from servicebus.pipeline.drops import Drop, record_drop
from servicebus.pipeline.incoming import Handled, Incoming, Proceed, Received
from servicebus.pipeline.middleware import Filtered
from servicebus.pipeline.plain import PlainRegistration
from servicebus.pipeline.poison import reason_of
from servicebus.pipeline.runtime import Runtime
from servicebus.pipeline.steps import run_handlers

STALL_SECONDS = 60.0
EARLY_CHUNKS = 1000
EARLY_BYTES = 64 * 1024 * 1024
_REMEMBERED = 10_000


class _Stream:
    """The async iterator that a handler is given."""

    def __init__(self, id: str, opener: int) -> None:
        self.opener = opener
        """The number of the chunk that runs the handler."""
        self.closed = asyncio.Event()
        self.early_bytes = 0
        self._id = id
        self._chunks: dict[int, tuple[Chunk, asyncio.Event | None]] = {}
        self._next = 0
        self._first_gap = 0
        self._early = 0
        self._highest = -1
        self._end: int | None = None
        self.broken: str | None = None
        self._changed = asyncio.Event()

    @property
    def arrived(self) -> bool:
        """Whether it is all here, and so needs no more deliveries."""
        return self._end is not None and self._first_gap > self._end

    @property
    def unread(self) -> int:
        return sum(not chunk.is_end for chunk, _ in self._chunks.values())

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        await self.wait_for_next()
        chunk, taken = self._chunks[self._next]
        if chunk.fault is not None:
            raise StreamError(f"The sender of stream {self._id} gave up: {chunk.fault[:2048]}")
        if chunk.is_end:
            raise StopAsyncIteration
        del self._chunks[self._next]
        self._next += 1
        if taken is None:
            self._early -= 1
            self.early_bytes -= chunk.size
        else:
            taken.set()
        return chunk.message

    async def wait_for_next(self) -> None:
        while self._next not in self._chunks:
            if self.broken is not None:
                raise StreamError(f"Stream {self._id} is broken: {self.broken}")
            self._changed.clear()
            try:
                async with asyncio.timeout(STALL_SECONDS):
                    await self._changed.wait()
            except TimeoutError:
                self.break_off(
                    f"chunk {self._next} did not come within {STALL_SECONDS:g} s. Its sender or a worker "
                    "died, or another worker on this queue took it. Send the stream again."
                )

    def add(self, chunk: Chunk, free_bytes: int) -> asyncio.Event | None:
        """Gives the event to wait for before acknowledging, if any."""
        number = chunk.number
        if self.broken is not None or number < self._next or number in self._chunks:
            return None
        if (self._end is not None and number > self._end) or (chunk.is_end and number < self._highest):
            raise InvalidMessageError(f"Stream {self._id} has a chunk after its end. Correct its sender.")
        taken = asyncio.Event() if number == self._first_gap else None
        if taken is None:
            if self._early >= EARLY_CHUNKS or chunk.size > free_bytes:
                raise LimitExceededError(
                    f"Too much of stream {self._id} is waiting for chunk {self._first_gap}. The limit is "
                    f"{EARLY_CHUNKS:,} chunks, and {EARLY_BYTES:,} bytes in all streams. Send it again."
                )
            self._early += 1
            self.early_bytes += chunk.size
        self._chunks[number] = chunk, taken
        self._highest = max(self._highest, number)
        self._end = number if chunk.is_end else self._end
        while self._first_gap in self._chunks:
            self._first_gap += 1
        self._changed.set()
        return taken

    def break_off(self, reason: str) -> None:
        """The handler still gets the chunks that are in order."""
        self.broken = self.broken or reason
        self._changed.set()

    def close(self) -> None:
        self.break_off("its handler has returned. Read it inside the handler.")
        for _, taken in self._chunks.values():
            if taken is not None:
                taken.set()
        self._chunks.clear()
        self.closed.set()


@dataclass(slots=True)
class Streams:
    """These are the streams that one worker is receiving."""

    most: int
    """So many may be arriving at once. Each holds a delivery, and must leave room for the chunks."""
    places: asyncio.Semaphore
    """A worker holds a few more messages than its concurrency, and must not run a handler for each."""
    open: dict[str, _Stream] = field(default_factory=dict)
    finished: OrderedDict[str, tuple[int, str] | None] = field(default_factory=OrderedDict)
    """A stream that failed has the number of its first chunk to arrive, and the reason."""

    @property
    def free_bytes(self) -> int:
        return EARLY_BYTES - sum(it.early_bytes for it in self.open.values())

    def finish(self, id: str, failure: tuple[int, str] | None) -> None:
        if (stream := self.open.pop(id, None)) is not None:
            stream.close()
        self.finished.setdefault(id, failure)
        if len(self.finished) > _REMEMBERED:
            self.finished.popitem(last=False)


class StreamReceiver:
    def __init__(
        self,
        registrations: Iterable[PlainRegistration],
        handled: Collection[str],
        runtime: Runtime,
        concurrency: int,
    ) -> None:
        """`handled` are the types that have ordinary handlers."""
        streams = Streams(concurrency // 2, asyncio.Semaphore(concurrency))
        self._handlers = {it.codec.name: _StreamHandler(it, runtime, streams) for it in registrations}
        self._handled = handled
        self._runtime = runtime

    def take_chunks(self, proceed: Proceed, message: Received) -> Awaitable[Handled]:
        """This is a step of the pipeline. A chunk goes to its stream, and skips the later steps."""
        envelope = message.envelope
        name = envelope.type_name or ""
        if name in self._handlers and (is_chunk(envelope) or name not in self._handled):
            if message.delivery.redelivered:  # The broker took no counted copy, so no header says it is back.
                envelope = envelope.with_headers({h.INTERRUPTION_COUNT: envelope.count(h.INTERRUPTION_COUNT)})
            chunk = replace(message, envelope=envelope, handlers=[self._handlers[name]])
            return run_handlers(self._runtime, chunk)
        if is_chunk(envelope):
            raise UnhandledMessageError(
                f"Endpoint {self._runtime.endpoint!r} has no handler for a stream of {name!r}. "
                "Deploy one that takes an AsyncIterator, or correct the sender's route."
            )
        return proceed(message)


class _StreamHandler:
    def __init__(self, registration: PlainRegistration, runtime: Runtime, streams: Streams) -> None:
        self.name = registration.function.name
        self.codec = registration.codec
        self.retry = runtime.retry
        self._function = registration.function
        self._runtime = runtime
        self._streams = streams

    def accepts(self, envelope: Envelope) -> bool:
        return is_chunk(envelope)

    async def handle(self, incoming: Incoming) -> None:
        streams, id = self._streams, stream_id(incoming.envelope)
        known = streams.open.get(id)
        try:
            chunk = read_chunk(incoming.envelope, self.codec)
            taken = None if known is None else known.add(chunk, streams.free_bytes)
        except TerminalError as error:
            if known is None:
                streams.finish(id, None)
            else:
                known.break_off(reason_of(error))
            raise
        if known is None and id not in streams.finished:
            await self._open(id, chunk, incoming)
        elif taken is not None:
            await taken.wait()
        else:
            # The first chunk is back, after a lost connection or from the poison queue. It still answers for
            # the stream, or the failure would leave no trace.
            if known and chunk.number == known.opener and h.INTERRUPTION_COUNT in incoming.envelope.headers:
                await known.closed.wait()
            if (failure := streams.finished.get(id)) is not None and failure[0] == chunk.number:
                raise StreamError(failure[1])
            if not chunk.is_end and (known is None or known.broken is not None):
                record_drop(self._runtime.telemetry, Drop.STREAM_OVER, stream=id)

    async def _open(self, id: str, chunk: Chunk, incoming: Incoming) -> None:
        streams, failure = self._streams, None
        stream = streams.open[id] = _Stream(id, chunk.number)
        try:
            stream.add(chunk, streams.free_bytes)
            if sum(not it.arrived for it in streams.open.values()) > streams.most:
                raise LimitExceededError(
                    f"This worker already has {streams.most} streams open, which is half its concurrency. "
                    f"Raise that, and send stream {id} again."
                )
            async with streams.places:
                await self._handle(id, stream, incoming)
        except TerminalError as error:
            failure = chunk.number, reason_of(error)
            raise
        finally:
            if unread := stream.unread:
                record_drop(self._runtime.telemetry, Drop.STREAM_OVER, unread, stream=id)
            streams.finish(id, failure)

    async def _handle(self, id: str, stream: _Stream, incoming: Incoming) -> None:
        runtime = self._runtime
        await stream.wait_for_next()
        incoming.id = id
        scope = (runtime.endpoint, self.name, id, self.codec.name)
        effects = Effects(runtime.router, scope, runtime.clock.now())
        context = ConsumeContext(incoming, effects, runtime.router)
        try:
            try:
                # A stream cannot be put off, since its earlier chunks are gone. It has a limit of its own.
                await self._function.call(runtime, effects, (stream, context))
            except Filtered as filtered:
                # The pipeline would retry if these were not sent, and find the stream over.
                await runtime.sender.deliver(filtered.messages)
                raise Filtered((), filtered.drop) from None
            await runtime.sender.deliver(effects.messages)
        except (TerminalError, Filtered):
            raise
        except Exception as error:
            raise StreamError(
                f"{self.name} failed on stream {id}, whose chunks are gone: {reason_of(error)}"
            ) from error
