"""The forms that the second release added open in every later one, and run to their end.

`stored/2/<stack>/` is never edited. `RECORD_FORMAT=<name>` records these stacks as it does in test_stored.py.
"""

import os
from contextlib import aclosing, suppress
from datetime import datetime
from traceback import format_exception_only
from types import SimpleNamespace
from zoneinfo import ZoneInfo

import msgspec
import pytest

from servicebus.formats.endpoints import ENDPOINTS, EndpointState
from servicebus.operations.connections import Connections
from servicebus.operations.deliveries import recent_deliveries
from servicebus.operations.workers import workers
from servicebus.pipeline import poison
from servicebus.processes import scatter
from tests.field.site import consuming, saga
from tests.release import dumps, troubles_2
from tests.release.program import HOUR
from tests.release.program_2 import (
    VISITS_KEPT,
    Amend,
    Charge,
    Joined,
    Left,
    PrintCard,
    Retouch,
    Uploaded,
    Visited,
    album,
    buses,
    member,
)
from tests.release.test_stored import STORED, THEN, ClockFrom
from tests.waiting import eventually

IN_ZURICH = datetime(2025, 7, 1, 12, tzinfo=ZoneInfo("Europe/Zurich"))
PHOTOS = ["a", "b", "torn", "c", "d"]


@pytest.fixture(params=["sqlite", "rabbitmq+mongodb", "redis+postgresql", "postgresql"])
def stack(request):
    return request.param


@pytest.fixture
def servers(stack, request, tmp_path):
    """The transport's, then the store's."""
    fixture = request.getfixturevalue
    make = {
        "sqlite": lambda: dumps.Sqlite(f"sqlite:///{tmp_path}/bus.db"),
        "rabbitmq": lambda: dumps.RabbitMq(fixture("amqp_url"), fixture("rabbitmq")),
        "mongodb": lambda: dumps.Mongo(fixture("mongo_url")),
        "redis": lambda: dumps.Redis(fixture("redis_url")),
        "postgresql": lambda: dumps.Postgres(fixture("postgres_url")),
    }
    return [make[name]() for name in stack.split("+")]


def program(servers, notes, *, at):
    return buses(notes, transport=servers[0].url, store=servers[-1].url, clock=ClockFrom(at))


async def noted(club, studio):
    """The state and type of each message that is held or parked, as the tools would show them."""
    async with aclosing(Connections([club, studio])) as connections:
        found = await recent_deliveries(connections, states=("held", "parked"))
    return {(it.state, it.type) for it in found if it.endpoint in ("club", "studio")}


NOTED = {("held", "Charge"), ("held", "PrintCard"), ("held", "Retouch"), ("parked", "Resize")}


async def leave_work_unfinished(servers):
    notes = []
    club, studio = program(servers, notes, at=THEN)

    async def all_is_held_or_answered():
        stored = await club.store.find_by_correlation_id("club.Album", "holiday")
        scatters = stored.data["_saga"]["notes"]["scatters"].values() if stored else ()
        return [it["unanswered"] for it in scatters] == [1] and await noted(club, studio) == NOTED

    async with club, studio:
        async with consuming(studio, club):
            await studio.send(Joined("grace", IN_ZURICH), to="club", message_id="join-grace")
            await saga(club, member, "grace")
            await club.send(Charge(1))
            await eventually(lambda: notes == ["charged 1"])
        await club.erase(member, "grace")
        for message_type in (PrintCard, Retouch):
            await studio.pause(message_type, actor="on-call", reason="The printer is away")

        async with consuming(studio, club):
            await studio.send(Joined("ada", IN_ZURICH), to="club")
            await saga(club, member, "ada")
            for message in (Visited("ada", 100), Charge(2), Uploaded("holiday", PHOTOS)):
                await club.send(message)
            await saga(club, member, "ada", lambda data: 100 in data.visits)
            await eventually(all_is_held_or_answered)
        await club.send(Amend(at=IN_ZURICH))
    assert notes == ["charged 1"]


