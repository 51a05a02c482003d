"""Before Python 3.13, a `TaskGroup` whose child fails leaves its parent looking as if it were cancelled."""

import asyncio
from contextlib import suppress
from datetime import timedelta

import pytest

from servicebus import ConcurrencyError, DuplicateSagaError, StoreUnavailableError, UsageError
from servicebus.transports import InMemoryTransport
from tests.core.counting import Add, FailingStore, Open, counter
from tests.field.site import open_site, quickly, saga
from tests.waiting import eventually

SOON = timedelta(milliseconds=10)


async def survive_a_failed_group():
    async def fail():
        raise ValueError("no quote")

    with suppress(ExceptionGroup):
        async with asyncio.TaskGroup() as group:
            group.create_task(fail())


@pytest.mark.parametrize("error", [ConcurrencyError, DuplicateSagaError, StoreUnavailableError, OSError])
async def test_a_save_that_fails_after_a_failed_group_is_tried_again(error):
    store, tally = FailingStore(), counter(hook=lambda *_: survive_a_failed_group())
    store.fail(error("not now"), 1)
    async with (
        open_site(InMemoryTransport(), store) as site,
        site.bus(tally, shutdown_timeout=SOON).consuming() as bus,
    ):
        await bus.send(Open("a"))

        assert (await eventually(lambda: bus.find(tally, "a"), within=10)).seen == ["Open"]


async def test_a_handler_still_times_out_after_a_failed_group():
    async def hang(message, data, context):
        if isinstance(message, Add):
            await survive_a_failed_group()
            await asyncio.Event().wait()

    tally = counter(hook=hang, add_options={"timeout": SOON, "retry": quickly(1)})
    async with (
        open_site(InMemoryTransport(), "memory://") as site,
        site.bus(tally, shutdown_timeout=SOON).consuming() as bus,
    ):
        await bus.send(Open("a"))
        await saga(bus, tally, "a")
        await bus.send(Add("a"))

        [parked] = await eventually(site.poisoned, within=10)
        assert "ran past its timeout" in parked.reason


async def test_a_cancellation_that_cannot_be_told_from_a_stop_ends_the_worker_and_keeps_the_message():
    async def leak(message: Open, context):
        asyncio.current_task().cancel()
        await asyncio.Event().wait()

    async with open_site(InMemoryTransport(), "memory://") as site:
        (bus := site.bus(shutdown_timeout=SOON)).handler(leak)
        async with bus:
            await bus.send(Open("a"))

            with pytest.raises(UsageError, match="cancelled from outside"):
                await asyncio.wait_for(bus.run(), 10)
        assert await site.connection.depth("counting") == 1
