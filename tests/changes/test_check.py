"""Old code stores things, and new code is checked against them."""

import asyncio
import sqlite3
from contextlib import closing
from dataclasses import dataclass, field, make_dataclass
from datetime import timedelta

import pydantic
import pytest

from servicebus import Aggregator, Bus, Gathered, Process, ProcessData, message
from servicebus.dsl import define_saga, define_worker, send, worker_job
from servicebus.formats.endpoints import ENDPOINTS
from servicebus.stores import InMemorySagaStore, store_from_url
from servicebus.testing import Harness, check_deploy
from servicebus.transports import InMemoryTransport
from servicebus.workflows import Compensation, Participant, StepDefinition, StepHandler, Succeeded
from servicebus.workflows import WorkflowDefinition as Workflow
from tests.field.site import open_site, saga
from tests.waiting import eventually

MONTH = timedelta(days=30)


@dataclass
class Join:
    customer: str


@dataclass
class Leave:
    customer: str


@dataclass
class Due:
    cents: int = 0


@dataclass
class Plan(ProcessData):
    cents: int = 0


def named(name, **fields):
    """Make another release's form of a class. A tuple is a type and its default."""
    listed = [(key, *it) if isinstance(it, tuple) else (key, it) for key, it in fields.items()]
    return make_dataclass(name, listed, bases=(ProcessData,) if name == "Plan" else ())


def takes(cls):
    async def handler(message, data, context):
        raise AssertionError("A check runs no handler of a process.")

    handler.__annotations__["message"] = cls
    return handler


def plans(data=Plan, due=Due, **options):
    process = Process("Plan", data, correlate_by="customer", **options)

    @process.starts_with
    async def joined(message: Join, data, context):
        data.cents = 900
        context.request_timeout(Due(900), after=MONTH)

    process.on_timeout(takes(due))
    return process


def breaks(report):
    return [(it.kind, it.subject, it.count, it.example) for it in report.breaks]


async def run(site, process, *messages, name="billing", key="ann"):
    """Run a real worker, which leaves its subscriptions and its endpoint's row."""
    bus = site.bus(process, name=name)
    async with bus.consuming():
        for it in messages:
            await bus.send(it)
            await saga(bus, process, key)
        if not isinstance(bus.store, InMemorySagaStore):
            await eventually(lambda: bus.store.find_by_correlation_id(ENDPOINTS, name))
        if messages:
            await eventually(bus.store.timeouts._queues)


@pytest.fixture
async def lite(sqlite_url):
    async with open_site(sqlite_url, sqlite_url) as site:
        yield site


class Memory:
    """A harness fills the store, so no endpoint has a row, as after the first release."""

    def __init__(self):
        self.store = InMemorySagaStore()

    def bus(self, *sagas, name="billing"):
        bus = Bus(name, transport=InMemoryTransport(), store=self.store)
        bus.include(*sagas)
        return bus

    def running(self, *buses):
        return Harness(*buses, store=self.store)

    async def fill(self, saga, *messages, name="billing"):
        async with self.running(self.bus(saga, name=name)) as harness:
            for it in messages:
                await harness.deliver(it)

    async def check(self, *sagas, name="billing", **options):
        return await check_deploy(self.bus(*sagas, name=name), **options)


@pytest.fixture
def memory():
    return Memory()


async def test_on_each_stack_the_same_code_passes_and_renames_do_not(site):
    await run(site, plans(), Join("ann"))

    same = await check_deploy(site.bus(plans(), name="billing"))
    renamed = plans(named("Plan", price=(int, 0)), named("Renewal"))
    report = await check_deploy(site.bus(renamed, name="billing"), everything=True)

    assert (same.breaks, same.warnings, same.sampled) == ([], [], False)
    assert breaks(report) == [("field", "billing.Plan", 1, "ann"), ("timeout", "billing.Plan", 1, "ann")]
    assert (
        report.breaks[0].text
        == "Plan lacks the stored field 'cents', and its 'price' would take its default."
    )
    assert "@message('Due')" in report.breaks[1].remedy


