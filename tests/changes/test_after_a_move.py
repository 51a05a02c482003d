"""`migrate` and `erase` on an endpoint that was renamed, or a saga that has moved."""

import asyncio
import sys

import pytest

from servicebus import Bus, Process, ProcessContext
from servicebus.errors import ConfigurationError
from servicebus.formats.endpoints import ENDPOINTS
from servicebus.operations.migrate.stores import StoreMigration
from servicebus.stores import store_from_url
from tests.changes.customers import Customer, Joined, Moved, customers
from tests.cli.conftest import cli  # noqa: F401
from tests.field.site import open_site, saga
from tests.waiting import eventually

MINE, THEIRS = "Mill-Lane", "Quay-Street"


def bus_of(name, url, *sagas):
    bus = Bus(name, transport=url, store=url)
    bus.include(*sagas)
    return bus


async def announced(bus, condition=bool):
    async def noted():
        found = await bus.store.find_by_correlation_id(ENDPOINTS, bus.name)
        return found and condition(found.data)

    await eventually(noted)


async def park_under(name, url):
    """Leave two customers, each with a message that failed in its handler and one that cannot be read."""
    async with open_site(url, url) as site, bus_of(name, url, process := customers()).consuming() as bus:
        await site.connection.declare("post")
        before = await site.connection.depth("errors")
        for key, address in (("c", MINE), ("d", THEIRS)):
            await bus.send(Joined(key, address), to=name)
            await saga(bus, process, key)
            await bus.send(Moved(key, f"nowhere {address}"), to=name)
            await site.send_raw("Moved", f"{{{address}".encode(), {"CorrelationKey": key}, to=name)
        await site.holds("errors", before + 4)
        await announced(bus)


async def start_once(bus, condition=bool):
    async with bus.consuming():
        await announced(bus, condition)


async def parked_with(address, url):
    async with open_site(url, url) as site:
        found = [it for it in await site.poisoned() if address.encode() in it.envelope.body]
    return sorted(it.queue for it in found)


async def erase(name, url, process):
    async with bus_of(name, url, process) as bus:
        return await bus.erase(process, "c")


@pytest.fixture
def renamed(cli, sqlite_url):  # noqa: F811
    """`crm` is now `people`, and has been retired into it."""
    asyncio.run(park_under("crm", sqlite_url))
    asyncio.run(start_once(bus_of("people", sqlite_url, customers(data_type="crm.Customer"))))
    where = ("--transport", sqlite_url, "--store", sqlite_url)
    assert cli("endpoints", "retire", "crm", "--into", "people", *where, "--yes").returncode == 0
    return sqlite_url


def test_erase_reaches_what_was_parked_under_the_old_name(renamed):
    asyncio.run(park_under("other", renamed))

    asyncio.run(erase("people", renamed, customers(data_type="crm.Customer")))

    assert asyncio.run(parked_with(MINE, renamed)) == ["other", "other"]
    assert asyncio.run(parked_with(THEIRS, renamed)) == ["crm", "crm", "other", "other"]


async def test_erase_reaches_what_the_saga_parked_in_its_old_service(sqlite_url):
    for name in ("crm", "other"):
        await park_under(name, sqlite_url)

    erased = await erase("people", sqlite_url, customers(data_type="crm.Customer"))

    # The unreadable one may be for any of the old service's handlers.
    assert await parked_with(MINE, sqlite_url) == ["crm", "other", "other"]
    assert "stay: 1." in erased.not_reached[0]


@pytest.mark.parametrize("name", ["Customer", "Client"])
async def test_erase_reaches_what_failed_in_a_handler_that_has_been_renamed(sqlite_url, name):
    await park_under("crm", sqlite_url)
    process = Process(name, Customer, correlate_by="customer", data_type="crm.Customer")

    @process.starts_with
    async def relocated(message: Moved, data: Customer, context: ProcessContext): ...

    await erase("crm", sqlite_url, process)

    assert await parked_with(MINE, sqlite_url) == []
    assert await parked_with(THEIRS, sqlite_url) == ["crm", "crm"]


def test_a_forwarding_address_and_an_erasure_move_with_the_endpoint(
    renamed,
    cli,  # noqa: F811
    tmp_path,
    monkeypatch,
    postgres_url,
):
    async def before():
        await erase("people", renamed, customers(data_type="crm.Customer"))
        async with bus_of("sender", renamed) as bus:
            await bus.send(Moved("d", "before"), to="crm")

    async def after():
        process = customers(data_type="crm.Customer")
        async with bus_of("people", postgres_url, process).consuming() as bus:
            await saga(bus, process, "d", lambda data: data.address == "before")
            assert await bus.find(process, "c", include_completed=True) is None

    asyncio.run(before())
    (tmp_path / "people.py").write_text(
        f"from {__name__} import *\nbus = bus_of('people', {renamed!r}, customers(data_type='crm.Customer'))"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "people", raising=False)

    report = cli.json(
        "migrate", "people:bus", "--to-store", postgres_url, "--to-transport", postgres_url, "--yes"
    )

    assert report["transport"]["counts"]["queued messages"] == 1
    assert report["store"]["counts"]["rows of erasures"] == 2
    assert asyncio.run(parked_with(THEIRS, postgres_url)) == ["crm", "crm"]
    asyncio.run(after())


async def test_a_saga_that_two_services_run_is_not_split_between_two_stores(sqlite_url, tmp_path):
    async def survey(bus):
        async with bus.store, store_from_url(f"sqlite:///{tmp_path}/new.db") as target:
            return await StoreMigration(bus, target).survey()

    await start_once(bus_of("crm", sqlite_url, customers()))
    await start_once(people := bus_of("people", sqlite_url, customers(data_type="crm.Customer")))

    with pytest.raises(
        ConfigurationError, match=r"'crm' includes crm.Customer too.*retire crm --into people"
    ):
        await survey(people)

    await start_once(crm := bus_of("crm", sqlite_url), lambda row: row.get("had"))
    await survey(people)
    assert any("crm.Customer has moved to 'people'" in it for it in (await survey(crm)).notes)
