"""A provider that notes each call, and buses that call it under a limit."""

import asyncio
from collections import Counter
from dataclasses import dataclass

from servicebus import Bus, Postpone, TerminalError


@dataclass
class Call:
    number: int
    tenant: str = "acme"


@dataclass
class Other:
    number: int = 0


class Provider:
    def __init__(self):
        self.calls, self.done, self.others = [], [], []
        """The first has (time, message, attempt) for each."""
        self.down, self.bad, self.refused, self.postponed = False, (), (), {}
        self.gate = None
        self.running = self.most_running = 0

    async def call(self, message: Call, context):
        self.calls.append((context.now, message, context.attempt))
        self.running += 1
        self.most_running = max(self.most_running, self.running)
        try:
            await (asyncio.sleep(0) if self.gate is None else self.gate.wait())
        finally:
            self.running -= 1
        if self.down is True or self.down == message.tenant:
            raise ConnectionError("The provider is down.")
        if message.number in self.bad:
            raise ValueError("It is a bad one.")
        if message.number in self.refused:
            raise TerminalError("It is refused.")
        if after := self.postponed.get(message.number):
            raise Postpone(after)
        self.done.append(message.number)

    async def other(self, message: Other, context):
        self.others.append(message.number)

    def on(self, bus=None, **options):
        bus = bus or Bus("billing")
        bus.handler(self.call, **options)
        bus.handler(self.other)
        return bus

    def seconds(self, start, tenant=None):
        return [(at - start).total_seconds() for at, it, _ in self.calls if tenant in (None, it.tenant)]

    def calls_of_each(self):
        return Counter(message.number for _, message, _ in self.calls)


async def send_all(bus, messages):
    await asyncio.gather(*map(bus.send, messages))
