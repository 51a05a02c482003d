import asyncio
import sqlite3
import time
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest

from servicebus.drivers.sqlite import connection as file_connection
from servicebus.errors import MessageRefusedError, QueueNotFoundError
from servicebus.messages.envelope import Envelope
from servicebus.testing.transport_contract import TransportContract
from servicebus.transports import SqliteTransport, transport_from_url
from servicebus.transports.packing import pack_fields
from servicebus.transports.sqlite import consumer as polling
from servicebus.transports.sqlite import leases, tables
from tests.drivers.sqlite_probes import one_commit, sql, traced
from tests.waiting import eventually, wait_until

EMPTY = Envelope(b"", {})


class TestSqliteTransport(TransportContract):
    @pytest.fixture
    def transport(self, tmp_path):
        return transport_from_url(f"sqlite:///{tmp_path}/bus.db")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "bus.db"


@pytest.fixture
async def connection(path):
    async with SqliteTransport(path).connect() as connection:
        await connection.declare("q")
        yield connection


async def receive(connection, count):
    received = []
    async with connection.consume("q", received.append, prefetch=count):
        await eventually(lambda: len(received) == count)
    return [delivery.envelope for delivery in received]


def registered(path):
    return len(sql(path, "SELECT id FROM servicebus_consumers"))


async def test_header_values_keep_their_types(connection):
    headers = {
        "a": b"text",
        "b": 1.5,
        "c": None,
        "d": [1, {"e": b"\0"}],
        "f": datetime(2030, 1, 1, tzinfo=UTC),
    }
    sent = Envelope(b"\0", headers, content_type=None, content_encoding=None)
    await connection.send("q", sent)
    assert await receive(connection, 1) == [sent]


@pytest.mark.parametrize("value", [object(), 2**70, "\ud800"], ids=["object", "huge", "surrogate"])
async def test_a_header_that_cannot_be_stored_is_refused(connection, value):
    with pytest.raises(MessageRefusedError, match="headers of message 'm-1'"):
        await connection.send("q", Envelope(b"", {"MessageId": "m-1", "Odd": value}))


async def test_damaged_headers_do_not_block_the_queue(connection, path):
    await connection.send("q", Envelope(b"kept", {}))
    sql(path, "UPDATE servicebus_messages SET properties = x'c1'")
    await connection.send("q", EMPTY)
    damaged, sound = await receive(connection, 2)
    assert (damaged.body, damaged.headers["DamagedProperties"], sound) == (b"kept", b"\xc1", EMPTY)


async def test_large_messages_and_large_batches_keep_their_order(connection):
    sent = [Envelope(bytes([n]) * 4_000_000, {}) for n in range(6)]
    sent += [Envelope(b"", {"n": n}) for n in range(5000)]
    await asyncio.gather(*[connection.send("q", envelope) for envelope in sent])
    assert await receive(connection, len(sent)) == sent


async def test_an_unknown_queue_cannot_be_consumed(connection):
    with pytest.raises(QueueNotFoundError):
        async with connection.consume("typo", print, prefetch=1):
            pass


async def test_a_burst_is_spread_over_the_consumers(connection, path, monkeypatch):
    monkeypatch.setattr(polling, "_COURTESY", 60)
    first, second = [], []
    async with (
        connection.consume("q", first.append, prefetch=100),
        connection.consume("q", second.append, prefetch=100),
    ):
        await eventually(lambda: registered(path) == 2)

        async def send():
            await connection.send("q", EMPTY)

        await one_commit(path, *(send() for _ in range(20)))
        await eventually(lambda: len(first) + len(second) == 20)
        # Counted before either leaves, because the one that stays may take over the other's messages.
        assert (len(first), len(second)) == (10, 10)
    assert registered(path) == 0


async def test_a_consumer_that_died_idle_loses_its_share(connection, path):
    sql(path, "INSERT INTO servicebus_consumers (queue, prefetch, renewed_at) VALUES ('q', 100, 0)")
    await asyncio.gather(*[connection.send("q", EMPTY) for _ in range(10)])
    assert len(await receive(connection, 10)) == 10
    assert registered(path) == 0


async def test_an_idle_consumer_writes_nothing(path, monkeypatch):
    statements = traced(monkeypatch)
    monkeypatch.setattr(polling, "_RENEW_EVERY", 0)
    async with SqliteTransport(path).connect() as connection:
        await connection.declare("q")
        await connection.send("q", EMPTY, delay=timedelta(hours=1))
        async with connection.consume("q", print, prefetch=1):
            await eventually(lambda: registered(path))
            statements.clear()
            await eventually(lambda: sum("servicebus_messages" in statement for statement in statements) > 10)
            assert "BEGIN IMMEDIATE" not in statements


