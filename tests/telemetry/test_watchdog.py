"""Whole workers with the watchdog's real limits, on a loop that skips ahead whenever it would wait."""

import asyncio
import logging
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import pytest

from servicebus import RetryPolicy, StoreUnavailableError
from servicebus.ports.store import TimeoutRecord
from servicebus.stores import InMemorySagaStore
from servicebus.transports import InMemoryTransport
from tests.core.counting import Add, Counted, Open, bus_with, counter

START = datetime(2030, 1, 1, tzinfo=UTC)


@dataclass
class Late: ...


class Site:
    def __init__(self, loop, caplog, measured):
        self._loop, self._caplog, self.measured = loop, caplog, measured
        self._began = loop.time()
        self.store, self.transport = InMemorySagaStore(), InMemoryTransport(clock=self)

    def now(self):
        return START + timedelta(seconds=self._loop.time() - self._began)

    async def sleep(self, seconds):
        await asyncio.sleep(seconds)

    def bus(self, *processes, **options):
        return bus_with(*processes, transport=self.transport, store=self.store, clock=self, **options)

    def logged(self, name=None):
        records = [it for it in self._caplog.records if it.name == "servicebus.endpoint.watchdog"]
        return [it.message for it in records if name in (None, it.stalled)]

    def gauge(self, metric="servicebus.stalled", **labels):
        wanted = {f"servicebus.stall.{name}": value for name, value in labels.items()}.items()
        return max(it.value for it in self.measured()[metric] if wanted <= it.attributes.items())

    async def shown(self, bus, kind, name):
        """The stall's detail, once the log, the health check and the gauge are seen to agree."""
        health = (await bus.health())["stalled"]
        [stall] = [it for it in health.data["stalls"] if (it["kind"], it["name"]) == (kind, name)]
        assert (health.status, self.logged(name)[0]) == ("degraded", "Stalled")
        assert self.gauge(kind=kind, name=name) == stall["seconds"] >= 30
        return stall["detail"]

    async def assert_over(self, bus, kind, name):
        assert "stalled" not in await bus.health()
        assert (self.gauge(kind=kind, name=name), self.logged(name)[-1]) == (0, "No longer stalled")


@pytest.fixture
async def site(monkeypatch, caplog, measured):
    loop = asyncio.get_running_loop()
    select, time = loop._selector.select, [loop.time()]

    def skip(timeout):
        time[0] += timeout or 0
        return select(0)

    monkeypatch.setattr(loop, "time", lambda: time[0])
    monkeypatch.setattr(loop._selector, "select", skip)
    caplog.set_level(logging.INFO, "servicebus.endpoint.watchdog")
    return Site(loop, caplog, measured)


async def test_old_work_is_told_of_once_then_each_minute_and_when_it_ends(site):
    bus, released = site.bus(), asyncio.Event()

    @bus.handler
    async def hangs(message: Open, context):
        await released.wait()

    async with bus.consuming():
        await bus.send(Open("a"), to="counting", message_id="the-id")
        await asyncio.sleep(25)
        assert site.logged() == []
        await asyncio.sleep(35)
        assert "the-id" in await site.shown(bus, "work", "Open")
        assert bus.ready
        await asyncio.sleep(60)
        released.set()
        await asyncio.sleep(10)
        await site.assert_over(bus, "work", "Open")
    assert site.logged("Open") == ["Stalled", "Still stalled", "No longer stalled"]


def hanging_counter():
    async def hang(message, data, context):
        if message.key == "hung" and isinstance(message, Add):
            await released.wait()

    released = asyncio.Event()
    return counter(hook=hang), released


