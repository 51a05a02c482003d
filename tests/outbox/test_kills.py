"""SIGKILL around the caller's commit, and in the relay: the row and the message, both or neither."""

import asyncio
import signal
import sys
from datetime import timedelta
from pathlib import Path

import pytest

from servicebus import Bus
from servicebus.ports.clock import SystemClock
from tests.outbox.callers import KINDS, and_pooled, orders, waiting
from tests.outbox.shop import relay_all, shop
from tests.outbox.test_transactions import kinds
from tests.waiting import eventually

pytestmark = pytest.mark.slow


class AfterTheLease(SystemClock):
    def now(self):
        return super().now() + timedelta(seconds=31)


async def killed(*arguments):
    child = await asyncio.create_subprocess_exec(
        sys.executable, "-m", "tests.outbox.shop", *arguments, cwd=Path(__file__).parents[2]
    )
    assert await child.wait() == -signal.SIGKILL


@pytest.mark.parametrize(
    "name",
    and_pooled(
        ["sqlite3", "django-sqlite", "psycopg", "django-postgres", "async-session-postgres", "pymongo"]
    ),
)
async def test_a_killed_web_process_leaves_both_or_neither(name, new_database, request):
    url = new_database(KINDS[name].server)
    for point in ("saved", "sent", "committed"):
        await killed("web", name, url, point)
        if KINDS[name].server == "mongo":
            # The server would end the dead client's transaction itself, but only after a minute.
            request.getfixturevalue("replicas").primary().command("killAllSessions", [])

    bus, got = shop(url)
    await relay_all(bus, url)
    assert got == orders(url) == ["committed"]


@kinds("sqlite3", "psycopg", "pymongo")
@pytest.mark.parametrize(("point", "copies"), [("claimed", 1), ("confirmed", 2)])
async def test_a_killed_relay_is_taken_over_under_the_same_id(kind, url, point, copies, tmp_path):
    transport = f"sqlite:///{tmp_path}/broker.db"

    async def script(app):
        async with app.transaction():
            await app.send("A", to="sink")

    await kind.run(shop(url)[0], url, script)
    async with Bus("sink", transport=transport) as sink, sink.transport.connect() as wire:
        await killed("worker", transport, url, point)
        assert (len(waiting(url)), await wire.depth("sink")) == (1, copies - 1)

        async with Bus("shop", transport=transport, outbox=url, clock=AfterTheLease()).consuming():
            await eventually(lambda: not waiting(url))

        async with wire.browse("sink") as deliveries:
            ids = [delivery.envelope.message_id async for delivery in deliveries]
    assert (len(ids), len(set(ids))) == (copies, 1)
