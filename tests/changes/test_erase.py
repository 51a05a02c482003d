import asyncio
import json
import os
import subprocess
import sys
from contextlib import asynccontextmanager
from dataclasses import dataclass
from datetime import timedelta
from itertools import count
from pathlib import Path

import pytest

from servicebus import (
    BrokerUnavailableError,
    Bus,
    ConsumeContext,
    Gathered,
    ProcessContext,
    SagaNotFoundError,
    StoreUnavailableError,
    TerminalError,
)
from servicebus.bus import view_of
from servicebus.dsl import define_saga, define_worker, schedule, send, worker_job
from servicebus.formats.waiting import unpacked
from servicebus.patterns.aggregator import Aggregator
from servicebus.ports.timers import all_timers
from servicebus.stores import InMemorySagaStore, store_from_url
from servicebus.testing import Harness
from servicebus.transports import InMemoryTransport
from servicebus.workflows import Participant, StepDefinition, StepHandler, Succeeded, WorkflowDefinition
from tests.changes.customers import (
    Bounced,
    Customer,
    Delivered,
    Joined,
    Left,
    Letter,
    Moved,
    Renew,
    Thanked,
    customers,
)
from tests.cli.conftest import cli  # noqa: F401
from tests.dashboard.api_client import at, client_of
from tests.field.site import ClockAhead, open_site, saga
from tests.release import dumps
from tests.waiting import eventually

ROOT = Path(__file__).parents[2]
MINE, THEIRS = "Mill-Lane", "Quay-Street"
DAY = timedelta(days=1)
DUMPS = {"sqlite": dumps.Sqlite, "postgresql": dumps.Postgres, "mongodb": dumps.Mongo}


@dataclass
class Mailshot:
    customer: str
    address: str


def bus_of(*sagas, **options):
    bus = Bus("crm", **options)
    bus.include(*sagas)
    return bus


def scattering(**options):
    process = customers(**options)

    @process.handles
    async def mailshot(message: Mailshot, data: Customer, context: ProcessContext):
        letters = [Letter(message.address * 100)] * 100
        context.scatter(letters, to="post", within=200 * DAY, name="letters")

    @process.on_gather("letters")
    async def gathered(gathered: Gathered[Delivered], data: Customer, context: ProcessContext):
        pass

    return process


def post_office():
    post = Bus("post")

    @post.handler
    async def letter(message: Letter, context: ConsumeContext):
        if len(message.address) < 100:
            raise TerminalError("No stamp.")

    return post


async def rows_of(store):
    """Each row as text, with the waiting messages unpacked."""
    rows = [repr(row) for row in await store.list_sagas(limit=100_000)]
    async for page in all_timers(store.timeouts):
        for row in page:
            timer = json.loads(row.payload)
            rows.append(
                repr(unpacked(timer["body"])) if timer["type"] == "ServiceBus.Waiting" else row.payload
            )
    return rows


def having(text, rows):
    return [row for row in rows if text in row]


async def parked(bus):
    async with view_of(bus).session().connection.browse("errors") as deliveries:
        return [repr(delivery.envelope) async for delivery in deliveries]


async def everything(bus):
    (storage,) = view_of(bus).adapters().storages.values()
    archived = await rows_of(storage.archive) if storage.archive else []
    return await rows_of(storage.store) + archived + await parked(bus)


async def live(harness, key, address, moves=20):
    await harness.deliver(Joined(key, address), message_id=f"joined-{key}-{harness.now}")
    for number in range(moves):
        await harness.deliver(Moved(key, f"{number} {address}"), message_id=f"moved-{key}-{number}")


@asynccontextmanager
async def shop(store=None, **options):
    process = scattering(**options)
    bus = bus_of(process)
    async with Harness(bus, post_office(), store=store, raise_errors=False) as harness:
        yield harness, bus, process


