"""An invoice collects one month of one subscription. It charges again only after a known decline."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Literal

from servicebus import Failed, Process, ProcessContext, ProcessData, ProcessHandler

from .messages import (
    Charge,
    ChargeSeen,
    InvoiceWrittenOff,
    IssueInvoice,
    PaymentReminder,
    PaymentSettled,
    PaymentStatus,
)

DUNNING = (timedelta(days=3), timedelta(days=5), timedelta(days=7))
"""The wait after each decline. One more decline writes the invoice off."""


@dataclass
class TryAgain: ...


@dataclass
class Invoice(ProcessData):
    subscription_id: str = ""
    month: str = ""
    customer: str = ""
    cents: int = 0
    status: Literal["charging", "declined", "paid", "written off"] = "charging"
    past_due: bool = False
    in_doubt: bool = False
    attempt: int = 0
    payment_id: str | None = None

    @property
    def idempotency_key(self) -> str:
        return f"{self.correlation_id}:{self.attempt}"

    def charge(self, context: ProcessContext) -> None:
        self.status, self.attempt, self.payment_id = "charging", self.attempt + 1, None
        context.send(Charge(self.correlation_id, self.idempotency_key, self.customer, self.cents))

    def settle(self, outcome: PaymentStatus, context: ProcessContext) -> None:
        """The answer, the webhook and the reconciliation may each bring the outcome. The first counts."""
        if self.status != "charging" or outcome == "pending":
            return
        if outcome == "succeeded":
            self.status, self.past_due = "paid", False
            context.mark_complete()
        elif self.attempt <= len(DUNNING):
            self.status, self.past_due = "declined", True
            context.publish(PaymentReminder(self.customer, self.month, self.cents))
            context.request_timeout(TryAgain(), after=DUNNING[self.attempt - 1])
        else:
            self.status = "written off"
            context.publish(InvoiceWrittenOff(self.subscription_id, self.month))
            context.mark_complete()


class OnIssue(ProcessHandler[Invoice, IssueInvoice]):
    def correlate(self, message: IssueInvoice) -> str:
        return f"{message.subscription_id}:{message.month}"

    async def handle(self, message: IssueInvoice, data: Invoice, context: ProcessContext) -> None:
        if context.is_new:
            data.subscription_id, data.month = message.subscription_id, message.month
            data.customer, data.cents = message.customer, message.cents
            data.charge(context)


class OnChargeSeen(ProcessHandler[Invoice, ChargeSeen]):
    async def handle(self, message: ChargeSeen, data: Invoice, context: ProcessContext) -> None:
        if message.idempotency_key == data.idempotency_key:
            data.payment_id, data.in_doubt = message.payment_id, False
            context.link("payment_id", message.payment_id)
            data.settle(message.status, context)


class OnWebhook(ProcessHandler[Invoice, PaymentSettled]):
    """A webhook that comes before the link waits for it. One whose id stays unknown is parked."""

    async def handle(self, message: PaymentSettled, data: Invoice, context: ProcessContext) -> None:
        if message.payment_id == data.payment_id:
            data.settle(message.status, context)


class OnTryAgain(ProcessHandler[Invoice, TryAgain]):
    async def handle(self, message: TryAgain, data: Invoice, context: ProcessContext) -> None:
        data.charge(context)


class OnChargeParked(ProcessHandler[Invoice, Failed[Charge]]):
    """The money may have been taken, so this is no decline. The reconciliation asks the provider."""

    async def handle(self, message: Failed[Charge], data: Invoice, context: ProcessContext) -> None:
        if message.message.idempotency_key == data.idempotency_key and data.payment_id is None:
            data.in_doubt = True


# The key names the month, and is never forgotten or used again. So no month is collected twice.
invoice = Process(
    "Invoice",
    Invoice,
    correlate_by="invoice_id",
    restart=False,
    keep_completed=None,
    searchable=["status", "past_due", "in_doubt"],
)
invoice.starts_with(OnIssue())
invoice.handles(OnChargeSeen())
invoice.handles(OnWebhook(), linked_by="payment_id")
invoice.on_timeout(OnTryAgain())
invoice.on_failure(OnChargeParked())
