"""JSON documents are stored as MongoDB rows.

A saga's row is ServiceConnect's `{_id: {dataType, correlationId}, data, version}`, plus `token`, which is
random and new with every save. A concurrency token holds both, since ServiceConnect only moves `version`.

BSON cannot hold all of JSON. A document that needs it is stored with `escaped: true`, and then:
- a name that holds NUL, or starts with `$` or `~`, is `~` and the name, percent-encoded;
- an integer beyond 64 bits is `{"~": "<digits>"}`.
"""

import re
from itertools import chain
from typing import Any, Final
from urllib.parse import quote, unquote

import bson
import msgspec
from bson.errors import InvalidDocument
from bson.raw_bson import RawBSONDocument

from servicebus.drivers.tokens import new_token
from servicebus.errors import InvalidMessageError, LimitExceededError
from servicebus.formats.record import KEY
from servicebus.messages import limits
from servicebus.ports.store import ConcurrencyToken, FieldValue, SagaDocument

Row = dict[str, Any]

# Each is checked before a call joins a batch, since the server would refuse the whole batch.
_ROW_BYTES: Final = 16 * 1024 * 1024 - 32 * 1024
_NESTING: Final = 150
_ID_BYTES: Final = 4096
_CONTAINERS: Final = (dict, list, tuple)

# In BSON a name follows its value's type byte. A false match only costs a walk of the document.
_DOLLAR_NAME: Final = re.compile(rb"\$(?<=[\x01-\x04\x08\x0a\x10\x12]\$)")


def text(value: str) -> str:
    """Check that the value is text that can go in a query. A dict would be read as a query itself."""
    try:
        size = len(str.encode(value))
    except (TypeError, UnicodeError):
        raise InvalidMessageError(f"A key or id must be valid text, and {value!r:.100} is not.") from None
    if size > _ID_BYTES:
        limits.check(f"The key or id {value[:40]!r}...", size, _ID_BYTES, "Use a shorter one.")
    return value


def saga_id(data_type: str, correlation_id: str) -> Row:
    # The order of the fields is part of the value.
    return {"dataType": text(data_type), "correlationId": text(correlation_id)}


def token_of(row: Row) -> ConcurrencyToken:
    return f"{int(row['version'])}:{row.get('token', '')}"


def holding(row_id: Row, token: ConcurrencyToken) -> Row:
    """Give a filter for the row while the token holds. A token that was never issued matches nothing."""
    version, _, random = text(token).partition(":")
    issued = version.isdecimal() and len(version) < 19
    return {"_id": row_id, "version": int(version) if issued else -1, "token": random or None}


def encode_saga(row_id: Row, data: SagaDocument, version: int) -> Row:
    """Encode the data now, so that it cannot fail its batch or be changed by the caller."""
    row = {"_id": row_id, "data": data, "version": version, "token": new_token()}
    try:
        if (encoded := _unless_odd(data)) is None:
            escaped: Any = _escape(data, 0)
            encoded = bson.encode(escaped)
            if escaped != data:
                row["escaped"] = True
        if len(encoded) > _ROW_BYTES:
            raise LimitExceededError(f"it has {len(encoded):,} bytes, and MongoDB's limit is {_ROW_BYTES:,}")
    except LimitExceededError as error:
        raise LimitExceededError(
            f"Saga {row_id['dataType']} {row_id[KEY]!r} cannot be stored: {error}. Keep less in its state."
        ) from None
    except (InvalidDocument, TypeError, ValueError) as error:
        raise InvalidMessageError(
            f"Saga {row_id['dataType']} {row_id[KEY]!r} cannot be stored: {error!s:.200}. "
            "Keep it to plain JSON."
        ) from None
    row["data"] = RawBSONDocument(encoded)
    return row


def check_timeout(row: Row) -> None:
    try:
        encoded = bson.encode(row)
    except (InvalidDocument, UnicodeError) as error:
        raise InvalidMessageError(f"The payload of timeout {row['_id']!r} is not valid text.") from error
    limits.check(f"Timeout {row['_id']!r}", len(encoded), _ROW_BYTES, "Put less in its message.")


def escaped_value(value: FieldValue) -> object:
    """Give a field's value as a row holds it. It is no object of the caller's, so it is never a query."""
    if not isinstance(value, str | int | None):
        raise InvalidMessageError(f"A search takes text, a whole number, a bool or None, not {value!r:.100}.")
    return _escape(value, 0)


def document_of(row: Row) -> SagaDocument:
    """Give a copy of the row's data, with none of BSON's own types left in it."""
    data = msgspec.to_builtins(row["data"], enc_hook=_plain)
    document: SagaDocument = _unescape(data) if "escaped" in row else data
    return document


def _plain(value: object) -> object:
    if isinstance(value, int):
        return int(value)
    # Only other programs write the rest, such as an ObjectId or a Decimal128.
    return dict(value.as_doc()) if isinstance(value, bson.DBRef) else str(value)


def _unless_odd(data: SagaDocument) -> bytes | None:
    """Give the data as BSON, if its bytes show that it needs no walk in Python."""
    try:
        encoded = bson.encode(data)
    except (InvalidDocument, OverflowError, RecursionError):
        return None
    # Every object and array has one of these type bytes, so their count bounds the depth.
    too_deep = encoded.count(3) + encoded.count(4) > _NESTING and _reaches_the_limit(data)
    return None if too_deep or _DOLLAR_NAME.search(encoded) else encoded


def _reaches_the_limit(data: SagaDocument) -> bool:
    level: list[Any] = [data]
    for _ in range(_NESTING):
        values = chain.from_iterable(each.values() if isinstance(each, dict) else each for each in level)
        if not (level := [value for value in values if isinstance(value, _CONTAINERS)]):
            return False
    return True


def _escape(value: object, depth: int) -> object:
    if depth > _NESTING:
        raise LimitExceededError(f"it is nested more than {_NESTING} levels deep")
    if isinstance(value, dict):
        return {_escape_name(name): _escape(item, depth + 1) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_escape(item, depth + 1) for item in value]
    if isinstance(value, int) and not -(2**63) <= value < 2**63:
        return {"~": str(value)}
    return value


def _escape_name(name: object) -> object:
    if isinstance(name, str) and (name.startswith(("$", "~")) or "\0" in name):
        return "~" + quote(name)
    return name


def _unescape(value: Any) -> Any:
    if isinstance(value, list):
        return [_unescape(item) for item in value]
    if not isinstance(value, dict):
        return value
    if "~" in value:
        return int(value["~"])
    return {
        unquote(name[1:]) if name.startswith("~") else name: _unescape(item) for name, item in value.items()
    }