async def test_the_address_goes_from_every_place_and_another_customers_stays(store):
    url, process = store, scattering(archive=InMemorySagaStore(), keep_completed=timedelta(seconds=1))
    store = store_from_url(store) if isinstance(store, str) else store
    transport, people = InMemoryTransport(), {"c/1": MINE, "c/1~2": THEIRS}

    async def lives(bus):
        for key, address in people.items():
            await bus.send(Joined(key, address), to="crm")
            for number in range(3):
                await bus.send(Moved(key, f"{number} {address * 1000}"), to="crm")
                await saga(bus, process, key, lambda data, n=number: data.address.startswith(f"{n} "))

    bus, post = bus_of(process, transport=transport, store=store), post_office()
    post.configure(transport=transport, store=InMemorySagaStore())
    async with post.consuming(), bus.consuming():
        (runner,) = view_of(bus).session().sagas.runners.values()
        for fate in ("archived", "archived", "deleted"):
            await lives(bus)
            for key in people:
                await bus.send(Left(key), to="crm")
                await bus.wait(process, key)
                await runner.sweeper.clear_confirmed_of(key)
                if fate == "deleted":
                    await store.delete("crm.Customer", key)
                else:
                    await runner.retention._expire(2**50, key)
                    assert await bus.find(process, key, include_completed=True) is None
        await lives(bus)
        for key, address in people.items():
            await bus.send(Mailshot(key, address), to="crm")
            await bus.send(Moved(key, f"nowhere {address}"), to="crm")
        async with open_site(transport, store) as site:
            for key, address in people.items():
                headers = {"CorrelationKey": key, "MessageId": key}
                await site.send_raw("Moved", f"{{{address}".encode(), headers, to="crm")
            await site.holds("errors", 12)
        await bus.pause(Bounced, actor="test")
        await eventually(lambda: _waits(bus, store, people.values()))
    async with bus:
        await view_of(bus).session().open_stores()
        before = await everything(bus)

        erased = await bus.erase(process, "c/1")

        after = await everything(bus)
        assert having(MINE, after) == []
        assert having(THEIRS, after) == having(THEIRS, before)
        assert set(erased.removed) - {"unsent_effects"} == {
            *("records", "history_pages", "scatter_pages", "links", "timers"),
            *("archived_records", "archived_pages", "waiting_messages", "parked_messages"),
            "message_notes",
        }
        assert (erased.removed["archived_records"], erased.removed["parked_messages"]) == (2, 6)
        assert erased.not_reached == []
        assert (await bus.erase(process, "c/1")).removed == {}
    if isinstance(url, str):
        dump = DUMPS[url.partition(":")[0]](url).dump()
        assert (MINE in dump, THEIRS in dump) == (False, True)


async def _waits(bus, store, addresses):
    """A pause takes a moment to reach the worker."""
    waiting = having("Bounced", having("Envelope(", await rows_of(store)))
    if missing := [address for address in addresses if not having(address, waiting)]:
        await bus.send(Bounced(missing[0]), to="crm")
    return not missing


async def test_repeats_and_late_messages_change_nothing_and_what_remains_expires():
    store = InMemorySagaStore()
    async with shop(store, archive=InMemorySagaStore(), searchable=["address"]) as (harness, bus, process):
        began = harness.now
        await live(harness, "c", MINE, moves=70)
        (letter,) = harness.sent_of(Letter)
        await bus.erase(process, "c")

        await harness.deliver(Joined("c", MINE), message_id=f"joined-c-{began}")
        await harness.deliver(Moved("c", MINE), message_id="moved-c-0")
        for late in (Moved("c", MINE), Thanked("c", MINE), Bounced(MINE)):
            await harness.deliver(late)
        await harness.reply(Delivered(MINE), to=letter)
        await harness.advance(DAY)

        assert having(MINE, await everything(bus)) == await parked(bus) == []
        assert await bus.find(process, "c", include_completed=True) is None
        assert await bus.history(process, "c") == []
        assert not (await bus.search(process, where={"address": ""}, include_completed=True)).instances
        assert not await bus.cancel(process, "c", "again")
        with pytest.raises(TimeoutError, match="was erased"):
            await harness.wait_for(bus.wait(process, "c"))
        await harness.advance(7 * DAY)
        assert await everything(bus) == []


