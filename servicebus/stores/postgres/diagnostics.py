"""The doctor looks at a database as it is. Opening it for work would make the tables."""

from servicebus.drivers.postgres.diagnostics import examined
from servicebus.drivers.postgres.pools import ConnectionSource
from servicebus.drivers.postgres.statements import fetch, from_json, unescape
from servicebus.ports.diagnostics import SAMPLE, Examination
from servicebus.stores.postgres.schema import PART

_SAMPLE = f"""
    SELECT data_type, correlation_id, (document -> '_saga')::text FROM servicebus_sagas
    WHERE document -> '_saga' IS NOT NULL LIMIT {SAMPLE}"""


async def examine(source: ConnectionSource) -> Examination:
    async with source, source.for_start_up() as connection:
        location, remarks = await examined(PART, source, connection)
        rows = await fetch(connection, location.qualified(_SAMPLE)) if location else []
    return Examination(
        remarks,
        sagas=[(unescape(t), unescape(key), from_json(kept)) for t, key, kept in rows],
        used=location is not None,
    )
