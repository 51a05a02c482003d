"""Tools list the queues of a file as it is."""

import sqlite3
from pathlib import Path
from typing import Final, NamedTuple

from servicebus.drivers.sqlite.diagnostics import examine
from servicebus.ports.diagnostics import Examination
from servicebus.ports.transport import ListedQueue
from servicebus.transports.sqlite import tables

ROLL_CALL_SECONDS: Final = 2.0
"""An idle consumer looks once a second, and registers again if its row is gone."""

_QUEUES: Final = f"""
    SELECT name, (SELECT count(*) FROM servicebus_messages WHERE queue = name AND holder = 0 AND due_at > ?1),
        (SELECT count(*) FROM servicebus_consumers WHERE queue = name),
        (SELECT count(*) FROM servicebus_consumers
            WHERE queue = name AND renewed_at >= ?1 - {tables.LEASE_MILLISECONDS})
    FROM servicebus_routes
    WHERE kind = 'queue' AND name NOT IN (SELECT queue FROM servicebus_routes WHERE kind = 'expiry')
    ORDER BY name"""
_TYPES: Final = "SELECT name FROM servicebus_routes WHERE kind = 'type' AND queue = ? ORDER BY name"
_FORGET_IDLE: Final = """
    DELETE FROM servicebus_consumers AS c WHERE renewed_at < ?
    AND NOT EXISTS (SELECT 1 FROM servicebus_messages WHERE queue = c.queue AND holder = c.id)"""
_HOLDING: Final = """
    SELECT count(*) FROM servicebus_consumers AS c WHERE queue = ?
    AND EXISTS (SELECT 1 FROM servicebus_messages WHERE queue = c.queue AND holder = c.id)"""


class Found(NamedTuple):
    queue: ListedQueue
    unsure: bool
    """Whether its only consumers are silent, and may just be idle."""


def read(path: Path) -> list[Found]:
    found = []

    def look(db: sqlite3.Connection, _: Examination) -> None:
        db.execute("BEGIN")
        for name, delayed, registered, heard in db.execute(_QUEUES, (tables.now(),)).fetchall():
            types = [it for (it,) in db.execute(_TYPES, (name,))]
            waiting = tables.depth(db, name)
            # One that holds messages renews its lease, so its silence does say that it is dead.
            [(holding,)] = db.execute(_HOLDING, (name,))
            unsure = not heard and registered > holding
            consumers = None if unsure and not waiting else heard
            found.append(Found(ListedQueue(name, types, waiting, delayed, consumers), unsure))

    examine(path, tables.SCHEMA, look)
    return found


def forget_idle_consumers(db: sqlite3.Connection) -> None:
    db.execute(_FORGET_IDLE, (tables.now() - tables.LEASE_MILLISECONDS,))
