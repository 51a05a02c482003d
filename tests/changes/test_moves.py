"""Renaming an endpoint, and moving a saga to another."""

import sqlite3
from contextlib import AsyncExitStack, closing
from datetime import timedelta

import pytest

from servicebus import Aggregator, Bus, ConfigurationError, Process, RetryPolicy
from servicebus.dsl import define_saga
from servicebus.endpoint.predecessors import read_endpoints
from servicebus.formats.endpoints import ENDPOINTS, EndpointState, IncludedSaga
from servicebus.pipeline.shared_store import SharedRow, SharedStore
from servicebus.stores import InMemorySagaStore, SqliteSagaStore, store_from_url
from servicebus.testing import Harness
from tests.changes.billing import (
    MONTH,
    Charge,
    Charged,
    Nudge,
    Subscribe,
    pure_subscription,
    subscription,
    with_sink,
)
from tests.field.site import ClockAhead
from tests.release import dumps, program
from tests.release.test_stored import STORED, THEN
from tests.waiting import eventually

YEAR = timedelta(days=365)
KEPT = {"data_type": "billing.Subscription"}
shared = pytest.mark.parametrize("addresses", ["sqlite", "postgresql", "rabbitmq+mongodb"], indirect=True)


def bus_of(name, *sagas):
    (bus := Bus(name)).include(*sagas)
    return bus


@pytest.mark.parametrize("name", ["billing", "subscriptions"])
async def test_a_year_has_twelve_charges_whatever_the_endpoint_is_called_by_then(store, name):
    store = store_from_url(store) if isinstance(store, str) else store
    old = with_sink(bus_of("billing", subscription(recurring=True), pure_subscription()))
    async with Harness(old, store=store) as harness:
        await harness.deliver(Subscribe("ada"))

    process, pure = subscription(**KEPT), pure_subscription(data_type="billing.Pure")
    async with Harness(with_sink(bus_of(name, process, pure), taken := []), store=store) as harness:
        await harness.advance(YEAR)

        account = await harness.find(process, "ada")
        assert (account.charges, account.ticks, (await harness.find(pure, "ada")).charges) == (12, 12, 12)
        assert (taken, harness.poisoned) == (["ada"], [])
        assert not any("billing" in queue for queue in await store.timeouts._queues()) or name == "billing"


async def test_other_sagas_keep_their_timers_and_so_does_one_that_lacks_the_handler_here():
    store = InMemorySagaStore()
    async with Harness(
        bus_of("billing", subscription(data_type="billing.Subscription2")), store=store
    ) as harness:
        await harness.deliver(Subscribe("ada"))

    for saga in (subscription(**KEPT), pure_subscription(data_type="billing.Subscription2")):
        async with Harness(with_sink(bus_of("other", saga)), store=store) as harness:
            await harness.settle()

        assert list(await store.timeouts._queues()) == ["billing"]


@pytest.mark.parametrize("kind", [dumps.Sqlite, dumps.Postgres, dumps.Mongo])
async def test_the_timers_that_the_first_release_stored_follow_too(kind, request):
    url = {dumps.Sqlite: "sqlite_url", dumps.Postgres: "postgres_url", dumps.Mongo: "mongo_url"}[kind]
    server = kind(request.getfixturevalue(url))
    server.load((min(STORED.iterdir()) / server.suffix).read_text(encoding="utf-8"))
    order = Process("Order", program.Order, data_type="shop.Order")
    order.starts_with(program.placed, correlate_by="order_id")
    order.on_timeout(program.overdue)
    builder = define_saga("trip", data_type="shop.trip").state(program.Trip()).correlate("trip_id")
    builder = builder.durable_worker_commands().on(program.Booked, program.booked)
    trip = builder.on(program.Departed, program.departed).build()
    readings, batches = Aggregator("Readings", program.Reading, size=3, data_type="shop.Readings"), []

    @readings.handler
    async def summed(messages, context):
        batches.append(len(messages))

    bus = with_sink(bus_of("store", order, trip, readings), taken := [], "printer")
    async with Harness(bus, store=store_from_url(server.url), start=THEN) as harness:
        await harness.advance(timedelta(hours=2))
        await harness.deliver(program.Reading(4))

        assert program.Noted("overdue late") in harness.sent
        assert ((await bus.instance(trip, "t")).result, taken, batches) == (["Zürich"], ["t"], [3])


async def started(site, bus, customer):
    await site.connection.declare("payments")
    await bus.send(Subscribe(customer))
    [request] = await eventually(lambda: requests_of(site, customer))
    async with bus.store as store:
        await eventually(store.timeouts._queues)
    return request


async def requests_of(site, customer):
    return [it for it in await site.messages("payments") if customer.encode() in it.body]


async def account_has(bus, process, customer="ada", **wanted):
    async def holds():
        account = await bus.find(process, customer)
        return {name: getattr(account, name) for name in wanted} == wanted

    await eventually(holds)


async def endpoint_row(bus, holds):
    async def read():
        state = (await read_endpoints(SharedStore.of(bus.store))).get(bus.name)
        return state and holds(state) and state

    return await eventually(read)


@shared
async def test_a_timer_that_the_old_workers_wrote_during_the_deploy_follows_once_they_stop(site):
    clock = ClockAhead(timedelta(0))
    new = site.bus(process := subscription(**KEPT), name="subscriptions", clock=clock)
    async with new.consuming():
        await endpoint_row(new, lambda row: row.gathered)
        async with site.bus(subscription(), name="billing").consuming() as old:
            await started(site, old, "ada")

        clock.by = MONTH + timedelta(minutes=1)

        await account_has(new, process, charges=1)
        await endpoint_row(new, lambda row: row.took_over_from == ["billing"])
    assert await site.poisoned() == []


