"""A searchable process, and records as earlier code and other programs left them."""

import asyncio
from dataclasses import dataclass, field
from datetime import date, datetime
from decimal import Decimal
from enum import Enum
from uuid import UUID

from servicebus import Bus, Process, ProcessContext, ProcessData
from servicebus.bus import view_of
from servicebus.engine.search import indexes_of
from servicebus.testing.store_contract.documents import record

TYPE = "billing.Account"
FIELDS = ["tenant", "plan", "seats", "trial", "owner", "renews", "price", "coupon", "code"]


class Plan(Enum):
    FREE = "free"
    GOLD = "gold"


@dataclass
class Account(ProcessData):
    tenant: str = ""
    plan: Plan = Plan.FREE
    seats: int = 0
    trial: bool = False
    owner: UUID | None = None
    renews: date | None = None
    price: Decimal = Decimal(0)
    coupon: str | None = "welcome"
    code: int | str | bool = 0
    tags: list[str] = field(default_factory=list)
    rate: float = 0
    seen: datetime | None = None


@dataclass
class Open:
    key: str
    tenant: str
    ends: bool = False


def billing(store, searchable=("tenant",), transport="memory://", **options):
    process = Process("Account", Account, correlate_by="key", searchable=searchable, **options)

    @process.starts_with
    async def opened(message: Open, data: Account, context: ProcessContext) -> None:
        data.tenant = message.tenant
        if message.ends:
            context.mark_complete()

    bus = Bus("billing", transport=transport, store=store)
    bus.include(process)
    return bus, process


def saved(key, kept=None, **fields):
    document = record(key, status="running", **fields)
    document["_saga"] |= kept or {}
    return document


async def insert(store, *documents):
    await asyncio.gather(*(store.insert(TYPE, document) for document in documents))


def indexes(bus):
    return [index for storage in view_of(bus).adapters().storages.values() for index in indexes_of(storage)]


async def build(bus):
    for index in indexes(bus):
        await index.build()


async def built(bus):
    return all([await index.is_built() for index in indexes(bus)])
