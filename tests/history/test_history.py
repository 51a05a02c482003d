import asyncio
import json
from dataclasses import dataclass, field
from datetime import timedelta

import pytest

from servicebus import Process, ProcessData, StoreUnavailableError
from servicebus.dsl import compensate, define_saga
from servicebus.errors import StoredFormatError
from servicebus.formats import history as stored
from servicebus.stores import InMemorySagaStore
from servicebus.testing import Harness
from tests.core.counting import Add, Close, FailingStore, FourMethodStore, Open, books_of, bus_with, counter
from tests.history.trips import NUDGE, Step, Trip, Undo, rows_in, trips

PAGES = "servicebus:history:counting.Tally"


def versions(history):
    return [entry.version for entry in history]


async def add(harness, times, key="a"):
    for _ in range(times):
        await harness.deliver(Add(key))


async def test_an_entry_tells_the_input_the_change_and_the_effects(store):
    bus = bus_with(tally := counter())
    async with Harness(bus, store=store) as harness:
        await harness.deliver(Open("a"))
        await harness.advance(timedelta(hours=1))
        headers = {"tenant": "Zoë", "AUTHORIZATION": "Bearer x"}
        for _ in range(2):
            await harness.deliver(Add("a", 5), message_id="five", headers=headers)
        await harness.deliver(Close("a"))
        first, entry, last = await bus.history(tally, "a")

        assert (first.before, last.status, await bus.history(tally, "b")) == ({}, "completed", [])
    assert (entry.version, entry.at, entry.handler) == (2, harness.now, "Tally.added")
    assert (entry.message_type, entry.message_id, entry.body) == ("Add", "five", '{"Key":"a","Amount":5}')
    assert entry.headers == {"tenant": "Zoë", "SourceAddress": "servicebus.harness"}
    assert (entry.before, entry.after) == (
        {"count": 0, "seen": ["Open"]},
        {"count": 5, "seen": ["Open", "Add"]},
    )
    assert [(it.path, it.new) for it in entry.changes] == [(("count",), 5), (("seen", 1), "Add")]
    assert [(it.type, it.to, json.loads(it.body)["Count"]) for it in entry.effects] == [("Counted", None, 5)]


async def test_each_undo_signal_and_cancel_has_its_entry(store):
    bus = bus_with(trip := trips().build())
    async with Harness(bus, store=store) as harness:
        await harness.deliver(Step("a", undos=2))
        await harness.deliver(Step("b"))
        await bus.signal(trip, "b", NUDGE)
        await bus.cancel(trip, "b", "enough")
        undone, called = await bus.history(trip, "a"), await bus.history(trip, "b")

    assert [(it.version, it.status, it.after["note"]) for it in undone] == [
        (1, "compensating", ""),
        (2, "compensated", "0"),
        (3, "compensated", "1"),
    ]
    assert [(it.handler, it.status, it.after["count"]) for it in called[1:]] == [
        ("Trip.signal:nudge", "running", 101),
        ("Trip.bus:cancel", "cancelled", 101),
    ]


async def test_only_the_run_that_was_saved_is_told():
    async def fail_once(message, data, context):
        assert context.attempt > 1

    bus = bus_with(tally := counter(hook=fail_once))
    async with Harness(bus, raise_errors=False) as harness:
        await harness.deliver(Open("a"))
        await harness.advance(timedelta(minutes=1))

        assert [(it.version, it.attempt) for it in await bus.history(tally, "a")] == [(1, 2)]


async def test_rivals_leave_no_gap_and_no_repeat_between_pages(store):
    buses = [bus_with(tally := counter()), bus_with(tally)]
    async with Harness(buses[0], store=store) as one, Harness(buses[1], store=store) as other:
        await one.deliver(Open("a"))
        await asyncio.gather(add(one, 25), add(other, 25))
        for harness in (one, other):
            await harness.advance(timedelta(minutes=1))
        history = await buses[0].history(tally, "a")

        assert await buses[0].history(tally, "a", last=20) == history[-20:]
    assert versions(history) == [*range(1, 52)]
    assert [entry.after["count"] for entry in history] == [*range(51)]
    assert len({entry.message_id for entry in history}) == 51
    assert (await rows_in(store))[PAGES] == 3


