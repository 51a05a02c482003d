"""Side rows hold the marks that have left their records.

Those that leave together share a row, `{_id: {record, batch}, marks}`, since a row costs the server several
times what an index entry does. Each mark starts with its record's id, so one index finds any of them.
"""

import hashlib
from collections.abc import Collection, Iterator, Sequence
from typing import Any, Final

import msgspec

from servicebus.stores.mongodb.rows import Row, text

FIELD: Final = "marks"

_IN_A_ROW: Final = 1000
_IN_A_QUERY: Final = 2000


def entries(record_id: str, marks: Collection[str]) -> dict[str, str]:
    """Key the marks by the text that is indexed. The id's length keeps ("a:b", "c") from ("a", "b:c")."""
    prefix = _prefix(record_id)
    return {prefix + text(mark): mark for mark in marks}


def marks_in(record_id: str, rows: Sequence[Row]) -> list[str]:
    prefix = _prefix(record_id)
    return [entry.removeprefix(prefix) for row in rows for entry in row[FIELD]]


def _prefix(record_id: str) -> str:
    return f"{len(text(record_id))}:{record_id}:"


def rows_of(record_id: str, marks: Collection[str]) -> Iterator[Row]:
    """The same marks give the same ids, so a repeated write adds nothing."""
    held = list(entries(record_id, marks))
    for start in range(0, len(held), _IN_A_ROW):
        batch = held[start : start + _IN_A_ROW]
        digest = hashlib.blake2b(msgspec.json.encode(batch), digest_size=16).hexdigest()
        yield {"_id": {"record": record_id, "batch": digest}, FIELD: batch}


async def look_up(collection: Any, questions: Sequence[Collection[str]]) -> list[set[str]]:
    """For each set of entries, give those that are stored."""
    wanted = [entry for question in questions for entry in question]
    stored: set[str] = set()
    for start in range(0, len(wanted), _IN_A_QUERY):
        query = {FIELD: {"$in": wanted[start : start + _IN_A_QUERY]}}
        async for row in collection.find(query, {"_id": 0}):
            stored.update(row[FIELD])
    return [stored.intersection(question) for question in questions]
