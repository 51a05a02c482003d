"""Scatters and failure notices on the real stores and brokers."""

from dataclasses import dataclass
from datetime import timedelta

from servicebus import Bus, Failed, Process
from servicebus.operations.poison_entries import Selection, Told
from servicebus.operations.poison_queue import PoisonQueue
from servicebus.testing import Harness
from tests.core.counting import Open, Tally, bus_with
from tests.field.site import consuming, quickly, saga
from tests.processes.albums import Album, Delete, Upload, albums, images
from tests.waiting import eventually


async def test_two_workers_gather_a_scatter_of_several_batches(site):
    process, photos = albums(), 1100
    first, second = site.bus(process), site.bus(process)
    async with consuming(first, second, images(site.bus(name="images"), fails={7, 1050})):
        await first.send(Upload("a", photos))

        album = await saga(first, process, "a", lambda it: it.gathers)

        resized = [n for n in range(photos) if n not in (7, 1050)]
        assert album == Album(1, resized, [7, 1050], correlation_id="a")
        assert [(it.type_name, it.told) for it in await site.poisoned(2)] == [("Resize", True)] * 2


async def test_pages_expire_on_each_store_and_are_not_listed_as_sagas(store_site):
    process = albums(keep_completed=timedelta(hours=2), on_reply={"after_complete": True})
    async with (
        store_site.bus(process).store as store,
        Harness(bus_with(process), images(silent={0}), store=store) as harness,
    ):

        async def pages():
            return len(await store.list_sagas(data_type="servicebus:page:counting.Album"))

        await harness.deliver(Upload("a", 201))
        await harness.deliver(Delete("a"))
        assert (await pages(), await store.count_by_status("servicebus:page:counting.Album")) == (3, {})
        assert len((await harness.find(process, "a", include_completed=True)).late) == 200

        for left in (3, 0):
            await harness.advance(timedelta(hours=1))
            assert await pages() == left


@dataclass
class Charge:
    key: str


async def test_a_saga_hears_when_the_broker_refuses_its_message_for_good(site):
    process, heard = Process("Tally", Tally, correlate_by="key"), []

    @process.starts_with
    async def opened(message: Open, data, context):
        context.send(Charge(message.key), to="paymnets")

    @process.on_failure
    async def refused(failed: Failed[Charge], data, context):
        heard.append((failed.message, failed.endpoint, failed.handler, failed.error_type))

    bus: Bus = site.bus(process, retry=quickly(2))
    async with bus.consuming():
        await bus.send(Open("a"))
        await eventually(lambda: heard)

    assert heard == [(Charge("a"), "paymnets", None, "QueueNotFoundError")]
    await site.connection.declare("paymnets")
    parked = PoisonQueue(site.connection, "errors")
    left = await parked.retry(Selection())
    assert (left.done, left.left_told) == ([], 1)
    [entry] = (await parked.retry(Selection(include_told=True))).done
    assert entry.told == Told("counting.Tally", "a")
    await site.holds("paymnets", 1)
