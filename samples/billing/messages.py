"""What the parts of the service tell each other."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

PaymentStatus: TypeAlias = Literal["pending", "succeeded", "declined"]


@dataclass
class SignUp:
    subscription_id: str
    customer: str
    """The provider keeps the card under this id."""
    monthly_cents: int
    zone: str


@dataclass
class IssueInvoice:
    subscription_id: str
    month: str
    customer: str
    cents: int


@dataclass
class Charge:
    invoice_id: str
    idempotency_key: str
    customer: str
    cents: int


@dataclass
class LookUpCharge:
    invoice_id: str
    idempotency_key: str


@dataclass
class ChargeSeen:
    """The provider's answer to either of the two above."""

    invoice_id: str
    idempotency_key: str
    payment_id: str
    status: PaymentStatus


@dataclass
class PaymentSettled:
    """The provider's webhook, which knows only its own id."""

    payment_id: str
    status: Literal["succeeded", "declined"]


@dataclass
class PaymentReminder:
    """A mail service would subscribe to this."""

    customer: str
    month: str
    cents: int


@dataclass
class InvoiceWrittenOff:
    subscription_id: str
    month: str


@dataclass
class Reconcile:
    after: str | None = None
