"""One run: its queues and database, the contender's processes, and the clock."""

import asyncio
import os
import sys
import time
import uuid
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

import psutil

from benchmarks.contenders import gun
from benchmarks.contenders.ours import Done
from benchmarks.report import WrongResult
from servicebus.messages.codec import message_codec
from servicebus.messages.envelope import Envelope
from servicebus.messages.outgoing import Outgoing
from servicebus.ports.transport import IConnection, IDelivery

_ROOT = Path(__file__).parents[1]
_LONGEST_RUN_SECONDS = 900
_POLL_SECONDS = 0.025


@dataclass
class Contender:
    workers: list[psutil.Process] = field(default_factory=list)
    lines: list[tuple[asyncio.StreamReader, asyncio.StreamWriter]] = field(default_factory=list)

    def fire(self) -> float:
        for _, writer in self.lines:
            writer.write(b"!")
        return time.perf_counter()

    def cpu(self) -> float:
        """The seconds that its workers have used so far."""
        return sum(sum(worker.cpu_times()[:2]) for worker in self.workers)

    @asynccontextmanager
    async def memory(self) -> AsyncIterator[list[float]]:
        """The only worker's resident size in MB, ten times a second while the block lasts."""
        (worker,) = self.workers
        sizes = []

        async def watch() -> None:
            while True:
                sizes.append(worker.memory_info().rss / 1e6)
                await asyncio.sleep(0.1)

        watching = asyncio.create_task(watch())
        try:
            yield sizes
        finally:
            watching.cancel()


@dataclass
class Track:
    folder: Path
    transport: str
    store: str
    connection: IConnection

    async def fill(self, messages: Iterable[object]) -> None:
        envelopes = map(_envelope, messages)
        while batch := list(islice(envelopes, 1000)):
            await asyncio.gather(*(self.connection.send(gun.QUEUE, envelope) for envelope in batch))

    @asynccontextmanager
    async def ready(self, module: str, *, workers: int = 1, **settings: str) -> AsyncIterator[Contender]:
        """The contender, started and waiting for the gun."""
        contender, all_ready = Contender(), asyncio.Event()

        async def arrive(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            contender.workers.append(psutil.Process(int(await reader.readline())))
            contender.lines.append((reader, writer))
            if len(contender.lines) == workers:
                all_ready.set()

        module = f"benchmarks.contenders.{module}"
        command = ["-m", module]
        if ".ours" in module:
            command = ["-m", "servicebus", "run", f"{module}:bus", "--workers", str(workers)]
        environment = {
            **os.environ,
            **settings,
            "SERVICEBUS_TRANSPORT": self.transport,
            "SERVICEBUS_STORE": self.store,
            "BENCH_GUN": str(self.folder / "gun"),
        }
        log = self.folder / "contender.log"
        with log.open("ab") as output:
            server = await asyncio.start_unix_server(arrive, self.folder / "gun")
            process = await asyncio.create_subprocess_exec(
                sys.executable, *command, cwd=_ROOT, env=environment, stdout=output, stderr=output
            )
        try:
            async with asyncio.timeout(60 + 15 * workers):
                await all_ready.wait()
            async with asyncio.timeout(_LONGEST_RUN_SECONDS):
                yield contender
        except TimeoutError:
            raise WrongResult(f"{module} did not finish. It wrote:\n{log.read_text()[-3000:]}") from None
        finally:
            server.close()
            for _, writer in contender.lines:
                writer.close()
            if process.returncode is None:
                process.terminate()
            await process.wait()

    async def until_sunk(self, count: int) -> list[tuple[float, int]]:
        """Wait until the sink holds this many messages. Gives the time and the depth at each look."""
        looks = []
        while True:
            depth = await self.connection.depth(gun.SINK)
            looks.append((time.perf_counter(), depth))
            if depth >= count:
                return looks
            await asyncio.sleep(_POLL_SECONDS)

    @asynccontextmanager
    async def sink(self) -> AsyncIterator[asyncio.Queue[Done]]:
        """The sink's messages, as they arrive."""
        arrived: asyncio.Queue[Done] = asyncio.Queue()

        def receive(delivery: IDelivery) -> None:
            arrived.put_nowait(message_codec(Done).decode(delivery.envelope.body))
            delivery.ack()

        async with self.connection.consume(gun.SINK, receive, prefetch=1000):
            yield arrived

    async def sunk(self) -> list[Done]:
        """All that the sink holds."""
        depth = await self.connection.depth(gun.SINK)
        async with self.sink() as arrived:
            return [await arrived.get() for _ in range(depth)]


def new_keys(count: int) -> list[str]:
    # Random, as real ones are, so that they fall all over an index.
    return [uuid.uuid4().hex for _ in range(count)]


def _envelope(message: object) -> Envelope:
    return Outgoing(
        id=str(uuid.uuid4()),
        type=type(message).__name__,
        body=message_codec(type(message)).encode(message),
        source="bench",
        created_at=int(time.time() * 1000),
        to=gun.QUEUE,
    ).envelope()
