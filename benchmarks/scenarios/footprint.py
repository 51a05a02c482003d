"""A worker's memory under a backlog."""

from benchmarks.contenders import gun
from benchmarks.contenders.ours import Start
from benchmarks.report import Report, expect
from benchmarks.rig import Rig
from benchmarks.track import Track, new_keys

BACKLOGS = (20_000, 200_000)


async def run(rig: Rig, report: Report) -> None:
    peaks = []
    for backlog in map(rig.sized, BACKLOGS):
        async with rig.track() as track:
            peak = await _peak_memory(track, backlog)
        peaks.append(report.figure(f"Worker's memory, backlog of {backlog:,}", [peak], "MB"))
    report.target("Worker's memory", max(peaks), "at most", 120, " MB")
    report.target("Memory with ten times the backlog", peaks[1] / peaks[0], "at most", 1.25)


async def _peak_memory(track: Track, backlog: int) -> float:
    await track.fill(Start(key, gun.STEPS) for key in new_keys(backlog))
    async with track.ready("ours") as running, running.memory() as sizes:
        running.fire()
        await track.until_sunk(backlog)
    expect("The sink's depth", await track.connection.depth(gun.SINK), backlog)
    return max(sizes)
