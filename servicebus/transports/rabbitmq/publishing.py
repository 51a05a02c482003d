"""The publisher keeps many confirms outstanding at once."""

import asyncio
import struct
from collections import OrderedDict, deque
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import lru_cache
from itertools import islice
from time import monotonic

from amqp import spec
from amqp.exceptions import AccessRefused, AMQPError, ChannelError, PreconditionFailed
from amqp.serialization import loads

from servicebus.errors import (
    BrokerUnavailableError,
    MessageRefusedError,
    QueueNotFoundError,
    ServiceBusError,
    TerminalError,
)
from servicebus.messages import headers as h
from servicebus.messages.addresses import is_reply_queue
from servicebus.messages.envelope import Envelope
from servicebus.transports.rabbitmq import delays, properties, topology
from servicebus.transports.rabbitmq.connection import AmqpConnection, Channel
from servicebus.transports.rabbitmq.dialing import reason_of
from servicebus.transports.rabbitmq.io_thread import IoThread, settle
from servicebus.transports.rabbitmq.ladder import Ladder
from servicebus.transports.rabbitmq.topology import Endpoint

_PUBLISH = struct.pack(">HHxx", *spec.Basic.Publish)
_SMALL_BODY = 64 * 1024
_MOST_OVERDUE = 10_000


class ForbiddenError(BrokerUnavailableError):
    """A permission or a limit stops every such send, so it is no fault of this message."""


class PartlyPublishedError(MessageRefusedError, TerminalError):
    """The broker does not say which subscriber refused, so each retry would reach all the others again."""


class Publisher:
    def __init__(self, io: IoThread) -> None:
        self.io = io
        self.endpoints: dict[str, Endpoint] = {}
        """These were declared, and are restored after a reconnect. Only the I/O thread adds to them."""
        self._deadlines = _Deadlines(io)
        self._channel: _ConfirmedChannel | None = None
        self._restore_hung = False

    # On the event loop.

    def send(self, queue: str, envelope: Envelope, delay: timedelta | None) -> asyncio.Future[None]:
        return self._submit("", queue, envelope, delay)

    async def send_with_brief_delay(self, queue: str, envelope: Envelope, delay: timedelta) -> None:
        """The message keeps off the ladder unless its queue is full. The ladder's exit queue has room."""
        try:
            await self._submit("", queue, envelope, None, delays.due_after(delays.rungs_for(delay)))
        except QueueNotFoundError:
            raise
        except MessageRefusedError:
            await self.send(queue, envelope, delay)

    def publish(self, type_name: str, envelope: Envelope) -> asyncio.Future[None]:
        if h.PUBLISHED_AS in envelope.headers:  # The exchange says it, and Node would echo it on a reply.
            mark = {} if type_name == envelope.type_name else {topology.FOR_AN_ANCESTOR: "true"}
            envelope = envelope.with_headers(mark, without={h.PUBLISHED_AS})
        return self._submit(topology.exchange_of(type_name), None, envelope, None)

    def _submit(
        self,
        exchange: str,
        queue: str | None,
        envelope: Envelope,
        delay: timedelta | None,
        due: dict[str, str] | None = None,
    ) -> asyncio.Future[None]:
        future: asyncio.Future[None] = self.io.loop.create_future()
        try:
            rungs = delays.rungs_for(delay) if delay else ()
            header = properties.encode(envelope, delays.headers_for(queue, rungs) if queue and rungs else due)
            exchange = delays.name_of(rungs[0]) if rungs else exchange
            self.io.submit(_Publication(self, future, exchange, queue, rungs, header, envelope))
        except ServiceBusError as error:
            future.set_exception(error)
        else:
            self._deadlines.watch(future)
        return future

    # On the I/O thread.

    def declare(self, broker: AmqpConnection, endpoint: Endpoint) -> None:
        self.channel_on(broker)
        topology.declare_endpoint(broker, endpoint, self.io.settings.queue_type)
        known = self.endpoints.get(endpoint.queue, endpoint)
        self.endpoints[endpoint.queue] = Endpoint(
            endpoint.queue,
            known.exchanges | endpoint.exchanges,
            endpoint.error_queue or known.error_queue,
            known.temporary,
        )

    def remove(self, broker: AmqpConnection, queue: str) -> None:
        self.endpoints.pop(queue, None)
        broker.spare.queue_delete(queue)

    def channel_on(self, broker: AmqpConnection) -> "_ConfirmedChannel":
        if broker.blocked:
            raise BrokerUnavailableError(
                f"RabbitMQ at {self.io.settings.where} takes no messages while it has a memory or disk "
                "alarm. Free some, and try again."
            )
        if self._channel is None or not self._channel.is_open:
            self._restore(broker)
            self._channel = _ConfirmedChannel(broker, self.io)
        return self._channel

    def _restore(self, broker: AmqpConnection) -> None:
        """A queue that is out of reach must not stop messages to the others, be it refused or unanswered."""
        if not self._restore_hung:
            self._restore_hung = True
            for endpoint in self.endpoints.values():
                with suppress(ChannelError):
                    topology.restore_endpoint(broker, endpoint, self.io.settings.queue_type)
        self._restore_hung = False


