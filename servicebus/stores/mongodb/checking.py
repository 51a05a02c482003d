"""A starting worker tries all that it will need of the server, with calls that change nothing."""

from contextlib import suppress
from typing import Any, Final

from pymongo import errors

from servicebus.errors import ConfigurationError
from servicebus.logs import get_logger
from servicebus.stores.mongodb.connection import NO_ROW, Connection, update_no_row
from servicebus.stores.mongodb.failures import lacks_a_privilege
from servicebus.stores.mongodb.rows import Row

log = get_logger(__name__)

_TRIALS: Final[dict[str, Any]] = {
    "find": lambda collection: collection.find_one(NO_ROW),
    # The server checks the privilege first, and then refuses an array as an id.
    "insert": lambda collection: collection.insert_one({"_id": []}),
    "update": update_no_row,
    "remove": lambda collection: collection.delete_one(NO_ROW),
}
_SHARD_KEY_REMEDY: Final = 'Run reshardCollection with the key {_id: "hashed"}, or leave it unsharded.'


async def check_for_worker(connection: Connection) -> None:
    if not connection.has_server:
        return
    server = connection.settings.server
    with server.bounded(starting=True):
        problems = [*await _missing_privileges(connection), *await _capped(connection)]
        if connection.is_sharded:
            problems += await _wrong_shard_keys(connection)
    if problems:
        raise ConfigurationError(f"{server.name} cannot serve a worker. {' '.join(problems)}")


async def _missing_privileges(connection: Connection) -> list[str]:
    """A role may have been cut to fit its worker, so it is refused only if no worker could do with it."""
    collections = (connection.sagas, connection.timeouts, connection.marks)
    uses = (_TRIALS, _TRIALS, ("find", "insert", "remove"))
    denied = [
        [action for action in actions if await _is_denied(collection, action)]
        for collection, actions in zip(collections, uses, strict=True)
    ]
    lacking = "; ".join(
        f"{', '.join(actions)} on {collection.full_name}"
        for collection, actions in zip(collections, denied, strict=True)
        if actions
    )
    advice = f"Its user lacks {lacking}. Grant these actions, or the database's readWrite role."
    runs_sagas, relays_an_outbox = set(denied[0]) <= {"remove"}, set(denied[1]) <= {"insert"}
    if not (runs_sagas or relays_an_outbox):
        return [advice]
    if lacking:
        log.warning("MongoDB will refuse some of what a worker may need", advice=advice)
    return []


async def _is_denied(collection: Any, action: str) -> bool:
    try:
        await _TRIALS[action](collection)
    except errors.OperationFailure as error:
        if lacks_a_privilege(error):
            return True
        if not isinstance(error, errors.WriteError):
            raise
    return False


async def _capped(connection: Connection) -> list[str]:
    problems = []
    for collection in (connection.sagas, connection.timeouts, connection.marks):
        # It takes listCollections, which a worker can do without.
        with suppress(errors.OperationFailure):
            if (await collection.options()).get("capped"):
                problems.append(
                    f"{collection.full_name} is capped, so MongoDB deletes its oldest rows. "
                    "Copy them to a plain collection of that name."
                )
    return problems


async def _wrong_shard_keys(connection: Connection) -> list[str]:
    """MongoDB keeps an `_id` unique only within a shard, so the id must decide the shard.

    Marks may have any key, since a mark that is stored twice does no harm.
    """
    problems = []
    for collection, fixed_by_id in (
        (connection.sagas, "data.correlationId"),
        (connection.timeouts, "endpoint"),
    ):
        key = await _shard_key(collection)
        if any(field.partition(".")[0] != "_id" and field != fixed_by_id for field in key):
            problems.append(
                f"{collection.full_name} is sharded on {', '.join(key)}, so two shards can each hold a row "
                f"with the same id. {_SHARD_KEY_REMEDY}"
            )
    return problems


async def _shard_key(collection: Any) -> Row:
    """The key is empty if the collection has none, or this user cannot see it."""
    database, name = collection.database, collection.full_name
    with suppress(errors.OperationFailure):
        entry = await database.client["config"]["collections"].find_one({"_id": name})
        return dict((entry or {}).get("key", {}))
    # The readWrite role cannot read `config`. From MongoDB 8.0.10 it can ask this way.
    with suppress(errors.OperationFailure):
        pipeline = [{"$listClusterCatalog": {}}, {"$match": {"ns": name}}]
        answer = await database.command({"aggregate": 1, "pipeline": pipeline, "cursor": {}})
        for entry in answer["cursor"]["firstBatch"]:
            return dict(entry.get("shardKey", {}))
    return {}
