"""Times at the calendar's end, and stored effects and rows that cannot be carried out."""

import json
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta, timezone

import pytest

from servicebus import LimitExceededError, Process, ProcessData
from servicebus.dsl import define_saga, schedule
from servicebus.ports.store import TimeoutRecord
from servicebus.stores import InMemorySagaStore, store_from_url
from servicebus.testing import Harness
from tests.core.counting import Add, Open, Tally, books_of, bus_with

MINUTE = timedelta(minutes=1)
NEVER = [
    {"at": datetime.max.replace(tzinfo=UTC)},
    {"at": datetime.max.replace(tzinfo=timezone(timedelta(hours=-12)))},
    {"after": timedelta.max},
]


@dataclass
class Ring: ...


def ringing(**when):
    process = Process("Tally", Tally, correlate_by="key")

    @process.starts_with
    async def opened(message: Open, data, context):
        context.request_timeout(Ring(), **when)

    @process.handles
    async def added(message: Add, data, context):
        data.count += 1

    @process.on_timeout
    async def rang(message: Ring, data: ProcessData, context):
        data.seen.append("Ring")

    return process


@pytest.fixture
def opened(store):
    return store_from_url(store) if isinstance(store, str) else store


@pytest.mark.parametrize("when", NEVER, ids=["max", "max in the west", "longest delay"])
async def test_a_timeout_at_the_end_of_time_never_fires_and_blocks_nothing(opened, when):
    async with Harness(bus_with(process := ringing(**when)), store=opened) as harness:
        await harness.deliver(Open("a"))
        await harness.advance(timedelta(days=36_500))
        await harness.deliver(Add("a"))

        assert await harness.find(process, "a") == Tally(correlation_id="a", count=1)


@pytest.mark.parametrize("when", [{"at": datetime.min.replace(tzinfo=UTC)}, {"after": timedelta.min}])
async def test_a_timeout_at_the_start_of_time_fires_at_once(when):
    async with Harness(bus_with(process := ringing(**when))) as harness:
        await harness.deliver(Open("a"))

        assert (await harness.find(process, "a")).seen == ["Ring"]


async def test_a_pure_saga_that_schedules_for_never_can_be_cancelled(opened):
    builder = define_saga("Trip").state({}).correlate("key")
    saga = builder.on(Open, lambda *_: [schedule(Open("b"), NEVER[0]["at"])]).build()
    async with Harness(bus := bus_with(saga), store=opened) as harness:
        await harness.deliver(Open("a"))
        await harness.advance(MINUTE)
        await bus.cancel(saga, "a", "No longer wanted.")

        assert (await bus.instance(saga, "a")).status == "cancelled"


async def with_stored_effect(harness, **fields):
    await harness.deliver(Open("a"))
    found = await harness.store.find_by_correlation_id("counting.Tally", "a")
    effect = {
        "id": "bad",
        "type": "Ring",
        "body": "{}",
        "source": "counting",
        "createdAt": 0,
        "to": "counting",
    }
    sound = effect | {"id": "sound", "type": "Add", "body": '{"Key": "a"}'}
    found.data["_saga"]["effects"] = [effect | fields, sound]
    await harness.store.update("counting.Tally", found.data, found.concurrency_token)


@pytest.mark.parametrize(
    ("fields", "parked"),
    [
        ({"kind": "timeout", "dueAt": 253_402_300_800_000}, []),
        ({"dueAt": 10**17}, ["bad"]),
        ({"kind": "link", "body": "[]"}, ["bad"]),
    ],
    ids=["never, rounded up", "a delay out of range", "a malformed link"],
)
async def test_a_stored_effect_that_cannot_be_carried_out_blocks_nothing(opened, fields, parked):
    async with Harness(bus_with(process := ringing(after=99 * MINUTE)), store=opened) as harness:
        await with_stored_effect(harness, **fields)

        await harness.deliver(Add("a"))
        await harness.advance(MINUTE)

        assert (await harness.find(process, "a")).count == 2
        assert [it.message_id for it in harness.poisoned] == parked
        assert not (await books_of(opened, "a")).get("effects")


@pytest.mark.parametrize(
    ("error", "parked"), [(LimitExceededError("Too big."), 1), (RuntimeError("Odd."), 0)]
)
async def test_a_row_that_the_store_refuses_is_parked_or_kept_and_the_saga_goes_on(error, parked):
    store = InMemorySagaStore()
    schedule_row = store.timeouts.schedule

    async def refuse(row):
        if row.id == "bad":
            raise error
        await schedule_row(row)

    store.timeouts.schedule = refuse
    async with Harness(bus_with(process := ringing(after=99 * MINUTE)), store=store) as harness:
        await with_stored_effect(harness, kind="timeout", dueAt=0)

        await harness.deliver(Add("a"))
        await harness.advance(MINUTE)

        assert (await harness.find(process, "a")).count == 2
        assert len(harness.poisoned) == parked
        assert len((await books_of(store, "a")).get("effects", [])) == 1 - parked


@pytest.mark.parametrize("damage", [{"createdAt": 10**17}, {"createdAt": -(10**17)}, {"createdAt": "now"}])
async def test_a_damaged_timeout_is_parked_and_those_beside_it_fire(opened, damage):
    async with Harness(
        bus_with(process := ringing(after=MINUTE)), store=opened, raise_errors=False
    ) as harness:
        payload = {
            "id": "bad",
            "type": "Ring",
            "body": "{}",
            "source": "counting",
            "kind": "timeout",
            **damage,
        }
        row = TimeoutRecord("bad", "counting", harness.now, json.dumps(payload))
        await opened.timeouts.schedule(replace(row, due_at=harness.now + MINUTE / 2))
        for key in "abc":
            await harness.deliver(Open(key))

        await harness.advance(MINUTE)

        assert [(await harness.find(process, key)).seen for key in "abc"] == [["Ring"]] * 3
        assert [it.envelope.body.decode() for it in harness.poisoned] == [row.payload]
