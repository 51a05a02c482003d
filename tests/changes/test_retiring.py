"""`servicebus endpoints list` and `retire`, and what tells an operator to run them."""

import asyncio
import json
import re
import shlex
from contextlib import asynccontextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from servicebus import Bus
from servicebus.bus import view_of
from servicebus.errors import BrokerUnavailableError, QueueNotFoundError, UsageError
from servicebus.formats.endpoints import ENDPOINTS, EndpointState
from servicebus.formats.timers import outbox_queue, write_payload
from servicebus.formats.waiting import WaitingList
from servicebus.messages.envelope import Envelope
from servicebus.messages.outgoing import Outgoing
from servicebus.operations.doctor import examine_bus
from servicebus.operations.endpoints import list_endpoints, opened
from servicebus.operations.poison_entries import Selection
from servicebus.operations.poison_queue import PoisonQueue
from servicebus.operations.retiring import Retirement
from servicebus.operations.views import NotFoundError
from servicebus.pipeline.shared_store import SharedRow
from servicebus.pipeline.waiting import MustWait, WaitingLists
from servicebus.ports.clock import SystemClock
from servicebus.ports.store import TimeoutRecord
from tests.changes.billing import Charge, Charged, Nudge, Subscribe, subscription
from tests.cli.conftest import cli  # noqa: F401
from tests.waiting import eventually

real = pytest.mark.parametrize(
    "addresses", ["sqlite", "postgresql", "rabbitmq+mongodb", "redis+postgresql"], indirect=True
)
on_sqlite = pytest.mark.parametrize("addresses", ["sqlite"], indirect=True)
KEPT = {"data_type": "billing.Subscription"}


@pytest.fixture(autouse=True)
def quick_rounds(monkeypatch):
    for name in ("former.FORWARD_SECONDS", "former.LOOK_SECONDS", "assembly.ROUND_SECONDS"):
        monkeypatch.setattr(f"servicebus.endpoint.{name}", 0.1)
    monkeypatch.setattr("servicebus.endpoint.watchdog.STALLED_AFTER", 0.2)


def unread_queues(bus):
    """With so short a limit, a job whose round is slow shows as a stall too."""
    health = view_of(bus).workers[0].watchdog.health
    return [it["detail"] for it in health.data["stalls"] if it["kind"] == "queue"] if health else []


def nudge(id, **headers):
    return Envelope(b'{"Customer":"ada"}', {"TypeName": "Nudge", "MessageId": id, **headers})


def system_of(bus):
    return opened(bus.transport, None, bus)


def tool(site):
    return site.bus(name="tool")


async def retire(site, name, into=None):
    async with system_of(tool(site)) as system:
        plan = await (retirement := Retirement(system, name, into, "errors")).plan()
        await retirement.carry_out()
    return plan


async def listed(site):
    async with system_of(tool(site)) as system:
        return {it.name: it for it in await list_endpoints(system, ()) if it.name != "events"}


async def alarms(bus):
    found = await examine_bus(bus)
    return [f"{it.text} {it.advice}" for it in found if it.subject == "Endpoints" and it.level != "note"]


@asynccontextmanager
async def running(site, bus):
    async with bus.consuming(), system_of(tool(site)) as system:
        row = SharedRow(system.shared, ENDPOINTS, bus.name, EndpointState)

        async def announced():
            return (await row.read()).changed_at

        await eventually(announced)
        yield bus


async def reaches(bus, process, **fields):
    async def reached():
        account = await bus.find(process, "ada")
        return account and all(getattr(account, name) == value for name, value in fields.items())

    await eventually(reached)


async def add_outbox_row(site, endpoint, age=timedelta(0)):
    sent = Outgoing(
        id="o", type="Nudge", body='{"Customer":"ada"}', source=endpoint, created_at=1, to=endpoint
    )
    due_at = datetime.now(UTC).replace(microsecond=0) - age
    async with system_of(tool(site)) as system:
        await system.shared.timers.schedule(
            TimeoutRecord("o", outbox_queue(endpoint), due_at, write_payload(sent))
        )