@pytest.mark.parametrize("after_writing", [False, True])
@pytest.mark.parametrize("write", ["insert", "update"])
async def test_a_failure_around_the_page_or_its_save_loses_nothing(store, write, after_writing, monkeypatch):
    bus, real = bus_with(tally := counter()), getattr(store, write)

    async def fail(*arguments):
        monkeypatch.undo()
        if after_writing:
            await real(*arguments)
        raise OSError("killed")

    async with Harness(bus, store=store, raise_errors=False) as harness:
        await harness.deliver(Open("a"))
        await add(harness, 15)
        monkeypatch.setattr(store, write, fail)
        await add(harness, 2)
        await harness.advance(timedelta(minutes=1))

        assert getattr(store, write) == real
        assert [entry.after["count"] for entry in await bus.history(tally, "a")] == [*range(18)]


async def test_a_record_does_not_grow_with_its_history_nor_a_reader_of_its_end_with_its_age(monkeypatch):
    bus, sizes = bus_with(trip := trips().build()), []
    async with Harness(bus) as harness:
        for _ in range(4 * 64):
            await harness.deliver(Step("a"))
            sizes.append(len(json.dumps(await books_of(harness.store, "a", "counting.Trip"))))
        loads, find = [], harness.store.find_by_correlation_id
        monkeypatch.setattr(
            harness.store, "find_by_correlation_id", lambda *it: loads.append(it) or find(*it)
        )

        assert (versions(await bus.history(trip, "a", last=20)), len(loads)) == ([*range(237, 257)], 2)
    assert max(sizes[-64:]) < 1.02 * max(sizes[64:128]) < 12_000


async def test_four_methods_keep_pages_and_delete_them_with_the_saga():
    bus, store = bus_with(tally := counter()), FourMethodStore()
    async with Harness(bus, store=store) as harness:
        await harness.deliver(Open("a"))
        await add(harness, 40)
        assert versions(await bus.history(tally, "a")) == [*range(1, 42)]

        await harness.deliver(Close("a"))
        assert await store.inner.list_sagas() == []


async def test_a_huge_message_and_state_are_trimmed_and_the_rest_is_kept(store):
    bus = bus_with(trip := trips().build())
    async with Harness(bus, store=store) as harness:
        for note in ("small", "é" * 1_900_000, "x" * 3_800_000, "small", "last"):
            await harness.deliver(Step("a", note))
        history = await bus.history(trip, "a")

    assert [(it.trimmed, it.body is None, it.changes is None) for it in history] == [
        (False, False, False),
        (True, True, True),
        (True, True, True),
        (True, False, True),
        (False, False, False),
    ]
    assert [it.after and it.after["note"] for it in history] == ["small", None, None, "small", "last"]
    assert [it.effects[0].body for it in history] == [f'{{"Count":{n}}}' for n in range(1, 6)]


async def test_many_large_transitions_in_one_save_still_fit_a_document(store):
    def rewrite(saga, message, context):
        saga.state.note = message.note * 15_000

    undos = [compensate(Undo(chr(0x100 + number))) for number in range(300)]
    builder = (
        define_saga("Trip").state(Trip()).correlate("key").on(Step, lambda saga, message, context: undos)
    )
    bus = bus_with(trip := builder.compensate(Undo, rewrite).build())
    async with Harness(bus, store=store) as harness:
        await harness.deliver(Step("a"))

        assert versions(await bus.history(trip, "a")) == [*range(1, 302)]
        assert len(json.dumps(await books_of(store, "a", "counting.Trip"))) < 1024 * 1024


async def test_odd_headers_of_another_program_are_kept_as_text():
    bus = bus_with(tally := counter())
    async with Harness(bus) as harness:
        envelope = harness._router.compose(Open("a"), id="1", to="counting", headers={}, now=0).envelope()
        odd = {"raw": b"caf\xc3\xa9\xff", "half": "\ud800", "number": 7}
        await harness._workers[0].session.connection.send("counting", envelope.with_headers(odd))
        await harness.settle()
        [entry] = await bus.history(tally, "a")

    assert [entry.headers[name] for name in odd] == ["café\\xff", "\\ud800", "7"]


