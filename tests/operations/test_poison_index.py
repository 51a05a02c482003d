import asyncio
from contextlib import asynccontextmanager

import pytest

from servicebus.errors import BrokerUnavailableError
from servicebus.messages.envelope import Envelope
from servicebus.operations.poison_index import PoisonIndex
from servicebus.operations.poison_queue import PoisonQueue, Selection
from servicebus.operations.views import NotFoundError
from servicebus.transports import InMemoryTransport
from tests.operations.parking import failed, park
from tests.waiting import eventually

ALL = Selection()


class Broker:
    """Counts the walks, and can hold them up or fail them."""

    def __init__(self, connection):
        self.connection, self.depth, self.send = connection, connection.depth, connection.send
        self.walks, self.now, self.error = 0, 0.0, None
        self.open = asyncio.Event()
        self.open.set()

    @asynccontextmanager
    async def browse(self, queue):
        self.walks += 1
        await self.open.wait()
        if self.error:
            raise self.error
        async with self.connection.browse(queue) as deliveries:
            yield deliveries


@pytest.fixture
async def broker():
    async with InMemoryTransport().connect() as connection:
        await park(connection, failed("a"), failed("b"), failed("c"))
        yield Broker(connection)


@pytest.fixture
async def index(broker):
    async with PoisonIndex(broker, "errors", clock=lambda: broker.now) as index:
        yield index


def ids(listing):
    return "".join(entry.message_id for entry in listing.entries)


async def test_one_walk_serves_every_read_until_the_queue_changes(broker, index):
    pages = await asyncio.gather(*(index.find(ALL, limit=1, offset=n) for n in range(4)))
    assert list(map(ids, pages)) == ["a", "b", "c", ""]
    assert (await index.groups()).total == 3
    assert await index.show("b") == await PoisonQueue(broker.connection, "errors").show("b")
    with pytest.raises(NotFoundError):
        await index.show("z")
    assert broker.walks == 1

    await park(broker.connection, failed("d"))

    assert (ids(await index.find(ALL)), broker.walks) == ("abcd", 2)


async def test_its_own_retry_needs_no_further_walk(broker, index):
    await index.find(ALL)

    await index.retry(Selection({"b"}))

    assert (ids(await index.find(ALL)), broker.walks) == ("ac", 2)


@pytest.mark.parametrize("how", ["time", "invalidate", "miss"])
async def test_a_change_that_keeps_the_depth_is_found(broker, index, how):
    await index.find(ALL)
    await PoisonQueue(broker.connection, "errors").discard(Selection({"a"}))
    await park(broker.connection, failed("d"))

    if how == "time":
        broker.now += 301
    elif how == "invalidate":
        index.invalidate()
    else:
        assert (await index.retry(Selection({"a"}))).missing == ["a"]

    assert ids(await index.find(ALL)) == "bcd"


async def test_a_broker_that_tells_only_its_depth_is_read_again_soon_and_the_age_is_told(broker, index):
    await index.find(ALL)
    await PoisonQueue(broker.connection, "errors").discard(Selection({"a"}))
    await park(broker.connection, failed("d"))
    broker.open.clear()
    broker.now += 7

    old = await index.find(ALL)
    broker.open.set()

    assert (ids(old), old.stale, old.age) == ("abc", True, 7)
    assert ids(await index.find(ALL)) == "bcd"


async def test_a_slow_refresh_holds_up_no_reader(broker, index):
    await index.find(ALL)
    await park(broker.connection, failed("d"))
    broker.open.clear()

    old = await index.find(ALL)
    broker.open.set()

    assert (ids(old), old.stale) == ("abc", True)

    async def fresh():
        listing = await index.find(ALL)
        return not listing.stale and ids(listing)

    assert (await eventually(fresh), broker.walks) == ("abcd", 2)


async def test_a_failed_refresh_is_told_and_then_mended(broker, index):
    await index.find(ALL)
    index.invalidate()
    broker.error = BrokerUnavailableError("Away.")

    with pytest.raises(BrokerUnavailableError):
        await index.find(ALL)
    broker.error = None

    assert ids(await index.find(ALL)) == "abc"


async def test_entries_beyond_its_memory_are_counted_and_can_still_be_shown_and_retried(broker):
    await park(broker.connection, *(failed(str(n)) for n in range(97)))
    async with PoisonIndex(broker, "errors", memory=5000) as index:
        listing = await index.find(ALL)

        assert 0 < listing.total < 20
        assert listing.total + listing.unindexed == 100
        assert (await index.show("96"))[0].message_id == "96"
        assert len((await index.retry(ALL)).done) == 100


async def test_another_programs_odd_entry_is_shown_as_the_queue_has_it(broker, index):
    await park(broker.connection, Envelope(b"\xff\n", {"MessageId": "x", "Odd": "\ud800\n", "Big": 2**70}))

    assert await index.show("x") == await PoisonQueue(broker.connection, "errors").show("x")
