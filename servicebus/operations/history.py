"""A saga's history as plain data, read without the code that wrote it."""

import re
from datetime import datetime
from typing import Any, Literal

import msgspec
from msgspec import UNSET

from servicebus.drivers.urls import redact
from servicebus.engine.history import History, HistoryEntry
from servicebus.formats import history as stored
from servicebus.formats import record
from servicebus.operations.views import NotFoundError, bad_marker
from servicebus.ports.clock import from_millis
from servicebus.ports.store import ISagaStore

_MARKER = re.compile(r"(\d{1,18})\.(\d{1,18})")


class StateChange(msgspec.Struct, frozen=True):
    path: list[str | int]
    kind: Literal["added", "changed", "removed"]
    old: Any
    new: Any


class SentEffect(msgspec.Struct, frozen=True):
    id: str
    kind: str
    type: str
    to: str | None
    body: str | None
    due_at: datetime | None


class Transition(msgspec.Struct, frozen=True):
    """A message in, the change it made, and what went out. What was too large to keep is null."""

    generation: int
    version: int
    at: datetime
    handler: str
    message_type: str
    message_id: str
    body: str | None
    headers: dict[str, str]
    attempt: int
    status: str
    changes: list[StateChange] | None
    effects: list[SentEffect]
    error: str | None
    trimmed: bool


class Timeline(msgspec.Struct, frozen=True):
    """Newest first. Pass `next` as `before` for older entries."""

    saga: str
    key: str
    entries: list[Transition]
    next: str | None


async def read_timeline(
    store: ISagaStore, data_type: str, key: str, *, limit: int | None = 50, before: str | None = None
) -> Timeline:
    fields, bookkeeping = await load(store, data_type, key)
    if bookkeeping is None:
        return Timeline(data_type, key, [], None)
    return await timeline_of(store, data_type, key, fields, bookkeeping, limit, before)


async def timeline_of(
    store: ISagaStore,
    data_type: str,
    key: str,
    fields: dict[str, Any],
    bookkeeping: record.Bookkeeping,
    limit: int | None,
    before: str | None,
) -> Timeline:
    end = None if before is None else _from_marker(before)
    last = None if limit is None else limit + 1
    if end is not None and last is not None:
        # How many entries an earlier instance under this key had is not known.
        last = last + max(bookkeeping.revision - end[1] + 1, 0) if end[0] == bookkeeping.generation else None
    read = map(_transition, reversed(await History(store, data_type).read(key, fields, bookkeeping, last)))
    entries = [it for it in read if end is None or (it.generation, it.version) < end]
    page = entries[:limit]
    marker = f"{page[-1].generation}.{page[-1].version}" if len(entries) > len(page) else None
    return Timeline(data_type, key, page, marker)


async def load(
    store: ISagaStore, data_type: str, key: str
) -> tuple[dict[str, Any], record.Bookkeeping | None]:
    if (found := await store.find_by_correlation_id(data_type, key)) is None:
        raise no_saga(data_type, key)
    return record.split(data_type, found.data)


def no_saga(data_type: str, key: str) -> NotFoundError:
    return NotFoundError(
        f"No saga of type {data_type} has the key {key!r}. "
        "It has not started, or it ended and its record has expired."
    )


def _from_marker(marker: str) -> tuple[int, int]:
    if (parts := _MARKER.fullmatch(marker)) is None:
        raise bad_marker(marker)
    return int(parts[1]), int(parts[2])


def _transition(entry: HistoryEntry) -> Transition:
    return Transition(
        generation=entry._stored.generation,
        version=entry.version,
        at=entry.at,
        handler=entry.handler,
        message_type=entry.message_type,
        message_id=entry.message_id,
        body=entry.body,
        headers=entry.headers,
        attempt=entry.attempt,
        status=entry.status,
        changes=None if entry.changes is None else [_change(it) for it in entry.changes],
        effects=[
            SentEffect(
                e.id, e.kind, e.type, e.to, e.body, None if e.due_at is None else from_millis(e.due_at)
            )
            for e in entry.effects
        ],
        error=entry.error and redact(entry.error),
        trimmed=entry.trimmed,
    )


def _change(change: stored.Change) -> StateChange:
    if change.old is UNSET:
        return StateChange(list(change.path), "added", None, change.new)
    if change.new is UNSET:
        return StateChange(list(change.path), "removed", change.old, None)
    return StateChange(list(change.path), "changed", change.old, change.new)
