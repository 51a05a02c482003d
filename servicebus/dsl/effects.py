"""A handler returns these effects. Each is only a value: nothing happens until its transition is saved."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Any
from uuid import UUID

import msgspec

from servicebus.dsl.state import plain_json
from servicebus.errors import TerminalError
from servicebus.messages import headers as h
from servicebus.messages.identity import key_text
from servicebus.pipeline.poison import reason_of
from servicebus.pipeline.retry import RetryPolicy, check_policy

_LONGEST_TEXT = 1024
_RESULT_BYTES = 64 * 1024


class Effect:
    """`send`, `complete` and the others give these. Equal requests give equal effects."""

    __slots__ = ()


@dataclass(frozen=True, slots=True)
class Send(Effect):
    message: object
    to: str | None = None
    headers: Mapping[str, str] = field(default_factory=dict)
    retry: RetryPolicy | None = None


@dataclass(frozen=True, slots=True)
class Publish(Effect):
    message: object
    headers: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Schedule(Effect):
    send: Send
    when: timedelta | datetime


@dataclass(frozen=True, slots=True)
class Complete(Effect):
    result: Any = None


@dataclass(frozen=True, slots=True)
class Fail(Effect):
    reason: str


@dataclass(frozen=True, slots=True)
class Compensate(Effect):
    message: object
    reason: str | None = None


@dataclass(frozen=True, slots=True)
class Spawn(Effect):
    child: str
    input: object
    to: str | None = None


def send(
    message: object,
    *,
    to: str | None = None,
    correlation_key: str | int | UUID | None = None,
    idempotency_key: str | int | UUID | None = None,
    concurrency_key: str | int | UUID | None = None,
    retry: RetryPolicy | None = None,
    headers: Mapping[str, str] | None = None,
) -> Effect:
    """Send a message, routed as by `Bus.send`. Its `correlation_key` is by default this saga's key."""
    if not isinstance(to, str | None):
        raise TerminalError(f"send was given to={to!r}. Name one queue, and return a send for each.")
    keys = {
        h.CORRELATION_KEY: correlation_key,
        h.IDEMPOTENCY_KEY: idempotency_key,
        h.CONCURRENCY_KEY: concurrency_key,
    }
    given = {name: key_text(key, f"The {name} of a send") for name, key in keys.items() if key is not None}
    check_message("send", message)
    return Send(message, to, {**(headers or {}), **given}, check_policy("a send", retry))


def publish(message: object, *, headers: Mapping[str, str] | None = None) -> Effect:
    """Send a message to every endpoint that handles its type."""
    return Publish(check_message("publish", message), dict(headers or {}))


def schedule(message: object, when: timedelta | datetime) -> Effect:
    """Send a message, or a `send(...)`, later. It outlives the saga's end, but not its retention."""
    is_delay = isinstance(when, timedelta) and timedelta(0) <= when <= timedelta(days=36_500)
    if not is_delay and not (isinstance(when, datetime) and when.utcoffset() is not None):
        raise TerminalError(
            f"schedule was given {when!r}. Pass a timedelta from zero to 100 years, or an aware datetime."
        )
    return Schedule(message if isinstance(message, Send) else Send(check_message("schedule", message)), when)


def complete(result: object = None) -> Effect:
    """End the saga. `result` is kept with it as JSON, and is told to its parent."""
    try:
        plain = msgspec.to_builtins(result, str_keys=True)
    except TypeError as error:
        raise TerminalError(f"The result given to complete cannot be saved: {error}. Pass JSON.") from None
    return Complete(plain_json(plain, "The result given to complete", _RESULT_BYTES, exact=False))


def fail(reason: str | BaseException) -> Effect:
    """End the saga as failed, unless an undo handler for the message in hand says otherwise."""
    return Fail(short_text(reason))


def compensate(message: object, reason: str | BaseException | None = None) -> Effect:
    """Run the undo handler for this message's type, in the same commit."""
    return Compensate(check_message("compensate", message), None if reason is None else short_text(reason))


def short_text(reason: object) -> str:
    text = reason_of(reason) if isinstance(reason, BaseException) else str(reason)
    return text[:_LONGEST_TEXT].encode(errors="backslashreplace").decode()


def check_message(verb: str, message: object) -> object:
    if isinstance(message, Effect | type):
        what = "an effect" if isinstance(message, Effect) else f"the class {message.__name__}"
        raise TerminalError(f"{verb} was given {what}. Pass a message.")
    return message
