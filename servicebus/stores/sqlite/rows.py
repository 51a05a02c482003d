"""A few statements load or change a whole batch of saga rows."""

import sqlite3
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self, TypeAlias

import msgspec

from servicebus.drivers.sqlite import execute_rows, json_text, select_rows
from servicebus.errors import ConcurrencyError, DuplicateSagaError, StoredFormatError
from servicebus.formats import record
from servicebus.ports.store import ConcurrencyToken, FoundSaga, SagaDocument
from servicebus.stores.documents import Columns, damaged

Key: TypeAlias = tuple[str, str]

_BY_KEY = "{rows} CROSS JOIN servicebus_sagas ON data_type = column2 AND correlation_id = column3"
_LOAD = f"SELECT json_group_array(json_array(column1, token, document)) FROM {_BY_KEY}"
_INSPECT = f"""
    SELECT json_group_array(json_array(
        column1, id, token, record_id, status, created_at,
        CASE WHEN column4 AND effects > 0 THEN document END
    )) FROM {_BY_KEY}"""
_SAVE_KEEPING_STATUS = """
    INSERT INTO servicebus_sagas (
        data_type, correlation_id, token, record_id, status, created_at,
        effects, oldest_effect_at, expires_at, document
    ) SELECT * FROM {rows} WHERE true
    ON CONFLICT (data_type, correlation_id) DO UPDATE SET
        token = excluded.token, record_id = excluded.record_id, effects = excluded.effects,
        oldest_effect_at = excluded.oldest_effect_at, expires_at = excluded.expires_at,
        document = excluded.document"""
# Setting a column rewrites its index's page even when the value is the same.
_SAVE = f"{_SAVE_KEEPING_STATUS}, status = excluded.status, created_at = excluded.created_at"
_DELETE = "DELETE FROM servicebus_sagas WHERE id IN (SELECT column1 FROM {rows})"
_DELETE_MARKS = "DELETE FROM servicebus_marks WHERE record_id IN (SELECT column1 FROM {rows})"

_decoder = msgspec.json.Decoder(SagaDocument)


class Content(NamedTuple):
    columns: Columns
    document: str

    @classmethod
    def of(cls, document: SagaDocument) -> Self:
        return cls(Columns.of(document), json_text(document))


class Save(NamedTuple):
    key: Key
    content: Content
    expected_token: ConcurrencyToken | None
    inserts: bool = False


class Delete(NamedTuple):
    key: Key
    expected_token: ConcurrencyToken | None
    checked: bool


class ClearEffects(NamedTuple):
    key: Key
    effect_ids: frozenset[str]


Change: TypeAlias = Save | Delete | ClearEffects


@dataclass(slots=True)
class _Row:
    """This is a row as the batch's changes so far have left it."""

    id: int | None = None
    token: ConcurrencyToken | None = None
    """It is None when there is no such saga."""
    record_id: str | None = None
    stored_status: str | None = None
    stored_created_at: int | None = None
    document_with_effects: str | None = None
    unsaved: Content | None = None

    def put(self, content: Content) -> None:
        self.unsaved, self.record_id = content, content.columns.record_id
        self.document_with_effects = content.document if content.columns.effects else None


def decode(key: Key, text: str | bytes) -> SagaDocument:
    try:
        return _decoder.decode(text)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise damaged(key, error) from None


def load(db: sqlite3.Connection, keys: Sequence[Key]) -> list[FoundSaga | Exception | None]:
    found: list[FoundSaga | Exception | None] = [None] * len(keys)
    for index, token, text in select_rows(db, _LOAD, [(index, *key) for index, key in enumerate(keys)]):
        try:
            found[index] = FoundSaga(decode(keys[index], text), token)
        except StoredFormatError as error:
            found[index] = error
    return found


def change(db: sqlite3.Connection, changes: Sequence[Change]) -> list[str | Exception | None]:
    """A save gives its new token, and a delete gives the token of the row that it removed."""
    rows = _inspect(db, changes)
    batch = uuid.uuid4().hex
    orphaned_marks: list[tuple[str]] = []
    verdicts: list[str | Exception | None] = []
    for index, call in enumerate(changes):
        row = rows[call.key]
        if isinstance(call, Save):
            verdicts.append(_save(row, call, f"{batch}-{index}"))
        elif isinstance(call, ClearEffects):
            verdicts.append(_clear_effects(row, call))
        elif call.checked and row.token != call.expected_token:
            verdicts.append(None)
        else:
            verdicts.append(row.token)
            if row.record_id is not None:
                orphaned_marks.append((row.record_id,))
            rows[call.key] = _Row(row.id, None, None, row.stored_status, row.stored_created_at)
    _write(db, rows)
    execute_rows(db, _DELETE_MARKS, orphaned_marks)
    return verdicts


def change_one(call: Change, db: sqlite3.Connection) -> str | None:
    db.row_factory = None  # A handler has had this connection.
    [verdict] = change(db, [call])
    if isinstance(verdict, Exception):
        raise verdict
    return verdict


def _inspect(db: sqlite3.Connection, changes: Sequence[Change]) -> dict[Key, _Row]:
    rows = {call.key: _Row() for call in changes}
    keys = list(rows)
    clearing = {call.key for call in changes if isinstance(call, ClearEffects)}
    wanted = [(index, *key, int(key in clearing)) for index, key in enumerate(keys)]
    for index, *columns in select_rows(db, _INSPECT, wanted):
        rows[keys[index]] = _Row(*columns)
    return rows


def _save(row: _Row, call: Save, token: ConcurrencyToken) -> ConcurrencyToken | Exception:
    if call.inserts and row.token is not None:
        return DuplicateSagaError.of(*call.key)
    if not call.inserts and (row.token is None or row.token != call.expected_token):
        return ConcurrencyError.of(*call.key)
    row.token = token
    row.put(call.content)
    return token


def _clear_effects(row: _Row, call: ClearEffects) -> Exception | None:
    if row.document_with_effects is not None:
        try:
            document = decode(call.key, row.document_with_effects)
        except StoredFormatError as error:
            return error
        row.put(Content.of(record.without_effects(document, call.effect_ids)))
    return None


def _write(db: sqlite3.Connection, rows: dict[Key, _Row]) -> None:
    execute_rows(db, _DELETE, [(row.id,) for row in rows.values() if row.id is not None and not row.token])
    saves: dict[str, list[tuple[object, ...]]] = {_SAVE: [], _SAVE_KEEPING_STATUS: []}
    for key, row in rows.items():
        if row.unsaved is not None:
            columns, document = row.unsaved
            stored = (row.stored_status, row.stored_created_at)
            keeps_status = row.id is not None and (columns.status, columns.created_at) == stored
            statement = _SAVE_KEEPING_STATUS if keeps_status else _SAVE
            saves[statement].append((*key, row.token, *columns, document))
    for statement, values in saves.items():
        execute_rows(db, statement, values)