async def test_a_hung_saga_and_the_backlog_behind_it_show_by_name(site):
    process, released = hanging_counter()
    async with (bus := site.bus(process, concurrency=16)).consuming():
        for message in (Open("hung"), *[Add("hung")] * 40, Open("healthy")):
            await bus.send(message)
        await asyncio.sleep(45)

        assert await bus.find(process, "healthy")
        assert "'hung'" in await site.shown(bus, "work", "counting.Tally")
        [name] = [
            it["name"] for it in (await bus.health())["stalled"].data["stalls"] if it["kind"] == "put_off"
        ]
        assert "added" in name
        assert "'hung'" in await site.shown(bus, "put_off", name)
        assert site.gauge("servicebus.put_off") > 40
        assert "servicebus.retries" not in site.measured()

        released.set()
        await asyncio.sleep(35)
        await site.assert_over(bus, "work", "counting.Tally")
        await site.assert_over(bus, "put_off", name)
        assert (await bus.find(process, "hung")).count == 40


async def test_a_backlog_that_is_put_off_for_a_short_time_is_no_stall(site):
    process, released = hanging_counter()
    async with (bus := site.bus(process, concurrency=16)).consuming():
        await bus.send(Open("hung"))
        for _ in range(2):
            released.clear()
            for _ in range(40):
                await bus.send(Add("hung"))
            await asyncio.sleep(10)
            released.set()
            await asyncio.sleep(35)
    assert site.gauge("servicebus.put_off") > 0
    assert site.logged() == []


async def test_a_hung_handler_and_the_pool_that_it_has_drained_show_by_name(site):
    bus, released = site.bus(concurrency=8), asyncio.Event()

    @bus.handler
    async def hangs(message: Open, context):
        await released.wait()

    async with bus.consuming():
        for _ in range(9):
            await bus.send(Open("a"), to="counting")
        await asyncio.sleep(40)
        assert "All 8 slots are in use" in await site.shown(bus, "pool", "slots")
        [name] = [
            it["name"] for it in (await bus.health())["stalled"].data["stalls"] if "hangs" in it["name"]
        ]
        assert "No message has succeeded" in await site.shown(bus, "work", name)
        released.set()


@pytest.mark.parametrize("error", [SystemExit, GeneratorExit, asyncio.CancelledError])
@pytest.mark.parametrize("method", ["next_due", "claim_due", "settle", "find_stranded", "clear_effects"])
async def test_whatever_a_store_raises_in_the_background_the_work_goes_on(site, monkeypatch, method, error):
    owner = site.store if hasattr(site.store, method) else site.store.timeouts
    real, calls, fired = getattr(owner, method), [], []

    async def raises_once(*arguments):
        calls.append(arguments)
        if len(calls) == 1:
            raise error
        return await real(*arguments)

    async def ask(message, data, context):
        context.request_timeout(Late(), after=timedelta(seconds=1))

    process = counter(hook=ask)

    @process.on_timeout
    async def late(message: Late, data, context):
        fired.append(data.correlation_id)
        context.publish(Counted("a", 1))

    monkeypatch.setattr(owner, method, raises_once)
    async with (bus := site.bus(process)).consuming():
        for key in "ab":
            await bus.send(Open(key))
            await asyncio.sleep(10)
        assert (sorted(fired), len(calls) > 1, bus.ready) == (["a", "b"], True, True)


async def test_a_stop_takes_the_gauge_back_to_zero(site):
    await site.store.timeouts.schedule(TimeoutRecord("1", "counting", START, "{}"))
    async with site.bus(counter()).consuming():
        await asyncio.sleep(60)
        assert site.gauge() > 0
    assert site.gauge() == 0


async def test_messages_that_go_round_after_a_rollback_show_until_newer_code_takes_them(site):
    newer = site.bus(counter(version=2, upgrade=lambda fields, version: fields))
    async with newer.consuming():
        await newer.send(Open("a"))
        await asyncio.sleep(1)

    async with (older := site.bus(counter())).consuming():
        await older.send(Add("a"))
        await asyncio.sleep(60)
        [name] = [it["name"] for it in (await older.health())["stalled"].data["stalls"]]
        detail = await site.shown(older, "put_back", name)
        assert "added" in name
        assert "'a' has state of version 2" in detail

        async with newer.consuming():
            await asyncio.sleep(90)
            await site.assert_over(older, "put_back", name)


