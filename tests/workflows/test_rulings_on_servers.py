"""Settlements and closes on real brokers and stores, and beside workers of the first release."""

import asyncio
import os
import subprocess
import sys
from contextlib import aclosing, asynccontextmanager
from pathlib import Path

import pytest

from servicebus.operations.connections import Connections
from servicebus.operations.workflows import Workflow
from servicebus.workflows import Rejected, Succeeded, WorkflowError
from tests.waiting import eventually
from tests.workflows import checkout as program
from tests.workflows.checkout import Checkout
from tests.workflows.mending import WITHIN, ended, in_doubt, stopped, until, with_a_failing_refund
from tests.workflows.rig import by

pytestmark = pytest.mark.slow

UNDONE = ["compensate invoice", "compensate charge", "compensate reserve"]


@pytest.fixture(params=["rabbitmq-quorum-postgres", "rabbitmq-mongo", "redis-postgres", "sqlite"])
def stack(request, tmp_path):
    """The checkout, and a function that restarts its broker or does nothing."""
    get, name = request.getfixturevalue, request.param
    transport = store = f"sqlite:///{tmp_path}/bus.db"
    restarts = []
    if name.startswith("rabbitmq"):
        transport = get("amqp_url") + "?queue_type=quorum&delivery_limit=lifted" * ("quorum" in name)
        restarts = [get("rabbitmq").restart] * ("quorum" in name)
    elif name.startswith("redis"):
        transport, restarts = get("redis_url"), [get("redis_server").kill, get("redis_server").start]
    if name != "sqlite":
        store = get(f"{name.rpartition('-')[2]}_url")
    return Checkout(tmp_path, transport, store), lambda: [it() for it in restarts]


async def a_settled_charge_is_refunded(checkout):
    await in_doubt(flow := checkout.patient, "doubt")

    await flow.settle("doubt", Succeeded(), **by())

    await ended(flow, "doubt", "compensated")
    assert checkout.booked("doubt")[3:] == UNDONE


async def a_stale_settlement_is_refused(checkout):
    seen = await in_doubt(flow := checkout.patient, key := "doubt-halt-ok")
    aim = {"step": seen.current_step, "revision": seen.revision}
    await flow.settle(key, Succeeded(), **by(), **aim)
    await stopped(flow, key, "step_halted")

    with pytest.raises(WorkflowError, match="at step invoice, and this action is for 'charge'"):
        await flow.settle(key, Succeeded(), **by(), **aim)

    it = await flow.get(key)
    assert [it.step_of(each) for each in it.actions] == ["charge"]
    assert checkout.booked(key) == ["execute reserve", "execute charge"]


async def a_close_stops_a_failing_refund(checkout):
    await with_a_failing_refund(flow := checkout.hasty, "refund")
    async with aclosing(Connections([checkout.shop])) as connections:

        async def failing():
            return (await Workflow(checkout.shop, "hasty").show("refund", connections)).failing

        [command] = await eventually(failing)
    assert (command.step, command.delivery.reason) == ("charge", "The refund service answered 503")

    await flow.close("refund", **by(reason="refunded by hand"))
    await ended(flow, "refund", "manually_closed")
    (checkout.folder / "mended").touch()

    it = await until(flow, "refund", lambda it: all(each.outcome for each in it.attempts))
    assert (it.status, checkout.booked("refund")[3:]) == ("manually_closed", ["compensate invoice"])


async def rejected_while_payments_is_down(flow):
    await in_doubt(flow, "queued")
    await flow.settle("queued", Rejected(), **by())
    await until(flow, "queued", lambda it: it.status == "compensated")


async def the_late_charge_is_undone(checkout):
    await checkout.hasty.retry_compensation("queued", **by())
    await ended(checkout.hasty, "queued", "compensated")
    assert checkout.booked("queued")[1:] == ["compensate reserve", "execute charge", "compensate charge"]


