"""The shop behind `servicebus demo --dashboard`: one saga of each style, and faults for a person to mend."""

from dataclasses import dataclass, field
from datetime import timedelta

from servicebus import Bus, Process, ProcessContext, ProcessData, RetryPolicy
from servicebus.dsl import (
    Context,
    Effect,
    Saga,
    complete,
    define_saga,
    define_signal,
    publish,
    schedule,
    send,
)
from servicebus.workflows import (
    CompensateOutcome,
    Compensation,
    Halted,
    Outcome,
    Participant,
    Rejected,
    StepContext,
    StepDefinition,
    StepHandler,
    Succeeded,
    WorkflowDefinition,
)

ENDPOINT = "shop"
CURRENCIES = ("EUR", "GBP", "NOK")


@dataclass
class OrderPlaced:
    order_id: str
    items: list[str]
    cents: int
    currency: str
    address: str
    transit_seconds: int


@dataclass
class ChargeCard:
    order_id: str
    cents: int
    currency: str


@dataclass
class CardCharged:
    charge_id: str
    cents: int
    currency: str


@dataclass
class ShipParcel:
    order_id: str
    label: str
    address: str
    transit_seconds: int


@dataclass
class ParcelScanned:
    order_id: str


@dataclass
class ParcelDelivered:
    order_id: str


@dataclass
class OrderOverdue:
    pass


@dataclass
class Order(ProcessData):
    stage: str = "new"
    items: list[str] = field(default_factory=list)
    address: str = ""
    transit_seconds: int = 0
    paid: str | None = None
    label: str | None = None


@dataclass
class Payment(ProcessData):
    cents: int = 0


@dataclass
class Parcel:
    label: str = ""
    address: str = ""
    delivered: bool = False


@dataclass
class Redirect:
    address: str


class Carrier:
    """The carrier is an outside system, which can be down."""

    def __init__(self) -> None:
        self.down = False

    async def print_label(self, order_id: str) -> str:
        if self.down:
            raise ConnectionError("The carrier answered 503 Service Unavailable.")
        return f"PKG-{order_id}"


def orders(carrier: Carrier) -> Process[Order]:
    process = Process("Order", Order, correlate_by="order_id")

    @process.starts_with
    async def placed(message: OrderPlaced, order: Order, context: ProcessContext) -> None:
        order.stage, order.items, order.address = "charging", message.items, message.address
        order.transit_seconds = message.transit_seconds
        context.send(ChargeCard(message.order_id, message.cents, message.currency))
        context.request_timeout(OrderOverdue(), after=timedelta(days=2))

    @process.on_reply
    async def paid(message: CardCharged, order: Order, context: ProcessContext) -> None:
        if message.currency not in CURRENCIES:
            raise ValueError(f"The currency {message.currency!r} is not one of {', '.join(CURRENCIES)}.")
        order.label = await carrier.print_label(order.correlation_id)
        order.stage, order.paid = "shipping", f"{message.cents / 100:.2f} {message.currency}"
        context.send(ShipParcel(order.correlation_id, order.label, order.address, order.transit_seconds))

    @process.handles
    async def delivered(message: ParcelDelivered, order: Order, context: ProcessContext) -> None:
        order.stage = "delivered"
        context.mark_complete()

    @process.on_timeout
    async def overdue(message: OrderOverdue, order: Order, context: ProcessContext) -> None:
        order.stage = "overdue"
        context.mark_complete()

    return process


payments = Process("Payment", Payment, correlate_by="order_id")


@payments.starts_with
async def charge(message: ChargeCard, payment: Payment, context: ProcessContext) -> None:
    payment.cents = message.cents
    context.reply(CardCharged(f"ch_{message.order_id}", message.cents, message.currency))
    context.mark_complete()


def shipped(saga: Saga[Parcel], message: ShipParcel, context: Context) -> list[Effect]:
    saga.state.label, saga.state.address = message.label, message.address
    return [schedule(send(ParcelScanned(saga.key)), timedelta(seconds=message.transit_seconds))]


def scanned(saga: Saga[Parcel], message: ParcelScanned, context: Context) -> list[Effect]:
    saga.state.delivered = True
    return [publish(ParcelDelivered(saga.key)), complete()]


def redirected(saga: Saga[Parcel], redirect: Redirect) -> None:
    saga.state.address = redirect.address


deliveries = (
    define_saga("Delivery")
    .state(Parcel())
    .correlate("order_id")
    .timeout(timedelta(days=7))
    .on(ShipParcel, shipped)
    .on(ParcelScanned, scanned, can_start=False)
    .on_signal(define_signal("redirect", Redirect), redirected)
    .build()
)

exchanges = WorkflowDefinition(
    "Exchange",
    version=1,
    steps=[
        StepDefinition("reserve", owner=ENDPOINT),
        StepDefinition("charge", owner=ENDPOINT),
        StepDefinition("ship", owner=ENDPOINT, compensation=Compensation.NON_COMPENSABLE),
    ],
)


class ScriptedStep(StepHandler):
    """This step succeeds, unless the workflow's payload gives it another fate."""

    def __init__(self) -> None:
        self._refusing: set[str] = set()

    async def execute(self, context: StepContext) -> Outcome:
        match context.payload.json(dict[str, str]).get(context.identity.step):
            case "halts":
                return Halted("bank_wants_a_call")
            case "rejects":
                return Rejected("no_carrier")
            case "refuses one refund":
                self._refusing.add(context.key)
        return Succeeded()

    async def compensate(self, context: StepContext) -> CompensateOutcome:
        if context.key in self._refusing:
            self._refusing.remove(context.key)
            return Halted("refund_refused")
        return Succeeded()


class Showcase:
    def __init__(self, url: str) -> None:
        """`url` is both the transport and the store."""
        retry = RetryPolicy(attempts=3, first_delay=timedelta(milliseconds=50))
        self.bus = Bus(ENDPOINT, transport=url, store=url, retry=retry)
        self.carrier = Carrier()
        self.orders = orders(self.carrier)
        steps = (Participant(exchanges, step.name, ScriptedStep()) for step in exchanges.steps)
        self.bus.include(self.orders, payments, deliveries, exchanges, *steps)
