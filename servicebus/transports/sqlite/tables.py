"""Senders and browsers run these statements on the queues' tables. Times are milliseconds since 1970, UTC."""

import sqlite3
import time
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Literal, NamedTuple, TypeAlias

from servicebus.drivers.sqlite import Schema, execute_rows, json_text, select_json, select_rows
from servicebus.errors import QueueNotFoundError
from servicebus.messages import headers as h
from servicebus.ports.diagnostics import Examination, QueueFacts
from servicebus.transports.deliveries import Message
from servicebus.transports.packing import DAMAGED_ROW, unpack_fields

Route: TypeAlias = tuple[Literal["queue", "type"], str]

LEASE_MILLISECONDS = 3000
"""A consumer that holds messages may be silent for this long."""

SCHEMA = Schema(
    "transport",
    version=1,
    statements=[
        # A queue exists if it has a route of kind 'queue' to itself. A route of kind 'type' subscribes it.
        """CREATE TABLE servicebus_routes (
            kind TEXT NOT NULL,
            name TEXT NOT NULL,
            queue TEXT NOT NULL,
            PRIMARY KEY (kind, name, queue)
        ) WITHOUT ROWID""",
        # `holder` is a consumer's id, or 0. `due_at` is 0 unless delayed, so that setting the clock cannot
        # hide or reorder other messages. Ids are never reused, so a late acknowledgement cannot hit another.
        """CREATE TABLE servicebus_messages (
            id INTEGER PRIMARY KEY AUTOINCREMENT,
            queue TEXT NOT NULL,
            holder INTEGER NOT NULL DEFAULT 0,
            due_at INTEGER NOT NULL,
            published INTEGER NOT NULL,
            redelivered INTEGER NOT NULL DEFAULT 0,
            properties BLOB NOT NULL,
            body BLOB NOT NULL
        )""",
        "CREATE INDEX servicebus_messages_in_line ON servicebus_messages (queue, holder, due_at)",
        """CREATE TABLE servicebus_consumers (
            id INTEGER PRIMARY KEY AUTOINCREMENT,
            queue TEXT NOT NULL,
            prefetch INTEGER NOT NULL,
            renewed_at INTEGER NOT NULL
        )""",
        "CREATE INDEX servicebus_consumers_by_queue ON servicebus_consumers (queue)",
    ],
)

# SQLite lets any column hold any type, and sorts text and blobs after all numbers.
UNTIMED = "due_at >= ''"
FLAGS = f"published IS 1, redelivered IS 1, {UNTIMED}"

_ROUTES = """
    SELECT json_group_array(json_array(column1, queue))
    FROM {rows} CROSS JOIN servicebus_routes ON kind = column2 AND name = column3"""
_ENQUEUE = "INSERT INTO servicebus_messages (queue, due_at, published, properties, body) SELECT * FROM {rows}"
_DECLARE = "INSERT INTO servicebus_routes SELECT * FROM {rows} WHERE true ON CONFLICT DO NOTHING"
# A dead consumer's messages count as waiting even while no other consumer is there to take them back.
_IS_WAITING = f"""
    queue = :queue AND due_at <= :now AND holder IN (
        SELECT 0 UNION ALL
        SELECT id FROM servicebus_consumers WHERE queue = :queue AND renewed_at < :now - {LEASE_MILLISECONDS}
    )"""
_AMONG_WAITING = (
    f"servicebus_messages NOT INDEXED WHERE id IN (SELECT value FROM json_each(:ids)) AND {_IS_WAITING}"
)


class Post(NamedTuple):
    route: Route
    due_at: int
    properties: bytes
    body: bytes


def now() -> int:
    return time.time_ns() // 1_000_000


def unpack(
    message_id: int, published: int, redelivered: int, untimed: int, packed: bytes, body: bytes
) -> Message:
    envelope = unpack_fields(packed, body)
    if untimed:
        envelope = envelope.with_headers({h.UNREADABLE: f"{DAMAGED_ROW} (due_at is not a number)"})
    return Message(message_id, envelope, bool(published), bool(redelivered))


def declare(db: sqlite3.Connection, routes: Sequence[tuple[str, str, str]]) -> None:
    execute_rows(db, _DECLARE, routes)


def unsubscribe(db: sqlite3.Connection, queue: str, type_name: str) -> bool:
    require(db, queue)
    sql = "DELETE FROM servicebus_routes WHERE kind = 'type' AND name = ? AND queue = ?"
    return db.execute(sql, (type_name, queue)).rowcount > 0


