import asyncio
import sqlite3
from contextlib import closing
from datetime import timedelta

from servicebus.messages.addresses import new_reply_queue
from servicebus.messages.envelope import Envelope
from servicebus.ports.transport import ListedQueue
from servicebus.transports import RabbitMqTransport, SqliteTransport, transport_from_url
from tests.waiting import eventually

MESSAGE = Envelope(b"{}", {"TypeName": "Paid"})


async def test_queues_are_listed_and_deleted(site):
    broker = transport_from_url(site.transport) if isinstance(site.transport, str) else site.transport
    connection, replies = site.connection, new_reply_queue("old")

    async def listed():
        return {it.name: it for it in await broker._list_queues(["old", "events", "absent", "", replies])}

    async def consumers():
        return (await listed())["events"].consumers == 1

    await connection.declare("old", subscriptions=["Paid"])
    await connection.publish("Paid", MESSAGE)
    await connection.send("old", MESSAGE, delay=timedelta(hours=1))
    async with connection.temporary_queue(replies), connection.consume("events", print, prefetch=1):
        await eventually(consumers)
        found = await listed()
    types, delayed = (None, None) if isinstance(broker, RabbitMqTransport) else (["Paid"], 1)
    assert found["old"] == ListedQueue("old", types, 1, delayed, 0)
    assert found.keys() - {"errors"} == {"old", "events"}

    await broker._delete_queue("old")
    await broker._delete_queue("old")
    assert "old" not in await listed()
    await connection.declare("old")
    await connection.publish("Paid", MESSAGE)
    assert (await listed())["old"] == ListedQueue("old", types and [], 0, delayed and 0, 0)


async def test_listing_makes_no_file(tmp_path):
    assert await SqliteTransport(tmp_path / "bus.db")._list_queues() == []
    assert not (tmp_path / "bus.db").exists()


async def test_a_roll_call_tells_an_idle_consumer_from_a_dead_one(tmp_path):
    broker = SqliteTransport(tmp_path / "bus.db")

    async def registered():
        return (await broker._list_queues())[1].consumers

    def fall_silent():
        with closing(sqlite3.connect(broker.path)) as db, db:
            db.execute("INSERT INTO servicebus_consumers VALUES (99, 'dead', 1, 0)")
            db.execute("UPDATE servicebus_consumers SET renewed_at = 0")

    async with broker.connect() as connection:
        await connection.declare("idle", error_queue="dead")
        async with connection.consume("idle", print, prefetch=1):
            await eventually(registered)
            await asyncio.to_thread(fall_silent)
            assert [it.consumers for it in await broker._list_queues()] == [None, None]
            assert [it.consumers for it in await broker._list_queues(roll_call=True)] == [0, 1]
