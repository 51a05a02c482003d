"""The driver's errors become ours, according to whose fault each one is.

A failure of the store's own calls is an outage, unless its code says that one row is at fault. So a code
that is new to us loses nothing. The numbers are those of MongoDB's `error_codes.yml`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Final

import pymongo
from dns import exception, resolver
from pymongo import errors

from servicebus.drivers.urls import redact
from servicebus.errors import ConfigurationError, InvalidMessageError, ServiceBusError, StoreUnavailableError

DUPLICATE_KEY: Final = 11000
UNAUTHORIZED: Final = 13
ATLAS: Final = 8000
"""Atlas has this one code for a login, a privilege or a quota."""

# AuthenticationFailed and ReauthenticationRequired.
_ACCESS_REFUSED: Final = {UNAUTHORIZED, 18, 391, ATLAS}
# UserWritesBlocked and OutOfDiskSpace.
_NO_ROOM: Final = {371, 14031}
_ROW_REFUSED: Final = {
    *(2, 14, 15, 22, 28, 52, 53, 55, 56, 57),  # its values or names
    *(116, 10003, 10334, 17419, 17420),  # its size
    *(121, 171, 201, DUPLICATE_KEY, 16755, 16766, 17261, 17262),  # a validator or an index of the user's
}
_WRONG_CONCERN: Final = "Give MongoSagaStore a write_concern that this server can meet, or leave it out."
_WRONG_INDEX: Final = "Drop the index that is in the way, and the store makes its own."
_WRONG_NAME: Final = "Check the names of the database and of the store's collections."
_REMEDIES: Final[dict[int | None, str]] = {
    2: _WRONG_CONCERN,  # BadValue, from a standalone that is asked for w=2
    59: "It needs MongoDB 5 or later.",  # CommandNotFound
    67: _WRONG_INDEX,  # CannotCreateIndex
    73: _WRONG_NAME,  # InvalidNamespace
    79: _WRONG_CONCERN,  # UnknownReplWriteConcern
    85: _WRONG_INDEX,  # IndexOptionsConflict
    86: _WRONG_INDEX,  # IndexKeySpecsConflict
    100: _WRONG_CONCERN,  # UnsatisfiableWriteConcern
    166: _WRONG_NAME,  # CommandNotSupportedOnView
    13297: _WRONG_NAME,  # DatabaseDifferCase
}
_CHECK_LOGIN: Final = (
    "Check the user, password and authSource in the store's URL, and that the user has the readWrite role."
)
# A name that does not exist is among them: a paused cluster has none, nor has a service with no ready pod.
_DNS_FAILURES: Final = (
    OSError,
    exception.Timeout,
    resolver.NXDOMAIN,
    resolver.NoAnswer,
    resolver.NoNameservers,
    resolver.NoResolverConfiguration,
)


@dataclass(frozen=True, slots=True)
class Server:
    """Errors call the server by `name`, and a call to it may take `seconds`."""

    name: str
    seconds: float

    @contextmanager
    def bounded(self, *, starting: bool = False) -> Iterator[None]:
        """Set one deadline for all that the driver does: finding a server, retries and confirmation.

        Only when `starting` is a wrong set-up a `ConfigurationError`. Later it is no message's fault.
        """
        try:
            with pymongo.timeout(self.seconds):
                yield
        except errors.PyMongoError as error:
            raise (starting and self._wrong_set_up(error)) or self.outage(error) from None

    def outage(self, error: object) -> StoreUnavailableError:
        if _has_no_room(error):
            what, advice = "takes no writes", "Give it more space, or lift the block."
        elif is_access_refused(error):
            what, advice = "refused access", _CHECK_LOGIN
        elif _is_dns_failure(error):
            what, advice = "was not found in DNS", "Check the host in the store's URL, and the resolver."
        else:
            what, advice = "is unreachable or cannot write", "Check that it is running and has a primary."
        return StoreUnavailableError(f"{self.name} {what}: {cause_of(error)}. {advice}")

    def refused(self, code: int | None, message: str) -> ServiceBusError:
        """Say why one write failed, where those beside it may have succeeded."""
        error = errors.OperationFailure(message, code)
        if code in _ROW_REFUSED:
            return InvalidMessageError(
                f"MongoDB refused the row: {cause_of(error):.300}. Change what is stored in it."
            )
        return self.outage(error)

    def _wrong_set_up(self, error: errors.PyMongoError) -> ConfigurationError | None:
        if is_access_refused(error):
            return ConfigurationError(f"{self.name} refused access: {cause_of(error)}. {_CHECK_LOGIN}")
        if isinstance(error, errors.InvalidName):
            remedy = _WRONG_NAME
        elif isinstance(error, errors.ConfigurationError) and not _is_dns_failure(error):
            remedy = "Check the store's URL."
        elif not (remedy := _REMEDIES.get(code_of(error), "")):
            return None
        return ConfigurationError(f"{self.name} cannot be used as configured: {cause_of(error)}. {remedy}")


def is_access_refused(error: object) -> bool:
    return code_of(error) in _ACCESS_REFUSED and not _has_no_room(error)


def lacks_a_privilege(error: object) -> bool:
    return (code := code_of(error)) == UNAUTHORIZED or (code == ATLAS and "not allowed" in cause_of(error))


def stops_every_write(error: object) -> bool:
    """Say whether the login or the server is at fault, whatever the statement was."""
    return is_access_refused(error) or _has_no_room(error)


def code_of(error: object) -> int | None:
    error = _innermost(error)
    return error.code if isinstance(error, errors.OperationFailure) else None


def cause_of(error: object) -> str:
    """Give the driver's words, without its dumps of the reply and the topology."""
    cause = redact(str(_innermost(error)))
    for tail in (", full error:", ", Topology Description:", " (configured timeouts", "\n"):
        cause = cause.partition(tail)[0]
    return cause.rstrip(".")


def _innermost(error: object) -> object:
    """A bulk write's error has one code for every cause, and holds the real ones."""
    if not isinstance(error, errors.BulkWriteError | errors.ClientBulkWriteException):
        return error
    details = error.details
    first = details.get("error") or next(iter(details["writeErrors"] or details["writeConcernErrors"]), None)
    if isinstance(first, dict):
        return errors.OperationFailure(first.get("errmsg", ""), first.get("code"))
    return first or error


def _has_no_room(error: object) -> bool:
    return (code := code_of(error)) in _NO_ROOM or (code == ATLAS and "quota" in cause_of(error))


def _is_dns_failure(error: object) -> bool:
    # The driver calls every failed look-up for mongodb+srv a ConfigurationError.
    return isinstance(error, errors.ConfigurationError) and isinstance(error.__cause__, _DNS_FAILURES)