async def test_queued_messages_are_judged_and_stay_as_they_were(site, addresses):
    await run(site, plans())
    await site.send_raw("Join", b'{"Customer": "ann"}', {"MessageId": "1"}, to="billing")
    await site.send_raw("Join", b'{"Customer": []}', {"MessageId": "2"}, to="billing")
    await site.send_raw("Leave", b"{}", {"MessageId": "3"}, to="billing")
    await site.holds("billing", 3)

    report = await check_deploy(site.bus(plans(), name="billing"))

    if str(addresses[0]).startswith("amqp"):
        assert [it.count for it in report.notes if "were not read" in it.text] == [3]
    else:
        assert breaks(report) == [("message", "Queue billing", 1, id) for id in "23"]
    got = []
    async with site.connection.consume("billing", got.append, prefetch=5):
        await eventually(lambda: len(got) == 3)
        assert [(it.envelope.message_id, it.redelivered) for it in got] == [(id, False) for id in "123"]


async def test_a_subscription_with_no_handler_is_a_break(site):
    await run(site, plans())

    report = await check_deploy(site.bus(name="billing"))

    assert breaks(report) == [("subscription", "Queue billing", 1, "Join")]
    assert "servicebus endpoints unsubscribe billing Join" in report.breaks[0].remedy


async def test_it_makes_no_file(tmp_path):
    bus = Bus("billing", transport=f"sqlite:///{tmp_path}/a.db", store=f"sqlite:///{tmp_path}/b.db")
    bus.include(plans())

    report = await check_deploy(bus)

    assert list(tmp_path.iterdir()) == []
    assert [it.kind for it in report.warnings] == ["unread", "unread"]


async def test_it_makes_no_table(postgres_url):
    bus = Bus("billing", transport=postgres_url)
    bus.include(plans())

    await check_deploy(bus)

    assert not (await store_from_url(postgres_url)._examine_sagas()).used
    assert "no message tables" in str((await bus.transport._examine_queues({})).remarks)


async def test_it_writes_no_row(lite, tmp_path):
    await run(lite, plans(), Join("ann"))
    await lite.send_raw("Leave", b"{}", to="billing")
    with closing(sqlite3.connect(tmp_path / "bus.db")) as db:
        before = list(db.iterdump())

        for name in ("billing", "invoicing"):
            assert (await check_deploy(lite.bus(plans(), name=name), everything=True)).breaks

        assert list(db.iterdump()) == before


def failing_upgrade(fields, version):
    return fields["price"]


@pytest.mark.parametrize(
    ("process", "kind", "words"),
    [
        (plans(named("Plan", cents=(list[str], field(default_factory=list)))), "state", "Plan.cents"),
        (plans(version=2, upgrade=failing_upgrade), "state", "KeyError"),
        (plans(due=named("Due", currency=str)), "timeout", "Due.currency"),
        (plans(due=named("Due", price=(int, 0))), "field", "'Cents', and its 'price'"),
    ],
)
async def test_what_cannot_be_read_is_counted(memory, process, kind, words):
    await memory.fill(plans(), Join("ann"), Join("bob"))

    [found] = (await memory.check(process)).breaks

    assert (found.kind, found.count) == (kind, 2)
    assert words in found.text


class Migrating(ProcessData, pydantic.BaseModel):
    price: int = 0

    @pydantic.model_validator(mode="before")
    @classmethod
    def moved(cls, fields):
        return {"price": fields.get("cents", 0)} | fields


class Aliased(ProcessData, pydantic.BaseModel):
    price: int = pydantic.Field(0, validation_alias=pydantic.AliasChoices("price", "cents"))


@pytest.mark.parametrize(
    "process",
    [
        plans(named("Plan", cents=(int, 0), note=(str, ""))),
        plans(named("Plan")),
        plans(named("Plan", price=(int, 0)), version=2, upgrade=lambda it, _: {"price": it["cents"]}),
        plans(due=message("Due")(named("Renewal", cents=int))),
        plans(Migrating),
        plans(Aliased),
    ],
)
async def test_a_safe_change_is_no_break(memory, process):
    await memory.fill(plans(), Join("ann"))

    assert (await memory.check(process)).breaks == []


