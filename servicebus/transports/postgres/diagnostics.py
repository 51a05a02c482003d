"""The doctor looks at the queues as they are. Opening the transport for work would make the tables."""

from collections.abc import Collection, Mapping
from typing import Any, Final

from psycopg import AsyncConnection

from servicebus.drivers.postgres.diagnostics import examined
from servicebus.drivers.postgres.location import Location
from servicebus.drivers.postgres.pools import ConnectionSource
from servicebus.drivers.postgres.statements import escape, fetch, unescape
from servicebus.ports.diagnostics import Examination, QueueFacts, Remark
from servicebus.transports.postgres.schema import LIVE_QUEUE, NOW, PART
from servicebus.transports.postgres.tables import WAITING, as_a_broker

_QUEUE: Final = f"""
    SELECT (SELECT count(*) FROM {WAITING}),
        (SELECT count(*) FROM servicebus_consumers WHERE queue = name AND expires_at > {NOW}),
        ARRAY(SELECT type FROM servicebus_subscriptions WHERE queue = name)
    FROM servicebus_queues WHERE name = %s AND {LIVE_QUEUE}"""
_VACUUM: Final = """
    SELECT current_setting('autovacuum'), (
        SELECT min(xact_start) < now() - interval '10 minutes' FROM pg_stat_activity
        WHERE datname = current_database() AND backend_xmin IS NOT NULL AND backend_type = 'client backend'
    )"""


async def examine(source: ConnectionSource, queues: Mapping[str, Collection[str]]) -> Examination:
    with as_a_broker():
        async with source, source.for_start_up() as connection:
            location, remarks = await examined(PART, source, connection)
            found = Examination([*remarks, *await _vacuum(connection)])
            if location is None:
                return found
            if await source.pooled_settings(connection) is not None:
                text = (
                    "A pooler carries no LISTEN, so an idle worker finds a message within 250 ms by polling."
                )
                found.remarks.append(Remark("note", text, "For less, give workers the server's own address."))
            for queue, types in queues.items():
                if facts := await _facts(connection, location, queue, types):
                    found.queues[queue] = facts
    return found


async def _facts(
    connection: AsyncConnection[Any], location: Location, queue: str, types: Collection[str]
) -> QueueFacts | None:
    for waiting, consumers, subscribed in await fetch(
        connection, location.qualified(_QUEUE), [escape(queue)] * 4
    ):
        return QueueFacts(waiting, consumers, sorted(set(types) - set(map(unescape, subscribed))))
    return None


async def _vacuum(connection: AsyncConnection[Any]) -> list[Remark]:
    [(autovacuum, is_held_back)] = await fetch(connection, _VACUUM)
    if autovacuum != "on":
        text = "autovacuum is off, so the messages' table grows with every message."
        return [Remark("warning", text, "Set autovacuum = on, or vacuum servicebus_messages each minute.")]
    if is_held_back:
        text = "A transaction has been open for over 10 minutes, and the messages' table grows until it ends."
        return [Remark("warning", text, "Find it by its xact_start in pg_stat_activity.")]
    return []
