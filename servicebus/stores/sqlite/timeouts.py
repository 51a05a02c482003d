"""Timeouts are kept in the file of the sagas that asked for them."""

import sqlite3
from collections.abc import Sequence
from datetime import datetime, timedelta

from servicebus.drivers.sqlite import Database, execute_rows, json_text, select_json, select_rows
from servicebus.ports.clock import due_millis, from_millis, to_millis
from servicebus.ports.store import TimeoutRecord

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
_DUE = f"""
    SELECT json_group_array(json_array(
        available_at, number, CAST(id AS TEXT), CAST(due_at AS INTEGER), CAST(claims AS INTEGER), hex(payload)
    )) FROM (SELECT * {_AVAILABLE} LIMIT ?)"""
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
            due = sorted(select_json(db, _DUE, (endpoint, due_by, max(limit, 0))))
            db.execute(_LEASE, (leased_until, json_text([row[1] for row in due])))
            return [
                TimeoutRecord(timeout_id, endpoint, from_millis(due_at), _text(payload), claims + 1)
                for _, _, timeout_id, due_at, claims, payload in due
            ]

        # Looking first keeps an idle poll away from the write lock.
        any_due, untimed = await self._database.query(lambda db: select_json(db, _LOOK, (endpoint, due_by)))
        if not (any_due or untimed):
            return []
        return await self._database.change(claim)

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
