"""What is particular to PostgreSQL: its schema, JSONB, locks and settings."""

import asyncio
import json
import random
import subprocess
import sys
from datetime import UTC, datetime, timedelta
from urllib.parse import urlsplit

import psycopg
import pytest
from psycopg_pool import AsyncConnectionPool, ConnectionPool

from servicebus.errors import (
    ConcurrencyError,
    ConfigurationError,
    InvalidMessageError,
    StoredFormatError,
    StoreUnavailableError,
    UsageError,
)
from servicebus.ports import store as ports
from servicebus.ports.store import Place
from servicebus.stores import PostgresSagaStore, store_from_url
from servicebus.stores.postgres import database
from servicebus.testing.store_contract.documents import ORDER, at, load, record
from servicebus.testing.store_contract.timeouts import claim, due
from tests.stores.postgres_support import grant_as_documented, on_every_write, sessions_gone, sql


@pytest.fixture
async def store(postgres_url):
    async with PostgresSagaStore(postgres_url) as store:
        yield store


def set_default(url, setting):
    sql(url, f"ALTER DATABASE {urlsplit(url).path[1:]} SET {setting}")


@pytest.mark.parametrize("scheme", ["postgresql", "postgres"])
def test_a_url_gives_a_store_with_every_port_and_no_password_on_show(scheme):
    store = store_from_url(f"{scheme}://me:secret@127.0.0.1/shop")

    for port in (ports.ISagaStore, ports.IHousekeeping, ports.ISagaListing, ports.ITransactions):
        assert isinstance(store, port)
    assert isinstance(store.timeouts, ports.ITimeoutForecast)
    assert repr(store) == f"PostgresSagaStore('{scheme}://me:***@127.0.0.1/shop')"


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://me:se@cret@127.0.0.1/shop",
        "postgresql://me:se/cret@127.0.0.1/shop",
        "postgresql://me:12/cret@127.0.0.1/shop",
        "postgresql://me:se%cret@127.0.0.1/shop",
        "postgresql://me:secret@127.0.0.1/shop?unknown=1",
        "host=127.0.0.1 password=secret",
    ],
)
def test_a_malformed_url_is_refused_without_showing_its_password(url):
    with pytest.raises(ConfigurationError, match="URL is not valid") as refusal:
        PostgresSagaStore(url)

    assert "cret" not in str(refusal.value)


async def test_wrong_arguments_are_refused_with_the_reason(postgres_url):
    unopened = AsyncConnectionPool(postgres_url, open=False)
    for source, options, reason in (
        (ConnectionPool(postgres_url, open=False), {}, "AsyncConnectionPool, not a"),
        (unopened, {"max_connections": 2}, "Set max_size"),
        (postgres_url, {"max_connections": 0}, "1 or more"),
        (postgres_url, {"timeout": 5}, "timedelta"),
    ):
        with pytest.raises(ConfigurationError, match=reason):
            PostgresSagaStore(source, **options)
    with pytest.raises(UsageError, match=r"pool .* is not open"):
        await PostgresSagaStore(unopened).__aenter__()
    with pytest.raises(UsageError, match="not open"):
        await PostgresSagaStore(postgres_url).insert(ORDER, record("1"))


@pytest.mark.parametrize("module", ["psycopg", "psycopg_pool"])
def test_a_missing_driver_says_what_to_install(module):
    program = f"""
import sys; sys.modules[{module!r}] = None
from servicebus.stores import store_from_url
store_from_url("postgresql://127.0.0.1/shop")"""

    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)

    assert "ConfigurationError" in done.stderr.splitlines()[-1]
    assert "`postgres` extra" in done.stderr.splitlines()[-1]


@pytest.mark.parametrize("isolation", ["'read committed'", "serializable"])
async def test_many_workers_make_the_schema_at_once(postgres_url, isolation):
    set_default(postgres_url, f"default_transaction_isolation = {isolation}")

    async def work(key):
        async with PostgresSagaStore(postgres_url) as store:
            await store.insert(ORDER, record(key))

    await asyncio.gather(*(work(str(number)) for number in range(12)))

    assert sql(postgres_url, "SELECT * FROM servicebus_schema") == [("store", 1)]
    assert sql(postgres_url, "SELECT count(*) FROM servicebus_sagas") == [(12,)]


