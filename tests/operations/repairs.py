"""A service whose handler fails until a test mends it, and which counts its runs."""

import asyncio
from collections import Counter
from contextlib import asynccontextmanager
from dataclasses import dataclass
from datetime import timedelta
from decimal import Decimal

from servicebus import Bus, RetryPolicy, TerminalError
from servicebus.messages.envelope import Envelope
from tests.waiting import eventually


@dataclass
class Charge:
    order_id: str
    amount: Decimal = Decimal(1)
    note: str | None = None


class Payments:
    def __init__(self, transport, store):
        self._urls = {"transport": transport, "store": store}
        self.error = TerminalError("no funds")
        self.errors = {}
        """By order, it stands over `error`."""
        self.runs = Counter()
        self.charged = []

    def bus(self):
        """Each worker and tool has a bus of its own, as it would in its own process."""
        bus = Bus("payments", retry=RetryPolicy(attempts=2, first_delay=timedelta(minutes=5)), **self._urls)

        @bus.handler
        async def charge(message: Charge, context):
            self.runs[message.order_id] += 1
            if error := self.errors.get(message.order_id, self.error):
                raise type(error)(*error.args)
            self.charged.append(message)

        return bus

    @asynccontextmanager
    async def running(self):
        bus = self.bus()
        async with bus.consuming(), bus.transport.connect() as self.connection:
            yield self

    async def park(self, *orders, **headers):
        """Each message has its order for an id."""
        depth = await self.connection.depth("errors") + len(orders)
        envelopes = (
            Envelope(b'{"order_id": "%s"}' % it.encode(), {"MessageId": it, "TypeName": "Charge", **headers})
            for it in orders
        )
        await asyncio.gather(*(self.connection.send("payments", it) for it in envelopes))

        async def parked():
            return await self.connection.depth("errors") >= depth

        await eventually(parked)
