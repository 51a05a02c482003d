"""The ports say what the engine asks of stores, transports and the clock."""

from servicebus.messages.envelope import Envelope
from servicebus.ports.outbox import IOutbox
from servicebus.ports.store import (
    Backlog,
    IFieldIndex,
    IHousekeeping,
    ISagaListing,
    ISagaSearch,
    ITimeoutForecast,
    ITimeoutLeases,
    ITransactions,
    ListedSaga,
    Place,
    SagaKey,
)
from servicebus.ports.transport import IConnection, IConsumer, IDelivery, ITransport

# For those who write an adapter. The names that every store needs are in `servicebus` itself.
__all__ = [
    "Backlog",
    "Envelope",
    "IConnection",
    "IConsumer",
    "IDelivery",
    "IFieldIndex",
    "IHousekeeping",
    "IOutbox",
    "ISagaListing",
    "ISagaSearch",
    "ITimeoutForecast",
    "ITimeoutLeases",
    "ITransactions",
    "ITransport",
    "ListedSaga",
    "Place",
    "SagaKey",
]
