"""The doctor looks at a database as it is. Opening it for work would make the tables."""

from servicebus.ports.diagnostics import SAMPLE, Examination, Remark
from servicebus.stores.postgres import schema
from servicebus.stores.postgres.location import search_path_of
from servicebus.stores.postgres.permissions import open_to_the_web
from servicebus.stores.postgres.pools import ConnectionSource
from servicebus.stores.postgres.statements import fetch, from_json, unescape

_SETTINGS = """
    SELECT current_setting('server_version'), current_setting('fsync'), current_setting('full_page_writes'),
        current_setting('synchronous_commit'), current_setting('synchronous_standby_names'),
        (SELECT count(*) FROM pg_stat_replication)"""
_SAMPLE = f"""
    SELECT data_type, correlation_id, (document -> '_saga')::text FROM servicebus_sagas
    WHERE document -> '_saga' IS NOT NULL LIMIT {SAMPLE}"""


async def examine(source: ConnectionSource) -> Examination:
    async with source, source.for_start_up() as connection:
        [settings] = await fetch(connection, _SETTINGS)
        location = await schema.find(connection, await search_path_of(source, connection))
        rows = await fetch(connection, location.qualified(_SAMPLE)) if location else []
        tables, roles = await open_to_the_web(connection, location) if location else ([], [])
    remarks = _judged(*settings)
    if tables:
        text = (
            f"The store's tables are open to {' and '.join(roles)}, with no row security. Where their schema "
            "is served over HTTP, as Supabase serves public, callers from the web can use them."
        )
        advice = f"Run: REVOKE ALL ON {', '.join(tables)} FROM PUBLIC, {', '.join(roles)};"
        remarks.append(Remark("warning", text, advice))
    if location is None:
        advice = "Check the database's name, or start a worker, which makes them."
        remarks.append(Remark("warning", "The database has no saga tables yet.", advice))
    return Examination(
        remarks, sagas=[(unescape(t), unescape(key), from_json(kept)) for t, key, kept in rows]
    )


def _judged(version: str, fsync: str, pages: str, commit: str, waits_for: str, standbys: int) -> list[Remark]:
    remarks = [Remark("ok", f"PostgreSQL {version.split()[0]} answers.")]
    if fsync != "on":
        remarks.append(Remark("error", "A power cut can lose or corrupt sagas.", "Set fsync = on."))
    if pages != "on":
        advice = "Set full_page_writes = on, unless the file system writes pages whole, as ZFS does."
        remarks.append(Remark("warning", "A power cut can leave a page half written.", advice))
    if fsync == pages == "on":
        remarks.append(Remark("ok", "fsync and full_page_writes are on."))
    if commit == "off":
        text = "synchronous_commit is off. The store's commits still wait for the disk; your own may not."
        advice = "Set synchronous_commit = on if your code writes what a saga relies on."
        remarks.append(Remark("note", text, advice))
    if standbys and (not waits_for or commit == "local"):
        text = "A failover to a standby can lose the latest saves."
        advice = "Name it in synchronous_standby_names, with synchronous_commit = on."
        remarks.append(Remark("warning", text, advice))
    return remarks
