import subprocess
import sys
from dataclasses import dataclass, make_dataclass
from datetime import timedelta
from pathlib import Path
from typing import Generic, TypeVar

import pytest

from servicebus import Bus, ConfigurationError, Process, ProcessData, ProcessHandler, RetryPolicy, message
from servicebus.testing import Harness
from tests.core.counting import Add, Close, FourMethodStore, Open, Tally, bus_with, counter

M = TypeVar("M")


@dataclass
class Other(ProcessData):
    pass


class Forgotten(ProcessData):
    total: int = 0


class Recording(ProcessHandler[Tally, M], Generic[M]):
    async def handle(self, message, data, context):
        data.seen.append(f"{type(message).__name__} {context.is_new}")


class OnOpen(Recording[Open]):
    def correlate(self, message):
        return message.key.upper()


async def on_open(message: Open, data: Tally, context): ...
async def for_other(message: Open, data: Other, context): ...
async def unannotated(message, data, context): ...
async def plain(message: Open, context): ...


def tally(**options):
    return Process("Tally", Tally, **{"correlate_by": "key"} | options)


def namesake_handler():
    async def namesake(message: make_dataclass("Open", []), context): ...

    return namesake


def twice(register, handler):
    register(handler)
    register(handler)


async def test_a_subclass_names_its_message_in_its_bases_and_may_work_out_the_key():
    process = Process("Tally", Tally)
    process.starts_with(OnOpen())
    async with Harness(bus_with(process)) as harness:
        await harness.deliver(Open("a"))
        await harness.deliver(Open("A"))

        assert await harness.find(process, "A") == Tally(0, ["Open True", "Open False"], correlation_id="A")


async def test_a_union_or_a_quoted_annotation_registers_each_type():
    process = tally()

    @process.starts_with
    async def either(message: "Open | Close", data: "Tally", context: "NotImported"):  # noqa: F821
        data.count += 1

    async with Harness(bus_with(process)) as harness:
        await harness.deliver(Open("a"))
        await harness.deliver(Close("a"))

        assert (await harness.find(process, "a")).count == 2


async def test_a_wire_name_lets_another_class_stand_for_the_type():
    @message("Add")
    @dataclass
    class Moved:
        key: int

    process = counter()
    async with Harness(bus_with(process)) as harness:
        await harness.deliver(Open("42"))
        await harness.deliver(Moved(42))

        assert (await harness.find(process, 42)).count == 1


