"""Copying a bus's queues between transports."""

import asyncio
import signal
import sqlite3
import sys
import time
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import pytest

from servicebus import Bus, ConfigurationError, UsageError
from servicebus.errors import MessageRefusedError
from servicebus.messages.envelope import Envelope
from servicebus.operations.migrate.queues import QueueMigration
from servicebus.transports import InMemoryTransport, transport_from_url
from tests.waiting import eventually

FIXTURES = {"sqlite": "sqlite_url", "postgres": "postgres_url", "redis": "redis_url", "rabbitmq": "amqp_url"}
RING = [("sqlite", "postgres"), ("postgres", "rabbitmq"), ("rabbitmq", "redis"), ("redis", "sqlite")]
HOUR = timedelta(hours=1)

KILLED_COPY = """
import asyncio, os, signal, sys
from servicebus import Bus
from servicebus.operations.migrate.queues import QueueMigration
from servicebus.transports import transport_from_url

migration = QueueMigration(Bus("shop", transport=sys.argv[1]), transport_from_url(sys.argv[2]))
asyncio.run(migration.copy(lambda _: os.kill(os.getpid(), signal.SIGKILL)))
"""
KILLED_WORKER = """
import asyncio, os, signal, sys
from servicebus.transports import transport_from_url

async def main():
    async with transport_from_url(sys.argv[1]).connect() as connection:
        async with connection.consume("shop", lambda _: os.kill(os.getpid(), signal.SIGKILL), prefetch=2):
            await asyncio.Event().wait()

asyncio.run(main())
"""


@dataclass
class Order:
    number: int


@dataclass
class RushOrder(Order):
    pass


@pytest.fixture(params=RING, ids="-".join)
def urls(request):
    return [request.getfixturevalue(FIXTURES[kind]) for kind in request.param]


@pytest.fixture
def files(tmp_path):
    return [f"sqlite:///{tmp_path}/{name}.db" for name in ("old", "new")]


def migration(source, target):
    return QueueMigration(Bus("shop", transport=source), transport_from_url(target))


@asynccontextmanager
async def connected(url):
    async with transport_from_url(url).connect() as connection:
        await connection.declare("shop", error_queue="errors")
        await connection.declare("shop.Suspects")
        yield connection


async def waiting(connection, queue="shop"):
    async with connection.browse(queue) as deliveries:
        return [delivery async for delivery in deliveries]


async def envelopes(connection, queue="shop"):
    return [delivery.envelope for delivery in await waiting(connection, queue)]


async def migrate(it):
    survey, steps = await it.survey(), []
    await it.copy(steps.append)
    await it.verify()
    assert sum(steps) == sum(survey.counts.values())
    return survey


async def run_until_killed(program, *arguments):
    process = await asyncio.create_subprocess_exec(sys.executable, "-c", program, *arguments)
    assert await process.wait() == -signal.SIGKILL


async def surveyed_once_workers_have_lapsed(it):
    async with asyncio.timeout(30):
        while True:
            try:
                return await it.survey()
            except UsageError as error:
                if "has workers" not in str(error):
                    raise
            await asyncio.sleep(0.1)


def parked(queue):
    return Envelope(b"{}", {"FailedQueue": queue})


async def test_every_kind_of_message_is_copied_once_and_the_source_keeps_it(urls):
    source, target = urls
    odd = Envelope(b"\xff\x00", {"Text": "é", "Bytes": b"\xfe", "Number": 7, "Flag": True}, None, "gzip")
    same, event = Envelope(b"same", {}), Envelope(b"event", {"TypeName": "Old.Event"})
    async with connected(source) as old, connected(target) as new:
        await old.declare("shop", subscriptions=["Old.Event"])
        for envelope in (same, odd, same):
            await old.send("shop", envelope)
        await old.publish("Old.Event", event)
        await old.send("shop", Envelope(b"later", {}), delay=HOUR)
        await old.send("shop.Suspects", odd)
        for queue in ("billing", "shop"):
            await old.send("errors", parked(queue))
        await new.send("errors", parked("mail"))

        survey = await migrate(migration(source, target))
        await migrate(migration(source, target))

        readable = not source.startswith("amqp")
        assert survey.counts == {
            "queued messages": 4,
            "suspect messages": 1,
            "parked messages": 1,
            "delayed messages": int(readable),
            "subscriptions": int(readable),
        }
        assert any("hold 1 messages" in note for note in survey.notes) != readable
        assert [(it.envelope, it.published, it.redelivered) for it in await waiting(new)] == [
            (envelope, envelope is event, False) for envelope in (same, odd, same, event)
        ]
        assert await envelopes(new, "shop.Suspects") == [odd]
        assert await envelopes(new, "errors") == [parked("mail"), parked("shop")]
        assert await envelopes(old) == [same, odd, same, event]
        assert await envelopes(old, "errors") == [parked("billing"), parked("shop")]
        await new.publish("Old.Event", event)
        assert await new.depth("shop") == 4 + readable


