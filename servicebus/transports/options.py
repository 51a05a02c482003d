"""A networked transport takes each option from its URL or from a keyword argument."""

from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any, NamedTuple

from servicebus.errors import ConfigurationError

DAY = 86_400


class Option(NamedTuple):
    expected: str
    """These words end the sentence "The option must be ..."."""
    read: Callable[[Any], Any]
    valid: Callable[[Any], object] = lambda value: value is not None
    """This is given what was read."""


def read_options(
    server: str, known: Mapping[str, Option], of_url: Mapping[str, object], arguments: Mapping[str, object]
) -> dict[str, Any]:
    """An argument that is not None wins over the URL's option of the same name."""
    given = {**of_url, **{name: value for name, value in arguments.items() if value is not None}}
    options = {}
    for name, value in given.items():
        if name not in known:
            raise ConfigurationError(
                f"The {server} URL has an unknown option, {name!r}. The options are {', '.join(known)}."
            )
        option = known[name]
        options[name] = option.read(value)
        if not option.valid(options[name]):
            raise ConfigurationError(f"The {server} option {name} must be {option.expected}, not {value!r}.")
    return options


def seconds(value: Any) -> float:
    """What is no number becomes NaN, which lies in no range."""
    try:
        return value.total_seconds() if isinstance(value, timedelta) else float(value)
    except (TypeError, ValueError):
        return float("nan")