async def test_a_new_saga_under_the_key_is_spared_and_hears_nothing_of_the_old():
    async with shop() as (harness, bus, process):
        await live(harness, "c", MINE)
        (letter,) = harness.sent_of(Letter)
        await bus.erase(process, "c")
        await harness.advance(timedelta(seconds=1))
        await harness.deliver(Joined("c", THEIRS))
        for message in (*[Moved("c", THEIRS)] * 70, Mailshot("c", THEIRS), Moved("c", f"nowhere {THEIRS}")):
            await harness.deliver(message)
        await harness.reply(Delivered(MINE), to=letter)
        assert having(MINE, await everything(bus)) == []
        await harness.advance(timedelta(seconds=30))
        before = having(THEIRS, await everything(bus))

        await harness.advance(timedelta(minutes=30))

        assert having(THEIRS, await everything(bus)) == before
        assert [it.version for it in await bus.history(process, "c")][:72] == list(range(1, 73))


async def test_a_wait_ends_when_its_saga_is_erased():
    async with shop() as (harness, bus, process):
        await live(harness, "c", MINE, moves=0)
        waiting = asyncio.create_task(bus.wait(process, "c"))
        await harness.settle()
        await bus.erase(process, "c")
        with pytest.raises(SagaNotFoundError, match="was erased"):
            await waiting


class Crash(BaseException):
    pass


def crash_at(monkeypatch, number, stores):
    writes = count()

    def wrap(target, name):
        write = getattr(target, name)

        async def crashing(*arguments):
            if next(writes) == number:
                raise Crash
            return await write(*arguments)

        monkeypatch.setattr(target, name, crashing)

    for store in stores:
        for name in ("insert", "update", "delete", "delete_if_unchanged"):
            wrap(store, name)
        wrap(store.timeouts, "delete")


@pytest.mark.parametrize("finisher", ["caller", "worker"])
async def test_a_crash_at_any_write_is_made_good(monkeypatch, finisher):
    for number in count():
        store = InMemorySagaStore()
        async with shop(store, archive=InMemorySagaStore(), keep_completed=DAY) as (harness, bus, process):
            await live(harness, "c", MINE, moves=17)
            await harness.deliver(Left("c"))
            await harness.advance(2 * DAY)
            await live(harness, "c", MINE, moves=17)
            await harness.deliver(Mailshot("c", MINE))
            (storage,) = view_of(bus).adapters().storages.values()
            with monkeypatch.context() as patch:
                crash_at(patch, number, [store, storage.archive])
                try:
                    await bus.erase(process, "c")
                    break
                except Crash:
                    pass
            if finisher == "caller":
                await bus.erase(process, "c")
            elif await bus.find(process, "c"):
                before = having(MINE, await rows_of(store))[1:]
                await harness.advance(timedelta(minutes=20))
                assert having(MINE, await rows_of(store))[1:] == before
                continue
            else:
                await harness.advance(timedelta(minutes=20))
            assert having(MINE, await everything(bus)) == [], number
    assert number > 8


@pytest.mark.parametrize("write", ["history", "timer", "link"])
async def test_what_a_worker_writes_just_after_the_erase_goes_too(monkeypatch, write):
    store = InMemorySagaStore()
    async with shop(store) as (harness, bus, process):
        target, name = (store.timeouts, "schedule") if write == "timer" else (store, "insert")
        original, erased = getattr(target, name), []

        async def overtaken(*arguments):
            if not erased and (write == "timer" or write in arguments[0]):
                erased.append(True)
                await bus.erase(process, "c")
            return await original(*arguments)

        monkeypatch.setattr(target, name, overtaken)
        await live(harness, "c", MINE)
        assert erased
        assert having("servicebus:history", await rows_of(store)) == []
        await harness.advance(timedelta(minutes=20))
        assert having(MINE, await everything(bus)) == []


