"""A bus on PostgreSQL alone: its one URL, its tables, its rights, and what it says when they are wrong."""

import asyncio
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import psycopg
import pytest
from psycopg_pool import AsyncConnectionPool

from servicebus import (
    BrokerUnavailableError,
    Bus,
    ConfigurationError,
    ConsumeContext,
    Process,
    ProcessContext,
    ProcessData,
    StoredFormatError,
)
from servicebus.stores import PostgresSagaStore, SqliteSagaStore
from servicebus.timers.outbox import OutboxRows
from servicebus.transports import PostgresTransport
from tests.field.site import saga
from tests.release import dumps
from tests.servers.programs import free_port
from tests.stores.postgres_support import grant_as_documented, new_role, sql
from tests.waiting import eventually


@dataclass
class Placed:
    order_id: str


@dataclass
class OrderData(ProcessData):
    placed: int = 0


def shop(transport=None, **settings):
    bus = Bus("shop", transport=transport, **settings)
    order = Process("Order", OrderData, correlate_by="order_id")

    @order.starts_with
    async def placed(message: Placed, data: OrderData, context: ProcessContext):
        data.placed += 1

    bus.include(order)
    return bus, order


async def place_an_order(bus, order):
    async with bus.consuming():
        await bus.send(Placed("1"))
        assert (await saga(bus, order, "1", lambda data: data.placed)).placed == 1


async def test_one_variable_moves_the_queues_and_the_sagas(postgres_url, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SERVICEBUS_TRANSPORT", postgres_url)

    await place_an_order(*shop())

    assert sql(
        postgres_url, "SELECT document -> 'placed' FROM servicebus_sagas WHERE correlation_id = '1'"
    ) == [(1,)]
    assert list(tmp_path.iterdir()) == []


def test_a_store_that_is_named_stays_the_store(tmp_path, monkeypatch):
    monkeypatch.setenv("SERVICEBUS_STORE", f"sqlite:///{tmp_path}/bus.db")

    assert isinstance(shop("postgresql://127.0.0.1/shop")[0].store, SqliteSagaStore)


async def test_the_transport_and_the_store_keep_to_one_pools_limit(postgres_url):
    role, as_role = new_role(postgres_url)
    # The one beside the pool renews the leases.
    sql(postgres_url, f"GRANT CREATE ON SCHEMA public TO {role}; ALTER ROLE {role} CONNECTION LIMIT 2")
    bus, order = shop(as_role, store=PostgresSagaStore(as_role, max_connections=1))

    await place_an_order(bus, order)


async def test_it_runs_on_the_callers_pool_and_leaves_it_open(postgres_url):
    async with AsyncConnectionPool(postgres_url, min_size=1, max_size=3, open=False) as pool:
        await place_an_order(*shop(PostgresTransport(pool)))

        async with pool.connection() as connection:
            assert connection.autocommit is False


async def test_many_workers_make_the_tables_at_once(postgres_url):
    async def start():
        async with PostgresTransport(postgres_url).connect() as connection, PostgresSagaStore(postgres_url):
            await connection.declare("q", subscriptions=["A", "B"], error_queue="errors")

    await asyncio.gather(*(start() for _ in range(12)))

    assert sql(postgres_url, "SELECT * FROM servicebus_schema ORDER BY 1") == [("store", 1), ("transport", 1)]


async def test_a_database_of_the_first_release_gains_the_queues_beside_its_sagas(postgres_url):
    stored = Path(__file__).parents[1] / "release/stored/1/postgresql.sql"
    dumps.Postgres(postgres_url).load(stored.read_text(encoding="utf-8"))
    sagas = "SELECT * FROM servicebus_sagas WHERE data_type NOT LIKE 'shop.Order%' ORDER BY 1, 2"
    before = sql(postgres_url, sagas)
    sql(postgres_url, "CREATE SCHEMA earlier")

    async with PostgresTransport(f"{postgres_url}?options=-csearch_path%3Dearlier,public").connect() as it:
        await it.declare("q")

    assert sql(postgres_url, sagas) == before != []
    assert sql(postgres_url, "SELECT name FROM public.servicebus_queues") == [("q",)]


async def test_a_worker_needs_only_the_documented_grants_and_is_told_which_it_lacks(postgres_url):
    role, as_role = new_role(postgres_url)
    with pytest.raises(
        ConfigurationError, match=r"permission denied.*Open it once as a role that may create"
    ):
        await place_an_order(*shop(as_role))
    async with PostgresTransport(postgres_url).connect(), PostgresSagaStore(postgres_url):
        for block in (0, 1):
            grant_as_documented(postgres_url, "postgresql.md", role, "worker", block)
    await place_an_order(*shop(as_role))

    sql(postgres_url, f"REVOKE DELETE ON servicebus_messages FROM {role}")
    with pytest.raises(ConfigurationError, match=f"GRANT DELETE ON public.servicebus_messages TO {role};"):
        await place_an_order(*shop(as_role))


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ("UPDATE servicebus_schema SET version = 2", StoredFormatError, "transport's tables .* format 2"),
        ("DROP TABLE servicebus_queues", ConfigurationError, "servicebus_queues"),
        ("DROP TABLE servicebus_messages", ConfigurationError, "servicebus_messages"),
        ("DROP FUNCTION servicebus_consume", ConfigurationError, "servicebus_consume"),
        ("DELETE FROM servicebus_schema", ConfigurationError, "already exists"),
    ],
)
async def test_a_wrong_schema_is_refused_in_one_line(postgres_url, change, error, words):
    async with PostgresTransport(postgres_url).connect():
        sql(postgres_url, change)

    with pytest.raises(error, match=words) as refusal:
        await place_an_order(*shop(postgres_url))

    assert "\n" not in str(refusal.value)


