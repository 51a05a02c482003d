import asyncio
from types import SimpleNamespace

from servicebus import BrokerUnavailableError
from servicebus.messages.envelope import Envelope
from servicebus.pipeline.incoming import Handled
from servicebus.pipeline.suspects import PARKED_AT, Suspects


def received(headers, *, redelivered):
    envelope = Envelope(b"{}", {"TypeName": "Ping", "MessageId": "m", **headers})
    delivery = SimpleNamespace(redelivered=redelivered, held=True)
    return SimpleNamespace(envelope=envelope, delivery=delivery, suspect=False)


async def test_a_redelivery_that_runs_uncounted_and_hangs_holds_up_no_counted_copy():
    hanging = asyncio.Event()

    async def requeue(*_):
        raise BrokerUnavailableError("The confirm was lost.")

    async def hang(_):
        hanging.set()
        await asyncio.Event().wait()

    async def handle(_):
        return "handled"

    suspects = Suspects("orders", SimpleNamespace(requeue=requeue), 16)
    stuck = asyncio.ensure_future(suspects.admit(hang, received({}, redelivered=True)))
    await hanging.wait()
    try:
        copy = received({"InterruptionCount": 1}, redelivered=False)
        assert await asyncio.wait_for(suspects.admit(handle, copy), 5) == "handled"
    finally:
        stuck.cancel()


async def test_a_redelivery_that_the_broker_has_taken_back_is_neither_copied_nor_parked():
    async def refuse(*_):
        raise AssertionError("It is no longer this worker's.")

    suspects = Suspects("orders", SimpleNamespace(requeue=refuse), 16)
    for count in (0, PARKED_AT - 1):
        message = received({"InterruptionCount": count}, redelivered=True)
        message.delivery.held, message.suspect = False, count > 0
        assert await suspects.admit(refuse, message) == Handled(taken_back=True)
