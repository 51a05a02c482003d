"""A connection makes the indexes, and sends reads and writes in batches.

A load must not show a write that can still be lost, because the engine skips messages and sends effects on
the strength of it. MongoDB shows a write to readers before it is journalled or replicated. So a batch of
loads that found something is followed by a write that hits no row, which the server confirms only when all
that came before it meets the write concern. A row that is, byte for byte, one whose save this connection has
had confirmed needs no such write.

No read concern does this job as well. A standalone has none that waits for the journal; "majority" can miss a
confirmed write just after an election; "linearizable" on a set of one waits up to 100 ms for the journal.

Behind a mongos, though, that write would reach one shard, and the driver sees no shard's elections. There
the reads are linearizable: each shard answers once a majority has what it read, and only if it still leads.
"""

from collections import OrderedDict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any, Final

from bson import CodecOptions, DatetimeConversion, encode
from pymongo import IndexModel, ReadPreference, WriteConcern
from pymongo.read_concern import ReadConcern

from servicebus.drivers.batching import Batcher
from servicebus.stores.mongodb import marks, writes
from servicebus.stores.mongodb.failures import Server
from servicebus.stores.mongodb.rows import Row, token_of
from servicebus.stores.mongodb.transactions import Transactions

DATA_TYPE: Final = "_id.dataType"
EFFECTS: Final = "data._saga.effects"
EFFECT_CREATED_AT: Final = "data._saga.effects.createdAt"
EXPIRES_AT: Final = "data._saga.expiresAt"
STATUS: Final = "data._saga.status"
STATUS_INDEX: Final = "servicebus_status"
CREATED_AT: Final = "data._saga.createdAt"
AGE_INDEX: Final = "servicebus_age"
KEY_FIELD: Final = "_id.correlationId"
NO_ROW: Final = {"_id": "no row has this id"}

_MONGODB_8: Final = 25
"""This is its wire version."""
_REMEMBERED_SAVES: Final = 4096
_WORTH_COMPARING: Final = 4
"""For more rows than this, encoding each costs more than the round trip that they share."""
_LOADS_PER_TURN: Final = 16
"""A handler runs after each load. The first saves can be written while the later handlers run."""
_INDEX_BUILD_SECONDS: Final = 600
_ANY_VALUE: Final = CodecOptions[Row](
    datetime_conversion=DatetimeConversion.DATETIME_AUTO, unicode_decode_error_handler="backslashreplace"
)


@dataclass(frozen=True, slots=True)
class Settings:
    sagas: str
    marks: str
    timeouts: str
    write_concern: WriteConcern
    server: Server


