"""Four workers scatter, answer and gather: a small scatter, and then one that is ten times as large."""

import time

from benchmarks.contenders.ours_scatter import Upload, bus
from benchmarks.report import Report, expect
from benchmarks.rig import Rig
from benchmarks.track import Contender, Track, new_keys

SMALL = 1000
WORKERS = 4


async def run(rig: Rig, report: Report) -> None:
    small = rig.sized(SMALL)
    for stack, store in (("RabbitMQ+MongoDB", "mongodb"), ("PostgreSQL", "postgresql alone")):
        runs: dict[int, list[tuple[float, float]]] = {small: [], 10 * small: []}
        async with rig.track(store) as track, track.ready("ours_scatter", workers=WORKERS) as running:
            running.fire()
            await _scatter(track, running, 2 * small)  # Cold workers would flatter the ratio.
            for _ in rig.rounds:
                for count, costs in runs.items():
                    costs.append(await _scatter(track, running, count))
        for place, what in enumerate(("time", "workers' CPU")):
            few, many = (
                report.figure(
                    f"Scatter of {count:,}, {stack}, {what}", [it[place] for it in costs], "µs a reply"
                )
                for count, costs in runs.items()
            )
            report.target(f"Large scatter against small, {stack}, {what}", many / few, "at most", 1.5)


async def _scatter(track: Track, running: Contender, count: int) -> tuple[float, float]:
    """The microseconds for each reply, from the first send to the gather: by the clock, and of CPU."""
    [key], began, used = new_keys(1), time.perf_counter(), running.cpu()
    await track.fill([Upload(key, count)])
    ended, _ = (await track.until_sunk(1))[-1]
    used = running.cpu() - used
    expect("The gathered scatter", [done.order_id for done in await track.sunk()], [key])
    expect("The poison queue's depth", await track.connection.depth(bus.error_queue), 0)
    return (ended - began) / count * 1e6, used / count * 1e6
