"""Empty jobs on PostgreSQL. One process sends them all, in batches, and then handles them all."""

import asyncio
import gc
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import NamedTuple

import uvloop

from benchmarks.contenders import gun

BATCH = 500


class Queue(NamedTuple):
    send: Callable[[range], Awaitable[object]]
    drain: Callable[[], Awaitable[object]]
    """It returns once every job is handled and its library has recorded that."""


@dataclass
class Job:
    number: int


@asynccontextmanager
async def servicebus(url: str, handled: list[int], count: int) -> AsyncIterator[Queue]:
    from servicebus import Bus, ConsumeContext

    bus, done = Bus(gun.QUEUE, transport=url, concurrency=2 * BATCH), asyncio.Event()

    @bus.handler
    async def job(message: Job, context: ConsumeContext) -> None:
        handled.append(message.number)
        if len(handled) == count:
            done.set()

    async def drain() -> None:
        async with bus.consuming():
            await done.wait()

    async with bus:
        yield Queue(lambda numbers: asyncio.gather(*(bus.send(Job(it)) for it in numbers)), drain)


@asynccontextmanager
async def pgqueuer(url: str, handled: list[int], count: int) -> AsyncIterator[Queue]:
    import asyncpg
    from pgqueuer import AsyncpgDriver, Queries, QueueManager
    from pgqueuer.models import Job
    from pgqueuer.types import QueueExecutionMode

    connection = await asyncpg.connect(url)
    queries = Queries(AsyncpgDriver(connection))
    await queries.install()
    manager = QueueManager(queries)

    @manager.entrypoint("job")
    async def job(job: Job) -> None:
        handled.append(int(job.payload))

    def send(numbers: range) -> Awaitable[object]:
        return queries.enqueue(["job"] * len(numbers), [b"%d" % it for it in numbers], [0] * len(numbers))

    yield Queue(send, lambda: manager.run(batch_size=BATCH, mode=QueueExecutionMode.drain))
    await connection.close()


@asynccontextmanager
async def procrastinate(url: str, handled: list[int], count: int) -> AsyncIterator[Queue]:
    from procrastinate import App, PsycopgConnector

    app = App(connector=PsycopgConnector(conninfo=url, max_size=10))

    @app.task(name="job")
    async def job(number: int) -> None:
        handled.append(number)

    async with app.open_async():
        await app.schema_manager.apply_schema_async()
        yield Queue(
            lambda numbers: job.batch_defer_async(*({"number": it} for it in numbers)),
            lambda: app.run_worker_async(concurrency=30, wait=False, delete_jobs="always"),
        )


async def main() -> None:
    count, handled = int(os.environ["BENCH_JOBS"]), []
    library = {it.__name__: it for it in (servicebus, pgqueuer, procrastinate)}[os.environ["BENCH_LIBRARY"]]
    async with library(os.environ["SERVICEBUS_STORE"], handled, count) as queue:
        with await asyncio.to_thread(gun.wait) as line:
            began = time.perf_counter()
            for start in range(0, count, BATCH):
                await queue.send(range(start, min(start + BATCH, count)))
            sent = time.perf_counter()
            await queue.drain()
            ended = time.perf_counter()
            line.sendall(f"{sorted(handled) == list(range(count))} {sent - began} {ended - sent}\n".encode())


if __name__ == "__main__":
    gc.set_threshold(50_000)  # As under `servicebus run`.
    uvloop.run(main())
