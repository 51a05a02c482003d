"""The commands, given a PostgreSQL transport and no store."""

import asyncio
import subprocess
import sys

import pytest

from servicebus.stores import PostgresSagaStore
from servicebus.testing.store_contract.documents import ORDER, record
from tests.servers.programs import free_port
from tests.stores.postgres_support import sql


def test_the_sagas_are_read_from_the_transports_database_unless_a_store_is_named(
    cli, postgres_url, monkeypatch
):
    async def save():
        async with PostgresSagaStore(postgres_url) as store:
            await store.insert(ORDER, record("A-17"))

    asyncio.run(save())

    assert "A-17" in cli("sagas", "list", "--transport", postgres_url).stdout
    monkeypatch.setenv("SERVICEBUS_TRANSPORT", postgres_url)
    assert "A-17" in cli("sagas", "list").stdout
    monkeypatch.setenv("SERVICEBUS_STORE", "sqlite:///other.db")
    assert "There is no database at" in cli("sagas", "list").stderr


def test_the_doctor_examines_both_parts_of_an_empty_database_and_makes_neither(cli, postgres_url):
    result = cli("doctor", "--transport", postgres_url)

    assert result.returncode == 1
    assert "no message tables yet" in result.stdout
    assert "no saga tables yet" in result.stdout
    assert sql(postgres_url, "SELECT tablename FROM pg_tables WHERE schemaname = 'public'") == []


@pytest.mark.parametrize("wrong", ["database", "port"])
def test_workers_with_a_wrong_url_give_one_line(postgres, wrong, pytestconfig):
    url, code, cause = {
        "database": (postgres.url("shpo"), 3, 'database "shpo" does not exist'),
        "port": (f"postgresql://postgres@127.0.0.1:{free_port()}/shop", 4, "Connection refused"),
    }[wrong]
    arguments = [
        sys.executable,
        "-m",
        "servicebus",
        "run",
        "samples.shop.stock",
        "--workers=2",
        "--transport",
        url,
    ]

    done = subprocess.run(arguments, cwd=pytestconfig.rootpath, capture_output=True, text=True, timeout=60)

    [line] = done.stderr.splitlines()
    assert (done.returncode, done.stdout) == (code, "")
    assert line.startswith("Error: PostgreSQL at 127.0.0.1:")
    assert cause in line
