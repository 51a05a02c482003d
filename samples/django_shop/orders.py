"""The saga and its bus. Workers run this module, and the web process imports it."""

from dataclasses import dataclass
from datetime import timedelta

from samples.django_shop.settings import DATABASE_URL
from servicebus import Bus, Process, ProcessContext, ProcessData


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


@order.starts_with
async def placed(message: OrderPlaced, data: OrderData, context: ProcessContext) -> None:
    data.cents = message.cents
    context.request_timeout(PaymentOverdue(), after=timedelta(minutes=15))


@order.on_timeout
async def overdue(message: PaymentOverdue, data: OrderData, context: ProcessContext) -> None:
    data.status = "cancelled"
    context.mark_complete()


# The queues, the sagas and the outbox are all in the application's database.
bus = Bus("django_shop", transport=DATABASE_URL, store=DATABASE_URL, outbox=True)
bus.include(order)
