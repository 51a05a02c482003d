"""What an operator sees of the poison queue: entries, selections of them, pages and groups."""

import hashlib
import json
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, NamedTuple

import msgspec

from servicebus.formats.retries import former_names
from servicebus.messages import headers as h
from servicebus.messages.envelope import Envelope
from servicebus.messages.identity import SagaAddress
from servicebus.operations.poison_sagas import RelatedSaga, SagaFinder
from servicebus.operations.views import Body, plain
from servicebus.pipeline.poison import PoisonedMessage

_in_order = msgspec.json.Encoder(order="sorted")
_BY_HEADERS = SagaFinder()


class Told(msgspec.Struct, frozen=True):
    """The saga that was told of a failure. It may have moved on since."""

    saga: str
    key: str

    def warning(self) -> str:
        return (
            f"Saga {self.saga:.200} {self.key!r:.200} was told that this message failed, and may have moved "
            "on. Check that it still wants the message handled."
        )


class Entry(msgspec.Struct, frozen=True):
    entry: str
    """Names this failure of the message, which may have no id or share it with others."""
    message_id: str | None
    type: str | None
    queue: str | None
    handler: str | None
    saga_key: str | None
    error_type: str | None
    reason: str
    attempts: int
    failed_at: str | None
    told: Told | None
    sagas: tuple[RelatedSaga, ...]
    """Those that it failed in, is addressed to, was sent by, or names by their key."""
    former_names: tuple[str, ...]
    """The entries that it was sent back from before it failed again, oldest first."""

    @classmethod
    def of(cls, envelope: Envelope, finder: SagaFinder = _BY_HEADERS) -> "Entry":
        message = PoisonedMessage(envelope)
        told = SagaAddress.parse(envelope.text(h.TOLD))
        try:
            headers = _in_order.encode(envelope.headers)
        except (TypeError, ValueError, RecursionError):  # Another program's, with what JSON cannot hold.
            headers = json.dumps(plain(envelope.headers), sort_keys=True).encode()
        return cls(
            entry=hashlib.sha256(headers + envelope.body).hexdigest()[:12],
            message_id=message.message_id,
            type=message.type_name,
            queue=message.queue,
            handler=message.handler,
            saga_key=message.saga_key,
            error_type=message.error_type,
            reason=message.reason,
            attempts=message.attempts,
            failed_at=message.failed_at,
            told=None if told is None else Told(told.data_type, told.key),
            sagas=finder.related_to(envelope),
            former_names=former_names(envelope),
        )

    def goes_by(self, name: str) -> bool:
        """A former name leads a reader here. No action takes one, since it was meant for another failure."""
        return name in (self.entry, self.message_id, *self.former_names)

    def failure_time(self) -> datetime | None:
        """Give None if the program that parked the entry gave no time that can be read."""
        try:
            time = datetime.fromisoformat(self.failed_at or "")
        except ValueError:
            return None
        return time if time.tzinfo else time.replace(tzinfo=UTC)


class FullEntry(Entry, frozen=True):
    traceback: str
    content_type: str | None
    headers: dict[str, Any]
    body: Body


def in_full(entry: Entry, envelope: Envelope) -> FullEntry:
    return FullEntry(
        **msgspec.structs.asdict(entry),
        traceback=PoisonedMessage(envelope).traceback,
        content_type=envelope.content_type,
        headers=plain(envelope.headers),
        body=Body.of(envelope.body),
    )


