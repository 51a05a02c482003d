"""A saga of each style that charges by a timer, and asks another service for a receipt."""

from dataclasses import dataclass
from datetime import timedelta

from servicebus import Process, ProcessData
from servicebus.dsl import Receipt, define_saga, define_worker, schedule, send, worker_job

MONTH = timedelta(days=30)


@dataclass
class Subscribe:
    customer: str


@dataclass
class Nudge:
    customer: str


@dataclass
class Renew:
    customer: str = ""


@dataclass
class Tick: ...


@dataclass
class Charge:
    customer: str


@dataclass
class Charged: ...


@dataclass
class Account(ProcessData):
    charges: int = 0
    ticks: int = 0
    receipts: int = 0
    nudges: int = 0


def subscription(*, recurring=False, **options):
    process = Process("Subscription", Account, correlate_by="customer", **options)

    @process.starts_with
    async def subscribed(message: Subscribe, data, context):
        context.request_timeout(Renew(), after=MONTH)
        if recurring:
            context.request_timeout(Tick(), every=MONTH)
        context.send(Charge(message.customer), to="payments")

    @process.on_timeout
    async def renew(message: Renew, data, context):
        data.charges += 1
        context.request_timeout(Renew(), after=MONTH)

    @process.on_timeout
    async def tick(message: Tick, data, context):
        data.ticks += 1

    @process.on_reply
    async def charged(message: Charged, data, context):
        data.receipts += 1

    @process.handles
    async def nudged(message: Nudge, data, context):
        data.nudges += 1

    return process


@dataclass
class Count:
    charges: int = 0


INVOICE = define_worker("invoice", Charge)


def pure_subscription(**options):
    def subscribed(saga, message, context):
        return [
            schedule(send(Renew(saga.key)), MONTH),
            worker_job(INVOICE, Charge(saga.key), destination="jobs"),
        ]

    def renew(saga, message, context):
        saga.state.charges += 1
        return [schedule(send(Renew(saga.key)), MONTH)]

    builder = define_saga("Pure", **options).state(Count()).correlate("customer").durable_worker_commands()
    return builder.on(Subscribe, subscribed).on(Renew, renew).build()


def with_sink(bus, taken=None, name="jobs"):
    """With no list to put commands in, the sink is down."""

    async def sink(command):
        if taken is None:
            raise ConnectionError
        taken.append(command.correlation_key)
        return Receipt(
            kind=command.kind, worker=command.worker, run_id="1", accepted_at=bus._wiring.clock.now()
        )

    bus.command_sink(name, sink)
    return bus
