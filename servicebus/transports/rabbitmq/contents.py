"""This module reads and adds all of a queue, for `servicebus migrate`.

What is read from a queue comes back as redelivered, which a worker counts as a crash, and what is in the
delay queues cannot be read at all. So each copy also goes, in the same transaction, to a twin of its queue.
It is the twin that is read back, and the queue is only counted.
"""

import asyncio
from collections.abc import AsyncGenerator, Collection, Sequence
from contextlib import aclosing, suppress
from functools import partial
from time import monotonic
from typing import Final

from amqp.exceptions import PreconditionFailed

from servicebus.errors import ConfigurationError, MessageRefusedError, QueueNotFoundError, UsageError
from servicebus.messages.envelope import Envelope
from servicebus.ports.contents import Queued, due_in
from servicebus.transports.rabbitmq import delays, properties, topology
from servicebus.transports.rabbitmq.browsing import Browser
from servicebus.transports.rabbitmq.connection import AmqpConnection, Channel
from servicebus.transports.rabbitmq.dialing import reason_of
from servicebus.transports.rabbitmq.io_thread import IoThread
from servicebus.transports.rabbitmq.ladder import Ladder
from servicebus.transports.rabbitmq.publishing import publish_method

_AS_PUBLISHED: Final = "servicebusMigrated"
"""What comes through an exchange with no dot in its name counts as published. This one routes by queue."""
_DUE: Final = f"{delays.PREFIX}migrated"
"""The twin of a delayed message has its due time in this header."""
_TWIN: Final = {"x-queue-type": "classic", "x-expires": 7 * 24 * 3600 * 1000}


def _twin_of(queue: str) -> str:
    return f"{queue}.Migrated"


class Contents:
    def __init__(self, io: IoThread) -> None:
        self._io = io
        settings = io.settings
        # A quorum queue puts what a reader returns behind what an earlier one returned.
        self.keeps_order = settings.queue_type != "quorum" and settings.delivery_limit is None

    async def identity(self) -> object:
        return None

    async def consumers(self, queue: str) -> int | None:
        try:
            return (await self._io.call(lambda broker: topology.counts(broker, queue)))[1]
        except QueueNotFoundError:
            return None

    async def subscriptions(self, queue: str) -> None:
        return None

    async def unread(self, queues: Sequence[str]) -> list[str]:
        shared = [*map(delays.name_of, delays.RUNGS), *map(delays.exit_of, queues)]
        delayed = sum([await self._depth(name) for name in shared])
        notes = [
            f"RabbitMQ's delay queues, which all endpoints share, hold {delayed:,} messages. They cannot be "
            "read, so this bus's retries and delayed messages among them are not copied until they come due. "
            "Start no worker on the target until this bus's longest delay has passed, or those queues are "
            "empty, and then migrate again."
        ] * bool(delayed)
        if stranded := await self._depth(delays.UNDELIVERABLE):
            notes.append(
                f"{stranded:,} messages in {delays.UNDELIVERABLE!r} are not copied. Their queues were "
                "deleted while they waited, so shovel them to where they belong."
            )
        notes.append(
            "RabbitMQ marks what is read as redelivered, so a worker that goes back to the source counts "
            "one interruption for each message."
        )
        return notes

    async def read(self, queue: str, types: Collection[str] = ()) -> AsyncGenerator[Queued, None]:
        if await self.consumers(queue) is None:
            return
        async with Browser(self._io, queue, frozenset(map(topology.exchange_of, types))).running() as found:
            async for it in found:
                yield Queued(it.envelope, it.published, due_in(it.early.left * 1000) if it.early else 0)

    async def read_back(self, queue: str, *, parked: bool) -> AsyncGenerator[Queued, None]:
        if parked:
            self._check_poison_queue_can_be_read(queue)
        at_once = copies = 0
        async with aclosing(self.read(queue if parked else _twin_of(queue))) as messages:
            async for envelope, published, _ in messages:
                due = float(envelope.headers.get(_DUE, 0))
                at_once, copies = at_once + (not due), copies + 1
                yield Queued(envelope.with_headers({}, without={_DUE}), published, due)
        if not parked and not at_once <= (waiting := await self._depth(queue)) <= copies:
            again = (
                f"purge it and delete {_twin_of(queue)!r}, which records the copies" if copies else "purge it"
            )
            raise UsageError(
                f"Queue {queue!r} on the target has {waiting:,} messages, and {copies:,} were copied to it. "
                f"If workers or senders already use it, keep it as it is. To start over, {again}."
            )

    def as_kept(self, envelope: Envelope) -> Envelope:
        return properties.decode(properties.encode(envelope), envelope.body)

    async def declare(self, queue: str, *, types: Collection[str] = (), parked: bool = False) -> None:
        exchanges = frozenset(map(topology.exchange_of, types))
        endpoint = topology.Endpoint(queue, exchanges, queue if parked else None)
        await self._io.call(lambda broker: topology.declare_endpoint(broker, endpoint, self._queue_type))

    async def append(self, queue: str, messages: Sequence[Queued], *, parked: bool) -> None:
        twin = None if parked else _twin_of(queue)
        await self._io.call(partial(_declare_routes, queue=queue, twin=twin, messages=messages))
        while wait := await self._io.call(partial(_commit, queue=queue, twin=twin, messages=messages)):
            await asyncio.sleep(wait)

    @property
    def _queue_type(self) -> str:
        return self._io.settings.queue_type

    async def _depth(self, queue: str) -> int:
        with suppress(QueueNotFoundError):
            return await self._io.call(lambda broker: topology.depth(broker, queue))
        return 0

    def _check_poison_queue_can_be_read(self, queue: str) -> None:
        """A browser would refuse too, but only after the copy has made the queue."""
        if self._queue_type == "quorum" and self._io.settings.delivery_limit is None:
            raise ConfigurationError(
                f"The copy is checked by reading quorum queue {queue!r}, which loses messages if a policy "
                "gives it a delivery limit. See that none does, and add delivery_limit=lifted to the "
                "target's URL."
            )


