import asyncio
import re
import sqlite3
from contextlib import closing
from datetime import timedelta

import pytest

from servicebus.errors import ConcurrencyError, DuplicateSagaError, StoredFormatError, UsageError
from servicebus.ports.store import SagaKey, TimeoutRecord
from servicebus.stores.sqlite import SqliteSagaStore
from servicebus.testing import store_contract as contract
from servicebus.testing.store_contract.documents import ORDER, at, record
from tests.drivers.sqlite_probes import one_commit, plan, sql, traced


@pytest.fixture
async def store(tmp_path):
    async with SqliteSagaStore(tmp_path / "sagas.db") as store:
        yield store


class TestSqlite(
    contract.SagaStoreContract,
    contract.TimeoutStoreContract,
    contract.HousekeepingContract,
    contract.SagaListingContract,
    contract.SagaSearchContract,
    contract.FieldIndexContract,
):
    pass


def test_it_touches_nothing_until_entered_and_reopens_on_another_loop(tmp_path):
    store = SqliteSagaStore(tmp_path / "sagas.db")
    assert list(tmp_path.iterdir()) == []

    async def insert(key):
        async with store:
            async with store:
                await store.insert(ORDER, record(key))
            return len(await store.list_sagas())

    assert [asyncio.run(insert("1")), asyncio.run(insert("2"))] == [1, 2]
    assert [file.name for file in tmp_path.iterdir()] == ["sagas.db"]
    with pytest.raises(UsageError, match="async with"):
        asyncio.run(store.find_by_correlation_id(ORDER, "1"))


async def test_a_key_that_cannot_be_stored_fails_alone(store):
    keys = ["1", "2", "\ud800", "4", "5"]
    verdicts = await one_commit(store.path, *(store.delete(ORDER, key) for key in keys))
    assert [verdict is None for verdict in verdicts] == [True, True, False, True, True]


@pytest.mark.parametrize("damage", ["'{\"cut'", "'[]'"])
async def test_a_damaged_document_fails_alone(store, damage):
    for key in "12":
        await store.insert(ORDER, record(key))
    sql(store.path, f"UPDATE servicebus_sagas SET document = {damage} WHERE correlation_id = '1'")
    bad, good = await asyncio.gather(
        *(store.find_by_correlation_id(ORDER, key) for key in "12"), return_exceptions=True
    )
    assert isinstance(bad, StoredFormatError)
    assert "'1' is damaged" in str(bad)
    assert good.data == record("2")
    assert [saga.data for saga in await store.list_sagas()] == [{"correlationId": "1"}, record("2")]


async def test_changes_to_one_saga_in_one_commit_apply_in_order(store):
    token = await store.insert(ORDER, record("1", effects={"a": 1}))
    _, stale, duplicate, _, reborn, _ = await one_commit(
        store.path,
        store.update(ORDER, record("1", count=1), token),
        store.update(ORDER, record("1", count=2), token),
        store.insert(ORDER, record("1")),
        store.delete(ORDER, "1"),
        store.insert(ORDER, record("1", count=3, effects={"b": 1, "c": 2})),
        store.clear_effects(ORDER, "1", ["b"]),
    )
    assert (type(stale), type(duplicate)) == (ConcurrencyError, DuplicateSagaError)
    found = await store.find_by_correlation_id(ORDER, "1")
    assert (found.data["count"], found.concurrency_token) == (3, reborn)
    assert [effect["id"] for effect in found.data["_saga"]["effects"]] == ["c"]


async def test_loads_and_idle_polls_do_not_wait_for_a_writer_or_see_its_work(store):
    await store.insert(ORDER, record("1"))
    with closing(sqlite3.connect(store.path)) as other:
        other.execute("DELETE FROM servicebus_sagas")
        assert await store.find_by_correlation_id(ORDER, "1") is not None
        assert await store.timeouts.claim_due("orders", at(1), 10, timedelta(seconds=1)) == []


async def test_no_call_scans_or_sorts_a_table(tmp_path, monkeypatch):
    statements = traced(monkeypatch)
    async with SqliteSagaStore(tmp_path / "sagas.db") as store:
        statements.clear()
        token = await store.insert(ORDER, record("1", effects={"a": 1}))
        await asyncio.gather(*(store.insert(ORDER, record(f"k{n}")) for n in range(100)))
        await asyncio.gather(*(store.find_by_correlation_id(ORDER, f"k{n}") for n in range(100)))
        await store.clear_effects(ORDER, "1", ["a"])
        token = await store.update(ORDER, record("1"), token)
        await store.add_marks("r", ["m"])
        await store.find_marks("r", ["m", "n"])
        await store.find_stranded(ORDER, at(1), 10)
        await store.find_expired(ORDER, at(1), 10)
        await store.delete_if_unchanged(ORDER, "1", token)
        await store.timeouts.schedule(TimeoutRecord("t", "orders", at(0), "{}"))
        await store.timeouts.next_due("orders")
        await store.timeouts.claim_due("orders", at(1), 10, timedelta(seconds=1))
        await store.timeouts.delete("t")
        for data_type in (None, ORDER):
            for status in (None, "open"):
                await store.list_sagas(data_type=data_type, status=status, after=SagaKey(ORDER, "k5"))
        steps = {step for statement in set(statements) for step in plan(store.path, statement)}

    assert {found for step in steps for found in re.findall(r"SEARCH (servicebus_\w+)", step)} == {
        "servicebus_sagas",
        "servicebus_marks",
        "servicebus_timeouts",
    }
    assert [step for step in steps if re.search("SCAN servicebus|AUTOMATIC|TEMP B-TREE", step)] == []


async def test_a_page_by_age_reads_only_its_own_stretch_of_an_index(tmp_path, monkeypatch):
    statements = traced(monkeypatch)
    async with SqliteSagaStore(tmp_path / "sagas.db") as store:
        await asyncio.gather(*(store.insert(ORDER, record(it, status=it)) for it in ("open", "failed")))
        statements.clear()
        assert len(await store.newest_sagas(ORDER)) == await store.count_started(ORDER, 0) == 2
        steps = [step for statement in set(statements) for step in plan(store.path, statement)]

    runs = [step for step in steps if "created_at" in step]
    assert len(runs) == 4
    assert all("COVERING INDEX servicebus_sagas_by_age (status=? AND data_type=? AND " in it for it in runs)
    assert sum("(created_at,correlation_id)<(?,?)" in it for it in runs) == 2
    assert [step for step in steps if re.search("SCAN servicebus|AUTOMATIC", step)] == []
