"""What it costs when the replies to one saga reach many workers at once, in virtual time."""

import asyncio
import itertools
import random
from dataclasses import dataclass
from statistics import median
from unittest.mock import Mock

import pytest

from servicebus import Bus, Process, ProcessData
from servicebus.engine.lanes import Lane
from servicebus.pipeline.outages import Outages
from servicebus.stores import InMemorySagaStore
from servicebus.transports import InMemoryTransport
from tests.field.site import consuming
from tests.simulation.loop import VirtualLoop

LINES = 10
TRIP = 0.002


@dataclass
class Place:
    key: str


@dataclass
class Reserve:
    pass


@dataclass
class Reserved:
    pass


@dataclass
class Order(ProcessData):
    replies: int = 0


class DistantStore(InMemorySagaStore):
    def __init__(self):
        super().__init__()
        self.random = random.Random(1)
        self.loaded_at = []

    async def find_by_correlation_id(self, *arguments):
        self.loaded_at.append(asyncio.get_running_loop().time())
        return await self._trip(super().find_by_correlation_id, arguments)

    async def update(self, *arguments):
        return await self._trip(super().update, arguments)

    async def _trip(self, call, arguments):
        await asyncio.sleep(self.random.uniform(0, TRIP))
        try:
            return await call(*arguments)
        finally:
            await asyncio.sleep(self.random.uniform(0, TRIP))


class Shop:
    def __init__(self, loop, workers):
        self.loop, self.runs, self.ended = loop, 0, asyncio.Queue()
        self.store = DistantStore()
        options = {"transport": InMemoryTransport(clock=loop), "store": self.store, "clock": loop}
        self.stock = Bus("stock", **options)
        self.workers = [Bus("orders", **options) for _ in range(workers)]
        order = Process("Order", Order, correlate_by="key")

        @self.stock.handler
        async def reserve(message: Reserve, context):
            context.reply(Reserved())

        @order.starts_with
        async def place(message: Place, data, context):
            for _ in range(LINES):
                context.send(Reserve(), to="stock")

        @order.on_reply
        async def reserved(message: Reserved, data, context):
            self.runs += 1
            data.replies += 1
            if data.replies == LINES:
                context.send(Place(data.correlation_id), to="stock")
                context.mark_complete()

        @self.stock.handler
        async def ended(message: Place, context):
            self.ended.put_nowait(message.key)

        for bus in self.workers:
            bus.include(order)

    async def orders(self, name, count):
        """Place them one by one. Gives the handler's runs for each reply, and an order's usual time."""
        self.runs, times = 0, []
        for key in (f"{name}-{number}" for number in range(count)):
            began = self.loop.time()
            await self.stock.send(Place(key), to="orders")
            while await self.ended.get() != key:
                pass
            times.append(self.loop.time() - began)
        return self.runs / (count * LINES), median(times)


@pytest.fixture(autouse=True)
def _same_luck_every_time(monkeypatch):
    seeds, seed = itertools.count(), random.Random.seed
    monkeypatch.setattr(random.Random, "seed", lambda self, given=None: seed(self, given or next(seeds)))


def in_virtual_time(story, workers):
    with VirtualLoop() as loop:
        task = loop.create_task(story(Shop(loop, workers)))
        try:
            while not task.done() and loop.time() < 600:
                loop.run_for(1)
            return task.result()
        finally:
            loop.unwind()


async def steady_trade(shop):
    async with consuming(shop.stock, *shop.workers):
        await shop.orders("early", 40)
        return await shop.orders("late", 60)


def test_eight_workers_seldom_run_a_handler_for_nothing():
    runs, seconds = in_virtual_time(steady_trade, workers=8)

    assert runs < 1.5  # With no spacing it is over 2.
    assert seconds < 25 * (2 * TRIP)  # A load and a save take this on average, and there are eight to make.


def test_replies_that_have_paused_load_their_sagas_together():
    async def rush(shop):
        async with consuming(shop.stock, *shop.workers):
            await shop.orders("early", 20)
            shop.store.loaded_at.clear()
            await asyncio.gather(*(shop.stock.send(Place(f"rush-{n}"), to="orders") for n in range(100)))
            for _ in range(100):
                await shop.ended.get()
            return shop.store.loaded_at

    loaded_at = in_virtual_time(rush, workers=8)

    # A real store gives the loads of one moment one round trip.
    assert len({round(moment, 5) for moment in loaded_at}) < len(loaded_at) / 4


def test_a_worker_whose_rivals_have_gone_stops_waiting():
    async def rivals_leave(shop):
        async with consuming(shop.stock, shop.workers[0]):
            before = await shop.orders("before", 10)
            async with consuming(*shop.workers[1:]):
                await shop.orders("crowded", 30)
            await shop.orders("calming", 80)
            return before, await shop.orders("after", 10)

    for runs, seconds in in_virtual_time(rivals_leave, workers=4):
        assert runs == 1
        assert seconds < 6 * TRIP  # This is the most that two loads and a save can take.


def test_a_reply_long_after_the_last_race_does_not_wait():
    async def a_quiet_minute(shop):
        async with consuming(shop.stock, shop.workers[0]):
            async with consuming(*shop.workers[1:]):
                await shop.orders("crowded", 30)
            await shop.loop.sleep(60)
            return await shop.orders("after", 5)

    runs, seconds = in_virtual_time(a_quiet_minute, workers=8)

    assert runs == 1
    assert seconds < 6 * TRIP


def test_the_pause_before_a_reply_does_not_count_towards_calling_its_saga_stuck():
    lane = Lane("orders.Order", True, key="a", storage=None, outages=Mock(Outages, ongoing=False))
    for _ in range(100):
        lane.review()
    assert (lane.stuck, lane.idle) == (False, 0)

    lane.tried = True
    for _ in range(100):
        lane.review()
    assert lane.stuck
