"""An endpoint that can get into each kind of trouble that the overview shows."""

import asyncio
from dataclasses import dataclass
from datetime import timedelta

from servicebus import Bus, Limit, Process, ProcessData, RetryPolicy
from servicebus.endpoint import assembly, heartbeat, watchdog
from servicebus.errors import TerminalError
from servicebus.pipeline import lines

HOUR = timedelta(hours=1)


@dataclass
class Step:
    key: str
    then: str = ""


@dataclass
class Remind:
    pass


@dataclass
class Mail:
    tenant: str = "acme"
    fails: bool = False


@dataclass
class Tick:
    pass


@dataclass
class Order(ProcessData):
    steps: int = 0


def hurry(monkeypatch):
    monkeypatch.setattr(heartbeat, "BEAT_SECONDS", 0.05)
    monkeypatch.setattr(assembly, "ROUND_SECONDS", 0.1)
    monkeypatch.setattr(watchdog, "STALLED_AFTER", 4 * lines.REVIEW_SECONDS)


class Shop:
    def __init__(self, transport, store, **options):
        retry = RetryPolicy(first_delay=HOUR, max_delay=HOUR)
        self.bus = bus = Bus("shop", transport=transport, store=store, retry=retry, **options)
        self.orders = orders = Process("Order", Order, correlate_by="key")
        self.unhung, self.ticks = asyncio.Event(), []

        @orders.starts_with
        async def step(message: Step, order: Order, context):
            order.steps += 1
            match message.then:
                case "park":
                    raise TerminalError("<b>No</b> stock at amqp://app:hunter2@depot")
                case "fail":
                    raise ValueError("The depot is busy")
                case "hang":
                    await self.unhung.wait()
                case "remind":
                    context.request_timeout(Remind(), after=HOUR)

        @orders.on_timeout
        async def remind(message: Remind, order: Order, context):
            pass

        @bus.handler(limit=Limit("post", rate=1, per=HOUR, key=lambda it: it.tenant, trip_after=1))
        async def mail(message: Mail, context):
            if message.fails:
                raise ConnectionError("The post is on strike")

        @bus.handler
        async def tick(message: Tick, context):
            self.ticks.append(message)

        bus.include(orders)
        bus.schedule("new/year", Tick(), cron="0 0 29 2 *", timezone="UTC")

    async def start(self, key, then=""):
        """Start an order, and then send it a message that has this fate."""
        await self.bus.send(Step(key))
        await self.bus.wait(self.orders, key, until=lambda _: True)
        if then:
            await self.bus.send(Step(key, then))
