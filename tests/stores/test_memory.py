import asyncio
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from servicebus.errors import ConcurrencyError, ConfigurationError, InvalidMessageError
from servicebus.stores import InMemorySagaStore, store_from_url
from servicebus.testing import store_contract as contract
from servicebus.testing.store_contract.documents import ORDER, at, record


@pytest.fixture
def store():
    return InMemorySagaStore()


class TestMemory(
    contract.SagaStoreContract,
    contract.TimeoutStoreContract,
    contract.HousekeepingContract,
    contract.SagaListingContract,
    contract.SagaSearchContract,
    contract.FieldIndexContract,
):
    pass


async def add_one(store):
    found = await store.find_by_correlation_id(ORDER, "1")
    await store.update(ORDER, record("1", count=found.data["count"] + 1), found.concurrency_token)


async def test_callers_really_race(store):
    await store.insert(ORDER, record("1", count=0))

    verdicts = await asyncio.gather(add_one(store), add_one(store), return_exceptions=True)

    assert [type(verdict) for verdict in verdicts] == [type(None), ConcurrencyError]


def test_two_event_loops_lose_no_update(store):
    async def add_many():
        wins = 0
        while wins < 300:
            (verdict,) = await asyncio.gather(add_one(store), return_exceptions=True)
            wins += verdict is None

    asyncio.run(store.insert(ORDER, record("1", count=0)))
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(asyncio.run, [add_many(), add_many()]))

    assert asyncio.run(store.find_by_correlation_id(ORDER, "1")).data["count"] == 600


async def test_a_record_saved_many_times_is_stranded_once(store):
    await store.insert(ORDER, record("quiet", effects={"a": 2}))
    token = await store.insert(ORDER, record("busy"))
    for _ in range(200):
        token = await store.update(ORDER, record("busy", effects={"a": 1}), token)

    assert await store.find_stranded(ORDER, at(5), 10) == ["busy", "quiet"]


async def test_a_document_that_is_not_json_is_refused(store):
    with pytest.raises(InvalidMessageError, match="plain JSON"):
        await store.insert(ORDER, {"correlationId": "1", "value": object()})


def test_a_memory_url_gives_a_memory_store():
    assert isinstance(store_from_url("memory://"), InMemorySagaStore)


@pytest.mark.parametrize("url", ["mysql://app:hunter2@db/x", "app:hunter2@db", "app:hunter2@db://x", ""])
def test_an_unknown_url_lists_the_schemes_and_hides_the_password(url):
    with pytest.raises(
        ConfigurationError, match="memory://, sqlite:///, postgresql://, mongodb://"
    ) as raised:
        store_from_url(url)

    assert "hunter2" not in str(raised.value)


def test_the_memory_store_loads_no_driver():
    code = "import sys; from servicebus.stores import InMemorySagaStore; sys.exit('pymongo' in sys.modules)"

    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_the_contracts_run_in_strict_asyncio_mode(tmp_path):
    (tmp_path / "test_mine.py").write_text(
        "import pytest_asyncio\n"
        "from servicebus.stores import InMemorySagaStore\n"
        "from servicebus.testing.store_contract import SagaStoreContract, TimeoutStoreContract\n"
        "class TestMine(SagaStoreContract, TimeoutStoreContract):\n"
        "    @pytest_asyncio.fixture\n"
        "    async def store(self):\n"
        "        yield InMemorySagaStore()\n"
    )

    command = [sys.executable, "-m", "pytest", "-q", "--asyncio-mode=strict"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    assert run.returncode == 0, run.stdout
    assert "skipped" not in run.stdout
