"""The timeouts that ServiceConnect for Node has stored. They are only ever read."""

from collections.abc import AsyncIterator
from typing import Any, Final, NamedTuple

from servicebus.stores.mongodb.rows import Row, document_of, text
from servicebus.stores.mongodb.sagas import MongoSagaStore

_PAGE: Final = 500


class NodeTimeout(NamedTuple):
    """Another program wrote it, so any field but the id may hold anything."""

    id: str
    type: Any
    key: Any
    due_at: Any
    payload: Any


async def node_timeouts(
    store: MongoSagaStore, collection: str, data_type: str
) -> AsyncIterator[list[NodeTimeout]]:
    """Those of one type of saga, a page at a time. A leased one counts: it may never have been sent."""
    connection = store._connector.current()
    cursor = connection.collection(collection).find({"sagaDataType": text(data_type)}, batch_size=_PAGE)
    while True:
        with connection.settings.server.bounded():
            rows = await cursor.to_list(_PAGE)
        if not rows:
            return
        yield [_timeout(row) for row in rows]


def _timeout(row: Row) -> NodeTimeout:
    payload = document_of({"data": row.get("payload")})
    return NodeTimeout(
        str(row["_id"]), row.get("name"), row.get("sagaCorrelationId"), row.get("runAt"), payload
    )
