"""Each of the saga store's ports is a MongoDB query here."""

import asyncio
from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import AbstractAsyncContextManager
from datetime import datetime, timedelta
from typing import Any, Final

from pymongo import WriteConcern

from servicebus.drivers.opening import ServerStore, resolved, seconds_of
from servicebus.errors import ConcurrencyError, ConfigurationError, DuplicateSagaError
from servicebus.formats.record import KEY, bookkeeping_of
from servicebus.ports.clock import from_millis, to_millis
from servicebus.ports.diagnostics import Examination
from servicebus.ports.outbox import IOutbox
from servicebus.ports.store import (
    END_OF_TIME,
    LAST_CHARACTER,
    Backlog,
    ConcurrencyToken,
    FieldPath,
    FieldValue,
    FoundSaga,
    ITimeoutStore,
    ListedSaga,
    Place,
    SagaDocument,
    SagaKey,
)
from servicebus.stores.mongodb import fields
from servicebus.stores.mongodb.checking import check_for_worker
from servicebus.stores.mongodb.connection import (
    AGE_INDEX,
    CREATED_AT,
    DATA_TYPE,
    EFFECT_CREATED_AT,
    EFFECTS,
    EXPIRES_AT,
    KEY_FIELD,
    STATUS,
    STATUS_INDEX,
    Settings,
)
from servicebus.stores.mongodb.connector import Connector, server_name, shown
from servicebus.stores.mongodb.diagnostics import examine
from servicebus.stores.mongodb.failures import Server
from servicebus.stores.mongodb.marks import entries, marks_in, rows_of
from servicebus.stores.mongodb.outbox import MongoOutbox
from servicebus.stores.mongodb.rows import Row, document_of, encode_saga, holding, saga_id, text, token_of
from servicebus.stores.mongodb.timeouts import MongoTimeoutStore
from servicebus.stores.mongodb.transactions import AT_ONCE
from servicebus.stores.mongodb.writes import Write

_SORTED_BY_SERVER: Final = 150_000
"""So many sagas with a prefix are sorted sooner than they are found by walking back through a million."""


