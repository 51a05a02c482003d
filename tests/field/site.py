"""A broker and a store, buses on them, and a view of their queues."""

import json
from contextlib import AsyncExitStack, asynccontextmanager
from datetime import UTC, datetime, timedelta

from servicebus import Bus, RetryPolicy
from servicebus.messages.envelope import Envelope
from servicebus.pipeline.poison import PoisonedMessage
from servicebus.ports.clock import SystemClock
from servicebus.transports import transport_from_url
from tests.waiting import eventually


def quickly(attempts=10):
    return RetryPolicy(attempts=attempts, first_delay=timedelta(milliseconds=50), factor=1)


class ClockAhead(SystemClock):
    def __init__(self, by):
        self.by = by

    def now(self):
        return datetime.now(UTC) + self.by


class Site:
    def __init__(self, transport, store, connection):
        self.transport = transport
        self.store = store
        self.connection = connection

    def bus(self, *processes, name="counting", **options):
        defaults = {"transport": self.transport, "store": self.store, "retry": quickly()}
        bus = Bus(name, **defaults | options)
        bus.include(*processes)
        return bus

    async def send_raw(self, type_name, body, headers=None, *, to="counting", **properties):
        await self.connection.send(
            to, Envelope(body, {"TypeName": type_name, **(headers or {})}, **properties)
        )

    async def messages(self, queue):
        async with self.connection.browse(queue) as deliveries:
            return [delivery.envelope async for delivery in deliveries]

    async def holds(self, queue, count):
        async def enough():
            return await self.connection.depth(queue) >= count

        await eventually(enough)

    async def drained(self, queue="counting"):
        async def empty():
            return await self.connection.depth(queue) == 0

        await eventually(empty)

    async def events(self, at_least=0):
        """The bodies of the `Counted` events, by id. Repeats under one id must agree."""
        events = {}

        # The queue's depth would count a repeat as another event.
        async def enough():
            for envelope in await self.messages("events"):
                body = json.loads(envelope.body)
                assert events.setdefault(envelope.message_id, body) == body
            return len(events) >= at_least

        await eventually(enough)
        return events

    async def counts(self, at_least=0):
        return sorted(event["Count"] for event in (await self.events(at_least)).values())

    async def poisoned(self, at_least=0):
        await self.holds("errors", at_least)
        return [PoisonedMessage(envelope) for envelope in await self.messages("errors")]


@asynccontextmanager
async def open_site(transport, store):
    opened = transport_from_url(transport) if isinstance(transport, str) else transport
    async with opened.connect() as connection:
        await connection.declare("events", subscriptions=["Counted"], error_queue="errors")
        yield Site(transport, store, connection)


@asynccontextmanager
async def consuming(*buses):
    async with AsyncExitStack() as stack:
        for bus in buses:
            await stack.enter_async_context(bus.consuming())
        yield


async def saga(bus, process, key, condition=lambda data: True):
    """The saga's data, once it meets the condition."""

    async def reached():
        data = await bus.find(process, key, include_completed=True)
        return data if data and condition(data) else None

    return await eventually(reached)
