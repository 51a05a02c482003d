"""A timeout that Node had queued changes only the open instance that Node began."""

from dataclasses import dataclass

import pytest

from servicebus import Bus, Process, ProcessData, message
from servicebus.messages.envelope import Envelope
from servicebus.testing import Harness
from tests.compat.recordings import MESSAGES

HEADERS = {name: it["value"] for name, it in MESSAGES["saga_timeout"]["headers"].items()}


@dataclass
class Start:
    correlation_id: str
    complete: bool = False


@message("Shop.Messages.PaymentTimeout")
@dataclass
class Overdue:
    reason: str


async def after_timeout(starts, body=b'{"CorrelationId":"k","Reason":"unpaid"}'):
    order, bus, fired = Process("Order", ProcessData), Bus("orders"), []

    @order.starts_with
    async def start(message: Start, data, context):
        if message.complete:
            context.mark_complete()

    @order.on_timeout
    async def overdue(message: Overdue, data, context):
        fired.append((data.correlation_id, message.reason))

    bus.include(order)
    async with Harness(bus, raise_errors=False) as harness, bus._adapters().transport.connect() as wire:
        for complete in starts:
            await harness.deliver(Start("k", complete))
        await wire.send("orders", Envelope(body, HEADERS))
        await harness.settle()
        assert harness._transport.next_due() is None
        return fired, [it.reason for it in harness.poisoned]


async def test_its_class_needs_no_key():
    assert await after_timeout([False]) == ([("k", "unpaid")], [])


@pytest.mark.parametrize("starts", [[], [True], [True, False]], ids=["gone", "completed", "key reused"])
async def test_one_that_outlived_its_saga_is_dropped(starts):
    assert await after_timeout(starts) == ([], [])


async def test_one_without_a_key_is_parked():
    fired, [reason] = await after_timeout([False], b'{"Reason":"unpaid"}')

    assert fired == []
    assert "correlation_id" in reason