@shared
async def test_what_comes_to_the_old_service_for_a_moved_saga_is_sent_on(site):
    async with site.bus(subscription(), name="billing").consuming() as before:
        request = await started(site, before, "ada")
    old, heard = site.bus(name="billing"), []
    new = site.bus(process := subscription(**KEPT), name="subscriptions")
    for bus in (old, new):

        @bus.handler
        async def note(message: Charged, context, name=bus.name):
            heard.append(name)

    async with new.consuming(), AsyncExitStack() as stack:
        # In the recipe's order. This bus would park a message sooner than it would read the rows again.
        await endpoint_row(new, lambda row: row.sagas)
        await stack.enter_async_context(old.consuming())
        await endpoint_row(old, lambda row: not row.sagas)
        await old.send(Nudge("ada"), to="billing")
        await account_has(new, process, nudges=1)
        await site.send_raw(
            "Charged", b"{}", {"ResponseMessageId": request.text("RequestMessageId")}, to="billing"
        )
        # The old subscription is still there, so this comes by both ways.
        await old.publish(Nudge("ada"))
        await old.send(Nudge("ada"), to="billing")

        await account_has(new, process, receipts=1, nudges=3)
        await eventually(lambda: heard)
        await site.drained("billing")
    assert (heard, await site.poisoned()) == (["billing"], [])
    async with new:
        assert (await new.find(process, "ada")).nudges == 3


@pytest.mark.parametrize("addresses", ["sqlite"], indirect=True)
async def test_a_retry_for_the_old_services_own_handler_is_not_dropped_by_a_worker_that_lacks_it(site):
    async with site.bus(subscription(), name="billing").consuming() as before:
        request = await started(site, before, "ada")
    new = site.bus(process := subscription(**KEPT), name="subscriptions")
    old, without = (site.bus(name="billing", retry=RetryPolicy(attempts=1)) for _ in range(2))

    @old.handler
    async def note(message: Charged, context):
        raise ValueError("The ledger is away.")

    async with new.consuming():
        await endpoint_row(new, lambda row: row.sagas)
        async with old.consuming():
            await endpoint_row(old, lambda row: not row.sagas)
            reply = {"ResponseMessageId": request.text("RequestMessageId")}
            await site.send_raw("Charged", b"{}", reply, to="billing")
            [parked] = await site.poisoned(1)
        async with without.consuming():
            await eventually(lambda: without._workers[0].jobs[1].work.__self__._forwarder._homes)
            await site.connection.send("billing", parked.revived())
            assert (await site.poisoned(2))[1].error_type.endswith("UnhandledMessageError")
        await account_has(new, process, receipts=1)


@pytest.mark.parametrize("addresses", ["sqlite"], indirect=True)
async def test_a_timeout_that_the_old_service_claims_is_sent_on_and_the_rest_then_follow(site):
    stays, clock = subscription(data_type="billing.Other"), ClockAhead(timedelta(0))
    new = site.bus(process := subscription(**KEPT), name="subscriptions")
    async with new.consuming():
        await endpoint_row(new, lambda row: row.gathered)
        async with site.bus(subscription(recurring=True), name="billing").consuming() as before:
            await started(site, before, "ada")

        async with site.bus(stays, name="billing", clock=clock).consuming():
            clock.by = MONTH + timedelta(minutes=1)
            await account_has(new, process, charges=1, ticks=1)

            async def all_have_followed():
                return list(await new.store.timeouts._queues()) == ["subscriptions"]

            await eventually(all_have_followed)


@pytest.mark.parametrize("addresses", ["sqlite"], indirect=True)
async def test_a_message_that_each_endpoint_takes_for_the_others_is_parked_and_does_not_go_round(site):
    buses = [site.bus(name=name, retry=RetryPolicy(attempts=1)) for name in ("a", "b")]
    async with buses[0].consuming() as a, buses[1].consuming() as b:
        for bus in buses:
            await endpoint_row(bus, bool)
        for bus, other in ((a, b), (b, a)):
            # Each reads the other's row while a deploy, which was then rolled back, had the saga there.
            row = SharedRow(SharedStore.of(a.store), ENDPOINTS, other.name, EndpointState)
            await row.change(lambda it: it.sagas.update({"x.Saga": IncludedSaga("Saga", [])}))
            await (moves := bus._workers[0].jobs[1].work.__self__)._exchange()
            assert moves._forwarder._homes
            await row.change(lambda it: it.sagas.clear())
        for bus in buses:
            bus._workers[0].jobs[1].work.__self__._rest = 10**6

        await site.send_raw("Charged", b"{}", {"ResponseMessageId": "saga:1-1:x.Saga:ada"}, to="a")

        [parked] = await site.poisoned(1)
    assert (parked.queue, parked.envelope.headers["SagaForwardedBy"]) == ("b", '["a","b","a"]')


async def test_a_transactional_handler_keeps_its_marks_through_a_rename(tmp_path):
    def ledger(name, **options):
        @(bus := Bus(name)).handler(transactional=True, **options)
        async def post(message: Charge, context):
            context.transaction.execute("INSERT INTO entries VALUES (?)", (message.customer,))

        return bus

    with closing(sqlite3.connect(path := tmp_path / "ledger.db")) as db:
        db.execute("CREATE TABLE entries (name TEXT)")
        for bus in (ledger("books"), ledger("ledger", data_type="books.post")):
            async with Harness(bus, store=SqliteSagaStore(path)) as harness:
                await harness.deliver(Charge("ada"), message_id="once")

        assert db.execute("SELECT * FROM entries").fetchall() == [("ada",)]

    async def forgetful(message: Charge, context): ...

    with pytest.raises(ConfigurationError, match="stores nothing"):
        Bus("ledger").handler(forgetful, data_type="books.post")
