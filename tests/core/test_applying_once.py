import asyncio
import contextvars
import logging
from datetime import timedelta

import pytest

from servicebus import ConcurrencyError, RetryPolicy, StoreUnavailableError
from servicebus.engine.commit import INLINE_MARKS
from servicebus.testing import Harness
from tests.core.counting import (
    Add,
    Close,
    Counted,
    FailingStore,
    FourMethodStore,
    Open,
    books_of,
    bus_with,
    counter,
)

WEEK = timedelta(days=7)


async def send_together(bus, harness, *messages, ids=None):
    for index, message in enumerate(messages):
        await bus.send(message, message_id=ids[index] if ids else None)
    await harness.settle()


async def test_a_repeated_message_changes_its_saga_once():
    tally = counter()
    async with Harness(bus_with(tally)) as harness:
        await harness.deliver(Open("a"))
        for _ in range(3):
            await harness.deliver(Add("a"), message_id="same")

        assert (await harness.find(tally, "a")).count == 1
        assert harness.sent == [Counted("a", 1)]


async def test_two_types_under_one_id_are_two_messages():
    tally = counter()
    async with Harness(bus_with(tally)) as harness:
        await harness.deliver(Open("a"), message_id="same")
        await harness.deliver(Add("a"), message_id="same")

        assert (await harness.find(tally, "a")).seen == ["Open", "Add"]


async def test_waiting_messages_are_applied_in_order_and_share_one_save():
    tally, store = counter(), FailingStore()
    bus = bus_with(tally)
    async with Harness(bus, store=store) as harness:
        await send_together(bus, harness, Open("a"), *(Add("a", n) for n in (1, 10, 100)))

        assert [event.count for event in harness.sent_of(Counted)] == [1, 11, 111]
        assert store.saves == 1


async def test_a_failure_in_a_shared_save_keeps_nothing_of_itself_and_spares_the_others():
    async def refuse_ten(message, data, context):
        if message == Add("a", 10):
            raise ValueError("not ten")

    tally = counter(hook=refuse_ten)
    bus = bus_with(tally)
    async with Harness(bus, raise_errors=False) as harness:
        await send_together(bus, harness, Open("a"), *(Add("a", n) for n in (1, 10, 100)))

        assert (await harness.find(tally, "a")).seen == ["Open", "Add", "Add"]
        assert [event.count for event in harness.sent_of(Counted)] == [1, 101]


async def test_a_message_that_the_store_cannot_take_does_not_fail_those_beside_it():
    class Picky(FailingStore):
        async def update(self, data_type, data, token):
            if data["count"] > 1000:
                raise OverflowError("too much")
            return await super().update(data_type, data, token)

    tally = counter()
    bus = bus_with(tally)
    async with Harness(bus, store=Picky(), raise_errors=False) as harness:
        await harness.deliver(Open("a"))
        await send_together(bus, harness, Add("a", 1), Add("a", 5000), Add("a", 2))

        assert (await harness.find(tally, "a")).count == 3


async def test_a_failed_start_leaves_no_row():
    async def fail(message, data, context):
        raise ValueError("no")

    async with Harness(bus_with(counter(hook=fail)), raise_errors=False) as harness:
        await harness.deliver(Open("a"))

        assert await books_of(harness.store, "a") is None


async def test_a_save_of_unknown_outcome_is_settled_by_loading_again():
    tally, store = counter(), FailingStore()
    async with Harness(bus_with(tally), store=store) as harness:
        await harness.deliver(Open("a"))
        store.fail(StoreUnavailableError("the answer was lost"), 1, after_writing=True)
        await harness.deliver(Add("a"))

        assert (await harness.find(tally, "a")).count == 1
        assert harness.sent == [Counted("a", 1)]


async def test_a_slow_saga_holds_up_no_other():
    release = asyncio.Event()

    async def stall_until_b(message, data, context):
        await release.wait() if message.key == "a" else release.set()

    tally = counter(hook=stall_until_b)
    bus = bus_with(tally)
    async with Harness(bus) as harness:
        await send_together(bus, harness, Open("a"), Open("b"))

        assert await harness.find(tally, "a")


async def test_old_marks_leave_the_record_and_still_stop_repeats():
    tally = counter()
    async with Harness(bus_with(tally)) as harness:
        await harness.deliver(Open("a"))
        for _ in range(2):
            for n in range(3 * INLINE_MARKS):
                await harness.deliver(Add("a"), message_id=f"m{n}")

        assert (await harness.find(tally, "a")).count == 3 * INLINE_MARKS
        assert len((await books_of(harness.store, "a"))["marks"]) <= INLINE_MARKS


@pytest.mark.parametrize("store", [FailingStore, FourMethodStore])
async def test_confirmed_effects_leave_the_record(store):
    async with Harness(bus_with(counter()), store=store()) as harness:
        await harness.deliver(Open("a"))
        await harness.deliver(Add("a"))
        assert len((await books_of(harness.store, "a"))["effects"]) == 1

        await harness.advance(timedelta(seconds=5))

        assert not (await books_of(harness.store, "a")).get("effects")


async def test_the_sweeper_sends_effects_that_no_message_comes_back_for():
    store = FailingStore()
    async with Harness(bus_with(counter()), store=store, raise_errors=False) as harness:
        await harness.deliver(Open("a"))
        store.fail(RuntimeError("after the write"), 1, after_writing=True)
        await harness.deliver(Add("a"))
        assert harness.sent == []

    async with Harness(bus_with(counter()), store=store) as harness:
        await harness.advance(timedelta(seconds=30))

        assert harness.sent_of(Counted) == [Counted("a", 1)]
        assert not (await books_of(store, "a")).get("effects")


