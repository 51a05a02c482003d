"""A checkout in two services, for real servers. The first release can run this file too.

Its bank is a folder. The file `ledger` lists what took effect, and the start of a key says how it goes wrong:

- `doubt`: the charge takes the money and answers Unknown. `doubt-halt` also halts at the invoice.
- `refund`: the refund raises until the file `mended` exists.

Shipping refuses every key that does not end in `ok`.
"""

import asyncio
import sys
from datetime import timedelta
from pathlib import Path

from servicebus import Bus, RetryPolicy
from servicebus.workflows import (
    CancelMode,
    Halted,
    Participant,
    Rejected,
    StepDefinition,
    StepHandler,
    Succeeded,
    Unknown,
    WorkflowDefinition,
)

_PATIENT = timedelta(minutes=10)
_OFTEN = RetryPolicy(attempts=1000, first_delay=timedelta(seconds=1), factor=1)


def _define(name, charge_timeout, **options):
    charge = StepDefinition("charge", "payments", cancel_mode=CancelMode.RESOLVE_ONLY, timeout=charge_timeout)
    reserve, *rest = (StepDefinition(it, "shop", timeout=_PATIENT) for it in ("reserve", "invoice", "ship"))
    return WorkflowDefinition(
        name, 1, [reserve, charge, *rest], resolve_max_attempts=1, compensate_max_attempts=1, **options
    )


PATIENT = _define("patient", _PATIENT)
HASTY = _define("hasty", timedelta(milliseconds=500), history=False)


class _Step(StepHandler):
    def __init__(self, folder):
        self.folder = folder

    def book(self, context):
        with (self.folder / "ledger").open("a") as ledger:
            print(context.key, context.identity.phase, context.identity.step, file=ledger)

    async def execute(self, context):
        if context.identity.step == "invoice" and context.key.startswith("doubt-halt"):
            return Halted("no_tax_number")
        if context.identity.step == "ship" and not context.key.endswith("ok"):
            return Rejected("no_carrier")
        self.book(context)
        return Succeeded()

    async def compensate(self, context):
        self.book(context)
        return Succeeded()


class _Charge(_Step):
    async def execute(self, context):
        self.book(context)
        return (
            Unknown("no_answer")
            if context.key.startswith("doubt")
            else Succeeded({"amount": 5, "coupon": ""})
        )

    async def compensate(self, context):
        if context.key.startswith("refund") and not (self.folder / "mended").exists():
            raise ConnectionError("The refund service answered 503")
        return await super().compensate(context)

    async def resolve(self, context):
        return Unknown("bank_is_silent")


class Checkout:
    def __init__(self, folder, transport, store, **options):
        self.folder = folder = Path(folder)
        (folder / "ledger").touch()
        options |= {"transport": transport, "store": store}
        self.shop, self.payments = (Bus(it, **options) for it in ("shop", "payments"))
        for it in (PATIENT, HASTY):
            self.shop.include(
                it, *(Participant(it, step, _Step(folder)) for step in ("reserve", "invoice", "ship"))
            )
            self.payments.include(Participant(it, "charge", _Charge(folder), retry=_OFTEN))
        self.patient, self.hasty = self.shop.workflow(PATIENT), self.shop.workflow(HASTY)

    def booked(self, key):
        lines = (it.split(maxsplit=1) for it in (self.folder / "ledger").read_text().splitlines())
        return [what for whose, what in lines if whose == key]


async def _serve(name, folder, url):
    """Consume until standard input ends. A line there is a key, to settle as succeeded."""
    checkout = Checkout(folder, url, url)
    async with getattr(checkout, name).consuming():
        print("ready", flush=True)
        while key := (await asyncio.to_thread(sys.stdin.readline)).strip():
            await checkout.patient.settle(key, Succeeded(), actor="old", reason="paid", operation_id="old")


if __name__ == "__main__":
    asyncio.run(_serve(*sys.argv[1:]))
