"""A message that was only postponed is never parked for want of room in its queue."""

import asyncio
from datetime import timedelta
from types import SimpleNamespace

from servicebus import MessageRefusedError, Postpone
from servicebus.messages.envelope import Envelope
from servicebus.pipeline.sender import Sender
from servicebus.transports import InMemoryTransport
from tests.core.counting import Open
from tests.field.site import open_site


async def test_it_is_left_to_come_again_if_its_lease_ends_while_the_queue_is_full(monkeypatch):
    acks, envelope = [], Envelope(b'{"Key": "a"}', {"TypeName": "Open", "MessageId": "m-1"})
    delivery = SimpleNamespace(
        envelope=envelope, redelivered=False, published=False, held=True, ack=lambda: acks.append(True)
    )

    async def refuse(*_):
        delivery.held = False
        raise MessageRefusedError("The queue is full.")

    monkeypatch.setattr(Sender, "requeue", refuse)
    async with open_site(InMemoryTransport(), "memory://") as site:
        bus = site.bus()

        @bus.handler
        async def wait(message: Open, context):
            raise Postpone(timedelta(seconds=1))

        async with bus.consuming():
            await asyncio.wait([bus._workers[0].receiver.receive(delivery)])
            assert bus.ready
        assert (acks, await site.poisoned()) == ([], [])
