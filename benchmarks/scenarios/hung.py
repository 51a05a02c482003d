"""The chain on one worker: first alone, and then beside a saga that hangs with a long backlog."""

import asyncio
import time

from benchmarks.contenders.ours import RELEASE, Hang, Start, bus
from benchmarks.report import Report, expect
from benchmarks.rig import Rig
from benchmarks.scenarios import chain
from benchmarks.track import Track, new_keys

BACKLOG = 20_000
_KEY = "hung"


async def run(rig: Rig, report: Report) -> None:
    backlog, sagas = rig.sized(BACKLOG), rig.sized(chain.SAGAS)
    alone, beside, waits, peaks = [], [], [], []
    for round in rig.rounds:
        async with rig.track() as track, track.ready("ours") as running, running.memory() as sizes:
            running.fire()
            await _chain(track, sagas // 4 + 1)  # A cold worker would flatter the ratio.
            alone.append(sagas / await _chain(track, sagas))
            began = time.perf_counter()
            await track.fill([Hang(_KEY)] * backlog)
            await _chain(track, 1)
            waits.append(time.perf_counter() - began)
            beside.append(sagas / await _chain(track, sagas))
            expect("The hung saga's count while it hangs", await chain.steps_of(track, [_KEY]), [None])
            await _expect_none_parked(track)
            (track.folder / RELEASE).touch()
            # The backlog comes back slowly, so only one round waits for it.
            if round == rig.rounds[-1]:
                report.figure("The backlog is applied after the hang in", [await _drain(track, backlog)], "s")
        peaks.append(max(sizes))
    report.figure("Chain before the saga hangs", alone, "sagas/s")
    report.figure(f"Chain beside a hung saga with {backlog:,} waiting", beside, "sagas/s")
    report.figure(f"The first saga behind those {backlog:,} ends after", waits, "s")
    report.figure("Worker's memory beside a hung saga", peaks, "MB")
    ratios = [after / before for before, after in zip(alone, beside, strict=True)]
    ratio = report.figure("Chain beside a hung saga against alone", ratios, "x")
    report.target("Chain beside a hung saga", ratio, "at least", 0.8)
    report.target("Worker's memory beside a hung saga", max(peaks), "at most", 200, " MB")


async def _chain(track: Track, sagas: int) -> float:
    """The seconds that a running worker takes for this many, from the first send."""
    keys, began = new_keys(sagas), time.perf_counter()
    await track.fill(map(Start, keys))
    ended, _ = (await track.until_sunk(sagas))[-1]
    await chain.check(track, keys)
    return ended - began


async def _drain(track: Track, backlog: int) -> float:
    began, count = time.perf_counter(), 0
    while count < backlog:
        await asyncio.sleep(0.5)
        await _expect_none_parked(track)
        count = (await chain.steps_of(track, [_KEY]))[0] or 0
    expect("The hung saga's count", count, backlog)
    return time.perf_counter() - began


async def _expect_none_parked(track: Track) -> None:
    expect("The poison queue's depth", await track.connection.depth(bus.error_queue), 0)
