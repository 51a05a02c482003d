"""Timeouts, one row each. A claim moves `availableAt` from the due time to the end of its lease."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime, timedelta

from servicebus.drivers.tokens import new_token
from servicebus.ports.clock import from_millis, to_millis
from servicebus.ports.store import TimeoutRecord
from servicebus.stores.mongodb.connector import Connector
from servicebus.stores.mongodb.rows import Row, check_timeout, text
from servicebus.stores.mongodb.writes import Write


class MongoTimeoutStore:
    def __init__(self, connector: Connector) -> None:
        self._connector = connector

    async def schedule(self, timeout: TimeoutRecord) -> None:
        connection = self._connector.current()
        row = timeout_row(timeout)
        await connection.writes.submit(Write("insert_one", connection.settings.timeouts, (row,)))

    async def claim_due(
        self, endpoint: str, now: datetime, limit: int, lease: timedelta
    ) -> Sequence[TimeoutRecord]:
        connection = self._connector.current()
        timeouts = connection.timeouts
        available = {"availableAt": {"$lte": to_millis(now)}}
        claim = new_token()
        take = {"$set": {"availableAt": to_millis(now + lease), "claim": claim}, "$inc": {"claims": 1}}
        # If a rival takes every candidate first, more may be due behind them.
        while limit > 0:
            with connection.settings.server.bounded():
                candidates = timeouts.find(
                    {"endpoint": text(endpoint), **available},
                    {"_id": 1},
                    sort=[("availableAt", 1)],
                    limit=limit,
                    batch_size=limit + 1,
                )
                ids = [row["_id"] for row in await candidates.to_list(None)]
                if not ids:
                    break
                await timeouts.update_many({"_id": {"$in": ids}, **available}, take)
                won = timeouts.find({"_id": {"$in": ids}, "claim": claim}, batch_size=limit + 1)
                if rows := {row["_id"]: row for row in await won.to_list(None)}:
                    return [_timeout(rows[timeout_id]) for timeout_id in ids if timeout_id in rows]
        return []

    async def next_due(self, endpoint: str) -> datetime | None:
        connection = self._connector.current()
        with connection.settings.server.bounded():
            row = await connection.timeouts.find_one(
                {"endpoint": text(endpoint)}, {"_id": 0, "availableAt": 1}, sort=[("availableAt", 1)]
            )
        return None if row is None else from_millis(int(row["availableAt"]))

    async def delete(self, timeout_id: str) -> None:
        connection = self._connector.current()
        await connection.writes.submit(
            Write("delete_one", connection.settings.timeouts, ({"_id": text(timeout_id)},))
        )

    async def settle(self, claimed: TimeoutRecord) -> bool:
        connection = self._connector.current()
        write = Write("delete_one", connection.settings.timeouts, (_held(claimed),))
        return bool(await connection.writes.submit(write))

    async def release(self, claimed: TimeoutRecord, due_at: datetime, payload: str) -> bool:
        connection = self._connector.current()
        row = timeout_row(replace(claimed, due_at=due_at, payload=payload))
        # With a new token, since a write that changes nothing would not count as a hit.
        changes = {name: row[name] for name in ("dueAt", "availableAt", "payload")} | {"claim": new_token()}
        write = Write("update_one", connection.settings.timeouts, (_held(claimed), {"$set": changes}))
        return bool(await connection.writes.submit(write))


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


def _timeout(row: Row) -> TimeoutRecord:
    return TimeoutRecord(
        row["_id"], row["endpoint"], from_millis(int(row["dueAt"])), row["payload"], int(row["claims"])
    )
