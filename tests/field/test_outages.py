"""A broker that stops, blocks or hears nothing, while a saga is at work."""

import asyncio
import time
from contextlib import asynccontextmanager
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest

from servicebus import BrokerUnavailableError, RetryLater, StoreUnavailableError
from servicebus.messages import headers as h
from servicebus.pipeline import suspects
from servicebus.transports import InMemoryTransport
from servicebus.transports.rabbitmq import deliveries
from tests.core.counting import Add, Counted, FailingStore, Open, books_of, counter
from tests.field.site import open_site, quickly, saga
from tests.servers.rabbitmq_clients import Relay
from tests.waiting import eventually


async def test_work_saved_while_the_broker_is_down_is_shown_then_sent_and_applied_once(rabbitmq, servers):
    down, runs, keys = asyncio.Event(), [], [str(n) for n in range(20)]

    async def hold(message, data, context):
        if isinstance(message, Add):
            runs.append(message.key)
            await down.wait()

    async def backlog():
        found = await bus.store.backlog("counting.Tally")
        return found if found.effects == len(keys) else None

    tally = counter(hook=hold)
    # With a single attempt, an outage that spent one would park something.
    async with servers.bus(tally, retry=quickly(1)).consuming() as bus:
        await asyncio.gather(*(bus.send(message(key)) for message in (Open, Add) for key in keys))
        await eventually(lambda: len(runs) == len(keys))
        await asyncio.to_thread(rabbitmq.stop)
        try:
            down.set()
            assert (await eventually(backlog)).oldest < datetime.now(UTC)
            assert not bus.ready
        finally:
            await asyncio.to_thread(rabbitmq.start)
        await eventually(lambda: bus.ready)
        await asyncio.gather(*(bus.send(Add(key)) for key in keys))
        for key in keys:
            await saga(bus, tally, key, lambda data: data.count >= 2)

    async with open_site(servers.transport, servers.store) as site, site.bus(tally).consuming() as bus:
        await site.drained()
        assert await site.counts(2 * len(keys)) == [1] * len(keys) + [2] * len(keys)
        assert [(await saga(bus, tally, key)).count for key in keys] == [2] * len(keys)
        assert (sorted(runs), await site.poisoned()) == (sorted(keys * 2), [])


async def test_an_alarm_times_sends_out_and_saved_effects_leave_when_it_ends(rabbitmq, servers):
    alarm = asyncio.Event()

    async def hold(message, data, context):
        if isinstance(message, Add):
            await alarm.wait()

    async def refused():
        try:
            await bus.send(Counted("x" * 60_000, 0), to="probes")
        except BrokerUnavailableError as error:
            return error

    tally = counter(hook=hold)
    await servers.connection.declare("probes")
    bus = servers.bus(tally, transport=f"{servers.transport}?confirm_timeout=0.7", retry=quickly(1))
    async with bus.consuming():
        for message in (Open("a"), Add("a")):
            await bus.send(message)
        await asyncio.to_thread(rabbitmq.ctl, "set_vm_memory_high_watermark", "0")
        try:
            assert "alarm" in str(await eventually(refused))
            alarm.set()
            await saga(bus, tally, "a", lambda data: data.count == 1)
            await eventually(lambda: not bus.ready)
            assert len((await books_of(bus.store, "a"))["effects"]) == 1
        finally:
            await asyncio.to_thread(rabbitmq.ctl, "set_vm_memory_high_watermark", "0.6")
        await servers.holds("events", 1)

    assert (await servers.counts(), await servers.poisoned()) == ([1], [])


async def test_a_handler_that_blocks_through_many_heartbeats_runs_once_on_the_same_connection(servers):
    runs = []
    with Relay(servers.transport) as relay:
        bus = servers.bus(transport=f"{relay.url}?heartbeat=1")

        @bus.handler
        async def block(message: Open, context):
            runs.append(relay.connections)
            time.sleep(4)
            context.publish(Counted("a", 1))

        async with bus.consuming():
            await bus.send(Open("a"))
            await servers.holds("events", 1)

        assert runs == [relay.connections]
    assert await servers.connection.depth("counting") == 0


async def test_a_short_delay_does_not_wait_behind_a_long_one_and_neither_is_held(site):
    runs = []
    bus = site.bus(concurrency=1)

    @bus.handler
    async def postpone(message: Add, context):
        runs.append((message.key, context.now))
        if context.attempt == 1:
            raise RetryLater(timedelta(milliseconds=message.amount))

    async with bus.consuming():
        await bus.send(Add("hour", 3_600_000))
        await bus.send(Add("soon", 300))
        await eventually(lambda: len(runs) == 3)

    assert [key for key, _ in runs] == ["hour", "soon", "soon"]
    assert runs[2][1] - runs[1][1] >= timedelta(milliseconds=299)
    assert await site.connection.depth("counting") == 0


