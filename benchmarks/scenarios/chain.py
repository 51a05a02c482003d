"""A queue full of starts. Each saga takes three messages, and each makes one durable change and one send."""

import asyncio
import time
from collections import defaultdict

from pymongo import MongoClient

from benchmarks.contenders import gun
from benchmarks.contenders.ours import Start
from benchmarks.report import Report, expect
from benchmarks.rig import Rig
from benchmarks.track import Track, new_keys
from servicebus.stores import store_from_url

SAGAS = 4000
CONTENDERS = {"servicebus": "ours", "FastStream": "by_hand", "no engine": "no_engine", "no store": "ceiling"}


async def run(rig: Rig, report: Report) -> None:
    rates = defaultdict(list)
    for _ in rig.rounds:
        for name, contender in CONTENDERS.items():
            async with rig.track() as track:
                rates[name].append(await race(track, contender, rig.sized(SAGAS)))
    rate = {name: report.figure(f"Chain, {name}", runs, "sagas/s") for name, runs in rates.items()}
    report.target("Chain against FastStream", rate["servicebus"] / rate["FastStream"], "at least", 6)


async def race(track: Track, contender: str, sagas: int, **settings: str) -> float:
    """Sagas a second."""
    keys = new_keys(sagas)
    await track.fill(map(Start, keys))
    async with track.ready(contender, **settings) as running:
        began = running.fire()
        ended, _ = (await track.until_sunk(sagas))[-1]
    await check(track, keys, in_our_store=contender in ("ours", "no_engine"))
    if contender == "by_hand":
        with MongoClient(track.store) as client:
            finished = client.get_default_database().orders.count_documents({"steps": gun.STEPS})
        expect("The finished orders", finished, sagas)
    return sagas / (ended - began)


async def check(track: Track, keys: list[str], *, in_our_store: bool = True) -> None:
    """Empty the sink, and see that each of these sagas has ended once."""
    expect("The sink's orders", sorted(done.order_id for done in await track.sunk()), sorted(keys))
    if in_our_store:
        expect("The steps of the sagas", set(await steps_of(track, keys)), {gun.STEPS})


async def race_dbos(track: Track, sagas: int) -> float:
    async with track.ready("workflows", BENCH_SAGAS=str(sagas)) as running:
        began = running.fire()
        finished = await running.lines[0][0].readline()
        ended = time.perf_counter()
    expect("The finished workflows", finished.decode().strip(), str(sagas))
    return sagas / (ended - began)


async def steps_of(track: Track, keys: list[str]) -> list[int | None]:
    async with store_from_url(track.store) as store:
        rows = await asyncio.gather(*(store.find_by_correlation_id(gun.DATA_TYPE, key) for key in keys))
    return [row and row.data["steps"] for row in rows]