def remove(db: sqlite3.Connection, queue: str) -> None:
    for table in ("servicebus_routes", "servicebus_messages", "servicebus_consumers"):
        db.execute(f"DELETE FROM {table} WHERE queue = ?", (queue,))


def require(db: sqlite3.Connection, queue: str) -> None:
    if not select_rows(db, _ROUTES, [(0, "queue", queue)]):
        raise QueueNotFoundError.of(queue)


def insert(db: sqlite3.Connection, rows: Sequence[tuple[str, int, int, bytes, bytes]]) -> None:
    execute_rows(db, _ENQUEUE, rows)


def enqueue(db: sqlite3.Connection, posts: Sequence[Post]) -> list[Exception | None]:
    routes = list({post.route for post in posts})
    queues = defaultdict(list)
    for index, queue in select_rows(db, _ROUTES, [(index, *route) for index, route in enumerate(routes)]):
        queues[routes[index]].append(queue)
    copies = [
        (queue, due_at, int(route[0] == "type"), properties, body)
        for route, due_at, properties, body in posts
        for queue in queues[route]
    ]
    insert(db, copies)
    return [
        QueueNotFoundError.of(post.route[1]) if post.route[0] == "queue" and not queues[post.route] else None
        for post in posts
    ]


def depth(db: sqlite3.Connection, queue: str) -> int:
    return depth_and_newest(db, queue)[0]


def depth_and_newest(db: sqlite3.Connection, queue: str) -> tuple[int, int]:
    require(db, queue)
    sql = f"SELECT count(*), coalesce(max(id), 0) FROM servicebus_messages WHERE {_IS_WAITING}"
    [(count, newest)] = db.execute(sql, {"queue": queue, "now": now()}).fetchall()
    return count, newest


def claim_turn(db: sqlite3.Connection, queue: str, holder: str, milliseconds: int, new: bool) -> bool:
    """A route of kind 'turn' has for its name the time when it lapses, and its holder."""
    turn, at = "FROM servicebus_routes WHERE kind = 'turn' AND queue = ?", now()
    [(name,)] = db.execute(f"SELECT coalesce(max(name), '0 ') {turn}", (queue,)).fetchall()
    until, _, owner = name.partition(" ")
    # It may be far ahead, if the clock was set back.
    if owner != holder and not (new and not at < int(until) <= at + 2 * milliseconds):
        return False
    db.execute(f"DELETE {turn}", (queue,))
    if milliseconds:
        declare(db, [("turn", f"{at + milliseconds} {holder}", queue)])
    return True


def survey(queues: Mapping[str, Collection[str]], db: sqlite3.Connection, found: Examination) -> None:
    alive = "SELECT count(*) FROM servicebus_consumers WHERE queue = ? AND renewed_at >= ?"
    for queue, types in queues.items():
        routes = set(db.execute("SELECT kind, name FROM servicebus_routes WHERE queue = ?", (queue,)))
        if ("queue", queue) in routes:
            waiting = depth(db, queue)
            [(consumers,)] = db.execute(alive, (queue, now() - LEASE_MILLISECONDS))
            missing = [name for name in types if ("type", name) not in routes]
            # An idle consumer leaves no trace.
            found.queues[queue] = QueueFacts(waiting, consumers or (0 if waiting else None), missing)


def waiting_ids(db: sqlite3.Connection, queue: str) -> list[int]:
    require(db, queue)
    sql = f"SELECT json_group_array(id) FROM servicebus_messages WHERE {_IS_WAITING}"
    return sorted(select_json(db, sql, {"queue": queue, "now": now()}))


def read_waiting(db: sqlite3.Connection, queue: str, ids: Sequence[int]) -> list[Message]:
    columns = f"id, {FLAGS}, CAST(properties AS BLOB), CAST(body AS BLOB)"
    sql = f"SELECT {columns} FROM {_AMONG_WAITING} ORDER BY id"
    found = db.execute(sql, {"queue": queue, "now": now(), "ids": json_text(ids)}).fetchall()
    return [unpack(*row) for row in found]


def remove_waiting(db: sqlite3.Connection, messages: Sequence[tuple[str, int]]) -> list[None]:
    by_queue = defaultdict(list)
    for queue, message_id in messages:
        by_queue[queue].append(message_id)
    for queue, ids in by_queue.items():
        db.execute(f"DELETE FROM {_AMONG_WAITING}", {"queue": queue, "now": now(), "ids": json_text(ids)})
    return [None] * len(messages)
