"""Our tables are made in a file that may hold the application's too."""

import sqlite3
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import tenacity

from servicebus.drivers.sqlite import connection
from servicebus.drivers.sqlite.failures import result_code
from servicebus.errors import ConfigurationError, StoredFormatError

VERSIONS = "CREATE TABLE IF NOT EXISTS servicebus_schema (part TEXT PRIMARY KEY, version INTEGER NOT NULL)"

_ADVICE = {
    sqlite3.SQLITE_CANTOPEN: "Check that it is a file, and that this user may write to it and its directory.",
    sqlite3.SQLITE_READONLY: "Check that this user may write to it and its directory.",
    sqlite3.SQLITE_CORRUPT: "Restore it from a backup.",
    sqlite3.SQLITE_NOTADB: "Name another file; this one has not been touched.",
}


@contextmanager
def refusing_for_good(path: Path) -> Iterator[None]:
    """At start-up, a file that waiting will not mend is a mistake and not an outage."""
    try:
        yield
    except sqlite3.Error as error:
        if advice := _ADVICE.get(result_code(error)):
            raise ConfigurationError(f"The SQLite file {path} cannot be used: {error}. {advice}") from None
        raise


@dataclass(frozen=True, slots=True)
class Schema:
    part: str
    version: int
    statements: Sequence[str]

    def install(self, path: Path) -> None:
        """Make the file and the tables if they are missing. Any number of processes may do so at once."""
        if not path.parent.is_dir():
            raise ConfigurationError(
                f"The SQLite file {path} cannot be opened: there is no directory {path.parent}. "
                "Create it, or correct the path."
            )
        # A change of journal mode does not wait for a lock as other statements do.
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(lambda error: result_code(error) == sqlite3.SQLITE_BUSY),
            wait=tenacity.wait_random(0.001, 0.02),
            stop=tenacity.stop_after_delay(connection.LOCK_WAIT_SECONDS),
            reraise=True,
        )
        with refusing_for_good(path):
            retrying(self._install, path)

    def _install(self, path: Path) -> None:
        with closing(connection.FileConnection(path, create=True)) as file, file.connection() as db:
            installed = self.is_installed(db, path)
            if db.execute("PRAGMA journal_mode = WAL").fetchall() != [("wal",)]:
                raise ConfigurationError(
                    f"The SQLite file {path} cannot have a write-ahead log. Put it on a local disk."
                )
            if installed:
                return
            with file.transaction(time.monotonic() + connection.LOCK_WAIT_SECONDS):
                if not self.is_installed(db, path):
                    for statement in (VERSIONS, *self.statements):
                        db.execute(statement)
                    db.execute("INSERT INTO servicebus_schema VALUES (?, ?)", (self.part, self.version))

    def is_installed(self, db: sqlite3.Connection, path: Path) -> bool:
        if not db.execute("SELECT 1 FROM sqlite_master WHERE name = 'servicebus_schema'").fetchall():
            return False
        found = db.execute("SELECT version FROM servicebus_schema WHERE part = ?", (self.part,)).fetchall()
        if found and found != [(self.version,)]:
            raise StoredFormatError(
                f"The {self.part} tables in {path} are in format {found[0][0]!r}, and this release of "
                f"servicebus reads format {self.version}. Upgrade servicebus; the file has not been touched."
            )
        return bool(found)
