"""The doctor looks at the queues as they are. Opening the transport for work would make the tables."""

from collections.abc import Collection, Mapping
from typing import Any, Final

from psycopg import AsyncConnection

from servicebus.drivers.postgres.diagnostics import examined
from servicebus.drivers.postgres.location import Location
from servicebus.drivers.postgres.pools import ConnectionSource
from servicebus.drivers.postgres.statements import escape, fetch, unescape
from servicebus.ports.diagnostics import Examination, QueueFacts, Remark
from servicebus.ports.transport import ListedQueue
from servicebus.transports.postgres.schema import LIVE_QUEUE, NOW, PART
from servicebus.transports.postgres.tables import WAITING, as_a_broker

_QUEUE: Final = f"""
    SELECT (SELECT count(*) FROM {WAITING}),
        (SELECT count(*) FROM servicebus_consumers WHERE queue = name AND expires_at > {NOW}),
        ARRAY(SELECT type FROM servicebus_subscriptions WHERE queue = name),
        (SELECT count(*) FROM servicebus_messages WHERE queue = name AND holder = 0 AND due_at > {NOW})
    FROM servicebus_queues WHERE name = %s AND {LIVE_QUEUE}"""
_NAMES: Final = "SELECT name FROM servicebus_queues WHERE expires_at IS NULL ORDER BY name"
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
                if it := await _listed(connection, location, queue):
                    missing = sorted(set(types).difference(it.subscriptions or ()))
                    found.queues[queue] = QueueFacts(it.waiting, it.consumers, missing)
    return found


async def list_queues(source: ConnectionSource) -> list[ListedQueue]:
    with as_a_broker():
        async with source, source.for_start_up() as connection:
            location, _ = await examined(PART, source, connection)
            if location is None:
                return []
            names = await fetch(connection, location.qualified(_NAMES))
            return [it for (name,) in names if (it := await _listed(connection, location, unescape(name)))]


async def _listed(connection: AsyncConnection[Any], location: Location, queue: str) -> ListedQueue | None:
    rows = await fetch(connection, location.qualified(_QUEUE), [escape(queue)] * 4)
    for waiting, consumers, subscribed, delayed in rows:
        return ListedQueue(queue, sorted(map(unescape, subscribed)), waiting, delayed, consumers)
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
