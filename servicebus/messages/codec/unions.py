"""Optional values, unions and constraints."""

import operator
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import datetime
from fractions import Fraction
from typing import Any

from servicebus.messages.codec.containers import PLAIN
from servicebus.messages.codec.records import Record
from servicebus.messages.codec.scalars import Binary, Text
from servicebus.messages.codec.shape import Mismatch, Shape, Unsupported, Wrapper, show, unwrap


class Nullable(Wrapper):
    def __init__(self, inner: Shape) -> None:
        super().__init__(inner)
        self.nullable = True

    def read(self, value: Any) -> Any:
        return None if value is None else self.inner.read(value)

    def write(self, value: Any) -> Any:
        return None if value is None else self.inner.write(value)

    def keep_unknown(self, new: Any, old: Any) -> Any:
        return None if new is None else self.inner.keep_unknown(new, old)


class Lenient(Wrapper):
    """A value in a form of the user's own goes to their validator as it came."""

    def read(self, value: Any) -> Any:
        try:
            return self.inner.read(value)
        except Mismatch as error:
            # Pydantic would not find the fields of a nested object under their wire spelling.
            if error.path and self.holds_records:
                raise
            return PLAIN.read(value)


class OneOf(Shape):
    """A union. An array or object goes to one member, chosen without trying it: deep input stays cheap."""

    def __init__(self, members: Sequence[Shape], *, must_return_equal: bool) -> None:
        self.must_return_equal = must_return_equal
        self.expected = " or ".join(member.expected for member in members)
        self.written_as = tuple({kind for member in members for kind in member.written_as})
        self.nullable = any(member.nullable for member in members)
        self.holds_records = any(member.holds_records for member in members)
        self.arrays = [member for member in members if list in member.written_as]
        self.objects = [member for member in members if dict in member.written_as]
        self.records = {m: record for m in self.objects if isinstance(record := unwrap(m), Record)}
        # Text takes any string, so it comes last.
        scalars = [member for member in members if member not in (*self.arrays, *self.objects)]
        self.scalars = sorted(scalars, key=lambda member: isinstance(unwrap(member), Text))
        self.members = [*self.scalars, *self.arrays, *self.objects]
        if (
            len(self.arrays) > 1
            or len(self.objects) > max(1, len(self.records))
            or {Text, Binary} <= {type(unwrap(member)) for member in members}
        ):
            raise Unsupported("the members of this union look alike in JSON. Give each a field of its own")

    def read(self, value: Any) -> Any:
        if type(value) is list or type(value) is dict:
            return self._member_for(value).read(value)
        for member in sorted(self.scalars, key=lambda member: type(value) not in member.written_as):
            try:
                return member.read(value)
            except Mismatch:
                continue
        if value is None and self.nullable:
            return None
        raise self.refuse(value)

    def _member_for(self, value: Any) -> Shape:
        members = self.arrays if type(value) is list else self.objects
        if len(members) > 1:
            fits = {member: fit for member, record in self.records.items() if (fit := record.fit(value))}
            members = [member for member, fit in fits.items() if fit == max(fits.values())]
        if not members:
            raise self.refuse(value, "It fits none of them")
        if len(members) > 1:
            names = " and ".join(self.records[member].cls.__name__ for member in members)
            raise Mismatch(
                f"this fits {names} equally. Give each class a Literal field that tells them apart"
            )
        return members[0]

    def write(self, value: Any) -> Any:
        exact = [member for member, record in self.records.items() if record.cls is type(value)]
        if type(value) is int:  # A float or a Decimal would take it too.
            exact = sorted(self.scalars, key=lambda member: int not in member.written_as)
        inner_error = None
        for member in exact or self.members:
            try:
                written = member.write(value)
            except Mismatch as error:
                inner_error = error if error.path else inner_error
                continue
            if type(written) is dict and self._member_for(written) is not member:
                raise Mismatch(f"{type(value).__name__} would be read back as another member of the union")
            if self.must_return_equal and member in self.scalars and (read := self.read(written)) != value:
                # In the hour that the clocks repeat, Python holds no time equal to one in another zone.
                if isinstance(read, datetime) and isinstance(value, datetime):
                    return written
                raise Mismatch(f"{show(written)} would be loaded as {type(read).__name__}. Narrow the union")
            return written
        raise inner_error or self.wrong_type(value)

    def keep_unknown(self, new: Any, old: Any) -> Any:
        if type(new) not in (list, dict) or type(old) is not type(new):
            return new
        member = self._member_for(new)
        try:
            same = self._member_for(old) is member
        except Mismatch:
            return new
        return member.keep_unknown(new, old) if same else new


# msgspec.Meta, annotated-types and pydantic all use these names.
_RULES: dict[str, tuple[str, Callable[[Any, Any], object]]] = {
    "gt": ("be more than {}", operator.gt),
    "ge": ("be at least {}", operator.ge),
    "lt": ("be less than {}", operator.lt),
    "le": ("be at most {}", operator.le),
    "multiple_of": ("be a multiple of {}", lambda value, n: not Fraction(str(value)) % Fraction(str(n))),
    "min_length": ("have a length of at least {}", lambda value, n: len(value) >= n),
    "max_length": ("have a length of at most {}", lambda value, n: len(value) <= n),
    "pattern": ("match {}", lambda value, pattern: re.search(pattern, value)),
    "tz": ("have a time zone: {}", lambda value, aware: (value.tzinfo is not None) == bool(aware)),
}


def constraints(metadata: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    for item in metadata:
        yield from constraints(getattr(item, "metadata", ()))
        yield from ((rule, bound) for rule in _RULES if (bound := getattr(item, rule, None)) is not None)


class Constrained(Wrapper):
    def __init__(self, inner: Shape, rules: Sequence[tuple[str, Any]]) -> None:
        super().__init__(inner)
        self.rules = rules

    def read(self, value: Any) -> Any:
        result = self.inner.read(value)
        self._check(result)
        return result

    def write(self, value: Any) -> Any:
        result = self.inner.write(value)
        self._check(value)
        return result

    def _check(self, value: Any) -> None:
        for rule, bound in self.rules if value is not None else ():
            wording, holds = _RULES[rule]
            try:
                if holds(value, bound):
                    continue
            except (TypeError, ValueError, AttributeError, ArithmeticError):
                pass  # Such as a naive time against a bound with a zone.
            raise Mismatch(f"it must {wording.format(bound)}, but is {show(value)}")
