"""Checks of what users pass in, so that a mistake fails where it is made."""

from datetime import timedelta

from servicebus.errors import ConfigurationError
from servicebus.messages import limits


def check_name(what: str, value: object) -> str:
    if not isinstance(value, str) or not value or value != value.strip() or not value.isprintable():
        raise ConfigurationError(f"{what} must be printable text with no space at its ends, not {value!r}.")
    if len(value.encode()) > limits.NAME_BYTES:
        raise ConfigurationError(f"{what} is longer than {limits.NAME_BYTES} bytes. Shorten it.")
    return value


def check_sent_name(what: str, value: object) -> str:
    """Check a name given at a send. It may come from data, and no retry will make it shorter."""
    if isinstance(value, str):
        limits.check(what, len(value.encode(errors="replace")), limits.NAME_BYTES, "Shorten it.")
    return check_name(what, value)


def check_count(what: str, value: object, most: int = 1_000_000) -> int:
    if not isinstance(value, int) or isinstance(value, bool) or not 1 <= value <= most:
        raise ConfigurationError(f"{what} must be a whole number from 1 to {most:,}, not {value!r}.")
    return value


def check_duration(what: str, value: object) -> timedelta:
    if not isinstance(value, timedelta) or not timedelta(0) <= value <= timedelta(days=36_500):
        raise ConfigurationError(f"{what} must be a timedelta from zero to 100 years, not {value!r}.")
    return value
