"""A connection to the file keeps these rules.

- Every commit is synced, and writers take the write lock in turn.
- A file that was deleted or replaced is an outage.
- No connection is open across a fork.
"""

import fcntl
import math
import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from servicebus.drivers.sqlite.failures import FileGoneError, result_code

LOCK_WAIT_SECONDS = 10.0
"""A call waits this long for a locked file."""

_LOCK_POLL = 0.0005
_LOCK_POLL_WHEN_STALLED = 0.01
_GATE_SECONDS = 0.05
_PLACE_CHECK_SECONDS = 1.0

_SETTINGS = """
    PRAGMA synchronous = FULL;
    PRAGMA fullfsync = ON;
    PRAGMA temp_store = MEMORY;
    PRAGMA cache_size = -16384;
    PRAGMA wal_autocheckpoint = 4096;
    PRAGMA journal_size_limit = 67108864;
"""


def try_writing(db: sqlite3.Connection) -> None:
    """SQLite opens a file that it may not write to, and even begins a transaction, without a word."""
    db.execute("DELETE FROM servicebus_schema WHERE false")


class FileConnection:
    """It connects when it is used, and again after `close`. Every method blocks."""

    def __init__(self, path: Path, *, create: bool = False) -> None:
        self._uri = f"{path.as_uri()}?mode={'rwc' if create else 'rw'}"
        self._path = path
        self._db: sqlite3.Connection | None = None
        self._log: int | None = None
        self._inode: int | None = None
        self._place_checked_at = -math.inf
        self._in_use = threading.RLock()
        with _connections_lock:
            _connections.add(self)

    @contextmanager
    def connection(self) -> Iterator[sqlite3.Connection]:
        with self._in_use:
            self._check_place()
            try:
                yield self._db or self._connect()
            except sqlite3.Error as error:
                # A connection that was opened read-only stays so, even when the file no longer is.
                if result_code(error) == sqlite3.SQLITE_READONLY:
                    self.close()
                raise

    @contextmanager
    def transaction(self, deadline: float) -> Iterator[sqlite3.Connection]:
        """Hold the file's write lock. The work is on disk when the block has been left."""
        with self.connection() as db:
            try:
                self._begin(db, deadline)
                yield db
                db.commit()
            finally:
                if db.in_transaction:
                    db.rollback()

    def begin(self, deadline: float) -> sqlite3.Connection:
        """Take the file's write lock until a commit or `close`. A fork meanwhile rolls the work back."""
        with self.connection() as db:
            self._begin(db, deadline)
            try_writing(db)
            return db

    def close(self) -> None:
        with self._in_use:
            if self._log is not None:
                os.close(self._log)
            if self._db is not None:
                self._db.close()
            self._db = self._log = None

    def _check_place(self) -> None:
        """With a write-ahead log SQLite goes on committing to a deleted file, which nobody else can see."""
        if self._inode is not None and time.monotonic() - self._place_checked_at >= _PLACE_CHECK_SECONDS:
            if not self._path.exists() or self._path.stat().st_ino != self._inode:
                raise FileGoneError("it was deleted or replaced while in use")
            self._place_checked_at = time.monotonic()

    def _connect(self) -> sqlite3.Connection:
        db = self._db = sqlite3.connect(
            self._uri, timeout=LOCK_WAIT_SECONDS, uri=True, isolation_level=None, check_same_thread=False
        )
        try:
            db.executescript(_SETTINGS)
            self._inode = self._inode or self._path.stat().st_ino
            # SQLite keeps no lock of its own on the log, so this descriptor cannot disturb one.
            with suppress(FileNotFoundError):
                self._log = os.open(f"{self._path.resolve()}-wal", os.O_RDONLY)
                # Opening may have recovered a commit whose writer was killed before it could sync.
                os.fsync(self._log)
        except BaseException:
            self.close()
            raise
        return db

    def _begin(self, db: sqlite3.Connection, deadline: float) -> None:
        # SQLite's own waiting backs off to 100 ms, in which a busy writer takes the lock again and again.
        db.execute("PRAGMA busy_timeout = 0")
        stalled_at = time.monotonic() + _GATE_SECONDS
        with self._next_in_line(stalled_at):
            while True:
                try:
                    db.execute("BEGIN IMMEDIATE")
                    return
                except sqlite3.OperationalError as error:
                    if result_code(error) != sqlite3.SQLITE_BUSY or time.monotonic() >= deadline:
                        raise
                time.sleep(_LOCK_POLL if time.monotonic() < stalled_at else _LOCK_POLL_WHEN_STALLED)

    @contextmanager
    def _next_in_line(self, give_up_at: float) -> Iterator[None]:
        """A gate stands before the write lock, so that a writer that has just had its turn cannot push in.

        It is only for fairness: when its holder is frozen, the others go around it.
        """
        with ExitStack() as gate:
            while self._log is not None and time.monotonic() < give_up_at:
                try:
                    fcntl.flock(self._log, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    time.sleep(_LOCK_POLL)
                else:
                    gate.callback(fcntl.flock, self._log, fcntl.LOCK_UN)
                    break
            yield


# A child inherits SQLite's belief that it holds the file's locks, but not the locks, and then even a new
# connection can lose commits. So no connection is open across a fork.

_connections: weakref.WeakSet[FileConnection] = weakref.WeakSet()
_connections_lock = threading.Lock()
_paused: list[FileConnection] = []


def _pause_connections() -> None:
    _connections_lock.acquire()
    for file in list(_connections):
        file._in_use.acquire()
        _paused.append(file)
        file.close()


def _resume_connections() -> None:
    while _paused:
        _paused.pop()._in_use.release()
    _connections_lock.release()


os.register_at_fork(
    before=_pause_connections, after_in_parent=_resume_connections, after_in_child=_resume_connections
)