@pytest.mark.slow
async def test_a_worker_on_the_target_handles_what_was_moved_and_nothing_early(urls):
    source, target = urls
    handled = {}

    def shop(url):
        bus = Bus("shop", transport=url, store="memory://")

        @bus.handler
        async def take(order: Order, context):
            handled.setdefault(order.number, []).append(time.time())

        @bus.handler
        async def hurry(order: RushOrder, context):
            handled.setdefault("rush", []).append(time.time())

        return bus

    delayed = not source.startswith("amqp")
    async with shop(source) as old:
        await old.send(Order(1), to="shop")
        await old.publish(RushOrder(2))
        due = time.time() + 2.5
        if delayed:
            await old.send(Order(3), to="shop", after=timedelta(seconds=2.5))
    await migrate(QueueMigration(shop(source), transport_from_url(target)))

    async with shop(target).consuming():
        await eventually(lambda: len(handled) == 3 + delayed)
    assert all(len(times) == 1 for times in handled.values())
    assert not delayed or handled[3][0] >= due


@pytest.mark.slow
async def test_a_killed_copy_goes_on_without_doubling_equal_messages(urls, files):
    source, target = urls
    sent = [Envelope(b"%d" % (number % 7), {}) for number in range(1100)]
    async with connected(source) as old, connected(target) as new:
        await old.send("shop", sent[0], delay=HOUR)
        await asyncio.gather(*(old.send("shop", envelope) for envelope in sent))
        await run_until_killed(KILLED_COPY, source, target)
        assert 0 < await new.depth("shop") < len(sent)

        it = migration(source, target)
        await surveyed_once_workers_have_lapsed(it)
        with pytest.raises(UsageError, match="The target lacks"):
            await it.verify()
        await migrate(it)
        assert await envelopes(new) == await envelopes(old) == sent
    if target.startswith("amqp"):
        assert any("hold 1 messages" in note for note in (await migration(target, files[1]).survey()).notes)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sqlite", "postgres", "redis"])
async def test_what_a_dead_worker_holds_is_copied_in_its_place(kind, request, files):
    source = request.getfixturevalue(FIXTURES[kind])
    sent = [Envelope(b"%d" % number, {}) for number in range(4)]
    async with connected(source) as old, connected(files[1]) as new:
        await asyncio.gather(*(old.send("shop", envelope) for envelope in sent))
        short = source if kind == "sqlite" else f"{source}{'&' if '?' in source else '?'}lease=1"
        await run_until_killed(KILLED_WORKER, short)
        await surveyed_once_workers_have_lapsed(it := migration(source, files[1]))
        await migrate(it)
        assert await envelopes(new) == sent


@pytest.mark.parametrize("side", ["source", "target"])
async def test_a_worker_on_either_side_is_refused(urls, side):
    async with connected(urls[side == "target"]) as connection, connection.consume("shop", print, prefetch=1):

        async def refused():
            try:
                await migration(*urls).survey()
            except UsageError as error:
                return f"on the {side} has workers" in str(error)

        await eventually(refused)


@pytest.mark.slow
async def test_an_idle_worker_on_sqlite_is_told_from_a_dead_one(files, tmp_path):
    def silence(sql):
        with closing(sqlite3.connect(tmp_path / "old.db")) as db, db:
            return db.execute(sql).rowcount

    async with connected(files[0]) as old, old.consume("shop", print, prefetch=1):
        await eventually(lambda: silence("UPDATE servicebus_consumers SET renewed_at = 1"))
        with pytest.raises(UsageError, match="has workers"):
            await migration(*files).survey()
    silence("INSERT INTO servicebus_consumers (queue, prefetch, renewed_at) VALUES ('shop', 1, 1)")
    await migrate(migration(*files))


