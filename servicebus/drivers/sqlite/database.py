"""All adapters on one file in one process share a writer, and so share its syncs."""

import asyncio
import concurrent.futures
import os
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, TypeVar

from servicebus.drivers.batching import Call, Result, Verdict
from servicebus.drivers.sqlite import connection
from servicebus.drivers.sqlite.batch_thread import BatchThread, Job, Operation
from servicebus.drivers.sqlite.failures import outage_advice
from servicebus.drivers.sqlite.own_thread import on_own_thread
from servicebus.drivers.sqlite.schema import Schema, refusing_for_good
from servicebus.drivers.threads import wait_for
from servicebus.errors import UnavailableError, UsageError

_V = TypeVar("_V", bound=Verdict)


class _File:
    def __init__(self, path: Path) -> None:
        self.writer = BatchThread(path, writes=True)
        self.reader = BatchThread(path, writes=False)
        self.databases: set[Database] = set()


_files: dict[Path, _File] = {}
_lock = threading.RLock()


def _forget_the_parents_threads() -> None:
    global _lock
    _lock = threading.RLock()
    _files.clear()


os.register_at_fork(after_in_child=_forget_the_parents_threads)


class Database:
    """It is open from the first `open` to the last `close`, in any thread, loop or forked child."""

    def __init__(self, path: Path, schema: Schema, unavailable: type[UnavailableError]) -> None:
        self.path = path
        self._schema = schema
        self._unavailable = unavailable
        self._users = 0

    async def open(self) -> None:
        with self.translating_outages():
            await on_own_thread(self._schema.install, self.path)
        self.retain()

    async def check_writable(self) -> None:
        """A starting worker asks this. `open` does not, since a reader has no need to write."""

        def check() -> None:
            with refusing_for_good(self.path), closing(connection.FileConnection(self.path)) as file:
                file.begin(time.monotonic() + connection.LOCK_WAIT_SECONDS)

        with self.translating_outages():
            await on_own_thread(check)

    async def close(self) -> None:
        """The last to close waits for the calls made so far."""
        if (file := self._let_go()) is not None:
            # It starts no thread, which Python 3.12 would refuse at exit.
            await asyncio.wrap_future(_finish(file))
            file.reader.ended.join()
            file.writer.ended.join()

    def retain(self) -> None:
        """Keep an open database open until `release`."""
        with _lock:
            self._users += 1
            self._file()

    def release(self) -> None:
        """Do as `close` does, from a thread."""
        if (file := self._let_go()) is not None:
            wait_for(_finish(file))

    def write(self, operation: Operation[Call, Result], call: Call) -> asyncio.Future[Result]:
        """The call is queued at once, in order, and is done when it is on disk."""
        return self._submit(operation, call, asyncio.get_running_loop().create_future(), writes=True)

    def read(self, operation: Operation[Call, Result], call: Call) -> asyncio.Future[Result]:
        return self._submit(operation, call, asyncio.get_running_loop().create_future(), writes=False)

    def change(self, work: Callable[[sqlite3.Connection], Result]) -> asyncio.Future[Result]:
        """Queue work that shares a commit with other calls, but no statement."""
        return self.write(_one_by_one, work)

    def query(self, work: Callable[[sqlite3.Connection], Result]) -> asyncio.Future[Result]:
        return self.read(_one_by_one, work)

    def change_blocking(self, work: Callable[[sqlite3.Connection], Result]) -> Result:
        return self._submit(_one_by_one, work, concurrent.futures.Future[Result](), writes=True).result()

    @contextmanager
    def signalling_commits(self, event: threading.Event) -> Iterator[None]:
        """Set the event whenever the file has been written to."""
        with _lock:
            listeners = self._file().writer.listeners
        listeners.add(event)
        try:
            yield
        finally:
            listeners.discard(event)

    @contextmanager
    def translating_outages(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if outage_advice(error):
                raise self.outage(error) from error
            raise

    def outage(self, error: Exception) -> Exception:
        cause = str(error) or "out of memory"
        return self._unavailable(
            f"The SQLite file {self.path} cannot be used now: {cause}. {outage_advice(error)}"
        )

    def _submit(self, operation: Operation[Any, Any], call: object, verdict: _V, *, writes: bool) -> _V:
        with _lock:
            thread = self._file().writer if writes else self._file().reader
            thread.submit(Job(operation, call, verdict, self.outage, time.monotonic()))
        return verdict

    def _file(self) -> _File:
        if not self._users:
            raise UsageError(
                f"The SQLite {self._schema.part} at {self.path} is not open. Use it inside `async with`."
            )
        if (file := _files.get(self.path)) is None:
            file = _files[self.path] = _File(self.path)
        file.databases.add(self)
        return file

    def _let_go(self) -> _File | None:
        """Give the file, if nothing in this process uses it any more."""
        with _lock:
            file = self._file()
            self._users -= 1
            if not self._users:
                file.databases.remove(self)
            return None if file.databases else _files.pop(self.path)


def _finish(file: _File) -> concurrent.futures.Future[None]:
    """The writer closes last: two connections that close at once may each leave the log to the other."""
    file.reader.ended.add_done_callback(lambda _: file.writer.finish())
    file.reader.finish()
    return file.writer.ended


def _one_by_one(db: sqlite3.Connection, works: Sequence[Callable[[sqlite3.Connection], Any]]) -> list[Any]:
    return [work(db) for work in works]