class MongoSagaStore(ServerStore):
    """It keeps sagas and timeouts in MongoDB. Concurrent calls share a round trip and a journal sync.

    `database` is a URL, whose path names the database (else `servicebus`), or a database of pymongo's asyncio
    client, motor or mongomock-motor. A client that is passed in is left open.

    Writes wait for a majority and the journal, whatever the URL or client says; only `write_concern` changes
    that. A round trip that takes longer than `timeout` raises `StoreUnavailableError`.
    """

    _transactions_at_once: int | None = AT_ONCE

    def __init__(
        self,
        database: str | Any,
        *,
        sagas_collection: str = "serviceconnect.sagas",
        marks_collection: str = "servicebus.marks",
        timeouts_collection: str = "servicebus.timeouts",
        write_concern: WriteConcern | None = None,
        timeout: timedelta = timedelta(seconds=10),
    ) -> None:
        if write_concern is None:
            write_concern = WriteConcern(w="majority", j=True)
        if not isinstance(write_concern, WriteConcern) or not write_concern.acknowledged:
            raise ConfigurationError(
                f"MongoSagaStore cannot tell who won a race with write_concern={write_concern!r}. "
                "Pass a pymongo WriteConcern with w=1 or more."
            )
        seconds = seconds_of(timeout, "MongoSagaStore")
        server = Server(server_name(database), seconds)
        self._settings = Settings(
            sagas_collection, marks_collection, timeouts_collection, write_concern, server
        )
        self._connector: Connector = Connector(database, self._settings)
        self._shown, self._on_callers_client = shown(database), not isinstance(database, str)
        self.timeouts: ITimeoutStore = MongoTimeoutStore(self._connector)
        self.outbox: IOutbox = MongoOutbox(self, self.timeouts, self._connector)

    async def _examine_sagas(self) -> Examination:
        return await examine(self._connector)

    async def _check_for_worker(self, endpoint: str) -> None:
        await check_for_worker(self._connector.current())

    async def _server_time(self) -> datetime | None:
        return await self._connector.current().server_time()

    async def find_by_correlation_id(self, data_type: str, correlation_id: str) -> FoundSaga | None:
        row = await self._connector.current().loads.submit(saga_id(data_type, correlation_id))
        return None if row is None else FoundSaga(document_of(row), token_of(row))

    async def insert(self, data_type: str, data: SagaDocument) -> ConcurrencyToken:
        key = data[KEY]
        row = encode_saga(saga_id(data_type, key), data, version=0)
        if not await self._save(Write("insert_one", self._settings.sagas, (row,))):
            raise DuplicateSagaError.of(data_type, key)
        return token_of(row)

    async def update(
        self, data_type: str, data: SagaDocument, expected_token: ConcurrencyToken
    ) -> ConcurrencyToken:
        key = data[KEY]
        expected = holding(saga_id(data_type, key), expected_token)
        row = encode_saga(expected["_id"], data, expected["version"] + 1)
        if not await self._save(Write("replace_one", self._settings.sagas, (expected, row))):
            raise ConcurrencyError.of(data_type, key)
        return token_of(row)

    async def delete(self, data_type: str, correlation_id: str) -> None:
        await self._delete({"_id": saga_id(data_type, correlation_id)})

    async def clear_effects(self, data_type: str, correlation_id: str, effect_ids: Collection[str]) -> None:
        cleared = {"$in": [text(effect_id) for effect_id in effect_ids]}
        # A filter on `_id` alone skips the query planner, which halves the server's work.
        holder = {"_id": saga_id(data_type, correlation_id)}
        pull = {"$pull": {EFFECTS: {"id": cleared}}}
        await self._connector.write("update_one", self._settings.sagas, holder, pull)

    async def find_stranded(self, data_type: str, before: datetime, limit: int) -> Sequence[str]:
        return await self._keys(data_type, {EFFECT_CREATED_AT: {"$lte": to_millis(before)}}, limit)

    async def find_expired(self, data_type: str, now: datetime, limit: int) -> Sequence[str]:
        expired = {EXPIRES_AT: {"$lte": to_millis(now)}, f"{EFFECTS}.0": {"$exists": False}}
        return await self._keys(data_type, expired, limit)

    async def delete_if_unchanged(
        self, data_type: str, correlation_id: str, expected_token: ConcurrencyToken
    ) -> bool:
        return await self._delete(holding(saga_id(data_type, correlation_id), expected_token))

    async def add_marks(self, record_id: str, marks: Collection[str]) -> None:
        rows = rows_of(record_id, marks)
        await asyncio.gather(
            *(self._connector.write("insert_one", self._settings.marks, row) for row in rows)
        )

    async def find_marks(self, record_id: str, marks: Collection[str]) -> Collection[str]:
        wanted = entries(record_id, marks)
        return {wanted[entry] for entry in await self._connector.current().mark_lookups.submit(wanted)}

    async def _spilled_marks(self, record_id: str) -> AsyncIterator[Sequence[str]]:
        marks, ids = self._connector.current().marks, _starting_with("record", record_id, "batch")
        while True:
            with self._settings.server.bounded():
                rows = await marks.find({"_id": ids}, sort=[("_id", 1)], limit=16).to_list(None)
            if not rows:
                return
            yield marks_in(record_id, rows)
            ids["$gt"] = rows[-1]["_id"]

    async def list_sagas(
        self,
        *,
        data_type: str | None = None,
        status: str | None = None,
        after: SagaKey | None = None,
        limit: int = 50,
    ) -> Sequence[ListedSaga]:
        ids = {} if data_type is None else _starting_with("dataType", data_type, KEY)
        if after is not None:
            ids["$gt"] = saga_id(*after)
        query: Row = {"_id": ids} if ids else {}
        if status is not None:
            query[STATUS] = text(status)
        rows = await self._find(
            query, limit, sort=[("_id", 1)], hint="_id_" if status is None else STATUS_INDEX
        )
        return list(map(_listed, rows))

    async def count_by_status(
        self, data_type: str, statuses: Collection[str] | None = None
    ) -> dict[str, int]:
        if statuses is None:
            statuses = await self._statuses()
        ids, counts = _starting_with("dataType", data_type, KEY), {}
        for status in statuses:
            if count := await self._count({STATUS: text(status), "_id": ids}, STATUS_INDEX):
                counts[status] = count
        return counts

    async def newest_sagas(
        self,
        data_type: str,
        *,
        statuses: Collection[str] | None = None,
        prefix: str = "",
        since: int = 0,
        before: Place = END_OF_TIME,
        limit: int = 50,
    ) -> Sequence[ListedSaga]:
        wanted = await self._statuses() if statuses is None else [text(status) for status in statuses]
        keys = {"$gte": text(prefix), "$lt": prefix + LAST_CHARACTER}
        tied_keys = keys | {"$lt": min(keys["$lt"], text(before.correlation_id))}
        ids = await self._if_few(data_type, prefix) if prefix else None
        rows: list[Row] = []
        # As one query, or with the fixed time in the first one's order, the server would sort in memory.
        for times, among, order in (
            ({"$eq": before.created_at}, {KEY_FIELD: tied_keys}, [(KEY_FIELD, -1)]),
            ({"$lt": before.created_at}, ids or {KEY_FIELD: keys}, [(CREATED_AT, -1), (KEY_FIELD, -1)]),
        ):
            query: Row = {STATUS: {"$in": wanted}, DATA_TYPE: text(data_type), **among}
            query[CREATED_AT] = times | {"$gte": since}
            index = STATUS_INDEX if among is ids else AGE_INDEX
            rows += await self._find(query, limit - len(rows), sort=order, hint=index)
        return list(map(_listed, rows))

    async def count_started(self, data_type: str, since: int) -> int:
        match = {STATUS: {"$in": await self._statuses()}, DATA_TYPE: text(data_type)}
        return await self._count(match | {CREATED_AT: {"$gte": since}}, AGE_INDEX)

    async def build_index(self, data_type: str, path: FieldPath) -> None:
        await fields.build(self._connector.current(), data_type, path)

    async def find_keys(
        self,
        data_type: str,
        path: FieldPath,
        values: Sequence[FieldValue],
        *,
        statuses: Collection[str] | None = None,
        start: str = "",
        limit: int = 50,
    ) -> Sequence[str] | None:
        wanted = await self._statuses() if statuses is None else list(statuses)
        connection = self._connector.current()
        return await fields.find_keys(connection, data_type, path, values, wanted, start, max(limit, 0))

    async def backlog(self, data_type: str | None = None) -> Backlog:
        # Some condition on the type is what lets the query use the index.
        of_type = {"$gte": ""} if data_type is None else text(data_type)
        pipeline = [
            {"$match": {DATA_TYPE: of_type, EFFECT_CREATED_AT: {"$exists": True}}},
            {"$unwind": f"${EFFECTS}"},
            {"$group": {"_id": None, "effects": {"$sum": 1}, "oldest": {"$min": f"${EFFECT_CREATED_AT}"}}},
        ]
        totals = await self._aggregate(pipeline)
        if not totals or not totals[0]["effects"]:
            return Backlog(0, None)
        return Backlog(int(totals[0]["effects"]), from_millis(int(totals[0]["oldest"])))

    async def check_transactions(self) -> None:
        if not self._connector.current().has_transactions:
            raise ConfigurationError(
                f"A handler has transactional=True, and MongoDB at {self._shown} is a standalone, which "
                "has no transactions. Run it as a replica set (one node is enough), or drop the option."
            )

    def transaction(self) -> AbstractAsyncContextManager[Any]:
        return self._connector.current().transactions.begin()

    async def _if_few(self, data_type: str, prefix: str) -> Row | None:
        """Give a filter for the ids with this prefix, unless there are too many to sort."""
        first = saga_id(data_type, prefix)
        ids = {"_id": {"$gte": first, "$lt": first | {KEY: prefix + LAST_CHARACTER}}}
        beyond = await self._find(ids, 1, hint="_id_", skip=_SORTED_BY_SERVER, projection={"_id": 1})
        return None if beyond else ids

    async def _statuses(self) -> list[str]:
        with self._settings.server.bounded():
            found = await self._connector.current().sagas.distinct(STATUS)
        return [status for status in found if isinstance(status, str)]

    async def _save(self, write: Write) -> int:
        connection = self._connector.current()
        sessions = connection.transactions.sessions
        if not sessions or (session := sessions.get(asyncio.current_task())) is None:
            if hit := await connection.writes.submit(write):
                connection.note_confirmed(write.arguments[-1])
            return hit
        return await connection.transactions.save(session, connection.sagas, write)

    async def _delete(self, condition: Row) -> bool:
        row = await self._connector.current().loads_to_delete.submit(condition["_id"])
        if row is None or not await self._connector.write("delete_one", self._settings.sagas, condition):
            return False
        if isinstance(record_id := bookkeeping_of(row["data"]).get("id"), str):
            marks = {"_id": _starting_with("record", record_id, "batch")}
            await self._connector.write("delete_many", self._settings.marks, marks)
        return True

    async def _count(self, match: Row, index: str) -> int:
        totals = await self._aggregate([{"$match": match}, {"$count": "sagas"}], hint=index)
        return int(totals[0]["sagas"]) if totals else 0

    async def _aggregate(self, pipeline: Sequence[object], **options: Any) -> list[Row]:
        with self._settings.server.bounded():
            cursor = await resolved(self._connector.current().sagas.aggregate(pipeline, **options))
            rows: list[Row] = await cursor.to_list(None)
        return rows

    async def _keys(self, data_type: str, query: Row, limit: int) -> list[str]:
        rows = await self._find({DATA_TYPE: text(data_type), **query}, limit, projection={"_id": 1})
        return [row["_id"][KEY] for row in rows]

    async def _find(self, query: Row, limit: int, hint: str | None = None, **options: Any) -> list[Row]:
        sagas = self._connector.current().sagas
        if limit <= 0:  # MongoDB takes 0 for "no limit".
            return []
        with self._settings.server.bounded():
            cursor = sagas.find(query, limit=limit, **options)
            rows: list[Row] = await (cursor.hint(hint) if hint else cursor).to_list(None)
        return rows


def _listed(row: Row) -> ListedSaga:
    return ListedSaga(SagaKey(row["_id"]["dataType"], row["_id"][KEY]), document_of(row))


def _starting_with(first: str, value: str, second: str) -> Row:
    """Give the two-field ids whose first field has this value, as a range that the `_id` index serves."""
    return {"$gte": {first: text(value), second: ""}, "$lt": {first: f"{value}\0", second: ""}}
