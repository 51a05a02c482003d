"""Errors as the API tells them."""

from typing import Final, Literal, TypeAlias

import msgspec

from servicebus import errors
from servicebus.drivers.urls import redact
from servicebus.logs import get_logger
from servicebus.operations.ignored import IgnoredFieldsError
from servicebus.operations.views import NotFoundError
from servicebus.workflows import WorkflowError

log = get_logger(__name__)

Code: TypeAlias = Literal[
    "NOT_FOUND", "VALIDATION_ERROR", "UNKNOWN_FIELDS", "FORBIDDEN", "CONFLICT", "UNAVAILABLE", "INTERNAL"
]

_CODES: Final[dict[int, Code]] = {
    401: "FORBIDDEN",
    403: "FORBIDDEN",
    404: "NOT_FOUND",
    409: "CONFLICT",
    500: "INTERNAL",
    503: "UNAVAILABLE",
}
_STATUSES: Final[tuple[tuple[int, tuple[type[Exception], ...]], ...]] = (
    (404, (NotFoundError, errors.SagaNotFoundError)),
    (503, (errors.UnavailableError,)),
    (400, (errors.UsageError, errors.InvalidMessageError, errors.LimitExceededError)),
    (500, (errors.ConfigurationError, errors.StoredFormatError)),
    (409, (errors.ServiceBusError,)),
)


class Problem(msgspec.Struct, frozen=True):
    code: Code
    message: str


class Failure(msgspec.Struct, frozen=True):
    error: Problem


class Refusal(errors.ServiceBusError):
    def __init__(self, status: int, text: str) -> None:
        super().__init__(text)
        self.status = status


class SignedOut(Refusal):
    """The application that hosts the dashboard does not vouch for the caller."""


def failure_of(error: Exception) -> tuple[int, Failure]:
    status, text = _status(error), redact(str(error))
    if not isinstance(error, errors.ServiceBusError):
        log.error("A request to the dashboard failed", exc_info=error)
        text = f"The request failed with a {type(error).__name__}. The dashboard's log has the cause."
    if isinstance(error, IgnoredFieldsError):
        return status, Failure(Problem("UNKNOWN_FIELDS", text))
    return status, Failure(Problem(_CODES.get(status, "VALIDATION_ERROR"), text))


def _status(error: Exception) -> int:
    if isinstance(error, Refusal):
        return error.status
    if isinstance(error, WorkflowError):
        return 403 if error.code == "action_forbidden" else 409
    return next((status for status, classes in _STATUSES if isinstance(error, classes)), 500)