async def test_a_reused_key_keeps_its_earlier_sagas_each_with_its_states(store):
    bus = bus_with(tally := counter())
    async with Harness(bus, store=store) as harness:
        for amount in (3, 4):
            for message in (Open("a"), Add("a", amount), Close("a")):
                await harness.deliver(message)
        history = await bus.history(tally, "a")

    assert [(it.version, it.after["count"]) for it in history] == [
        (1, 0),
        (2, 3),
        (3, 3),
        (1, 0),
        (2, 4),
        (3, 4),
    ]
    assert (len({entry.instance for entry in history}), history[3].before) == (2, {})


async def test_an_upgrade_shows_as_a_change_and_the_old_entries_still_replay():
    @dataclass
    class Renamed(ProcessData):
        total: int = 0
        seen: list[str] = field(default_factory=list)

    def upgrade(fields, from_version):
        return {"total": fields.pop("count"), **fields}

    newer = Process("Tally", Renamed, correlate_by="key", version=2, upgrade=upgrade)

    @newer.starts_with
    async def opened(message: Open, data, context):
        data.seen.append("Open")

    async with Harness(bus_with(counter())) as old:
        await old.deliver(Open("a"))
    async with Harness(bus := bus_with(newer), store=old.store) as harness:
        await harness.deliver(Open("a"))
        history = await bus.history(newer, "a")

        assert await bus.replay(newer, history, allow_io=True) is None
    assert [it.after for it in history] == [
        {"count": 0, "seen": ["Open"]},
        {"total": 0, "seen": ["Open"] * 2},
    ]


@pytest.mark.parametrize(
    ("saga", "start"), [(counter(history=False), Open), (trips(history=False).build(), Step)]
)
async def test_switched_off_it_keeps_nothing(saga, start):
    async with Harness(bus := bus_with(saga)) as harness:
        for _ in range(20):
            await harness.deliver(start("a"))
        [row] = await harness.store.list_sagas()

        assert (await bus.history(saga, "a"), "history" in row.data["_saga"]) == ([], False)


async def test_a_time_without_it_shows_as_a_gap_and_no_state_is_guessed():
    store = InMemorySagaStore()
    for history in (True, False, True, False):
        async with Harness(bus := bus_with(trip := trips(history=history).build()), store=store) as harness:
            await harness.deliver(Step("a"))
            entries = await bus.history(trip, "a")

    assert [(it.version, it.after and it.after["count"]) for it in entries] == [(1, 1), (3, None)]


async def test_a_damaged_entry_is_named_and_holds_up_no_message():
    async with Harness(bus := bus_with(tally := counter())) as harness:
        await harness.deliver(Open("a"))
        found = await harness.store.find_by_correlation_id("counting.Tally", "a")
        found.data["_saga"]["history"] = ["{"]
        await harness.store.update("counting.Tally", found.data, found.concurrency_token)
        await harness.deliver(Add("a"))

        assert versions(await bus.history(tally, "a", last=1)) == [2]
        with pytest.raises(StoredFormatError, match="history of saga 'a' is damaged"):
            await bus.history(tally, "a")


async def test_a_signal_whose_save_got_no_answer_is_applied_once_and_says_so():
    bus, store = bus_with(trip := trips().build()), FailingStore()
    async with Harness(bus, store=store) as harness:
        await harness.deliver(Step("a"))
        store.fail(StoreUnavailableError("no answer"), 1, after_writing=True)

        assert [await bus.signal(trip, "a", NUDGE, idempotency_key=1) for _ in range(2)] == [True, False]
        assert versions(await bus.history(trip, "a")) == [1, 2]


@pytest.mark.parametrize(
    ("old", "new", "paths"),
    [
        ({"a": 1, "b": None}, {"a": True, "c": None}, [("b",), ("a",), ("c",)]),
        ({"a": [{"x": 1}, {"x": 2}]}, {"a": [{"x": 1}, {"x": 3}]}, [("a", 1, "x")]),
        ({"a": [1]}, {"a": [1, 2, 3]}, [("a", 1), ("a", 2)]),
        ({"a": [1, 2]}, {"a": [2]}, [("a",)]),
        ({"a": {"b": 1}}, {"a": [1]}, [("a",)]),
    ],
)
def test_changes_are_small_and_lead_both_ways(old, new, paths):
    changes = stored.changes_between(old, new)

    assert [change.path for change in changes] == paths
    assert (stored.before(new, changes), stored.after(old, changes)) == (old, new)
