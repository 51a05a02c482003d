"""Whose fault it is when a SQLite file, or one row in it, goes wrong under a bus."""

import sqlite3
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import pytest

from servicebus import Bus, ConsumeContext, RetryPolicy
from servicebus.drivers.sqlite import connection as file_connection
from servicebus.errors import (
    BrokerUnavailableError,
    ConfigurationError,
    QueueNotFoundError,
    StoreUnavailableError,
)
from servicebus.messages.envelope import Envelope
from servicebus.ports.store import TimeoutRecord
from servicebus.stores import InMemorySagaStore, SqliteSagaStore
from servicebus.testing.transport_contract.support import depth_becomes
from servicebus.transports import InMemoryTransport, SqliteTransport
from tests.core.counting import bus_with, counter
from tests.drivers.sqlite_probes import on_connect, sql
from tests.waiting import eventually

SAGA = {"correlationId": "1"}
NOW = datetime(2026, 1, 1, tzinfo=UTC)
LEASE = timedelta(minutes=1)


@dataclass
class Charge:
    amount: int


@pytest.fixture
def path(tmp_path):
    return tmp_path / "bus.db"


@pytest.fixture
def read_only(monkeypatch):
    """While it has an item, connections open as SQLite opens a protected file. Root ignores a file's mode."""
    switch, connect = [], sqlite3.connect

    def protected(name, **options):
        return connect(f"{name.partition('?')[0]}?mode=ro" if switch else name, **options)

    monkeypatch.setattr(sqlite3, "connect", protected)
    return switch


def payments(path, seen):
    bus = Bus("payments", transport=SqliteTransport(path), retry=RetryPolicy(attempts=1))

    @bus.handler
    async def charge(message: Charge, context: ConsumeContext):
        seen.append(message.amount)

    return bus


@pytest.mark.parametrize(
    "damage",
    [
        "properties = x'c1'",
        "properties = 'text'",
        "properties = x'93810102c0c0'",  # A header whose name is a number.
        "due_at = '2031-01-01'",
        "due_at = x'ff'",
    ],
)
async def test_a_damaged_row_is_parked_whole_and_blocks_nothing(path, damage):
    async with (bus := payments(path, seen := [])), bus.transport.connect() as connection:
        await bus.send(Charge(1))
        sql(path, f"UPDATE servicebus_messages SET {damage}")
        await bus.send(Charge(2))
        async with bus.consuming():
            await depth_becomes(connection, "errors", 1)
            await eventually(lambda: seen)
        async with connection.browse("errors") as waiting:
            [parked] = [delivery.envelope async for delivery in waiting]
    assert (seen, parked.body) == ([2], b'{"Amount":1}')
    assert "its row in servicebus_messages is damaged" in str(parked.headers)
    assert sql(path, "SELECT queue FROM servicebus_messages") == [("errors",)]


@pytest.mark.parametrize(
    "damage",
    ["holder = 77", "holder = -1", "holder = 'x'", "due_at = -5", "due_at = 0.5", "redelivered = x'00'"],
)
async def test_a_sound_message_in_a_row_with_odd_bookkeeping_is_delivered(path, damage):
    async with (bus := payments(path, seen := [])):
        await bus.send(Charge(1))
        sql(path, f"UPDATE servicebus_messages SET {damage}")
        async with bus.consuming():
            await eventually(lambda: seen)
    assert (seen, sql(path, "SELECT * FROM servicebus_messages")) == ([1], [])


async def test_a_body_that_was_edited_as_text_is_browsed_as_bytes(path):
    async with SqliteTransport(path).connect() as connection:
        await connection.declare("q")
        await connection.send("q", Envelope(b"", {}))
        sql(path, "UPDATE servicebus_messages SET body = '{}'")
        async with connection.browse("q") as waiting:
            assert [delivery.envelope.body async for delivery in waiting] == [b"{}"]
        with pytest.raises(QueueNotFoundError):
            await connection.send("\ud800", Envelope(b"", {}))


