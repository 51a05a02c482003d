"""Text, numbers, identifiers and choices."""

import base64
import math
import re
from collections.abc import Iterable
from contextlib import suppress
from decimal import Decimal
from enum import Enum, Flag
from functools import reduce
from operator import or_
from typing import Any
from uuid import UUID

from servicebus.messages.codec.shape import Mismatch, Shape, Unsupported, fold, show

# Arithmetic on 1e999999999 would hold a worker for minutes.
_DIGITS = 1000
_HUGE = 10**_DIGITS
_NUMBER = re.compile(r"[+-]?(\d+(\.\d*)?|\.\d+)([eE][+-]?\d{1,9})?", re.ASCII)
_UUID = re.compile(r"(?:urn:uuid:)?[{(]?([0-9a-f]{8}(?:-?[0-9a-f]{4}){3}-?[0-9a-f]{12})[})]?")


class Text(Shape):
    expected = "text"

    def read(self, value: Any) -> str:
        if type(value) is str:
            return value if value.isascii() else _unicode(value)
        if type(value) is int:
            return str(value)
        raise self.refuse(value)

    def write(self, value: Any) -> str:
        if type(value) is str and value.isascii():
            return value
        if isinstance(value, str):
            return _unicode(str.__str__(value))
        raise self.wrong_type(value)


