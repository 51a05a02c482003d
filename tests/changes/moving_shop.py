"""A shop with sagas of every style, which `tests.changes.journey` moves between stores."""

from dataclasses import dataclass, field
from datetime import timedelta

from servicebus import Aggregator, Bus, Process, ProcessData
from servicebus.dsl import complete, define_saga, schedule, send
from servicebus.workflows import Participant, StepDefinition, StepHandler, Succeeded, WorkflowDefinition

HOUR = timedelta(hours=1)


@dataclass
class Placed:
    order_id: str


@dataclass
class ItemAdded:
    order_id: str


@dataclass
class Paid:
    payment_id: str


@dataclass
class Overdue: ...


@dataclass
class Booked:
    trip_id: str


@dataclass
class Departed: ...


@dataclass
class Reading:
    sensor: str
    value: int


@dataclass
class Credited:
    account: str


@dataclass
class Noted:
    text: str


@dataclass
class Order(ProcessData):
    items: int = 0


@dataclass
class Trip:
    stops: list[str] = field(default_factory=list)


order = Process("Order", Order, correlate_by="order_id")


@order.starts_with
async def placed(message: Placed, data, context):
    if message.order_id.endswith("0"):
        context.link("payment_id", f"pay-{message.order_id}")
    context.request_timeout(Overdue(), after=HOUR)


@order.handles
async def added(message: ItemAdded, data, context):
    data.items += 1


@order.handles(linked_by="payment_id")
async def paid(message: Paid, data, context):
    context.send(Noted(f"paid {data.correlation_id} {data.items}"), to="notes")
    context.mark_complete()


@order.on_timeout
async def overdue(message: Overdue, data, context):
    context.send(Noted(f"overdue {data.correlation_id} {data.items}"), to="notes")
    context.mark_complete()


def booked(saga, message, context):
    saga.state.stops.append(f"Zürich\0{message.trip_id}")
    return [schedule(Departed(), HOUR)]


def departed(saga, message, context):
    return [send(Noted(f"departed {saga.state.stops}"), to="notes"), complete()]


trip = (
    define_saga("trip").state(Trip()).correlate("trip_id").on(Booked, booked).on(Departed, departed).build()
)
readings = Aggregator("Readings", Reading, size=2, correlate_by="sensor")


@readings.handler
async def summed(batch, context):
    context.send(Noted(f"sum {batch[0].sensor} {sum(it.value for it in batch)}"), to="notes")


checkout = WorkflowDefinition(
    "checkout", 1, [StepDefinition("reserve", "shop"), StepDefinition("pack", "warehouse", timeout=HOUR)]
)


class Step(StepHandler):
    async def execute(self, context):
        return Succeeded()

    async def compensate(self, context):
        context.send(Noted(f"released {context.identity.business_key}"), to="notes")
        return Succeeded()


def make_shop(**options):
    shop = Bus("shop", **options)
    shop.include(order, trip, readings, checkout, Participant(checkout, "reserve", Step()))

    @shop.handler(transactional=True)
    async def credited(message: Credited, context):
        context.send(Noted(f"credited {message.account}"), to="notes")

    return shop


def make_warehouse():
    """It is down until the end, so each checkout's second step times out, and its first is undone."""
    warehouse = Bus("warehouse")
    warehouse.include(Participant(checkout, "pack", Step()))
    return warehouse


bus = make_shop()
