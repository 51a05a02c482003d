"""Workers on one store and one clock, which start and stop when a test says so."""

import asyncio
import json
from contextlib import AsyncExitStack, asynccontextmanager
from datetime import UTC, datetime, timedelta

from servicebus import Bus
from servicebus.bus import view_of
from servicebus.pipeline.poison import PoisonedMessage
from servicebus.stores import InMemorySagaStore
from servicebus.testing.virtual_time import VirtualClock
from servicebus.transports import InMemoryTransport

START = datetime(2030, 1, 1, tzinfo=UTC)
SECOND, MINUTE, HOUR, DAY = (timedelta(seconds=n) for n in (1, 60, 3600, 86_400))


class Fleet:
    def __init__(self, store):
        self.store = store
        self.clock = VirtualClock(START)
        self.transport = InMemoryTransport(clock=self.clock)
        self.running = {}

    def bus(self, **options):
        return Bus("app", **{"transport": self.transport, "store": self.store, "clock": self.clock} | options)

    async def start(self, *buses):
        for bus in buses:
            stack = AsyncExitStack()
            self.running[bus] = stack, await stack.enter_async_context(view_of(bus).working_without_jobs())
        await self.settle()

    async def stop(self, *buses):
        for bus in buses:
            await self.running.pop(bus)[0].aclose()

    async def advance(self, by, times=1):
        for _ in range(times):
            self.clock.time += by
            await self.settle()

    async def settle(self):
        """All workers do their jobs at once, until two rounds in a row have found no work."""
        quiet = 0
        while quiet < 2:
            self.transport.release_due()
            quiet = 0 if any(await asyncio.gather(*map(self._round, self.running))) else quiet + 1

    async def _round(self, bus):
        worker, busy = self.running[bus][1], False
        for job in worker.jobs:
            await job.work()
            busy |= worker.busy
            await worker.finish()
        return busy or self.transport.busy()

    def sent(self):
        """The bodies in the queue `out`, repeats included."""
        return [json.loads(it.body) for it in self.transport.peek("out")]

    def times(self):
        return [datetime.fromisoformat(body["At"]) - START for body in self.sent()]

    def poisoned(self):
        return [PoisonedMessage(it) for it in self.transport.peek("errors")]


@asynccontextmanager
async def open_fleet(store=None):
    fleet = Fleet(InMemorySagaStore() if store is None else store)
    async with fleet.transport.connect() as fleet.connection:
        await fleet.connection.declare("out")
        try:
            yield fleet
        finally:
            await fleet.stop(*reversed(fleet.running))