def _unicode(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise Mismatch(f"character {error.start} is a lone surrogate, which is not text") from None
    return text


class Boolean(Shape):
    expected = "true or false"
    written_as = (bool,)

    def read(self, value: Any) -> bool:
        if type(value) is bool:
            return value
        word = str(value).strip().lower() if type(value) in (str, int) else None
        if word not in ("true", "false", "1", "0"):
            raise self.refuse(value)
        return word in ("true", "1")

    def write(self, value: Any) -> bool:
        if type(value) is bool:
            return value
        raise self.wrong_type(value)


class _Number(Shape):
    expected = "a number"

    def exact(self, value: Any) -> Decimal:
        kind = type(value)
        if kind is Decimal:
            number: Decimal = value
        elif kind is int or kind is float:
            number = Decimal(repr(value))
        elif kind is str and _NUMBER.fullmatch(text := value.strip()):
            number = Decimal(text)
        elif kind is str and "," in value:
            raise self.refuse(value, "A comma may mark thousands or decimals: write it like 1234.5")
        else:
            raise self.refuse(value)
        if not number.is_finite():
            raise self.refuse(value, "JSON has only finite numbers")
        if not -_DIGITS <= number.adjusted() < _DIGITS:
            raise self.refuse(value, f"That is more than {_DIGITS} digits")
        return number

    def whole(self, value: Any) -> int:
        if not isinstance(value, int) or isinstance(value, bool):
            raise self.wrong_type(value)
        if abs(value) >= _HUGE:
            raise self.refuse(value, f"That is more than {_DIGITS} digits")
        return int(value)


class Integer(_Number):
    expected = "a whole number"
    written_as = (int,)

    def read(self, value: Any) -> int:
        if type(value) is int:
            return value if abs(value) < _HUGE else self.whole(value)
        number = self.exact(value)
        if int(number.as_tuple().exponent) > 30:  # Cheap to send, and costly to expand.
            raise self.refuse(value, "Write its digits out")
        if number != int(number):
            raise self.refuse(value)
        if type(value) is str and re.fullmatch(r"[+-]?[1-9]\d{0,2}\.000", value.strip()):
            raise self.refuse(value, "The point may mark thousands or decimals: leave it out")
        return int(number)

    def write(self, value: Any) -> int:
        return value if type(value) is int and abs(value) < _HUGE else self.whole(value)


class Float(_Number):
    expected = "a float"
    written_as = (Decimal, float)

    def read(self, value: Any) -> float:
        return self.write(value if type(value) is float else float(self.exact(value)))

    def write(self, value: Any) -> float:
        number = float(value if isinstance(value, float) else Decimal(self.whole(value)))
        if not math.isfinite(number):
            raise self.refuse(value, "It must be finite, and within a float's range")
        return number


class Exact(_Number):
    expected = "a decimal number"

    def __init__(self, *, as_text: bool) -> None:
        self.as_text = as_text
        self.written_as = (str,) if as_text else (Decimal, float)

    read = _Number.exact

    def write(self, value: Any) -> Decimal | str:
        number = self.exact(value if type(value) is Decimal else self._as_decimal(value))
        return str(number) if self.as_text else number

    def _as_decimal(self, value: Any) -> Decimal:
        return Decimal(value if isinstance(value, Decimal) else self.whole(value))


class Guid(Shape):
    expected = "a UUID"

    def read(self, value: Any) -> UUID:
        if type(value) is str and (match := _UUID.fullmatch(value.strip().lower())):
            return UUID(match[1])
        raise self.refuse(value)

    def write(self, value: Any) -> str:
        if isinstance(value, UUID):
            return UUID.__str__(value)
        raise self.wrong_type(value)


class Binary(Shape):
    expected = "bytes (base64 in JSON)"

    def __init__(self, build: type[bytes] | type[bytearray]) -> None:
        self.build = build

    def read(self, value: Any) -> bytes | bytearray:
        if type(value) is str:
            text = "".join(value.split()).replace("-", "+").replace("_", "/")
            with suppress(ValueError):
                return self.build(base64.b64decode(text + "=" * (-len(text) % 4), validate=True))
        raise self.refuse(value)

    def write(self, value: Any) -> str:
        if isinstance(value, bytes | bytearray):
            return base64.b64encode(value).decode()
        raise self.wrong_type(value)


class Choice(Shape):
    """A `Literal`, or the members of an enum. An exact value wins over a name, and that over a near one."""

    def __init__(self, options: Iterable[Any], names: Iterable[tuple[str, Any]] = ()) -> None:
        self.values = {(type(_plain(option)), _plain(option)): option for option in options}
        self.written_as = tuple({kind for kind, _ in self.values})
        if not {str, int, bool, float}.issuperset(self.written_as):
            raise Unsupported("the values of an enum or a Literal must be text, numbers or booleans")
        self.expected = "one of " + ", ".join(show(value) for _, value in self.values)
        self.names = dict(names)
        self.near: dict[object, set[Any]] = {}
        for (_, value), option in self.values.items():
            self.near.setdefault(_loosely(value), set()).add(option)
        for name, option in self.names.items():
            self.near.setdefault(_loosely(name), set()).add(option)

    def read(self, value: Any) -> Any:
        if type(value) in (dict, list) or value is None:
            raise self.refuse(value)
        if (option := self.values.get((type(value), value), self.names.get(value))) is not None:
            return option
        text = str(value).strip()
        near = self.near.get(_loosely(text), set())
        if _NUMBER.fullmatch(text):
            near = near | self.near.get(Decimal(text), set())
        if len(near) != 1:
            raise self.refuse(value, "That could be more than one of them" if near else "")
        return next(iter(near))

    def write(self, value: Any) -> Any:
        plain = _plain(value)
        if type(plain) in self.written_as and (type(plain), plain) in self.values:
            return plain
        raise self.wrong_type(value)


def _plain(option: Any) -> Any:
    return option.value if isinstance(option, Enum) else option


def _loosely(value: object) -> object:
    if type(value) in (int, float):
        return Decimal(repr(value))
    text = str(value).strip()
    # In "A-" and "1-2" the dash is not a matter of spelling.
    return fold(text) if text[:1].isalpha() and text[-1:].isalnum() else text.casefold()


class Enumeration(Choice):
    def __init__(self, cls: type[Enum], *, bare_values: bool) -> None:
        super().__init__(cls.__members__.values(), cls.__members__.items())
        self.cls = cls
        self.bare_values = bare_values
        self.expected = f"a {cls.__name__} ({self.expected})"

    def read(self, value: Any) -> Any:
        if issubclass(self.cls, Flag) and type(value) is str and "," in value:  # .NET's "Read, Write"
            return reduce(or_, map(self.read, value.split(",")))
        try:
            return super().read(value)
        except Mismatch:
            if type(value) in self.written_as:
                with suppress(Exception):  # Combined flags, and the enum's own `_missing_`.
                    return self.cls(value)
            raise

    def write(self, value: Any) -> Any:
        if isinstance(value, self.cls):
            return value.value
        if self.bare_values and not isinstance(value, Enum):
            if issubclass(self.cls, Flag) and type(value) is int:
                with suppress(ValueError):  # Combined flags are no member.
                    return self.cls(value).value
            return super().write(value)
        raise self.wrong_type(value)