@dataclass(frozen=True, slots=True)
class Selection:
    """This selects the entries that meet every condition. An empty name selects those that have none."""

    ids: Collection[str] | None = None
    """Message ids or entry names."""
    queue: str | None = None
    type: str | None = None
    error: str | None = None
    """Part of the error's type or reason, in any case."""
    error_type: str | None = None
    handler: str | None = None
    saga_key: str | None = None
    """The key of the saga that it failed in."""
    failed_before: datetime | None = None
    failed_after: datetime | None = None
    related_key: str | None = None
    """The key of any saga that it has to do with."""
    include_told: bool = False
    """Whether a retry takes the entries whose saga was told. One that has `ids` always does."""

    def __post_init__(self) -> None:
        if self.ids is not None:
            object.__setattr__(self, "ids", frozenset(self.ids))

    def matches(self, entry: Entry) -> bool:
        return (
            (self.ids is None or entry.entry in self.ids or entry.message_id in self.ids)
            and (self.queue is None or self.queue == (entry.queue or ""))
            and (self.type is None or self.type == (entry.type or ""))
            and (self.error_type is None or self.error_type == (entry.error_type or ""))
            and (self.handler is None or self.handler == (entry.handler or ""))
            and (self.saga_key is None or self.saga_key == (entry.saga_key or ""))
            and (self.related_key is None or _relates_to(entry, self.related_key))
            and (self.error is None or _tells_of(entry, self.error))
            and (not (self.failed_before or self.failed_after) or self._spans(entry.failure_time()))
        )

    def holds_back(self, entry: Entry) -> bool:
        return entry.told is not None and self.ids is None and not self.include_told

    def missing_from(self, entries: Collection[Entry]) -> list[str]:
        found = {name for entry in entries for name in (entry.entry, entry.message_id)}
        return sorted(name for name in self.ids or () if name not in found)

    def _spans(self, time: datetime | None) -> bool:
        return time is not None and (self.failed_after or time) <= time <= (self.failed_before or time)


def _relates_to(entry: Entry, key: str) -> bool:
    keys = {entry.saga_key, *(it.key for it in entry.sagas)} - {None}
    return not spellings(key).isdisjoint(keys or {""})


def spellings(key: str) -> set[str]:
    """A pasted key often comes with a space, and a key may also really have one."""
    return {key, key.strip() or key}


def _tells_of(entry: Entry, error: str) -> bool:
    if not error.strip():  # As from an unset shell variable, which must not select everything.
        return not (entry.error_type or entry.reason)
    return error.casefold() in f"{entry.error_type or ''}: {entry.reason}".casefold()


class Freshness(NamedTuple):
    stale: bool = False
    unindexed: int = 0
    age: int = 0


class Listing(msgspec.Struct, frozen=True):
    total: int
    by_queue: dict[str, int]
    entries: list[Entry]
    stale: bool = False
    """The queue has changed since it was read for this answer. Ask again soon."""
    unindexed: int = 0
    """How many of the newest entries are left out, to bound the reader's memory."""
    age: int = 0
    """For how many seconds the queue may have changed unseen."""


class Group(msgspec.Struct):
    error_type: str | None
    handler: str | None
    reason: str
    """That of the last entry."""
    count: int = 0
    queues: list[str] = []
    types: list[str] = []
    """The first 20, as with `queues`."""
    first_failed_at: str | None = None
    last_failed_at: str | None = None
    parked_again: int = 0
    """How many of them have been sent back before."""


class Groups(msgspec.Struct, frozen=True):
    total: int
    groups: list[Group]
    stale: bool = False
    unindexed: int = 0
    age: int = 0


class Pager:
    """A pager counts every entry that it is given, and keeps one page of them."""

    def __init__(self, limit: int | None, offset: int) -> None:
        self._limit = limit
        self._offset = offset
        self._total = 0
        self._queues: Counter[str] = Counter()
        self._entries: list[Entry] = []

    def add(self, entry: Entry) -> None:
        self._total += 1
        self._queues[entry.queue or ""] += 1
        if self._total > self._offset and len(self._entries) != self._limit:
            self._entries.append(entry)

    def result(self, freshness: Freshness) -> Listing:
        return Listing(self._total, dict(self._queues), self._entries, *freshness)


class Grouper:
    """A grouper counts entries by error type and handler."""

    _NAMES = 20

    def __init__(self) -> None:
        self._groups: dict[tuple[str | None, str | None], Group] = {}

    def add(self, entry: Entry) -> None:
        key = (entry.error_type or None, entry.handler or None)
        if (group := self._groups.get(key)) is None:
            group = self._groups[key] = Group(*key, entry.reason)
        group.count += 1
        group.parked_again += bool(entry.former_names)
        group.reason = entry.reason
        if time := entry.failed_at:  # Workers do not park in the order of their clocks.
            group.first_failed_at = min(group.first_failed_at or time, time)
            group.last_failed_at = max(group.last_failed_at or time, time)
        for names, name in ((group.queues, entry.queue), (group.types, entry.type)):
            if name and name not in names and len(names) < self._NAMES:
                names.append(name)

    def result(self, freshness: Freshness) -> Groups:
        groups = sorted(self._groups.values(), key=lambda group: -group.count)
        return Groups(sum(group.count for group in groups), groups, *freshness)