@dataclass(slots=True)
class _Publication:
    publisher: Publisher
    future: asyncio.Future[None]
    exchange: str
    queue: str | None
    rungs: tuple[int, ...]
    header: bytes
    envelope: Envelope
    returned: bool = False
    second_try: bool = False

    def run(self, broker: AmqpConnection) -> None:
        if self.future.done():
            return
        if len(self.header) > broker.frame_size:  # the broker would close the whole connection
            raise MessageRefusedError(
                f"The message's headers take {len(self.header):,} bytes, and RabbitMQ allows "
                f"{broker.frame_size:,}. Move the data to the body."
            )
        channel = self.publisher.channel_on(broker)
        try:
            if self.second_try and self.queue:
                topology.declare_error_queue(broker, self.queue, self.publisher.io.settings.queue_type)
            channel.publish(self)
        except (AccessRefused, PreconditionFailed) as error:
            # A declaration was refused. Only a type's exchange is the message's own affair.
            reason = reason_of(error)
            raise (self.refused(reason) if self.queue is None else self.forbidden(reason)) from None

    def fail(self, error: Exception) -> None:
        self.publisher.io.report(settle, self.future, error)

    def confirm(self) -> None:
        if not self.returned:
            self.publisher.io.report(settle, self.future, None)
        elif self.rungs:
            self.fail(BrokerUnavailableError("RabbitMQ's delay exchanges were deleted. Try again."))
        elif not self.second_try and any(
            self.queue == endpoint.error_queue for endpoint in self.publisher.endpoints.values()
        ):
            # People empty the poison queue by deleting it.
            self.returned, self.second_try = False, True
            self.publisher.io.submit_again(self)
        else:
            self.fail(QueueNotFoundError.of(self.queue or ""))

    def nacked(self) -> ServiceBusError:
        if self.rungs:
            return BrokerUnavailableError(
                f"RabbitMQ's delay queue {self.exchange!r} is full or has failed. Check its state, and "
                "exempt the delay queues from policies with max-length."
            )
        if self.queue is None:
            return PartlyPublishedError(
                f"RabbitMQ refused the message for exchange {self.exchange!r}: a subscriber's queue is "
                "full or has failed. Other subscribers may have it, and a retry reaches them all again. "
                "Check the queues' length limits and state."
            )
        # A queue that is being deleted answers so, and a reply queue has no limit to be over.
        if is_reply_queue(self.queue):
            return QueueNotFoundError.of(self.queue or "")
        return self.refused("a queue is full or has failed. Check its length limit and state")

    def closed_the_channel(self, error: Exception) -> ServiceBusError:
        # Every send passes through the same few exchanges, so their permission is not about this one.
        shared = self.queue is not None and isinstance(error, AccessRefused)
        return (self.forbidden if shared else self.refused)(reason_of(error))

    def forbidden(self, reason: str) -> ForbiddenError:
        if self.rungs:
            return ForbiddenError(topology.delays_refused(reason))
        return ForbiddenError(
            f"RabbitMQ does not allow sending to queues: {reason}. Add ^amq\\.default$ to the user's write "
            "pattern with rabbitmqctl set_permissions, and check that it may make the poison queue."
        )

    def refused(self, reason: str) -> MessageRefusedError:
        target = f"exchange {self.exchange!r}" if self.queue is None else f"queue {self.queue!r}"
        return MessageRefusedError(f"RabbitMQ refused the message for {target}: {reason}.")


