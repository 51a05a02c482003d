"""What a backlog costs a whole worker, counted in commands to MongoDB."""

import asyncio
from collections import Counter

from pymongo import AsyncMongoClient

from servicebus.formats.heartbeats import HEARTBEATS
from servicebus.stores import MongoSagaStore
from servicebus.transports import InMemoryTransport
from tests.core.counting import Add, Open, counter
from tests.field.site import open_site
from tests.stores.commands import Commands

KEYS = [f"order-{number}" for number in range(1000)]


async def test_a_backlog_shares_its_round_trips_and_writes_once_for_each_message(mongo_url):
    commands = Commands()
    async with (
        AsyncMongoClient(mongo_url, event_listeners=[commands]) as client,
        open_site(InMemoryTransport(), MongoSagaStore(client.get_default_database())) as site,
        site.bus(counter()) as bus,
    ):
        await asyncio.gather(*(bus.send(message(key)) for message in (Open, Add) for key in KEYS))
        async with bus.consuming():
            await site.holds("events", len(KEYS))

    names = [next(iter(command)) for command in commands]
    # A slow machine polls more often, so only the commands that carry sagas are counted.
    wanted = [it.get("filter", {}).get("_id", ()) for it in commands]
    loads = [it.get("$in", [it]) for it in wanted if "$in" in it or "dataType" in it]
    writes = [write for it in commands for write in it.get("ops", ())]
    beats = [it for it in writes if HEARTBEATS in str(it)]  # Their number follows the time taken.
    kinds = Counter(
        "insert" if "insert" in it else "clear" if "$pull" in it["updateMods"] else "save"
        for it in writes
        if it not in beats
    )
    assert kinds == {"insert": 1000 + 1, "save": 1000, "clear": 1000}  # The endpoint has a row too.
    loaded = Counter(id["dataType"] for ids in loads for id in ids)
    del loaded["servicebus:pauses:endpoints"], loaded["servicebus:schedules:counting"]  # These are polls.
    del loaded["servicebus:endpoints:known"], loaded[HEARTBEATS]
    at_start = {"servicebus:retention:counting.Tally": 1, "servicebus:migrations:unfinished": 1}
    assert loaded == {"counting.Tally": 2000, **at_start}
    assert len(loads) + names.count("delete") + names.count("bulkWrite") <= 2000 / 20
