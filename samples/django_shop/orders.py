"""The saga and its bus. Workers run this module, and the web process imports it."""

from dataclasses import dataclass
from datetime import timedelta

from samples.django_shop.models import Order
from servicebus import Bus, ConsumeContext, Process, ProcessContext, ProcessData
from servicebus.contrib.django import DjangoDatabase


@dataclass
class OrderPlaced:
    order_id: str
    cents: int


@dataclass
class PaymentOverdue:
    pass


@dataclass
class OrderCancelled:
    order_id: str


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
    context.publish(OrderCancelled(data.correlation_id))
    context.mark_complete()


# The queues, the sagas and the outbox are all in the application's database.
bus = Bus("django_shop", transport=DjangoDatabase(), outbox=True)
bus.include(order)


@bus.handler(transactional=True)
def record_cancellation(message: OrderCancelled, context: ConsumeContext) -> None:
    Order.objects.filter(id=message.order_id).update(cancelled=True)
