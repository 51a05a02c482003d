"""What came of sending parked messages back. The poison queue says what is parked, and notes say the rest."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Final, Literal, TypeAlias, get_args

import msgspec

from servicebus.drivers.urls import redact
from servicebus.errors import ServiceBusError
from servicebus.formats.retries import KEPT_MILLISECONDS, RETRIES, Place, SentBack, StoredRetry
from servicebus.operations.connections import Connections
from servicebus.operations.deliveries import Delivery, note_stores, read_deliveries
from servicebus.operations.poison_entries import Entry
from servicebus.operations.views import error_text
from servicebus.pipeline.shared_store import ISharedRows
from servicebus.ports.clock import from_millis, to_millis

_NAMED: Final = 5
_LOOKED_AT: Final = 20
_SHOWN: Final = 5
_PATIENCE_SECONDS: Final = 5.0
_NOTED_WITHIN_SECONDS: Final = 1.0

State: TypeAlias = Literal[
    "parked", "retrying", "held", "postponed", "unknown", "sent_back", "dropped", "discarded", "handled"
]
_WORST_FIRST: Final[tuple[State, ...]] = get_args(State)
_WORDS: Final[dict[State, str]] = {
    "parked": "parked again",
    "retrying": "failing again",
    "held": "held back",
    "unknown": "gone with no news",
    "sent_back": "with no news yet",
    "dropped": "skipped",
}


class RetryOutcome(msgspec.Struct, frozen=True, kw_only=True):
    """What became of a message that was parked. `unknown` has left the queue, and no note says where to."""

    message_id: str | None
    type: str | None
    queue: str | None
    handler: str | None
    state: State
    summary: str
    entry: str | None = None
    """If it is parked, this is its entry now."""
    at: datetime | None = None
    next_try: datetime | None = None


class Retry(msgspec.Struct, frozen=True):
    """`states` counts the first `followed` of the messages that were `sent`. `messages` has the worst few."""

    id: str
    at: datetime
    user: str | None
    sent: int
    followed: int
    types: list[str]
    states: dict[State, int]
    summary: str
    messages: list[RetryOutcome]


class Retries(msgspec.Struct, frozen=True):
    """The latest of the last day, newest first."""

    retries: list[Retry]


async def read_retries(
    connections: Connections,
    parked_with_ids: Callable[[Collection[str]], Awaitable[tuple[Sequence[Entry], bool]]],
    *,
    error_type: str | None = None,
    handler: str | None = None,
    known: Iterable[StoredRetry] = (),
) -> Retries:
    """Give those that took messages of this group. `known` are the caller's own, which no store may have.

    `parked_with_ids` gives entries, and whether the queue may have moved on from them.
    """

    def in_group(it: SentBack) -> bool:
        return error_type in (None, it.error_type or "") and handler in (None, it.place.handler or "")

    stored = await asyncio.gather(*(_stored(connections, it) for it in note_stores(connections)))
    since = to_millis(connections.clock.now()) - KEPT_MILLISECONDS
    by_key = {it.key(): it for some in (*stored, known) for it in some if it.at > since}
    retries = [it for _, it in sorted(by_key.items()) if any(map(in_group, it.messages))][:_SHOWN]
    if not (ids := {it.place.message_id for retry in retries for it in retry.messages}):
        return Retries([])
    notes = await read_deliveries(connections, ids)
    entries, behind = await parked_with_ids(ids)
    parked: dict[str | None, list[Entry]] = {}
    for entry in entries:
        parked.setdefault(entry.message_id, []).append(entry)

    def fate(it: SentBack) -> RetryOutcome:
        id = it.place.message_id
        again = [entry for entry in parked.get(id, ()) if entry.entry != it.entry]
        return fate_of(it.place, again, notes.get(id, ()), behind=behind, type=it.type)

    return Retries([_counted(retry, list(map(fate, retry.messages))) for retry in retries])


def fate_of(
    place: Place, parked: Iterable[Entry], notes: Iterable[Delivery], *, behind: bool, type: str | None = None
) -> RetryOutcome:
    """`parked` and `notes` have the message's id. If the reader of the queue is `behind`, a note may lead."""
    noted = [it for it in notes if place.covers(it.endpoint, it.handler)]
    note = min(
        noted, key=lambda it: (it.handler != place.handler, _WORST_FIRST.index(it.state)), default=None
    )
    if here := [it for it in parked if place.covers(it.queue, it.handler)]:
        entry = next((it for it in here if it.handler == place.handler), here[-1])
        if not (behind and note and _outdates(note, entry)):
            return parked_fate(entry)
    if note is None or (note.state == "parked" and not behind):
        return RetryOutcome(
            message_id=place.message_id,
            type=note.type if note else type,
            queue=place.queue,
            handler=place.handler,
            state="unknown",
            summary="It has left the poison queue, and there is no news of it.",
        )
    return noted_fate(note)