class _ConfirmedChannel:
    """This channel tracks its unconfirmed messages. Its sequence numbers end with it."""

    def __init__(self, broker: AmqpConnection, io: IoThread) -> None:
        self._broker = broker
        self._io = io
        self.ladder = Ladder(broker)
        self._unconfirmed: OrderedDict[int, _Publication] = OrderedDict()
        self._sequence = 0
        self._tried_exchanges: set[str] = set()
        self._tried_size = _SMALL_BODY
        self._channel = channel = Channel(broker)
        channel.confirm_select()
        channel.events["basic_ack"].add(self._on_ack)
        channel.events["basic_nack"].add(self._on_nack)
        channel.on_message = self._on_return
        channel.on_closed = self._on_closed

    @property
    def is_open(self) -> bool:
        return self._channel.error is None

    def publish(self, message: _Publication) -> None:
        method = publish_method(message.exchange, message.queue)
        size = len(message.envelope.body)
        if message.queue is not None and message.rungs:
            self.ladder.prepare(message.queue, message.rungs)
        if message.exchange in self._tried_exchanges and size <= self._tried_size:
            self._write(method, message)
            return
        # A forbidden exchange or too large a body closes the channel, and the broker does not say which
        # message did it. So the first of each kind travels alone.
        if message.queue is None:
            topology.declare_exchange(self._broker, message.exchange, "fanout")
        self._await_confirms(size)
        self._write(method, message)
        self._await_confirms(size)
        if not self._broker.blocked:
            self._tried_exchanges.add(message.exchange)
            self._tried_size = max(self._tried_size, size)

    def _await_confirms(self, size: int) -> None:
        """The wait is short, because one queue that does not confirm must not hold up the others."""
        broker = self._broker
        broker.wait_until(lambda: not self._unconfirmed or broker.blocked, at_most=1 + size / 2_000_000)

    def _write(self, method: bytes, message: _Publication) -> None:
        if self._channel.error is not None:  # closed while we waited for the broker
            raise self._io.lost(self._channel.error)
        if self._sequence % 100 == 0 and self._is_clogged():
            raise TimeoutError(f"it has left {_MOST_OVERDUE:,} messages unconfirmed")
        self._sequence += 1
        self._unconfirmed[self._sequence] = message
        self._channel.write_message(method, message.header, message.envelope.body)

    def _is_clogged(self) -> bool:
        """A send that has timed out is kept until its confirm comes, or until the connection is replaced."""
        oldest = islice(self._unconfirmed.values(), _MOST_OVERDUE)
        return len(self._unconfirmed) >= _MOST_OVERDUE and all(it.future.done() for it in oldest)

    def _take(self, sequence: int, and_earlier: bool) -> list[_Publication]:
        unconfirmed = self._unconfirmed
        if not and_earlier:
            return [unconfirmed.pop(sequence)] if sequence in unconfirmed else []
        taken = []
        while unconfirmed and next(iter(unconfirmed)) <= sequence:
            taken.append(unconfirmed.popitem(last=False)[1])
        return taken

    def _on_ack(self, sequence: int, and_earlier: bool) -> None:
        for message in self._take(sequence, and_earlier):
            if message.rungs and (wait := self.ladder.safe_from - monotonic()) > 0:
                wait = min(wait, self._io.settings.confirm_timeout / 2)
                self._io.report(self._io.loop.call_later, wait, self._confirm_if_alive, message)
            else:
                message.confirm()

    def _confirm_if_alive(self, message: _Publication) -> None:
        """This runs on the event loop. An answer shows that the broker lived to save a new rung."""

        def ask() -> None:
            try:
                self._channel.basic_qos(0, 0, False)
            except (OSError, AMQPError) as error:
                message.fail(self._io.lost(error))
                if self.is_open:
                    raise
            else:
                message.confirm()

        self._io.add_chore(ask)

    def _on_nack(self, sequence: int, and_earlier: bool) -> None:
        for message in self._take(sequence, and_earlier):
            message.fail(message.nacked())

    def _on_return(self, method: bytes, header: bytes, body: bytes) -> None:
        """A return has no sequence number. Returns come in order, each ahead of its confirm."""
        (_, _, exchange, queue), _ = loads("Bsss", method, 4)
        candidates = (
            message
            for message in self._unconfirmed.values()
            if message.queue == queue and message.exchange == exchange and not message.returned
        )
        # The broker may add headers on the way, so if none is the same, fail every one that it could be.
        suspects = []
        for message in candidates:
            if message.header == header and message.envelope.body == body:
                suspects = [message]
                break
            suspects.append(message)
        for message in suspects:
            message.returned = True
            if message.rungs:
                self.ladder.distrust()

    def _on_closed(self, error: Exception) -> None:
        messages = self._take(self._sequence, and_earlier=True)
        to_blame = len(messages) == 1 and isinstance(error, AccessRefused | PreconditionFailed)
        for message in messages:
            message.fail(message.closed_the_channel(error) if to_blame else self._io.lost(error))


