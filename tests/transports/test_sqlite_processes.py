"""The SQLite transport, with real processes that share it, die and freeze."""

import asyncio
import os
import signal
import sqlite3
import sys
from contextlib import closing, suppress

import pytest

from servicebus.messages.envelope import Envelope
from servicebus.transports import SqliteTransport
from tests.drivers.sqlite_probes import sql
from tests.waiting import eventually

pytestmark = pytest.mark.slow

# Prints each body. "ack" acknowledges at once. "hold" waits for a line, then for its deliveries to be taken
# away, and acknowledges too late. "spin" blocks its loop in Python code. All end when their input does.
WORKER = """
import asyncio, select, sys
from servicebus.transports import SqliteTransport

path, mode = sys.argv[1:]
deliveries = []

def receive(delivery):
    print(delivery.envelope.body.decode(), flush=True)
    deliveries.append(delivery)
    if mode == "ack":
        delivery.ack()
    while mode == "spin" and not select.select([sys.stdin], [], [], 0)[0]:
        sum(n for n in range(100_000))

async def main():
    async with SqliteTransport(path).connect() as connection, connection.consume("q", receive, prefetch=20):
        if await asyncio.to_thread(sys.stdin.readline):
            deliveries[0].ack()
            while any(delivery.held for delivery in deliveries):
                await asyncio.sleep(0.01)
            deliveries[1].ack()

asyncio.run(main())
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "bus.db"


@pytest.fixture
async def connection(path):
    async with SqliteTransport(path).connect() as connection:
        await connection.declare("q")
        yield connection


@pytest.fixture
async def start(path):
    workers = []

    async def start(mode):
        pipes = {"stdin": asyncio.subprocess.PIPE, "stdout": asyncio.subprocess.PIPE}
        workers.append(
            await asyncio.create_subprocess_exec(sys.executable, "-c", WORKER, path, mode, **pipes)
        )
        return workers[-1]

    yield start
    for worker in workers:
        with suppress(ProcessLookupError):
            worker.kill()
        await worker.communicate()


async def send(connection, count):
    await asyncio.gather(*[connection.send("q", Envelope(b"%d" % n, {})) for n in range(count)])


async def holding(worker, count):
    for _ in range(count):
        assert await asyncio.wait_for(worker.stdout.readline(), 30)
    return worker


async def test_workers_share_a_queue_and_get_each_message_once(connection, path, start):
    workers = [await start("ack") for _ in range(3)]
    await eventually(lambda: len(sql(path, "SELECT id FROM servicebus_consumers")) == 3)
    await send(connection, 3000)
    await eventually(lambda: not sql(path, "SELECT id FROM servicebus_messages LIMIT 1"))
    for worker in workers:
        worker.stdin.close()
    shares = [(await worker.stdout.read()).split() for worker in workers]
    assert sorted(int(body) for share in shares for body in share) == list(range(3000))
    assert all(shares)


async def test_only_a_killed_workers_messages_come_back_not_a_busy_ones(connection, start):
    await send(connection, 25)
    await holding(await start("spin"), 1)  # It has claimed its prefetch of 20.
    doomed, received = await holding(await start("hold"), 5), []
    doomed.kill()
    async with connection.consume("q", received.append, prefetch=100):
        await eventually(lambda: received)
    assert [(int(d.envelope.body), d.redelivered) for d in received] == [(n, True) for n in range(20, 25)]


async def test_a_killed_workers_messages_can_be_seen_with_no_worker_running(connection, start):
    await send(connection, 2)
    (await holding(await start("hold"), 2)).kill()

    async def both_waiting():
        return await connection.depth("q") == 2

    await eventually(both_waiting)
    async with connection.browse("q") as waiting:
        assert [delivery.envelope.body async for delivery in waiting] == [b"0", b"1"]


async def test_a_frozen_worker_loses_its_messages_and_its_late_acks_are_harmless(connection, path, start):
    await send(connection, 3)
    worker, received = await holding(await start("hold"), 3), []
    with closing(sqlite3.connect(path)) as other:
        # Frozen in the middle of a commit it would block every writer, as any SQLite client would.
        other.execute("BEGIN IMMEDIATE")
        worker.send_signal(signal.SIGSTOP)
        await eventually(lambda: is_stopped(worker.pid))
    async with connection.consume("q", received.append, prefetch=10):
        await eventually(lambda: len(received) == 3)
        worker.stdin.write(b"\n")
        worker.send_signal(signal.SIGCONT)
        assert await asyncio.wait_for(worker.wait(), 30) == 0
        assert all(delivery.redelivered and delivery.held for delivery in received)
    assert await connection.depth("q") == 3


def is_stopped(pid):
    return os.waitid(os.P_PID, pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT) is not None
