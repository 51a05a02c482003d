"""Timeouts are kept in the database of the sagas that asked for them."""

import re
from collections.abc import Callable, Sequence
from datetime import datetime, timedelta
from typing import Final

from servicebus.drivers.postgres.parts import DURABLY
from servicebus.drivers.postgres.statements import unescape
from servicebus.ports.clock import due_millis, from_millis, to_millis
from servicebus.ports.store import TimeoutRecord
from servicebus.ports.timers import TimerPage
from servicebus.stores.documents import TIMER_QUEUES_SQL
from servicebus.stores.postgres.database import Database

_MOST_CLAIMS: Final = 2**31 - 1
# A count that is out of range starts again, or its overflow would fail the claim of all the others.
_CLAIM: Final = f"""
    WITH due AS MATERIALIZED (
        SELECT id, available_at, number FROM servicebus_timeouts WHERE {{which}} AND available_at <= %s
        ORDER BY available_at, number LIMIT %s FOR UPDATE SKIP LOCKED
    ), leased AS (
        UPDATE servicebus_timeouts SET available_at = %s,
            claims = CASE WHEN claims >= 0 AND claims < {_MOST_CLAIMS} THEN claims + 1 ELSE 1 END
        WHERE id = ANY (ARRAY(SELECT id FROM due)) RETURNING id, due_at, payload, claims, {DURABLY}
    )
    SELECT id, due_at, payload, claims FROM due JOIN leased USING (id) ORDER BY available_at, number"""
_CLAIM_DUE: Final = _CLAIM.format(which="endpoint = %s")
_CLAIM_OTHERS: Final = _CLAIM.format(
    which="""id = ANY (ARRAY(
        SELECT id FROM (
            SELECT id, payload FROM servicebus_timeouts WHERE endpoint = %s AND available_at <= %s
            ORDER BY available_at, number LIMIT %s
        ) AS waiting WHERE payload NOT LIKE ALL (%s::text[]) LIMIT %s
    ))"""
)
_NEXT_DUE: Final = "SELECT min(available_at) FROM servicebus_timeouts WHERE endpoint = %s"
_COLUMNS: Final = "id, endpoint, due_at, payload, claims"
_FIRST: Final = (
    f"SELECT {_COLUMNS} FROM servicebus_timeouts WHERE endpoint = %s ORDER BY available_at, number LIMIT %s"
)
_LAST_ID: Final = (
    "SELECT max(id) FROM (SELECT id FROM servicebus_timeouts WHERE id > %s ORDER BY id LIMIT %s) AS page"
)
_SCAN: Final = f"""
    SELECT {_COLUMNS} FROM servicebus_timeouts
    WHERE id > %s AND id <= %s AND payload LIKE ANY (%s::text[]) ORDER BY id"""
_MOVE: Final = f"""
    UPDATE servicebus_timeouts SET endpoint = %s, payload = %s
    WHERE id = %s AND endpoint = %s AND claims = %s AND payload = %s RETURNING {DURABLY}"""


class PostgresTimeoutStore:
    def __init__(self, database: Callable[[], Database]) -> None:
        self._database = database

    async def schedule(self, timeout: TimeoutRecord) -> None:
        row = {"endpoint": timeout.endpoint, "due_at": to_millis(timeout.due_at), "payload": timeout.payload}
        await self._database().write("schedule", "", timeout.id, claims=timeout.claims, **row)

    async def claim_due(
        self, endpoint: str, now: datetime, limit: int, lease: timedelta
    ) -> Sequence[TimeoutRecord]:
        values = (endpoint, to_millis(now), max(limit, 0), due_millis(now + lease))
        return await self._claim(_CLAIM_DUE, endpoint, values)

    async def _claim_others(
        self, endpoint: str, now: datetime, limit: int, lease: timedelta, without: Sequence[str], among: int
    ) -> Sequence[TimeoutRecord]:
        due_by, patterns = to_millis(now), _patterns(without)
        values = (endpoint, due_by, among, patterns, limit, due_by, limit, due_millis(now + lease))
        return await self._claim(_CLAIM_OTHERS, endpoint, values)

    async def _claim(self, sql: str, endpoint: str, values: Sequence[object]) -> Sequence[TimeoutRecord]:
        due = await self._database().query(sql, *values)
        return [
            TimeoutRecord(unescape(timeout_id), endpoint, from_millis(due_at), unescape(payload), claims)
            for timeout_id, due_at, payload, claims in due
        ]

    async def next_due(self, endpoint: str) -> datetime | None:
        [(due_at,)] = await self._database().query(_NEXT_DUE, endpoint)
        return None if due_at is None else from_millis(due_at)

    async def delete(self, timeout_id: str) -> None:
        await self._database().write("unschedule", "", timeout_id)

    async def settle(self, claimed: TimeoutRecord) -> bool:
        return await self._database().write("settle", "", claimed.id, claims=claimed.claims)

    async def release(self, claimed: TimeoutRecord, due_at: datetime, payload: str) -> bool:
        changes = {"due_at": to_millis(due_at), "payload": payload}
        return await self._database().write("release", "", claimed.id, claims=claimed.claims, **changes)

    async def _queues(self) -> dict[str, datetime]:
        found = await self._database().query(TIMER_QUEUES_SQL)
        return {unescape(name): from_millis(due_at) for name, due_at in found}

    async def _first(self, queue: str, limit: int) -> Sequence[TimeoutRecord]:
        return await self._rows(_FIRST, queue, limit)

    async def _scan(self, after: str, among: int, containing: Sequence[str]) -> TimerPage:
        [(last_id,)] = await self._database().query(_LAST_ID, after, among)
        if last_id is None:
            return TimerPage((), None)
        last_id = unescape(last_id)
        return TimerPage(await self._rows(_SCAN, after, last_id, _patterns(containing or [""])), last_id)

    async def _move(self, row: TimeoutRecord, queue: str, payload: str) -> bool:
        return bool(
            await self._database().query(_MOVE, queue, payload, row.id, row.endpoint, row.claims, row.payload)
        )

    async def _rows(self, sql: str, *values: object) -> list[TimeoutRecord]:
        return [
            TimeoutRecord(unescape(id), unescape(queue), from_millis(due_at), unescape(payload), claims)
            for id, queue, due_at, payload, claims in await self._database().query(sql, *values)
        ]


def _patterns(texts: Sequence[str]) -> list[str]:
    return ["%" + re.sub(r"[\\%_]", r"\\\g<0>", it) + "%" for it in texts]
