"""Limits and pauses over several workers, on the real stores and brokers."""

import asyncio

import pytest

from servicebus import Limit
from servicebus.formats.waiting import WaitingList, limit_type
from servicebus.operations.doctor import examine_bus
from servicebus.pipeline.shared_store import SharedStore
from tests.field.site import consuming, quickly
from tests.limits.provider import Call, Other, Provider, send_all
from tests.waiting import eventually


def workers(site, provider, count=2, **options):
    return [provider.on(site.bus(name="billing", retry=quickly(3)), **options) for _ in range(count)]


async def test_two_workers_share_a_concurrency_and_lose_nothing(site):
    provider = Provider()
    provider.gate = asyncio.Event()
    buses = workers(site, provider, limit=Limit("provider", concurrency=3))
    async with consuming(*buses):
        await send_all(buses[0], [*map(Call, range(30)), Other()])
        await eventually(lambda: provider.running == 3 and provider.others)
        await site.drained("billing")

        provider.gate.set()
        await eventually(lambda: len(provider.done) == 30)

    assert (sorted(provider.done), provider.most_running) == ([*range(30)], 3)


async def test_two_workers_never_start_a_run_before_its_time(store_site):
    provider = Provider()
    buses = workers(store_site, provider, limit=Limit("provider", rate=50))
    async with consuming(*buses):
        began = buses[0]._wiring.clock.now()
        await send_all(buses[0], map(Call, range(60)))
        await eventually(lambda: len(provider.done) == 60)

    early = [n for n, second in enumerate(sorted(provider.seconds(began))) if second < n / 50 - 0.005]
    assert (early, sorted(provider.done)) == ([], [*range(60)])


async def test_a_trip_holds_in_both_workers_and_a_probe_ends_it(store_site):
    provider = Provider()
    provider.down = True
    first, second = workers(store_site, provider, limit=Limit("provider", trip_after=1, concurrency=1))

    async def tripped():
        return "limitTripped" in await second.health()

    async with consuming(first, second):
        await send_all(first, map(Call, range(20)))
        await eventually(tripped)
        held = [it.text for it in await examine_bus(second) if it.check == "held"]
        assert ["limit 'provider' tripped" in text for text in held] == [True]
        async with first.store as store:
            assert await store.count_by_status(limit_type("provider")) == {"tripped": 1}

        provider.down = False
        await eventually(lambda: len(provider.done) == 20)

    assert {attempt for *_, attempt in provider.calls} == {1}


@pytest.mark.parametrize("target", [{"handler": "call"}, {}], ids=["a handler", "the endpoint"])
async def test_another_process_pauses_and_resumes_a_running_worker(site, target, monkeypatch):
    monkeypatch.setattr("servicebus.endpoint.holds._READ_SECONDS", 0.1)
    provider = Provider()
    provider.gate = asyncio.Event()
    worker, operator = workers(site, provider)

    async def paused():
        return "paused" in await worker.health() and (target or not worker._workers[0]._intake._consumers)

    async def all_wait():
        if not target:
            return await site.connection.depth("billing") == 20
        counts = {
            it.values[0] for it in worker._registry.tally.counts() if it.metric.name == "servicebus.held"
        }
        return counts == {20}

    async with worker.consuming(), operator:
        await operator.send(Call(-1))
        await eventually(lambda: provider.running)
        await operator.pause(**target, actor="on-call")
        await eventually(paused)
        provider.gate.set()
        await send_all(operator, map(Call, range(20)))
        await eventually(all_wait)
        await eventually(lambda: provider.done)
        assert (provider.done, worker.ready) == ([-1], True)

        await operator.resume(**target, actor="on-call")
        await eventually(lambda: len(provider.done) == 21)

    assert sorted(provider.done) == [*range(-1, 20)]
    async with operator.store as store:
        queue = WaitingList("handler", "call").queue("billing")
        assert await SharedStore.of(store).forecast.next_due(queue) is None
