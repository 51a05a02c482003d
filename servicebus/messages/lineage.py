"""Which message types a class also counts as."""

from collections.abc import Iterator

from servicebus.messages.codec.compiler import is_record
from servicebus.messages.names import type_name

_LIBRARIES = ("msgspec", "pydantic")
_ancestors: dict[type, tuple[str, ...]] = {}


def ancestors(cls: type) -> tuple[str, ...]:
    """The wire names of its message base classes, nearest first. A private one only lends its fields."""
    if (known := _ancestors.get(cls)) is not None:
        return known
    return _ancestors.setdefault(cls, tuple(dict.fromkeys(map(type_name, message_bases(cls)))))


def message_bases(cls: type) -> Iterator[type]:
    for base in cls.__mro__[1:]:
        is_users = base.__module__.partition(".")[0] not in _LIBRARIES and is_record(base)
        if is_users and type_name(base) != type_name(cls) and not type_name(base).startswith("_"):
            yield base


def descendants(cls: type) -> Iterator[type]:
    """Oldest first, so that a class comes after the draft that `dataclass(slots=True)` leaves behind."""
    child: type
    for child in type.__subclasses__(cls):
        yield child
        yield from descendants(child)
