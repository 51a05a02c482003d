"""Work that never ends fails a run, even if the money adds up."""

from random import Random

from tests.chaos import bank
from tests.chaos.books import STALLED, check
from tests.chaos.customers import Customers
from tests.chaos.run import settle


async def test_a_message_that_nobody_takes_is_stalled_until_somebody_does():
    async with (
        bank.make_bus(transport="memory://", store="memory://") as bus,
        bus.transport.connect() as link,
    ):
        customers = Customers(bus, Random(1))
        for queue in ("bank", "bank.Suspects", "reviews"):
            await link.declare(queue, subscriptions=[])
        await bus.send(bank.Review(answered=True), to="reviews")

        await settle(bus, link, customers, seconds=0)
        assert check(customers.books) == {STALLED: ["1 messages in reviews"]}

        async with link.consume("reviews", lambda delivery: delivery.ack(), prefetch=1):
            await settle(bus, link, customers)
        assert check(customers.books) == {}
