"""Searchable fields are indexed in a table, which triggers keep up to date.

CREATE INDEX would hold the file's one write lock until it had read every saga. A table can be filled a few
rows at a time. The triggers are in the file, so they also follow the saves of workers that know of no search.
"""

import sqlite3
from collections.abc import Collection, Sequence
from functools import partial
from typing import Final

from servicebus.drivers.sqlite import Database, Schema, json_text, select_json
from servicebus.drivers.sqlite.own_thread import on_own_thread
from servicebus.ports.store import FieldPath, FieldValue
from servicebus.stores.documents import STATUSES_SQL

_ROWS_IN_A_COMMIT: Final = 500


def _term(value: str) -> str:
    """A term is how a value's text begins. No text equals the number that stands for null."""
    return f"coalesce(substr(CAST({value} AS TEXT), 1, 200), 0)"


def _entry(saga: str) -> str:
    value = f"CASE WHEN json_valid({saga}.document) THEN json_extract({saga}.document, field.path) END"
    return f"field.id, {_term(value)}, coalesce({saga}.status, ''), {saga}.correlation_id"


def _entries(saga: str) -> str:
    return f"SELECT {_entry(saga)} FROM servicebus_search_fields AS field WHERE data_type = {saga}.data_type"


def _trigger(event: str, saga: str, body: str) -> str:
    return f"""
        CREATE TRIGGER servicebus_search_{event.lower()} AFTER {event} ON servicebus_sagas
        WHEN EXISTS (SELECT 1 FROM servicebus_search_fields WHERE data_type = {saga}.data_type)
        BEGIN {body}; END"""


_ADD: Final = f"INSERT INTO servicebus_search_terms {_entries('NEW')} ON CONFLICT DO NOTHING"
_REMOVE: Final = f"INSERT INTO servicebus_search_removals {_entries('OLD')}"
_REMOVE_CHANGED: Final = f"{_REMOVE} AND ({_entry('OLD')}) != ({_entry('NEW')})"

SCHEMA: Final = Schema(
    "search",
    version=1,
    statements=[
        # `fill_from` is the first key that has yet to be indexed, and is null once all are.
        """CREATE TABLE servicebus_search_fields (
            id INTEGER PRIMARY KEY AUTOINCREMENT,
            data_type TEXT NOT NULL,
            path TEXT NOT NULL,
            fill_from TEXT,
            UNIQUE (data_type, path)
        )""",
        """CREATE TABLE servicebus_search_terms (
            field_id INTEGER NOT NULL,
            term NOT NULL,
            status TEXT NOT NULL,
            correlation_id TEXT NOT NULL,
            PRIMARY KEY (field_id, term, status, correlation_id)
        ) WITHOUT ROWID""",
        # A row put in this view is deleted by its key. DELETE ... IN (SELECT ...) would read all of a field.
        "CREATE VIEW servicebus_search_removals AS SELECT * FROM servicebus_search_terms WHERE false",
        """CREATE TRIGGER servicebus_search_remove INSTEAD OF INSERT ON servicebus_search_removals BEGIN
            DELETE FROM servicebus_search_terms WHERE field_id = NEW.field_id AND term = NEW.term
                AND status = NEW.status AND correlation_id = NEW.correlation_id;
        END""",
        _trigger("INSERT", "NEW", _ADD),
        _trigger("UPDATE", "NEW", f"{_REMOVE_CHANGED}; {_ADD}"),
        _trigger("DELETE", "OLD", _REMOVE),
    ],
)

_FIELD: Final = "SELECT id, fill_from FROM servicebus_search_fields WHERE data_type = ? AND path = ?"
_NEW_FIELD: Final = "INSERT INTO servicebus_search_fields (data_type, path, fill_from) VALUES (?, ?, '')"
_FOLLOWING: Final = (
    "FROM servicebus_sagas WHERE data_type = ?1 AND correlation_id >= ?2 ORDER BY correlation_id"
)
_FILL: Final = f"""
    INSERT INTO servicebus_search_terms
    SELECT {_entry("saga")} FROM (SELECT * {_FOLLOWING} LIMIT ?3) AS saga
    CROSS JOIN servicebus_search_fields AS field WHERE field.id = ?4 ON CONFLICT DO NOTHING"""
_MOVE_ON: Final = f"""
    UPDATE servicebus_search_fields SET fill_from = (SELECT correlation_id {_FOLLOWING} LIMIT 1 OFFSET ?3)
    WHERE id = ?4"""
_STATUSES: Final = STATUSES_SQL.format("json_group_array(status)")
# Each value and status has its own run of the index. One statement reads them all, so no saga slips between.
_RUNS: Final = f"""
    SELECT json_group_array(json((
        SELECT json_group_array(correlation_id) FROM (
            SELECT correlation_id FROM servicebus_search_terms
            WHERE field_id = ?1 AND term = {_term("wanted.value")} AND status = statuses.value
                AND correlation_id >= ?4
            ORDER BY correlation_id LIMIT ?5
        )
    ))) FROM json_each(?2) AS wanted, json_each(?3) AS statuses"""


async def build(database: Database, data_type: str, path: FieldPath) -> None:
    with database.translating_outages():
        await on_own_thread(SCHEMA.install, database.path)
    while await database.change(partial(_fill_some, data_type, _json_path(path))):
        pass


async def find_keys(
    database: Database,
    data_type: str,
    path: FieldPath,
    values: Sequence[FieldValue],
    statuses: Collection[str] | None,
    start: str,
    limit: int,
) -> list[str] | None:
    def find(db: sqlite3.Connection) -> list[list[str]] | None:
        if not SCHEMA.is_installed(db, database.path):
            return None
        field = db.execute(_FIELD, (data_type, _json_path(path))).fetchall()
        if not field or field[0][1] is not None:
            return None
        wanted = ["", *(select_json(db, _STATUSES, ()) if statuses is None else statuses)]
        runs: list[list[str]] = select_json(
            db, _RUNS, (field[0][0], json_text(values), json_text(wanted), start, limit)
        )
        return runs

    runs = await database.query(find)
    return None if runs is None else sorted({key for run in runs for key in run})[:limit]


def _fill_some(data_type: str, path: str, db: sqlite3.Connection) -> bool:
    """Say whether there may be more. The progress is in the file, so all workers share the work."""
    if not (field := db.execute(_FIELD, (data_type, path)).fetchall()):
        db.execute(_NEW_FIELD, (data_type, path))
        return True
    [(field_id, fill_from)] = field
    if fill_from is not None:
        for statement in (_FILL, _MOVE_ON):
            db.execute(statement, (data_type, fill_from, _ROWS_IN_A_COMMIT, field_id))
    return fill_from is not None


def _json_path(path: FieldPath) -> str:
    return "$" + "".join(f'."{name}"' for name in path)
