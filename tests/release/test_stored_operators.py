"""What operators left unfinished under the second release opens in every later one, and runs to its end.

That is settlements of workflows, their gates' objections, and retries of parked messages. They are records
and messages like any others, so SQLite stands for every stack. `stored/2/operators/` is never edited.
"""

import os
from contextlib import aclosing
from dataclasses import dataclass
from datetime import timedelta
from traceback import format_exception_only
from types import SimpleNamespace

import pytest

from servicebus import TerminalError
from servicebus.operations.connections import Connections
from servicebus.operations.parked import PoisonQueues
from servicebus.operations.poison_queue import PoisonQueue, Selection
from servicebus.operations.recording import Recorder
from servicebus.pipeline import poison
from servicebus.workflows import Rejected, Succeeded
from tests.field.site import consuming
from tests.release import dumps
from tests.release.test_stored import STORED, THEN, ClockFrom
from tests.waiting import eventually
from tests.workflows.checkout import Checkout
from tests.workflows.mending import ended, in_doubt, stopped, until
from tests.workflows.rig import by

NEW_FORMS = ("Workflow.Objection", "operator.settled", "servicebus:deliveries:retries")


@dataclass
class Receipt: ...


@pytest.fixture
def server(tmp_path):
    return dumps.Sqlite(f"sqlite:///{tmp_path}/bus.db")


def program(server, folder, *, at):
    checkout = Checkout(folder, server.url, server.url, clock=ClockFrom(at))

    @checkout.shop.handler(name="print_receipt")
    async def print_receipt(message: Receipt, context):
        raise TerminalError("Out of paper.")

    return checkout


async def leave_work_unfinished(checkout):
    shop, payments = checkout.shop, checkout.payments
    async with shop, payments, shop.transport.connect() as link, aclosing(Connections([shop])) as tools:
        async with shop.consuming():
            async with payments.consuming():
                for key in ("doubt-told", "doubt-untold"):
                    await in_doubt(checkout.patient, key)
                await checkout.patient.settle("doubt-told", Succeeded(), **by())
                await ended(checkout.patient, "doubt-told", "compensated")
            await in_doubt(checkout.hasty, "queued")
            await checkout.hasty.settle("queued", Rejected(), **by())
            await until(checkout.hasty, "queued", lambda it: it.status == "compensated")
            await shop.send(Receipt(), to="shop")
            await eventually(lambda: link.depth("errors"))

        async def has_answered_all_three():
            return await link.depth("shop") == 3

        async with payments.consuming():
            await eventually(has_answered_all_three)
        await checkout.patient.settle("doubt-untold", Succeeded(), **by())
        await PoisonQueue(link, "errors").retry(Selection(), recorder=(recorder := Recorder(tools, "ops")))
        await recorder.end()


async def run_to_the_end(server, folder):
    (folder := folder / "later").mkdir()
    checkout = program(server, folder, at=THEN + timedelta(minutes=5))
    async with consuming(checkout.shop, checkout.payments), aclosing(Connections([checkout.shop])) as tools:
        await ended(checkout.patient, "doubt-told", "compensated")
        await ended(checkout.patient, "doubt-untold", "compensated")
        await stopped(checkout.hasty, "queued", "effect_after_settlement")
        assert checkout.booked("doubt-told") == checkout.booked("queued") == []
        assert checkout.booked("doubt-untold") == [
            *("execute invoice", "compensate invoice", "compensate charge", "compensate reserve")
        ]

        async def is_parked_again():
            [retry] = (await queues.retries()).retries
            return retry.user == "ops" and "is parked again" in retry.messages[0].summary

        queues = PoisonQueues(tools)
        try:
            await eventually(is_parked_again)
        finally:
            await queues.close()


@pytest.mark.parametrize("format", sorted(it.parent.name for it in STORED.glob("*/operators")))
async def test_what_a_release_stored_runs_to_the_end(server, tmp_path, format):
    server.load((STORED / format / "operators" / server.suffix).read_text(encoding="utf-8"))

    await run_to_the_end(server, tmp_path)


@pytest.mark.slow
async def test_what_is_stored_today_does_too(server, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        # A traceback would put this machine's paths in the record.
        patch.setattr(poison, "traceback", SimpleNamespace(format_exception=format_exception_only))
        await leave_work_unfinished(program(server, tmp_path, at=THEN))
    dump = server.dump()
    assert [it for it in NEW_FORMS if it not in dump and it.encode().hex().upper() not in dump] == []
    if name := os.environ.get("RECORD_FORMAT"):
        (STORED / name / "operators").mkdir(parents=True)
        (STORED / name / "operators" / server.suffix).write_text(dump + "\n", encoding="utf-8")

    await run_to_the_end(server, tmp_path)