async def test_a_wrong_database_or_port_is_named_without_the_password(postgres, caplog):
    cases = [
        (postgres.port, ConfigurationError, 'database "nowhere" does not exist'),
        (free_port(), BrokerUnavailableError, "Connection refused"),
    ]
    for port, error, words in cases:
        with pytest.raises(error, match=words) as refusal:
            async with PostgresTransport(f"postgresql://postgres:secret@127.0.0.1:{port}/nowhere").connect():
                pass
        assert "secret" not in str(refusal.value)
    assert [it.getMessage() for it in caplog.records if it.name == "psycopg.pool"] == []


async def test_the_url_gives_the_lease_and_the_size_of_the_one_pool(postgres_url):
    url = f"{postgres_url}?lease=600&application_name=shop&max_connections=4"
    bus, _ = shop(url)
    long_leases = "SELECT FROM servicebus_consumers WHERE expires_at / 1000 > extract(epoch FROM now()) + 290"

    async with bus.consuming():
        await eventually(lambda: sql(postgres_url, long_leases))

    assert bus.store._server.size == 4
    assert PostgresSagaStore(url, max_connections=7)._server.size == 7


@pytest.mark.parametrize(
    ("url", "settings"),
    [
        ("postgresql://me:sec/ret@127.0.0.1/db", {}),
        ("postgresql://127.0.0.1/db?leash=5", {}),
        ("postgresql://127.0.0.1/db?lease=5s", {}),
        ("postgresql://127.0.0.1/db?max_connections=many", {}),
        ("postgresql://127.0.0.1/db", {"lease": 5}),
        ("postgresql://127.0.0.1/db", {"lease": timedelta(milliseconds=5)}),
        ("postgresql://127.0.0.1/db", {"max_connections": 0}),
    ],
)
def test_wrong_settings_are_refused_at_once(url, settings):
    with pytest.raises(ConfigurationError):
        PostgresTransport(url, **settings)


@pytest.mark.parametrize("blocking", [False, True], ids=["async", "blocking"])
async def test_a_send_in_the_callers_transaction_does_not_wait_for_a_poll(
    postgres_url, monkeypatch, blocking
):
    monkeypatch.setattr(OutboxRows, "poll_seconds", 3600)
    worker, web = (Bus("shop", transport=postgres_url, outbox=True) for _ in range(2))
    got = []

    @worker.handler
    async def placed(message: Placed, context: ConsumeContext):
        got.append(message.order_id)

    async def send(key, connection):
        if blocking:
            web.blocking().send(Placed(key), to="shop", transaction=connection)
        else:
            await web.send(Placed(key), to="shop", transaction=connection)

    listening = "SELECT FROM pg_stat_activity WHERE datname = current_database() AND query ~ '^ *\\s*UPDATE'"
    async with worker.consuming():
        await eventually(lambda: sql(postgres_url, listening))
        with psycopg.connect(postgres_url) as connection:
            for key in ("rolled back", "1", "2", "3"):
                await send(key, connection)
                if key == "rolled back":
                    connection.rollback()
                else:
                    connection.commit()
                    await eventually(lambda key=key: key in got)

    assert got == ["1", "2", "3"]
