"""Objects with declared fields."""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from msgspec import UNSET

from servicebus.messages.codec.containers import PLAIN
from servicebus.messages.codec.scalars import Choice
from servicebus.messages.codec.shape import Mismatch, Shape, Unsupported, fold_key, show, unwrap


@dataclass(slots=True, eq=False)
class Field:
    name: str
    shape: Shape
    required: bool
    key: str
    """The spelling that is written."""
    aliases: tuple[str, ...] = ()
    omissible: bool = False
    """Whether an instance may have no value for it."""


def pascal_case(name: str) -> str:
    return "".join(word[:1].upper() + word[1:] for word in name.split("_")) or name


class Record(Shape):
    """A dataclass, Struct or NamedTuple. It exists before its fields do, so that they can refer to it."""

    written_as = (dict,)
    holds_records = True

    def __init__(self, cls: type) -> None:
        self.cls = cls
        self.expected = f"an object ({cls.__name__})"
        self.tag: tuple[str, str | int] | None = None
        self.set_after_init: tuple[str, ...] = ()
        self.fields: tuple[Field, ...] = ()

    def define(self, fields: Iterable[Field]) -> None:
        self.fields = tuple(fields)
        self._folded: dict[str, Field] = {}
        self._usual: dict[str, Field] = {}
        for field in self.fields:
            pascal = pascal_case(field.name)
            for spelling in (field.name, field.key, pascal, pascal[0].lower() + pascal[1:], *field.aliases):
                self._usual[spelling] = field
                if (other := self._folded.setdefault(fold_key(spelling), field)) is not field:
                    raise Unsupported(
                        f"JSON keys are read in any spelling, so it cannot be told from {other.name}. "
                        "Rename one of them"
                    ).in_field(field.name)
        self._required = [field for field in self.fields if field.required]
        self._writers = [(field.name, field.key, field.shape.write, field) for field in self.fields]

    def field_for(self, key: str) -> Field | None:
        return self._usual.get(key) or self._folded.get(fold_key(key))

    def read(self, value: Any) -> Any:
        return self.build(self.read_fields(value))

    def read_with(self, value: Any, name: str, given: Any) -> Any:
        """Read an object, one of whose fields is kept elsewhere and is `given`."""
        found = self.read_fields(value)
        found[name] = given
        return self.build(found)

    def check_changeable_from_defaults(self, given: str) -> None:
        """Raise `Mismatch` unless it can be built from no fields but `given` or from all, and be changed."""
        names = [field.name for field in self.fields if field.name not in self.set_after_init]
        try:
            for some in (names, [name for name in names if name == given]):
                inspect.signature(self.cls).bind(**dict.fromkeys(some))
        except TypeError as error:
            raise Mismatch(
                f"its __init__ must take each field, and need none ({error}). Let @dataclass write it"
            ) from None

    def read_fields(self, value: Any) -> dict[str, Any]:
        if type(value) is not dict:
            raise self.refuse(value)
        if self.tag and not self._has_tag(value, default=True):
            raise Mismatch(f"expected {show(self.tag[1])}").in_field(self.tag[0])
        found: dict[str, Any] = {}
        usual = self._usual
        for key, raw in value.items():
            field = usual.get(key) or self._folded.get(fold_key(key))
            if field is None or (raw is None and not field.shape.nullable):
                continue
            name = field.name
            try:
                item = field.shape.read(raw)
                if name in found and found[name] != item:
                    first = next(other for other in value if self.field_for(other) is field)
                    raise Mismatch(f"{show(first)} and {show(key)} give different values. Send only one")
            except Mismatch as error:
                raise error.in_field(name) from error.__cause__
            found[name] = item
        if len(found) != len(self.fields):
            self._settle_absent(found, value)
        return found

    def _settle_absent(self, found: dict[str, Any], value: dict[str, Any]) -> None:
        for field in self._required:
            if field.name in found:
                continue
            if not field.shape.nullable:
                unknown = [show(key) for key in value if not self.field_for(key)][:5]
                hint = f". Keys that match no field: {', '.join(unknown)}" if unknown else ""
                raise Mismatch(f"it is required, but is missing or null{hint}").in_field(field.name)
            found[field.name] = None  # Many serialisers leave nulls out.

    def build(self, found: dict[str, Any]) -> Any:
        try:
            if not self.set_after_init:
                return self.cls(**found)
            later = {name: found.pop(name) for name in self.set_after_init if name in found}
            instance = self.cls(**found)
            for name, item in later.items():
                object.__setattr__(instance, name, item)
        except Exception as error:
            raise rejected(self.cls, error) from error
        return instance

    def write(self, value: Any) -> dict[str, Any]:
        if type(value) is not self.cls:
            self.check_class(value)
        return self.write_fields(value, getattr)

    def check_class(self, value: Any) -> None:
        if not isinstance(value, self.cls):
            raise self.wrong_type(value)
        for subclass in type(value).__mro__:
            added = subclass not in self.cls.__mro__ and issubclass(subclass, self.cls)
            if added and any(
                not hasattr(self.cls, name) and not self.field_for(name) for name in _own(subclass)
            ):
                raise Mismatch(
                    f"{type(value).__name__} would lose the fields that {self.cls.__name__} lacks. "
                    "Declare a union of the classes"
                )

    def write_fields(self, value: Any, get: Callable[[Any, str, Any], Any]) -> dict[str, Any]:
        result: dict[str, Any] = {self.tag[0]: self.tag[1]} if self.tag else {}
        for name, key, write, field in self._writers:
            item = get(value, name, UNSET)
            try:
                if item is not UNSET:
                    result[key] = write(item)
                elif not field.omissible:
                    raise Mismatch("it has no value")
            except Mismatch as error:
                raise error.in_field(name) from error.__cause__
        return result

    def keep_unknown(self, new: Any, old: Any) -> Any:
        if type(old) is not dict or type(new) is not dict:
            return new
        kept = {}
        for key, earlier in old.items():
            field = self._usual.get(key) or self._folded.get(fold_key(key))
            if field is None:
                if not (self.tag and fold_key(key) == fold_key(self.tag[0])):
                    kept[key] = PLAIN.read(earlier)
            elif field.shape.holds_records and (item := new.get(field.key)) is not None:
                merged = field.shape.keep_unknown(item, earlier)
                if merged is not item:
                    kept[field.key] = merged
        return new | kept if kept else new

    def fit(self, value: dict[str, Any]) -> tuple[bool, int, int] | None:
        """Score how well an object's keys and tags suit this class, or give None if they rule it out."""
        if not self._has_tag(value, default=True):
            return None
        given = {field: raw for key, raw in value.items() if (field := self.field_for(key))}
        if any(given.get(field) is None and not field.shape.nullable for field in self._required):
            return None
        for field, raw in given.items():
            if raw is not None and type(unwrap(field.shape)) is Choice:
                try:
                    field.shape.read(raw)
                except Mismatch:
                    return None
        return self._has_tag(value, default=False), len(given), -len(self.fields)

    def _has_tag(self, value: dict[str, Any], *, default: bool) -> bool:
        if not self.tag:
            return default
        name, tag = fold_key(self.tag[0]), str(self.tag[1])
        tags = [raw for key, raw in value.items() if fold_key(key) == name]
        return all(str(raw) == tag for raw in tags) if tags else default


def _own(cls: type) -> list[str]:
    return [name for name, hint in inspect.get_annotations(cls).items() if "ClassVar" not in str(hint)]


class TupleRecord(Record):
    """A NamedTuple, which Python's own `json` writes as an array."""

    def read(self, value: Any) -> Any:
        if type(value) is list and len(value) <= len(self.fields):
            value = {field.name: item for field, item in zip(self.fields, value, strict=False)}
        return super().read(value)


class DictRecord(Record):
    """A TypedDict."""

    def write(self, value: Any) -> dict[str, Any]:
        if not isinstance(value, dict):
            raise self.wrong_type(value)
        for key in value.keys() - {field.name for field in self.fields}:
            raise Mismatch(f"{self.cls.__name__} does not declare the key {show(key)}")
        return self.write_fields(value, dict.get)


def rejected(cls: type, error: Exception) -> Mismatch:
    return Mismatch(f"{cls.__name__} raised {type(error).__name__}: {error}")