class Connection:
    """The database may be of any asyncio client, and those share no type."""

    def __init__(self, database: Any, settings: Settings, hello: Row) -> None:
        self.settings = settings
        self._database = database
        self._has_bulk_write = hello.get("maxWireVersion", 0) >= _MONGODB_8
        self._write_concern = _honoured(settings.write_concern, hello)
        concern = self._write_concern.document
        self.has_server = bool(hello)
        # With weaker writes there is nothing to wait for.
        self._confirms_loads = self.has_server and bool(concern.get("j") or concern.get("w", 1) != 1)
        self.is_sharded = is_sharded(hello)
        # With w=1 the user has chosen not to wait for a majority, which may never come.
        self._shards_confirm_reads = self.is_sharded and concern.get("w", 1) != 1

        self.sagas = self.collection(settings.sagas)
        self.timeouts = self.collection(settings.timeouts)
        # A server may hold a value that Python cannot, which must not fail the reading of the other rows.
        self.lenient_timeouts = self.timeouts.with_options(_ANY_VALUE) if self.has_server else self.timeouts
        self.marks = self.collection(settings.marks)
        level = "linearizable" if self._shards_confirm_reads else "local"
        self._readers = {
            name: self.collection(name, level) for name in (settings.sagas, settings.marks, settings.timeouts)
        }

        self.has_transactions = not is_standalone(hello)
        self.transactions = Transactions(
            database.client, self._write_concern, settings.server, lambda: update_no_row(self.sagas)
        )
        self._confirmed: OrderedDict[str, int] = OrderedDict()
        self.writes = Batcher(self._write, name="mongodb-writes")
        self.loads = Batcher(self._load, name="mongodb-loads", verdicts_per_turn=_LOADS_PER_TURN)
        self.loads_to_delete = Batcher(self._load, name="mongodb-loads-to-delete")
        self.mark_lookups = Batcher(self._look_up_marks, name="mongodb-marks")

    @classmethod
    async def open(cls, database: Any, settings: Settings) -> "Connection":
        with settings.server.bounded(starting=True):
            connection = cls(database, settings, await ask_hello(database))
        await connection._create_indexes()
        return connection

    def note_confirmed(self, saved: Row) -> None:
        self._confirmed[token_of(saved)] = hash(saved["data"].raw)
        if len(self._confirmed) > _REMEMBERED_SAVES:
            self._confirmed.popitem(last=False)

    async def drain(self) -> None:
        for batcher in (self.loads, self.loads_to_delete, self.mark_lookups, self.writes):
            await batcher.drain()

    async def server_time(self) -> datetime | None:
        with self.settings.server.bounded():
            return (await ask_hello(self._database)).get("localTime")

    def collection(self, name: str, read_concern: str = "local") -> Any:
        # Nothing is inherited from the caller's client, which may read from secondaries or skip the journal.
        return self._database.get_collection(
            name,
            codec_options=CodecOptions(tz_aware=True),
            read_preference=ReadPreference.PRIMARY,
            read_concern=ReadConcern(read_concern),
            write_concern=self._write_concern,
        )

    async def _create_indexes(self) -> None:
        def where_set(field: str, name: str) -> IndexModel:
            only = {field: {"$exists": True}}
            return IndexModel([(DATA_TYPE, 1), (field, 1)], name=name, partialFilterExpression=only)

        with replace(self.settings.server, seconds=_INDEX_BUILD_SECONDS).bounded(starting=True):
            await self.sagas.create_indexes(
                [
                    where_set(EFFECT_CREATED_AT, "servicebus_unsent"),
                    where_set(EXPIRES_AT, "servicebus_expiring"),
                    IndexModel([(STATUS, 1), ("_id", 1)], name=STATUS_INDEX),
                    IndexModel(
                        [(STATUS, 1), (DATA_TYPE, 1), (CREATED_AT, 1), (KEY_FIELD, 1)], name=AGE_INDEX
                    ),
                ]
            )
            await self.timeouts.create_index([("endpoint", 1), ("availableAt", 1)], name="servicebus_due")
            await self.marks.create_index(marks.FIELD, name="servicebus_marks")

    async def _write(self, batch: Sequence[writes.Write]) -> list[writes.Verdict]:
        server = self.settings.server
        with server.bounded():
            if self._has_bulk_write:
                return await writes.in_one_command(server, self._database, self._write_concern, batch)
            collections = {each.name: each for each in (self.sagas, self.marks, self.timeouts)}
            verdicts = await writes.side_by_side(server, collections, batch)
            if self._confirms_loads:
                await self._confirm_duplicates(batch, verdicts)
            return verdicts

    async def _confirm_duplicates(
        self, batch: Sequence[writes.Write], verdicts: list[writes.Verdict]
    ) -> None:
        """With a duplicate key, the driver drops the news that the write concern was not met."""
        taken: dict[str, dict[int, Any]] = {}
        for index, write in enumerate(batch):
            if write.kind == "insert_one" and verdicts[index] == 0:
                taken.setdefault(write.collection, {})[index] = write.arguments[0]["_id"]
        for name, ids in taken.items():
            rows = await self._durable_rows(name, list(ids.values()))
            for index, row in zip(ids, rows, strict=True):
                # The engine loads a saga that it could not insert. It takes any other row to be there.
                if row is None and name != self.settings.sagas:
                    verdicts[index] = self.settings.server.outage("a row was there, and then was not")

    async def _load(self, ids: Sequence[Row]) -> list[Row | None]:
        with self.settings.server.bounded():
            return await self._durable_rows(self.settings.sagas, ids)

    async def _durable_rows(self, name: str, ids: Sequence[Any]) -> list[Row | None]:
        collection = self._readers[name]
        if self._shards_confirm_reads or not self._confirms_loads:
            return await _by_id(collection, ids)
        while True:
            primary = self._primary()
            rows = await _by_id(collection, ids)
            if name == self.settings.sagas and self._known_to_be_durable([row for row in rows if row]):
                return rows
            if self.is_sharded:
                # The ids lead it to the shards that hold these rows.
                await collection.delete_many({"_id": {"$in": ids}, "no row has this field": True})
            else:
                await collection.delete_one(NO_ROW)
            # A restart or an election in between may have lost what was read.
            if self._primary() == primary:
                return rows

    def _known_to_be_durable(self, rows: Sequence[Row]) -> bool:
        # Not by the token alone, which neither the clearing of effects nor an edit by hand changes.
        return len(rows) <= _WORTH_COMPARING and all(
            (saved := self._confirmed.get(token_of(row))) is not None and saved == hash(encode(row["data"]))
            for row in rows
        )

    async def _look_up_marks(self, questions: Sequence[Collection[str]]) -> list[set[str]]:
        # A mark is saved in its record before it is copied to a side row, so one that is found is true.
        # But a shard's deposed primary may lack one that the record, on another shard, has let go.
        with self.settings.server.bounded():
            return await marks.look_up(self._readers[self.settings.marks], questions)

    def _primary(self) -> list[object]:
        servers = self._database.client.topology_description.server_descriptions().values()
        return [(server.topology_version, server.election_id) for server in servers if server.is_writable]