async def test_an_operators_word_reaches_the_gates(stack):
    checkout, restart_broker = stack
    async with checkout.shop.consuming():
        async with checkout.payments.consuming():
            scenarios = (
                a_settled_charge_is_refunded,
                a_stale_settlement_is_refused,
                a_close_stops_a_failing_refund,
            )
            await asyncio.gather(*(it(checkout) for it in scenarios))

        await rejected_while_payments_is_down(checkout.hasty)
        await asyncio.to_thread(restart_broker)

        async with checkout.payments.consuming():
            await stopped(checkout.hasty, "queued", "effect_after_settlement")
            await the_late_charge_is_undone(checkout)


@pytest.fixture
async def beside(tmp_path, first_release):
    """The checkout, and a way to run one of its services on the first release."""
    url = f"sqlite:///{tmp_path}/bus.db"
    (tmp_path / "program.py").write_text(Path(program.__file__).read_text())

    @asynccontextmanager
    async def released(name):
        command, env = (
            [sys.executable, "program.py", name, ".", url],
            os.environ | {"PYTHONPATH": str(first_release)},
        )
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        worker = await asyncio.create_subprocess_exec(*command, cwd=tmp_path, env=env, **pipes)
        try:
            await asyncio.wait_for(worker.stdout.readuntil(b"ready\n"), WITHIN)
            yield worker
        finally:
            await asyncio.wait_for(worker.communicate(b"\n"), WITHIN)

    async with (checkout := Checkout(tmp_path, url, url)).payments.consuming():
        return checkout, released  # Its queue now exists.


async def test_a_settlement_that_the_first_release_could_not_undo_is_undone_after_the_upgrade(beside):
    checkout, released = beside
    async with checkout.shop, released("shop") as shop, released("payments"):
        await in_doubt(flow := checkout.patient, "doubt")
        shop.stdin.write(b"doubt\n")
        await stopped(flow, "doubt", "compensation_halted")
        shown = await Workflow(checkout.shop, "patient").show("doubt")
        assert (shown.actions[0]["step"], "no handler ran" in shown.why_stopped) == ("charge", True)

    async with checkout.shop.consuming(), checkout.payments.consuming():
        await flow.retry_compensation("doubt", **by())
        await ended(flow, "doubt", "compensated")
    assert checkout.booked("doubt")[3:] == UNDONE


async def test_an_owner_of_the_first_release_takes_a_notice_and_its_late_charge_is_undone(beside):
    checkout, released = beside
    async with checkout.shop.consuming():
        await rejected_while_payments_is_down(checkout.hasty)
        async with released("payments"):
            await stopped(checkout.hasty, "queued", "effect_after_settlement")
            await the_late_charge_is_undone(checkout)


async def test_an_orchestrator_of_the_first_release_leaves_an_objection_for_an_upgraded_one(beside):
    checkout, released = beside
    async with checkout.shop, released("shop"):
        await rejected_while_payments_is_down(flow := checkout.hasty)
        async with checkout.payments.consuming():
            # It files the charge's own result, unless the fence came during the call.
            await eventually(lambda: "execute charge" in checkout.booked("queued"))
            await until(flow, "queued", lambda it: it.attempts_at("charge", "resolve")[0].outcome)
            assert (await flow.get("queued")).status == "compensated"

    async with checkout.shop.consuming(), checkout.payments.consuming():
        await stopped(flow, "queued", "effect_after_settlement")
        await the_late_charge_is_undone(checkout)


async def test_a_charge_by_hand_that_an_owner_of_the_first_release_repeats_calls_a_person(beside):
    checkout, released = beside
    async with checkout.shop.consuming():
        await in_doubt(flow := checkout.hasty, "ok")
        await flow.settle("ok", Succeeded(), **by())
        await until(flow, "ok", lambda it: it.status == "completed")
        async with released("payments"):
            await stopped(flow, "ok", "repeat_after_settlement")
            booked = checkout.booked("ok")
            await flow.settle("ok", Succeeded(), **by())
            await ended(flow, "ok", "completed")
    assert checkout.booked("ok") == booked