async def test_a_lease_is_renewed_while_a_handler_blocks_the_loop(connection, path):
    await connection.send("q", EMPTY)
    received = []
    async with connection.consume("q", received.append, prefetch=1):
        await eventually(lambda: received)
        before = sql(path, "SELECT renewed_at FROM servicebus_consumers")
        wait_until(lambda: sql(path, "SELECT renewed_at FROM servicebus_consumers") > before)
        assert received[0].held


async def test_a_locked_file_costs_no_consumer_its_messages_or_its_acks(connection, path, monkeypatch):
    monkeypatch.setattr(file_connection, "LOCK_WAIT_SECONDS", 0.1)
    received = []
    for _ in range(2):
        await connection.send("q", EMPTY)
    async with (
        connection.consume("q", received.append, prefetch=1) as first,
        connection.consume("q", received.append, prefetch=1) as second,
    ):
        await eventually(lambda: len(received) == 2)
        with closing(sqlite3.connect(path)) as other:
            other.execute("BEGIN IMMEDIATE")
            received[0].ack()
            await eventually(lambda: not first.active and not second.active)
            # As if the lock had been held for a minute.
            other.execute("UPDATE servicebus_consumers SET renewed_at = renewed_at - 60000")
            other.commit()
        await eventually(lambda: first.active and second.active)
        assert (len(received), received[1].held) == (2, True)
        assert sql(path, "SELECT redelivered FROM servicebus_messages") == [(0,)]


async def test_setting_the_clock_back_hides_no_message(connection, monkeypatch):
    await connection.send("q", EMPTY)
    monkeypatch.setattr(time, "time_ns", lambda: 10**15)
    assert await receive(connection, 1) == [EMPTY]


async def test_intake_fails_for_good_when_the_tables_are_gone(connection, path):
    async with connection.consume("q", print, prefetch=1) as consumer:
        sql(path, "DROP TABLE servicebus_messages")
        assert "servicebus_messages" in str(await asyncio.wait_for(consumer.failure(), 30))
        assert not consumer.active


@pytest.mark.parametrize("due_at", [0, 1, 2**60], ids=["waiting", "due", "delayed"])
async def test_the_work_of_a_claim_does_not_grow_with_the_backlog(connection, path, due_at):
    def steps_with(backlog):
        steps = []
        with closing(sqlite3.connect(path)) as db:
            for moment in (0, due_at):
                post = tables.Post(("queue", "q"), moment, pack_fields(EMPTY), b"")
                tables.enqueue(db, [post] * (backlog if moment == due_at else 100))
            db.set_progress_handler(lambda: steps.append(1), 1)
            leases.look(db, "q", 10)
            holder, claimed = leases.LeaseCommit(queue="q", holder=None, prefetch=10, acks=[], claim=10)(db)
            acks = [message.id for message in leases.fetch(db, "q", holder, [])]
            leases.LeaseCommit(
                queue="q", holder=holder, prefetch=0, acks=acks[1:], keep_only=acks, leave=True
            )(db)
            assert tables.read_waiting(db, "q", acks)[0].redelivered
        assert claimed == 10
        return len(steps)

    assert steps_with(10_000) < steps_with(100) * 1.1


@pytest.fixture
async def quiet(connection, path, monkeypatch):
    """What a consumer receives that would not look again by itself for an hour."""
    monkeypatch.setattr(polling, "_QUIET_POLL", 3600)
    monkeypatch.setattr(polling, "_IDLE_POLL", polling._BUSY_POLL)
    received = []
    async with connection.consume("q", received.append, prefetch=1):
        await eventually(lambda: registered(path))
        yield received


async def test_a_quiet_consumer_wakes_for_each_commit_from_outside(quiet, path):
    insert = "INSERT INTO servicebus_messages (queue, due_at, published, properties, body) VALUES (?,0,0,?,?)"
    for body in (b"first", b"second", b"third"):
        with closing(sqlite3.connect(path)) as outsider, outsider:
            outsider.execute(insert, ("q", pack_fields(EMPTY), body))
        await eventually(lambda: quiet)
        delivery = quiet.pop()
        assert delivery.envelope.body == body
        delivery.ack()
        await eventually(lambda: not sql(path, "SELECT id FROM servicebus_messages"))


async def test_a_quiet_consumer_wakes_when_a_delay_ends(quiet, connection):
    await connection.send("q", Envelope(b"later", {}), delay=timedelta(milliseconds=400))
    await eventually(lambda: quiet)
    assert quiet[0].envelope.body == b"later"
