"""What is particular to the outbox in PostgreSQL: poolers, grants and restored copies."""

import asyncio

import pytest

from servicebus import ConfigurationError
from servicebus.stores import PostgresSagaStore
from tests.outbox.callers import KINDS, POOLED, done, orders, query, waiting
from tests.outbox.shop import relay_all, shop
from tests.outbox.test_transactions import placing, store_on_own_connections
from tests.servers.postgres import Postgres
from tests.stores.postgres_support import grant_as_documented, new_role
from tests.waiting import eventually

PSYCOPG = KINDS["psycopg"]


@pytest.mark.parametrize("kind", POOLED, indirect=True)
async def test_many_senders_share_a_poolers_sessions_and_a_schema_of_its_own(kind, url, pgbouncer):
    query(url, "CREATE SCHEMA bus")
    bus, _ = shop(f"{url}?options=-csearch_path%3Dbus")

    def sending(sender):
        async def script(app):
            for number in range(15):
                async with app.transaction():
                    await app.send(f"{sender} {number}")

        return script

    await asyncio.gather(*(kind.run(bus, url, sending(sender)) for sender in range(4)))

    worker, got = shop(f"{url}?options=-csearch_path%3Dbus")
    async with worker.consuming():
        await eventually(lambda: len(got) == 60)
    assert sorted(got) == sorted(f"{sender} {number}" for sender in range(4) for number in range(15))
    assert query(url, "SELECT schemaname FROM pg_tables WHERE tablename = 'servicebus_timeouts'") == ["bus"]


@pytest.mark.parametrize("kind", POOLED, indirect=True)
async def test_no_send_leaves_a_prepared_statement_in_a_poolers_session(kind, url):
    async def script(app):
        async with app.transaction():
            for number in range(10):
                await app.send(str(number))
            await done(app.execute("INSERT INTO orders SELECT name FROM pg_prepared_statements"))

    await kind.run(shop(url)[0], url, script)

    assert (len(waiting(url)), orders(url)) == (10, [])


async def test_the_documented_grants_are_enough_to_send(postgres_url):
    role, as_role = new_role(postgres_url)
    query(postgres_url, f"CREATE TABLE orders (id text); GRANT INSERT ON orders TO {role}")
    async with PostgresSagaStore(postgres_url):
        query(postgres_url, "REVOKE USAGE ON SCHEMA public FROM PUBLIC")
        grant_as_documented(postgres_url, "outbox.md", role, "app")

    await PSYCOPG.run(shop(as_role)[0], as_role, placing("A"))

    bus, got = shop(postgres_url)
    await relay_all(bus, postgres_url)
    assert got == ["A"]


async def test_a_restored_copy_is_refused_and_a_restarted_server_is_not(postgres):
    with Postgres() as server:
        query(url := server.url(), "CREATE TABLE orders (id text)")
        async with store_on_own_connections(url) as store, shop(store)[0] as on_a_pool:
            buses = [shop(url)[0], on_a_pool]
            await PSYCOPG.run(buses[0], url, placing("before"))

            with server.restored_copy() as copy:
                for bus in buses:
                    with pytest.raises(ConfigurationError, match=r"a copy of .* would never leave"):
                        await PSYCOPG.run(bus, copy.url(), placing("astray"))
                assert len(waiting(copy.url())) == 1

            server.stop()
            server.start()
            for bus in buses:
                await PSYCOPG.run(bus, url, placing("after"))

        assert (orders(url), len(waiting(url))) == (["after", "after", "before"], 3)
