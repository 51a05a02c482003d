"""A hung saga, a dry pool of threads and a stop, on real brokers and threads."""

import asyncio
import threading
from datetime import timedelta

import pytest

from servicebus.pipeline import review
from servicebus.transports import InMemoryTransport
from tests.core.counting import Add, Open, counter
from tests.field.site import open_site, quickly, saga
from tests.waiting import eventually


@pytest.fixture(autouse=True)
def frequent_reviews(monkeypatch):
    monkeypatch.setattr(review, "REVIEW_SECONDS", 0.02)


@pytest.fixture
async def plain_site():
    async with open_site(InMemoryTransport(), "memory://") as site:
        yield site


@pytest.fixture
def release():
    yield (release := threading.Event())
    release.set()


async def test_others_pass_a_hung_saga_and_its_backlog_is_applied_once_it_moves(site):
    mended = asyncio.Event()

    async def hang(message, data, context):
        if message == Add("hung"):
            await mended.wait()

    async with site.bus(process := counter(hook=hang), concurrency=32, retry=quickly(1)) as bus:
        async with bus.consuming():
            await bus.send(Open("hung"))
            await saga(bus, process, "hung")
            await asyncio.gather(*(bus.send(Add("hung")) for _ in range(100)))
            await asyncio.gather(*(bus.send(Open(f"healthy {number}")) for number in range(20)))

            for number in range(20):
                await saga(bus, process, f"healthy {number}")
            mended.set()

            await saga(bus, process, "hung", lambda data: data.count == 100)
        assert await site.counts(100) == list(range(1, 101))
        assert await site.poisoned() == []


async def test_a_def_handler_that_hangs_in_every_thread_holds_up_no_other(plain_site, release):
    bus, opened, added = plain_site.bus(concurrency=32, threads=4, retry=quickly(1)), [], []

    @bus.handler
    def hang(message: Add, context):
        release.wait()
        added.append(message.key)

    @bus.handler
    def note(message: Open, context):
        opened.append(message.key)

    async with bus.consuming():
        for message in [*(Add(str(n)) for n in range(100)), *(Open(str(n)) for n in range(20))]:
            await bus.send(message)

        await eventually(lambda: len(opened) == 20)
        release.set()
        await eventually(lambda: len(added) == 100)

    assert await plain_site.poisoned() == []


async def test_threads_that_outlive_their_timeout_are_bounded(plain_site, release):
    bus, threads = plain_site.bus(threads=4, retry=quickly(1)), set()

    @bus.handler(timeout=timedelta(milliseconds=10))
    def hang(message: Add, context):
        threads.add(threading.current_thread())
        release.wait()

    async with bus._working() as worker:
        for number in range(20):
            await bus.send(Add(str(number)))

        await eventually(lambda: [stall for stall in worker.reviewer.stalls() if stall.kind == "pool"])

        assert 4 <= len(threads) <= 5
        assert len(await plain_site.poisoned()) == len(threads)
        release.set()


async def test_a_stop_finishes_the_running_threads_and_begins_no_other(site, release):
    bus, begun, ended = site.bus(threads=4), [], []

    @bus.handler
    def work(message: Open, context):
        begun.append(message.key)
        release.wait()
        ended.append(message.key)

    async def release_once_the_rest_are_back():
        await eventually(lambda: len(worker.receiver.in_hand) == 4)
        release.set()

    async with bus._working() as worker:
        await asyncio.gather(*(bus.send(Open(str(number))) for number in range(25)))
        await eventually(lambda: len(worker.receiver.in_hand) == 25 and len(begun) == 4)
        releasing = asyncio.create_task(release_once_the_rest_are_back())
    await releasing

    assert sorted(ended) == sorted(begun)
    assert len(begun) == 4
    await site.holds("counting", 21)
    assert not any(it.count("RetryCount") for it in await site.messages("counting"))
