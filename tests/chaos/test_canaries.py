"""The canary check passes workers that serve, and fails those that are late or stalled."""

import math
from contextlib import asynccontextmanager
from random import Random

from tests.chaos import bank
from tests.chaos.canaries import BOUND, FLOCK, LATE
from tests.chaos.customers import EVENTS, Customers
from tests.waiting import eventually


@asynccontextmanager
async def idle_bank(bound):
    async with (
        bank.make_bus(transport="memory://", store="memory://") as bus,
        bus.transport.connect() as link,
    ):
        customers = Customers(bus, Random(1), bound)
        await link.declare("bank", subscriptions=[])
        await link.declare("events", subscriptions=list(EVENTS))
        async with link.consume("events", customers.hear, prefetch=100):
            yield bus, customers.canaries


async def test_canaries_that_are_served_pass():
    async with idle_bank(BOUND) as (bus, canaries), bus.consuming():
        await canaries.release("after nothing")

    assert canaries.check() == {}
    assert 0 < canaries.worst_delays()["after nothing"] < BOUND


async def test_canaries_fail_during_a_stall_and_still_fail_once_it_is_over():
    async with idle_bank(bound=0.05) as (bus, canaries):
        await canaries.release("during a stall")
        assert canaries.check()[LATE][0] == "canary-0, sent during a stall, was never served"

        async with bus.consuming():
            await eventually(lambda: canaries.worst_delays()["during a stall"] < math.inf)

    assert [" took " in text for text in canaries.check()[LATE]] == [True] * FLOCK
