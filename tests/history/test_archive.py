import asyncio

import pytest

from servicebus import ConfigurationError, StoreUnavailableError
from servicebus.stores import InMemorySagaStore, SqliteSagaStore
from servicebus.testing import Harness
from tests.core.counting import Close, FailingStore, Open, bus_with, counter
from tests.history.trips import DAY, Step, retention_of, rows_in, trips


def archiving(archive):
    return trips().retention(7 * DAY, archive=archive).build()


async def end(harness, steps=1):
    for _ in range(steps - 1):
        await harness.deliver(Step("a"))
    await harness.deliver(Step("a", ends="completed"))
    await harness.advance(DAY)


@pytest.mark.parametrize("role", ["live", "archive"])
async def test_only_an_archiving_saga_leaves_a_copy_and_it_has_the_whole_history(store, role):
    live, archive = (store, InMemorySagaStore()) if role == "live" else (InMemorySagaStore(), store)
    bus = bus_with(trip := archiving(archive), trips(name="Other").build())
    async with Harness(bus, store=live) as harness:
        await end(harness, steps=20)
        history, instance = await bus.history(trip, "a"), await bus.instance(trip, "a")
        assert await rows_in(archive) == {}
        await harness.advance(6 * DAY)

    assert await rows_in(live) == {}
    assert await rows_in(archive) == {"counting.Trip": 1, "servicebus:history:counting.Trip": 1}
    async with Harness(reader := bus_with(trip := trips().build()), store=archive):
        assert (await reader.history(trip, "a"), await reader.instance(trip, "a")) == (history, instance)


async def test_a_key_that_expires_twice_has_two_copies():
    async with Harness(bus_with(archiving(archive := InMemorySagaStore()))) as harness:
        for steps in (1, 2):
            await end(harness, steps)
            await harness.advance(6 * DAY)
    first, second = await archive.list_sagas()

    assert (first.key.correlation_id, first.data["count"]) == ("a", 1)
    assert (second.key.correlation_id, second.data["count"]) == (f"a~{second.data['_saga']['id']}", 2)


async def test_two_sweepers_make_one_copy_and_log_no_error(caplog):
    archive = InMemorySagaStore()
    async with Harness(bus_with(archiving(archive))) as first:
        await end(first, steps=20)
    one, other = (
        Harness(bus_with(archiving(archive)), store=first.store, start=first.now + 6 * DAY) for _ in range(2)
    )
    async with one, other:
        await asyncio.gather(one.settle(), other.settle())

    assert (sum((await rows_in(archive)).values()), await rows_in(first.store)) == (2, {})
    assert "failed" not in caplog.text


@pytest.mark.parametrize("error", [StoreUnavailableError("down"), OSError("full")])
async def test_nothing_is_deleted_while_the_archive_fails_and_the_worker_stays_ready(error):
    async with Harness(bus_with(archiving(archive := FailingStore()))) as harness:
        await end(harness)
        archive.fail(error)
        harness._clock.time += 6 * DAY

        assert await retention_of(harness).sweep_page() is False
        assert await rows_in(harness.store) == {"counting.Trip": 1}

        archive.fail(None, 0)
        await harness.settle()
        assert (await rows_in(harness.store), await rows_in(archive)) == ({}, {"counting.Trip": 1})


def test_the_command_line_shows_an_archived_process(cli, tmp_path):
    async def expire():
        async with Harness(bus_with(counter(archive=SqliteSagaStore(tmp_path / "old.db")))) as harness:
            for message in (*[Open] * 20, Close):
                await harness.deliver(message("a"))
            await harness.advance(7 * DAY)

    asyncio.run(expire())
    shown = cli("sagas", "show", "a", "--store", "sqlite:///old.db").stdout
    listed = cli.json("sagas", "list", "--store", "sqlite:///old.db")["sagas"]

    assert "Status completed" in " ".join(shown.split())
    assert [(it["type"], it["key"], it["expires_at"]) for it in listed] == [("counting.Tally", "a", None)]


async def test_an_archive_needs_a_store_of_its_own_and_a_deadline():
    store = InMemorySagaStore()
    for process in (counter(archive=store), counter(archive=InMemorySagaStore(), keep_completed=None)):
        with pytest.raises(ConfigurationError, match="Tally has an archive"):
            await Harness(bus_with(process), store=store).__aenter__()