async def test_a_newer_schema_is_refused(store, postgres_url):
    sql(postgres_url, "UPDATE servicebus_schema SET version = 2")

    with pytest.raises(StoredFormatError, match=r"format 2.*Upgrade"):
        await PostgresSagaStore(postgres_url).__aenter__()


async def test_a_role_that_may_not_create_tables_can_use_them_once_they_exist(postgres_url):
    role = f"{urlsplit(postgres_url).path[1:]}_worker"
    sql(postgres_url, f"CREATE ROLE {role} LOGIN; REVOKE CREATE ON SCHEMA public FROM PUBLIC")
    limited = PostgresSagaStore(postgres_url.replace("postgres@", f"{role}@"))
    with pytest.raises(ConfigurationError, match=r"permission denied.*may create tables"):
        await limited.__aenter__()

    async with PostgresSagaStore(postgres_url):
        sql(postgres_url, "REVOKE USAGE ON SCHEMA public FROM PUBLIC")
        grant_as_documented(postgres_url, "postgresql.md", role, "worker")

    async with limited:
        await limited._check_for_worker("orders")
        await limited.update(ORDER, record("1"), await limited.insert(ORDER, record("1")))
        await limited.delete(ORDER, "1")
        await limited.timeouts.schedule(due("a", 1))
        assert await claim(limited.timeouts, 5) == ["a"]


async def test_the_search_path_picks_the_schema(postgres_url):
    sql(postgres_url, "CREATE SCHEMA bus")

    async with PostgresSagaStore(f"{postgres_url}?options=-csearch_path%3Dbus") as store:
        await store.insert(ORDER, record("1"))

    assert sql(postgres_url, "SELECT correlation_id FROM bus.servicebus_sagas") == [("1",)]


async def test_a_database_that_is_not_in_utf8_is_refused(postgres):
    postgres.execute("CREATE DATABASE latin TEMPLATE template0 ENCODING 'LATIN1'")

    with pytest.raises(ConfigurationError, match="encoding LATIN1"):
        await PostgresSagaStore(postgres.url("latin")).__aenter__()


@pytest.mark.parametrize(
    "value",
    [{"zebra": 1, "b": 2, "a": [{"y": "\0", "x": 2}]}, 1e16, [-1.5e22], -0.0, "\1\0\1\1\2 \\\0 \\u0001"],
)
async def test_what_jsonb_would_rewrite_comes_back_as_written(store, value):
    await store.insert(ORDER, record("1", effects={"a": 1}, value=value))
    await store.clear_effects(ORDER, "1", ["a"])

    [listed] = await store.list_sagas()
    for document in ((await load(store, "1")).data, listed.data):
        assert json.dumps(document["value"]) == json.dumps(value)


async def test_keys_with_the_escape_character_stay_apart_and_in_order(store):
    keys = ["\0", "\0\0", "\0\2", "\1", "\1\1", "\1\2", "\2"]
    await asyncio.gather(*(store.insert(ORDER, record(key, effects={key: 1})) for key in keys))

    await store.clear_effects(ORDER, "\0", ["\0"])

    assert [saga.key.correlation_id for saga in await store.list_sagas()] == keys
    assert sorted(await store.find_stranded(ORDER, at(1), 10)) == keys[1:]


async def test_a_row_can_be_queried_and_mended_in_sql(store, postgres_url):
    await store.insert(ORDER, record("1", lines={"tea": 1, "jam": 2}))

    sql(
        postgres_url,
        """UPDATE servicebus_sagas SET document = jsonb_set(document, '{lines,tea}', '5')
        WHERE document @> '{"lines": {"jam": 2}}'""",
    )

    assert (await load(store, "1")).data["lines"] == {"tea": 5, "jam": 2}


async def test_a_damaged_row_fails_only_its_own_load(store, postgres_url):
    for key in ("bad", "good"):
        await store.insert(ORDER, record(key))
    huge = "jsonb_build_object('n', (repeat('9', 400) || '.5')::numeric)"
    sql(postgres_url, f"UPDATE servicebus_sagas SET document = {huge} WHERE correlation_id = 'bad'")

    bad, good = await asyncio.gather(load(store, "bad"), load(store, "good"), return_exceptions=True)

    assert isinstance(bad, StoredFormatError)
    assert good.data == record("good")
    assert [saga.data for saga in await store.list_sagas()] == [{"correlationId": "bad"}, record("good")]


