"""Three workers, and a long backlog under a limit of 20 a second. Each stack is run once."""

import asyncio
import time
from bisect import bisect_left
from statistics import median

from benchmarks.contenders import gun
from benchmarks.contenders.ours import Done
from benchmarks.contenders.ours_limit import Charge, Ping, bus
from benchmarks.report import Report, expect
from benchmarks.rig import Rig
from benchmarks.track import Track

BACKLOG = 50_000
WORKERS = 3
SECONDS = 20
PINGS = 300


async def run(rig: Rig, report: Report) -> None:
    backlog = rig.sized(BACKLOG)
    for stack, store in (("RabbitMQ+MongoDB", "mongodb"), ("PostgreSQL", "postgresql alone")):
        async with (
            rig.track(store) as track,
            track.ready("ours_limit", workers=WORKERS) as running,
            track.sink() as arrived,
        ):
            running.fire()
            calls: list[Done] = []
            usual = await _latency(track, arrived, calls)
            began = time.perf_counter()
            await track.fill(map(Charge, range(backlog)))
            while await track.connection.depth(gun.QUEUE):
                await asyncio.sleep(0.1)
            report.figure(
                f"{backlog:,} are sent and set aside in, {stack}", [time.perf_counter() - began], "s"
            )
            set_aside = time.time()
            await asyncio.sleep(2)
            before = [sum(worker.cpu_times()[:2]) for worker in running.workers]
            await asyncio.sleep(SECONDS)
            used = [
                sum(worker.cpu_times()[:2]) - was for worker, was in zip(running.workers, before, strict=True)
            ]
            beside = await _latency(track, arrived, calls)
            expect("The poison queue's depth", await track.connection.depth(bus.error_queue), 0)
        expect("The calls that were made twice", len(calls) - len({it.order_id for it in calls}), 0)
        times = sorted(it.late for it in calls)
        busiest = max(bisect_left(times, at + 1) - place for place, at in enumerate(times))
        early = bisect_left(times, set_aside)
        report.figure(
            f"Calls while they are set aside, {stack}", [early / (set_aside - times[0])], "a second"
        )
        report.figure(f"Another handler's latency, {stack}, usual", [usual], "ms")
        report.figure(f"Another handler's latency, {stack}, beside the backlog", [beside], "ms")
        report.target(f"Calls in the busiest second, {stack}", busiest, "at most", 22, "")
        report.target(
            f"Calls a second after that, {stack}",
            (len(times) - early) / (times[-1] - set_aside),
            "at least",
            18,
            "",
        )
        report.target(f"Another handler's latency, {stack}", beside / usual, "at most", 2)
        report.target(f"The busiest worker's core, {stack}", max(used) / SECONDS * 100, "at most", 10, "%")


async def _latency(track: Track, arrived: asyncio.Queue[Done], calls: list[Done]) -> float:
    """The median milliseconds of a ping. The calls that arrive meanwhile are added to `calls`."""
    times = []
    while not arrived.empty():
        calls.append(arrived.get_nowait())
    for _ in range(PINGS):
        began = time.perf_counter()
        await track.fill([Ping()])
        while (done := await arrived.get()).order_id != "ping":
            calls.append(done)
        times.append(time.perf_counter() - began)
    return median(times) * 1000
