"""1,000 messages, each sent twice, are 1,000 rows, though workers are killed and the database restarts."""

import asyncio
import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from servicebus import Bus
from tests.contrib.sqlalchemy.books import Post, books, names, with_tables
from tests.field.site import open_site
from tests.servers.postgres import Postgres
from tests.waiting import eventually

pytestmark = pytest.mark.slow

NAMES = [f"{n:04}" for n in range(1000)]
# With one attempt, an outage that spent it would park the message. Half the runs commit, as repositories do.
WORKER = """
import asyncio
from servicebus import RetryPolicy
from tests.contrib.sqlalchemy.books import books

async def commit(session, context):
    if int(context.message_id) % 2:
        await session.commit()

asyncio.run(books(commit, retry=RetryPolicy(attempts=1)).run())
"""


@pytest.mark.parametrize("store", ["sqlite", "postgresql"])
async def test_no_row_is_missing_or_doubled(store, amqp_url, tmp_path):
    def start():
        env = os.environ | {"SERVICEBUS_TRANSPORT": amqp_url, "SERVICEBUS_STORE": url}
        process = subprocess.Popen([sys.executable, "-c", WORKER], env=env, cwd=Path(__file__).parents[3])
        stack.enter_context(process)
        stack.callback(process.kill)
        return process

    async def written(count):
        async def enough():
            await asyncio.sleep(0.05)  # Each look opens a connection, and would starve the worker.
            return len(names(url)) >= count

        await eventually(enough, within=90)

    with ExitStack() as stack:
        server = stack.enter_context(Postgres()) if store == "postgresql" else None
        url = with_tables(server.url() if server else f"sqlite:///{tmp_path}/books.db")
        async with open_site(amqp_url, url) as site, Bus("sender", transport=amqp_url) as sender:
            await site.connection.declare("books", error_queue="errors")
            # Each copy comes soon after the first, so that the two race.
            for at in range(0, len(NAMES), 10):
                twice = NAMES[at : at + 10] * 2
                await asyncio.gather(*(sender.send(Post(it), to="books", message_id=it) for it in twice))

            for count in (100, 300):
                worker = start()
                await written(count)
                worker.kill()
                worker.wait()
            worker = start()
            await written(500)
            if server:
                await asyncio.to_thread(server.kill)
                await asyncio.to_thread(server.start)
            assert len(names(url)) < len(NAMES), "The faults came too late to test anything."

            await written(len(NAMES))
            worker.kill()
            worker.wait()
            # A worker that stops gives back what it had not handled, so every copy is seen to its end.
            while True:
                async with books(transport=amqp_url, store=url).consuming():
                    await site.drained("books")
                if not await site.connection.depth("books"):
                    break
            assert await site.poisoned() == []
        assert names(url) == NAMES
