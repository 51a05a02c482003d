"""The PostgreSQL transport among dead workers, damaged rows, outages and poolers."""

import asyncio
import multiprocessing
import re
import time
from contextlib import AsyncExitStack
from datetime import timedelta

import psycopg
import pytest

from servicebus import BrokerUnavailableError, MessageRefusedError, UsageError
from servicebus.drivers.postgres.statements import to_json
from servicebus.messages import headers as h
from servicebus.testing.transport_contract.support import consuming, depth_becomes, fill, numbered, numbers
from servicebus.transports import PostgresTransport
from servicebus.transports.postgres import consumer, cursor
from tests.servers.postgres import Postgres
from tests.servers.rabbitmq_clients import Relay
from tests.stores.postgres_support import sql
from tests.waiting import eventually

SECOND = timedelta(seconds=1)


def connect(url, **settings):
    return PostgresTransport(url, lease=SECOND, **settings).connect()


@pytest.fixture(params=["postgres", "pgbouncer"])
def url(request, postgres_url):
    if request.param == "postgres":
        return postgres_url
    return request.getfixturevalue("pgbouncer").before(postgres_url)


def hold(url, holding, blocked):
    """Take three messages. If `blocked`, then keep the event loop from running."""

    async def main():
        async with connect(url) as connection, consuming(connection, "q", prefetch=3) as inbox:
            await inbox.take(3)
            holding.set()
            time.sleep(60) if blocked else await asyncio.sleep(60)

    asyncio.run(main())


@pytest.fixture
def holder():
    spawn, started = multiprocessing.get_context("spawn"), []

    async def start(url, *, blocked=False):
        holding = spawn.Event()
        started.append(spawn.Process(target=hold, args=(url, holding, blocked)))
        started[-1].start()
        await eventually(holding.is_set)
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.join()


async def leases_pass(url, count):
    """Wait until the server's clock is that many leases on."""
    [(until,)] = sql(url, "SELECT now() + %s", count * SECOND)
    await eventually(lambda: sql(url, "SELECT now() > %s", until) == [(True,)])


async def test_a_worker_whose_loop_is_blocked_keeps_its_messages_until_it_is_killed(url, holder):
    async with connect(url) as connection:
        await connection.declare("q")
        await fill(connection, "q", 3)
        worker = await holder(url, blocked=True)
        async with consuming(connection, "q") as inbox:
            await leases_pass(url, 3)
            assert inbox.unread.empty()
            in_transaction = (
                "SELECT FROM pg_stat_activity WHERE datname = current_database() AND state ~ 'in tr'"
            )
            assert sql(url, in_transaction) == []

            worker.kill()

            returned = await inbox.take(3, ack=True)
    assert (numbers(returned), {it.redelivered for it in returned}) == ([0, 1, 2], {True})


async def test_a_dead_workers_messages_count_as_waiting_with_no_worker_left(postgres_url, holder):
    async with connect(postgres_url) as connection:
        await connection.declare("q")
        await fill(connection, "q", 4)
        worker = await holder(postgres_url)
        assert await connection.depth("q") == 1

        worker.kill()

        await depth_becomes(connection, "q", 4)


async def test_a_worker_that_lost_its_lease_cannot_remove_what_another_now_holds(postgres_url):
    with Relay(postgres_url) as relay:
        async with connect(relay.url, timeout=SECOND) as cut_off, connect(postgres_url) as other:
            await other.declare("q")
            await fill(other, "q", 1)
            async with consuming(cut_off, "q") as first:
                [stale] = await first.take(1)
                relay.partition()
                async with consuming(other, "q") as second:
                    [fresh] = await second.take(1)
                    stale.ack()
                    await eventually(lambda: not first.consumer.active)
                    relay.heal()
                    await eventually(lambda: first.consumer.active)

                    assert (fresh.held, sql(postgres_url, "SELECT FROM servicebus_messages")) == (True, [()])
                assert numbers(await first.take(1)) == [0]


@pytest.mark.slow
async def test_a_crash_of_the_server_loses_no_confirmed_send_and_takes_no_message_from_its_worker():
    with Postgres() as server:
        server.execute("ALTER SYSTEM SET synchronous_commit = off")
        server.execute("ALTER SYSTEM SET wal_writer_delay = '10s'")
        server.execute("SELECT pg_reload_conf()")
        async with connect(server.url()) as connection:
            await connection.declare("q")
            await connection.declare("later")
            await fill(connection, "q", 2)
            async with consuming(connection, "q") as inbox:
                held = await inbox.take(2)
                await fill(connection, "later", 50)
                server.kill()
                held[0].ack()
                with pytest.raises(BrokerUnavailableError, match="PostgreSQL at"):
                    await connection.send("q", numbered(7))
                await eventually(lambda: not inbox.consumer.active)
                await asyncio.to_thread(server.start)
                await eventually(lambda: inbox.consumer.active)

                assert (held[1].held, await connection.depth("later")) == (True, 50)
                held[1].ack()
                await connection.send("q", numbered(2))
                assert numbers(await inbox.take(1, ack=True)) == [2]
            assert await connection.depth("q") == 0


