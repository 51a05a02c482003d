import asyncio
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing
from pathlib import Path

import pytest

from servicebus.drivers.sqlite import connection as file_connection
from servicebus.drivers.sqlite import path_from_url
from servicebus.errors import (
    BrokerUnavailableError,
    ConfigurationError,
    StoredFormatError,
    StoreUnavailableError,
)
from servicebus.messages.envelope import Envelope
from servicebus.stores.sqlite import SqliteSagaStore
from servicebus.transports import SqliteTransport
from tests.drivers.sqlite_probes import on_connect, one_commit, sql, traced

either_adapter = pytest.mark.parametrize(
    "opened", [SqliteSagaStore, lambda path: SqliteTransport(path).connect()], ids=["store", "transport"]
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "bus.db"


def saga(key, **fields):
    return {"correlationId": key, **fields}


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("sqlite:///bus.db", "bus.db"),
        ("sqlite:////var/lib/bus.db", "/var/lib/bus.db"),
        ("SQLite:///my%20files/#1.db\n", "my files/#1.db"),
    ],
)
def test_a_url_names_a_file(url, expected):
    assert path_from_url(url) == Path(expected)


@pytest.mark.parametrize(
    "url",
    [
        "sqlite://bus.db",
        "sqlite:///",
        "sqlite://me:hunter2@host/db",
        "sqlite:///a?mode=ro",
        "sqlite:///:memory:",
    ],
)
def test_a_url_that_names_no_plain_file_is_refused(url):
    with pytest.raises(ConfigurationError) as raised:
        SqliteSagaStore(path_from_url(url))
    assert "hunter2" not in str(raised.value)


async def test_a_relative_path_is_fixed_when_the_object_is_made(tmp_path, monkeypatch):
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path)
    store, transport = SqliteSagaStore("50% #1?.db"), SqliteTransport("queues.db")
    monkeypatch.chdir("elsewhere")
    async with store, transport.connect():
        pass
    assert sorted(file.name for file in tmp_path.iterdir()) == ["50% #1?.db", "elsewhere", "queues.db"]


@either_adapter
@pytest.mark.parametrize("name", ["missing/bus.db", "notes.txt", "folder"])
async def test_a_path_that_is_no_database_is_named_and_left_alone(opened, tmp_path, name):
    (tmp_path / "folder").mkdir()
    (tmp_path / "notes.txt").write_text("Buy milk.\n" * 100)
    with pytest.raises(ConfigurationError, match=name):
        async with opened(tmp_path / name):
            pass
    assert (tmp_path / "notes.txt").read_text() == "Buy milk.\n" * 100
    assert sorted(file.name for file in tmp_path.rglob("*")) == ["folder", "notes.txt"]


@either_adapter
async def test_an_unknown_format_is_refused_and_left_alone(opened, path):
    async with opened(path):
        pass
    sql(path, "UPDATE servicebus_schema SET version = 2")
    sql(path, "PRAGMA journal_mode = DELETE")
    before = path.read_bytes()
    with pytest.raises(StoredFormatError, match="format 2"):
        async with opened(path):
            pass
    assert path.read_bytes() == before


async def test_the_applications_own_tables_are_left_alone(path):
    sql(path, "CREATE TABLE messages AS SELECT 'mine' AS text")
    sql(path, "PRAGMA user_version = 7")
    async with SqliteSagaStore(path), SqliteTransport(path).connect():
        pass
    assert sql(path, "SELECT * FROM messages, pragma_user_version") == [("mine", 7)]
    others = "SELECT name FROM sqlite_master WHERE name NOT GLOB 'servicebus_*' AND name NOT GLOB 'sqlite_*'"
    assert sql(path, others) == [("messages",)]


async def test_store_and_transport_share_one_fully_synced_commit_off_the_loop(path, monkeypatch):
    statements, threads = traced(monkeypatch), set()
    on_connect(monkeypatch, lambda _: threads.add(threading.current_thread()))
    async with SqliteSagaStore(path) as store, SqliteTransport(path).connect() as connection:
        await connection.declare("q")

        async def send():
            await connection.send("q", Envelope(b"", {}))

        statements.clear()
        await one_commit(
            path, *(store.insert("T", saga(str(n))) for n in range(250)), *(send() for _ in range(250))
        )
        assert statements.count("COMMIT") == 2  # The first is the one that kept the writer busy.
        assert len(statements) < 30
        assert (await connection.depth("q"), len(await store.list_sagas(limit=999))) == (250, 250)
        settings = "SELECT * FROM pragma_journal_mode, pragma_synchronous"
        assert await store._database.change(lambda db: db.execute(settings).fetchall()) == [("wal", 2)]
    assert threading.current_thread() not in threads
    assert not any(thread.is_alive() for thread in threads if thread.name.startswith("servicebus"))


