"""A temporary queue lasts while its owner renews it. Whoever next declares a queue removes the lapsed."""

import asyncio
import sqlite3
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial

from servicebus.drivers.sqlite import Database
from servicebus.errors import BrokerUnavailableError
from servicebus.transports.sqlite import tables

LIFE_MILLISECONDS = 60_000

# A route of kind 'expiry' has a time for its name.
_LAPSED = "SELECT queue FROM servicebus_routes WHERE kind = 'expiry' AND CAST(name AS INTEGER) < ?"
_FORGET_EXPIRY = "DELETE FROM servicebus_routes WHERE kind = 'expiry' AND queue = ?"


@asynccontextmanager
async def temporary_queue(database: Database, queue: str) -> AsyncIterator[None]:
    async def keep_renewing() -> None:
        while True:
            await asyncio.sleep(LIFE_MILLISECONDS / 4000)
            with suppress(BrokerUnavailableError):
                await database.change(partial(_renew, queue=queue))

    await database.change(partial(_renew, queue=queue))
    renewing = asyncio.create_task(keep_renewing(), name=f"renew {queue}")
    try:
        yield
    finally:
        renewing.cancel()
        with suppress(BrokerUnavailableError):
            await database.change(partial(tables.remove, queue=queue))


def remove_lapsed(db: sqlite3.Connection) -> None:
    for (queue,) in db.execute(_LAPSED, (tables.now(),)).fetchall():
        tables.remove(db, queue)


def _renew(db: sqlite3.Connection, queue: str) -> None:
    db.execute(_FORGET_EXPIRY, (queue,))
    tables.declare(db, [("queue", queue, queue), ("expiry", str(tables.now() + LIFE_MILLISECONDS), queue)])
    remove_lapsed(db)
