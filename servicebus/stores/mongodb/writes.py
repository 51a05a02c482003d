"""Many writes go at once, and each has its own result: how many rows it hit, or its error."""

import asyncio
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import bson
from pymongo import DeleteMany, DeleteOne, InsertOne, UpdateOne, WriteConcern
from pymongo.errors import ClientBulkWriteException, PyMongoError, WriteError

from servicebus.stores.mongodb.failures import DUPLICATE_KEY, Server
from servicebus.stores.mongodb.rows import Row

Verdict = int | Exception
Kind = Literal["insert_one", "replace_one", "update_one", "delete_one", "delete_many"]


class Write(NamedTuple):
    """An insert whose `_id` is taken hits no row."""

    kind: Kind
    collection: str
    arguments: tuple[Any, ...]


def _replace_by_id(condition: Row, row: Row, *, namespace: str) -> UpdateOne:
    """With only `_id` in its filter, an update skips the query planner, which is a third of its cost."""
    stored = ["$version", {"$ifNull": ["$token", None]}]
    holds = {"$eq": [stored, {"$literal": [condition["version"], condition["token"]]}]}
    replace = {"$replaceWith": {"$cond": [holds, {"$literal": row}, "$$ROOT"]}}
    return UpdateOne({"_id": condition["_id"]}, [replace], namespace=namespace)


_MODELS: dict[str, Any] = {
    "insert_one": InsertOne,
    "replace_one": _replace_by_id,
    "update_one": UpdateOne,
    "delete_one": DeleteOne,
    "delete_many": DeleteMany,
}


async def in_one_command(
    server: Server, database: Any, concern: WriteConcern, writes: Sequence[Write]
) -> list[Verdict]:
    """This takes one round trip and one sync. Only MongoDB 8's `bulkWrite` says what each write hit."""
    prefix = f"{database.name}."
    models = [_MODELS[kind](*arguments, namespace=prefix + name) for kind, name, arguments in writes]
    verdicts: dict[int, Verdict] = {}
    try:
        result = await database.client.bulk_write(
            models, ordered=False, verbose_results=True, write_concern=concern
        )
    except ClientBulkWriteException as error:
        # Unconfirmed, even a refusal may rest on a write that will be rolled back.
        if error.error or error.write_concern_errors:
            raise server.outage(error.error or next(iter(error.write_concern_errors or ()))) from None
        result = error.partial_result
        failures: Any = error.write_errors
        for failure in failures:
            index = failure["idx"]
            verdicts[index] = failed(server, writes[index], failure["code"], failure["errmsg"])
    if result is not None:
        verdicts.update(dict.fromkeys(result.insert_results, 1))
        verdicts.update({index: each.modified_count for index, each in result.update_results.items()})
        verdicts.update({index: each.deleted_count for index, each in result.delete_results.items()})
    if len(verdicts) < len(writes):
        # The server gives up on the rest of a batch when it steps down or runs out of time.
        raise server.outage("it stopped part-way through a batch of writes")
    return [verdicts[index] for index in range(len(writes))]


async def side_by_side(server: Server, collections: dict[str, Any], writes: Sequence[Write]) -> list[Verdict]:
    """Each write gets a call of its own, where the server has no `bulkWrite`."""
    return await asyncio.gather(*(_alone(server, collections[write.collection], write) for write in writes))


async def _alone(server: Server, collection: Any, write: Write) -> Verdict:
    # Plain documents suit every client, and raw BSON only some.
    arguments = [bson.decode(bson.encode(each)) for each in write.arguments]
    try:
        result = await getattr(collection, write.kind)(*arguments)
    except WriteError as error:
        return failed(server, write, error.code, str(error))
    except PyMongoError as error:
        return server.outage(error)
    if write.kind == "insert_one":
        return 1
    return int(result.deleted_count if write.kind.startswith("delete") else result.matched_count)


def failed(server: Server, write: Write, code: int | None, message: str) -> Verdict:
    return 0 if code == DUPLICATE_KEY and write.kind == "insert_one" else server.refused(code, message)
