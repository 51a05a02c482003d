"""Finding what looks like a renamed field: a stored one that its class lacks, beside a new one."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from servicebus.messages.codec import MessageCodec, StateCodec, details
from servicebus.messages.codec.containers import Array, Dictionary, FixedTuple
from servicebus.messages.codec.records import Record
from servicebus.messages.codec.shape import Mismatch, Shape, fold_key, unwrap
from servicebus.messages.codec.unions import OneOf


class Rename(NamedTuple):
    cls: str
    lacked: tuple[str, ...]
    defaulted: tuple[str, ...]

    def __str__(self) -> str:
        return (
            f"{self.cls} lacks the stored field {', '.join(map(repr, self.lacked))}, and its "
            f"{', '.join(map(repr, self.defaulted))} would take its default."
        )


def renames_in(codec: MessageCodec[Any] | StateCodec[Any], value: dict[str, Any]) -> set[Rename]:
    """The value must be one that the codec can read."""
    if isinstance(codec, StateCodec):
        value = details.without(value) | ({"correlation_id": ""} if codec._holds_key else {})
    return set(_within(codec._record, value))


def _within(shape: Shape, value: Any) -> Iterator[Rename]:
    if not shape.holds_records:
        return
    match unwrap(shape), value:
        case Record() as record, dict():
            yield from _in_record(record, value)
        case OneOf() as union, dict() | list():
            with suppress(Mismatch):
                yield from _within(union._member_for(value), value)
        case FixedTuple() as fixed, list():
            for inner, item in zip(fixed.items, value, strict=False):
                yield from _within(inner, item)
        case Array() as array, list():
            for item in value:
                yield from _within(array.item, item)
        case Dictionary() as dictionary, dict():
            for item in value.values():
                yield from _within(dictionary.item, item)


def _in_record(record: Record, value: dict[str, Any]) -> Iterator[Rename]:
    lacked, given = [], set()
    for key, item in value.items():
        if (field := record.field_for(key)) is None:
            if not (record.tag and fold_key(key) == fold_key(record.tag[0])):
                lacked.append(key)
        elif item is not None or field.shape.nullable:
            given.add(field)
            yield from _within(field.shape, item)
    defaulted = [field.name for field in record.fields if field not in given and not field.omissible]
    if lacked and defaulted and not _is_read_by_a_validator(record, value, lacked):
        yield Rename(record.cls.__name__, tuple(sorted(lacked)), tuple(defaulted))


def _is_read_by_a_validator(record: Record, value: dict[str, Any], lacked: list[str]) -> bool:
    if not getattr(record, "sees_all_keys", False):
        return False
    try:
        return bool(record.read(value) != record.read({k: v for k, v in value.items() if k not in lacked}))
    except Mismatch:
        return True
