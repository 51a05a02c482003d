"""The schema that has our tables is settled once, since a pooler's sessions can differ."""

import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Final

from psycopg import AsyncConnection

from servicebus.drivers.postgres.pools import ConnectionSource, OwnPool
from servicebus.drivers.postgres.statements import fetch
from servicebus.errors import ConfigurationError

_OUR_NAMES: Final = re.compile(
    r"\bservicebus_(?:schema|sagas|marks|timeouts|write|queues|subscriptions|consumers|messages|send|consume)\b"
)
_PATHS: Final = """
    SELECT setting, reset_val, source IN ('user', 'database', 'database user')
    FROM pg_settings WHERE name = 'search_path'"""
_SCHEMA: Final = """
    SELECT (SELECT relnamespace::regnamespace::text FROM pg_class WHERE oid = found)
    FROM (
        SELECT to_regclass('servicebus_schema') FROM set_config('search_path', %s, true) OFFSET 0
    ) AS _(found)"""
_ELSEWHERE: Final = """
    SELECT relnamespace::regnamespace::text FROM pg_class
    WHERE relname = 'servicebus_schema' AND has_table_privilege(oid, 'SELECT')"""


@dataclass(frozen=True, slots=True)
class Location:
    schema: str
    """It is quoted, if it needs to be."""
    search_path: str
    """Our functions find the tables by this, and a handler finds its own."""

    def qualified(self, sql: str) -> str:
        return _qualified(self.schema, sql)


@lru_cache(maxsize=256)
def _qualified(schema: str, sql: str) -> str:
    if "%s" in sql:
        schema = schema.replace("%", "%%")
    return _OUR_NAMES.sub(lambda name: f"{schema}.{name[0]}", sql)


async def locate(connection: AsyncConnection[Any], search_path: str) -> Location | None:
    [(schema,)] = await fetch(connection, _SCHEMA, [search_path])
    return None if schema is None else Location(schema, search_path)


async def search_path_of(source: ConnectionSource, connection: AsyncConnection[Any]) -> str:
    [(current, default, is_chosen)] = await fetch(connection, _PATHS)
    settings = await source.pooled_settings(connection)
    if settings is None:
        return str(current)
    if "search_path" in settings:
        return settings["search_path"]
    # A SET in this session may be the work of the caller's pool, of the pooler, or of any other client.
    is_own = isinstance(source, OwnPool)
    paths: list[str] = [default, current] if is_own else [current, default]
    for path in paths:
        if await locate(connection, path):
            return path
    if not (is_own or is_chosen) and (elsewhere := await fetch(connection, _ELSEWHERE)):
        raise ConfigurationError(
            f"{source.server} has servicebus's tables in the schema {elsewhere[0][0]}, which this session's "
            "search_path leaves out. A pooler does not keep what your pool sets on connecting, so no second "
            "set was made. Name the schema that you mean: ALTER ROLE <role> SET search_path = <schema>."
        )
    return paths[0]
