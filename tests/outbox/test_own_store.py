"""A user's own store offers an outbox, with public names alone."""

import asyncio
from dataclasses import dataclass
from unittest.mock import MagicMock

import pytest
from pymongo import MongoClient

from servicebus import Bus, ConfigurationError, ConsumeContext, UsageError
from servicebus.ports import Backlog
from servicebus.stores import InMemorySagaStore
from servicebus.telemetry import metrics
from servicebus.testing import Harness
from tests.waiting import eventually


@dataclass
class Placed:
    id: str


class UnitOfWork(list):
    """The application's own kind of transaction."""


class OwnOutbox:
    def __init__(self, timeouts):
        self.timeouts = timeouts
        self.prepared = False
        self.blocking = []

    async def prepare(self):
        self.prepared = True

    async def write(self, transaction, rows, *, blocking):
        if not isinstance(transaction, UnitOfWork):
            raise UsageError("Pass a UnitOfWork.")
        self.blocking.append(blocking)
        transaction.extend(rows)

    async def backlog(self, endpoint):
        return Backlog(7, None)


class OwnStore:
    def __init__(self):
        kept = InMemorySagaStore()
        self.find_by_correlation_id, self.delete = kept.find_by_correlation_id, kept.delete
        self.insert, self.update = kept.insert, kept.update
        self.outbox = OwnOutbox(kept.timeouts)

    async def commit(self, work):
        for row in work:
            await self.outbox.timeouts.schedule(row)


def shop(store):
    bus, arrived = Bus("shop", transport="memory://", store=store, outbox=True), []

    @bus.handler
    async def placed(message: Placed, context: ConsumeContext) -> None:
        arrived.append(message.id)

    return bus, arrived


async def test_a_worker_relays_what_was_committed_and_nothing_else():
    bus, arrived = shop(store := OwnStore())
    kept, undone = UnitOfWork(), UnitOfWork()

    await bus.send(Placed("undone"), transaction=undone)
    await bus.send(Placed("awaited"), transaction=kept)
    await asyncio.to_thread(bus.blocking().publish, Placed("blocking"), transaction=kept)
    await store.commit(kept)
    async with bus.consuming():
        await eventually(lambda: len(arrived) >= 2)

    assert sorted(arrived) == ["awaited", "blocking"]
    assert store.outbox.blocking == [False, False, True]


async def test_connecting_prepares_it():
    bus, _ = shop(store := OwnStore())

    async with bus:
        assert store.outbox.prepared


async def test_the_harness_uses_it_and_the_gauges_read_it():
    bus, arrived = shop(store := OwnStore())

    async with Harness(bus, store=store) as harness:
        await bus.send(Placed("A-17"), transaction=(work := UnitOfWork()))
        await harness.settle()
        assert arrived == []
        await store.commit(work)
        await harness.settle()
        gauges = await harness._workers[0].session.telemetry.read_gauges()

    assert arrived == ["A-17"]
    assert (metrics.UNSENT, ("servicebus.outbox:shop",), [7]) in gauges


async def test_its_refusal_reaches_the_sender():
    bus, _ = shop(OwnStore())

    with pytest.raises(UsageError, match="Pass a UnitOfWork"):
        await bus.send(Placed("A-17"), transaction=object())


def test_a_blocking_send_says_so_if_the_write_needs_an_event_loop():
    bus, _ = shop(store := OwnStore())
    store.outbox.write = lambda *_, **__: asyncio.sleep(0)

    with pytest.raises(UsageError, match=r"Use `await bus\.send`"):
        bus.blocking().send(Placed("A-17"), transaction=UnitOfWork())


@pytest.mark.parametrize("outbox", [None, []])
def test_a_store_without_the_port_is_refused_at_start_up(outbox):
    bus, _ = shop(store := OwnStore())
    store.outbox = outbox

    with pytest.raises(ConfigurationError, match=r"OwnStore.*IOutbox"):
        bus.check()


async def test_an_object_that_makes_up_attributes_is_no_transaction(tmp_path):
    bus, _ = shop(f"sqlite:///{tmp_path}/shop.db")

    with MongoClient("mongodb://unused.invalid", connect=False) as client:
        for impostor in (MagicMock(), client):
            with pytest.raises(UsageError, match="transaction= cannot use a"):
                await bus.send(Placed("A-17"), transaction=impostor)
