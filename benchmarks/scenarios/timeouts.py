"""How late timeouts are on an idle worker, and what a flood of them does to new messages."""

import asyncio
import random
import time

from pymongo import MongoClient

from benchmarks.contenders import gun
from benchmarks.contenders.ours import Remind, Start
from benchmarks.report import Report, expect, percentile
from benchmarks.rig import Rig
from benchmarks.track import Track, new_keys

SPREAD, FLOOD = 300, 50_000
_A_DAY = 86_400


async def run(rig: Rig, report: Report) -> None:
    for store, name in (("mongodb", "MongoDB"), ("sqlite", "SQLite")):
        lateness = []
        for _ in rig.rounds:
            async with rig.track(store) as track:
                if store == "mongodb":
                    # Or a checkpoint of what earlier scenarios wrote could hold up this one's journal.
                    rig.mongodb.command("fsync")
                lateness += await _lateness(track, rig.sized(SPREAD))
        late = percentile(lateness, 0.99)
        report.figure(f"Timeouts on {name}, lateness", lateness, "ms")
        report.figure(f"Timeouts on {name}, 99th percentile of lateness", [late], "ms")
        report.target(f"99% of timeouts on {name} fire within", late, "at most", 250, " ms")
    async with rig.track() as track:
        seconds, waits = await _flood(track, rig.sized(FLOOD))
    report.figure(f"{rig.sized(FLOOD):,} timeouts due together, time to clear", [seconds], "s")
    report.figure("Latency of new messages meanwhile", waits, "ms")
    report.target("Longest wait of a new message in the flood", max(waits), "at most", 1000, " ms")


async def _lateness(track: Track, count: int) -> list[float]:
    async with track.ready("ours") as running, track.sink() as arrived:
        running.fire()
        await track.fill(Remind(key, time.time() + random.uniform(2, 17)) for key in new_keys(count))
        lateness = [(await arrived.get()).late * 1000 for _ in range(count)]
    # Due times are stored in whole milliseconds.
    expect("Early timeouts", [late for late in lateness if late < -1], [])
    return lateness


async def _flood(track: Track, count: int) -> tuple[float, list[float]]:
    flooding = set(new_keys(count))
    await track.fill(Remind(key, time.time() + _A_DAY) for key in flooding)
    async with track.ready("ours") as running, track.sink() as arrived:
        running.fire()
        with MongoClient(track.store) as client:
            timeouts = client.get_default_database()["servicebus.timeouts"]
            while timeouts.estimated_document_count() < count:
                await asyncio.sleep(0.25)
            due = time.time() + 8
            timeouts.update_many({}, {"$set": {"availableAt": int(due * 1000)}})
        await asyncio.sleep(due - time.time())
        waits = []
        while flooding:
            (key,), sent = new_keys(1), time.perf_counter()
            await track.fill([Start(key, gun.STEPS)])
            while (done := (await arrived.get()).order_id) != key:
                flooding.remove(done)
            waits.append((time.perf_counter() - sent) * 1000)
        return time.time() - due, waits