async def test_a_higher_version_is_noted_and_its_rollback_is_a_break(memory):
    newer = {"version": 2, "upgrade": lambda it, _: it}
    await memory.fill(plans(), Join("ann"))
    assert "rollback" in (await memory.check(plans(**newer))).notes[0].text

    await memory.fill(plans(**newer), Join("bob"))
    assert breaks(await memory.check(plans())) == [("state", "billing.Plan", 1, "bob")]


async def test_a_rename_in_a_nested_class_is_found(memory):
    await memory.store.insert("billing.Plan", {"correlationId": "ann", "lines": [{"cents": 5}]})
    lines = (list[named("Line", price=(int, 0)) | None], field(default_factory=list))

    [found] = (await memory.check(plans(named("Plan", lines=lines)))).breaks

    assert found.text.startswith("Line lacks the stored field 'cents'")


async def test_the_sample_sees_each_age_and_all_sees_everything(store_site):
    await run(store_site, plans(), Join("ann"))
    async with (bus := store_site.bus(process := plans(), name="billing")):
        await bus.find(process, "ann")  # This opens the store.
        model = (await bus.store.find_by_correlation_id("billing.Plan", "ann")).data["_saga"]

        def insert(n):
            kept = model | {"createdAt": model["createdAt"] - 60_000 * n, "effects": []}
            state = {"cents": "dear"} if n == 1499 else {"price": 1} if 700 <= n < 800 else {"cents": 1}
            return bus.store.insert("billing.Plan", {"correlationId": f"k{n:04}", **state, "_saga": kept})

        await asyncio.gather(*map(insert, range(1500)))

    sample, whole = await check_deploy(bus), await check_deploy(bus, everything=True)

    assert (sample.sampled, whole.sampled) == (True, False)
    assert {it.kind for it in sample.breaks} == {"state", "field"}
    assert sample.read[0].count < whole.read[0].count == 1501
    assert [(it.kind, it.count) for it in whole.breaks] == [("field", 100), ("state", 1)]


async def test_a_saga_that_is_dropped_orphans_its_timers(memory):
    await memory.fill(plans(), Join("ann"))

    assert breaks(await memory.check()) == [("orphan", "billing.Plan", 1, "ann")] * 2


async def test_another_endpoints_sagas_are_no_orphans(memory):
    await memory.fill(plans(), Join("ann"), name="billing.eu")
    await memory.fill(plans(), Join("bob"))

    assert (await memory.check(plans())).breaks == []


async def test_a_renamed_endpoint_must_keep_its_data_type_and_timeouts(lite):
    async def check(process):
        return breaks(await check_deploy(lite.bus(process, name="invoicing")))

    await run(lite, plans(), Join("ann"))

    assert await check(plans()) == [("orphan", "billing.Plan", 1, "ann")]
    assert await check(plans(data_type="invoicing.Plan")) == []
    assert await check(plans(data_type="billing.Plan")) == []
    unfit = plans(due=named("Due", currency=str), data_type="billing.Plan")
    assert await check(unfit) == [("timeout", "billing.Plan", 1, "ann")]


async def test_a_saga_may_go_once_another_endpoint_includes_it(lite):
    await run(lite, plans(data_type="Plans"), Join("ann"))
    await lite.send_raw("Join", b'{"Customer": "bob"}', to="billing")
    before = await check_deploy(lite.bus(name="billing"))

    await run(lite, plans(data_type="Plans"), name="invoicing")

    assert [it.kind for it in before.breaks] == ["orphan", "orphan", "subscription", "message"]
    assert (await check_deploy(lite.bus(name="billing"))).breaks == []


async def test_a_waiting_list_is_read(lite):
    process = plans()

    @process.handles
    async def left(message: Leave, data, context): ...

    async def waiting():
        return any(it.startswith("servicebus.waiting:billing:") for it in await bus.store.timeouts._queues())

    bus = lite.bus(process, name="billing")
    async with bus:
        await bus.pause(Leave, actor="me", reason="A test")
        async with bus.consuming():
            await bus.send(Leave("ann"), message_id="m")
            await eventually(waiting)

    report = await check_deploy(lite.bus(plans(), name="billing"))

    assert ("message", "The waiting lists of billing", 1, "m") in breaks(report)


def pure(handler):
    return define_saga("pure").state(Due()).correlate("customer").on(Join, handler)