@pytest.mark.slow
async def test_an_erase_beside_busy_workers(store):
    process, transport = customers(), InMemoryTransport()
    buses = [bus_of(process, transport=transport, store=store) for _ in range(2)]
    async with open_site(transport, store) as site, buses[0].consuming() as bus, buses[1].consuming():
        await site.connection.declare("post")
        for key, address in (("c", MINE), ("d", THEIRS)):
            await bus.send(Joined(key, address), to="crm")
            await saga(bus, process, key)

        async def traffic():
            for number in range(2000):
                await bus.send(Moved("c", f"{number if number % 5 else 'nowhere'} {MINE}"), to="crm")
                await asyncio.sleep(0.002)

        sending = asyncio.create_task(traffic())
        await eventually(lambda: _has_history(bus, process))
        await bus.erase(process, "c")
        assert sending.cancel(), "The erase had to wait for the traffic to end."
        await site.drained("crm")
    later = bus_of(process, transport=transport, store=store, clock=ClockAhead(timedelta(minutes=20)))
    async with later:
        await view_of(later).session().open_stores()
        await view_of(later).session().sagas.runners["Customer"].retention.sweep_page()
        assert having(MINE, await everything(later)) == []
        assert (await later.find(process, "d")).address == THEIRS


async def _has_history(bus, process):
    return len(await bus.history(process, "c")) > 35


@pytest.mark.parametrize("down", ["broker", "archive"])
async def test_a_server_that_is_down_is_named_and_the_rest_goes(monkeypatch, down):
    store = InMemorySagaStore()
    async with shop(store, archive=InMemorySagaStore()) as (harness, bus, process):
        await live(harness, "c", MINE)
        error = BrokerUnavailableError if down == "broker" else StoreUnavailableError

        def fail(*_, **__):
            raise error("It is away.")

        with monkeypatch.context() as patch:
            if down == "broker":
                patch.setattr(view_of(bus).session().connection, "browse", fail)
            else:
                patch.setattr(view_of(bus).adapters().storages["Customer"].archive, "list_sagas", fail)
            with pytest.raises(error, match=r"except for any (parked messages|archive copies): It is away"):
                await bus.erase(process, "c")
        assert having(MINE, await rows_of(store)) == []
        await bus.erase(process, "c")
        assert await parked(bus) == []


async def test_parked_messages_go_on_each_transport(site):
    bus = bus_of(process := customers(), transport=site.transport, store=site.store)
    await site.connection.declare("post")
    async with bus.consuming():
        for key, address in (("c", MINE), ("d", THEIRS)):
            await bus.send(Joined(key, address), to="crm")
            await bus.send(Moved(key, f"nowhere {address}"), to="crm")
        await site.holds("errors", 2)
        assert (await bus.erase(process, "c")).removed["parked_messages"] == 1
        assert [it.saga_key for it in await site.poisoned(1)] == ["d"]


async def test_the_dashboard_shows_an_erased_saga(sqlite_url):
    flow = WorkflowDefinition("delivery", version=1, steps=[StepDefinition("ship", owner="post")])
    bus = bus_of(process := customers(), flow, transport=sqlite_url, store=sqlite_url)
    async with bus.consuming():
        await view_of(bus).session().connection.declare("post")
        await bus.send(Joined("c", MINE), to="crm")
        await saga(bus, process, "c")
        await bus.workflow(flow).start("c", Address(MINE))
        for it in (process, flow):
            await bus.erase(it, "c")
    async with client_of(bus) as client:
        assert [it["status"] for it in (await client.get("/instances"))["items"]] == ["erased", "erased"]
        await client.get("/overview")
        for name in ("crm.Customer", "crm.delivery"):
            shown = await client.get(at(name, "c"))
            assert (shown["status"], shown["open"], shown["state"]) == ("erased", False, {})
            assert (await client.get(at(name, "c", "/history")))["entries"] == []


async def test_a_delayed_message_that_is_written_after_the_erase_is_not_sent(monkeypatch):
    def joined(saga, message, context):
        return [schedule(send(Letter(message.address), to="post"), timedelta(seconds=5))]

    pure = define_saga("Pure").state(Address()).correlate("customer").on(Joined, joined).build()
    bus, store = bus_of(pure), InMemorySagaStore()
    original = store.timeouts.schedule

    async def overtaken(row):
        await bus.erase(pure, "c")
        await original(row)

    monkeypatch.setattr(store.timeouts, "schedule", overtaken)
    async with Harness(bus, store=store) as harness:
        await harness.deliver(Joined("c", MINE))
        assert having(MINE, await rows_of(store))
        await harness.advance(timedelta(seconds=10))
        assert harness.sent_of(Letter) == having(MINE, await rows_of(store)) == []


