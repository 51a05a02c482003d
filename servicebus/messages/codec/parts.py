"""The objects within a JSON value, each beside the class that reads it."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from servicebus.messages.codec import MessageCodec, StateCodec
from servicebus.messages.codec.containers import Array, Dictionary
from servicebus.messages.codec.records import Record, TupleRecord
from servicebus.messages.codec.shape import Mismatch, Shape, fold_key, unwrap
from servicebus.messages.codec.unions import OneOf


class Part(NamedTuple):
    """An object, the class that reads it, and its place, such as `lines[0].`."""

    record: Record
    value: dict[str, Any]
    path: str

    def unknown_keys(self) -> list[str]:
        tag = self.record.tag and fold_key(self.record.tag[0])
        return [key for key in self.value if not self.record.field_for(key) and fold_key(key) != tag]

    def is_changed_by(self, keys: list[str]) -> bool:
        """Whether a model's validator makes something of these keys, which no field declares."""
        if not getattr(self.record, "sees_all_keys", False):
            return False
        try:
            rest = {key: item for key, item in self.value.items() if key not in keys}
            return bool(self.record.read(self.value) != self.record.read(rest))
        except Mismatch:
            return True

    def ignored_keys(self) -> list[str]:
        if getattr(self.record, "keeps_extras", False):
            return []
        return [key for key in self.unknown_keys() if not self.is_changed_by([key])]


def parts_of(codec: MessageCodec[Any] | StateCodec[Any], value: Any) -> Iterator[Part]:
    """The value must be one that the codec can read."""
    return _within(codec._record, value, "")


def _within(shape: Shape, value: Any, path: str) -> Iterator[Part]:
    if not shape.holds_records:
        return
    match unwrap(shape), value:
        case Record() as record, dict():
            yield Part(record, value, path)
            for key, item in value.items():
                if field := record.field_for(key):
                    yield from _within(field.shape, item, f"{path}{key}.")
        case TupleRecord() as record, list():
            for index, (field, item) in enumerate(zip(record.fields, value, strict=False)):
                yield from _within(field.shape, item, f"{path[:-1]}[{index}].")
        case OneOf() as union, dict() | list():
            with suppress(Mismatch):
                yield from _within(union._member_for(value), value, path)
        case Array() as array, list():
            with suppress(Mismatch):
                for index, (inner, item) in enumerate(zip(array.shapes(value), value, strict=False)):
                    yield from _within(inner, item, f"{path[:-1]}[{index}].")
        case Dictionary() as dictionary, dict():
            for key, item in value.items():
                yield from _within(dictionary.item, item, f"{path}{key}.")
