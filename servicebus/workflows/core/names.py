"""The rules for identifiers, and the ids and digests made from them. What these give may never change."""

import hashlib
import re
from typing import Final
from uuid import UUID

from servicebus.workflows.core.errors import WorkflowError

NAMESPACE: Final = UUID("b0c9d7a4-3e61-4f0b-8a52-6d14e9c7f3a8")
NAME: Final = re.compile(r"[A-Za-z0-9_.\-]+")
TEXT: Final = re.compile(r"[^\x00-\x1f\x7f-\x9f\ud800-\udfff]+")
LARGEST_COUNTER: Final = 2**32 - 1


def identifier_fault(value: object, most: int, alphabet: re.Pattern[str]) -> tuple[str, str] | None:
    """Give an error's code, and what to say after the thing's name."""
    if not isinstance(value, str):
        return "identifier_charset", f"is a {type(value).__name__}. Pass a str"
    if value != value.strip():
        return "identifier_untrimmed", "has space at an end. Trim it"
    if not value:
        return "identifier_empty", "is empty. Give it a value"
    if len(value.encode(errors="surrogatepass")) > most:
        return "identifier_too_long", f"is longer than {most} bytes. Shorten it"
    if not alphabet.fullmatch(value):
        allowed = "ASCII letters, digits and _ - ." if alphabet is NAME else "text with no control characters"
        return "identifier_charset", f"has a character that is not allowed. Keep to {allowed}"
    return None


def check_text(what: str, value: object, most: int) -> str:
    if (fault := identifier_fault(value, most, TEXT)) is not None:
        raise WorkflowError(fault[0], f"{what} {fault[1]}.")
    return str(value)


def digest(*fields: str | int | bytes) -> str:
    return hashlib.sha256(_framed(fields)).hexdigest()


def saga_id(workflow: str, business_key: str) -> str:
    return _uuid("saga", workflow, business_key)


def effect_id(saga: str, version: int, step: str, phase: str) -> str:
    return _uuid("effect", saga, version, step, phase)


def command_id(effect: str, attempt: int) -> str:
    return _uuid("command", effect, attempt)


def result_id(command: str, status: str, terminal: str | None) -> str:
    return _uuid("result", command, status, terminal or "")


def timer_id(saga: str, step: str, kind: str, count: int) -> str:
    return _uuid("timer", saga, step, kind, count)


def _uuid(*fields: str | int) -> str:
    # `uuid5` takes bytes only from Python 3.12.
    hashed = hashlib.sha1(NAMESPACE.bytes + _framed(fields), usedforsecurity=False)
    return str(UUID(bytes=hashed.digest()[:16], version=5))


def _framed(fields: tuple[str | int | bytes, ...]) -> bytes:
    """Each field follows its length, so that no two lists give the same bytes."""
    parts = (it if isinstance(it, bytes) else str(it).encode(errors="surrogatepass") for it in fields)
    return b"".join(len(part).to_bytes(8, "big") + part for part in parts)
