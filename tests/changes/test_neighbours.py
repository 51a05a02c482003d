"""Endpoints that share a saga, have like names or were rolled back keep what is theirs."""

import pytest

from servicebus import Process
from servicebus.bus import view_of
from servicebus.operations.doctor import examine_bus
from servicebus.stores import InMemorySagaStore
from servicebus.testing import Harness, check_deploy
from tests.changes.billing import (
    MONTH,
    Account,
    Nudge,
    Subscribe,
    Tick,
    pure_subscription,
    subscription,
    with_sink,
)
from tests.changes.test_moves import KEPT, account_has, bus_of, endpoint_row, started
from tests.changes.test_retiring import alarms, listed, nudge, retire, running, tool
from tests.field.site import saga
from tests.waiting import eventually

on_sqlite = pytest.mark.parametrize("addresses", ["sqlite"], indirect=True)


def job_of(bus, name):
    return next(it.work for it in view_of(bus).workers[0].jobs if it.name == name)


async def test_a_timeout_waits_for_its_endpoint_though_another_has_the_saga_without_its_handler():
    async with Harness(bus_of("billing", subscription()), store=(store := InMemorySagaStore())) as harness:
        await harness.deliver(Subscribe("ada"))
    other = Process("Subscription", Account, correlate_by="customer", **KEPT)

    @other.starts_with
    async def nudged(message: Nudge, data, context): ...

    @other.on_timeout
    async def tick(message: Tick, data, context): ...

    async with Harness(bus := bus_of("support", other), store=store) as harness:
        await harness.advance(2 * MONTH)
        [gatherer] = job_of(bus, "gathering timers").args
        await gatherer.take_overdue()

        assert list(await store.timeouts._queues()) == ["billing"]


async def test_a_command_waits_for_its_endpoint_though_another_has_the_saga_without_its_sink():
    store = InMemorySagaStore()
    async with Harness(with_sink(bus_of("billing", pure_subscription())), store=store) as harness:
        await harness.deliver(Subscribe("ada"))

    other = with_sink(bus_of("support", pure_subscription(data_type="billing.Pure")), [], "mail")
    async with Harness(other, store=store) as harness:
        await harness.settle()

        assert harness.poisoned == []
        assert "servicebus.commands:billing" in await store.timeouts._queues()


@on_sqlite
@pytest.mark.parametrize(("name", "options"), [("billing.eu", {}), ("subscriptions", KEPT)])
async def test_what_an_endpoint_handles_is_not_sent_on_for_a_name_alone(site, name, options):
    async with running(site, site.bus(subscription(**options), name=name)):
        pass
    bus, heard = site.bus(name="billing"), []

    @bus.handler
    async def subscribed(message: Subscribe, context):
        heard.append(message)

    async with running(site, bus):
        await job_of(bus, "endpoints").__self__._exchange()
        await bus.send(Subscribe("ada"), to="billing")
        await eventually(lambda: heard)

    assert await site.connection.depth(name) == 0


@on_sqlite
async def test_check_does_not_take_a_longer_name_for_a_move(site):
    async with running(site, site.bus(subscription(), name="billing.eu")):
        await site.connection.declare("billing", subscriptions=["Nudge"])

    assert [it.kind for it in (await check_deploy(site.bus(name="billing"))).breaks] == ["subscription"]


@on_sqlite
@pytest.mark.parametrize("why", ["it never had the saga", "it is paused"])
async def test_another_endpoints_backlog_is_no_stall_here(site, why):
    sagas = [subscription()] if why == "it is paused" else []
    async with running(site, site.bus(*sagas, name="billing")) as other:
        if sagas:
            await other.pause(actor="ada")
    await site.connection.send("billing", nudge("waits"))

    async with running(site, site.bus(subscription(**KEPT), name="subscriptions")) as bus:
        former = job_of(bus, "former endpoints").__self__
        await eventually(lambda: former._has_no_consumer("billing"))
        await former._look()

        assert list(former.stalls()) == []


async def rename(site):
    async with site.bus(subscription(), name="billing").consuming() as old:
        await started(site, old, "ada")
        await endpoint_row(old, lambda row: row.gathered)
    async with site.bus(subscription(**KEPT), name="subscriptions").consuming() as new:
        await endpoint_row(new, lambda row: row.took_over_from)


@on_sqlite
@pytest.mark.slow
async def test_timers_come_back_as_soon_as_a_rename_is_rolled_back(site):
    await rename(site)

    async with site.bus(subscription(), name="billing").consuming() as old:
        await endpoint_row(old, lambda row: row.took_over_from == ["subscriptions"])

        assert list(await old.store.timeouts._queues()) == ["billing"]


@on_sqlite
async def test_retire_hands_over_the_timers_of_a_saga_that_another_endpoint_has(site):
    await rename(site)
    assert any("retire subscriptions --into billing" in it for it in await alarms(tool(site)))

    plan = await retire(site, "subscriptions")

    assert (await listed(site))["billing"].timers == 1
    assert any("add --into billing" in it for it in plan.warnings)


@on_sqlite
@pytest.mark.parametrize("after_complete", [False, True])
async def test_check_and_doctor_pass_over_an_erased_saga(site, after_complete):
    process = Process("Subscription", Account, correlate_by="customer")

    @process.starts_with
    async def subscribed(message: Subscribe, data, context):
        context.request_timeout(Tick(), after=MONTH)

    @process.on_timeout
    async def due(message: Tick, data, context): ...

    @process.handles(after_complete=after_complete)
    async def nudged(message: Nudge, data, context): ...

    async with running(site, site.bus(process, name="billing")) as bus:
        await bus.send(Subscribe("ada"))
        await saga(bus, process, "ada")
        await bus.erase(process, "ada")

        assert [it.text for it in await examine_bus(bus) if it.level in ("warning", "error")] == []
        report = await check_deploy(site.bus(process, name="billing"))
        assert (report.breaks, report.warnings, report.sampled) == ([], [], False)


@on_sqlite
async def test_what_was_sent_on_comes_back_when_a_move_is_rolled_back(site):
    async with running(site, site.bus(subscription(**KEPT), name="subscriptions")):
        pass
    async with running(site, site.bus(process := subscription(), name="billing")) as bus:
        await started(site, bus, "ada")
        await site.connection.send("subscriptions", nudge("sent on", SagaForwardedBy='["billing"]'))

        async with site.bus(name="subscriptions").consuming():
            await account_has(bus, process, nudges=1)