async def test_a_refused_document_fails_alone(store, postgres_url):
    sql(postgres_url, "ALTER TABLE servicebus_sagas ADD CHECK (NOT document ? 'forbidden')")
    too_long_for_the_index = random.Random(1).randbytes(4000).hex()
    bad = [record("a", forbidden=1), record("b", text="\ud800"), record(too_long_for_the_index)]
    good = [record(str(number)) for number in range(20)]

    verdicts = await asyncio.gather(*(store.insert(ORDER, d) for d in bad + good), return_exceptions=True)

    assert [type(verdict) for verdict in verdicts] == [InvalidMessageError] * 3 + [str] * 20
    assert len(await store.list_sagas()) == 20


@pytest.mark.parametrize(("characters", "commits"), [(database._BATCH_CHARACTERS, 1), (30_000, 4)])
async def test_concurrent_writes_share_a_commit_unless_it_would_be_huge(
    store, postgres_url, monkeypatch, characters, commits
):
    monkeypatch.setattr(database, "_BATCH_CHARACTERS", characters)

    await asyncio.gather(*(store.insert(ORDER, record(str(n), text="x" * 10_000)) for n in range(8)))

    assert sql(postgres_url, "SELECT count(DISTINCT xmin::text) FROM servicebus_sagas") == [(commits,)]


async def test_a_batch_takes_its_locks_in_key_order_whatever_the_calls(store, postgres_url):
    sql(postgres_url, "CREATE TABLE seen (n serial, key text)")
    on_every_write(
        postgres_url, "servicebus_sagas", "INSERT INTO seen (key) VALUES (NEW.correlation_id); RETURN NULL"
    )
    tokens = {key: await store.insert(ORDER, record(key)) for key in "bd"}
    sql(postgres_url, "DELETE FROM seen")

    await asyncio.gather(
        store.update(ORDER, record("d"), tokens["d"]),
        store.insert(ORDER, record("c")),
        store.update(ORDER, record("b"), tokens["b"]),
        store.insert(ORDER, record("a")),
    )

    assert sql(postgres_url, "SELECT string_agg(key, '' ORDER BY n) FROM seen") == [("abcd",)]


@pytest.mark.parametrize("isolation", ["'read committed'", "serializable"])
async def test_workers_that_race_for_the_same_rows_lose_no_update(postgres_url, isolation):
    set_default(postgres_url, f"default_transaction_isolation = {isolation}")
    keys = [str(number) for number in range(30)]

    async def add_one(store, key):
        while True:
            found = await load(store, key)
            try:
                await store.update(ORDER, record(key, n=found.data["n"] + 1), found.concurrency_token)
            except ConcurrencyError:
                continue
            return

    async def work(seed):
        async with PostgresSagaStore(postgres_url) as store:
            for _ in range(5):
                await asyncio.gather(*(add_one(store, key) for key in random.Random(seed).sample(keys, 30)))

    async with PostgresSagaStore(postgres_url) as store:
        await asyncio.gather(*(store.insert(ORDER, record(key, n=0)) for key in keys))
        await asyncio.gather(*map(work, range(4)))

        assert {saga.data["n"] for saga in await store.list_sagas()} == {20}


async def test_a_row_that_another_program_holds_stops_neither_other_saves_nor_claims(store, postgres_url):
    token = await store.insert(ORDER, record("held"))
    await asyncio.gather(store.timeouts.schedule(due("held", 1)), store.timeouts.schedule(due("free", 2)))

    with psycopg.connect(postgres_url) as other:
        other.execute("SELECT FROM servicebus_sagas FOR UPDATE")
        other.execute("SELECT FROM servicebus_timeouts WHERE id = 'held' FOR UPDATE")
        held, free = await asyncio.gather(
            store.update(ORDER, record("held"), token),
            store.insert(ORDER, record("free")),
            return_exceptions=True,
        )
        assert await claim(store.timeouts, 5) == ["free"]

    assert isinstance(held, ConcurrencyError)
    assert (await load(store, "free")).concurrency_token == free
    await store.update(ORDER, record("held"), token)


