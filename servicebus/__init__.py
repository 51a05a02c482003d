"""An asyncio message bus whose sagas survive duplicates, races and kill -9."""

from servicebus.bus import Bus
from servicebus.endpoint.blocking import BlockingSender
from servicebus.endpoint.erasing import Erased
from servicebus.endpoint.resources import Resource
from servicebus.endpoint.search import SagaPage
from servicebus.engine.history import HistoryEntry
from servicebus.engine.replay import Difference
from servicebus.errors import (
    BrokerUnavailableError,
    CompensationError,
    ConcurrencyError,
    ConfigurationError,
    DuplicateSagaError,
    InvalidMessageError,
    LimitExceededError,
    MessageRefusedError,
    NewerStateError,
    Postpone,
    QueueNotFoundError,
    RequestFailedError,
    RequestTimeoutError,
    RetryLater,
    SagaNotFoundError,
    ServiceBusError,
    StoredFormatError,
    StoreUnavailableError,
    StreamError,
    TerminalError,
    UnavailableError,
    UsageError,
)
from servicebus.messages.names import message
from servicebus.patterns.aggregator import Aggregator
from servicebus.patterns.requests import Replies
from servicebus.pipeline.context import ConsumeContext
from servicebus.pipeline.limit import Limit
from servicebus.pipeline.middleware import SendContext
from servicebus.pipeline.retry import RetryPolicy
from servicebus.ports.clock import IClock
from servicebus.ports.store import (
    ConcurrencyToken,
    FoundSaga,
    ISagaStore,
    ITimeoutStore,
    SagaDocument,
    TimeoutRecord,
)
from servicebus.processes.context import ProcessContext
from servicebus.processes.data import ProcessData, ProcessHandler
from servicebus.processes.failures import Failed
from servicebus.processes.gather import Gathered
from servicebus.processes.process import Process
from servicebus.telemetry.health import Health

__all__ = [
    "Aggregator",
    "BlockingSender",
    "BrokerUnavailableError",
    "Bus",
    "CompensationError",
    "ConcurrencyError",
    "ConcurrencyToken",
    "ConfigurationError",
    "ConsumeContext",
    "Difference",
    "DuplicateSagaError",
    "Erased",
    "Failed",
    "FoundSaga",
    "Gathered",
    "Health",
    "HistoryEntry",
    "IClock",
    "ISagaStore",
    "ITimeoutStore",
    "InvalidMessageError",
    "Limit",
    "LimitExceededError",
    "MessageRefusedError",
    "NewerStateError",
    "Postpone",
    "Process",
    "ProcessContext",
    "ProcessData",
    "ProcessHandler",
    "QueueNotFoundError",
    "Replies",
    "RequestFailedError",
    "RequestTimeoutError",
    "Resource",
    "RetryLater",
    "RetryPolicy",
    "SagaDocument",
    "SagaNotFoundError",
    "SagaPage",
    "SendContext",
    "ServiceBusError",
    "StoreUnavailableError",
    "StoredFormatError",
    "StreamError",
    "TerminalError",
    "TimeoutRecord",
    "UnavailableError",
    "UsageError",
    "message",
]
