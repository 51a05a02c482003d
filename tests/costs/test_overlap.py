"""The worker and MongoDB work at the same time, and do not take turns."""

import asyncio

from pymongo import AsyncMongoClient

from servicebus.stores import MongoSagaStore
from tests.stores.commands import Commands

KEYS = [f"order-{number}" for number in range(500)]


async def test_the_first_saves_leave_while_the_rest_of_a_batch_of_loads_is_handled(mongo_url):
    commands, writes_sent = Commands(), []

    async def handle(key):
        assert await store.find_by_correlation_id("Order", key) is None
        writes_sent.append(sum("bulkWrite" in command for command in commands))
        await store.insert("Order", {"correlationId": key})

    async with (
        AsyncMongoClient(mongo_url, event_listeners=[commands]) as client,
        MongoSagaStore(client.get_default_database()) as store,
    ):
        await asyncio.gather(*map(handle, KEYS))

    assert sum("find" in command for command in commands) == 1
    assert writes_sent[0] == 0 < writes_sent[-1]