class FourMethods:
    def __init__(self, store):
        for name in ("find_by_correlation_id", "insert", "update", "delete"):
            setattr(self, name, getattr(store, name))


@pytest.mark.parametrize("keep", [None, timedelta(0)])
async def test_a_store_with_four_methods_says_what_it_cannot_do(keep):
    inner, process = InMemorySagaStore(), customers(late=False, keep_completed=keep)
    bus = bus_of(process, transport=InMemoryTransport(), store=FourMethods(inner), timeout_store=inner)
    async with bus.consuming():
        await view_of(bus).session().connection.declare("post")
        await bus.send(Joined("c", MINE), to="crm")
        for number in range(3):
            await bus.send(Moved("c", f"{number} {MINE * 1000}"), to="crm")
            await saga(bus, process, "c", lambda data, n=number: data.address.startswith(f"{n} "))
        erased = await bus.erase(process, "c")
    assert having(MINE, await rows_of(inner)) == []
    assert {"links", "timers", "history_pages"} < set(erased.removed)
    assert "FourMethods cannot list its rows" in erased.not_reached[0]
    assert bool(await rows_of(inner)) == (keep is None)


async def test_a_pure_saga_loses_its_delayed_messages_and_commands():
    printer = define_worker("print", Letter)

    def joined(saga, message, context):
        saga.state.address = message.address
        letter = Letter(message.address)
        return [schedule(send(letter, to="post"), DAY), worker_job(printer, letter, destination="down")]

    async def down(command):
        raise ConnectionError

    builder = define_saga("Pure").state(Address()).correlate("customer").durable_worker_commands()
    bus = bus_of(pure := builder.on(Joined, joined).build())
    bus.command_sink("down", down)
    async with Harness(bus, raise_errors=False) as harness:
        await harness.deliver(Joined("c", MINE))
        assert (await bus.erase(pure, "c")).removed["timers"] == 2
        await harness.deliver(Joined("c", MINE))
        assert having(MINE, await everything(bus)) == []
        assert await bus.instance(pure, "c") is None


@dataclass
class Address:
    address: str = ""


async def test_a_workflow_and_its_gate():
    class Label(StepHandler):
        async def execute(self, context):
            return Succeeded(Address(MINE))

        async def compensate(self, context):
            return Succeeded()

    class Ship(Label):
        async def execute(self, context):
            raise TerminalError("No van.")

    steps = [StepDefinition("label", owner="crm"), StepDefinition("ship", owner="depot")]
    flow, store = WorkflowDefinition("delivery", version=1, steps=steps), InMemorySagaStore()
    bus, depot = bus_of(flow, gate := Participant(flow, "label", Label())), Bus("depot")
    depot.include(Participant(flow, "ship", Ship()))
    async with Harness(bus, depot, store=store, raise_errors=False) as harness:
        client = bus.workflow(flow)
        await client.start("c", Address(MINE))
        await harness.settle()
        assert having("base64", await rows_of(store))

        assert (await bus.erase(flow, "c")).removed["parked_messages"] == 1
        assert (await bus.erase(gate, "c")).removed["records"] == 1

        await harness.advance(DAY)
        assert having("base64", await rows_of(store)) == await parked(bus) == []
        assert await client.get("c") is None
        assert (await client.page()).instances == []
        for call in (client.wait("c"), client.start("c", Address(MINE))):
            with pytest.raises(SagaNotFoundError, match="was erased"):
                await call


async def test_an_aggregator_loses_its_buffer_and_its_parked_batch():
    moves = Aggregator("Moves", Moved, size=2, correlate_by="customer")

    @moves.handler
    async def handle(messages: list[Moved], context: ConsumeContext):
        raise TerminalError("Not today.")

    bus = bus_of(moves)
    async with Harness(bus, raise_errors=False) as harness:
        for message in [Moved("c", MINE), Moved("d", THEIRS)] * 3:
            await harness.deliver(message)
        await bus.erase(moves, "c")
        assert having(MINE, await everything(bus)) == []
        assert len(having(THEIRS, await everything(bus))) == 2


