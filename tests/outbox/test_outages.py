"""Rows that are committed while a real broker is down."""

import asyncio
from datetime import timedelta

import pytest

from servicebus import Bus
from servicebus.formats.timers import outbox_queue
from servicebus.ports.clock import SystemClock
from servicebus.telemetry import metrics
from tests.outbox.callers import Placed, waiting
from tests.outbox.shop import shop
from tests.outbox.test_transactions import kinds, placing
from tests.servers.rabbitmq import rabbitmq_or_skip
from tests.waiting import eventually


class Ahead(SystemClock):
    by = timedelta(0)

    def now(self):
        return super().now() + self.by


@pytest.fixture
def broker(request):
    if request.param == "redis":
        yield request.getfixturevalue("redis_server")
    else:
        with rabbitmq_or_skip(management=False) as node:
            yield node


@pytest.mark.parametrize(
    ("kind", "broker"),
    [("psycopg", "rabbitmq"), ("psycopg", "redis"), ("psycopg-pgbouncer", "redis")],
    indirect=True,
)
async def test_nothing_is_lost_or_parked_while_the_broker_is_dead(kind, url, broker):
    clock, ids = Ahead(), [f"{number:03}" for number in range(700)]
    bus, got = shop(url, broker.url, clock=clock)

    async def script(app):
        async with app.transaction():
            for id in ids:
                await app.send(id)

    async def all_have_left():
        # A slow restart outlasts the relay's patience, and its rows then wait for the end of their lease.
        clock.by += timedelta(seconds=1)
        return not await asyncio.to_thread(waiting, url)

    async with bus.consuming():
        await asyncio.to_thread(broker.kill)
        await kind.run(bus, url, script)
        await eventually(lambda: bus._workers[0].session.outages.ongoing, within=60)
        assert (len(waiting(url)), got, bus.ready) == (700, [], False)

        await asyncio.to_thread(broker.start)
        await eventually(all_have_left, within=90)
        await eventually(lambda: len(set(got)) == 700 and bus.ready)

    assert sorted(got) == ids
    async with bus.transport.connect() as wire:
        assert await wire.depth("errors") == 0


@kinds("sqlite3", "psycopg", "pymongo")
async def test_every_worker_sees_the_size_and_age_of_a_backlog_that_another_has_leased(kind, url):
    clock, line = Ahead(), outbox_queue("shop")
    bus = Bus("shop", transport="memory://", outbox=url, routes={Placed: "shop"}, clock=clock)

    async def backlog():
        gauges = {(gauge, labels): it for gauge, labels, (it,) in await telemetry.read_gauges()}
        return gauges[metrics.UNSENT, (line,)], gauges[metrics.UNSENT_AGE, (line,)] // 3600

    async with bus._working(jobs=False) as worker:
        telemetry, rows = worker.session.telemetry, worker.session.adapters.outbox.timeouts
        assert await backlog() == (0, 0)
        for id in "AB":
            await kind.run(bus, url, placing(id))
        clock.by = timedelta(hours=2)
        assert len(await rows.claim_due(line, clock.now(), 10, timedelta(hours=1))) == 2

        assert await backlog() == (2, 2)