def charging(cents):
    def joined(saga, message, context):
        saga.state.cents = 900 // cents
        return [send(Leave(message.customer), to="others")]

    return pure(joined).build()


async def test_pure_sagas_are_replayed(memory):
    await memory.fill(charging(1), Join("ann"))

    same, changed, raising = [await memory.check(charging(it)) for it in (1, 2, 0)]

    assert [it for it in (*same.breaks, *same.warnings, *changed.breaks) if it.kind == "replay"] == []
    assert [it.example for it in changed.warnings if it.kind == "replay"] == ["ann"]
    assert breaks(raising) == [("replay", "billing.pure", 1, "ann")]


async def test_no_middleware_or_resource_runs(memory):
    await memory.fill(charging(1), Join("ann"))
    bus, ran = memory.bus(charging(1)), []
    bus.resource(lambda: ran.append("resource"))

    @bus.incoming
    async def incoming(message, context, proceed):
        ran.append("incoming")

    @bus.outgoing
    def outgoing(message, context, proceed):
        ran.append("outgoing")

    assert ((await check_deploy(bus)).breaks, ran) == ([], [])


async def test_a_command_needs_its_sink(memory):
    worker = define_worker("leave", Leave)

    async def down(command):
        raise ConnectionError

    def bus(sink):
        saga = pure(lambda *_: [worker_job(worker, Leave("ann"), destination="jobs")])
        made = memory.bus(saga.durable_worker_commands().build())
        made.command_sink(sink, down)
        return made

    async with Harness(bus("jobs"), store=memory.store, raise_errors=False) as harness:
        await harness.deliver(Join("ann"))

    assert (await check_deploy(bus("jobs"))).breaks == []
    assert breaks(await check_deploy(bus("tasks"))) == [("command", "billing.pure", 1, "ann")]


async def test_an_aggregators_buffer_is_read(memory):
    def batches(cls):
        async def handle(messages, context): ...

        aggregator = Aggregator("joins", cls, within=MONTH)
        aggregator.handler(handle)
        return aggregator

    await memory.fill(batches(Join), Join("ann"), Join("bob"))

    assert (await memory.check(batches(Join))).breaks == []
    assert breaks(await memory.check(batches(named("Join", id=int)))) == [
        ("message", "billing.joins", 2, "all")
    ]


async def test_a_scatter_needs_its_handler_and_its_replies(memory):
    def asking(name="quotes", reply=Due):
        process = Process("Plan", Plan, correlate_by="customer")

        @process.starts_with
        async def joined(message: Join, data, context):
            context.scatter([Leave("a"), Leave("b")], to="others", within=MONTH, name=name)

        process.on_gather(name)(takes(Gathered[reply]))
        return process

    async with memory.running(memory.bus(asking())) as harness:
        await harness.deliver(Join("ann"))
        await harness.reply(Due(5), to=Leave("a"))

    assert (await memory.check(asking())).breaks == []
    assert breaks(await memory.check(asking("offers"))) == [("timeout", "billing.Plan", 1, "ann")]
    unfit = asking(reply=named("Due", currency=str))
    assert breaks(await memory.check(unfit)) == [("message", "billing.Plan", 1, "ann")]


class Done(StepHandler):
    async def execute(self, context):
        return Succeeded()

    compensate = execute


def checkout(version, last="ship"):
    pivot = StepDefinition(last, owner="absent", compensation=Compensation.NON_COMPENSABLE)
    return Workflow("checkout", version=version, steps=[StepDefinition("reserve", owner="stock"), pivot])


async def test_an_open_workflow_needs_its_version_and_its_participants(memory):
    def step(workflow):
        return Participant(workflow, "reserve", Done())

    one, two, altered = checkout(1), checkout(2), checkout(1, "post")
    shop = memory.bus(one, name="shop")
    async with memory.running(shop, memory.bus(step(one), name="stock")) as harness:
        await shop.workflow(one).start("A-1")
        await harness.settle()

    assert (await memory.check(one, two, name="shop")).breaks == []
    assert (await memory.check(step(one), step(two), name="stock")).breaks == []
    for name, part in [("shop", two), ("shop", altered), ("stock", step(two)), ("stock", step(altered))]:
        assert breaks(await memory.check(part, name=name)) == [("version", "shop.checkout", 1, "A-1")]
