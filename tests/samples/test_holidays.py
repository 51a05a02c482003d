"""samples/travel/holidays.py undoes exactly what it booked."""

import asyncio
import os
import signal
from collections import Counter

import pytest

from samples.travel import holidays, suppliers
from samples.travel.holidays import holiday
from samples.travel.messages import DEADLINE, PARTS, BookTrip, Release, Reserved, TripBooked, TripCalledOff
from servicebus import Bus, ConsumeContext
from servicebus.pipeline.poison import PoisonedMessage
from servicebus.testing import Harness
from tests.hosting.project import COMMAND, project_in
from tests.samples.test_travel import ROOT, taken
from tests.servers.programs import free_port
from tests.waiting import eventually


def agency_and_suppliers():
    return Harness(holidays.bus, suppliers.bus, raise_errors=False)


async def test_the_third_holiday_in_a_city_finds_no_car_and_keeps_nothing():
    async with agency_and_suppliers() as harness:
        for trip_id in ("H-1", "H-2", "H-3"):
            await harness.deliver(BookTrip(trip_id, "Oslo"))

        assert harness.published_of(TripBooked) == [TripBooked("H-1"), TripBooked("H-2")]
        assert harness.published_of(TripCalledOff) == [TripCalledOff("H-3", "no car")]
        assert await taken(suppliers.bus, "Oslo") == {Reserved(part, n) for part in PARTS for n in (1, 2)}


@pytest.mark.parametrize(
    ("city", "reason", "released"),
    [
        ("Atlantis", "the hotel failed", ["flight", "car"]),
        ("Timbuktu", "no answer about the car", ["flight", "hotel", "car"]),
    ],
)
async def test_a_parked_or_late_part_calls_the_holiday_off(city, reason, released):
    async with agency_and_suppliers() as harness:
        await harness.deliver(BookTrip("H-1", city))
        await harness.advance(2 * DEADLINE)

        assert harness.published_of(TripCalledOff) == [TripCalledOff("H-1", reason)]
        assert harness.sent_of(Release) == [Release(part, city, 1) for part in released]
        assert await taken(suppliers.bus, city) == set()


async def test_a_cancelled_holiday_gives_back_what_it_had_and_what_it_gets_later():
    async with agency_and_suppliers() as harness:
        await harness.deliver(BookTrip("H-1", "Timbuktu"))

        await holidays.bus.cancel(holiday, "H-1", "The traveller withdrew.")
        await harness.advance(2 * DEADLINE)

        assert sorted(it.part for it in harness.sent_of(Release)) == sorted(PARTS)
        assert (await taken(suppliers.bus, "Timbuktu"), harness.poisoned) == (set(), [])


@pytest.fixture(params=["rabbitmq+mongodb", "postgresql"])
def urls(request):
    names = ["postgres_url"] * 2 if request.param == "postgresql" else ["amqp_url", "mongo_url"]
    return dict(zip(("transport", "store"), map(request.getfixturevalue, names), strict=True))


@pytest.mark.slow
async def test_holidays_are_whole_or_undone_though_workers_are_killed(urls, tmp_path):
    cities = [f"{kind} {n}" for n in range(10) for kind in ("Oslo", "Atlantis", "Timbuktu")]
    bookings = [BookTrip(f"{city}/{n}", city) for city in cities for n in range(4 if "Oslo" in city else 2)]
    agency, supply = Bus("holidays", **urls), Bus("suppliers", **urls)
    agency.include(holiday)
    supply.include(suppliers.places)
    traveller, outcomes, killed = Bus("traveller", transport=urls["transport"]), {}, set()

    @traveller.handler
    async def hear(message: TripBooked | TripCalledOff, context: ConsumeContext):
        outcomes[context.message_id] = message

    def launch(project, name):
        port = free_port()
        command = ["run", f"samples.travel.{name}:bus", "--workers=2", f"--health-port={port}"]
        return project.launch([*COMMAND, *command], port)

    def kill_every_worker():
        for pid in {pid for service in services for pid in service.pids()} - killed:
            os.kill(pid, signal.SIGKILL)
            killed.add(pid)

    def reasons():
        return [getattr(it, "reason", "booked") for it in outcomes.values()]

    async def places(city):
        return [await supply.find(suppliers.places, f"{part} in {city}") for part in PARTS]

    with project_in(tmp_path) as project:
        project.env.update(SERVICEBUS_TRANSPORT=urls["transport"], SERVICEBUS_STORE=urls["store"])
        project.env.update(PYTHONPATH=str(ROOT), TRAVEL_DEADLINE_SECONDS="10")
        services = [launch(project, name) for name in ("holidays", "suppliers")]
        for service in services:
            await asyncio.to_thread(service.wait_ready)
        async with traveller.consuming(), agency, supply, agency.transport.connect() as connection:
            await asyncio.gather(*(agency.send(it, message_id=it.trip_id) for it in bookings * 2))
            await eventually(lambda: outcomes, within=60)
            kill_every_worker()
            await eventually(lambda: "no answer about the car" in reasons(), within=60)
            kill_every_worker()
            await eventually(lambda: len(outcomes) >= len(bookings), within=90)

            for city in cities:
                keys = [it.trip_id for it in bookings if it.city == city]
                ended = [await agency.find(holiday, key, include_completed=True) for key in keys]
                held = Counter(reservation for it in ended for reservation in it.held)

                async def settled(city=city, held=held):
                    # Nothing taken is no proof until the late cars have been booked.
                    cars = (await places(city))[-1]
                    answered = cars and cars.last_reference >= 2
                    return answered and Counter(await taken(supply, city)) == held

                await eventually(settled, within=90)
                for key, it in zip(keys, ended, strict=True):
                    assert len(it.held) == (3 if TripBooked(key) in outcomes.values() else 0)
            assert sorted(it.trip_id for it in outcomes.values()) == sorted(it.trip_id for it in bookings)
            assert {"booked", "no car", "the hotel failed", "no answer about the car"} <= set(reasons())
            # A second release of one reservation would fail, and be among these or on its way.
            async with connection.browse("errors") as deliveries:
                parked = [PoisonedMessage(delivery.envelope) async for delivery in deliveries]
            assert {(it.type_name, it.told) for it in parked} == {("Reserve", True)}
            assert len({it.message_id for it in parked}) == 20
        assert len(killed) >= 6
        for service in services:
            assert await asyncio.to_thread(service.stop) == 0
            assert "ValueError" not in service.log.read_text()
