"""Every error that servicebus raises or acts on."""

from datetime import timedelta
from typing import Self


class ServiceBusError(Exception):
    """The root of the family."""


class ConfigurationError(ServiceBusError):
    """A registration, URL, password or setting is wrong. Trying again will not help."""


class UsageError(ServiceBusError):
    """A call was made at the wrong time or place, such as a send on a bus that is not connected."""


class TerminalError(ServiceBusError):
    """Raise this from a handler to move the message to the poison queue without retries."""


class InvalidMessageError(TerminalError):
    """A message, or a saga's state, does not fit its class."""


class LimitExceededError(TerminalError):
    """Something is larger than the limits in the manual allow."""


class RetryLater(ServiceBusError):
    """Raise this from a handler to choose the delay before the next attempt."""

    def __init__(self, after: timedelta) -> None:
        if not isinstance(after, timedelta) or not timedelta(0) <= after <= timedelta(days=365):
            raise UsageError(f"RetryLater needs a timedelta from zero to 365 days, not {after!r}.")
        super().__init__(after)
        self.after = after

    def __str__(self) -> str:
        return f"The handler asked for another attempt after {self.after}."


class Postpone(ServiceBusError):
    """Raise this from a handler to have its message come again later. It spends no attempt."""

    def __init__(self, after: timedelta) -> None:
        if not isinstance(after, timedelta) or not timedelta(0) < after <= timedelta(days=365):
            raise UsageError(f"Postpone needs a timedelta above zero and of up to 365 days, not {after!r}.")
        super().__init__(after)
        self.after = after

    def __str__(self) -> str:
        return f"The handler postponed the message by {self.after}."


class DuplicateSagaError(ServiceBusError):
    """`insert` found that the saga's row exists."""

    @classmethod
    def of(cls, data_type: str, correlation_id: str) -> Self:
        return cls(f"Saga {data_type} {correlation_id!r} already exists. Load it and update it instead.")


class ConcurrencyError(ServiceBusError):
    """`update` found a stale token, or no row."""

    @classmethod
    def of(cls, data_type: str, correlation_id: str) -> Self:
        return cls(
            f"Saga {data_type} {correlation_id!r} was changed or deleted after it was loaded. Load it again."
        )


class SagaNotFoundError(ServiceBusError):
    """There is no saga with the key, and the message cannot start one."""

    def __init__(self, text: str, *, may_be_early: bool = True) -> None:
        super().__init__(text)
        self.may_be_early = may_be_early

    @classmethod
    def of(cls, data_type: str, key: str) -> Self:
        return cls(
            f"There is no saga {data_type} {key!r}. Check the key: it has not started, or has expired.",
            may_be_early=False,
        )


class CompensationError(TerminalError):
    """An undo handler raised. Its saga is saved as failed, and the cause is that handler's error."""


class LinkTakenError(TerminalError):
    """A second key already leads to another saga."""


class UnhandledMessageError(ServiceBusError):
    """A message was sent to an endpoint that has no handler for its type."""


class WorkerCrashError(TerminalError):
    """Workers kept dying with this message in hand."""


class StoredFormatError(ServiceBusError):
    """Stored data is in a format that this release does not know. It is left untouched."""


class NewerStateError(StoredFormatError):
    """Newer code saved this saga. Its messages wait for a newer worker."""


class UnavailableError(ServiceBusError):
    """A server cannot be reached or cannot write. What was asked of it may or may not have happened."""


class StoreUnavailableError(UnavailableError):
    """The saga store is unreachable. Workers wait for it, and no attempt is spent."""


class BrokerUnavailableError(UnavailableError):
    """The broker is unreachable or is not confirming. Workers wait for it, and no attempt is spent."""


class MessageRefusedError(ServiceBusError):
    """The broker answered, and did not take the message."""


class QueueNotFoundError(MessageRefusedError):
    """The queue does not exist."""

    @classmethod
    def of(cls, queue: str) -> Self:
        return cls(
            f"Queue {queue!r} does not exist. Check its spelling, or start that endpoint once to declare it."
        )


class RequestFailedError(ServiceBusError):
    """The responder failed for good, or its reply cannot be read."""


class RequestTimeoutError(ServiceBusError, TimeoutError):
    """No reply came in time. The request may still be handled."""


class StreamError(TerminalError):
    """A stream cannot go on: its sender gave up, or a chunk is bad or missing."""
