"""The memory of `servicebus migrate`, as sagas go from SQLite to PostgreSQL to MongoDB."""

import asyncio
import tempfile

from benchmarks.report import Report
from benchmarks.rig import Rig
from tests.changes.journey import travel
from tests.servers.mongodb import ReplicaSet, fresh_name

SAGAS = 100_000


async def run(rig: Rig, report: Report) -> None:
    sizes = [rig.sized(SAGAS // 10), rig.sized(SAGAS)]
    # A transactional handler needs a replica set.
    with ReplicaSet() as mongodb:
        # No time is measured, so the two may share the machine.
        peaks = await asyncio.gather(*(_peaks(rig, mongodb, size) for size in sizes))
    for move, (small, large) in zip(("to PostgreSQL", "to MongoDB"), zip(*peaks, strict=True), strict=True):
        for size, peak in zip(sizes, (small, large), strict=True):
            report.figure(f"Migration's memory, {size:,} sagas {move}", [peak], "MB")
        report.target(f"Migration's memory with ten times the sagas, {move}", large / small, "at most", 1.25)


async def _peaks(rig: Rig, mongodb: ReplicaSet, size: int) -> list[float]:
    with (
        tempfile.TemporaryDirectory(prefix="servicebus-bench-") as folder,
        rig.postgres_database() as postgres,
    ):
        return await travel(size, folder, postgres, mongodb.url(fresh_name()))
