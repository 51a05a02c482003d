"""Timeouts are kept in the file of the sagas that asked for them."""

import sqlite3
from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Any

from servicebus.drivers.sqlite import Database, execute_rows, json_text, select_json, select_rows
from servicebus.ports.clock import due_millis, from_millis, to_millis
from servicebus.ports.store import TimeoutRecord
from servicebus.ports.timers import TimerPage
from servicebus.stores.documents import TIMER_QUEUES_SQL

_SCHEDULE = """
    INSERT INTO servicebus_timeouts (id, endpoint, due_at, available_at, claims, payload)
    SELECT column1, column2, column3, column3, column4, column5 FROM {rows} WHERE true
    ON CONFLICT (id) DO NOTHING"""
_AVAILABLE = "FROM servicebus_timeouts WHERE endpoint = ? AND available_at <= ? ORDER BY available_at, number"
# SQLite lets any column hold any type, and sorts text and blobs after all numbers.
_UNTIMED = "endpoint = ?1 AND available_at >= ''"
_ANY_UNTIMED = f"EXISTS (SELECT 1 FROM servicebus_timeouts WHERE {_UNTIMED})"
_LOOK = f"SELECT json_array(EXISTS (SELECT 1 {_AVAILABLE}), {_ANY_UNTIMED})"
# Such a row would never fall due. With this before its payload it cannot be read, and so is parked, whole.
_CONDEMN = f"""
    UPDATE servicebus_timeouts
    SET payload = 'available_at was ' || quote(available_at) || ': ' || payload, available_at = 0
    WHERE {_UNTIMED}"""
_NEXT_DUE = f"""
    SELECT CASE WHEN {_ANY_UNTIMED} THEN 0
    ELSE (SELECT min(available_at) FROM servicebus_timeouts WHERE endpoint = ?1) END"""
# With casts, so that one damaged row cannot fail the claim of all the others.
_ROWS = """
    SELECT json_group_array(json_array(
        available_at, number, CAST(id AS TEXT), CAST(due_at AS INTEGER), CAST(claims AS INTEGER), hex(payload)
    ))"""
_DUE = f"{_ROWS} FROM (SELECT * {_AVAILABLE} LIMIT ?)"
_OTHERS = f"""
    SELECT json_group_array(number) FROM (
        SELECT number FROM (SELECT number, payload {_AVAILABLE} LIMIT ?) WHERE true {{without}} LIMIT ?
    )"""
_STILL_DUE = f"""
    {_ROWS} FROM servicebus_timeouts
    WHERE number IN (SELECT value FROM json_each(?)) AND +endpoint = ? AND +available_at <= ?"""
_LEASE = """
    UPDATE servicebus_timeouts SET available_at = ?, claims = claims + 1
    WHERE number IN (SELECT value FROM json_each(?))"""
_DELETE = "DELETE FROM servicebus_timeouts WHERE id IN (SELECT column1 FROM {rows})"
_CLAIMS = """
    SELECT json_group_array(json_array(id, claims)) FROM servicebus_timeouts
    WHERE id IN (SELECT column1 FROM {rows})"""
_RELEASE = """
    UPDATE servicebus_timeouts SET due_at = :due_at, available_at = :due_at, payload = :payload
    WHERE id = :id AND claims = :claims"""
_LISTED = """
    SELECT json_group_array(json_array(
        CAST(id AS TEXT), CAST(endpoint AS TEXT), CAST(due_at AS INTEGER), hex(payload),
        CAST(claims AS INTEGER)
    )) FROM (SELECT * FROM servicebus_timeouts WHERE {})"""
_FIRST = _LISTED.format("endpoint = ? ORDER BY available_at, number LIMIT ?")
_LAST_ID = (
    "SELECT json_quote(max(id)) FROM (SELECT id FROM servicebus_timeouts WHERE id > ? ORDER BY id LIMIT ?)"
)
_SCAN = _LISTED.format(
    "id > ? AND id <= ? AND EXISTS (SELECT 1 FROM json_each(?) WHERE instr(payload, value)) ORDER BY id"
)
_MOVE = """
    UPDATE servicebus_timeouts SET endpoint = ?, payload = ?
    WHERE id = ? AND endpoint = ? AND claims = ? AND payload = ?"""


class SqliteTimeoutStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def schedule(self, timeout: TimeoutRecord) -> None:
        await self._database.write(_schedule, timeout)

    async def claim_due(
        self, endpoint: str, now: datetime, limit: int, lease: timedelta
    ) -> Sequence[TimeoutRecord]:
        due_by, leased_until = to_millis(now), due_millis(now + lease)

        def claim(db: sqlite3.Connection) -> list[TimeoutRecord]:
            if untimed:
                db.execute(_CONDEMN, (endpoint,))
            return _lease(
                db, select_json(db, _DUE, (endpoint, due_by, max(limit, 0))), endpoint, leased_until
            )

        # Looking first keeps an idle poll away from the write lock.
        any_due, untimed = await self._database.query(lambda db: select_json(db, _LOOK, (endpoint, due_by)))
        if not (any_due or untimed):
            return []
        return await self._database.change(claim)

    async def _claim_others(
        self, endpoint: str, now: datetime, limit: int, lease: timedelta, without: Sequence[str], among: int
    ) -> Sequence[TimeoutRecord]:
        due_by, others = to_millis(now), _OTHERS.format(without="AND NOT instr(payload, ?) " * len(without))

        def claim(db: sqlite3.Connection) -> list[TimeoutRecord]:
            due = select_json(db, _STILL_DUE, (json_text(numbers), endpoint, due_by))
            return _lease(db, due, endpoint, due_millis(now + lease))

        # The long read is made without the write lock.
        values = (endpoint, due_by, among, *without, limit)
        numbers = await self._database.query(lambda db: select_json(db, others, values))
        return await self._database.change(claim) if numbers else []

    async def next_due(self, endpoint: str) -> datetime | None:
        [(due_at,)] = await self._database.query(lambda db: db.execute(_NEXT_DUE, (endpoint,)).fetchall())
        return None if due_at is None else from_millis(due_at)

    async def delete(self, timeout_id: str) -> None:
        await self._database.write(_delete, timeout_id)

    async def settle(self, claimed: TimeoutRecord) -> bool:
        return await self._database.write(_settle, claimed)

    async def release(self, claimed: TimeoutRecord, due_at: datetime, payload: str) -> bool:
        row = {"id": claimed.id, "claims": claimed.claims, "due_at": to_millis(due_at), "payload": payload}
        return await self._database.change(lambda db: db.execute(_RELEASE, row).rowcount > 0)

    async def _queues(self) -> dict[str, datetime]:
        found = await self._database.query(lambda db: db.execute(TIMER_QUEUES_SQL).fetchall())
        return {name: from_millis(due_at if isinstance(due_at, int) else 0) for name, due_at in found}

    async def _first(self, queue: str, limit: int) -> Sequence[TimeoutRecord]:
        return await self._rows(_FIRST, queue, limit)

    async def _scan(self, after: str, among: int, containing: Sequence[str]) -> TimerPage:
        last_id = await self._database.query(lambda db: select_json(db, _LAST_ID, (after, among)))
        return TimerPage(await self._rows(_SCAN, after, last_id, json_text(containing or [""])), last_id)

    async def _move(self, row: TimeoutRecord, queue: str, payload: str) -> bool:
        values = (queue, payload, row.id, row.endpoint, row.claims, row.payload)
        return await self._database.change(lambda db: db.execute(_MOVE, values).rowcount > 0)

    async def _rows(self, sql: str, *values: object) -> list[TimeoutRecord]:
        found = await self._database.query(lambda db: select_json(db, sql, values))
        return [
            TimeoutRecord(id, queue, from_millis(due_at), _text(payload), claims)
            for id, queue, due_at, payload, claims in found
        ]


def _lease(db: sqlite3.Connection, due: list[Any], endpoint: str, until: int) -> list[TimeoutRecord]:
    db.execute(_LEASE, (until, json_text([row[1] for row in due])))
    return [
        TimeoutRecord(timeout_id, endpoint, from_millis(due_at), _text(payload), claims + 1)
        for _, _, timeout_id, due_at, claims, payload in sorted(due)
    ]


def _text(hexadecimal: str) -> str:
    # JSON has no such escapes, so a payload that is not UTF-8 stays unreadable.
    return bytes.fromhex(hexadecimal).decode(errors="backslashreplace")


def _schedule(db: sqlite3.Connection, timeouts: Sequence[TimeoutRecord]) -> list[None]:
    execute_rows(
        db, _SCHEDULE, [(t.id, t.endpoint, to_millis(t.due_at), t.claims, t.payload) for t in timeouts]
    )
    return [None] * len(timeouts)


def _delete(db: sqlite3.Connection, timeout_ids: Sequence[str]) -> list[None]:
    execute_rows(db, _DELETE, [(timeout_id,) for timeout_id in timeout_ids])
    return [None] * len(timeout_ids)


def _settle(db: sqlite3.Connection, claimed: Sequence[TimeoutRecord]) -> list[bool]:
    latest = {(id, claims) for id, claims in select_rows(db, _CLAIMS, [(it.id,) for it in claimed])}
    held = []
    for timeout in claimed:
        held.append((timeout.id, timeout.claims) in latest)
        latest.discard((timeout.id, timeout.claims))
    _delete(db, [timeout.id for timeout, holds in zip(claimed, held, strict=True) if holds])
    return held
