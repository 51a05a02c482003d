"""The doctor asks these questions of a database, for the store and the transport alike."""

from typing import Any, Final

from psycopg import AsyncConnection

from servicebus.drivers.postgres.location import Location, search_path_of
from servicebus.drivers.postgres.parts import Part
from servicebus.drivers.postgres.permissions import open_to_the_web
from servicebus.drivers.postgres.pools import ConnectionSource
from servicebus.drivers.postgres.statements import fetch
from servicebus.ports.diagnostics import Remark

_SETTINGS: Final = """
    SELECT current_setting('server_version'), current_setting('fsync'), current_setting('full_page_writes'),
        current_setting('synchronous_commit'), current_setting('synchronous_standby_names'),
        (SELECT count(*) FROM pg_stat_replication)"""


async def examined(
    part: Part, source: ConnectionSource, connection: AsyncConnection[Any]
) -> tuple[Location | None, list[Remark]]:
    """Find the part's tables without making them, and judge how safe they are."""
    [settings] = await fetch(connection, _SETTINGS)
    remarks = _judged(part, *settings)
    location = await part.find(connection, await search_path_of(source, connection))
    if location is None:
        advice = "Check the database's name, or start a worker, which makes them."
        return None, [*remarks, Remark("warning", f"The database has no {part.holds} tables yet.", advice)]
    tables, roles = await open_to_the_web(connection, location, [*part.rights, "servicebus_schema"])
    if tables:
        text = (
            f"The {part.name}'s tables are open to {' and '.join(roles)}, with no row security. Where their "
            "schema is served over HTTP, as Supabase serves public, callers from the web can use them."
        )
        advice = f"Run: REVOKE ALL ON {', '.join(tables)} FROM PUBLIC, {', '.join(roles)};"
        remarks.append(Remark("warning", text, advice))
    return location, remarks


def _judged(
    part: Part, version: str, fsync: str, pages: str, commit: str, waits_for: str, standbys: int
) -> list[Remark]:
    remarks = [Remark("ok", f"PostgreSQL {version.split()[0]} answers.")]
    if fsync != "on":
        remarks.append(Remark("error", f"A power cut can lose or corrupt {part.holds}s.", "Set fsync = on."))
    if pages != "on":
        advice = "Set full_page_writes = on, unless the file system writes pages whole, as ZFS does."
        remarks.append(Remark("warning", "A power cut can leave a page half written.", advice))
    if fsync == pages == "on":
        remarks.append(Remark("ok", "fsync and full_page_writes are on."))
    if commit == "off":
        text = (
            f"synchronous_commit is off. The {part.name}'s commits still wait for the disk; your own may not."
        )
        advice = "Set synchronous_commit = on if your code writes what a saga relies on."
        remarks.append(Remark("note", text, advice))
    if standbys and (not waits_for or commit == "local"):
        text = f"A failover to a standby can lose the {part.name}'s latest writes."
        advice = "Name it in synchronous_standby_names, with synchronous_commit = on."
        remarks.append(Remark("warning", text, advice))
    return remarks
