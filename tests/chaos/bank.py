"""What the workers run. No handler guards against repeats: that is left to the bus.

Each run of a handler makes a random stamp, and puts it in both its state and its event. So the event of a run
that was not saved can be told from the event of the run that was.
"""

import asyncio
import os
import secrets
from dataclasses import dataclass, field, make_dataclass
from datetime import timedelta
from functools import cache
from pathlib import Path

from servicebus import Bus, Process, ProcessData

OPENING_CENTS = 10_000
REVIEW_TIME = timedelta(seconds=4)
INTEREST_TIME = timedelta(days=3)
CONCURRENCY = 512


@dataclass
class TransferRequested:
    transfer: str
    source: str
    target: str
    cents: int
    answered: bool
    """If not, its review never replies, and only its timeout can end it."""


@dataclass
class Screen: ...


@dataclass
class Screened: ...


@dataclass
class Debit:
    account: str
    reference: str
    cents: int


@dataclass
class Credit:
    account: str
    reference: str
    cents: int


@dataclass
class Deposit:
    account: str
    reference: str
    cents: int


@dataclass
class Cheque:
    """A deposit whose handler hangs for as long as the file `<account>.hold` exists."""

    account: str
    reference: str
    cents: int


@cache
def bonus(version):
    """The class of a deposit that no earlier version of the bank has a handler for."""
    return make_dataclass(f"Bonus{version}", [("account", str), ("reference", str), ("cents", int)])


@dataclass
class InterestDue: ...


@dataclass
class Canary:
    name: str


@dataclass
class Woken: ...


@dataclass
class Served:
    name: str


@dataclass
class Debited:
    accepted: bool


@dataclass
class Credited: ...


@dataclass
class Review:
    answered: bool


@dataclass
class Approved: ...


@dataclass
class ReviewOverdue: ...


@dataclass
class Posted:
    account: str
    reference: str
    cents: int
    stamp: str
    previous: str


@dataclass
class Ended:
    transfer: str
    outcome: str
    stamp: str


@dataclass
class Account(ProcessData):
    cents: int = OPENING_CENTS
    postings: int = 0
    stamp: str = ""


@dataclass
class Transfer(ProcessData):
    source: str = ""
    target: str = ""
    cents: int = 0
    answered: bool = True
    outcome: str = ""
    steps: list[str] = field(default_factory=list)
    stamp: str = ""


@dataclass
class Bird(ProcessData): ...


account = Process("Account", Account, correlate_by="account")
transfer = Process("Transfer", Transfer, correlate_by="transfer")
canary = Process("Canary", Bird, correlate_by="name")


def new_stamp():
    return os.environ.get("BANK_WORKER", "") + secrets.token_hex(8)


def post(data, context, reference, cents):
    if not data.postings:
        context.request_timeout(InterestDue(), after=INTEREST_TIME)
    previous, data.stamp = data.stamp, new_stamp()
    data.cents += cents
    data.postings += 1
    context.publish(Posted(data.correlation_id, reference, cents, data.stamp, previous))


@account.starts_with
async def debit(message: Debit, data: Account, context):
    accepted = data.cents >= message.cents
    post(data, context, message.reference, -message.cents if accepted else 0)
    context.reply(Debited(accepted))


@account.starts_with
async def credit(message: Credit, data: Account, context):
    post(data, context, message.reference, message.cents)
    context.reply(Credited())


@account.starts_with
async def deposit(message: Deposit, data: Account, context):
    post(data, context, message.reference, message.cents)


@account.starts_with
async def cheque(message: Cheque, data: Account, context):
    while os.path.exists(f"{message.account}.hold"):
        Path(f"{message.account}.hung").touch()
        await asyncio.sleep(0.1)
    post(data, context, message.reference, message.cents)


def add_bonus(version):
    async def handler(message: bonus(version), data: Account, context):
        post(data, context, message.reference, message.cents)

    handler.__name__ = handler.__qualname__ = f"bonus_{version}"
    account.starts_with(handler)


for version in range(int(os.environ.get("BANK_VERSION", "0"))):
    add_bonus(version + 1)


@account.on_timeout
async def interest(message: InterestDue, data: Account, context):
    """No run lasts this long. So if a wrong clock fires it, the money does not add up."""
    post(data, context, "interest", 1)


def end(data, context):
    data.stamp = new_stamp()
    context.publish(Ended(data.correlation_id, data.outcome, data.stamp))
    context.mark_complete()


@transfer.starts_with
async def requested(message: TransferRequested, data: Transfer, context):
    data.steps.append("requested")
    data.source, data.target, data.cents = message.source, message.target, message.cents
    data.answered = message.answered
    context.send(Screen())


async def screen(message: Screen, context):
    """Unlike a review, it has no timeout behind it. So if a plain handler's reply is lost, that shows."""
    context.reply(Screened())


@transfer.on_reply
async def screened(message: Screened, data: Transfer, context):
    data.steps.append("screened")
    context.send(Debit(data.source, data.correlation_id, data.cents))


@transfer.on_reply
async def debited(message: Debited, data: Transfer, context):
    data.steps.append("debited")
    if message.accepted:
        context.send(Review(data.answered), to="reviews")
        context.request_timeout(ReviewOverdue(), after=REVIEW_TIME)
    else:
        data.outcome = "declined"
        end(data, context)


@transfer.on_reply
async def approved(message: Approved, data: Transfer, context):
    data.steps.append("approved")
    if data.outcome != "refunded":
        data.outcome = "paid"
        context.cancel_timeout(ReviewOverdue)
        context.send(Credit(data.target, data.correlation_id, data.cents))


@transfer.on_timeout
async def overdue(message: ReviewOverdue, data: Transfer, context):
    data.steps.append("overdue")
    data.outcome = "refunded"
    context.send(Credit(data.source, data.correlation_id, data.cents))


@transfer.on_reply
async def credited(message: Credited, data: Transfer, context):
    data.steps.append("credited")
    end(data, context)


@canary.starts_with
async def hatched(message: Canary, data: Bird, context):
    """It goes by way of a timeout, so that stalled timers show as well as a stalled queue."""
    context.request_timeout(Woken(), after=timedelta(milliseconds=1))


@canary.on_timeout
async def woken(message: Woken, data: Bird, context):
    context.publish(Served(data.correlation_id))
    context.mark_complete()


def make_bus(**options):
    bus = Bus("bank", concurrency=CONCURRENCY, **options)
    bus.include(account, transfer, canary)
    bus.handler(screen)
    return bus


bus = make_bus()
reviews = Bus("reviews")


@reviews.handler
async def review(message: Review, context):
    if message.answered:
        context.reply(Approved())