async def test_closing_does_not_wait_for_a_partition_to_heal(postgres_url):
    with Relay(postgres_url) as relay:
        async with asyncio.timeout(30), connect(relay.url, timeout=SECOND) as connection:
            await connection.declare("q")
            await fill(connection, "q", 1)
            async with connection.temporary_queue("replies"), consuming(connection, "q") as inbox:
                [delivery] = await inbox.take(1)
                relay.partition()
                delivery.ack()
                sending = connection.send("q", numbered(1))
        with pytest.raises(BrokerUnavailableError):
            await sending


async def test_a_damaged_row_comes_whole_and_holds_up_no_other(postgres_url):
    async with connect(postgres_url) as connection:
        await connection.declare("q")
        await fill(connection, "q", 3)
        sql(postgres_url, "UPDATE servicebus_messages SET properties = '\\xc1' WHERE body = '1'")
        async with consuming(connection, "q") as inbox:
            taken = await inbox.take(3)

    assert numbers(taken) == [0, 1, 2]
    assert [h.UNREADABLE in it.envelope.headers for it in taken] == [False, True, False]
    assert taken[1].envelope.headers["DamagedProperties"] == b"\xc1"


async def test_a_row_that_another_transaction_has_locked_holds_up_no_other(postgres_url):
    async with connect(postgres_url) as connection:
        await connection.declare("q")
        await fill(connection, "q", 3)
        with psycopg.connect(postgres_url) as other:
            other.execute("SELECT FROM servicebus_messages WHERE body = '0' FOR UPDATE")
            async with consuming(connection, "q") as inbox:
                assert numbers(await inbox.take(2, ack=True)) == [1, 2]
                other.rollback()
                assert numbers(await inbox.take(1)) == [0]


async def test_a_row_that_commits_long_after_later_ones_is_found(postgres_url, monkeypatch):
    monkeypatch.setattr(cursor, "_COMMITTED_WITHIN", 0)
    async with connect(postgres_url) as connection:
        await connection.declare("q")
        with psycopg.connect(postgres_url) as slow:
            slow.execute("INSERT INTO servicebus_messages (queue, properties, body) VALUES ('q', '', '9')")
            async with consuming(connection, "q") as inbox:
                for number in range(3):
                    await connection.send("q", numbered(number))
                    await inbox.take(1, ack=True)
                slow.commit()
                assert numbers(await inbox.take(1)) == [9]


async def test_a_worker_that_is_always_full_takes_returned_messages_before_its_backlog(
    postgres_url, monkeypatch
):
    monkeypatch.setattr(cursor, "_COMMITTED_WITHIN", 0)
    async with connect(postgres_url) as connection:
        await connection.declare("q")
        await fill(connection, "q", 9)
        async with AsyncExitStack() as other:
            await (await other.enter_async_context(consuming(connection, "q", prefetch=2))).take(2)
            async with consuming(connection, "q", prefetch=1) as inbox:
                [busy] = await inbox.take(1)
                await other.aclose()
                await leases_pass(postgres_url, 1.5)

                busy.ack()

                assert numbers(await inbox.take(3, ack=True)) == [0, 1, 3]


async def test_an_acknowledgement_of_a_locked_row_holds_up_no_other_and_is_not_forgotten(postgres_url):
    async with connect(postgres_url) as connection:
        await connection.declare("q")
        await fill(connection, "q", 3)
        with psycopg.connect(postgres_url) as other:
            async with consuming(connection, "q", prefetch=1) as inbox:
                [locked] = await inbox.take(1)
                other.execute("SELECT FROM servicebus_messages WHERE body = '0' FOR UPDATE")
                locked.ack()
                assert numbers(await inbox.take(2, ack=True)) == [1, 2]

                other.rollback()

                await eventually(lambda: sql(postgres_url, "SELECT FROM servicebus_messages") == [])
                assert inbox.unread.empty()


async def test_a_server_that_stood_still_evicts_only_a_worker_that_was_silent_before(postgres_url):
    async with connect(postgres_url):
        silent_for = "(VALUES (1, 8000), (2, 9000), (3, 14000)) AS _(id, silent)"
        ends = "extract(epoch FROM now()) * 1000 - silent + 5000"
        sql(postgres_url, f"INSERT INTO servicebus_consumers SELECT id, 'q', {ends} FROM {silent_for}")
    look = consumer.Request(1, "q", 5000, 0, 0, 1, [], [], False, False, evict=True, skip_locked=False)

    sql(postgres_url, "SELECT servicebus_consume('public', %s::jsonb)", to_json([look]))

    assert sql(postgres_url, "SELECT id FROM servicebus_consumers ORDER BY 1") == [(1,), (2,)]