async def leave_billing_behind(site):
    """It has a saga with a timer and an open request, and a message in each place where one can be."""
    await site.connection.declare("payments")
    async with running(site, site.bus(process := subscription(), name="billing")) as old:
        await old.send(Subscribe("ada"), to="billing")
        await reaches(old, process)
        await site.holds("payments", 1)

        async def has_its_timer():
            return (await listed(site))["billing"].timers

        await eventually(has_its_timer)
        assert await alarms(old) == []
        with pytest.raises(UsageError, match="still has a consumer"):
            await retire(site, "billing")

    async def stopped():
        return (await listed(site))["billing"].consumers == 0

    await eventually(stopped)
    await site.connection.publish("Nudge", nudge("published", MessageType="Publish"))
    await site.connection.send("billing.Suspects", nudge("suspect"))
    await site.connection.send("errors", nudge("parked", FailedQueue="billing"))
    await add_outbox_row(site, "billing")
    async with system_of(tool(site)) as system:
        lists = WaitingLists(system.shared, "billing", SystemClock())
        await lists.put(MustWait(WaitingList("type", "Nudge")), nudge("held"))


@real
@pytest.mark.slow
async def test_doctor_finds_an_abandoned_endpoint_and_retire_ends_it_even_after_a_crash(site, monkeypatch):
    await leave_billing_behind(site)
    it = (await listed(site))["billing"]
    assert (it.waiting, it.timers, it.outbox, it.held) == (2, 1, 1, 1)
    assert it.subscriptions == ["Nudge", "Subscribe"]
    queue, timers = await alarms(tool(site))
    assert "Nothing reads the queue 'billing', which has 2 waiting" in queue
    assert "timeouts: 1" in timers
    assert "`servicebus endpoints retire billing`" in timers
    async with site.bus(subscription(), name="billing") as old:
        await old.pause(actor="ada")
    assert await alarms(tool(site)) == []

    async def crash(*_):
        raise BrokerUnavailableError("Killed.")

    with monkeypatch.context() as patch:
        patch.setattr(Retirement, "_dispose_of", crash)
        with pytest.raises(BrokerUnavailableError):
            await retire(site, "billing")
    plan = await retire(site, "billing")

    assert (plan.open_sagas, plan.parked) == ({"billing.Subscription": 1}, 1)
    assert plan.pauses == ["endpoint 'billing'"]
    assert (await listed(site), await alarms(tool(site))) == ({}, [])
    for queue in ("billing", "billing.Suspects", "servicebus.delay.v2.to.billing"):
        with pytest.raises(QueueNotFoundError):
            await site.connection.depth(queue)
    with pytest.raises(NotFoundError, match="Nothing is left"):
        await retire(site, "billing")
    async with site.bus(process := subscription(**KEPT), name="reader") as reader:
        assert await reader.find(process, "ada")


@real
@pytest.mark.slow
async def test_a_rename_stalls_aloud_until_it_is_retired_and_then_loses_nothing(site):
    await leave_billing_behind(site)
    with pytest.raises(NotFoundError, match="No worker of 'subscriptions'"):
        await retire(site, "billing", "subscriptions")
    process, payments = subscription(**KEPT), site.bus(name="payments")

    @payments.handler
    async def charge(message: Charge, context):
        context.reply(Charged())

    routed = site.bus(name="web", routes={Nudge: "billing"})
    outbox = not site.store.startswith("mongodb")  # There it needs a replica set.
    async with running(site, site.bus(process, name="subscriptions", outbox=outbox)) as new:
        [advice] = await eventually(lambda: unread_queues(new))
        assert "`servicebus endpoints retire billing --into subscriptions`" in advice
        await site.connection.send("billing", nudge("delayed"), delay=timedelta(seconds=1))

        assert (await retire(site, "billing", "subscriptions")).open_sagas == {}
        await retire(site, "billing", "subscriptions")
        await reaches(new, process, nudges=4 + outbox)
        await eventually(lambda: not unread_queues(new))

        async with payments.consuming():
            await reaches(new, process, receipts=1)
        await PoisonQueue(site.connection, "errors").retry(Selection())
        await reaches(new, process, nudges=5 + outbox)
        found = await listed(site)
        assert (found["billing"].forwards_to, found["billing"].timers) == ("subscriptions", 0)
        assert (found["subscriptions"].timers, found["subscriptions"].outbox) == (1, 1 - outbox)
        assert await alarms(new) == []

        async def route_is_fine():
            return any("which forwards to 'subscriptions'" in it.text for it in await examine_bus(routed))

        await eventually(route_is_fine)

    await site.connection.publish("Nudge", nudge("later", MessageType="Publish"))
    assert await site.connection.depth("billing") == 0
    await site.connection.send("errors", nudge("parked again", FailedQueue="billing"))
    await retire(site, "billing")
    assert [it.queue for it in await site.poisoned(1)] == ["subscriptions"]
    assert "billing" not in await listed(site)