async def test_other_messages_under_the_same_name_are_refused(urls):
    async with connected(urls[0]) as old, connected(urls[1]) as new:
        await old.send("shop", Envelope(b"ours", {}))
        await new.send("shop", Envelope(b"theirs", {}))
        with pytest.raises(UsageError, match="Queue 'shop' on the target has 1 messages"):
            await migration(*urls).survey()
        assert await new.depth("shop") == 1


@pytest.mark.parametrize("kind", ["sqlite", "postgres", "redis"])
async def test_the_source_under_another_address_is_refused(kind, request, tmp_path):
    url = request.getfixturevalue(FIXTURES[kind])
    (tmp_path / "link.db").symlink_to(tmp_path / "bus.db")
    alias = url.replace("127.0.0.1", "localhost").replace("bus.db", "link.db")
    assert alias != url
    async with connected(url):
        for target in (url, alias):
            with pytest.raises(ConfigurationError, match="already uses"):
                await migration(url, target).survey()


async def test_a_survey_makes_no_file_and_needs_shipped_transports(files, tmp_path):
    assert "The source has no queue 'shop'" in (await migration(*files).survey()).notes[0]
    assert not list(tmp_path.iterdir())
    with pytest.raises(ConfigurationError, match="InMemoryTransport"):
        await QueueMigration(Bus("shop", transport=files[0]), InMemoryTransport()).survey()


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        ("SET body = x'00' WHERE id = 1", "that the source does not have"),
        ("SET id = 9 WHERE id = 1", "in another order"),
        ("SET due_at = 0", "due too early"),
    ],
)
async def test_verifying_finds_a_copy_that_differs(files, tmp_path, damage, complaint):
    async with connected(files[0]) as old:
        await old.send("shop", Envelope(b"now", {}))
        await old.send("shop", Envelope(b"later", {}), delay=HOUR)
    await migrate(it := migration(*files))
    with closing(sqlite3.connect(tmp_path / "new.db")) as db, db:
        db.execute(f"UPDATE servicebus_messages {damage}")
    with pytest.raises(UsageError, match=complaint):
        await it.verify()


async def test_headers_that_the_target_cannot_hold_are_named(amqp_url, files):
    async with connected(amqp_url) as rabbit:
        await rabbit.send("shop", Envelope(b"{}", {"Seen": datetime(2030, 1, 1, tzinfo=UTC)}))
    assert any("such as 'Seen'" in note for note in (await migrate(migration(amqp_url, files[1]))).notes)

    async with connected(files[0]) as old:
        await old.declare("mail")
        await old.send("mail", Envelope(b"{}", {"MessageId": "m-1", "CC": "someone"}))
    with pytest.raises(MessageRefusedError, match=r"'m-1' of 'mail'.*header named CC"):
        await QueueMigration(Bus("mail", transport=files[0]), transport_from_url(amqp_url)).survey()


@pytest.mark.slow
async def test_quorum_queues_are_read_only_once_their_limit_is_known_to_be_lifted(amqp_url, files):
    quorum = f"{amqp_url}?queue_type=quorum"
    sent = [Envelope(b"%d" % number, {}) for number in range(600)]
    async with connected(files[0]) as old:
        await asyncio.gather(*(old.send("shop", envelope) for envelope in sent))
        await old.send("errors", parked("shop"))
    with pytest.raises(ConfigurationError, match="delivery_limit=lifted"):
        await migration(files[0], quorum).survey()
    await migrate(migration(files[0], f"{quorum}&delivery_limit=lifted"))
    with pytest.raises(ConfigurationError, match="delivery_limit=lifted"):
        await migration(quorum, files[1]).survey()
    await migrate(migration(f"{quorum}&delivery_limit=lifted", files[1]))
    async with connected(files[1]) as new:
        assert await envelopes(new) == sent
        assert await envelopes(new, "errors") == [parked("shop")]
