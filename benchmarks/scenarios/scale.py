"""The chain in a database that is full of open sagas, each with a timeout pending."""

import asyncio
import time
from contextlib import ExitStack

from pymongo import MongoClient

from benchmarks.contenders.ours import Remind
from benchmarks.report import Report, expect
from benchmarks.rig import Rig
from benchmarks.scenarios import chain
from benchmarks.track import new_keys

OPEN_SAGAS = (100_000, 1_000_000)
_A_YEAR = 365 * 86_400


async def run(rig: Rig, report: Report) -> None:
    with ExitStack() as stack:
        urls = {rig.sized(count): stack.enter_context(rig.mongo_database()) for count in OPEN_SAGAS}
        for count, url in urls.items():
            await _open_one(rig, url)
            await asyncio.to_thread(_copy_it, url, count)
        # Or the first runs would pay for writing the copies out.
        rig.mongodb.command("fsync")
        rates: dict[int, list[float]] = {count: [] for count in urls}
        for _ in rig.rounds:
            for count, url in urls.items():
                async with rig.track(url) as track:
                    rates[count].append(await chain.race(track, "ours", rig.sized(chain.SAGAS)))
    few, many = (report.figure(f"Chain beside {n:,} open sagas", r, "sagas/s") for n, r in rates.items())
    report.target("Chain with ten times the open sagas", many / few, "at least", 0.8)


async def _open_one(rig: Rig, url: str) -> None:
    async with rig.track(url) as track, track.ready("ours") as running:
        running.fire()
        await track.fill([Remind("first", time.time() + _A_YEAR)])
        with MongoClient(url) as client:
            while not client.get_default_database()["servicebus.timeouts"].find_one():
                await asyncio.sleep(0.05)


def _copy_it(url: str, count: int) -> None:
    with MongoClient(url) as client:
        database = client.get_default_database()
        sagas, timeouts = database["serviceconnect.sagas"], database["servicebus.timeouts"]
        # The bus keeps rows of its own among the sagas, such as the worker's heartbeat.
        saga, timeout = sagas.find_one({"_id.correlationId": "first"}), timeouts.find_one()
        for done in range(1, count, 10_000):
            keys = new_keys(min(10_000, count - done))
            sagas.insert_many(
                saga | {"_id": saga["_id"] | key, "data": saga["data"] | key}
                for key in ({"correlationId": key} for key in keys)
            )
            timeouts.insert_many(timeout | {"_id": key} for key in keys)
        expect("The open sagas", sagas.count_documents({"_id.dataType": saga["_id"]["dataType"]}), count)