async def test_a_claim_that_was_planned_for_an_empty_table_reads_only_what_it_takes(postgres_url):
    async with connect(postgres_url) as connection:
        await connection.declare("q")
        await fill(connection, "q", 2000)
        sql(postgres_url, "DELETE FROM servicebus_messages")
        sql(postgres_url, "VACUUM ANALYZE servicebus_messages")
        await fill(connection, "q", 1000)
    look = consumer.Request(1, "q", 5000, 100, 0, 1, [], [], True, False, evict=False, skip_locked=False)
    notices = []

    with psycopg.connect(postgres_url) as session:
        session.add_notice_handler(lambda notice: notices.append(notice.message_primary))
        session.execute("LOAD 'auto_explain'")
        for setting in ("min_duration = 0", "nested_statements = on", "analyze = on", "level = notice"):
            session.execute(f"SET auto_explain.log_{setting}")
        session.execute("SELECT servicebus_consume('public', %s::jsonb)", [to_json([look])])

    counts = re.findall(r"(?:Rows Removed by [\w ]+: |actual time=\S+ rows=)(\d+)", "".join(notices))
    assert max(map(int, counts)) == 101  # The last row says when to look again.


async def test_a_consumer_that_outlives_its_connection_is_told_and_can_be_left(postgres_url):
    async with asyncio.timeout(30), AsyncExitStack() as later:
        async with connect(postgres_url) as connection:
            await connection.declare("q")
            inbox = await later.enter_async_context(consuming(connection, "q"))

        assert isinstance(await inbox.consumer.failure(), UsageError)


async def test_a_send_that_a_constraint_refuses_fails_alone(postgres_url):
    async with connect(postgres_url) as connection:
        await connection.declare("q")
        sql(postgres_url, "ALTER TABLE servicebus_messages ADD CHECK (body <> '1')")

        results = await asyncio.gather(
            *(connection.send("q", numbered(number)) for number in range(3)), return_exceptions=True
        )

        assert [type(it) for it in results] == [type(None), MessageRefusedError, type(None)]
        assert await connection.depth("q") == 2


async def test_a_refused_send_does_not_undo_the_last_acknowledgements_of_a_worker(postgres_url):
    async with connect(postgres_url) as connection:
        await connection.declare("q")
        await fill(connection, "q", 1)
        sql(postgres_url, "ALTER TABLE servicebus_messages ADD CHECK (body <> '1')")
        async with consuming(connection, "q") as inbox:
            [delivery] = await inbox.take(1)
            delivery.ack()
            refused = connection.send("q", numbered(1))
        with pytest.raises(MessageRefusedError):
            await refused

    assert sql(postgres_url, "SELECT FROM servicebus_messages") == []


async def test_another_connections_send_wakes_a_consumer_that_does_not_poll(postgres_url, monkeypatch):
    for name in ("_FULL_LOOK_EVERY", "_LONGEST_BETWEEN_FULL_LOOKS", "_LONGEST_POLL", "_SHORTEST_POLL"):
        monkeypatch.setattr(consumer, name, 3600)
    async with connect(postgres_url) as worker, connect(postgres_url) as sender:
        await worker.declare("q", subscriptions=["Event"])
        async with consuming(worker, "q") as inbox:
            for number in range(3):
                await sender.send("q", numbered(number))
                await inbox.take(1)
                await sender.publish("Event", numbered(number))
                await inbox.take(1)


async def test_many_sends_share_their_commits_and_their_notices(postgres_url):
    with psycopg.connect(postgres_url, autocommit=True) as listener:
        listener.execute("LISTEN servicebus")
        async with connect(postgres_url) as connection:
            await connection.declare("q")
            await fill(connection, "q", 500)
        listener.execute("NOTIFY servicebus, 'the end'")
        notices = [notice.payload for notice in listener.notifies(stop_after=2)]

    assert notices[1] == "the end"
    assert sql(postgres_url, "SELECT count(DISTINCT xmin::text) FROM servicebus_messages") == [(1,)]


@pytest.mark.parametrize("isolation", ["read committed", "serializable"])
async def test_racing_workers_take_each_message_once(url, postgres_url, isolation):
    database = postgres_url.rpartition("/")[2]
    sql(postgres_url, f"ALTER DATABASE {database} SET default_transaction_isolation = '{isolation}'")
    taken = []

    def receive(delivery):
        taken.append(delivery)
        delivery.ack()

    async def work():
        async with PostgresTransport(url).connect() as connection:
            await connection.declare("q")
            async with connection.consume("q", receive, prefetch=7):
                await fill(connection, "q", 150)
                await eventually(lambda: len(taken) >= 600)

    await asyncio.gather(*(work() for _ in range(4)))

    assert sorted(numbers(taken)) == sorted(list(range(150)) * 4)
    assert sql(postgres_url, "SELECT FROM servicebus_messages") == []