@lru_cache(maxsize=1024)
def publish_method(exchange: str, queue: str | None) -> bytes:
    """A send is mandatory, so that the broker returns it if the queue is missing."""
    try:
        if not (exchange or queue):
            raise ValueError("it is empty.")
        route = properties.short_string(exchange) + properties.short_string(queue or "")
    except ValueError as error:
        raise MessageRefusedError(f"RabbitMQ cannot take the queue or type name: {error}") from None
    return _PUBLISH + route + (b"\x00" if queue is None else b"\x01")


class _Deadlines:
    """One timer on the event loop fails all the sends that wait too long."""

    def __init__(self, io: IoThread) -> None:
        self._loop = io.loop
        self._settings = io.settings
        self._newest: list[asyncio.Future[None]] = []
        self._batches: deque[tuple[float, list[asyncio.Future[None]]]] = deque()
        self._armed = False

    def watch(self, future: asyncio.Future[None]) -> None:
        if not self._newest:
            # The time runs from when the I/O thread is woken, in case the loop is held up before that.
            self._loop.call_soon(self._start_batch)
        self._newest.append(future)

    def _start_batch(self) -> None:
        while self._batches and _all_done(self._batches[0][1]):
            self._batches.popleft()
        self._batches.append((self._loop.time() + self._settings.confirm_timeout, self._newest))
        self._newest = []
        if not self._armed:
            self._expire()

    def _expire(self) -> None:
        while self._batches and self._batches[0][0] <= self._loop.time():
            for future in self._batches.popleft()[1]:
                if not future.done():
                    future.set_exception(self._overdue())
        self._armed = bool(self._batches)
        if self._armed:
            self._loop.call_at(self._batches[0][0], self._expire)

    def _overdue(self) -> BrokerUnavailableError:
        return BrokerUnavailableError(
            f"RabbitMQ at {self._settings.where} did not confirm the message within "
            f"{self._settings.confirm_timeout:g} s, though it may have it. "
            "Check that it is running and has no memory or disk alarm."
        )


def _all_done(futures: list[asyncio.Future[None]]) -> bool:
    while futures and futures[-1].done():
        futures.pop()
    return not futures
