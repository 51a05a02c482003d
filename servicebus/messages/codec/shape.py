"""Every annotation is compiled to a `Shape`. A value that does not fit it raises `Mismatch`."""

import re
import reprlib
import unicodedata
from abc import ABC, abstractmethod
from decimal import Decimal
from typing import Any, Self

from servicebus.messages import limits

# Dashes and invisible characters come with pasted text, and the odd i's from a Turkish locale.
_SEPARATORS = "_- \t\u2010\u2013\u2014\ufeff\xad\u200b\u200e\u200f\u2060"
_SPELLING = str.maketrans("\u0130\u0131", "ii", _SEPARATORS)
_BACKING_FIELD = re.compile(r"<(\w+)>k__BackingField")
_brief = reprlib.Repr()
_brief.maxstring = 60


class Mismatch(Exception):
    """A value does not fit its shape. Each enclosing shape adds its step to the path."""

    def __init__(self, cause: str) -> None:
        self.cause = cause
        self.path = ""

    def in_field(self, name: str) -> Self:
        self.path = f".{name}{self.path}"
        return self

    def at(self, index: object) -> Self:
        self.path = f"[{show(index)}]{self.path}"
        return self


class Unsupported(Mismatch):
    """An annotation has no shape."""


class Shape(ABC):
    """A shape turns values of one type into JSON values, and back. Neither shares anything mutable."""

    expected: str
    """What fits, for errors: "a whole number"."""
    written_as: tuple[type, ...] = (str,)
    """The kinds of JSON value that are this type's own. A union chooses by them."""
    nullable = False
    holds_records = False

    @abstractmethod
    def read(self, value: Any) -> Any: ...

    @abstractmethod
    def write(self, value: Any) -> Any: ...

    def keep_unknown(self, new: Any, old: Any) -> Any:
        """Give `new` plus the fields of `old` that no class declares, or `new` itself if there are none."""
        return new

    def refuse(self, value: object, advice: str = "") -> Mismatch:
        return Mismatch(f"expected {self.expected}, got {show(value)}{advice and '. '}{advice}")

    def wrong_type(self, value: object) -> Mismatch:
        return Mismatch(f"expected {self.expected}, got {type(value).__name__} {show(value)}")


class Wrapper(Shape):
    """A shape that leaves all but some detail to another."""

    def __init__(self, inner: Shape) -> None:
        self.inner = inner
        self.expected = inner.expected
        self.written_as = inner.written_as
        self.nullable = inner.nullable
        self.holds_records = inner.holds_records

    def read(self, value: Any) -> Any:
        return self.inner.read(value)

    def write(self, value: Any) -> Any:
        return self.inner.write(value)

    def keep_unknown(self, new: Any, old: Any) -> Any:
        return self.inner.keep_unknown(new, old)


def unwrap(shape: Shape) -> Shape:
    while isinstance(shape, Wrapper):
        shape = shape.inner
    return shape


def fold(name: str) -> str:
    """Give what all spellings of a name have in common."""
    # Normalising takes quadratic time on a run of accents, and no name is that long.
    if len(name) <= limits.NAME_BYTES:
        name = unicodedata.normalize("NFKC", name)
    return name.translate(_SPELLING).casefold()


def fold_key(key: str) -> str:
    """`fold` for a field's key, which may also have dots, or the form that .NET gives a [Serializable]."""
    match = _BACKING_FIELD.fullmatch(key)
    return fold(match[1] if match else key).replace(".", "")


def show(value: object) -> str:
    """Show a value briefly, for an error. The inside of a container may be private, and is left out."""
    if value is None:
        return "null"
    if isinstance(value, str):
        return _brief.repr(str.__str__(value))
    if isinstance(value, int) and value.bit_length() > 200:
        return "a huge number"
    if isinstance(value, int | float | Decimal):
        return printable(str(value), 60)
    return "an array" if isinstance(value, list | tuple | set | frozenset) else "an object"


def printable(text: str, length: int) -> str:
    if len(text) > length:
        text = f"{text[: length // 2]}...{text[-length // 2 :]}"
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