@pytest.mark.parametrize(("default", "used"), [("off", "on"), ("remote_apply", "remote_apply")])
async def test_every_commit_waits_for_the_disk_whatever_the_default(postgres_url, default, used):
    set_default(postgres_url, f"synchronous_commit = {default}")
    sql(postgres_url, "CREATE TABLE seen (setting text); CREATE TABLE mine (n int)")
    note = "INSERT INTO seen VALUES (current_setting('synchronous_commit')); RETURN NULL"

    async with PostgresSagaStore(postgres_url) as store:
        for table in ("servicebus_sagas", "servicebus_timeouts", "mine"):
            on_every_write(postgres_url, table, note)
        await store.insert(ORDER, record("1"))
        await store.timeouts.schedule(due("a", 1))
        await claim(store.timeouts, 5)
        async with store.transaction() as connection:
            await connection.execute("INSERT INTO mine VALUES (1)")

    assert sql(postgres_url, "SELECT setting FROM seen") == [(used,)] * 4


async def test_a_callers_pool_is_left_open_and_as_it_was(postgres_url):
    async with AsyncConnectionPool(postgres_url, min_size=1, max_size=1, open=False) as pool:
        async with PostgresSagaStore(pool) as store:
            await store.insert(ORDER, record("1"))

        async with pool.connection() as connection:
            assert connection.autocommit is False
            assert await (await connection.execute("SHOW lock_timeout")).fetchall() == [("0",)]


async def test_no_call_reads_a_whole_table_even_after_it_was_analyzed_empty(postgres_url):
    async def work(store, key):
        await store.update(ORDER, record(key), await store.insert(ORDER, record(key, effects={"a": 1})))
        await store.clear_effects(ORDER, key, ["a"])
        await load(store, key)
        await store.add_marks(f"record-{key}", ["a"])
        await store.find_marks(f"record-{key}", ["a"])
        await store.delete(ORDER, key)
        await store.timeouts.schedule(due(key, 1))
        assert await claim(store.timeouts, 5) == [key]
        await store.timeouts.next_due("orders")
        await store.timeouts.delete(key)
        await store.find_stranded(ORDER, at(5), 100)
        await store.find_expired(ORDER, at(5), 100)
        await store.backlog()
        await store.list_sagas(status="open", data_type=ORDER, after=(ORDER, "4"), limit=5)
        await store.newest_sagas(ORDER, limit=5)
        await store.newest_sagas(ORDER, statuses=["open", "failed"], before=Place(9000, "9"), limit=5)
        await store.count_started(ORDER, 19_990)

    async with PostgresSagaStore(postgres_url, max_connections=1) as store:
        sql(postgres_url, "VACUUM ANALYZE")
        for number in range(8):
            await work(store, f"early {number}")
        for_each = "FROM generate_series(1, 20000) AS n"
        sql(
            postgres_url,
            f"""INSERT INTO servicebus_sagas
            SELECT '{ORDER}', n, '', n, 'open', n, 0, NULL, NULL, '{{}}' {for_each};
            INSERT INTO servicebus_marks SELECT n, n {for_each};
            INSERT INTO servicebus_timeouts (id, endpoint, due_at, available_at, claims, payload)
            SELECT n, 'orders', 1e15, 1e15, 0, '' {for_each}""",
        )
        await work(store, "late")
        sql(postgres_url, "ANALYZE")
        await work(store, "analyzed")
        for narrowed in ({}, {"status": "open"}, {"status": "completed"}, {"data_type": ORDER}):
            await store.list_sagas(**narrowed, after=(ORDER, "4"), limit=5)

    await sessions_gone(postgres_url)
    rows_read = sql(postgres_url, "SELECT relname, seq_tup_read + idx_tup_fetch FROM pg_stat_user_tables")
    assert [(table, count) for table, count in rows_read if count > 1000] == []


async def test_a_locked_table_is_an_outage_and_no_conflict(postgres_url):
    async with PostgresSagaStore(postgres_url, timeout=timedelta(seconds=1)) as store:
        with psycopg.connect(postgres_url) as other:
            other.execute("LOCK servicebus_sagas")
            with pytest.raises(StoreUnavailableError, match="no answer in 1 s"):
                await store.insert(ORDER, record("1"))


async def test_the_servers_time_is_in_utc_whatever_its_zone_and_style(postgres_url):
    set_default(postgres_url, "timezone = 'Asia/Tokyo'")
    set_default(postgres_url, "datestyle = German")

    async with PostgresSagaStore(postgres_url) as store:
        before, told, after = datetime.now(UTC), await store._server_time(), datetime.now(UTC)

    assert before - timedelta(milliseconds=1) <= told <= after + timedelta(milliseconds=1)
    assert told.utcoffset() == timedelta(0)