def parked_fate(entry: Entry) -> RetryOutcome:
    how = "It was sent back, and is parked again" if entry.former_names else "It is parked"
    return RetryOutcome(
        message_id=entry.message_id,
        type=entry.type,
        queue=entry.queue,
        handler=entry.handler,
        state="parked",
        summary=f"{how}. {error_text(entry.error_type, redact(entry.reason))}",
        entry=entry.entry,
        at=entry.failure_time(),
    )


def noted_fate(note: Delivery) -> RetryOutcome:
    by, error = f" by {note.actor}" if note.actor else "", error_text(note.error_type, note.reason)
    no_news = " Its next try is past, and there is no news of that." if note.overdue else ""
    summaries = {
        "parked": f"It was parked. {error}",
        "retrying": f"Attempt {note.attempt} failed, and it is being retried.{no_news} {error}",
        "postponed": f"Its handler has postponed it.{no_news}",
        "sent_back": f"It was sent back to {note.endpoint}{by}. No worker has told of it since.",
        "discarded": f"It was discarded{by}.",
        "handled": f"It was handled by {note.endpoint}.",
    }
    return RetryOutcome(
        message_id=note.message_id,
        type=note.type,
        queue=note.endpoint,
        handler=note.handler,
        state=note.state,
        summary=summaries.get(note.state) or note.reason or "",
        at=note.at,
        next_try=note.next_try,
    )


def _outdates(note: Delivery, entry: Entry) -> bool:
    """The note that tells of this very failure is a moment later than it."""
    later = (note.at - (entry.failure_time() or note.at)).total_seconds()
    return later > (_NOTED_WITHIN_SECONDS if note.state == "parked" else 0)


def _counted(retry: StoredRetry, fates: list[RetryOutcome]) -> Retry:
    fates.sort(key=lambda it: _WORST_FIRST.index(it.state))
    states = Counter(it.state for it in fates)
    summary = ", ".join(f"{count:,} {_WORDS.get(state, state)}" for state, count in states.items())
    if len(fates) < retry.sent:
        summary = f"Of the {len(fates):,} that are followed: {summary}"
    types = list(dict.fromkeys(it.type for it in retry.messages if it.type))[:_NAMED]
    return Retry(
        retry.id,
        from_millis(retry.at),
        retry.actor,
        retry.sent,
        len(fates),
        types,
        dict(states),
        f"{summary}.",
        fates[:_NAMED],
    )


async def _stored(connections: Connections, store: ISharedRows) -> list[StoredRetry]:
    # One store's outage must not hide the poison queue, or what the others know.
    with suppress(ServiceBusError, TimeoutError, msgspec.ValidationError):
        async with asyncio.timeout(_PATIENCE_SECONDS), connections.opened(store):
            rows = await store.list_sagas(data_type=RETRIES, limit=_LOOKED_AT)
            return [msgspec.convert(row.data, StoredRetry) for row in rows]
    return []
