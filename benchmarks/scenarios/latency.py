"""One message at a time through an idle worker: from its send until its effect comes out of the sink."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Iterable
from statistics import median

from benchmarks.contenders import gun
from benchmarks.contenders.ours import Advance, Dawdle, Start
from benchmarks.report import Report, expect
from benchmarks.rig import Rig
from benchmarks.track import Track, new_keys

MESSAGES = 200
WARM_UP = 50
_GAP_SECONDS = 0.005
_ACKS_SECONDS = 1
"""The hand-written service stops at once, and would repeat what it has not yet acknowledged."""


async def run(rig: Rig, report: Report) -> None:
    times = defaultdict(list)
    for _ in rig.rounds:
        for name, contender in (("servicebus", "ours"), ("FastStream", "by_hand")):
            async with rig.track() as track, track.ready(contender) as running:
                running.fire()
                await median_of(track, starts(new_keys(WARM_UP)))
                keys = new_keys(rig.sized(MESSAGES))
                times["new saga", name].append(await median_of(track, starts(keys)))
                advances = (Advance(key, gun.STEPS) for key in keys)
                times["open saga", name].append(await median_of(track, advances))
                if contender == "ours":
                    await track.fill([Dawdle("slow", 1)] * 3)
                    times["beside a slow saga", name].append(await median_of(track, starts(new_keys(100))))
            async with rig.track() as track:
                median_time = await _after_another_worker(track, contender, rig.sized(MESSAGES))
                times["saved by another worker", name].append(median_time)
    took = {case: report.figure(f"Latency, {', '.join(case)}", runs, "ms") for case, runs in times.items()}
    for saga in ("new saga", "open saga", "saved by another worker"):
        ratio = took[saga, "servicebus"] / took[saga, "FastStream"]
        report.target(f"Latency against FastStream, {saga}", ratio, "at most", 1.25)
    ratio = took["beside a slow saga", "servicebus"] / took["new saga", "servicebus"]
    report.target("Latency beside a slow saga, against none", ratio, "at most", 1.25)


async def _after_another_worker(track: Track, contender: str, count: int) -> float:
    """One worker starts the sagas and stops. A second one, which has never seen them, is timed."""
    keys = new_keys(WARM_UP + count)
    async with track.ready(contender) as first:
        first.fire()
        await track.fill(starts(keys))
        await track.until_sunk(len(keys))
        await asyncio.sleep(_ACKS_SECONDS)
    expect("The started orders", sorted(done.order_id for done in await track.sunk()), sorted(keys))
    async with track.ready(contender) as second:
        second.fire()
        await median_of(track, (Advance(key, gun.STEPS) for key in keys[:WARM_UP]))
        return await median_of(track, (Advance(key, gun.STEPS) for key in keys[WARM_UP:]))


def starts(keys: list[str]) -> Iterable[Start]:
    return (Start(key, gun.STEPS) for key in keys)


async def median_of(track: Track, messages: Iterable[Start | Advance]) -> float:
    times = []
    async with track.sink() as arrived:
        for message in messages:
            began = time.perf_counter()
            await track.fill([message])
            done = await arrived.get()
            times.append((time.perf_counter() - began) * 1000)
            expect("The order that came out", done.order_id, message.order_id)
            await asyncio.sleep(_GAP_SECONDS)
    return median(times)