async def test_a_locked_file_is_an_outage_that_ends(path, monkeypatch):
    monkeypatch.setattr(file_connection, "LOCK_WAIT_SECONDS", 0.1)
    async with SqliteSagaStore(path) as store, SqliteTransport(path).connect() as connection:
        await connection.declare("q")
        with closing(sqlite3.connect(path)) as other:
            other.execute("BEGIN IMMEDIATE")
            with pytest.raises(StoreUnavailableError, match=r"bus\.db.*locked"):
                await store.insert("T", saga("1"))
            with pytest.raises(BrokerUnavailableError, match=r"bus\.db.*locked"):
                await connection.send("q", Envelope(b"", {}))
        await store.insert("T", saga("1"))


async def test_a_full_disk_is_an_outage_and_saves_nothing(path, monkeypatch):
    on_connect(monkeypatch, lambda db: db.execute("PRAGMA max_page_count = 50"))
    async with SqliteSagaStore(path) as store:
        with pytest.raises(StoreUnavailableError, match="full"):
            await store.insert("T", saga("1", text="x" * 1_000_000))
        await store.insert("T", saga("1"))


COUNT_UP = """
import asyncio, sys
from servicebus.errors import ConcurrencyError, DuplicateSagaError
from servicebus.stores.sqlite import SqliteSagaStore
from servicebus.transports import SqliteTransport

async def main():
    async with SqliteSagaStore(sys.argv[1]) as store, SqliteTransport(sys.argv[1]).connect():
        added = 0
        while added < 25:
            found = await store.find_by_correlation_id("T", "1")
            try:
                if found is None:
                    await store.insert("T", {"correlationId": "1", "count": 1})
                else:
                    found.data["count"] += 1
                    await store.update("T", found.data, found.concurrency_token)
                added += 1
            except (ConcurrencyError, DuplicateSagaError):
                pass

print(flush=True)
sys.stdin.read()
asyncio.run(main())
"""


def test_many_processes_create_one_file_at_once_and_lose_no_update(path):
    command = [sys.executable, "-c", COUNT_UP, path]
    workers = [subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) for _ in range(6)]
    for worker in workers:
        with worker.stdout:
            worker.stdout.readline()
    for worker in workers:
        worker.stdin.close()
    assert [worker.wait(60) for worker in workers] == [0] * 6
    assert sql(path, "SELECT json_extract(document, '$.count') FROM servicebus_sagas") == [(150,)]


FORK = """
import asyncio, os, sys
from servicebus.stores.sqlite import SqliteSagaStore

store = SqliteSagaStore(sys.argv[1])
child_waits, parent_tells = os.pipe()
parent_waits, child_tells = os.pipe()

async def child():
    async with store:
        await store.insert("T", {"correlationId": "child, early"})
        os.write(child_tells, b".")
        os.read(child_waits, 1)
        await store.insert("T", {"correlationId": "child, late"})

asyncio.run(store.__aenter__())
asyncio.run(store.insert("T", {"correlationId": "before"}))
if (pid := os.fork()) == 0:
    os.close(parent_tells)
    asyncio.run(child())
    os._exit(0)
os.close(child_tells)
os.read(parent_waits, 1)
asyncio.run(store.insert("T", {"correlationId": "parent"}))
asyncio.run(store.__aexit__())
os.write(parent_tells, b".")
sys.exit(os.waitpid(pid, 0)[1] != 0)
"""


def test_a_forked_child_keeps_its_writes_after_the_parent_closes(path):
    subprocess.run([sys.executable, "-c", FORK, path], check=True, timeout=60)
    keys = sql(path, "SELECT correlation_id FROM servicebus_sagas ORDER BY id")
    assert keys == [("before",), ("child, early",), ("parent",), ("child, late",)]


async def test_a_cancelled_caller_does_not_disturb_the_others(path):
    async with SqliteTransport(path).connect() as connection:
        await connection.declare("q")
        first, second = (connection.send("q", Envelope(b"", {})) for _ in range(2))
        first.cancel()
        await asyncio.wait_for(second, 30)
        assert await connection.depth("q") == 2
