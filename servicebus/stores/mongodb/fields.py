"""Each searchable field has an index on the rows of its type, which the server keeps up to date."""

import json
from collections.abc import Sequence
from typing import Final

import pymongo
from pymongo import errors

from servicebus.errors import ConfigurationError
from servicebus.ports.store import FieldPath, FieldValue
from servicebus.stores.documents import index_name
from servicebus.stores.mongodb.connection import DATA_TYPE, KEY_FIELD, STATUS, Connection
from servicebus.stores.mongodb.failures import cause_of, code_of, lacks_a_privilege
from servicebus.stores.mongodb.rows import escaped_value, text

_BAD_VALUE: Final = 2
"""This is the answer to a hint at an index that is missing, or is still being built."""
_CANNOT_CREATE_INDEX: Final = 67
_BUILD_SECONDS: Final = 86_400
_MOST_RUNS: Final = 48
"""The server merges up to 200 runs of an index, and a null can count double. It would sort any more."""


async def build(connection: Connection, data_type: str, path: FieldPath) -> None:
    """The server lets saves go on, joins a build that is under way, and resumes one after a restart."""
    keys = [(_field(path), 1), (STATUS, 1), (KEY_FIELD, 1)]
    name, only = index_name(data_type, path), {DATA_TYPE: text(data_type)}
    try:
        with pymongo.timeout(_BUILD_SECONDS):
            await connection.sagas.create_index(keys, name=name, partialFilterExpression=only)
    except errors.PyMongoError as error:
        if code_of(error) == _CANNOT_CREATE_INDEX:
            advice = "A collection has at most 64 indexes. Drop some, or give the saga a store of its own."
        elif lacks_a_privilege(error):
            advice = "Grant the store's user createIndex."
        else:
            options = json.dumps({"name": name, "partialFilterExpression": only})
            advice = f"If that goes on, call createIndex({json.dumps(dict(keys))}, {options})."
        raise ConfigurationError(f"MongoDB said: {cause_of(error):.200}. {advice}") from None


async def find_keys(
    connection: Connection,
    data_type: str,
    path: FieldPath,
    values: Sequence[FieldValue],
    statuses: Sequence[str],
    start: str,
    limit: int,
) -> list[str] | None:
    keys: set[str] = set()
    of_type = {DATA_TYPE: text(data_type), STATUS: {"$in": [None, *map(text, statuses)]}}
    size = max(_MOST_RUNS // (len(statuses) + 1), 1)
    # Null is read first, so that a row which gains the field meanwhile is not missed.
    wanted = [escaped_value(value) for value in sorted(values, key=lambda value: value is not None)]
    for first in range(0, len(wanted), size):
        query = of_type | {_field(path): {"$in": wanted[first : first + size]}, KEY_FIELD: {"$gte": start}}
        with connection.settings.server.bounded():
            # MongoDB takes a limit of 0 for "no limit".
            cursor = connection.sagas.find(query, {"_id": 1}, sort=[(KEY_FIELD, 1)], limit=max(limit, 1))
            try:
                rows = await cursor.hint(index_name(data_type, path)).to_list(None)
            except errors.OperationFailure as error:
                if error.code == _BAD_VALUE and "hint" in cause_of(error):
                    return None
                raise
        keys.update(row["_id"]["correlationId"] for row in rows)
    return sorted(keys)[:limit]


def _field(path: FieldPath) -> str:
    return ".".join(("data", *path))