RELEASED_WORKER = """
import asyncio, sys
from customers import *
from servicebus import Bus

async def main():
    process = customers(late=sys.argv[2] == "True")
    bus = Bus("crm", transport=sys.argv[1], store=sys.argv[1])
    bus.include(process)
    async with bus.consuming():
        while not await bus.find(process, "last"):
            await asyncio.sleep(0.02)

asyncio.run(main())
"""


@pytest.mark.slow
@pytest.mark.parametrize("late", [False, True])
async def test_a_worker_of_the_first_release_brings_nothing_back(tmp_path, sqlite_url, first_release, late):
    process = customers(late=late)
    bus = bus_of(process, transport=sqlite_url, store=sqlite_url)
    async with open_site(sqlite_url, sqlite_url) as site, bus:
        await site.connection.declare("post")
        async with bus.consuming():
            await bus.send(Joined("c", MINE), to="crm", message_id="joined")
            await site.holds("post", 1)
        address = (await site.messages("post"))[0].text("RequestMessageId")
        await bus.erase(process, "c")
        await bus.send(Joined("c", MINE), to="crm", message_id="joined")
        await bus.send(Thanked("c", MINE), to="crm")
        for cls, header in ((Delivered, "ResponseMessageId"), (Renew, "SagaTimeout")):
            body = json.dumps({"Address": MINE}).encode()
            await site.send_raw(cls.__name__, body, {header: address, "MessageId": header}, to="crm")
        await bus.send(Joined("last", THEIRS), to="crm")

        env = os.environ | {"PYTHONPATH": f"{first_release}:{Path(__file__).parent}"}
        command = [sys.executable, "-c", RELEASED_WORKER, sqlite_url, str(late)]
        subprocess.run(command, cwd=tmp_path, env=env, check=True, timeout=60)

        assert having(MINE, await everything(bus)) == await parked(bus) == []
        assert await bus.find(process, "c", include_completed=True) is None


def test_the_recipes_command_asks_first_and_logs_no_data(cli, tmp_path, monkeypatch, caplog):  # noqa: F811
    recipe = next(
        it for page in ROOT.glob("docs/changing*.md") if "## Erase a person" in (it := page.read_text())
    )
    recipe = recipe.partition("## Erase a person")[2]
    (tmp_path / "club.py").write_text(recipe.split("```python\n")[1].split("```")[0])
    command = recipe.split("```sh\n")[1].split("```")[0].split()[1:]
    monkeypatch.syspath_prepend(tmp_path)
    import club

    async def join():
        async with club.club.consuming():
            await club.club.send(club.MemberJoined("M-7", MINE), to="club")
            await saga(club.club, club.membership, "M-7")

    asyncio.run(join())
    database = dumps.Sqlite(f"sqlite:///{tmp_path}/servicebus.db")

    refused = cli(*command, stdin="n\n")
    assert (refused.returncode, MINE in database.dump()) == (1, True)
    assert "This erases club.Membership 'M-7' for good: 1 record." in " ".join(refused.stderr.split())
    agreed = cli(*command, stdin="y\n")
    assert "Erased club.Membership 'M-7': 1 record." in agreed.stdout
    assert MINE not in database.dump() + agreed.stdout + agreed.stderr + caplog.text
    assert "Erased a saga" in caplog.text
    again = cli.json("sagas", "erase", "M-7", "--bus", "club:club", "--yes")
    assert again == {"saga": "club.Membership", "key": "M-7", "removed": {}, "not_reached": []}
    assert cli.json("sagas", "show", "M-7")[0]["status"] == "erased"
    assert cli.json("sagas", "show", "M-7")[0]["state_version"] is None
    assert "was erased" in cli("sagas", "replay", "M-7", "--bus", "club:club", "--yes").stderr
    assert cli("sagas", "erase", "M-8", "--bus", "club:club").returncode == 5