async def test_timeouts_that_a_deploy_left_without_a_handler_show_and_keep_their_gauge(site):
    async def ask(message, data, context):
        context.request_timeout(Late(), after=timedelta(seconds=10))

    process, fired = counter(hook=ask), []

    @process.on_timeout
    async def late(message: Late, data, context):
        fired.append(message)

    async with (before := site.bus(process)).consuming():
        await before.send(Open("a"))
        await asyncio.sleep(1)

    async with (after := site.bus(counter())).consuming():
        await asyncio.sleep(9 + 60)
        assert "takes none of them" in await site.shown(after, "rows", "counting")
        await asyncio.sleep(10)
        assert site.gauge("servicebus.timeouts.overdue") > 60

        async with before.consuming():
            await asyncio.sleep(20)
            await site.assert_over(after, "rows", "counting")
    assert fired == [Late()]


@pytest.mark.parametrize("kind", ["delayed", "commands", "outbox"])
async def test_other_rows_that_nothing_takes_show_too(site, kind):
    await site.store.timeouts.schedule(
        TimeoutRecord("1", queue := f"servicebus.{kind}:counting", START, "{}")
    )
    async with (bus := site.bus(counter())).consuming():
        await asyncio.sleep(60)
        assert "takes none of them" in await site.shown(bus, "rows", queue)
        if kind != "commands":
            await asyncio.sleep(10)
            assert site.gauge("servicebus.effects.unsent.age") >= 60


@pytest.mark.parametrize(("message", "words"), [(Counted("a", 1), "Counted"), (Add("never"), "never")])
async def test_a_message_that_waits_long_for_a_handler_or_a_saga_shows(site, message, words):
    async with (bus := site.bus(counter())).consuming():
        await bus.send(message, to="counting")
        await asyncio.sleep(60)
        [stall] = (await bus.health())["stalled"].data["stalls"]
        assert words in await site.shown(bus, "put_back", stall["name"])


async def test_ordinary_retries_early_messages_and_single_blips_are_no_stall(site):
    bus, blipped = site.bus(counter(), retry=RetryPolicy(max_delay=timedelta(seconds=8))), set()

    @bus.handler
    async def fails(message: Late, context):
        raise OSError("no")

    @bus.handler
    async def blips(message: Counted, context):
        if message.count and message.key not in blipped:
            blipped.add(message.key)
            raise StoreUnavailableError("away")

    async with bus.consuming():
        await bus.send(Late(), to="counting")
        for number in range(40):
            await bus.send(Add(str(number), 0))
            if number % 15 == 0:
                await bus.send(Counted(str(number), 1), to="counting")
            await asyncio.sleep(2)
            await bus.send(Open(str(number)))
    assert (len(blipped), site.logged()) == (3, [])


async def test_a_store_that_hangs_or_fails_shows_by_its_jobs_and_does_not_hold_the_watchdog(
    site, monkeypatch
):
    mended = asyncio.Event()

    async def hangs(queue):
        await mended.wait()

    async def fails(*arguments):
        if not mended.is_set():
            raise OSError("postgresql://shop:hunter2@localhost is odd")
        return []

    monkeypatch.setattr(site.store.timeouts, "next_due", hangs)
    monkeypatch.setattr(site.store, "find_stranded", fails)
    async with (bus := site.bus(counter())).consuming():
        await asyncio.sleep(60)
        assert "not answering" in await site.shown(bus, "job", "overdue:counting")
        await asyncio.sleep(5)
        assert "OSError: postgresql://shop:***@localhost" in await site.shown(bus, "job", "sweeper")
        mended.set()
        await asyncio.sleep(25)
        await site.assert_over(bus, "job", "sweeper")


async def test_an_idle_worker_reads_each_timer_queue_once_in_ten_seconds(site, monkeypatch):
    asked = []

    async def next_due(queue):
        asked.append(queue)

    monkeypatch.setattr(site.store.timeouts, "next_due", next_due)
    monkeypatch.setattr("servicebus.telemetry.recorder.Telemetry.exports_metrics", False)
    async with site.bus(counter()).consuming():
        await asyncio.sleep(59)
    assert asked.count("servicebus.waiting:counting") == 2
    assert (len(set(asked)), len(asked)) == (5, 4 * 6 + 2)