async def update_no_row(collection: Any) -> None:
    await collection.update_one(NO_ROW, {"$set": {"version": 0}})


async def ask_hello(database: Any) -> Row:
    """The server describes itself. A client with no server behind it runs no commands, and so gives {}."""
    try:
        # The caller's client may decode dates in any way.
        hello: Row = await database.command(
            {"hello": 1}, codec_options=CodecOptions[Row](tz_aware=True, tzinfo=UTC)
        )
    except NotImplementedError:
        return {}
    return hello


def is_sharded(hello: Row) -> bool:
    return hello.get("msg") == "isdbgrid"


def is_standalone(hello: Row) -> bool:
    return "setName" not in hello and not is_sharded(hello)


def _honoured(concern: WriteConcern, hello: Row) -> WriteConcern:
    """Put the same promise, in words that this server keeps.

    Given w="majority", MongoDB 8 leaves the wait for the journal to replication, even with j=True. A
    standalone has no replication, so it confirms at once, and kill -9 loses the write. It does wait for w=1.
    """
    if is_standalone(hello) and concern.document.get("w") == "majority":
        return WriteConcern(w=1, j=concern.document.get("j", True))
    return concern


async def _by_id(collection: Any, ids: Sequence[Any]) -> list[Row | None]:
    if len(ids) == 1:
        # A lone message waits for this. It skips the server's query planner.
        return [await collection.find_one({"_id": ids[0]})]
    # With room to spare in the first reply, the server closes the cursor without being asked for more.
    rows = await collection.find({"_id": {"$in": ids}}, batch_size=len(ids) + 1).to_list(None)
    found = {_hashable(row["_id"]): row for row in rows}
    return [found.get(_hashable(row_id)) for row_id in ids]


def _hashable(row_id: Row | str) -> object:
    return row_id if isinstance(row_id, str) else tuple(row_id.values())
