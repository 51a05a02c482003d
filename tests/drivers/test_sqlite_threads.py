"""The file's work does not depend on the event loop's pool of threads, and leaves no lock behind."""

import asyncio
import sqlite3
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from servicebus import StoreUnavailableError
from servicebus.stores import SqliteSagaStore
from servicebus.testing.store_contract.documents import ORDER, record


async def save(store, key):
    async with store.transaction():
        await store.insert(ORDER, record(key))


async def test_a_store_opens_commits_and_closes_while_hung_calls_fill_the_loops_pool(tmp_path):
    async def use():
        async with SqliteSagaStore(tmp_path / "bus.db") as store:
            await save(store, "1")
            return await store.list_sagas()

    loop, released = asyncio.get_running_loop(), threading.Event()
    loop.set_default_executor(ThreadPoolExecutor(1))
    hung = loop.run_in_executor(None, released.wait, 30)
    try:
        assert len(await use()) == 1
        assert not hung.done()
    finally:
        released.set()


async def test_a_transaction_gives_up_on_a_locked_file_and_the_next_one_works(tmp_path, monkeypatch):
    monkeypatch.setattr(sys.modules["servicebus.drivers.sqlite.transaction"], "LOCK_WAIT_SECONDS", 0.1)
    async with SqliteSagaStore(tmp_path / "bus.db") as store:
        with closing(sqlite3.connect(store.path)) as other:
            other.execute("BEGIN IMMEDIATE")
            with pytest.raises(StoreUnavailableError, match="locked"):
                await save(store, "1")
        await save(store, "1")
