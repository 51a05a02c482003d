"""Some of SQLite's errors are the file's fault, and each of those has its advice."""

import sqlite3
from typing import Final

_LOCKED: Final = "Check that no stopped process or long transaction holds its write lock."
_DISK: Final = "Check its disk, and this process's limit of open files."
_ACCESS: Final = "Check that it is there, and that this user may write to it and its directory."
_DAMAGED: Final = "Stop the workers, and restore it from a backup."

_ADVICE: Final = {
    sqlite3.SQLITE_BUSY: _LOCKED,
    sqlite3.SQLITE_LOCKED: _LOCKED,
    sqlite3.SQLITE_PROTOCOL: _LOCKED,
    sqlite3.SQLITE_CANTOPEN: _ACCESS,
    sqlite3.SQLITE_PERM: _ACCESS,
    sqlite3.SQLITE_READONLY: _ACCESS,
    sqlite3.SQLITE_CORRUPT: _DAMAGED,
    sqlite3.SQLITE_NOTADB: _DAMAGED,
    sqlite3.SQLITE_FULL: "Make room on its disk.",
    sqlite3.SQLITE_IOERR: _DISK,
    sqlite3.SQLITE_NOLFS: _DISK,
}


class FileGoneError(OSError):
    """The path no longer leads to the file that is open."""


def result_code(error: BaseException) -> int:
    code: int = getattr(error, "sqlite_errorcode", 0)
    return code & 0xFF


def is_altered(error: BaseException) -> bool:
    """Say whether a table, column or index that a statement of ours names is gone."""
    return result_code(error) == sqlite3.SQLITE_ERROR and str(error).startswith("no such ")


def outage_advice(error: BaseException) -> str | None:
    """Advise on an error from a statement of ours. Give None if the call is at fault, and not the file."""
    if isinstance(error, FileGoneError):
        return "Put the right file there, and restart every process that uses it."
    if isinstance(error, OSError):
        return _DISK
    if isinstance(error, MemoryError):  # Python's form of SQLITE_NOMEM.
        return "Give the process more memory."
    if is_altered(error):
        return f"Something has changed the servicebus tables. {_DAMAGED}"
    return _ADVICE.get(result_code(error))
