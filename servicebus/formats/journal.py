"""Writing transitions down for the history. Nothing here does I/O."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from itertools import filterfalse
from typing import Any, Final

import msgspec

from servicebus.formats.history import Effect, Entry, set_changes
from servicebus.formats.record import Bookkeeping, Fields
from servicebus.messages import headers as h
from servicebus.messages.codec import details
from servicebus.messages.envelope import Envelope
from servicebus.messages.outgoing import Outgoing

_ENTRY_BYTES: Final = 64 * 1024
_INPUT_BYTES: Final = 1024 * 1024
"""This bounds all the entries of one input. With its state and effects they must fit a MongoDB document."""
_LISTED_EFFECTS: Final = 100
_READ_IN_A_REPLAY: Final = frozenset({h.SOURCE, h.SAGA_PARENT, h.RECURRENCE})
_UNRECORDED: Final = (h.RESERVED - _READ_IN_A_REPLAY) | {h.LANGUAGE, h.CONSUMER_TYPE, "tracestate"}
_CREDENTIALS: Final = frozenset({"authorization", "proxy-authorization", "cookie", "x-api-key"})
_encode = msgspec.json.Encoder().encode


class Stage(msgspec.Struct):
    """One transition, as the history tells it."""

    handler: str
    fields: Fields
    status: str
    effects: list[Outgoing]
    error: str | None = None


def entries_of(
    stages: Sequence[Stage],
    before: Fields,
    envelope: Envelope,
    message_id: str,
    message_type: str,
    bookkeeping: Bookkeeping,
    now: datetime,
    key_reused: bool | None,
) -> list[bytes]:
    """Write the entries of the input that was just applied. `key_reused` is None unless it was a start."""
    texts: list[bytes] = []
    limit = min(_ENTRY_BYTES, _INPUT_BYTES // len(stages))
    for revision, stage in enumerate(stages, bookkeeping.revision - len(stages) + 1):
        follows = bool(texts)
        entry = Entry(
            revision=revision,
            at=bookkeeping.updated_at,
            micros=now.microsecond % 1000,
            handler=stage.handler,
            type=message_type,
            id=message_id,
            body="" if follows else envelope.body.decode(errors="replace"),
            status=stage.status,
            changes=None,
            effects=[Effect(it.id, it.type, it.body, it.to, it.kind, it.due_at) for it in stage.effects],
            headers={} if follows else _recorded(envelope.headers),
            generation=bookkeeping.generation,
            state_version=bookkeeping.state_version,
            attempt=envelope.count(h.RETRY_COUNT) + 1 if h.RETRY_COUNT in envelope.headers else 1,
            starts=key_reused is not None and not follows,
            key_reused=bool(key_reused) and not follows,
            follows=follows,
            error=stage.error,
        )
        set_changes(entry, details.without(before), details.without(stage.fields))
        text = _encode(entry)
        texts.append(text if len(text) <= limit else _trimmed(entry, limit))
        before = stage.fields
    return texts


def _recorded(headers: Mapping[str, Any]) -> dict[str, str]:
    kept = {}
    for name in filterfalse(_UNRECORDED.__contains__, headers):
        if (text := _text(name)).lower() not in _CREDENTIALS:
            kept[text] = _text(headers[name])
    return kept


def _text(value: object) -> str:
    """Another program's header may be bytes, or half a surrogate pair, which JSON cannot hold."""
    if type(value) is str and value.isascii():
        return value
    data = value if isinstance(value, bytes) else str(value).encode(errors="backslashreplace")
    return data.decode(errors="backslashreplace")


def _trimmed(entry: Entry, limit: int) -> bytes:
    """It gives up its largest parts, until it fits."""
    entry.trimmed = True
    listed = [msgspec.structs.replace(it, body=None) for it in entry.effects[:_LISTED_EFFECTS]]
    changes = "changes" if entry.shifts is None else "shifts"
    smaller: dict[str, Any] = {"effects": listed, "body": None, "headers": {}, changes: None}
    by_size = sorted(smaller.items(), key=lambda part: len(_encode(getattr(entry, part[0]))), reverse=True)
    by_size.append(("effects", []))
    for name, value in by_size:
        setattr(entry, name, value)
        if len(text := _encode(entry)) <= limit:
            break
    return text
