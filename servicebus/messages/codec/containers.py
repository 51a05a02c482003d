"""Arrays, dictionaries, and values of no declared type."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from itertools import repeat
from typing import Any

from servicebus.messages.codec.scalars import Float, Integer, Text
from servicebus.messages.codec.shape import Mismatch, Shape, Unsupported, fold, show


class Array(Shape):
    expected = "an array"
    written_as = (list,)

    def __init__(self, item: Shape, build: type) -> None:
        self.item = item
        self.build = build
        self.holds_records = item.holds_records

    def shapes(self, value: Any) -> Any:
        """Give the shape of each item in turn."""
        return repeat(self.item)

    def read(self, value: Any) -> Any:
        if type(value) is not list:
            raise self.refuse(value)
        items = self._convert_items(value, "read")
        try:
            return items if self.build is list else self.build(items)
        except TypeError as error:
            raise Mismatch(f"a set cannot hold these items ({error})") from None

    def write(self, value: Any) -> list[Any]:
        if not isinstance(value, list | tuple | set | frozenset | deque):
            raise self.wrong_type(value)
        items = self._convert_items(value, "write")
        if isinstance(value, set | frozenset):  # The same set gives the same JSON in every process.
            items.sort(key=lambda item: (0, item) if type(item) is int else (1, str(item)))
        return items

    def _convert_items(self, value: Any, method: str) -> list[Any]:
        items: list[Any] = []
        shapes = self.shapes(value)
        try:
            for shape, item in zip(shapes, value, strict=False):
                items.append(getattr(shape, method)(item))
        except Mismatch as error:
            raise error.at(len(items)) from error.__cause__
        return items

    def keep_unknown(self, new: Any, old: Any) -> Any:
        if type(old) is not list:
            return new
        result = new
        for index, (shape, item, earlier) in enumerate(zip(self.shapes(new), new, old, strict=False)):
            merged = shape.keep_unknown(item, earlier)
            if merged is not item and _same_item(shape, item, earlier):
                result = list(new) if result is new else result
                result[index] = merged
        return result


def _same_item(shape: Shape, item: Any, earlier: Any) -> bool:
    try:
        known = shape.write(shape.read(earlier))
    except Mismatch:
        return False
    if type(item) is dict and type(known) is dict:
        for key, value in item.items():
            if value and fold(key) == "id":
                return bool(known.get(key) == value)
    return bool(known == item)


class FixedTuple(Array):
    def __init__(self, items: Sequence[Shape]) -> None:
        self.items = items
        self.build = tuple
        self.expected = f"an array of {len(items)} items"
        self.holds_records = any(item.holds_records for item in items)

    def shapes(self, value: Any) -> Any:
        if len(value) != len(self.items):
            raise Mismatch(f"expected {self.expected}, got {len(value)}")
        return self.items


class Dictionary(Shape):
    expected = "a dictionary"
    written_as = (dict,)

    def __init__(self, key: Shape, item: Shape, build: type = dict) -> None:
        if key.nullable or dict in key.written_as or list in key.written_as:
            raise Unsupported("a dictionary's keys must be text, numbers, UUIDs, dates or enums")
        self.key = key
        self.item = item
        self.build = build
        self.holds_records = item.holds_records

    def read(self, value: Any) -> Any:
        if type(value) is not dict:
            raise self.refuse(value)
        return self.build(_map(value, self.key.read, self.item.read))

    def write(self, value: Any) -> dict[str, Any]:
        if not isinstance(value, Mapping):
            raise self.wrong_type(value)
        return _map(value, self._write_key, self.item.write)

    def _write_key(self, key: Any) -> str:
        plain = self.key.write(key)
        if type(plain) is str:
            return plain
        text = str(plain).lower()
        if self.key.read(text) != key:
            raise Mismatch("this key would be read back as another, since JSON keys are text")
        return text

    def keep_unknown(self, new: Any, old: Any) -> Any:
        if type(old) is not dict:
            return new
        if not isinstance(self.key, Text):  # Such as an upper-case GUID, which is now written in lower case.
            with suppress(Mismatch):
                old = {self._write_key(self.key.read(key)): item for key, item in old.items()}
        changed = {
            key: merged
            for key, item in new.items()
            if key in old and (merged := self.item.keep_unknown(item, old[key])) is not item
        }
        return new | changed if changed else new


def _map(
    source: Mapping[Any, Any], key_of: Callable[[Any], Any], item_of: Callable[[Any], Any]
) -> dict[Any, Any]:
    result = {}
    for key, item in source.items():
        try:
            converted = key_of(key)
            if converted in result:
                raise Mismatch("another key of this dictionary means the same")
            result[converted] = item_of(item)
        except Mismatch as error:
            raise error.at(key) from error.__cause__
    return result


class Anything(Shape):
    """This is the shape of `Any`. It reads plain JSON, and with `shape_of` it writes other types too."""

    expected = "a JSON value"
    written_as = (str, int, bool, Decimal, float, list, dict)
    nullable = True

    def __init__(
        self,
        shape_of: Callable[[type], Shape] | None = None,
        advice: str = "Declare its type in place of Any",
    ) -> None:
        self.shape_of = shape_of
        self.advice = advice
        array = Array(self, list)
        self.shapes: dict[type, Shape] = {
            str: Text(),
            int: Integer(),
            float: Float(),
            list: array,
            tuple: array,
            dict: Dictionary(Text(), self),
        }

    def read(self, value: Any) -> Any:
        if value is None or type(value) is bool:
            return value
        if shape := self.shapes.get(float if type(value) is Decimal else type(value)):
            return shape.read(value)
        raise self.wrong_type(value)

    def write(self, value: Any) -> Any:
        if value is None or type(value) is bool:
            return value
        for kind in type(value).__mro__:
            if shape := self.shapes.get(kind):
                return shape.write(value)
        if type(value) is object:
            raise self.wrong_type(value)
        if self.shape_of is None:
            raise Mismatch(
                f"{type(value).__name__} {show(value)} would not be loaded as what it is. {self.advice}"
            )
        return self.shape_of(type(value)).write(value)


PLAIN = Anything()
