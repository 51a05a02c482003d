"""Each timeout is a row. A claim moves `availableAt` from the due time to the end of its lease."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from typing import Any, Final

from bson import Decimal128, json_util

from servicebus.drivers.opening import resolved
from servicebus.drivers.tokens import new_token
from servicebus.ports.clock import from_millis, to_millis
from servicebus.ports.store import TimeoutRecord
from servicebus.ports.timers import TimerPage
from servicebus.stores.mongodb.connector import Connector
from servicebus.stores.mongodb.rows import Row, check_timeout, text

_LAST_TIME: Final = to_millis(datetime.max.replace(tzinfo=UTC))


class MongoTimeoutStore:
    def __init__(self, connector: Connector) -> None:
        self._connector = connector
        self._name = connector.settings.timeouts

    async def schedule(self, timeout: TimeoutRecord) -> None:
        await self._connector.write("insert_one", self._name, timeout_row(timeout))

    async def claim_due(
        self, endpoint: str, now: datetime, limit: int, lease: timedelta
    ) -> Sequence[TimeoutRecord]:
        return await self._claim_others(endpoint, now, limit, lease, (), limit)

    async def _claim_others(
        self, endpoint: str, now: datetime, limit: int, lease: timedelta, without: Sequence[str], among: int
    ) -> Sequence[TimeoutRecord]:
        connection = self._connector.current()
        timeouts = connection.lenient_timeouts
        # All but those whose time is still to come, so that one with no valid time is found too.
        available = {"availableAt": {"$not": {"$gt": to_millis(now)}}}
        claim = new_token()
        take = {"$set": {"availableAt": to_millis(now + lease), "claim": claim}, "$inc": {"claims": 1}}
        # If a rival takes every candidate first, more may be due behind them.
        while limit > 0:
            with connection.settings.server.bounded():
                ids = []
                for row in await _first(
                    timeouts, {"endpoint": text(endpoint), **available}, limit, without, among
                ):
                    if _millis(row.get("availableAt")) is None or not _is_count(row.get("claims")):
                        await _mend(timeouts, {"_id": row["_id"], **available})
                    ids.append(row["_id"])
                if not ids:
                    break
                await timeouts.update_many({"_id": {"$in": ids}, **available}, take)
                won = timeouts.find({"_id": {"$in": ids}, "claim": claim}, batch_size=limit + 1)
                if rows := {row["_id"]: row for row in await won.to_list(None)}:
                    return [_timeout(rows[timeout_id]) for timeout_id in ids if timeout_id in rows]
        return []

    async def next_due(self, endpoint: str) -> datetime | None:
        connection = self._connector.current()
        times = []
        with connection.settings.server.bounded():
            # A row with no valid time is due now, and sorts at one end or the other.
            for direction in (1, -1):
                row = await connection.lenient_timeouts.find_one(
                    {"endpoint": text(endpoint)},
                    {"_id": 0, "availableAt": 1},
                    sort=[("availableAt", direction)],
                )
                if row is None:
                    break
                times.append(_millis(row.get("availableAt")) or 0)
        return from_millis(min(times)) if times else None

    async def delete(self, timeout_id: str) -> None:
        await self._connector.write("delete_one", self._name, {"_id": text(timeout_id)})

    async def settle(self, claimed: TimeoutRecord) -> bool:
        return bool(await self._connector.write("delete_one", self._name, _held(claimed)))

    async def release(self, claimed: TimeoutRecord, due_at: datetime, payload: str) -> bool:
        row = timeout_row(replace(claimed, due_at=due_at, payload=payload))
        # The token is new, since a write that changes nothing would not count as a hit.
        changes = {name: row[name] for name in ("dueAt", "availableAt", "payload")} | {"claim": new_token()}
        return bool(await self._connector.write("update_one", self._name, _held(claimed), {"$set": changes}))

    async def _queues(self) -> dict[str, datetime]:
        connection = self._connector.current()
        with connection.settings.server.bounded():
            names = await connection.lenient_timeouts.distinct("endpoint")
        times = {name: await self.next_due(name) for name in names if isinstance(name, str)}
        return {name: due_at for name, due_at in times.items() if due_at is not None}

    async def _first(self, queue: str, limit: int) -> Sequence[TimeoutRecord]:
        return list(map(_timeout, await self._find({"endpoint": text(queue)}, "availableAt", limit=limit)))

    async def _scan(self, after: str, among: int, containing: Sequence[str]) -> TimerPage:
        if not (
            ids := await self._find({"_id": {"$gt": text(after)}}, "_id", limit=among, projection={"_id": 1})
        ):
            return TimerPage((), None)
        page: Row = {"_id": {"$gt": after, "$lte": ids[-1]["_id"]}}
        if containing:
            page["$or"] = [{"payload": {"$regex": re.escape(it)}} for it in containing]
        return TimerPage(list(map(_timeout, await self._find(page, "_id"))), ids[-1]["_id"])

    async def _move(self, row: TimeoutRecord, queue: str, payload: str) -> bool:
        unchanged = _held(row) | {"endpoint": text(row.endpoint), "payload": row.payload}
        changes = {"endpoint": text(queue), "payload": payload}
        return bool(await self._connector.write("update_one", self._name, unchanged, {"$set": changes}))

    async def _find(self, which: Row, order: str, **options: Any) -> list[Row]:
        connection = self._connector.current()
        with connection.settings.server.bounded():
            return list(
                await connection.lenient_timeouts.find(which, sort=[(order, 1)], **options).to_list(None)
            )


async def _first(timeouts: Any, due: Row, limit: int, without: Sequence[str], among: int) -> list[Row]:
    wanted = {"availableAt": 1, "claims": 1}
    if without:
        others = {"$nor": [{"payload": {"$regex": re.escape(it)}} for it in without]}
        stages = [{"$match": due}, {"$sort": {"availableAt": 1}}, {"$limit": among}, {"$match": others}]
        found = await resolved(timeouts.aggregate([*stages, {"$limit": limit}, {"$project": wanted}]))
    else:
        found = timeouts.find(due, wanted, sort=[("availableAt", 1)], limit=limit, batch_size=limit + 1)
    return list(await found.to_list(None))


def _held(claimed: TimeoutRecord) -> Row:
    return {"_id": text(claimed.id), "claims": int(claimed.claims)}


def timeout_row(timeout: TimeoutRecord) -> Row:
    due_at = to_millis(timeout.due_at)
    row = {
        "_id": text(timeout.id),
        "endpoint": text(timeout.endpoint),
        "dueAt": due_at,
        "availableAt": due_at,
        "payload": timeout.payload,
        "claims": timeout.claims,
    }
    check_timeout(row)
    return row


async def _mend(timeouts: Any, which: Row) -> None:
    """Make a damaged row fit to be claimed."""
    if (row := await timeouts.find_one(which)) is None:
        return
    changes: Row = {} if _is_count(row.get("claims")) else {"claims": 0}
    if _millis(available_at := row.get("availableAt")) is None:
        # Firing it might be early. With this before its payload it cannot be read, and so is parked, whole.
        changes |= {"availableAt": 0, "payload": f"availableAt was {available_at!r:.100}: {_payload(row)}"}
    if changes:
        await timeouts.update_one(which, {"$set": changes})


def _millis(value: object) -> int | None:
    """Give None unless it is a number. One that is out of range counts as the nearest that is not."""
    if isinstance(value, Decimal128):
        value = math.nan if value.to_decimal().is_nan() else float(value.to_decimal())
    if isinstance(value, int | float) and not isinstance(value, bool) and not math.isnan(value):
        return int(min(max(value, 0), _LAST_TIME))
    return None


def _is_count(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and 0 <= value < 2**31


def _payload(row: Row) -> str:
    payload = row.get("payload")
    if isinstance(payload, bytes):
        return payload.decode(errors="backslashreplace")
    return payload if type(payload) is str else json_util.dumps(payload)


def _timeout(row: Row) -> TimeoutRecord:
    due_at = from_millis(_millis(row.get("dueAt")) or 0)
    claims = int(row["claims"]) if _is_count(row.get("claims")) else 0
    return TimeoutRecord(row["_id"], str(row.get("endpoint")), due_at, _payload(row), claims)
