"""A second program of the second release, for what trouble and operators leave behind.

No line of it may have to change.
"""

from dataclasses import dataclass
from datetime import timedelta

from servicebus import Bus, Limit, Postpone, Process, ProcessData, RetryPolicy, TerminalError
from servicebus.workflows import Halted, Participant, StepDefinition, StepHandler, WorkflowDefinition

ERRORS = "bank.errors"
# It is long enough that a message is still delayed when its broker is recorded.
A_WHILE = timedelta(seconds=4)


@dataclass
class Borrowed:
    loan: str


@dataclass
class Repaid:
    loan: str
    cents: int


@dataclass
class InterestDue: ...


@dataclass
class Appraise:
    house: str


@dataclass
class Transfer:
    cents: int


@dataclass
class FetchStatement:
    month: str


@dataclass
class Audit:
    year: int


@dataclass
class Deposited:
    box: str


@dataclass
class Loan(ProcessData):
    repaid: int = 0
    charges: int = 0


loan = Process("Loan", Loan, correlate_by="loan", data_type="Loan")
box = Process("Box", ProcessData, correlate_by="box")
payout = WorkflowDefinition("payout", 1, [StepDefinition("approve", "loans"), StepDefinition("pay", "loans")])


@loan.starts_with
async def borrowed(message: Borrowed, data, context):
    context.request_timeout(InterestDue(), cron="30 * * * *", timezone="UTC")


@loan.handles
async def repaid(message: Repaid, data, context):
    data.repaid += message.cents


@loan.on_timeout
async def interest_due(message: InterestDue, data, context):
    data.charges += 1


@box.starts_with
async def deposited(message: Deposited, data, context): ...


class ByHand(StepHandler):
    async def execute(self, context):
        return Halted("ask_a_clerk")

    async def compensate(self, context):
        return Halted("ask_a_clerk")


def branch(*, has_loans, **options):
    bus = Bus("branch", error_queue=ERRORS, **options)
    if has_loans:
        bus.include(loan)
    return bus


def loans(notes, *, mended, **options):
    """It takes the loans over from the branch."""
    bus = Bus("loans", error_queue=ERRORS, **options)
    bus.include(loan, payout, Participant(payout, "approve", ByHand()), Participant(payout, "pay", ByHand()))

    @bus.handler
    async def appraise(message: Appraise, context):
        if not mended:
            raise TerminalError("Nobody is at home.")
        notes.append(f"appraised {message.house}")

    return bus


def bank(notes, *, mended, **options):
    """Until `mended`, transfers fail, statements are not ready, and audits have no handler."""
    bus = Bus("bank", error_queue=ERRORS, **options)

    @bus.handler(limit=Limit("clearing", trip_after=1), retry=RetryPolicy(first_delay=A_WHILE))
    async def transfer(message: Transfer, context):
        if not mended:
            raise ConnectionError("Clearing is closed.")
        notes.append(f"transferred {message.cents}")

    @bus.handler
    async def fetch(message: FetchStatement, context):
        if not mended:
            raise Postpone(A_WHILE)
        notes.append(f"fetched {message.month}")

    async def audit(message: Audit, context):
        notes.append(f"audited {message.year}")

    if mended:
        bus.handler(audit)
    return bus


def vault(**options):
    bus = Bus("vault", error_queue=ERRORS, **options)
    bus.include(box)
    return bus
