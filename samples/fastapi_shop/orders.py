"""The saga and its bus. Workers run this module, and the web process imports it."""

import os
from dataclasses import dataclass
from datetime import timedelta

from samples.fastapi_shop.tables import Invoice
from servicebus import Bus, Process, ProcessContext, ProcessData
from servicebus.contrib.sqlalchemy import session_of

DATABASE_URL = os.environ.get("DATABASE_URL", "sqlite:///fastapi_shop.db")


@dataclass
class OrderPlaced:
    order_id: str
    cents: int


@dataclass
class PaymentOverdue:
    pass


@dataclass
class OrderData(ProcessData):
    cents: int = 0
    status: str = "awaiting payment"


order = Process("Order", OrderData, correlate_by="order_id")


@order.starts_with(transactional=True)
async def placed(message: OrderPlaced, data: OrderData, context: ProcessContext) -> None:
    data.cents = message.cents
    # The invoice commits with the saga, so a message that comes twice makes only one.
    session_of(context).add(Invoice(order_id=message.order_id, cents=message.cents))
    context.request_timeout(PaymentOverdue(), after=timedelta(minutes=15))


@order.on_timeout
async def overdue(message: PaymentOverdue, data: OrderData, context: ProcessContext) -> None:
    data.status = "cancelled"
    context.mark_complete()


# The queues, the sagas and the outbox are all in the application's database.
bus = Bus("fastapi_shop", transport=DATABASE_URL, store=DATABASE_URL, outbox=True)
bus.include(order)
