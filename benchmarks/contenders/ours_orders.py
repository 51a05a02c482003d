"""servicebus with a saga that asks another service about each line of an order, and counts the replies."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from benchmarks.contenders import gun
from benchmarks.contenders.ours import Done, Start
from benchmarks.contenders.ours_stock import STOCK, Reserve, Reserved
from servicebus import Bus, Process, ProcessContext, ProcessData

LINES = 10
RUNS = "runs"
"""As it stops, each worker adds a line to a file of this name, beside the gun: its runs for replies."""

_runs = 0


@dataclass
class OrderData(ProcessData):
    steps: int = 0


order = Process("Order", OrderData, correlate_by="order_id")


@order.starts_with
async def start(message: Start, data: OrderData, context: ProcessContext) -> None:
    for line in range(LINES):
        context.send(Reserve(line), to=STOCK)


@order.on_reply
async def reserved(message: Reserved, data: OrderData, context: ProcessContext) -> None:
    global _runs
    _runs += 1
    data.steps += 1
    if data.steps == LINES:
        context.send(Done(data.correlation_id), to=gun.SINK)
        context.mark_complete()


bus = Bus(gun.QUEUE)
bus.include(order)


@bus.resource
@asynccontextmanager
async def counted() -> AsyncIterator[None]:
    await gun.fired()
    try:
        yield
    finally:
        with Path(os.environ["BENCH_GUN"]).with_name(RUNS).open("a") as runs:
            print(_runs, file=runs)
