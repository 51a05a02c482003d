"""This module adds SQLite to the consumer's shell: it polls, shares fairly, and evicts silent peers.

It reads without the write lock, and commits only when it has something to write.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

from servicebus.drivers.sqlite import Database, FileConnection
from servicebus.drivers.sqlite.failures import is_altered
from servicebus.errors import BrokerUnavailableError
from servicebus.logs import get_logger
from servicebus.ports.transport import IDelivery
from servicebus.transports.leasing import LeasingConsumer, Request
from servicebus.transports.sqlite import leases
from servicebus.transports.sqlite.leases import Holder, LeaseCommit, View

log = get_logger(__name__)

# All in seconds.
_BUSY_POLL = 0.002
_IDLE_POLL = 0.05
_QUIET_POLL = 1.0
"""With nothing waiting or held, only a commit or a due time brings work. This one is for a changed clock."""
_RENEW_EVERY = 1.0
_LAST_CHANCE = 1.5
"""A silent consumer has this long to renew, once the file is known to be writable."""
_COURTESY = 0.15
"""Messages are left this long for a consumer with a better right to them."""


class SqliteConsumer(LeasingConsumer):
    _NAME = "sqlite"
    _OUTAGES = (BrokerUnavailableError,)
    _OUTAGE_PAUSE = 0.5

    def __init__(
        self, database: Database, queue: str, receive: Callable[[IDelivery], None], prefetch: int
    ) -> None:
        super().__init__(queue, receive, prefetch)
        self._database = database
        self._reader = FileConnection(database.path)
        self._holder: int | None = None
        """This changes when the lease is lost, and with it every message held."""
        self._unread = self._gave_back = False
        self._renewed = 0.0
        self._capacity = prefetch
        self._pause = _BUSY_POLL
        self._suspects: dict[Holder, float] = {}
        self._left_for_others: tuple[int | None, float] = (None, 0.0)
        database.retain()

    @contextmanager
    def _resources(self) -> Iterator[None]:
        try:
            with closing(self._reader), self._database.signalling_commits(self._news):
                yield
        finally:
            self._database.release()

    def _round_trip(self, request: Request) -> float | None:
        with self._database.translating_outages():
            if self._unread:  # An outage came between the claim and the reading.
                self._read_claimed()
                return None
            view = None
            if not request.stopped:
                with self._reader.connection() as db:
                    view = leases.look(db, self._queue, self._capacity)
            busy = self._commit(request, view) or not self._connected
        self._pause = _BUSY_POLL if busy else min(self._pause * 1.5, _IDLE_POLL)
        if self._pause < _IDLE_POLL or view is None or view.waiting or any(it.held for it in view.holders):
            return self._pause
        return _QUIET_POLL if view.next_due is None else min((view.next_due - view.at) / 1000, _QUIET_POLL)

    def _on_outage(self, error: Exception, *, first: bool) -> None:
        if error.__cause__ and is_altered(error.__cause__):
            raise error  # Waiting brings no table back.
        if first or self._closing.is_set():
            log.warning("Queue unavailable", queue=self._queue, reason=str(error))
        self._suspects.clear()

    def _commit(self, request: Request, view: View | None) -> bool:
        """Write what needs writing, and say whether any message was acknowledged or claimed."""
        prefetch = 0 if request.stopped else self._prefetch
        commit = LeaseCommit(self._queue, self._holder, prefetch, request.acks, leave=request.closing)
        needed = request.closing or not self._connected
        new_suspects: list[Holder] = []
        if view is not None:
            self._plan_claim(commit, view, request.room)
            new_suspects = self._plan_evictions(commit, view)
            commit.free_orphans = view.orphans
            needed = needed or view.orphans or all(holder.id != self._holder for holder in view.holders)
        elif not self._gave_back:
            commit.keep_only, needed = list(self._held.keys() - request.unseen), True
        renewal_due = self._held and time.monotonic() - self._renewed >= _RENEW_EVERY
        if not (needed or request.acks or renewal_due or commit.claim or commit.evict or new_suspects):
            return False

        holder, claimed = self._database.change_blocking(commit)
        self._renewed = time.monotonic()
        self._suspects |= dict.fromkeys(new_suspects, self._renewed)
        self._gave_back = request.stopped
        self._settled(request)
        if holder != self._holder:
            self._lost()
            self._holder = holder
        if claimed:
            self._read_claimed()
        return bool(request.acks or claimed)

    def _read_claimed(self) -> None:
        """Reading is slow for large bodies, so it is done without the write lock."""
        self._unread = True
        with self._reader.connection() as db:
            self._claimed(leases.fetch(db, self._queue, self._holder, list(self._held)))
        self._unread = False

    def _plan_claim(self, commit: LeaseCommit, view: View, room: int) -> None:
        self._capacity = max(self._prefetch, sum(holder.prefetch for holder in view.holders))
        if not (room and view.waiting):
            return
        # One that holds nothing does not renew, so its silence says nothing.
        peers = [p for p in view.holders if p.id != self._holder and not (p.held and p.is_silent(view.at))]
        commit.claim = leases.fair_share(view.waiting, self._prefetch - room, room, peers)
        if commit.claim:
            return
        first, since = self._left_for_others
        if first != view.first:
            self._left_for_others = (view.first, time.monotonic())
        elif time.monotonic() - since >= _COURTESY:
            # Nobody came. If an idle one is alive after all, it registers again and has lost nothing.
            commit.claim = room
            commit.evict = [peer for peer in peers if not peer.held and peer.is_silent(view.at)]

    def _plan_evictions(self, commit: LeaseCommit, view: View) -> list[Holder]:
        """A locked file or a suspended machine silences everyone, so silence alone evicts no one.

        The result is the newly silent. Their last chance starts once this consumer has been able to write.
        """
        silent = [p for p in view.holders if p.id != self._holder and p.held and p.is_silent(view.at)]
        self._suspects = {peer: since for peer, since in self._suspects.items() if peer in silent}
        lapsed = [peer for peer, since in self._suspects.items() if time.monotonic() - since >= _LAST_CHANCE]
        commit.evict = [*commit.evict, *lapsed]
        return [peer for peer in silent if peer not in self._suspects]
