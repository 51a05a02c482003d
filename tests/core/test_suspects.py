"""Messages that come back after a crash."""

import asyncio

import pytest

from servicebus.messages import headers as h
from servicebus.pipeline import suspects
from servicebus.pipeline.sender import Sender
from servicebus.transports import InMemoryTransport
from tests.core.counting import Open
from tests.field.site import open_site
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