async def test_a_repeated_start_does_not_run_a_completed_saga_again():
    tally = counter()
    async with Harness(bus_with(tally)) as harness:
        await harness.deliver(Open("a"), message_id="start")
        await harness.deliver(Close("a"))
        await harness.deliver(Open("a"), message_id="start")

        assert await harness.find(tally, "a") is None
        assert (await harness.find(tally, "a", include_completed=True)).seen == ["Open", "Close"]


async def test_a_new_start_reuses_the_key_with_fresh_state_and_the_old_marks():
    tally = counter()
    async with Harness(bus_with(tally)) as harness:
        await harness.deliver(Open("a"))
        await harness.deliver(Add("a"), message_id="old")
        await harness.deliver(Close("a"))
        await harness.deliver(Open("a"))
        await harness.deliver(Add("a"), message_id="old")
        await harness.advance(2 * WEEK)

        assert (await harness.find(tally, "a")).seen == ["Open"]


async def test_without_restart_a_key_is_used_once():
    tally = counter(restart=False)
    async with Harness(bus_with(tally)) as harness:
        for message in (Open("a"), Close("a"), Open("a")):
            await harness.deliver(message)

        assert await harness.find(tally, "a") is None


async def test_a_message_for_a_completed_saga_is_skipped_with_a_warning(caplog):
    async with Harness(bus_with(counter())) as harness:
        for message in (Open("a"), Close("a"), Add("a")):
            await harness.deliver(message)

        assert harness.sent == harness.poisoned == []
        assert [(r.levelname, r.reason, r.saga_key) for r in caplog.records] == [
            ("WARNING", "its saga has ended", "a")
        ]


async def test_an_after_complete_handler_runs_once_and_the_saga_stays_completed():
    tally = counter(add_options={"after_complete": True})
    async with Harness(bus_with(tally)) as harness:
        await harness.deliver(Open("a"))
        await harness.deliver(Close("a"))
        for _ in range(2):
            await harness.deliver(Add("a"), message_id="late")

        assert harness.sent == [Counted("a", 1)]
        assert await harness.find(tally, "a") is None


@pytest.mark.parametrize(("options", "kept"), [({}, False), ({"keep_completed": None}, True)])
async def test_a_completed_record_expires_after_a_week_unless_kept_for_ever(options, kept):
    async with Harness(bus_with(counter(**options))) as harness:
        for message in (Open("a"), Open("b"), Close("a")):
            await harness.deliver(message)
        await harness.advance(WEEK - timedelta(seconds=1))
        assert await books_of(harness.store, "a")

        await harness.advance(timedelta(seconds=1))

        assert bool(await books_of(harness.store, "a")) == kept
        assert await books_of(harness.store, "b")


async def test_a_four_method_store_sees_delete_on_completion(caplog):
    store = FourMethodStore()
    async with Harness(bus_with(counter()), store=store) as harness:
        for message in (Open("a"), Add("a"), Close("a")):
            await harness.deliver(message)

        assert store.calls == ["insert", "update", "update", "delete"]
        assert harness.sent == [Counted("a", 1)]
        assert "reusing keys is unsafe" in caplog.text


async def test_a_key_restarted_before_the_delete_is_not_deleted():
    class Restarting(FourMethodStore):
        async def update(self, data_type, data, token):
            if "closedAt" in data["_saga"]:
                await bus.send(Open("a"))
            return await super().update(data_type, data, token)

    tally = counter()
    bus = bus_with(tally)
    async with Harness(bus, store=Restarting()) as harness:
        await harness.deliver(Open("a"))
        await harness.deliver(Close("a"))

        assert (await harness.find(tally, "a")).seen == ["Open"]


async def test_a_sagas_messages_leave_in_the_order_it_sent_them():
    async def send_more_at_first(message, data, context):
        if message == Add("a", 1):
            context.publish(Counted("extra", 0))

    bus = bus_with(counter(hook=send_more_at_first))
    async with Harness(bus) as harness:
        await send_together(bus, harness, Open("a"), Add("a", 1), Add("a", 2))

        assert harness.sent_of(Counted) == [Counted("a", 1), Counted("extra", 0), Counted("a", 3)]


async def test_a_context_variable_does_not_reach_the_next_message_in_the_lane():
    tenant, seen = contextvars.ContextVar("tenant", default=None), []

    async def set_tenant(message, data, context):
        seen.append(tenant.get())
        tenant.set("north")

    bus = bus_with(counter(hook=set_tenant))
    async with Harness(bus) as harness:
        await send_together(bus, harness, Open("a"), Add("a"), Add("a"))

    assert seen == [None] * 3


async def test_a_lost_save_is_charged_only_to_the_messages_that_were_in_it():
    async def take_long(message, data, context):
        harness._clock.time += timedelta(seconds=1)

    tally, store = counter(hook=take_long), FailingStore()
    bus = bus_with(tally, retry=RetryPolicy(conflict_attempts=1))
    async with Harness(bus, store=store) as harness:
        await harness.deliver(Open("a"))
        store.fail(ConcurrencyError("lost"), 1)
        await send_together(bus, harness, *(Add("a", n) for n in (1, 10, 100)))

        assert (await harness.find(tally, "a")).count == 110
        assert len(harness.poisoned) == 1


async def test_the_sweeper_reaches_past_pages_of_records_that_it_cannot_mend():
    store = FailingStore()
    for n in range(600):
        await store.insert(
            "counting.Tally", {"correlationId": f"{n}", "_saga": {"format": 9, "expiresAt": n}}
        )
    async with Harness(bus_with(counter()), store=store) as harness:
        await harness.deliver(Open("a"))
        await harness.deliver(Close("a"))
        logging.disable(logging.ERROR)
        try:
            await harness.advance(WEEK)
        finally:
            logging.disable(logging.NOTSET)

        assert await books_of(store, "a") is None