@pytest.mark.parametrize(
    ("damage", "payload"),
    [
        ("due_at = 1e17", "{}"),
        ("due_at = 'soon', claims = x'ff'", "{}"),
        ("payload = x'7bff'", "{\\xff"),
        ("available_at = 'soon'", "available_at was 'soon': {}"),
    ],
)
async def test_a_damaged_timeout_is_claimed_with_the_sound_ones(path, damage, payload):
    async with SqliteSagaStore(path) as store:
        for id in ("bad", "good"):
            await store.timeouts.schedule(TimeoutRecord(id, "e", NOW, "{}"))
        sql(path, f"UPDATE servicebus_timeouts SET {damage} WHERE id = 'bad'")
        assert await store.timeouts.next_due("e") <= NOW
        claimed = await store.timeouts.claim_due("e", NOW, 10, LEASE)
        assert {it.id: it.payload for it in claimed} == {"bad": payload, "good": "{}"}
        assert [await store.timeouts.settle(it) for it in claimed] == [True, True]


@pytest.mark.parametrize("part", ["store", "transport"])
async def test_a_worker_refuses_a_read_only_file_that_a_reader_may_open(path, read_only, part):
    store = SqliteSagaStore(path) if part == "store" else InMemorySagaStore()
    transport = SqliteTransport(path) if part == "transport" else InMemoryTransport()
    bus = bus_with(tally := counter(), store=store, transport=transport)
    async with bus.consuming():
        pass
    read_only.append(True)
    async with SqliteSagaStore(path) if part == "store" else transport.connect():
        pass
    with pytest.raises(ConfigurationError, match=r"bus\.db.*readonly.*may write"):
        async with bus.consuming():
            await bus.find(tally, "a")


async def test_a_file_that_becomes_read_only_is_an_outage_that_ends(path, read_only):
    async with SqliteSagaStore(path) as store:
        read_only.append(True)
        with pytest.raises(StoreUnavailableError, match=r"bus\.db.*readonly.*may write"):
            await store.insert("T", SAGA)
        with pytest.raises(StoreUnavailableError, match="readonly"):
            async with store.transaction():
                pytest.fail("The handler ran.")
        read_only.clear()
        await store.insert("T", SAGA)


async def test_a_full_disk_under_a_handlers_own_statement_is_an_outage(path, monkeypatch):
    on_connect(monkeypatch, lambda db: db.execute("PRAGMA max_page_count = 50"))
    async with SqliteSagaStore(path) as store:
        sql(path, "CREATE TABLE mine (data)")
        with pytest.raises(StoreUnavailableError, match=r"full\. Make room"):
            async with store.transaction() as db:
                db.execute("INSERT INTO mine VALUES (zeroblob(1000000))")
        with pytest.raises(sqlite3.OperationalError, match="no such table"):
            async with store.transaction() as db:
                db.execute("INSERT INTO misspelt VALUES (1)")


async def test_a_missing_table_is_no_fault_of_a_message(path):
    async with SqliteSagaStore(path) as store:
        sql(path, "DROP TABLE servicebus_sagas")
        with pytest.raises(StoreUnavailableError, match=r"no such table.*restore"):
            await store.insert("T", SAGA)


@pytest.mark.parametrize("replaced", [False, True])
async def test_nothing_is_confirmed_into_a_deleted_file(path, monkeypatch, replaced):
    monkeypatch.setattr(file_connection, "_PLACE_CHECK_SECONDS", 0)
    async with (bus := payments(path, [])).consuming():
        await bus.send(Charge(1))
        path.unlink()
        if replaced:
            path.touch()
        with pytest.raises(BrokerUnavailableError, match=r"bus\.db.*deleted or replaced.*restart"):
            await bus.send(Charge(2))
        await eventually(lambda: not bus.ready)


@pytest.mark.parametrize(
    ("version", "affected"),
    [
        *((it, True) for it in [(3, 40, 1), (3, 44, 5), (3, 45, 0), (3, 50, 6), (3, 51, 0), (3, 51, 2)]),
        *((it, False) for it in [(3, 44, 6), (3, 50, 7), (3, 51, 3), (3, 53, 0)]),
    ],
)
async def test_doctor_tells_of_the_wal_reset_bug(path, monkeypatch, version, affected):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", version)
    async with SqliteSagaStore(path) as store:
        remarks = (await store._examine_sagas()).remarks
    assert any("WAL-reset" in it.text and "3.51.3" in it.advice for it in remarks) == affected
