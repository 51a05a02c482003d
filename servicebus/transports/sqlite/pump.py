"""A consumer's thread. It claims, acknowledges and renews whatever the event loop is doing."""

import threading
import time
from collections import deque
from collections.abc import Callable, Collection
from contextlib import closing

from servicebus.drivers.sqlite import Database, Link
from servicebus.drivers.sqlite.failures import is_altered
from servicebus.errors import BrokerUnavailableError
from servicebus.logs import get_logger
from servicebus.transports.sqlite import leases
from servicebus.transports.sqlite.leases import Holder, Turn, View
from servicebus.transports.sqlite.tables import Message

log = get_logger(__name__)

# All in seconds.
_BUSY_POLL = 0.002
_IDLE_POLL = 0.05
_QUIET_POLL = 1.0
"""With nothing waiting or held, only a commit or a due time brings work. This one is for a changed clock."""
_OUTAGE_POLL = 0.5
_RENEW_EVERY = 1.0
_LAST_CHANCE = 1.5
"""How long a silent consumer has to renew once the file is known to be writable."""
_COURTESY = 0.15
"""How long messages are left for a consumer with a better right to them."""


class Pump:
    """`run` is the thread's. The other methods, and reading `holder` and `active`, are for the event loop."""

    def __init__(
        self, database: Database, queue: str, prefetch: int, deliver: Callable[[int, list[Message]], None]
    ) -> None:
        self.holder: int | None = None
        """Changes when the lease is lost, and with it every message held."""
        self.active = True
        self._database = database
        self._queue = queue
        self._prefetch = prefetch
        self._deliver = deliver
        self._wake = threading.Event()
        self._acks: deque[tuple[int, int]] = deque()
        self._keep_only: Collection[int] | None = None
        self._leaving = False

        self._held: set[int] = set()
        self._unfetched = False
        self._stopped = False
        self._renewed = 0.0
        self._capacity = prefetch
        self._longest_pause = _IDLE_POLL
        self._suspects: dict[Holder, float] = {}
        self._left_for_others: tuple[int | None, float] = (None, 0.0)

    def ack(self, holder: int, message_id: int) -> None:
        self._acks.append((holder, message_id))
        if not self._wake.is_set():
            self._wake.set()

    def stop(self, delivered: Collection[int]) -> None:
        """Claim no more, and give back what has been claimed but not delivered."""
        self._keep_only = delivered
        self._wake.set()

    def leave(self) -> None:
        """After `stop`: write out the acknowledgements, return the other messages and end."""
        self._leaving = True
        self._wake.set()

    def run(self) -> None:
        pause = _BUSY_POLL
        with closing(Link(self._database.path)) as link, self._database.signalling_commits(self._wake):
            while True:
                self._wake.clear()
                leaving = self._leaving
                try:
                    with self._database.translating_outages():
                        worked = self._step(link, leaving)
                except BrokerUnavailableError as error:
                    if error.__cause__ and is_altered(error.__cause__):
                        raise  # Waiting brings no table back.
                    if self.active or leaving:
                        log.warning("Queue unavailable", queue=self._queue, reason=str(error))
                    self.active = False
                    if leaving:
                        return
                    self._suspects.clear()
                    time.sleep(_OUTAGE_POLL)
                    continue
                if leaving:
                    return
                self.active = True
                pause = _BUSY_POLL if worked else min(pause * 1.5, _IDLE_POLL)
                self._wake.wait(pause if pause < _IDLE_POLL else self._longest_pause)

    def _step(self, link: Link, leaving: bool) -> bool:
        self._hand_over(link)
        # Read before the acknowledgements, so that none made before the stop is missed.
        keep_only = self._keep_only
        acks = self._acks.copy()
        turn = Turn(
            queue=self._queue,
            holder=self.holder,
            prefetch=self._prefetch if keep_only is None else 0,
            acks=[message_id for holder, message_id in acks if holder == self.holder],
            keep_only=None if self._stopped else keep_only,
            leave=leaving,
        )
        needed = leaving or turn.keep_only is not None or not self.active
        new_suspects: list[Holder] = []
        self._longest_pause = _IDLE_POLL
        if keep_only is None:
            with link.connection() as db:
                view = leases.look(db, self._queue, self._capacity)
            self._plan_pause(view)
            self._plan_claim(turn, view)
            new_suspects = self._plan_evictions(turn, view)
            turn.free_orphans = view.orphans
            needed = needed or view.orphans or all(holder.id != self.holder for holder in view.holders)
        renewal_due = self._held and time.monotonic() - self._renewed >= _RENEW_EVERY
        if not (needed or acks or renewal_due or turn.claim or turn.evict or new_suspects):
            return False

        holder, claimed = self._database.change_blocking(turn)
        self._renewed = time.monotonic()
        self._suspects |= dict.fromkeys(new_suspects, self._renewed)
        for _ in acks:
            self._acks.popleft()
        self._held.difference_update(turn.acks)
        if turn.keep_only is not None:
            self._held.intersection_update(turn.keep_only)
            self._stopped = True
        if holder != self.holder:
            self._take_new_lease(holder)
        self._unfetched = claimed > 0
        self._hand_over(link)
        return bool(acks or claimed)

    def _plan_pause(self, view: View) -> None:
        if not (view.waiting or any(holder.held for holder in view.holders)):
            until_due = _QUIET_POLL if view.next_due is None else (view.next_due - view.at) / 1000
            self._longest_pause = min(until_due, _QUIET_POLL)

    def _plan_claim(self, turn: Turn, view: View) -> None:
        self._capacity = max(self._prefetch, sum(holder.prefetch for holder in view.holders))
        held = len(self._held) - len(turn.acks)
        room = self._prefetch - held
        if not (room and view.waiting):
            return
        # One that holds nothing does not renew, so its silence says nothing.
        peers = [p for p in view.holders if p.id != self.holder and not (p.held and p.is_silent(view.at))]
        turn.claim = leases.fair_share(view.waiting, held, room, peers)
        if turn.claim:
            return
        first, since = self._left_for_others
        if first != view.first:
            self._left_for_others = (view.first, time.monotonic())
        elif time.monotonic() - since >= _COURTESY:
            # Nobody came. If an idle one is alive after all, it registers again and has lost nothing.
            turn.claim = room
            turn.evict = [peer for peer in peers if not peer.held and peer.is_silent(view.at)]

    def _plan_evictions(self, turn: Turn, view: View) -> list[Holder]:
        """A locked file or a suspended machine silences everyone, so silence alone evicts no one.

        Gives the newly silent, whose last chance starts once this consumer has itself been able to write.
        """
        silent = [p for p in view.holders if p.id != self.holder and p.held and p.is_silent(view.at)]
        self._suspects = {peer: since for peer, since in self._suspects.items() if peer in silent}
        lapsed = [peer for peer, since in self._suspects.items() if time.monotonic() - since >= _LAST_CHANCE]
        turn.evict = [*turn.evict, *lapsed]
        return [peer for peer in silent if peer not in self._suspects]

    def _take_new_lease(self, holder: int) -> None:
        if self._held:
            log.warning(
                "This worker was silent for too long, and its messages went back to the queue",
                queue=self._queue,
                messages=len(self._held),
            )
        self._held.clear()
        self.holder = holder

    def _hand_over(self, link: Link) -> None:
        """Read what was claimed. This is slow for large bodies, so it is done without the write lock."""
        if self._unfetched and self.holder is not None:
            with link.connection() as db:
                messages = leases.fetch(db, self._queue, self.holder, self._held)
            self._unfetched = False
            self._held.update(message.id for message in messages)
            self._deliver(self.holder, messages)
