"""One run of the demo. This process plays the customers, the slow bank and bad luck; workers play the shop.

No outcome depends on speed. An order whose bank answers has a deadline that no run reaches, and a late
payment is made only once its order is known to be cancelled.
"""

import asyncio
import os
import secrets
import signal
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from datetime import timedelta
from tempfile import TemporaryDirectory
from typing import Protocol, TypeVar
from urllib.parse import quote

from servicebus import Bus, ConsumeContext, Process, ProcessData
from servicebus.demo.audit import Audit, Books, audit
from servicebus.demo.cleanup import remove_queues, remove_sagas
from servicebus.demo.plan import PRICES, Bank, PlannedOrder, Repeat, morning_of, plan_orders
from servicebus.demo.shop import RUN_PREFIX, BankAnswered, Buy, Happened, Shop
from servicebus.hosting.channel import Settings
from servicebus.hosting.output import LogLevel
from servicebus.hosting.supervisor import State, Supervisor
from servicebus.pipeline.suspects import suspects_queue
from servicebus.ports.transport import IConnection

WORKERS = 3

_OPEN_ORDERS = 50
_SHORT_DEADLINE = timedelta(seconds=1)
_LONG_DEADLINE = timedelta(days=1)
_POLL_SECONDS = 0.05
# Longer than any lease that a killed worker can leave behind.
_PATIENCE_SECONDS = 120

Data = TypeVar("Data", bound=ProcessData)


class Watcher(Protocol):
    def note(self, text: str) -> None: ...

    def settled(self, orders: int) -> None: ...


@dataclass(frozen=True)
class Report:
    orders: int
    sent_twice: int
    workers_killed: int
    seconds: float
    audit: Audit


class _Stalled(Exception):
    """Waiting longer is pointless. The audit says what is missing."""


async def run_demo(orders: int, watcher: Watcher, *, transport: str | None, store: str | None) -> Report:
    """A transport or store that is not given is a temporary SQLite file."""
    run = RUN_PREFIX + secrets.token_hex(4)
    async with AsyncExitStack() as stack:
        folder = stack.enter_context(TemporaryDirectory(prefix="servicebus-demo-"))
        scratch = f"sqlite:///{quote(folder)}/demo.db"
        transport, store = (scratch if url is None else url for url in (transport, store))
        shop = Shop(run, transport=transport, store=store)
        settings = Settings(
            target=f"servicebus.demo.worker:{run}",
            workers=WORKERS,
            transport=transport,
            store=store,
            log_level=LogLevel.ERROR,
        )
        if isinstance(shop.bus.store, AbstractAsyncContextManager):
            await stack.enter_async_context(shop.bus.store)
        connection = await stack.enter_async_context(shop.bus.transport.connect())
        day = _Day(shop, plan_orders(orders), Supervisor(settings), connection, watcher)
        # Before the bus connects, since it may fail when it has declared only some of its queues.
        if transport != scratch:
            endpoints = [run, day.outside.name]
            queues = [*endpoints, *map(suspects_queue, endpoints), shop.error_queue]
            stack.push_async_callback(remove_queues, transport, queues)
        if store != scratch:
            stack.push_async_callback(remove_sagas, shop.bus)
        await stack.enter_async_context(shop.bus)
        await stack.enter_async_context(day.outside.consuming())
        watcher.note(f"{orders:,} orders, {WORKERS} worker processes.")
        return await day.run()


