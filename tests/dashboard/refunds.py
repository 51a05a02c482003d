"""A bus whose sagas an operator signals, cancels and looks for."""

from dataclasses import dataclass
from datetime import timedelta
from decimal import Decimal

from servicebus import Bus, Process, ProcessContext, ProcessData, TerminalError
from servicebus.dsl import define_saga, define_signal, schedule, send
from servicebus.messages.headers import CORRELATION_KEY
from tests.waiting import eventually


@dataclass
class Asked: ...


@dataclass
class Remind: ...


@dataclass
class Approval:
    amount: Decimal
    remark: str = ""


@dataclass
class Ship:
    key: str
    tracking: str = ""


@dataclass
class Shipment(ProcessData): ...


def approve(saga, approval):
    if approval.amount > 500:
        raise ValueError("only 500 was asked for")
    if approval.amount < 0:
        raise TerminalError("see postgresql://shop:hunter2@db/shop")
    saga.state["approved"] = [*saga.state["approved"], str(approval.amount)]


def refund_saga(name, **options):
    return (
        define_saga(name, **options)
        .state({"approved": []})
        .on(Asked, lambda *_: [schedule(send(Remind(), to="mail"), timedelta(hours=1))])
        .on_signal(define_signal("approve", Approval), approve)
        .build()
    )


refund = refund_saga("Refund")
shipment = Process("Shipment", Shipment, correlate_by="key")


@shipment.starts_with
async def shipped(ship: Ship, data: Shipment, context: ProcessContext) -> None:
    context.link("tracking", ship.tracking)
    context.send(Remind(), to="mail", after=timedelta(hours=1))


@shipment.on_cancel
async def cancelled(reason: str, data: Shipment, context: ProcessContext) -> None:
    if reason == "Late":
        raise RuntimeError("it is on the lorry")


def shop(*sagas, **settings):
    bus = Bus("shop", **{"transport": "memory://", "store": "memory://"} | settings)
    bus.include(*sagas or (refund, shipment))
    return bus


async def ask(bus, key, saga=refund):
    await bus.send(Asked(), headers={CORRELATION_KEY: key})
    await eventually(lambda: bus.find(saga, key))


async def ship(bus, key, tracking=""):
    await bus.send(Ship(key, tracking))
    await eventually(lambda: bus.find(shipment, tracking or key, linked_by="tracking" if tracking else None))
