"""A failure is charged to its cause: the row, the handler, or the server."""

import asyncio
import subprocess
from contextlib import AsyncExitStack, suppress
from datetime import timedelta

import psycopg
import pytest
from psycopg_pool import AsyncConnectionPool

from servicebus import ConfigurationError, InvalidMessageError, RetryPolicy, StoreUnavailableError
from servicebus.stores import PostgresSagaStore
from servicebus.stores.postgres.blame import Blame
from servicebus.testing.store_contract.documents import ORDER, record
from servicebus.transports import InMemoryTransport
from tests.field.site import open_site, quickly
from tests.servers.pgbouncer import PgBouncer
from tests.servers.postgres import Postgres
from tests.stores.postgres_support import new_role, on_every_write, sql
from tests.transactional.ledger import Post, entries, ledger
from tests.waiting import eventually

CUT_THE_OTHERS = """
    SELECT pg_terminate_backend(pid, 30000) FROM pg_stat_activity
    WHERE datname = current_database() AND pid <> pg_backend_pid()"""

# One code for each class of errors in the appendix "PostgreSQL Error Codes", and those that stand out.
ROWS = (
    "09000 0F001 0Z002 10608 20000 21000 22001 22P05 23505 23514 24000 27000 2B000 2D000 2F003 34000 38000 "
)
ROWS += "39004 3B001 44000 54000 54001 P0001 P0004 U0001"
SERVERS = (
    "03000 08006 08P01 0A000 0B000 0L000 0P000 2200H 25006 25P03 26000 28000 28P01 3D000 3F000 40001 40003 "
)
SERVERS += (
    "40P01 42501 42883 42P01 53100 53200 53300 53400 55000 55006 57014 57P01 57P03 58030 72000 F0000 HV000 "
)
SERVERS += "XX000 XX001"


@pytest.mark.parametrize("after_a_lost_race", [False, True])
async def test_each_sqlstate_is_the_rows_fault_or_an_outage(postgres_url, after_a_lost_race):
    expected = dict.fromkeys(ROWS.split(), InvalidMessageError)
    expected |= dict.fromkeys(SERVERS.split(), StoreUnavailableError)
    got = {}
    async with PostgresSagaStore(postgres_url) as store:
        on_every_write(postgres_url, "servicebus_sagas", "RAISE 'no' USING ERRCODE = NEW.correlation_id")
        if after_a_lost_race:
            with pytest.raises(StoreUnavailableError):
                await store.insert(ORDER, record("40001"))
        for state in expected:
            [error] = await asyncio.gather(store.insert(ORDER, record(state)), return_exceptions=True)
            got[state] = type(error)

    assert got == expected


async def test_each_sqlstate_of_a_handlers_statement_is_its_own_unless_the_server_cannot_write(postgres_url):
    expected = dict.fromkeys([*ROWS.split(), *SERVERS.split()], "its own")
    expected |= dict.fromkeys(["53100", "53200", "58030"], "StoreUnavailableError")
    expected |= dict.fromkeys(["40001", "40P01"], "ConcurrencyError")

    async def fail(state):
        async with store.transaction() as connection:
            await connection.execute(f"DO $$ BEGIN RAISE 'no' USING ERRCODE = '{state}'; END $$")

    got = {}
    async with PostgresSagaStore(postgres_url) as store:
        for state in expected:
            [error] = await asyncio.gather(fail(state), return_exceptions=True)
            got[state] = "its own" if isinstance(error, psycopg.Error) else type(error).__name__

    assert got == expected


def test_no_class_of_the_drivers_table_of_sqlstates_is_left_out():
    kinds = [it for it in vars(psycopg.errors).values() if isinstance(it, type)]
    known = {state[:2] for it in kinds if isinstance(state := getattr(it, "sqlstate", None), str)}

    # "No data" is a warning.
    assert known - {state[:2] for state in f"{ROWS} {SERVERS}".split()} == {"02"}


def use_up_transaction_ids(server):
    """A forgotten prepared transaction keeps VACUUM from winning any back."""
    server.execute("ALTER SYSTEM SET max_prepared_transactions = 1")
    server.stop()
    server.start()
    server.execute("BEGIN; SELECT pg_current_xact_id(); PREPARE TRANSACTION 'forgotten'")
    server.stop()
    # The first id of the last file of commit statuses, a million short of wraparound.
    data, next_id = server.folder / "data", 2**31 - 2**20
    (data / "pg_xact" / "07FF").write_bytes(bytes(256 * 1024))
    (data / "pg_xact" / "07FF").chmod(0o666)
    subprocess.run([server.programs / "pg_resetwal", "-x", str(next_id), data], check=True, **server._as_user)
    server.start()


@pytest.mark.slow
async def test_a_server_that_has_run_out_of_transaction_ids_is_an_outage(postgres):
    async def write():
        async with store.transaction() as connection:
            await connection.execute("SELECT pg_current_xact_id()")

    with Postgres() as server:
        store = PostgresSagaStore(server.url())
        async with store:
            pass
        use_up_transaction_ids(server)

        async with store:
            with pytest.raises(StoreUnavailableError, match="wraparound"):
                await store.insert(ORDER, record("1"))
            with pytest.raises(StoreUnavailableError, match="wraparound"):
                await write()


