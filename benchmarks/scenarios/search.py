"""A page of a search by field, among many sagas and among ten times as many."""

import asyncio
import hashlib
import json
import sqlite3
import tempfile
import time
from collections.abc import Iterator
from contextlib import AsyncExitStack, closing
from dataclasses import dataclass
from itertools import islice
from statistics import median
from typing import Any

import psycopg
from pymongo import MongoClient

from benchmarks.report import Report, expect
from benchmarks.rig import Rig
from servicebus import Bus, Process, ProcessContext, ProcessData
from servicebus.bus import view_of
from servicebus.engine.search import indexes_of
from servicebus.testing.store_contract.documents import record

SAGAS = (100_000, 1_000_000)
_TYPE = "billing.Account"
_PAGE = 50
_RARE = 100
"""So many sagas have the rare value, however many there are in all."""
_REPEATS = 20
_SEARCHES: dict[str, dict[str, Any]] = {
    "a common value": {"where": {"tenant": "common"}},
    "a rare value": {"where": {"tenant": "rare"}},
    "two common fields": {"where": {"tenant": "common", "plan": "gold"}},
    "a common and a rare field": {"where": {"plan": "free", "tenant": "rare"}},
    "a deep page": {"where": {"tenant": "common"}, "after": "e", "include_completed": True},
}
_COLUMNS = "servicebus_sagas (data_type, correlation_id, token, status, created_at, effects, document)"


@dataclass
class Account(ProcessData):
    tenant: str = ""
    plan: str = "free"


@dataclass
class Touch:
    key: str


accounts = Process("Account", Account, correlate_by="key", searchable=["tenant", "plan"])


@accounts.starts_with
async def touched(message: Touch, data: Account, context: ProcessContext) -> None:
    data.tenant = "touched"


async def run(rig: Rig, report: Report) -> None:
    for store in ("SQLite", "PostgreSQL", "MongoDB"):
        async with AsyncExitStack() as stack:
            buses = {
                count: await _filled(rig, report, stack, store, count) for count in map(rig.sized, SAGAS)
            }
            for name, search in _SEARCHES.items():
                times: dict[int, list[float]] = {count: [] for count in buses}
                for count, bus in buses.items():
                    page = await bus.search(accounts, limit=_PAGE, **search)
                    expect(f"The page of {name}", page.keys, _first_page(count, **search))
                for _ in rig.rounds:
                    for count, bus in buses.items():
                        times[count].append(median([await _timed(bus, search) for _ in range(_REPEATS)]))
                few, many = (
                    report.figure(f"{store}, {name}, {n:,} sagas", t, "ms") for n, t in times.items()
                )
                report.target(f"Search with ten times the sagas: {store}, {name}", many / few, "at most", 2)


async def _timed(bus: Bus, search: dict[str, Any]) -> float:
    began = time.perf_counter()
    await bus.search(accounts, limit=_PAGE, **search)
    return (time.perf_counter() - began) * 1000


async def _filled(rig: Rig, report: Report, stack: AsyncExitStack, store: str, count: int) -> Bus:
    """Load sagas that have no index, and have a worker build the indexes while it handles messages."""
    if store == "SQLite":
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="servicebus-bench-"))
        url, load = f"sqlite:///{folder}/sagas.db", _load_sqlite
    elif store == "PostgreSQL":
        url, load = stack.enter_context(rig.postgres_database()), _load_postgres
    else:
        url, load = stack.enter_context(rig.mongo_database()), _load_mongo
    bus = Bus("billing", transport="memory://", store=url)
    bus.include(accounts)
    await stack.enter_async_context(bus)
    await bus.find(accounts, "This makes the tables.")
    await asyncio.to_thread(load, url, count)
    indexes, waits = indexes_of(view_of(bus).adapters().storages["Account"]), []
    began = time.perf_counter()
    async with bus.consuming(), asyncio.timeout(900):
        while not waits or not all([await index.is_built() for index in indexes]):
            sent, key = time.perf_counter(), f"touched-{len(waits)}"
            await bus.send(Touch(key))
            while await bus.find(accounts, key) is None:
                await asyncio.sleep(0.005)
            waits.append(time.perf_counter() - sent)
            await asyncio.sleep(0.05)
    report.figure(f"{store}, indexing {count:,} sagas", [time.perf_counter() - began], "s")
    report.figure(f"{store}, the slowest message meanwhile", [max(waits) * 1000], "ms")
    return bus


def _sagas(count: int) -> Iterator[tuple[str, str, dict[str, str]]]:
    """Give each key, status and state. Half have the common tenant, and a fifth have completed."""
    for number in range(count):
        tenant = "rare" if number < _RARE else "common" if number % 2 else f"tenant-{number % 1000}"
        key = hashlib.sha256(b"%d" % number).hexdigest()[:32]
        state = {"tenant": tenant, "plan": "free" if number % 11 else "gold"}
        yield key, "running" if number % 5 else "completed", state


def _first_page(
    count: int, where: dict[str, str], after: str = "", include_completed: bool = False
) -> list[str]:
    return sorted(
        key
        for key, status, state in _sagas(count)
        if key > after and where.items() <= state.items() and (include_completed or status == "running")
    )[:_PAGE]


def _documents(count: int) -> Iterator[dict[str, Any]]:
    kept = {status: record("any", status=status)["_saga"] for status in ("running", "completed")}
    kept["completed"]["closedAt"] = kept["completed"]["updatedAt"]
    for key, status, state in _sagas(count):
        yield {"correlationId": key, **state, "_saga": kept[status]}


def _rows(count: int) -> Iterator[tuple[object, ...]]:
    for it in _documents(count):
        yield (
            _TYPE,
            it["correlationId"],
            "t",
            it["_saga"]["status"],
            it["_saga"]["createdAt"],
            0,
            json.dumps(it),
        )


def _load_sqlite(url: str, count: int) -> None:
    with closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as db, db:
        db.execute("PRAGMA cache_size = -1000000")
        db.executemany(f"INSERT INTO {_COLUMNS} VALUES (?, ?, ?, ?, ?, ?, ?)", _rows(count))


def _load_postgres(url: str, count: int) -> None:
    with psycopg.connect(url, autocommit=True) as connection:
        with connection.cursor().copy(f"COPY {_COLUMNS} FROM STDIN") as copy:
            for row in _rows(count):
                copy.write_row(row)
        # Or autovacuum would do it while the searches are timed.
        connection.execute("VACUUM ANALYZE servicebus_sagas")


def _load_mongo(url: str, count: int) -> None:
    rows = (
        {"_id": {"dataType": _TYPE, "correlationId": it["correlationId"]}, "data": it, "version": 0}
        for it in _documents(count)
    )
    with MongoClient(url) as client:
        while batch := list(islice(rows, 10_000)):
            client.get_default_database()["serviceconnect.sagas"].insert_many(batch)