@pytest.mark.parametrize(
    ("mistake", "text"),
    [
        (lambda: tally(correlate_by="kye").starts_with(on_open), "no such field. Did you mean 'key'"),
        (lambda: Process("Tally", Tally).starts_with(on_open), "'correlation_id'.*correlate_by"),
        (lambda: tally().starts_with(OnOpen), r"Pass OnOpen\(\)"),
        (lambda: tally().starts_with(unannotated), "Annotate its message"),
        (lambda: tally().starts_with(plain), r"takes \(message, data, context\)"),
        (lambda: tally().starts_with(for_other), "written for Other"),
        (lambda: tally().starts_with(on_open, on_missing="discard"), "no option on_missing"),
        (lambda: tally().handles(on_open, retry=3), "RetryPolicy"),
        (lambda: tally().handles(on_open, timeout=3), "timedelta"),
        (lambda: twice(tally().handles, on_open), "both handle Open"),
        (lambda: tally(on_missing="ignore"), '"retry", "discard" or "poison"'),
        (lambda: tally(upgrade=dict), "never run"),
        (lambda: Process("Tally", dict), "subclass of ProcessData"),
        (lambda: Process("Tally", Forgotten), "@dataclass"),
        (lambda: bus_with(tally(), transport="memory://").check(), "Nothing starts Tally"),
        (lambda: bus_with(counter(), counter()), "already has a saga"),
        (lambda: bus_with(counter()).handler(namesake_handler()), "both called Open on the wire"),
        (lambda: twice(Bus("b").handler, plain), "pass name="),
        (lambda: Bus("b").handler(on_open), r"takes \(message, context\)"),
        (
            lambda: bus_with(counter(add_options={"after_complete": True}), store=FourMethodStore()).check(),
            "deleted as soon as it completes",
        ),
        (lambda: Bus(""), "name"),
        (lambda: Bus("errors"), "own poison queue"),
        (lambda: Bus("b", routes={Add: ""}), "route of"),
        (lambda: Bus("b", transport="kafka://u:secret@localhost"), "kafka"),
        (lambda: Bus("b", store=object()), "find_by_correlation_id"),
        (lambda: Bus("b", concurrency=0), "concurrency"),
        (lambda: RetryPolicy(first_delay=1), "timedelta"),
        (lambda: bus_with(counter(), transport="amqp://127.0.0.1").check(), "network broker and no store"),
        (
            lambda: bus_with(counter(keep_completed=timedelta(1)), store=FourMethodStore()).check(),
            "cannot find expired",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_registration_fails_by_start_up(mistake, text, monkeypatch):
    monkeypatch.delenv("SERVICEBUS_STORE", raising=False)
    with pytest.raises(ConfigurationError, match=text) as raised:
        mistake()

    assert "secret" not in str(raised.value)


TYPED = """
from dataclasses import dataclass
from servicebus import Bus, ConsumeContext, Process, ProcessContext, ProcessData, ProcessHandler
from servicebus import Failed, Gathered
from servicebus.dsl import Context, Effect, Saga, complete, define_query, define_saga, define_signal

@dataclass
class Placed:
    correlation_id: str

@dataclass
class Order(ProcessData): ...

@dataclass
class Trip(ProcessData): ...

class ForOrder(ProcessHandler[Order, Placed]):
    async def handle(self, message: Placed, data: Order, context: ProcessContext) -> None: ...

async def for_order(message: Placed, data: Order, context: ProcessContext) -> None: ...
def plain(message: Placed, context: ConsumeContext) -> None: ...

order, trip, bus = Process("Order", Order), Process("Trip", Trip), Bus("b")
order.starts_with(ForOrder())
order.handles(after_complete=True)(for_order)
bus.handler(plain)
trip.starts_with(ForOrder())  # wrong
trip.handles(for_order)  # wrong
trip.handles(after_complete=True)(for_order)  # wrong
order.handles(for_order, on_missing="ignore")  # wrong
bus.handler(for_order)  # wrong

async def look() -> Trip | None:
    return await bus.find(order, 1)  # wrong

class Lost(ProcessHandler[Order, Failed[Placed]]):
    async def handle(self, message: Failed[Placed], data: Order, context: ProcessContext) -> None: ...

async def lost(failed: Failed[Placed], data: Order, context: ProcessContext) -> None: ...
async def gathered(gathered: Gathered[Placed | Trip], data: Order, context: ProcessContext) -> None: ...
async def cancelled(reason: str, data: Order, context: ProcessContext) -> None: ...
def pure_lost(saga: Saga[Order], failed: Failed[Placed], context: Context) -> None: ...

order.on_failure(Lost())
order.on_failure(after_complete=True)(lost)
order.on_gather("all")(gathered)
order.on_cancel(cancelled)
define_saga("orders").state(Order()).on_failure(Placed, pure_lost)
trip.on_failure(Lost())  # wrong
order.on_failure(for_order)  # wrong
order.on_failure(ForOrder())  # wrong
order.on_gather("all")(lost)  # wrong
trip.on_gather("all")(gathered)  # wrong
order.on_cancel(for_order)  # wrong
define_saga("orders").state(Order()).on_failure(Trip, pure_lost)  # wrong

def pure(saga: Saga[Order], message: Placed, context: Context) -> list[Effect]: return [complete()]
def unwrapped(saga: Saga[Order], message: Placed, context: Context) -> list[Placed]: return [message]
def signalled(saga: Saga[Order], payload: Placed) -> None: ...

place, count = define_signal("place", Placed), define_query("count", int)
orders, trips = define_saga("orders").state(Order()), define_saga("trips").state(Trip())
built = orders.on(Placed, pure).on_signal(place, signalled).on_query(count, lambda saga: saga.version).build()
bus.include(built)
trips.on(Placed, pure)  # wrong
trips.compensate(Placed, pure)  # wrong
trips.on_signal(place, signalled)  # wrong
orders.on(Trip, pure)  # wrong
orders.compensate(Trip, pure)  # wrong
orders.on(Placed, unwrapped)  # wrong
orders.on(Placed, for_order)  # wrong
orders.on(Placed, pure, correlate_by=lambda message: message.order_id)  # wrong
orders.on_query(count, lambda saga: saga.key)  # wrong

async def call() -> Order | None:
    await bus.signal(built, 1, place, Placed("1"))
    await bus.signal(built, 1, place, Trip())  # wrong
    await bus.signal(built, 1, place)  # wrong
    (await bus.query(built, 1, count)).upper()  # wrong
    return await bus.find(built, 1)

import sqlite3
from contextlib import nullcontext
from psycopg import AsyncConnection
from servicebus.contrib.sqlalchemy import session_of
from servicebus.testing import Harness

class Mailer: ...
class FakeMailer(Mailer): ...

mailer, name = bus.resource(lambda: nullcontext(Mailer())), bus.resource(lambda: nullcontext("a"))
Harness(bus, resources={mailer: 3, name: None})
Harness(bus, resources=mailer.replaced_by(FakeMailer()) | name.replaced_by("b"))
Harness(bus, resources=mailer.replaced_by(3))  # wrong
Harness(bus, resources=mailer.replaced_by(Mailer()) | name.replaced_by(Mailer()))  # wrong

async def write(context: ProcessContext) -> None:
    context.transaction.anything()
    context.transaction_as(sqlite3.Connection).execute("SELECT 1")
    await context.transaction_as(AsyncConnection).execute("SELECT 1")
    await session_of(context).flush()
    await context.transaction_as(sqlite3.Connection).execute("SELECT 1")  # wrong
    context.transaction_as(AsyncConnection).execute("SELECT 1")  # wrong
    session_of(context).flush()  # wrong
    session_of(bus)  # wrong
"""


@pytest.mark.slow
def test_mypy_refuses_a_handler_of_another_state_or_message(tmp_path):
    (path := tmp_path / "typed.py").write_text(TYPED)
    mypy = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", path]
    report = subprocess.run(mypy, cwd=Path(__file__).parents[2], capture_output=True, text=True).stdout

    refused = {int(line.split(":")[1]) for line in report.splitlines() if ": error:" in line}
    assert refused == {n for n, line in enumerate(TYPED.splitlines(), 1) if line.endswith("# wrong")}, report
