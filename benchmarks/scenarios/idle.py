"""What a worker uses with nothing to do, after a burst of work."""

import asyncio
import time
from urllib.parse import urlsplit

import psutil

from benchmarks.contenders.ours import Start
from benchmarks.report import Report
from benchmarks.rig import Rig
from benchmarks.track import Track, new_keys

STACKS = {"RabbitMQ and MongoDB": "mongodb", "SQLite": "sqlite", "PostgreSQL alone": "postgresql alone"}
_BURST = 200
_SETTLE_SECONDS = 15
_IDLE_SECONDS = 20


async def run(rig: Rig, report: Report) -> None:
    for name, stack in STACKS.items():
        async with rig.track(stack) as track:
            share, connections = await _idle(track)
        report.figure(f"Idle worker on {name}", [share], "% of a core")
        report.target(f"Idle worker on {name}", share, "at most", 1, "%")
        if stack == "postgresql alone":
            report.target("Its connections, at their most", connections, "at most", 3, "")


async def _idle(track: Track) -> tuple[float, int]:
    async with track.ready("ours") as running:
        running.fire()
        await track.fill(map(Start, new_keys(_BURST)))
        await track.until_sunk(_BURST)
        await asyncio.sleep(_SETTLE_SECONDS)
        (worker,) = running.workers
        began, used, most = time.perf_counter(), sum(worker.cpu_times()[:2]), 0
        while time.perf_counter() < began + _IDLE_SECONDS:
            most = max(most, _connections(worker, urlsplit(track.store).port))
            await asyncio.sleep(0.25)
        return 100 * (sum(worker.cpu_times()[:2]) - used) / (time.perf_counter() - began), most


def _connections(worker: psutil.Process, port: int | None) -> int:
    return sum(bool(it.raddr) and it.raddr.port == port for it in worker.net_connections())
