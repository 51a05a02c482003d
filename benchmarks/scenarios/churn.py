"""The PostgreSQL transport as its table fills, and as dead rows pile up.

No handler hides the server's cost.
"""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import NamedTuple

import psycopg

from benchmarks.contenders import gun
from benchmarks.report import Report, expect
from benchmarks.rig import Rig
from benchmarks.track import Track
from servicebus.messages.envelope import Envelope
from servicebus.ports.transport import IDelivery

MESSAGES = 1_000_000
_BATCH = 500
_MESSAGE = Envelope(b"x" * 100, {"MessageId": "0" * 36, "TypeName": "Job", "SourceAddress": "bench"})


async def run(rig: Rig, report: Report) -> None:
    count, rates = rig.sized(MESSAGES), []
    for backlog in (count // 10, count):
        async with rig.track("postgresql alone") as track:
            await _send(track, backlog)
            runs = [await _drain(track, count // 40) for _ in range(3)]
        rates.append(report.figure(f"Draining a backlog of {backlog:,}", runs, "messages/s"))
    report.target("Ten times the backlog", rates[1] / rates[0], "at least", 0.8)
    steady = [await _steady(rig, count, snapshot=False) for _ in rig.rounds]
    kept = _show(report, "Steady run", steady)
    report.target("A steady run's last tenth against its first", kept, "at least", 0.8)
    _show(report, "Steady run beside an open snapshot", [await _steady(rig, count, snapshot=True)])


class Steady(NamedTuple):
    first_tenth: float
    last_tenth: float
    megabytes: float


async def _steady(rig: Rig, count: int, *, snapshot: bool) -> Steady:
    async with rig.track("postgresql alone") as track:
        with psycopg.connect(track.store, autocommit=not snapshot) as other:
            other.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
            other.execute("SELECT 1")
            tenths = [await _pass_through(track, count // 10) for _ in range(10)]
            [(size,)] = other.execute("SELECT pg_total_relation_size('servicebus_messages') / 1e6")
    return Steady(tenths[0], tenths[-1], float(size))


def _show(report: Report, case: str, runs: list[Steady]) -> float:
    report.figure(f"{case}, first tenth", [it.first_tenth for it in runs], "messages/s")
    report.figure(f"{case}, the table at the end", [it.megabytes for it in runs], "MB")
    return report.figure(f"{case}, last tenth to first", [it.last_tenth / it.first_tenth for it in runs], "x")


async def _send(track: Track, count: int) -> None:
    for start in range(0, count, _BATCH):
        sends = [track.connection.send(gun.QUEUE, _MESSAGE) for _ in range(min(_BATCH, count - start))]
        await asyncio.gather(*sends)


@asynccontextmanager
async def _taking(track: Track, count: int) -> AsyncIterator[None]:
    """The block ends once so many are acknowledged."""
    done, left = asyncio.Event(), count

    def receive(delivery: IDelivery) -> None:
        nonlocal left
        if left:
            delivery.ack()
            left -= 1
        if not left:
            done.set()

    async with track.connection.consume(gun.QUEUE, receive, prefetch=_BATCH):
        yield
        await done.wait()


async def _drain(track: Track, count: int) -> float:
    before = await track.connection.depth(gun.QUEUE)
    began = time.perf_counter()
    async with _taking(track, count):
        pass
    rate = count / (time.perf_counter() - began)
    expect("The backlog", await track.connection.depth(gun.QUEUE), before - count)
    return rate


async def _pass_through(track: Track, count: int) -> float:
    began = time.perf_counter()
    async with _taking(track, count):
        await _send(track, count)
    rate = count / (time.perf_counter() - began)
    expect("What is left in the queue", await track.connection.depth(gun.QUEUE), 0)
    return rate