@pytest.fixture(scope="module")
def server(postgres):
    with Postgres(password="secret") as server:
        yield server


REFUSALS = {
    "password": (
        "ALTER ROLE {role} PASSWORD 'new'",
        "ALTER ROLE {role} PASSWORD 'secret'",
        "authentication failed",
    ),
    "login": ("ALTER ROLE {role} NOLOGIN", "ALTER ROLE {role} LOGIN", "not permitted to log in"),
    "full": ("ALTER ROLE {role} CONNECTION LIMIT 0", "ALTER ROLE {role} CONNECTION LIMIT -1", "too many"),
    "database": (
        "ALTER DATABASE {name} RENAME TO away",
        "ALTER DATABASE away RENAME TO {name}",
        "does not exist",
    ),
    "read-only": (
        "ALTER ROLE {role} SET default_transaction_read_only = on",
        "ALTER ROLE {role} RESET ALL",
        "read-only",
    ),
    "grant": ("REVOKE {role}_writer FROM {role}", "GRANT {role}_writer TO {role}", "permission denied"),
}


@pytest.mark.parametrize(
    ("refusal", "callers_pool"), [*((it, False) for it in REFUSALS), ("password", True), ("read-only", True)]
)
async def test_a_refusal_in_mid_run_is_a_named_outage_and_spends_no_attempt(server, refusal, callers_pool):
    url = server.url(name := server.new_database())
    role, as_role = new_role(url)
    refuse, relent, cause = (it.format(role=role, name=name) for it in REFUSALS[refusal])
    entries(url, create=True)
    async with PostgresSagaStore(url):
        sql(url, f"CREATE ROLE {role}_writer ROLE {role}")
        sql(url, f"GRANT ALL ON ALL TABLES IN SCHEMA public TO {role}_writer")

    async with AsyncExitStack() as stack:
        pool = AsyncConnectionPool(as_role, min_size=2, open=False)
        source = await stack.enter_async_context(pool) if callers_pool else as_role
        store = PostgresSagaStore(source, timeout=timedelta(seconds=1))
        site = await stack.enter_async_context(open_site(InMemoryTransport(), store))
        bus, _ = ledger(transport=site.transport, store=store, retry=RetryPolicy(attempts=1))
        await stack.enter_async_context(bus.consuming())

        # This blocks the loop, so the worker cannot connect between the two.
        sql(url, CUT_THE_OTHERS)
        server.execute(refuse)
        for number in range(5):
            await bus.send(Post(str(number)))
        await eventually(lambda: not bus.ready)
        with pytest.raises(StoreUnavailableError, match=cause) as outage:
            await store.insert(ORDER, record("1"))
        server.execute(relent)
        await eventually(lambda: len(entries(url)) == 5)

        assert await site.poisoned() == []
    assert f"127.0.0.1:{server.port}/{name}" in str(outage.value)
    assert "secret" not in str(outage.value)


async def test_a_callers_pool_with_a_wrong_password_is_refused_at_the_start(server):
    async with AsyncConnectionPool(server.url().replace("secret", "wrong"), open=False) as pool:
        with pytest.raises(ConfigurationError, match="authentication failed"):
            await PostgresSagaStore(pool, timeout=timedelta(seconds=1)).__aenter__()


async def test_a_session_that_was_left_read_only_is_replaced(postgres_url):
    async with PostgresSagaStore(postgres_url, max_connections=2) as store:
        async with store.transaction() as connection:
            await connection.execute("SET default_transaction_read_only = on")
        with pytest.raises(StoreUnavailableError, match="read-only"):  # noqa: PT012
            for key in "ab":
                await store.insert(ORDER, record(key))

        for key in "cde":
            await store.insert(ORDER, record(key))
        assert {"c", "d", "e"} <= {saga.key.correlation_id for saga in await store.list_sagas()}


async def outlast(connection):
    """Until the other side has closed the connection."""
    said_goodbye = asyncio.Event()
    loop, socket = asyncio.get_running_loop(), connection.fileno()
    loop.add_reader(socket, said_goodbye.set)
    await said_goodbye.wait()
    loop.remove_reader(socket)


async def outlast_and_go_on(connection):
    await outlast(connection)
    await connection.execute("SELECT 1")


async def outlast_and_swallow(connection):
    with suppress(psycopg.Error):
        await outlast_and_go_on(connection)


async def outlast_and_wrap(connection):
    try:
        await outlast_and_go_on(connection)
    except psycopg.Error as error:
        raise RuntimeError("The ledger failed.") from error


def running(statement):
    return lambda connection: connection.execute(statement)


async def parked_after(url, misbehave):
    """The number of runs, and the reason."""
    runs = []

    async def hook(message, context):
        runs.append(context.attempt)
        await misbehave(context.transaction)

    entries(url, create=True)
    async with open_site(InMemoryTransport(), url) as site:
        bus, _ = ledger(hook, transport=site.transport, store=url, retry=quickly(2))
        async with bus.consuming():
            await bus.send(Post("a"))
            [parked] = await site.poisoned(1)
    assert entries(url) == []
    return len(runs), parked.reason