class _Day:
    def __init__(
        self,
        shop: Shop,
        plan: Sequence[PlannedOrder],
        supervisor: Supervisor,
        connection: IConnection,
        watcher: Watcher,
    ) -> None:
        self._shop = shop
        self._plan = {order.id: order for order in plan}
        self._supervisor = supervisor
        self._connection = connection
        self._watcher = watcher
        self._events: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
        self._settled: set[str] = set()
        self._sent: Counter[str] = Counter()
        self._killed = 0
        self._heard_at = time.monotonic()
        # It names a store, or it would look for pauses in the one that the environment names.
        self.outside = Bus(
            f"{shop.run}.outside",
            transport=shop.bus.transport,
            store="memory://",
            error_queue=shop.error_queue,
        )
        self.outside.handler(self._observe)

    async def run(self) -> Report:
        started = time.monotonic()
        async with self._workers():
            try:
                await self._trade()
            except _Stalled as reason:
                self._watcher.note(f"{reason} Stopping early.")
        # An event too many would come last.
        while await self._connection.depth(self.outside.name):
            await asyncio.sleep(_POLL_SECONDS)
        books = Books(
            orders=await self._find(self._shop.orders, self._plan),
            accounts=await self._find(self._shop.accounts, self._plan),
            shelves=await self._find(self._shop.shelves, PRICES),
            events=self._events,
            poisoned=await self._connection.depth(self._shop.error_queue),
        )
        return Report(
            orders=len(self._plan),
            sent_twice=self._sent.total() - len(self._sent),
            workers_killed=self._killed,
            seconds=round(time.monotonic() - started, 1),
            audit=audit(list(self._plan.values()), books),
        )

    @asynccontextmanager
    async def _workers(self) -> AsyncIterator[None]:
        self._supervising = asyncio.create_task(self._supervisor.run(), name="servicebus-demo-workers")
        try:
            yield
            self._supervisor.stop()
            await asyncio.shield(self._supervising)
        finally:
            self._supervisor.kill()
            await asyncio.wait([self._supervising])

    async def _trade(self) -> None:
        await self._until(lambda: all(worker.state is State.READY for worker in self._supervisor.workers()))
        orders = list(self._plan.values())
        morning = morning_of(len(orders))
        await self._place(orders[:morning])
        self._kill_a_worker()
        await self._place(orders[morning:])
        await self._until(lambda: not self._open_orders)
        # These copies find their orders finished, which must not start them again.
        await asyncio.gather(*(self._buy(order) for order in orders if order.repeat is Repeat.AFTERWARDS))
        while await self._connection.depth(self._shop.run):
            await self._pause()

    async def _place(self, orders: Sequence[PlannedOrder]) -> None:
        while orders:
            await self._until(lambda: self._open_orders < _OPEN_ORDERS)
            room = _OPEN_ORDERS - self._open_orders
            batch, orders = orders[:room], orders[room:]
            again = [order for order in batch if order.repeat is Repeat.AT_ONCE]
            await asyncio.gather(*map(self._buy, [*batch, *again]))

    @property
    def _open_orders(self) -> int:
        return len(self._sent) - len(self._settled)

    async def _buy(self, order: PlannedOrder) -> None:
        self._sent[order.id] += 1
        deadline = _LONG_DEADLINE if order.bank in (Bank.PAYS, Bank.DECLINES) else _SHORT_DEADLINE
        message = Buy(order.id, order.items, order.total, order.bank, deadline)
        await self._shop.bus.send(message, message_id=f"buy-{order.id}")

    def _kill_a_worker(self) -> None:
        pid = next(worker.pid for worker in self._supervisor.workers() if worker.pid)
        os.kill(pid, signal.SIGKILL)
        self._killed += 1
        self._watcher.note(f"kill -9 {pid}: a worker dies with {self._open_orders} orders open.")

    async def _observe(self, event: Happened, context: ConsumeContext) -> None:
        if event.run != self._shop.run:
            return
        order, seen = self._plan[event.order_id], self._events[event.order_id]
        if event.kind == "cancelled" and order.bank is Bank.PAYS_LATE:
            # If the event comes twice, this is sent twice under one id.
            context.send(BankAnswered(order.id), to=self._shop.run)
        seen[event.kind].add(context.message_id)
        self._heard_at = time.monotonic()
        if order.events <= seen.keys():
            self._settled.add(order.id)
            self._watcher.settled(len(self._settled))

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            await self._pause()

    async def _pause(self) -> None:
        if self._supervising.done():
            self._supervising.result()
        if await self._connection.depth(self._shop.error_queue):
            raise _Stalled("A message went to the poison queue.")
        if time.monotonic() - self._heard_at > _PATIENCE_SECONDS:
            raise _Stalled(f"Nothing has happened for {_PATIENCE_SECONDS} seconds.")
        await asyncio.sleep(_POLL_SECONDS)

    async def _find(self, process: Process[Data], keys: Collection[str]) -> dict[str, Data]:
        found = await asyncio.gather(
            *(self._shop.bus.find(process, key, include_completed=True) for key in keys)
        )
        return {data.correlation_id: data for data in found if data is not None}