async def read_what_only_tools_read(servers):
    """Heartbeats last an hour, so this looks before the clock has moved on."""
    club, studio = program(servers, [], at=THEN + HOUR / 6)
    async with club, studio, aclosing(Connections([club, studio])) as connections:
        assert await noted(club, studio) == NOTED
        for endpoint in (await workers(connections)).endpoints:
            assert [it.state for it in endpoint.workers] == ["stopped", "stopped"]
            assert sum(it.handled for it in endpoint.minutes) > 0
        row = await club.store.find_by_correlation_id(ENDPOINTS, "club")
        assert set(msgspec.convert(row.data, EndpointState).sagas) == {"club.Member", "club.Album"}


async def run_to_the_end(servers):
    await read_what_only_tools_read(servers)
    notes = []
    club, studio = program(servers, notes, at=THEN + 2 * HOUR)

    async def hear(*texts):
        with suppress(AssertionError):
            await eventually(lambda: set(notes) >= set(texts))
        assert sorted(notes) == sorted(texts)
        notes.clear()

    async with consuming(studio, club), club.transport.connect() as connection:
        await studio.send(Joined("grace", IN_ZURICH), to="club", message_id="join-grace")
        await hear(
            *("renewed ada at 00:30", "renewed ada at 01:30", "reconciled 2026-01-01 02:00 Europe/Berlin"),
            *("charged 2", "amended ['at'] Europe/Zurich"),
        )
        for message_type in (PrintCard, Retouch):
            assert await studio.resume(message_type, actor="on-call")
        await hear(
            "no card for ada: Out of ink.", "finished ['portrait', 'a', 'b', 'c', 'd'], and not ['torn']"
        )
        assert (await club.search(member, where={"plan": "gold"})).keys == ["ada"]
        await club.send(Left("ada"))
        await hear("left ada of Europe/Zurich")

        assert await club.find(member, "grace", include_completed=True) is None
        history = await club.history(member, "ada")
        assert history[1].after["visits"] == [*range(1, VISITS_KEPT), 100]
        assert await club.replay(member, history, allow_io=True) is None
        assert await club.find(album, "holiday") is None
        async with connection.browse("errors") as deliveries:
            parked = [poison.PoisonedMessage(it.envelope) async for it in deliveries]
        assert sorted((it.type_name, bool(it.told)) for it in parked) == [
            ("PrintCard", True),
            ("Resize", True),
        ]


async def open_the_troubles(servers, folder):
    await troubles_2.open_a_move_and_an_operators_work(servers)
    await troubles_2.open_a_migration(servers, folder)
    await troubles_2.open_messages_waiting(servers)


@pytest.mark.parametrize("format", sorted(it.parent.name for it in STORED.glob("*/sqlite")))
async def test_what_a_release_stored_runs_to_the_end(stack, servers, format, tmp_path):
    for server in servers:
        server.load((STORED / format / stack / server.suffix).read_text(encoding="utf-8"))
    servers[0].end_delays()

    await run_to_the_end(servers)
    await open_the_troubles(servers, tmp_path)


async def test_what_is_stored_today_does_too(stack, servers, monkeypatch, tmp_path):
    with monkeypatch.context() as patch:
        # A traceback would put this machine's paths in the record.
        patch.setattr(poison, "traceback", SimpleNamespace(format_exception=format_exception_only))
        # So that a small scatter has pages.
        patch.setattr(scatter, "_PAGE_ITEMS", 2)
        await leave_work_unfinished(servers)
        await troubles_2.leave_a_move_and_an_operators_work(servers)
        await troubles_2.leave_a_migration(servers, tmp_path)
        # This is last, so that its messages are still delayed in the record.
        await troubles_2.leave_messages_waiting(servers)
    if name := os.environ.get("RECORD_FORMAT"):
        (STORED / name / stack).mkdir(parents=True)
        for server in servers:
            (STORED / name / stack / server.suffix).write_text(server.dump() + "\n", encoding="utf-8")

    await run_to_the_end(servers)
    await open_the_troubles(servers, tmp_path)
