"""The documents that the contracts store."""

from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from typing import Any

from servicebus.formats.record import FORMAT, Bookkeeping, join
from servicebus.messages.limits import NESTING
from servicebus.messages.outgoing import Outgoing
from servicebus.ports.clock import to_millis
from servicebus.ports.store import FoundSaga, ISagaStore, SagaDocument

ORDER = "shop.Order"
REFUND = "shop.Refund"


def at(seconds: float) -> datetime:
    return datetime(2030, 1, 1, tzinfo=UTC) + timedelta(seconds=seconds)


def record(
    key: str,
    *,
    status: str = "open",
    effects: Mapping[str, float] = {},
    expires: float | None = None,
    created: float = 0,
    **fields: Any,
) -> SagaDocument:
    """A document as the engine writes it. `effects` maps ids to the second that each was created."""
    bookkeeping = Bookkeeping(
        format=FORMAT,
        id=f"record-{key}",
        generation=1,
        state_version=1,
        status=status,
        created_at=to_millis(at(created)),
        updated_at=to_millis(at(0)),
        expires_at=None if expires is None else to_millis(at(expires)),
        marks=["first"],
        effects=[
            Outgoing(id=effect_id, type="Charge", body="{}", source="shop", created_at=to_millis(at(second)))
            for effect_id, second in effects.items()
        ],
    )
    return join(key, fields, bookkeeping)


async def load(store: ISagaStore, key: str, data_type: str = ORDER) -> FoundSaga:
    found = await store.find_by_correlation_id(data_type, key)
    assert found is not None, f"{data_type} {key!r} was not found"
    return found


def exactly(value: object) -> object:
    """A form in which 1, 1.0, True and a driver's own kind of integer all differ."""
    if isinstance(value, dict):
        return type(value), {name: exactly(item) for name, item in value.items()}
    if isinstance(value, list):
        return type(value), [exactly(item) for item in value]
    return type(value), value


def _nested(depth: int) -> object:
    return "bottom" if depth == 0 else {"in": _nested(depth - 1)} if depth % 2 else [_nested(depth - 1)]


ODD_FIELDS: dict[str, dict[str, Any]] = {
    "scalars": {"none": None, "yes": True, "no": False, "zero": 0, "one": 1, "text": "", "digits": "007"},
    "empty containers": {"list": [], "object": {}, "both": [{}, [], [[]]]},
    "64-bit integers": {"values": [2**31, -(2**31) - 1, 2**53 + 1, 2**63 - 1, -(2**63)]},
    "larger integers": {"values": [2**63, -(2**63) - 1, 2**64, 10**40]},
    "floats": {"values": [1.0, 0.1, -2.5, 1e300, 5e-324, 0.1 + 0.2]},
    "non-ASCII text": {"größe": "日本語 🧾 e\u0301 \u2028"},
    "quotes and escapes": {"it's": '"; -- \\ \\u0000 %s ? \n\t'},
    "NUL in a value": {"text": "a\0b"},
    "NUL in a name": {"a\0b": 1, "inner": {"\0": 2}},
    "dots in names": {"a.b": 1, "a": {"b": 2}, "prices": {"example.com": 3, ".": 4}},
    "dollars": {"$set": {"$inc": 1}, "offer": "$5 off", "inner": [{"$numberLong": "1"}, {"$date": 0}]},
    "references": {"link": {"$id": 1, "$ref": "orders"}, "links": [{"$ref": "a", "$id": "b", "$db": "c"}]},
    "an empty name": {"": {"": 1}},
    "names that a store may use": {"_id": [1], "id": 2, "data": 3, "version": 4, "token": 5, "json": 6},
    "deep nesting": {"top": _nested(NESTING)},
    "a large text": {"text": "x" * 1_000_000},
}

ODD_KEYS = [
    *("a", "A", "a ", " a", "á", "a\u0301", "a\0b", "a\0c", "1", "01", "1.0", "null", "日本語🧾", "k" * 512),
    *("%", "_", "*", ".*", "a.b", "a/b", "a:b", "$ne", '{"$ne": null}', "' OR '1'='1", "\\"),
]
