"""Finding what cannot be copied as it is. A row that is damaged in any other way is copied whole."""

import json
from contextlib import suppress
from typing import Final

import msgspec

from servicebus.errors import StoredFormatError
from servicebus.formats.record import BOOKKEEPING
from servicebus.formats.timers import read_payload
from servicebus.ports.clock import to_millis
from servicebus.ports.store import SagaDocument, TimeoutRecord
from servicebus.stores.documents import Columns, Unreadable

_NO_REAL_TIME: Final = 1971
"""A store reads a time that is no number as one before this year."""


def damage_of_row(document: SagaDocument) -> str | None:
    if not isinstance(document, dict) or isinstance(document, Unreadable):
        return "it is no JSON object"
    try:
        msgspec.convert(tuple(Columns.of(document)), Columns)
    except (TypeError, KeyError, msgspec.ValidationError):
        return f"its {BOOKKEEPING} cannot be indexed"
    if BOOKKEEPING not in document:  # Another program may have written it.
        try:
            json.dumps(document, allow_nan=False)
        except ValueError:
            return "it has a number that is not finite"
    return None


def damage_of_timer(timer: TimeoutRecord) -> str | None:
    """The source goes by the time at which the row is available, so only the copy would fire early."""
    if timer.due_at.year < _NO_REAL_TIME:
        with suppress(StoredFormatError):
            if (read_payload(timer.payload).due_at or 0) > to_millis(timer.due_at):
                return "it has no valid due time"
    return None
