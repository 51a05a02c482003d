"""servicebus with its default settings, under `servicebus run`."""

import asyncio
import os
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from benchmarks.contenders import gun
from servicebus import Bus, Process, ProcessContext, ProcessData

RELEASE = "release"
"""A file of this name, beside the gun, ends a hang."""


@dataclass
class Start:
    order_id: str
    step: int = 1


@dataclass
class Advance:
    order_id: str
    step: int


@dataclass
class Count:
    order_id: str


@dataclass
class Remind:
    order_id: str
    at: float


@dataclass
class Reminder:
    at: float


@dataclass
class Dawdle:
    order_id: str
    seconds: float


@dataclass
class Hang:
    order_id: str


@dataclass
class Done:
    order_id: str
    late: float = 0


@dataclass
class OrderData(ProcessData):
    steps: int = 0


order = Process("Order", OrderData, correlate_by="order_id", history=os.environ.get("BENCH_HISTORY") != "off")


def take_step(step: int, data: OrderData, context: ProcessContext) -> None:
    data.steps += 1
    if step < gun.STEPS:
        context.send(Advance(data.correlation_id, step + 1))
    else:
        context.send(Done(data.correlation_id), to=gun.SINK)
    if data.steps == gun.STEPS:
        context.mark_complete()


@order.starts_with
async def start(message: Start, data: OrderData, context: ProcessContext) -> None:
    take_step(message.step, data, context)


@order.handles
async def advance(message: Advance, data: OrderData, context: ProcessContext) -> None:
    take_step(message.step, data, context)


@order.starts_with
async def count(message: Count, data: OrderData, context: ProcessContext) -> None:
    data.steps += 1
    context.send(Done(message.order_id), to=gun.SINK)


@order.starts_with
async def remind(message: Remind, data: OrderData, context: ProcessContext) -> None:
    context.request_timeout(Reminder(message.at), at=datetime.fromtimestamp(message.at, UTC))


@order.on_timeout
async def reminded(message: Reminder, data: OrderData, context: ProcessContext) -> None:
    data.steps += 1
    context.send(Done(data.correlation_id, time.time() - message.at), to=gun.SINK)


@order.starts_with
async def dawdle(message: Dawdle, data: OrderData, context: ProcessContext) -> None:
    await asyncio.sleep(message.seconds)


@order.starts_with
async def hang(message: Hang, data: OrderData, context: ProcessContext) -> None:
    while not Path(os.environ["BENCH_GUN"]).with_name(RELEASE).exists():
        await asyncio.sleep(0.25)
    data.steps += 1


bus = Bus(gun.QUEUE)
bus.include(order)


@bus.resource
@asynccontextmanager
async def starting_gun() -> AsyncIterator[None]:
    await gun.fired()
    yield
