"""The driver's errors become ours, according to whose fault each one is."""

import re
from enum import Enum, auto
from typing import Final

import psycopg
from psycopg import errors
from psycopg_pool import PoolClosed

from servicebus.drivers.urls import redact
from servicebus.errors import (
    ConcurrencyError,
    ConfigurationError,
    InvalidMessageError,
    ServiceBusError,
    StoreUnavailableError,
    UsageError,
)

LOST_A_RACE: Final = (errors.DeadlockDetected, errors.SerializationFailure)


class Fault(Enum):
    """This says why a statement of ours failed."""

    ROW = auto()
    """The cause is the row's values, size or depth, or a user's constraint or trigger."""
    LOGIN = auto()
    TABLES = auto()
    """The tables, or the right to use them, are missing."""
    POOL_MODE = auto()
    SERVER = auto()


# By SQLSTATE or its class, from the appendix "PostgreSQL Error Codes". Every other class is about a row, or
# is raised only by a user's trigger, which may also make up codes of its own.
_FAULTS: Final = {
    **dict.fromkeys(["28", "3D"], Fault.LOGIN),
    **dict.fromkeys(["0A", "0L", "0P", "3F", "42"], Fault.TABLES),
    **dict.fromkeys(
        ["03", "08", "0B", "25", "26", "40", "53", "55", "57", "58", "72", "F0", "HV", "XX"], Fault.SERVER
    ),
    "2200H": Fault.SERVER,  # A sequence has run out.
}
# A server that stops writing to avoid wraparound uses the code of a row that is too large.
_OUT_OF_TRANSACTION_IDS: Final = ("GetNewTransactionId", "GetNewMultiXactId")
# An error while connecting comes with no SQLSTATE, and PgBouncer has one for all of its own.
_TOLD_BY_TEXT: Final = ("", "08P01")
_LOGIN_REFUSED: Final = re.compile(
    r'authentication failed|no password supplied|pg_hba\.conf|(database|role) ".*" does not exist'
    r"|permission denied|not permitted to log in|invalid (\S+ )?value|unrecognized configuration parameter"
    r"|no such (database|user)|login rejected|unsupported startup parameter"
)
_REMEDIES: Final = {
    Fault.LOGIN: "Check the user, password, database and options in its URL.",
    Fault.TABLES: "Open it once as a role that may create tables in the first schema of its search_path, "
    "and let this role read and write the servicebus_ tables.",
    Fault.POOL_MODE: "Making the tables, and transactional handlers, need pool_mode = transaction.",
}


def fault_of(error: psycopg.Error) -> Fault:
    state = error.sqlstate or ""
    if state in _TOLD_BY_TEXT:
        if isinstance(error, psycopg.DataError):
            return Fault.ROW
        if "statement pooling mode" in str(error):
            return Fault.POOL_MODE
        return Fault.LOGIN if _LOGIN_REFUSED.search(cause_of(error)) else Fault.SERVER
    if error.diag.source_function in _OUT_OF_TRANSACTION_IDS:
        return Fault.SERVER
    return _FAULTS.get(state) or _FAULTS.get(state[:2], Fault.ROW)


def is_held(error: psycopg.Error) -> bool:
    """Say whether a write gave up waiting for a row."""
    return isinstance(error, errors.LockNotAvailable)


def blames_a_row(error: psycopg.Error) -> bool:
    return is_held(error) or fault_of(error) is Fault.ROW


def unavailable(server: str, cause: str) -> StoreUnavailableError:
    return StoreUnavailableError(
        f"{server} is unreachable or cannot write: {cause}. Check that it is running and is the primary."
    )


def conflict(error: psycopg.Error) -> ConcurrencyError:
    return ConcurrencyError(f"PostgreSQL let another transaction go first: {cause_of(error)}. Try again.")


def translated(error: psycopg.Error, server: str, *, starting: bool) -> ServiceBusError:
    """A refusal is a wrong setting at the start. Later it is an outage, since no message is to blame."""
    cause, fault = cause_of(error), fault_of(error)
    if isinstance(error, PoolClosed):
        return UsageError("The pool given to servicebus is not open. Open it before the bus or store.")
    if fault is Fault.ROW and starting:
        fault = Fault.LOGIN  # No row has been sent yet, so the bad value is in the URL.
    if fault is Fault.ROW:
        return InvalidMessageError(f"PostgreSQL refused the row: {cause}. Change what is stored in it.")
    if fault in _REMEDIES:
        kind = ConfigurationError if starting else StoreUnavailableError
        return kind(f"{server} refused servicebus: {cause}. {_REMEDIES[fault]}")
    if is_held(error):
        return StoreUnavailableError(
            f"Another transaction holds a lock on rows of servicebus in {server}. "
            "If this goes on, find it in pg_stat_activity."
        )
    return unavailable(server, cause)


def cause_of(error: psycopg.Error | str) -> str:
    # The lines behind the first can quote a row.
    return redact(str(error)).partition("\n")[0].rstrip(".")[:300]
