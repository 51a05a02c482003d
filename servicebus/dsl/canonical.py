"""Canonical I-JSON (RFC 8785) has one spelling for each value, which every language reads alike."""

import hashlib
from typing import Final

import rfc8785

from servicebus.errors import InvalidMessageError
from servicebus.messages import limits
from servicebus.messages.codec.document import too_deep

BYTES: Final = 1024 * 1024
_PARTS: Final = 10_000
_SCALARS: Final = (str, int, float, bool, type(None))
_TOO_LARGE: Final = "Keep large data elsewhere, and refer to it."


def canonical(value: object, what: str) -> str:
    _check_shape(value, what)
    try:
        data = rfc8785.dumps(value)  # type: ignore[arg-type]
    except rfc8785.FloatDomainError:
        raise _not_json(what, "NaN or an infinity", "Use None") from None
    except rfc8785.IntegerDomainError:
        raise _not_json(what, "an integer beyond 2**53 - 1", "Pass it as text") from None
    except (rfc8785.CanonicalizationError, UnicodeEncodeError):
        raise _not_json(what, "half a surrogate pair", "Use ordinary text") from None
    limits.check(what, len(data), BYTES, _TOO_LARGE)
    return data.decode()


def digest(*parts: str | int) -> str:
    """Ids and marks are made of this and then stored, so what it gives may never change."""
    return hashlib.sha256(rfc8785.dumps(parts)).hexdigest()


def _check_shape(value: object, what: str) -> None:
    """The library takes tuples and subclasses, and would follow a cycle."""
    waiting, parts = [(value, 1)], 1
    while waiting:
        item, depth = waiting.pop()
        if type(item) is dict:
            if any(type(key) is not str for key in item):
                raise _not_json(what, "a key that is no str", "Make it one")
            children, parts = list(item.values()), parts + 2 * len(item)
        elif type(item) is list:
            children, parts = item, parts + len(item)
        elif type(item) in _SCALARS:
            continue
        else:
            raise _not_json(what, f"a {type(item).__name__}", "Use text, numbers, lists and dicts")
        if depth > limits.NESTING:
            raise too_deep(what)
        limits.check(what, parts, _PARTS, _TOO_LARGE, "values and keys or more")
        waiting += ((child, depth + 1) for child in children)


def _not_json(what: str, fault: str, advice: str) -> InvalidMessageError:
    return InvalidMessageError(f"{what} has {fault}, which I-JSON cannot hold. {advice}.")
