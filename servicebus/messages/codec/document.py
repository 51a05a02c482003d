"""JSON text becomes plain values, and back, within the limits."""

import json
from decimal import Decimal
from typing import Any, NoReturn

import msgspec

from servicebus.errors import LimitExceededError
from servicebus.messages import limits
from servicebus.messages.codec.shape import Mismatch, show


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) != len(pairs):
        for key, value in pairs:
            if result[key] != value:
                raise Mismatch(f"the key {show(key)} appears twice with different values. Send it once")
    return result


def _constant(name: str) -> NoReturn:
    raise Mismatch(f"the body has {name}, which is not a JSON number")


# msgspec is not used here, since it lets the last of two equal keys win without a word.
_parse = json.JSONDecoder(object_pairs_hook=_object, parse_float=Decimal, parse_constant=_constant).raw_decode
_render = msgspec.json.Encoder(decimal_format="number").encode


def parse(body: bytes, what: str) -> Any:
    if len(body) > limits.BODY_BYTES:
        limits.check(what, len(body), limits.BODY_BYTES, _TOO_LARGE)
    try:
        text = body.decode().strip("\ufeff \t\r\n")
        value, end = _parse(text)
        if end != len(text):
            raise json.JSONDecodeError("Extra data", text, end)
    except (UnicodeDecodeError, json.JSONDecodeError) as error:
        raise Mismatch(_unreadable(body, error)) from None
    except (ValueError, ArithmeticError):
        raise Mismatch("the body has a number with too many digits") from None
    _check_nesting(value, body, what)
    return value


def render(value: Any, what: str, limit: int) -> bytes:
    body = _render(value)
    if len(body) > limit:
        limits.check(what, len(body), limit, _TOO_LARGE)
    _check_nesting(value, body, what)
    return body


def too_deep(what: str) -> LimitExceededError:
    return LimitExceededError(
        f"{what} is nested deeper than the limit of {limits.NESTING} levels, or contains itself. Flatten it."
    )


_TOO_LARGE = "Keep large data elsewhere, and refer to it."


def _unreadable(body: bytes, error: UnicodeDecodeError | json.JSONDecodeError) -> str:
    if not body.strip():
        return "the body is empty. Send a JSON object, {} at the least"
    if b"\0" in body[:4]:
        return "the body is UTF-16 or binary. Send JSON as UTF-8"
    if isinstance(error, UnicodeDecodeError):
        return f"the body is not UTF-8, at byte {error.start}. Send JSON as UTF-8"
    return f"the body is not JSON ({error})"


def _check_nesting(value: Any, body: bytes, what: str) -> None:
    if len(body) <= 2 * limits.NESTING or body.count(b"{") + body.count(b"[") <= limits.NESTING:
        return
    level = [value] if type(value) in (dict, list) else []
    for _ in range(limits.NESTING):
        level = [
            child
            for parent in level
            for child in (parent.values() if type(parent) is dict else parent)
            if type(child) is dict or type(child) is list
        ]
        if not level:
            return
    raise too_deep(what)