@on_sqlite
async def test_an_endpoint_that_is_started_again_keeps_its_messages(site):
    await leave_billing_behind(site)
    async with running(site, site.bus(subscription(**KEPT), name="subscriptions")) as new:
        await retire(site, "billing", "subscriptions")
        async with running(site, site.bus(subscription(), name="billing")):
            pass
        await site.connection.send("billing", nudge("after the rollback"))

        await eventually(lambda: unread_queues(new))
        assert await site.connection.depth("billing") == 1


@on_sqlite
async def test_a_sender_and_an_audit_queue_raise_no_alarm_but_an_overdue_outbox_does(site):
    await site.connection.declare("audit", error_queue="audit")
    async with site.bus(name="web", outbox=True) as web, web.store:
        await web.send(Nudge("ada"), to="audit")
        await web.send(Nudge("ada"), to="errors")
    await add_outbox_row(site, "web")
    assert await alarms(web) == []

    async with system_of(web) as system:
        await system.shared.timers.delete("o")
    await add_outbox_row(site, "web", age=timedelta(hours=1))
    [alarm] = await alarms(web)
    assert "timers of 'web' (outbox rows: 1)" in alarm


@on_sqlite
async def test_the_recipe_runs_as_written(site, cli, monkeypatch):  # noqa: F811
    await leave_billing_behind(site)
    await site.connection.declare("newsletter", subscriptions=["Nudge"])
    async with running(site, site.bus(subscription(**KEPT), name="subscriptions")):
        pass
    bus = Bus("subscriptions", transport=site.transport, store=site.store)
    monkeypatch.setattr("servicebus.cli.target.load_bus", lambda *_, **__: bus)
    pages = "".join(it.read_text() for it in (Path(__file__).parents[2] / "docs").glob("changing*.md"))
    recipe = pages.partition("## Retire an endpoint")[2].partition("\n## ")[0]
    listing, plain, into, end = (
        shlex.split(it) for it in re.findall(r"^servicebus (.*)", recipe, re.MULTILINE)
    )

    def run(*arguments, stdin="y\n"):
        return asyncio.to_thread(cli, *arguments, stdin=stdin)

    declined = await run(*end, "--json", stdin="n\n")
    assert (declined.returncode, json.loads(declined.stdout)["retired"]) == (1, False)
    assert "add --into subscriptions" in declined.stderr
    assert re.search(r"billing +0 +2 +0 .* Nudge, Subscribe", (await run(*listing)).stdout)
    assert "the subscription to Nudge" in (await run(*plain)).stdout
    assert "  2 queued messages" in (await run(*into)).stdout
    assert "forwards to subscriptions" in (await run(*listing)).stdout
    assert (await run(*end, "--yes", stdin="")).returncode == 0
    assert [it["name"] for it in json.loads((await run(*listing, "--json")).stdout)["endpoints"]] == [
        "events",
        "subscriptions",
    ]
    for refused in (
        ["errors"],
        ["subscriptions.Suspects"],
        [" "],
        ["subscriptions", "--into", "subscriptions"],
    ):
        assert (await run("endpoints", "retire", *refused, "--yes", "--bus", "a:b")).returncode == 2


@on_sqlite
async def test_timers_go_to_the_named_bus_that_includes_their_saga_though_it_has_never_run(site):
    await site.connection.declare("payments")
    async with site.bus(subscription(), name="billing").consuming() as old, old.store as store:
        await old.send(Subscribe("ada"))
        await eventually(store.timeouts._queues)

    new = site.bus(subscription(**KEPT), name="subscriptions")
    async with system_of(new) as system:
        await Retirement(system, "billing", None, "errors").carry_out()

    async with new.store as store:
        assert list(await store.timeouts._queues()) == ["subscriptions"]