@asynccontextmanager
async def behind_a_relay(amqp_url, headers):
    """A worker holds one message. `interrupt()` cuts its connections, and waits for the next run."""
    runs, finish = [], asyncio.Event()

    async def interrupt():
        before = len(runs)
        relay.cut()
        await eventually(lambda: len(runs) > before)

    with Relay(amqp_url) as relay:
        async with open_site(amqp_url, "memory://") as site:
            bus = site.bus(transport=relay.url, shutdown_timeout=timedelta(milliseconds=10))

            @bus.handler
            async def hold(message: Open, context):
                names = (h.INTERRUPTION_COUNT, h.INTERRUPTED_BY_OUTAGES)
                runs.append(tuple(context.headers.get(name) for name in names))
                await finish.wait()

            async with bus.consuming():
                queue = "counting.Suspects" if headers.get(h.INTERRUPTION_COUNT) else "counting"
                await site.send_raw("Open", b'{"Key": "a"}', {"MessageId": "m-1", **headers}, to=queue)
                await eventually(lambda: runs)
                yield SimpleNamespace(site=site, runs=runs, relay=relay, interrupt=interrupt)
                finish.set()


async def test_lost_connections_bring_a_message_no_closer_to_being_parked(amqp_url):
    async with behind_a_relay(amqp_url, {}) as held:
        for _ in range(suspects.PARKED_AT + 1):
            await held.interrupt()

        assert {crashes for crashes, _ in held.runs} == {None, 0}
        assert held.runs[-1][1] > 1
        assert await held.site.poisoned() == []


async def test_a_lost_connection_does_not_park_a_suspect(amqp_url, monkeypatch):
    monkeypatch.setattr(suspects, "_LONG_ISOLATION", 0.1)
    async with behind_a_relay(amqp_url, {h.INTERRUPTION_COUNT: suspects.PARKED_AT - 1}) as held:
        await held.interrupt()

        assert (held.runs, await held.site.poisoned()) == ([(4, None), (4, 1)], [])


@pytest.mark.parametrize(("outages", "ago"), [(20, 0), (0, 40)], ids=["too many", "long ago"])
async def test_outages_do_not_excuse_every_interruption(amqp_url, monkeypatch, outages, ago):
    monkeypatch.setattr(deliveries, "monotonic", lambda: time.monotonic() + ago)
    headers = {h.INTERRUPTION_COUNT: suspects.PARKED_AT - 1, h.INTERRUPTED_BY_OUTAGES: outages}
    async with behind_a_relay(amqp_url, headers) as held:
        held.relay.cut()

        [parked] = await held.site.poisoned(1)
        assert parked.error_type.endswith("WorkerCrashError")
        assert f"lost the broker {suspects.PARKED_AT + outages} times" in parked.reason


@pytest.mark.parametrize("milliseconds", [10, 0.001], ids=["brief", "over before intake has stopped"])
async def test_work_that_many_stops_cut_short_is_never_taken_for_a_crash(site, milliseconds):
    runs, finish = [], asyncio.Event()

    async def hold(message, data, context):
        runs.append(context.headers.get(h.INTERRUPTION_COUNT))
        await finish.wait()

    tally, keys = counter(hook=hold), "abcd"
    bus = site.bus(tally, concurrency=2, shutdown_timeout=timedelta(milliseconds=milliseconds))
    async with bus:
        await asyncio.gather(*(bus.send(Open(key)) for key in keys))
        for _ in range(suspects.PARKED_AT + 1):
            async with bus.consuming():
                await eventually(lambda: len(runs) == 2)
            assert runs == [None, None]
            runs.clear()
        finish.set()
        async with bus.consuming():
            assert [(await saga(bus, tally, key)).seen for key in keys] == [["Open"]] * len(keys)

    assert (runs, await site.poisoned()) == ([None] * len(keys), [])


async def test_a_stop_during_an_outage_ends_the_waiting_and_the_message_is_applied_later():
    store, tally = FailingStore(), counter()
    store.fail(StoreUnavailableError("down"))
    async with open_site(InMemoryTransport(), store) as site:
        async with site.bus(tally, shutdown_timeout=timedelta(milliseconds=10)).consuming() as bus:
            await bus.send(Open("a"))
            await eventually(lambda: store.saves >= 2 and not bus.ready)

        assert await site.connection.depth("counting") == 1
        assert asyncio.all_tasks() == {asyncio.current_task()}
        store.fail(None, 0)
        async with site.bus(tally).consuming() as bus:
            assert (await saga(bus, tally, "a")).seen == ["Open"]
