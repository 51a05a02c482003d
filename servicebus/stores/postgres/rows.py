"""Documents become rows, and writes become the calls that `servicebus_write` takes.

JSONB sorts the keys of objects, and reads 1e16 as an integer and -0.0 as 0.0. Where that would change a
saga's fields, `verbatim` has them as they were written. It counts only while it says what `document` says,
so a row can be mended by changing `document` alone.
"""

import re
from typing import Final, NamedTuple

import msgspec

from servicebus.drivers.postgres.statements import from_json, to_json
from servicebus.drivers.tokens import new_token
from servicebus.formats import record
from servicebus.ports.store import ConcurrencyToken, SagaDocument
from servicebus.stores.documents import Columns, damaged

DOCUMENT: Final = "document::text, CASE WHEN verbatim::jsonb = document - '_saga' THEN verbatim::text END"
"""`decode` takes these columns."""

# A false match, inside a string, only costs space.
_REWRITTEN: Final = re.compile(r"[:,\[](?:\{|-0\.0\b|-?[\d.]+e)")
_TABLE_ORDER: Final = {"add marks": 1, "schedule": 2, "unschedule": 2, "settle": 2, "release": 2}


class Write(NamedTuple):
    row: tuple[int, str, str]
    """Every batch takes its locks in this order, so that no two wait for each other."""
    saves: bool
    json: str


def write(action: str, data_type: str, key: str, **arguments: object) -> Write:
    """It is encoded at once, so that it cannot be changed by the caller or fail its batch."""
    call = to_json({"action": action, "type": data_type, "key": key, **arguments})
    return Write((_TABLE_ORDER.get(action, 0), data_type, str(key)), "document" in arguments, call)


def save(
    action: str, data_type: str, document: SagaDocument, expected: ConcurrencyToken | None = None
) -> tuple[Write, ConcurrencyToken]:
    token = new_token()
    columns = Columns.of(document)
    fields = to_json({name: value for name, value in document.items() if name != record.BOOKKEEPING})
    call = write(
        action,
        data_type,
        document[record.KEY],
        expected=expected,
        token=token,
        record_id=columns.record_id,
        status=columns.status,
        created=columns.created_at,
        effects=columns.effects,
        oldest=columns.oldest_effect_at,
        expires=columns.expires_at,
        document=document,
        verbatim=fields if _REWRITTEN.search(fields) else None,
    )
    return call, token


def decode(key: tuple[str, str], document: str, verbatim: str | None) -> SagaDocument:
    try:
        decoded: SagaDocument = from_json(document)
        return decoded if verbatim is None else decoded | from_json(verbatim)
    except (msgspec.DecodeError, RecursionError) as error:
        raise damaged(key, error) from None
