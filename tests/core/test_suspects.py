"""Messages that come back after a crash."""

import asyncio
from dataclasses import dataclass
from datetime import timedelta

import pytest

from servicebus import BrokerUnavailableError
from servicebus.messages import headers as h
from servicebus.pipeline import suspects
from servicebus.pipeline.sender import Sender
from servicebus.stores import InMemorySagaStore
from servicebus.transports import InMemoryTransport
from tests.core.counting import Open, counter
from tests.field.site import ClockAhead, open_site, saga
from tests.waiting import eventually


@pytest.fixture
async def site():
    async with open_site(InMemoryTransport(), "memory://") as site:
        for queue in ("counting", "counting.Suspects"):
            await site.connection.declare(queue)
        yield site


@pytest.mark.parametrize("interruptions", [0, 1])
async def test_a_copy_that_overtakes_its_confirm_does_not_run_while_the_original_is_held(
    site, monkeypatch, interruptions
):
    requeue, steps = Sender.requeue, []
    bus = site.bus()

    async def confirm_late(*arguments):
        await requeue(*arguments)
        await eventually(lambda: site.transport.next_due() is None)
        await bus.send(Open("bystander"))
        await eventually(lambda: "bystander" in steps)
        steps.append("confirmed")

    @bus.handler
    async def note(message: Open, context):
        steps.append(message.key)

    await site.send_raw("Open", b'{"Key": "copy"}', {h.INTERRUPTION_COUNT: interruptions})
    taken = []
    async with site.transport.connect() as dying, dying.consume("counting", taken.append, prefetch=1):
        await eventually(lambda: taken)
    monkeypatch.setattr(Sender, "requeue", confirm_late)

    async with bus.consuming():
        await eventually(lambda: len(steps) == 3)

    assert steps == ["bystander", "confirmed", "copy"]


@pytest.mark.parametrize(
    ("interruptions", "order"), [(3, ["newcomer", "suspect"]), (4, ["suspect", "newcomer"])]
)
async def test_a_slow_suspect_has_the_worker_to_itself_once_it_has_been_blamed(
    site, monkeypatch, interruptions, order
):
    monkeypatch.setattr(suspects, "_SHORT_ISOLATION", 0)
    bus, finished = site.bus(), []

    @bus.handler
    async def note(message: Open, context):
        if message.key == "suspect":
            await bus.send(Open("newcomer"), immediate=True)
            for _ in range(100):
                await asyncio.sleep(0)
        finished.append(message.key)

    headers = {h.INTERRUPTION_COUNT: interruptions}
    await site.send_raw("Open", b'{"Key": "suspect"}', headers, to="counting.Suspects")
    async with bus.consuming():
        await eventually(lambda: len(finished) == 2)

    assert finished == order


@dataclass
class Overdue: ...


async def test_an_interrupted_timeout_is_kept_if_its_lease_ends_while_the_broker_is_down(site, monkeypatch):
    clock, store, requeue = ClockAhead(timedelta()), InMemorySagaStore(), Sender.requeue

    async def set_timeout(message, data, context):
        context.request_timeout(Overdue(), after=timedelta(hours=1))

    async def outlast_the_lease(*_):
        monkeypatch.setattr(Sender, "requeue", requeue)
        clock.by += timedelta(minutes=1)
        raise BrokerUnavailableError("It did not confirm.")

    tally = counter(hook=set_timeout)

    @tally.on_timeout
    async def overdue(message: Overdue, data, context):
        data.seen.append("Overdue")

    bus = site.bus(tally, store=store, clock=clock)
    async with bus.consuming():
        await bus.send(Open("a"))
        await eventually(lambda: store.timeouts.next_due("counting"))
    clock.by = timedelta(hours=2)
    assert await store.timeouts.claim_due(
        "counting", clock.now(), 1, timedelta(seconds=30)
    )  # Its worker dies.
    clock.by += timedelta(minutes=1)
    monkeypatch.setattr(Sender, "requeue", outlast_the_lease)

    async with bus.consuming():
        assert (await saga(bus, tally, "a", lambda data: len(data.seen) > 1)).seen == ["Open", "Overdue"]
    assert Sender.requeue is requeue
