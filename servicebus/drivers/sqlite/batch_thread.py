"""A thread runs the calls that came while it was busy as one batch, and gives each its own result."""

import asyncio
import queue
import sqlite3
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from servicebus.drivers.batching import Call, Result, Verdict, resolve
from servicebus.drivers.sqlite import connection
from servicebus.drivers.sqlite.failures import outage_advice
from servicebus.drivers.threads import in_thread, new_queue

Operation: TypeAlias = Callable[[sqlite3.Connection, Sequence[Call]], Sequence[Result | Exception]]
"""It serves a batch's calls of one kind, in order. If it raises, it is rolled back and may run again."""

_LARGEST_BATCH = 4096
_WATCH_SECONDS = 0.075


class Job(NamedTuple):
    operation: Operation[Any, Any]
    call: Any
    verdict: Verdict
    outage: Callable[[Exception], Exception]
    """It words the error for a file that cannot be used."""
    submitted_at: float


class BatchThread:
    """A writer commits each batch as one transaction. A reader sees only what is committed and synced."""

    def __init__(self, path: Path, *, writes: bool) -> None:
        self.listeners: set[threading.Event] = set()
        """Each is set after a batch, and soon after a commit by another process."""
        self._version: object = None
        self._path = path
        self._writes = writes
        self._jobs: queue.SimpleQueue[Job | None] = new_queue()
        name = f"servicebus-sqlite-{'writer' if writes else 'reader'}"
        self.ended = in_thread(name, self._work)

    def submit(self, job: Job) -> None:
        self._jobs.put(job)

    def finish(self) -> None:
        """End the thread, and close its connection, once the jobs submitted so far are done."""
        self._jobs.put(None)

    def _work(self) -> None:
        with closing(connection.FileConnection(self._path)) as file:
            while self._serve_batch(file):
                pass

    def _serve_batch(self, file: connection.FileConnection) -> bool:
        taken = [self._next_job(file)]
        taken += [self._jobs.get() for _ in range(min(self._jobs.qsize(), _LARGEST_BATCH - 1))]
        if jobs := [job for job in taken if job is not None]:
            _announce(self._settle(file, jobs))
            self._tell_listeners()
        return len(jobs) == len(taken)

    def _next_job(self, file: connection.FileConnection) -> Job | None:
        while self.listeners:
            try:
                return self._jobs.get(timeout=_WATCH_SECONDS)
            except queue.Empty:
                self._watch(file)
        return self._jobs.get()

    def _watch(self, file: connection.FileConnection) -> None:
        """Look once for all listeners. If the file is unusable, they find that out by themselves."""
        with suppress(sqlite3.Error, OSError), file.connection() as db:
            seen, self._version = self._version, db.execute("PRAGMA data_version").fetchall()
            if self._version != seen:
                self._tell_listeners()

    def _tell_listeners(self) -> None:
        for listener in self.listeners.copy():
            listener.set()

    def _settle(self, file: connection.FileConnection, jobs: list[Job]) -> list[tuple[Job, Any]]:
        try:
            return self._run(file, jobs)
        except Exception as error:
            if outage_advice(error):
                return [(job, job.outage(error)) for job in jobs]
            if len(jobs) == 1:
                return [(jobs[0], error)]
        # Some call is at fault. Halving finds it in a few commits, and keeps the others in order.
        half = len(jobs) // 2
        return self._settle(file, jobs[:half]) + self._settle(file, jobs[half:])

    def _run(self, file: connection.FileConnection, jobs: list[Job]) -> list[tuple[Job, Any]]:
        kinds: defaultdict[Operation[Any, Any], list[Job]] = defaultdict(list)
        for job in jobs:
            kinds[job.operation].append(job)
        outcomes: list[tuple[Job, Any]] = []
        deadline = jobs[0].submitted_at + connection.LOCK_WAIT_SECONDS
        with file.transaction(deadline) if self._writes else file.connection() as db:
            for operation, alike in kinds.items():
                outcomes += zip(alike, operation(db, [job.call for job in alike]), strict=True)
        return outcomes


def _announce(outcomes: list[tuple[Job, Any]]) -> None:
    by_loop: defaultdict[asyncio.AbstractEventLoop, list[tuple[Verdict, Any]]] = defaultdict(list)
    for job, outcome in outcomes:
        if isinstance(job.verdict, asyncio.Future):
            by_loop[job.verdict.get_loop()].append((job.verdict, outcome))
        else:
            resolve([(job.verdict, outcome)])
    for loop, waiting in by_loop.items():
        with suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(resolve, waiting)
