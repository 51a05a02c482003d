"""The README's order and its payments service, with ways for each to go wrong."""

from dataclasses import dataclass, field
from datetime import timedelta

from servicebus import Bus, Process, ProcessData, RetryPolicy

QUARTER = timedelta(minutes=15)


@dataclass
class OrderPlaced:
    order_id: str
    cents: int


@dataclass
class ChargeCard:
    cents: int


@dataclass
class CardCharged:
    receipt: int = 0


@dataclass
class PaymentOverdue: ...


@dataclass
class Ship:
    parcel: str


@dataclass
class Shipped: ...


@dataclass
class Shop:
    """`errors` has what each handler raises, by its name, until a test takes it out."""

    to: str = "payments"
    ships: bool = False
    reply: object = field(default_factory=CardCharged)
    errors: dict = field(default_factory=dict)
    options: dict = field(default_factory=dict)
    limit: object = None
    history: bool = True
    patience: timedelta = QUARTER

    def __post_init__(self):
        self.order = order = Process("Order", ProcessData, correlate_by="order_id", history=self.history)
        parcel = Process("Parcel", ProcessData, correlate_by="parcel")
        options = {"retry": RetryPolicy(attempts=3, first_delay=timedelta(minutes=1))} | self.options
        self.buses = self.orders, self.payments, self.shipping = [
            Bus(name, **options) for name in ("orders", "payments", "shipping")
        ]

        @order.starts_with
        async def placed(message: OrderPlaced, data, context):
            context.send(ChargeCard(message.cents), to=self.to)
            context.request_timeout(PaymentOverdue(), after=self.patience)

        @order.on_reply
        async def paid(message: CardCharged, data, context):
            self._fail("paid")
            if self.ships:
                context.send(Ship(f"P-{data.correlation_id}"), to="shipping")
            else:
                context.mark_complete()

        @order.on_timeout
        async def overdue(message: PaymentOverdue, data, context):
            self._fail("overdue")
            context.mark_complete()

        @self.payments.handler(limit=self.limit)
        async def charge(message: ChargeCard, context):
            self._fail("charge")
            if self.reply is not None:
                context.reply(self.reply)

        @order.on_reply
        async def shipped(message: Shipped, data, context): ...

        @parcel.starts_with
        async def ship(message: Ship, data, context):
            context.reply(Shipped())

        self.orders.include(order)
        self.shipping.include(parcel)

    def _fail(self, handler):
        if handler in self.errors:
            raise self.errors[handler]
