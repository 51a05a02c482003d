"""`servicebus demo` on PostgreSQL alone, which holds the user's own queues and sagas."""

import asyncio
import json
import subprocess
import sys

from servicebus.messages.envelope import Envelope
from servicebus.stores import PostgresSagaStore
from servicebus.testing.store_contract.documents import ORDER, record
from servicebus.testing.store_contract.timeouts import due
from servicebus.transports import PostgresTransport
from tests.stores.postgres_support import sql
from tests.waiting import eventually

TABLES = ("sagas", "marks", "timeouts", "queues", "subscriptions", "consumers", "messages")


async def test_it_passes_and_leaves_only_the_users_data(postgres_url, tmp_path):
    def contents():
        return [sql(postgres_url, f"TABLE servicebus_{table}") for table in TABLES]

    async with PostgresSagaStore(postgres_url) as store:
        await store.insert(ORDER, record("1"))
        await store.add_marks("record-1", ["a"])
        await store.timeouts.schedule(due("a", 1))
    async with PostgresTransport(postgres_url).connect() as connection:
        await connection.declare("orders", subscriptions=["Placed"], error_queue="errors")
        await connection.publish("Placed", Envelope(b"{}", {}))
    before = contents()
    command = [sys.executable, "-m", "servicebus", "demo", "--transport", postgres_url, "--json"]

    done = await asyncio.to_thread(subprocess.run, command, cwd=tmp_path, capture_output=True, text=True)

    assert done.returncode == 0, done.stdout + done.stderr
    report = json.loads(done.stdout)
    assert (report["ok"], report["orders"], report["workers_killed"], report["faults"]) == (True, 300, 1, [])
    assert contents() == before
    # The sagas were in PostgreSQL too, and not in a temporary file.
    inserted = "SELECT n_tup_ins FROM pg_stat_user_tables WHERE relname = 'servicebus_sagas'"
    await eventually(lambda: sql(postgres_url, inserted)[0][0] > 300)
