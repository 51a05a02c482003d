"""Sagas go from SQLite to PostgreSQL to MongoDB, with a SIGKILL halfway through each move.

They must then come to the same end as a copy that never moved. A test and a benchmark run this, at two sizes.
"""

import asyncio
import hashlib
import json
import shutil
import signal
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import asynccontextmanager, suppress
from multiprocessing import get_context
from pathlib import Path

import psutil
import uvloop

from servicebus.endpoint.migrations import UNFINISHED
from servicebus.operations.migrate.reading import Side
from servicebus.stores import store_from_url
from servicebus.testing import Harness
from servicebus.transports import transport_from_url
from tests.changes import moving_shop as shop

ITEMS = 70
"""So many take a saga's marks and history to their side rows."""
_AT_ONCE = 500


class Plan:
    """The keys of so many sagas. Each checkout has a gate too."""

    def __init__(self, size):
        def keys(percent):
            return [f"{number:07}" for number in range(size * percent // 100)]

        self.orders, self.trips, self.sensors = keys(60), keys(32), keys(5)
        self.checkouts, self.accounts = keys(1), keys(1)
        self.busy = self.orders[::5000]
        self.paid = self.orders[::10]

    def notes(self):
        """What the shop must send after the moves."""
        busy, paid = set(self.busy), set(self.paid)
        return Counter(
            [f"{'paid' if key in paid else 'overdue'} {key} {ITEMS * (key in busy)}" for key in self.orders]
            + [f"departed {[f'Zürich{chr(0)}{key}']}" for key in self.trips]
            + [f"sum {key} 3" for key in self.sensors]
            + [f"released {key}" for key in self.checkouts]
        )


async def travel(size, folder, postgres_url, mongo_url):
    """Give the command's peak memory in MB, for each move."""
    first, unmoved = (f"sqlite:///{folder}/{name}.db" for name in ("first", "unmoved"))
    transport = f"sqlite:///{folder}/queues.db"
    async with transport_from_url(transport).connect() as connection:
        await connection.declare("shop")
    # The trips are the last records to be copied, and about as many timers follow them.
    middle = Plan(size).trips[size // 5]
    with ProcessPoolExecutor(2, get_context("spawn")) as pool:

        def aside(stage, url):
            return asyncio.wrap_future(pool.submit(_run, stage, url, size))

        await aside(_begin, first)
        shutil.copy(Path(folder, "first.db"), Path(folder, "unmoved.db"))
        expected = aside(_end, unmoved)
        peaks = [
            await _move(transport, first, postgres_url, middle),
            await _move(transport, postgres_url, mongo_url, middle),
        ]
        moved, stayed = await aside(_end, mongo_url), await expected
        assert moved == stayed, (
            f"These came to another end: {[it for it in moved if moved[it] != stayed[it]]}"
        )
    return peaks


async def _move(transport, source, target, middle):
    command = [sys.executable, "-m", "servicebus", "migrate", f"{shop.__name__}:bus", "--yes"]
    command += ["--transport", transport, "--store", source, "--to-store", target]
    sizes = []
    async with store_from_url(target) as store:
        async with _running(command, sizes) as process:
            while not await store.find_by_correlation_id("shop.trip", middle):
                assert process.returncode is None, await process.stderr.read()
                await asyncio.sleep(0.005)
            process.kill()
        assert process.returncode == -signal.SIGKILL
        assert await store.find_by_correlation_id(UNFINISHED, "shop"), "The kill came too late."
    async with _running(command, sizes) as process:
        _, errors = await process.communicate()
    assert process.returncode == 0, errors.decode()
    return max(sizes)


@asynccontextmanager
async def _running(command, sizes):
    pipe, root = asyncio.subprocess.PIPE, Path(__file__).parents[2]
    process = await asyncio.create_subprocess_exec(*command, cwd=root, stdout=pipe, stderr=pipe)

    async def watch():
        with suppress(psutil.NoSuchProcess):
            watched = psutil.Process(process.pid)
            while True:
                sizes.append(watched.memory_info().rss / 1e6)
                await asyncio.sleep(0.05)

    watching = asyncio.create_task(watch())
    try:
        yield process
    except BaseException:
        with suppress(ProcessLookupError):
            process.kill()
        raise
    finally:
        watching.cancel()
        await process.wait()


def _run(stage, url, size):
    return uvloop.run(stage(url, Plan(size)))


async def _begin(url, plan):
    bus = shop.make_shop()
    async with store_from_url(url) as store, Harness(bus, store=store) as harness:
        await _send(bus, harness, ((shop.Placed(key), None) for key in plan.orders))
        await _send(bus, harness, ((shop.Booked(key), None) for key in plan.trips))
        await _send(bus, harness, ((shop.Reading(key, 1), None) for key in plan.sensors))
        for item in range(ITEMS):
            await _send(bus, harness, ((shop.ItemAdded(key), f"{key}-{item}") for key in plan.busy))
        await _send(bus, harness, ((shop.Credited(key), f"credit-{key}") for key in plan.accounts))
        for start in range(0, len(plan.checkouts), _AT_ONCE):
            keys = plan.checkouts[start : start + _AT_ONCE]
            await asyncio.gather(*(bus.workflow(shop.checkout).start(key, "basket") for key in keys))
            await harness.settle()
        # Confirmed effects are cleared a little later.
        await harness.advance(shop.HOUR / 60)


async def _end(url, plan):
    """Repeat old messages, end every saga, and give a digest of all their records."""
    bus = shop.make_shop()
    async with store_from_url(url) as store:
        async with Harness(bus, shop.make_warehouse(), store=store) as harness:
            await _send(bus, harness, ((shop.ItemAdded(key), f"{key}-0") for key in plan.busy))
            await _send(bus, harness, ((shop.Credited(key), f"credit-{key}") for key in plan.accounts))
            await _send(bus, harness, ((shop.Paid(f"pay-{key}"), None) for key in plan.paid))
            await _send(bus, harness, ((shop.Reading(key, 2), None) for key in plan.sensors))
            await harness.advance(2 * shop.HOUR)
            heard, wanted = Counter(it.text for it in harness.sent_of(shop.Noted)), plan.notes()
            assert heard == wanted, (list(heard - wanted)[:5], list(wanted - heard)[:5])
        digests = {}
        for data_type in bus.saga_stores:
            digest = hashlib.sha256()
            async for key, row in Side.of(store).rows_of(data_type):
                if key.startswith("batch:"):
                    continue  # A batch has a random key. Its sum is among the notes.
                kept = row.pop("_saga")
                ending = [row, *map(kept.get, ("id", "status", "revision", "historyPages"))]
                digest.update(json.dumps(ending, sort_keys=True).encode())
            digests[data_type] = digest.hexdigest()
        return digests


async def _send(bus, harness, messages):
    for number, (message, id) in enumerate(messages, 1):
        await bus.send(message, message_id=id)
        if number % (10 * _AT_ONCE) == 0:
            await harness.settle()
    await harness.settle()
