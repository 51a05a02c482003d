"""The outbox in the application's MongoDB. A session spans databases, so only its cluster has to match."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from servicebus.endpoint.outbox import Caller
from servicebus.errors import ConfigurationError
from servicebus.outbox.transactions import (
    backlog_of,
    bound_to_a_loop,
    mongo_session_of,
    no_transaction,
    resolved,
    wrong_database,
)
from servicebus.ports.store import Backlog, TimeoutRecord
from servicebus.stores.mongodb import MongoSagaStore
from servicebus.stores.mongodb.rows import text
from servicebus.stores.mongodb.timeouts import timeout_row


class _Place(NamedTuple):
    cluster: str
    database: str


class MongoOutbox:
    def __init__(self, store: MongoSagaStore) -> None:
        self.timeouts = store.timeouts
        self._store = store
        self._connector = store._connector
        self._place: _Place | None = None
        self._matching_clients: WeakValueDictionary[int, Any] = WeakValueDictionary()

    async def prepare(self) -> None:
        if self._place is None:
            await self._locate()

    async def write(self, caller: Caller, rows: Sequence[TimeoutRecord]) -> None:
        session = await mongo_session_of(caller)
        if not session.in_transaction:
            raise no_transaction()
        can_locate = not (caller.blocking and self._connector.on_callers_client)
        if self._place is None and not can_locate:
            raise bound_to_a_loop(self._store)
        client, place = session.client, self._place or await caller.aside(self._locate)
        if id(client) not in self._matching_clients:
            theirs = _cluster(await resolved(client.admin.command("hello")))
            # Asked again before it is refused, since members come and go.
            if theirs != place.cluster and can_locate:
                place = await caller.aside(self._locate)
            if theirs != place.cluster:
                raise wrong_database(theirs, place.cluster)
            self._matching_clients[id(client)] = client
        collection = client[place.database][self._connector.settings.timeouts]
        await resolved(collection.insert_many(list(map(timeout_row, rows)), session=session))

    async def backlog(self, line: str) -> Backlog:
        pipeline = [
            {"$match": {"endpoint": text(line)}},
            {"$group": {"_id": None, "rows": {"$sum": 1}, "oldest": {"$min": "$dueAt"}}},
        ]
        with self._connector.settings.server.bounded():
            cursor = await resolved(self._connector.current().timeouts.aggregate(pipeline))
            totals = await cursor.to_list(None)
        return backlog_of(totals[0]["rows"], int(totals[0]["oldest"])) if totals else Backlog(0, None)

    async def _locate(self) -> _Place:
        # The store stays closed. Opening it makes collections, which a transaction under way cannot write to.
        async with self._connector.database() as database:
            hello, server = {}, self._connector.settings.server
            with server.bounded(starting=True), suppress(NotImplementedError):  # mongomock
                hello = await database.command({"hello": 1})
        if "setName" not in hello and hello.get("msg") != "isdbgrid":
            raise ConfigurationError(
                f"The outbox is in {self._store!r}, a standalone MongoDB, which has no transactions. "
                "Run it as a replica set; one member is enough."
            )
        self._place = _Place(_cluster(hello), database.name)
        return self._place


def _cluster(hello: dict[str, Any]) -> str:
    if "setName" in hello:
        return f"the replica set {hello['setName']} at {', '.join(sorted(hello['hosts']))}"
    return "a sharded MongoDB" if hello.get("msg") == "isdbgrid" else "a standalone MongoDB"
