"""A message also counts as each of its base classes."""

from collections.abc import Callable, Iterator
from functools import cache

from servicebus.messages.codec.compiler import is_record
from servicebus.messages.names import class_of, type_name

_LIBRARIES = ("msgspec", "pydantic")


def _ancestors(cls: type) -> tuple[str, ...]:
    return tuple(dict.fromkeys(map(type_name, message_bases(cls))))


ancestors: Callable[[type], tuple[str, ...]] = cache(_ancestors)
"""Gives the wire names of a message's base classes, nearest first. A private base only lends fields."""


def message_bases(cls: type) -> Iterator[type]:
    for base in class_of(cls).__mro__[1:]:
        is_users = base.__module__.partition(".")[0] not in _LIBRARIES and is_record(base)
        if is_users and type_name(base) != type_name(cls) and not type_name(base).startswith("_"):
            yield base


def descendants(cls: type) -> Iterator[type]:
    """The oldest come first, so a class comes after the copy that `dataclass(slots=True)` leaves behind."""
    child: type
    for child in type.__subclasses__(class_of(cls)):
        yield child
        yield from descendants(child)


def class_named(name: str, base: type) -> type:
    """Give the class with this wire name that derives from `base`, or else `base`."""
    return next((cls for cls in (base, *reversed([*descendants(base)])) if type_name(cls) == name), base)
