"""A subscription decides what is owed for each month. Its invoices collect that."""

import os
from calendar import monthrange
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from typing import Literal
from zoneinfo import ZoneInfo

from servicebus import Process, ProcessContext, ProcessData, ProcessHandler

from .messages import InvoiceWrittenOff, IssueInvoice, SignUp

TRIAL = timedelta(seconds=float(os.environ.get("BILLING_TRIAL_SECONDS", 14 * 24 * 3600)))


@dataclass
class TrialEnded: ...


@dataclass
class Renew: ...


@dataclass
class Subscription(ProcessData):
    customer: str = ""
    monthly_cents: int = 0
    zone: str = "UTC"
    trial_ends: datetime = datetime(1970, 1, 1, tzinfo=UTC)
    status: Literal["trial", "active", "cancelled", "unpaid"] = "trial"

    def invoice_from(self, day: date) -> IssueInvoice:
        """Bill this day and the rest of its month, rounded down."""
        days = monthrange(day.year, day.month)[1]
        cents = self.monthly_cents * (days - day.day + 1) // days
        return IssueInvoice(self.correlation_id, f"{day:%Y-%m}", self.customer, cents)


class OnSignUp(ProcessHandler[Subscription, SignUp]):
    async def handle(self, message: SignUp, data: Subscription, context: ProcessContext) -> None:
        if not context.is_new:
            return
        data.customer, data.monthly_cents, data.zone = message.customer, message.monthly_cents, message.zone
        data.trial_ends = context.now + TRIAL
        context.request_timeout(TrialEnded(), at=data.trial_ends)
        # Renewals begin now, so that none is missed if no worker runs when the trial ends.
        context.request_timeout(Renew(), cron="0 9 1 * *", timezone=data.zone)


class OnTrialEnded(ProcessHandler[Subscription, TrialEnded]):
    async def handle(self, message: TrialEnded, data: Subscription, context: ProcessContext) -> None:
        data.status = "active"
        context.send(data.invoice_from(data.trial_ends.astimezone(ZoneInfo(data.zone))))


class OnRenew(ProcessHandler[Subscription, Renew]):
    async def handle(self, message: Renew, data: Subscription, context: ProcessContext) -> None:
        # After downtime, `context.now` could be in a later month than the one that this renewal is for.
        if context.tick_time > data.trial_ends:
            context.send(data.invoice_from(context.tick_time))


class OnWrittenOff(ProcessHandler[Subscription, InvoiceWrittenOff]):
    async def handle(self, message: InvoiceWrittenOff, data: Subscription, context: ProcessContext) -> None:
        data.status = "unpaid"
        context.mark_complete()


subscription = Process(
    "Subscription", Subscription, correlate_by="subscription_id", restart=False, keep_completed=None
)
subscription.starts_with(OnSignUp())
subscription.on_timeout(OnTrialEnded())
subscription.on_timeout(OnRenew())
subscription.handles(OnWrittenOff())


@subscription.on_cancel
async def cancelled(reason: str, data: Subscription, context: ProcessContext) -> None:
    """The timeouts end with the saga. A month that has been invoiced is still owed."""
    data.status = "cancelled"
