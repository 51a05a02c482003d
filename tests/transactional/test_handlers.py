import asyncio
import signal
import sqlite3
import sys
from datetime import timedelta
from pathlib import Path
from unittest.mock import AsyncMock

import pytest
from motor.motor_asyncio import AsyncIOMotorClient

from servicebus import Bus, ConfigurationError, RetryPolicy, UsageError
from servicebus.engine.commit import INLINE_MARKS
from servicebus.engine.sweeper import Sweeper
from servicebus.pipeline.retry import conflict_delay
from servicebus.stores import InMemorySagaStore, MongoSagaStore
from servicebus.testing import Harness
from servicebus.transports import InMemoryTransport
from tests.field.site import consuming, open_site, quickly, saga
from tests.processes.albums import Upload, albums, images
from tests.servers.mongodb import ReplicaSet, fresh_name
from tests.transactional.ledger import Deposit, Post, entries, ledger


@pytest.fixture(scope="module")
def replica_set():
    with ReplicaSet() as started:
        # So that a killed worker's locks go in seconds, and not after a minute.
        started.members[0].command("setParameter", 1, transactionLifetimeLimitSeconds=4)
        yield started


@pytest.fixture(params=["sqlite", "postgresql", "mongodb"])
def url(request, tmp_path):
    if request.param == "sqlite":
        url = f"sqlite:///{tmp_path}/ledger.db"
    elif request.param == "postgresql":
        url = request.getfixturevalue("postgres_url")
    else:
        url = request.getfixturevalue("replica_set").url(fresh_name())
    entries(url, create=True)
    return url


@pytest.fixture
async def site(url):
    async with open_site(InMemoryTransport(), url) as site:
        yield site


def on(site, hook=None, **options):
    return ledger(hook, **{"transport": site.transport, "store": site.store, "retry": quickly()} | options)


async def test_a_plain_handlers_writes_happen_once_however_often_its_message_comes(site):
    buses = [on(site)[0] for _ in range(2)]
    async with consuming(*buses):
        await asyncio.gather(*(buses[0].send(Post(name), message_id=name) for name in "aaabbbc"))
        await site.drained("ledger")
        await site.events(3)

    assert entries(site.store) == ["a", "b", "c"]
    assert len(await site.events()) == 3


async def test_a_failed_run_keeps_none_of_its_writes(site):
    async def fail(message, context):
        if message.name == "never" or context.attempt < 3:
            raise ConnectionError("of some other server")

    bus, account = on(site, fail, retry=quickly(4))
    async with bus.consuming():
        for message in (Post("third time"), Post("never"), Deposit("x", "never"), Deposit("x", "deposit")):
            await bus.send(message)
        assert [parked.error_type for parked in await site.poisoned(2)] == ["ConnectionError"] * 2
        assert (await saga(bus, account, "x")).deposits == 1
        assert await site.counts(2) == [0, 1]

    assert entries(site.store) == ["deposit", "third time"]


async def test_racing_workers_keep_one_row_for_each_change_of_a_saga(site):
    (first, account), (second, _) = on(site, concurrency=4), on(site, concurrency=4)
    names = [f"{n:03}" for n in range(INLINE_MARKS + 10)]
    async with consuming(first, second):
        for name in names:
            await first.send(Deposit("x", name), message_id=name)
        await saga(first, account, "x", lambda data: data.deposits >= len(names))
        await first.send(Deposit("x", names[0]), message_id=names[0])
        await first.send(Deposit("x", "last"))
        assert await site.counts(len(names) + 1) == list(range(1, len(names) + 2))

    assert entries(site.store) == [*names, "last"]


@pytest.mark.parametrize("url", ["postgresql"], indirect=True)
async def test_a_repeat_on_another_worker_sends_its_event_again_which_is_no_new_event(site, monkeypatch):
    """The race above ends like this when its first message loses, and is applied last."""
    # The first worker has not yet cleared its effect, so the second cannot know that it was sent.
    monkeypatch.setattr(Sweeper, "clear_confirmed", AsyncMock())
    (first, _), (second, _) = on(site), on(site)
    async with first.consuming():
        await first.send(Deposit("x", "000"), message_id="000")
        await site.holds("events", 1)
    async with second.consuming():
        await second.send(Deposit("x", "000"), message_id="000")
        await site.holds("events", 2)
        counts, _ = await asyncio.gather(site.counts(2), second.send(Deposit("x", "last")))

    assert counts == [1, 2]
    assert len(await site.messages("events")) == 3
    assert entries(site.store) == ["000", "last"]


