"""One statement serves a whole batch.

`sqlite3` gives up the GIL for every statement, row and column, and beside a busy event loop it takes 5 ms to
get it back, with the file's write lock held meanwhile. So a batch goes in as one VALUES list and comes out
as one JSON value.
"""

import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import chain
from typing import Any, TypeAlias

import msgspec

Row: TypeAlias = tuple[object, ...]

_MOST_ROWS = 1024


def json_text(value: object) -> str:
    return msgspec.json.encode(value).decode()


def select_json(db: sqlite3.Connection, sql: str, parameters: Sequence[object] | Mapping[str, object]) -> Any:
    """Decode the result of a query that gives one JSON value."""
    [(text,)] = db.execute(sql, parameters).fetchall()
    return msgspec.json.decode(text)


def execute_rows(db: sqlite3.Connection, sql: str, rows: Sequence[Row]) -> None:
    """Run `sql` with `{rows}` standing for a table of `column1`, `column2`... The first is never None."""
    for statement, parameters in _statements(sql, rows):
        db.execute(statement, parameters)


def select_rows(db: sqlite3.Connection, sql: str, rows: Sequence[Row]) -> list[Any]:
    """Do as `execute_rows` does, for a query that gives one JSON array."""
    return [item for statement in _statements(sql, rows) for item in select_json(db, *statement)]


def _statements(sql: str, rows: Sequence[Row]) -> Iterator[tuple[str, list[object]]]:
    for start in range(0, len(rows), _MOST_ROWS):
        chunk = rows[start : start + _MOST_ROWS]
        # Padded to a power of two, so that a few prepared statements serve every size.
        height, width = 1 << (len(chunk) - 1).bit_length(), len(chunk[0])
        padding = [None] * (width * (height - len(chunk)))
        yield _with_values(sql, height, width), [*chain.from_iterable(chunk), *padding]


@lru_cache(maxsize=256)
def _with_values(sql: str, height: int, width: int) -> str:
    values = ",".join([f"({','.join('?' * width)})"] * height)
    return sql.format(rows=f"(SELECT * FROM (VALUES {values}) WHERE column1 IS NOT NULL)")
