"""The memory transport as a worker sees it over the network."""

import contextvars
from collections import Counter
from contextlib import asynccontextmanager
from functools import partial

from servicebus.errors import MessageRefusedError
from tests.simulation.loop import PROCESS, at_once


def input_of(envelope):
    return f"{envelope.type_name} {envelope.message_id}"


class Broker:
    """The server's side."""

    def __init__(self, world, transport):
        self.transport = transport
        self.accepted = Counter()
        self.full = set()
        """The queues that refuse what is sent to them."""
        self._world = world
        self._connected = transport.connect()
        self.connection = at_once(self._connected.__aenter__())

    def enqueue(self, queue, envelope, *, delay):
        if queue in self.full:
            self._world.ledger.note("refused by a full queue", envelope.message_id)
            raise MessageRefusedError(f"The queue {queue} is full.")
        return self.connection.send(queue, envelope, delay=delay)

    def accept(self, put, envelope):
        """Take a message, and perhaps a copy of it, now or much later."""
        world = self._world
        put(envelope).result()
        self.accepted[input_of(envelope)] += 1
        if (stamp := world.workload.stamp_of(envelope.body)) is not None:
            world.ledger.arrived(stamp)
        if world.chance(world.settings.duplicates):
            world.ledger.note("duplicate", envelope.message_id)
            world.loop.outside(world.random.choice([0, 0.2, 2, 20]) * world.random.random(), put, envelope)


class Transport:
    """One worker's side, and its only connection."""

    networked = True

    def __init__(self, world):
        self._world = world
        self._server = world.broker.connection

    @asynccontextmanager
    async def connect(self):
        yield self

    async def declare(self, queue, **options):
        await self._world.to_broker.call("declare", lambda: at_once(self._server.declare(queue, **options)))

    def send(self, queue, envelope, *, delay=None):
        return self._post(partial(self._world.broker.enqueue, queue, delay=delay), envelope)

    def publish(self, type_name, envelope):
        return self._post(partial(self._server.publish, type_name), envelope)

    @asynccontextmanager
    async def consume(self, queue, receive, *, prefetch):
        consumer = Consumer(self._world, queue, receive, prefetch)
        PROCESS.get().consumers.append(consumer)
        self._world.loop.outside(0, consumer.attach)
        try:
            yield consumer
        finally:
            consumer.stopped = True
            self._world.loop.outside(self._world.to_broker.latency(), consumer.drop)

    def _post(self, put, envelope):
        world = self._world
        if (stamp := world.workload.stamp_of(envelope.body)) is not None:
            world.ledger.leaving(stamp, envelope.message_id)
        return world.to_broker.call("send", partial(world.broker.accept, put, envelope))


class Consumer:
    active = True

    def __init__(self, world, queue, receive, prefetch):
        self.stopped = False
        self._world = world
        self._process = PROCESS.get()
        self._context = contextvars.copy_context()
        self._receive = receive
        self._open = partial(world.broker.connection.consume, queue, self._dispatch, prefetch=prefetch)
        self._session = None
        self._dealt = self._latest = 0

    async def stop(self):
        self.stopped = True

    async def failure(self):
        await self._world.loop.create_future()

    def attach(self):
        if self._session is not None or self.stopped or self._process.dead:
            return
        if self._process.frozen or self._world.to_broker.down:
            self._world.loop.outside(1, self.attach)
            return
        self._session = self._open()
        at_once(self._session.__aenter__())

    def drop(self):
        """The broker takes back all that this consumer holds, though its worker may carry on with it."""
        if (session := self._session) is not None:
            self._session = None
            at_once(session.__aexit__(None, None, None))
            self._world.loop.outside(0.2, self.attach)

    def _dispatch(self, delivery):
        world = self._world
        self._dealt += 1
        if delivery.redelivered:
            world.ledger.note("redelivery", delivery.envelope.message_id)
        # Half travel together, as one read from a socket brings several.
        delay = world.random.choice([world.settings.latency, world.to_broker.latency()])
        world.loop.call_later(delay, self._arrive, delivery, self._dealt, context=self._context)

    def _arrive(self, delivery, place):
        if place < self._latest:
            self._world.ledger.note("reordering")
        self._latest = max(self._latest, place)
        if not self.stopped:
            self._world.ledger.note("delivery", f"{delivery.envelope.message_id} to {self._process.name}")
            self._world.workload.delivered(delivery.envelope, self._process.registry)
            self._receive(Delivery(self._world, self, delivery))


class Delivery:
    def __init__(self, world, consumer, inner):
        self.envelope, self.redelivered, self.published = inner.envelope, inner.redelivered, inner.published
        self._world = world
        self._consumer = consumer
        self._inner = inner
        self._input = input_of(inner.envelope)
        self._copies = world.broker.accepted[self._input]

    @property
    def held(self):
        return self._inner.held

    def ack(self):
        world = self._world
        # As the port says, it does nothing once the broker has taken the delivery back.
        if self.held and world.broker.accepted[self._input] == self._copies:
            world.ledger.acknowledged(self._input, self.envelope.headers.get("HandledBy", ""))
        if self.held and world.chance(world.settings.lost_acks):
            world.ledger.note("lost ack", self.envelope.message_id)
            world.loop.outside(world.to_broker.latency(), self._consumer.drop)
        else:
            world.loop.outside(world.to_broker.latency(), self._inner.ack)
