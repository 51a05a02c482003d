"""The outbox is in the application's MongoDB. A session spans databases, so only its cluster must match."""

from collections.abc import Sequence
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from servicebus.drivers.opening import ServerStore, resolved
from servicebus.errors import ConfigurationError
from servicebus.ports.store import Backlog, ITimeoutStore, TimeoutRecord
from servicebus.stores.documents import backlog_of
from servicebus.stores.mongodb.connection import ask_hello, is_sharded, is_standalone
from servicebus.stores.mongodb.connector import Connector
from servicebus.stores.mongodb.rows import text
from servicebus.stores.mongodb.timeouts import timeout_row
from servicebus.stores.outbox import (
    ServerOutbox,
    no_transaction,
    recognise,
    wrong_database,
)


class _Identity(NamedTuple):
    cluster: str
    database: str


class MongoOutbox(ServerOutbox[_Identity]):
    def __init__(self, store: ServerStore, timeouts: ITimeoutStore, connector: Connector) -> None:
        super().__init__(store, timeouts)
        self._connector = connector
        self._matching_clients: WeakValueDictionary[int, Any] = WeakValueDictionary()

    async def write(self, transaction: object, rows: Sequence[TimeoutRecord], *, blocking: bool) -> None:
        session = await recognise(transaction, blocking, "mongodb")
        if not session.in_transaction:
            raise no_transaction()
        client, ours = session.client, await self._known_identity(blocking)
        if id(client) not in self._matching_clients:
            theirs = _cluster(await resolved(client.admin.command("hello")))
            # Ask again before refusing, since members come and go.
            ours = await self._known_identity(blocking, refresh=theirs != ours.cluster)
            if theirs != ours.cluster:
                raise wrong_database(theirs, ours.cluster)
            self._matching_clients[id(client)] = client
        collection = client[ours.database][self._connector.settings.timeouts]
        await resolved(collection.insert_many(list(map(timeout_row, rows)), session=session))

    async def backlog(self, endpoint: str) -> Backlog:
        pipeline = [
            {"$match": {"endpoint": text(endpoint)}},
            {"$group": {"_id": None, "rows": {"$sum": 1}, "oldest": {"$min": "$dueAt"}}},
        ]
        with self._connector.settings.server.bounded():
            cursor = await resolved(self._connector.current().timeouts.aggregate(pipeline))
            totals = await cursor.to_list(None)
        return backlog_of(totals[0]["rows"], int(totals[0]["oldest"])) if totals else Backlog(0, None)

    async def _identify(self) -> _Identity:
        # The store stays closed. Opening it makes collections, which a transaction under way cannot write to.
        async with self._connector.database() as database:
            with self._connector.settings.server.bounded(starting=True):
                hello = await ask_hello(database)
        if is_standalone(hello):
            raise ConfigurationError(
                f"The outbox is in {self._store!r}, a standalone MongoDB, which has no transactions. "
                "Run it as a replica set; one member is enough."
            )
        return _Identity(_cluster(hello), database.name)


def _cluster(hello: dict[str, Any]) -> str:
    if "setName" in hello:
        return f"the replica set {hello['setName']} at {', '.join(sorted(hello['hosts']))}"
    return "a sharded MongoDB" if is_sharded(hello) else "a standalone MongoDB"
