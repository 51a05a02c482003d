"""Keeps the showcase open: first the faults, then a steady flow of orders."""

import asyncio
import itertools
import random
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from tempfile import TemporaryDirectory
from typing import NoReturn
from urllib.parse import quote

from servicebus.demo.back_office import RETRIED, STALLED, BackOffice
from servicebus.demo.showcase import CURRENCIES, OrderPlaced, Showcase, exchanges

_GOODS = ("kettle", "teapot", "mug", "grinder", "scales", "filter")
_ADDRESSES = ("4 Mill Lane, York", "Storgata 12, Oslo", "8 Rue Verte, Lille", "Am Markt 3, Bremen")
_CAUGHT_IN_THE_OUTAGE = range(42, 54)
_MISSPELLED = 57
_SLOW = 60
_EXCHANGES = {
    "X-1": {},
    "X-2": {"ship": "rejects"},
    "X-3": {"charge": "halts"},
    "X-4": {"ship": "rejects", "charge": "refuses one refund"},
}
_PATIENCE_SECONDS = 120

TOUR = (
    f"Order {_CAUGHT_IN_THE_OUTAGE[0]} got stuck while the carrier was down. Retry it, then its whole group.",
    f'Order {_MISSPELLED} was charged in "EURO". Edit its message to say "EUR".',
    "Exchanges X-3 and X-4 wait for a person. Settle one, and retry the other's compensation.",
    f'Delivery {_SLOW} takes a day. Send it the signal "redirect", or cancel it.',
    f"Return {RETRIED} is being retried. {STALLED} hangs, and shows as stalled within a minute.",
    "A newsletter waits for a limit, and requests for reviews are paused. Resume them, or run a schedule.",
)


@asynccontextmanager
async def open_showcase() -> AsyncIterator[Showcase]:
    """Run a worker in this process, on a temporary SQLite file, and put every fault in place."""
    with TemporaryDirectory(prefix="servicebus-demo-") as folder:
        shop = Showcase(f"sqlite:///{quote(folder)}/demo.db")
        office = BackOffice(shop.bus)
        async with shop.bus.consuming():
            try:
                async with asyncio.timeout(_PATIENCE_SECONDS):
                    await office.cause_trouble()
                    await _cause_faults(shop)
                yield shop
            finally:
                office.closing.set()


async def trade(shop: Showcase) -> NoReturn:
    numbers = itertools.count(100)
    while True:
        await _place(shop, next(numbers), transit_seconds=random.randint(2, 20))
        await asyncio.sleep(random.uniform(0.2, 1.2))


async def _cause_faults(shop: Showcase) -> None:
    shop.carrier.down = True
    for number in _CAUGHT_IN_THE_OUTAGE:
        await _place(shop, number)
    await _place(shop, _MISSPELLED, currency="EURO")
    async with shop.bus.transport.connect() as connection:
        while await connection.depth(shop.bus.error_queue) <= len(_CAUGHT_IN_THE_OUTAGE):
            await asyncio.sleep(0.05)
    shop.carrier.down = False
    await _place(shop, _SLOW, transit_seconds=86_400)
    workflow = shop.bus.workflow(exchanges)
    for key, fates in _EXCHANGES.items():
        await workflow.start(key, fates)
    await asyncio.gather(*map(workflow.wait, _EXCHANGES))


async def _place(shop: Showcase, number: int, *, currency: str = "", transit_seconds: int = 1) -> None:
    chance = random.Random(number)
    order = OrderPlaced(
        order_id=str(number),
        items=chance.sample(_GOODS, chance.randint(1, 2)),
        cents=chance.randrange(900, 20_000, 50),
        currency=currency or chance.choice(CURRENCIES),
        address=chance.choice(_ADDRESSES),
        transit_seconds=transit_seconds,
    )
    await shop.bus.send(order)