def limited(limit, misbehave):
    async def run(connection):
        await connection.execute(f"SET LOCAL {limit} = 50")
        await misbehave(connection)

    return run


IDLE = "idle_in_transaction_session_timeout"


@pytest.mark.parametrize("pooled", [False, True], ids=["direct", "pooled"])
@pytest.mark.parametrize(
    ("misbehave", "cause"),
    [
        (limited(IDLE, outlast), "idle-in-transaction timeout"),
        (limited(IDLE, outlast_and_go_on), "idle-in-transaction timeout"),
        (limited(IDLE, outlast_and_swallow), "idle-in-transaction timeout"),
        (limited(IDLE, outlast_and_wrap), "idle-in-transaction timeout"),
        (limited("statement_timeout", running("SELECT pg_sleep(60)")), "statement timeout"),
        (lambda connection: connection.close(), "closed"),
        (running("SET TRANSACTION READ ONLY"), "read-only transaction"),
        (running("SET LOCAL ROLE pg_monitor"), "permission denied"),
        (running("SET LOCAL search_path = tenant"), "does not exist"),
    ],
)
async def test_what_a_handler_does_to_its_transaction_spends_its_attempts(
    postgres_url, pgbouncer, pooled, misbehave, cause
):
    runs, reason = await parked_after(pgbouncer.before(postgres_url) if pooled else postgres_url, misbehave)

    # A save that is denied is tried twice for each attempt, in case the store's own rights had lapsed.
    assert (runs, cause in reason) == (4 if "unable to save" in reason else 2, True), reason


@pytest.mark.parametrize(
    ("limit", "misbehave", "cause"),
    [
        ("idle_transaction_timeout", outlast, "idle transaction timeout"),
        ("idle_transaction_timeout", outlast_and_swallow, "idle transaction timeout"),
        ("query_timeout", running("SELECT pg_sleep(10)"), "query timeout"),
    ],
)
async def test_outlasting_a_poolers_limit_spends_attempts(postgres, postgres_url, limit, misbehave, cause):
    async with PostgresSagaStore(postgres_url):
        with PgBouncer(postgres, **{limit: 1}) as pooler:
            runs, reason = await parked_after(pooler.before(postgres_url), misbehave)

    assert (runs, cause in reason) == (2, True), reason


async def test_outlasting_transaction_timeout_spends_attempts(postgres_url):
    """It is new in PostgreSQL 17. On any version, a function that fails ends the session with its code."""
    fatal = """SET LOCAL exit_on_error = on; DO $$ BEGIN RAISE 'too long' USING ERRCODE = '25P04'; END $$"""

    runs, reason = await parked_after(postgres_url, running(fatal))

    assert (runs, "outlasted a limit" in reason) == (2, True), reason


@pytest.mark.parametrize("by", ["another", "itself"])
async def test_a_transaction_that_is_always_cut_for_no_known_reason_is_parked_in_the_end(postgres_url, by):
    async def be_cut(connection):
        if by == "itself":
            await connection.execute("SELECT pg_terminate_backend(pg_backend_pid())")
        sql(postgres_url, "SELECT pg_terminate_backend(%s, 30000)", connection.info.backend_pid)

    runs, reason = await parked_after(postgres_url, be_cut)

    assert (runs, "3 times in a row" in reason) == (6, True), reason


@pytest.mark.parametrize("trouble", ["cut", "revoked", "revoked for a moment"])
async def test_what_the_server_does_to_a_running_handler_spends_no_attempt(
    postgres_url, trouble, monkeypatch
):
    role, as_role = new_role(postgres_url)
    entries(postgres_url, create=True)
    grant = f"GRANT ALL ON ALL TABLES IN SCHEMA public TO {role}"
    async with PostgresSagaStore(postgres_url):
        sql(postgres_url, grant)
    runs, store_works = [], Blame._store_works
    if trouble == "revoked for a moment":
        monkeypatch.setattr(Blame, "_store_works", lambda *it: sql(postgres_url, grant) or store_works(*it))

    async def hook(message, context):
        runs.append(context.attempt)
        if len(runs) == 1 and trouble != "cut":
            sql(postgres_url, f"REVOKE ALL ON servicebus_sagas FROM {role}")
        elif len(runs) < 3 and trouble == "cut":
            sql(postgres_url, CUT_THE_OTHERS)
            try:
                await context.transaction.execute("SELECT 1")
            except psycopg.Error as error:
                raise RuntimeError("The ledger failed.") from error

    async with open_site(InMemoryTransport(), as_role) as site:
        bus, _ = ledger(hook, transport=site.transport, store=as_role, retry=RetryPolicy(attempts=1))
        async with bus.consuming():
            await bus.send(Post("a"))
            await eventually(lambda: runs and (trouble != "revoked" or not bus.ready))
            if trouble == "revoked":
                sql(postgres_url, grant)
            await site.events(1)
        assert await site.poisoned() == []

    assert (entries(postgres_url), set(runs)) == (["a"], {1})
