"""Consumers run these statements. One row leases all the messages that a consumer holds."""

import sqlite3
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from servicebus.drivers.sqlite import json_text, select_json
from servicebus.transports.deliveries import Message
from servicebus.transports.sqlite.tables import FLAGS, LEASE_MILLISECONDS, UNTIMED, now, unpack

_CLAIM_BYTES = 16 * 1024 * 1024

_FREE = "FROM servicebus_messages WHERE queue = :queue AND holder = 0"
# Short walks along the index, whatever the backlog. The last two find only damaged rows.
_FRONT = f"""
    SELECT id FROM (SELECT id {_FREE} AND due_at = 0 ORDER BY id LIMIT :limit)
    UNION ALL
    SELECT id FROM (SELECT id {_FREE} AND due_at > 0 AND due_at <= :now ORDER BY due_at LIMIT :limit)
    UNION ALL
    SELECT id FROM (SELECT id {_FREE} AND due_at < 0 LIMIT :limit)
    UNION ALL
    SELECT id FROM (SELECT id {_FREE} AND {UNTIMED} LIMIT :limit)"""
# Held by a consumer that has no row, so that nobody would ever find it silent.
_ORPHANS = """
    SELECT id FROM servicebus_messages WHERE queue = :queue AND holder < 0
    UNION ALL
    SELECT id FROM servicebus_messages WHERE queue = :queue AND holder > 0
        AND holder NOT IN (SELECT id FROM servicebus_consumers WHERE queue = :queue)"""
_LOOK = f"""
    SELECT json_array(count(*), min(id), (
        SELECT min(due_at) {_FREE} AND due_at > :now AND due_at < 1e18
    ), EXISTS ({_ORPHANS}), json((
        SELECT json_group_array(json_array(c.id, CAST(prefetch AS INTEGER), CAST(renewed_at AS INTEGER), (
            SELECT count(*) FROM servicebus_messages WHERE queue = :queue AND holder = c.id
        ))) FROM servicebus_consumers AS c WHERE queue = :queue
    ))) FROM ({_FRONT})"""
_CLAIM = f"""
    UPDATE servicebus_messages SET holder = :holder WHERE id IN (
        SELECT id FROM (
            SELECT id, sum(size) OVER (ORDER BY id) - size AS bytes_ahead FROM (
                SELECT id, length(body) + length(properties) AS size FROM servicebus_messages
                WHERE id IN ({_FRONT}) ORDER BY id LIMIT :limit
            )
        ) WHERE bytes_ahead < {_CLAIM_BYTES}
    )"""
_HELD_BESIDES = "queue = ? AND holder = ? AND id NOT IN (SELECT value FROM json_each(?))"
_FETCH = f"""
    SELECT json_group_array(json_array(id, {FLAGS}, hex(properties), hex(body)))
    FROM servicebus_messages WHERE {_HELD_BESIDES}"""
_GIVE_BACK = f"UPDATE servicebus_messages SET holder = 0 WHERE {_HELD_BESIDES}"
_ACK = "DELETE FROM servicebus_messages WHERE id IN (SELECT value FROM json_each(?)) AND holder = ?"
_REGISTER = "INSERT INTO servicebus_consumers (queue, prefetch, renewed_at) VALUES (?, ?, ?)"
_RENEW = "UPDATE servicebus_consumers SET prefetch = ?, renewed_at = ? WHERE id = ?"
_UNREGISTER = """
    DELETE FROM servicebus_consumers WHERE id = ?1 AND (?2 IS NULL OR CAST(renewed_at AS INTEGER) = ?2)"""
_FREE_ORPHANS = f"UPDATE servicebus_messages SET holder = 0, redelivered = 1 WHERE id IN ({_ORPHANS})"
_REDELIVER = "UPDATE servicebus_messages SET holder = 0, redelivered = 1 WHERE queue = ? AND holder = ?"


class Holder(NamedTuple):
    id: int
    prefetch: int
    renewed_at: int
    held: int

    def is_silent(self, at: int) -> bool:
        # Either way, since the clock may have been set back.
        return abs(at - self.renewed_at) > LEASE_MILLISECONDS


class View(NamedTuple):
    at: int
    waiting: int
    """They are counted only as far as the consumers could take them."""
    first: int | None
    next_due: int | None
    orphans: bool
    holders: list[Holder]


def look(db: sqlite3.Connection, queue: str, limit: int) -> View:
    at = now()
    found = select_json(db, _LOOK, {"queue": queue, "now": at, "limit": limit})
    waiting, first, next_due, orphans, holders = found
    return View(at, waiting, first, next_due, bool(orphans), [Holder(*holder) for holder in holders])


def fair_share(waiting: int, held: int, room: int, peers: Sequence[Holder]) -> int:
    """A consumer takes this many, so that all end up holding about as many as each other."""
    takers = [peer for peer in peers if peer.held < peer.prefetch]
    if not takers:
        return room
    level = -(-(waiting + held + sum(peer.held for peer in takers)) // (len(takers) + 1))
    beyond_their_room = waiting - sum(peer.prefetch - peer.held for peer in takers)
    return max(0, min(room, max(level - held, beyond_their_room)))


def fetch(db: sqlite3.Connection, queue: str, holder: int | None, besides: Collection[int]) -> list[Message]:
    found = sorted(select_json(db, _FETCH, (queue, holder, json_text(besides))))
    return [
        unpack(n, sent, again, untimed, bytes.fromhex(p), bytes.fromhex(b))
        for n, sent, again, untimed, p, b in found
    ]


@dataclass(slots=True)
class LeaseCommit:
    """One commit does all that a consumer has to write, and renews its lease."""

    queue: str
    holder: int | None
    prefetch: int
    acks: Sequence[int]
    claim: int = 0
    evict: Sequence[Holder] = ()
    free_orphans: bool = False
    keep_only: Collection[int] | None = None
    """Give the other messages back as if they had never been claimed."""
    leave: bool = False

    def __call__(self, db: sqlite3.Connection) -> tuple[int, int]:
        """The result is the consumer's id, which is new if it lost its lease, and how many it claimed."""
        holder, at = self.holder, now()
        if holder is None or not db.execute(_RENEW, (self.prefetch, at, holder)).rowcount:
            holder = db.execute(_REGISTER, (self.queue, self.prefetch, at)).lastrowid or 0
        if self.acks:
            db.execute(_ACK, (json_text(self.acks), holder))
        if self.keep_only is not None:
            db.execute(_GIVE_BACK, (self.queue, holder, json_text(self.keep_only)))
        for peer in self.evict:
            self._unregister(db, peer.id, unless_renewed_since=peer.renewed_at)
        if self.free_orphans:
            db.execute(_FREE_ORPHANS, {"queue": self.queue})
        if self.leave:
            self._unregister(db, holder)
        if not self.claim:
            return holder, 0
        claim = {"queue": self.queue, "holder": holder, "now": at, "limit": self.claim}
        return holder, db.execute(_CLAIM, claim).rowcount

    def _unregister(
        self, db: sqlite3.Connection, holder: int, unless_renewed_since: int | None = None
    ) -> None:
        if db.execute(_UNREGISTER, (holder, unless_renewed_since)).rowcount:
            db.execute(_REDELIVER, (self.queue, holder))
