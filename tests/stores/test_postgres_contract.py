"""The contracts, on both ways of reaching PostgreSQL, directly and through a pooler."""

from contextlib import asynccontextmanager

import pytest
from psycopg import AsyncClientCursor
from psycopg.rows import dict_row
from psycopg_pool import AsyncConnectionPool

from servicebus.stores import PostgresSagaStore
from servicebus.testing import store_contract as contract
from tests.stores.postgres_support import sql


@pytest.fixture(scope="module")
def plain_url(postgres):
    return postgres.url(postgres.new_database())


@pytest.fixture(scope="module")
def awkward_url(postgres):
    """A database whose text is not in Python's order, and whose every transaction is serializable."""
    postgres.execute("CREATE DATABASE awkward TEMPLATE template0 LOCALE_PROVIDER icu ICU_LOCALE 'en-US'")
    postgres.execute("ALTER DATABASE awkward SET default_transaction_isolation = serializable")
    postgres.execute("ALTER DATABASE awkward SET standard_conforming_strings = off")
    yield postgres.url("awkward")
    postgres.execute("DROP DATABASE awkward WITH (FORCE)")


@asynccontextmanager
async def emptied(database):
    async with PostgresSagaStore(database) as store:
        async with store.transaction() as connection:
            for table in ("sagas", "marks", "timeouts"):
                await connection.execute(f"DELETE FROM servicebus_{table}")
        yield store


class Contracts(
    contract.SagaStoreContract,
    contract.TimeoutStoreContract,
    contract.HousekeepingContract,
    contract.SagaListingContract,
    contract.SagaSearchContract,
    contract.FieldIndexContract,
):
    pass


class TestUrl(Contracts):
    @pytest.fixture
    async def store(self, plain_url):
        async with emptied(plain_url) as store:
            yield store


class TestCallersPool(Contracts):
    @pytest.fixture
    async def store(self, awkward_url):
        habits = {"row_factory": dict_row, "cursor_factory": AsyncClientCursor}
        pool = AsyncConnectionPool(awkward_url, kwargs=habits, min_size=1, max_size=4, open=False)
        async with pool, emptied(pool) as store:
            yield store


class TestUrlThroughPgBouncer(Contracts):
    @pytest.fixture
    async def store(self, pgbouncer, plain_url):
        sql(plain_url, "CREATE SCHEMA IF NOT EXISTS bus")
        async with emptied(f"{pgbouncer.before(plain_url)}?options=-csearch_path%3Dbus") as store:
            yield store


class TestCallersPoolThroughPgBouncer(Contracts):
    @pytest.fixture
    async def store(self, pgbouncer, awkward_url):
        eager = {"prepare_threshold": 0}
        pool = AsyncConnectionPool(pgbouncer.before(awkward_url), kwargs=eager, max_size=4, open=False)
        async with pool, emptied(pool) as store:
            yield store
