"""Two services. Each saga of one sends ten requests to the other, and workers race to save the replies."""

import time
from collections import defaultdict

from benchmarks.contenders.ours import Start
from benchmarks.contenders.ours_orders import LINES, RUNS, bus
from benchmarks.report import Report, expect
from benchmarks.rig import Rig
from benchmarks.scenarios import chain
from benchmarks.track import Track, new_keys

WORKERS = (1, 2, 4, 8)
LOADS = {"backlog": (2000, 2000), "trickle": (600, 100)}
"""For each load: the orders in all, and those that are open at a time. A trickle leaves little to batch."""
_MESSAGES = 1 + 2 * LINES
_FIGURES = (("workers' CPU", "µs a message"), ("handler runs", "a reply"), ("rate", "sagas/s"))


async def run(rig: Rig, report: Report) -> None:
    for load, (sagas, open_at_once) in LOADS.items():
        results = defaultdict(list)
        for _ in rig.rounds:
            for workers in WORKERS:
                async with rig.track() as track:
                    results[workers].append(await race(track, workers, rig.sized(sagas), open_at_once))
        _report(report, f"Ten replies in a {load}", results)


def _report(report: Report, name: str, results: dict[int, list[tuple[float, float, float]]]) -> None:
    cpu, runs, _ = (
        {
            workers: report.figure(f"{name}, {workers} at work, {what}", [it[place] for it in its], unit)
            for workers, its in results.items()
        }
        for place, (what, unit) in enumerate(_FIGURES)
    )
    few, many = min(WORKERS), max(WORKERS)
    report.target(f"{name}: CPU on {many} workers against {few}", cpu[many] / cpu[few], "at most", 2)
    report.target(f"{name}: handler runs on {many} workers", runs[many], "at most", 1.44)


async def race(track: Track, workers: int, sagas: int, open_at_once: int) -> tuple[float, float, float]:
    """Each service has so many workers. Gives what `_FIGURES` lists."""
    keys = new_keys(sagas)
    async with (
        track.ready("ours_stock", workers=workers) as stock,
        track.ready("ours_orders", workers=workers) as orders,
    ):
        stock.fire()
        began, used = orders.fire(), stock.cpu() + orders.cpu()
        ended = await _order(track, keys, open_at_once)
        used, seconds = stock.cpu() + orders.cpu() - used, time.perf_counter() - began
    expect("The sink's orders", ended, set(keys))
    expect("The replies that the sagas counted", set(await chain.steps_of(track, keys)), {LINES})
    expect("The poison queue's depth", await track.connection.depth(bus.error_queue), 0)
    runs = [int(line) for line in (track.folder / RUNS).read_text().split()]
    expect("The workers that gave their count", len(runs), workers)
    return used / (sagas * _MESSAGES) * 1e6, sum(runs) / (sagas * LINES), sagas / seconds


async def _order(track: Track, keys: list[str], open_at_once: int) -> set[str]:
    """Start a new order for each that ends, and give those that ended. An end may be sent more than once."""
    ended: set[str] = set()
    async with track.sink() as arrived:
        await track.fill(map(Start, keys[:open_at_once]))
        while len(ended) < len(keys):
            sent = open_at_once + len(ended)
            ended.add((await arrived.get()).order_id)
            ended.update(arrived.get_nowait().order_id for _ in range(arrived.qsize()))
            await track.fill(map(Start, keys[sent : open_at_once + len(ended)]))
    return ended