# On the I/O thread.


def _declare_routes(broker: AmqpConnection, queue: str, twin: str | None, messages: Sequence[Queued]) -> None:
    if twin:
        topology.declare_queue(broker, twin, _TWIN)
    if any(message.published for message in messages):
        topology.declare_exchange(broker, _AS_PUBLISHED, "direct")
        for name in {queue, twin or queue}:
            broker.spare.queue_bind(name, _AS_PUBLISHED, name)


def _commit(broker: AmqpConnection, queue: str, twin: str | None, messages: Sequence[Queued]) -> float:
    """Add the messages, or give the seconds until a delay queue that had to be made is safe to use."""
    ladder, frames = Ladder(broker), []
    for message in messages:
        envelope, exchange = message.envelope, _AS_PUBLISHED if message.published else ""
        if delay := message.delay:
            rungs = delays.rungs_for(delay)
            # The delay shrinks while new rungs are waited for, and then takes other rungs below.
            ladder.prepare(queue, delays.RUNGS[: delays.RUNGS.index(rungs[0]) + 1])
            frames.append((delays.name_of(rungs[0]), queue, envelope, delays.headers_for(queue, rungs)))
        else:
            frames.append((exchange, queue, envelope, {}))
        if twin:
            frames.append((exchange, twin, envelope, {_DUE: repr(message.due)} if delay else {}))
    if (wait := ladder.safe_from - monotonic()) > 0:
        return wait
    channel = Channel(broker)
    try:
        channel.tx_select()
        for exchange, name, envelope, more in frames:
            if len(header := properties.encode(envelope, more)) > broker.frame_size:
                raise MessageRefusedError(
                    f"The headers of message {envelope.message_id!r} take {len(header):,} bytes, and "
                    f"RabbitMQ allows {broker.frame_size:,}. Raise its frame_max, or handle it on the source."
                )
            channel.write_message(publish_method(exchange, name), header, envelope.body)
        channel.tx_commit()
    except PreconditionFailed as error:
        raise MessageRefusedError(
            f"RabbitMQ refused messages for queue {queue!r}: {reason_of(error)}. Check the queue's length "
            "limit and the broker's max_message_size."
        ) from None
    finally:
        if channel.error is None and broker.error is None:
            channel.close()
    return 0