@pytest.mark.parametrize("message", [Post("once"), Deposit("x", "once")], ids=["plain", "saga"])
async def test_sigkill_around_the_commit_leaves_one_row_and_one_event(url, amqp_url, tmp_path, message):
    program = "import asyncio, tests.transactional.ledger as it; asyncio.run(it.dying_bus().run())"
    env = {"SERVICEBUS_TRANSPORT": amqp_url, "SERVICEBUS_STORE": url, "PYTHONPATH": str(Path.cwd())}
    async with open_site(amqp_url, url) as site:
        bus, _ = on(site)
        async with bus:
            await bus.send(message)
        for rows in ([], [], ["once"]):
            worker = await asyncio.create_subprocess_exec(
                sys.executable, "-c", program, env=env, cwd=tmp_path
            )
            try:
                assert await asyncio.wait_for(worker.wait(), 60) == -signal.SIGKILL
            finally:
                if worker.returncode is None:
                    worker.kill()
            assert entries(url) == rows
            assert await site.events() == {}
        async with bus.consuming():
            assert len(await site.events(1)) == 1

    assert entries(url) == ["once"]


def test_a_message_outlasts_the_locks_of_a_killed_workers_transaction():
    shortest = (conflict_delay(n, jitter=0) for n in range(1, RetryPolicy().conflict_attempts))

    assert sum(shortest, timedelta(0)) > timedelta(seconds=90)


async def test_a_handler_cannot_commit_its_writes_apart_from_its_mark(tmp_path):
    async def commit(message, context):
        context.transaction.row_factory = sqlite3.Row
        if message.name == "commits":
            with context.transaction:
                pass

    entries(url := f"sqlite:///{tmp_path}/ledger.db", create=True)
    async with open_site(InMemoryTransport(), url) as site:
        bus, _ = on(site, commit, retry=RetryPolicy(attempts=1))
        async with bus.consuming():
            await bus.send(Post("commits"))
            await bus.send(Post("fine"))
            assert "The bus commits context.transaction" in (await site.poisoned(1))[0].reason
            await site.events(1)

    assert entries(url) == ["fine"]


async def test_it_works_on_the_callers_motor_database(replica_set):
    entries(url := replica_set.url(fresh_name()), create=True)
    client = AsyncIOMotorClient(url)
    try:
        bus, _ = ledger()
        async with Harness(bus, store=MongoSagaStore(client.get_default_database())) as harness:
            for _ in range(2):
                await harness.deliver(Post("a"), message_id="same")
    finally:
        client.close()

    assert entries(url) == ["a"]


async def test_a_standalone_mongodb_is_refused_at_start_up(mongo_url):
    bus, _ = ledger(transport="memory://", store=mongo_url)

    with pytest.raises(ConfigurationError, match=r"is a standalone.*replica set"):
        await bus.run()


async def test_a_store_with_no_transactions_is_refused_unless_a_harness_has_a_stand_in():
    bus, _ = ledger(transport="memory://", store=InMemorySagaStore())
    with pytest.raises(ConfigurationError, match="post has transactional=True, and InMemorySagaStore has no"):
        bus.check()

    stand_in = sqlite3.connect(":memory:")
    stand_in.execute("CREATE TABLE entries (name TEXT)")
    async with Harness(bus, transaction=stand_in) as harness:
        await harness.deliver(Post("a"))
    assert stand_in.execute("SELECT * FROM entries").fetchall() == [("a",)]
    stand_in.close()


async def test_only_an_async_handler_that_asked_for_a_transaction_has_one():
    bus = Bus("ledger")

    def blocking(message: Post, context): ...

    (refused := Bus("ledger", store="sqlite:///unused.db")).handler(blocking, transactional=True)
    with pytest.raises(ConfigurationError, match="Make it an `async def`"):
        refused.check()

    @bus.handler
    async def forgot(message: Post, context):
        context.transaction.execute("SELECT 1")

    async with Harness(bus) as harness:
        with pytest.raises(UsageError, match="Register it with transactional=True"):
            await harness.deliver(Post("a"))


async def test_transactional_handlers_write_and_read_the_pages_of_a_scatter(site):
    process = albums(start={"transactional": True}, gather={"transactional": True})
    bus = images(site.bus(process, name="images"))
    async with bus.consuming():
        await bus.send(Upload("a", 450))

        assert (await saga(bus, process, "a", lambda it: it.gathers)).resized == [*range(450)]


async def test_on_cancel_runs_in_a_transaction_if_it_asks_to(site):
    process, given = albums(), []

    @process.on_cancel(transactional=True)
    async def cancelled(reason, data, context):
        given.append(context.transaction)

    bus = images(site.bus(process, name="images"))
    async with bus.consuming():
        await bus.send(Upload("a", 0))
        await saga(bus, process, "a", lambda it: it.gathers)

        assert await bus.cancel(process, "a", "No.")

    assert given
    assert None not in given
