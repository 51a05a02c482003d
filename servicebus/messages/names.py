"""The name under which a message type travels."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar, get_origin

from servicebus.errors import ConfigurationError
from servicebus.messages import limits

_Class = TypeVar("_Class", bound=type)

# A dunder, so that pydantic does not take it for a private field.
_ATTRIBUTE = "__servicebus_name__"


def message(name: str) -> Callable[[_Class], _Class]:
    """Give a class its wire name. Subclasses do not inherit it."""
    if not isinstance(name, str):
        raise ConfigurationError(
            f'@message needs a name, not {name!r}. Write @message("Shop.OrderPlaced"), or leave it out.'
        )
    if fault := _fault(name):
        raise ConfigurationError(f"The message name {name[:80]!r} {fault}. Choose another.")

    def decorate(cls: _Class) -> _Class:
        if not isinstance(cls, type):
            raise ConfigurationError(f"@message({name!r}) belongs on a class, not on {cls!r}.")
        if (earlier := vars(cls).get(_ATTRIBUTE, name)) != name:
            raise ConfigurationError(f"{cls.__name__} is named both {earlier!r} and {name!r}. Keep one.")
        setattr(cls, _ATTRIBUTE, name)
        return cls

    return decorate


def renamed(private: type, name: str) -> type[Any]:
    """Make a type of the bus's own, with the fields of a private dataclass and this wire name."""
    return message(name)(dataclass(type(private.__name__.removeprefix("_"), (private,), {})))


def class_of(hint: Any) -> Any:
    """Give `Page` for `Page[Item]`, which is no class unless it is a pydantic model."""
    if isinstance(hint, type):
        return hint
    origin = get_origin(hint)
    return origin if Generic in getattr(origin, "__mro__", ()) else hint


def type_name(cls: type) -> str:
    """Give the name from `@message`, or else the bare class name."""
    cls = class_of(cls)
    name: str = cls.__dict__.get(_ATTRIBUTE) or cls.__name__
    return name


def has_chosen_name(cls: type) -> bool:
    return _ATTRIBUTE in class_of(cls).__dict__


def _fault(name: str) -> str | None:
    if not name.replace(".", "").strip():  # The type's exchange is its name without the dots.
        return "is blank"
    if not name.isprintable():
        return "has a control character"
    if name != name.strip():
        return "begins or ends with a space"
    if "," in name:
        return "has a comma, which is where .NET ends a type's name"
    if len(name.encode()) > limits.NAME_BYTES:
        return f"is longer than {limits.NAME_BYTES} bytes"
    return None
