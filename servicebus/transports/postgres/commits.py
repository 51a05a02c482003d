"""Once an application has committed a send in its own transaction, the workers that relay it are woken.

A `NOTIFY` in that transaction would make it queue for a lock with all others that notify. So a thread asks
the server how the transaction ended, on a connection of its own. If that fails, a poll finds the rows.
"""

import asyncio
import atexit
import os
import time
from concurrent.futures import Future
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, Final

import psycopg
from psycopg import AsyncConnection

from servicebus.drivers.postgres.failures import cause_of
from servicebus.drivers.postgres.pools import ConnectionSource
from servicebus.drivers.postgres.server import Server
from servicebus.drivers.postgres.statements import fetch, to_json
from servicebus.drivers.threads import in_thread, new_queue, run_loop
from servicebus.errors import ServiceBusError
from servicebus.logs import get_logger
from servicebus.transports.postgres.bell import CHANNEL, QUIET_SECONDS, write_ring

log = get_logger(__name__)

# The server folds a transaction's equal notices into one.
_ENDED: Final = f"""
    SELECT id, CASE status WHEN 'committed' THEN pg_notify('{CHANNEL}', ring) END,
        set_config('synchronous_commit', 'off', true)
    FROM jsonb_each_text(%s::jsonb) AS _(id, ring), pg_xact_status(id::xid8) AS status
    WHERE status IS DISTINCT FROM 'in progress'"""
# All in seconds.
_SHORTEST_PAUSE: Final = 0.002
_LONGEST_PAUSE: Final = 0.2
_KEPT_WHILE_IDLE: Final = 30
_PAUSE_AFTER_FAILURE: Final = 1
_WAIT_AT_EXIT: Final = 2

_LAST: Final = ("", "")


class CommitWatch:
    def __init__(self, server: Server) -> None:
        self._server = server
        self._new: SimpleQueue[tuple[str, str]] = new_queue()
        self._thread: tuple[int, Future[None]] | None = None
        """The process that it runs in, and its end."""

    def watch(self, transaction_id: str, name: str) -> None:
        """Ring `name` when the transaction commits. Any thread may call this, and it does not wait."""
        if self._thread is None or self._thread[0] != os.getpid() or self._thread[1].done():
            if self._thread is None:
                atexit.register(self._finish)
            # A forked child must not use the queue that its parent's thread was waiting on.
            self._new = new = new_queue()
            ended = in_thread("servicebus-postgres-commits", lambda: run_loop(self._run(new)))
            self._thread = os.getpid(), ended
        self._new.put((transaction_id, write_ring("", [name])))

    def _finish(self) -> None:
        """Look once more, for a script's last commit. Under gevent, a running thread can crash the exit."""
        assert self._thread is not None
        pid, ended = self._thread
        if pid == os.getpid():
            self._new.put(_LAST)
            deadline = time.monotonic() + _WAIT_AT_EXIT
            while not ended.done() and time.monotonic() < deadline:
                time.sleep(_SHORTEST_PAUSE)

    async def _run(self, new: SimpleQueue[tuple[str, str]]) -> None:
        source = self._server.new_source()
        try:
            async with await source.connect_aside() as connection:
                await _watch(source, connection, new)
        except (psycopg.Error, ServiceBusError) as error:
            log.debug("Workers will find a transaction's sends by polling", reason=cause_of(str(error)))
            await asyncio.sleep(_PAUSE_AFTER_FAILURE)


async def _watch(
    source: ConnectionSource, connection: AsyncConnection[Any], new: SimpleQueue[tuple[str, str]]
) -> None:
    """Nothing else runs on this event loop, so it may block."""
    rings: dict[str, str] = {}
    pause, latest = float(_KEPT_WHILE_IDLE), 0.0
    while True:
        with suppress(Empty):
            rings.update([new.get(timeout=pause)])
            latest = time.monotonic()
            time.sleep(_SHORTEST_PAUSE)
            while True:
                rings.update([new.get_nowait()])
        is_last = rings.pop(_LAST[0], None) is not None
        if not rings:
            return
        with source.deadline(connection):
            ended = await fetch(connection, _ENDED, [to_json(rings)])
        if is_last:
            return
        for transaction_id, *_ in ended:
            del rings[transaction_id]
        if ended:
            time.sleep(QUIET_SECONDS)
        # The longer the newest transaction has been open, the less often the server is asked.
        pause = min(max((time.monotonic() - latest) / 10, _SHORTEST_PAUSE), _LONGEST_PAUSE)
        pause = pause if rings else _KEPT_WHILE_IDLE
