"""Following a saga's messages and timers: what became of each, and what keeps the saga waiting."""

import asyncio
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from datetime import datetime
from itertools import islice
from typing import Final

import msgspec
from msgspec.structs import replace

from servicebus.bus import Bus
from servicebus.drivers.urls import redact
from servicebus.errors import SagaNotFoundError, ServiceBusError, StoredFormatError
from servicebus.formats.deliveries import UNSETTLED
from servicebus.operations import fates
from servicebus.operations.connections import Connections
from servicebus.operations.conversation import Conversation, conversation
from servicebus.operations.deliveries import Delivery, SagaRef, keeps_notes, read_deliveries, saga_deliveries
from servicebus.operations.evidence import Evidence
from servicebus.operations.fates import MessageFate
from servicebus.operations.history import SentEffect
from servicebus.operations.parked import Poisoned, PoisonPage, PoisonQueues
from servicebus.operations.parties import ENTRIES, MESSAGE_KINDS, Parties, Party, read_party
from servicebus.operations.poison_entries import Selection
from servicebus.operations.saga_timers import SagaTimer, timeouts_asked, timers_of, with_state
from servicebus.operations.waiting_for import waiting_for
from servicebus.operations.whereabouts import about_queue, timer_rows
from servicebus.operations.workers import stalled_since
from servicebus.ports.clock import from_millis, to_millis
from servicebus.ports.store import ISagaStore, SagaKey

_MOST_SENT: Final = 200
_MOST_SHOWN: Final = 50
_QUEUES_ASKED: Final = 5
_PATIENCE_SECONDS: Final = 3.0
_WITHOUT_NEWS: Final = ("sent", "saved")


class Messages(msgspec.Struct, frozen=True, kw_only=True):
    """How a saga's messages have fared. Each list is bounded."""

    sent: list[MessageFate] = []
    """What went out, newest first. An event has one for each subscriber that there is news of."""
    failing: list[MessageFate] = []
    """Its own messages, and those for it, that are held up and are not among the poisoned."""
    timers: list[SagaTimer] = []
    timeouts: list[MessageFate] = []
    """The timeouts that it asked for, those that are over included."""
    own_entries: list[str] = []
    """The poisoned entries that are for this instance, or from it."""
    earlier_entries: list[str] = []
    """Those from before it began, such as an earlier saga's with its key."""
    conversation: Conversation = Conversation([], [], True)
    stalled_since: datetime | None = None
    """It is set while a live worker names the saga as stalled."""


class Course(msgspec.Struct, frozen=True):
    waiting_for: str | None
    poisoned: PoisonPage | None
    poison_problem: str | None
    messages: Messages
    parties: Parties | None


async def follow(
    connections: Connections,
    parked: PoisonQueues | None,
    store: ISagaStore,
    saga: SagaKey,
    *,
    likely: Iterable[SagaKey] = (),
    before: str | None = None,
    own_words: str | None = None,
    commands: Iterable[Delivery] = (),
) -> Course:
    """`likely` are sagas that it may have to do with. Without `parked`, only notes tell what is parked.

    `commands` are a workflow's, which it knows of even if it keeps no history.
    """
    known = next((it for it in connections.catalog if it.data_type == saga.data_type), None)
    endpoint = saga.data_type.rpartition(".")[0] if known is None else known.bus.name
    focus = None
    async with connections.opened(store):
        with suppress(StoredFormatError):  # The saga's own view says so.
            focus = await read_party(store, *saga, endpoint, before)
        if focus is None:
            page, problem = await _read_parked(parked, saga.correlation_id, ())
            own = [it.entry for it in (page.entries if page else ()) if it.saga == saga.data_type]
            return Course(None, page, problem, Messages(own_entries=own), None)
        parties = Parties(connections, focus)
        try:
            await asyncio.wait_for(parties.explore(likely), _PATIENCE_SECONDS)
        except TimeoutError:
            parties.complete = False
        return await _course(
            connections,
            parked,
            connections.buses[0] if known is None else known.bus,
            store,
            parties,
            own_words,
            commands,
        )


async def _course(
    connections: Connections,
    parked: PoisonQueues | None,
    bus: Bus,
    store: ISagaStore,
    parties: Parties,
    own_words: str | None,
    commands: Iterable[Delivery],
) -> Course:
    focus, now = parties.focus, connections.clock.now()
    own, timers = _sent_by(focus), timers_of(focus, now, _MOST_SHOWN)
    for command in commands:
        id = command.message_id
        own.setdefault(id, SentEffect(id, "message", command.type, command.endpoint, None, None))
    theirs = (it for party, _ in parties.instances() if party is not focus for _, it in party.sent())
    effects = dict(islice(own.items(), _MOST_SENT)) | {it.id: it for it in islice(theirs, _MOST_SENT // 2)}
    due = [it for it in timers if it.due_at <= now]
    stored = [it.id for it in effects.values() if it.kind != "message" and (it.due_at or now) <= now]
    notes, unsettled, (page, problem), rows, stalled = await asyncio.gather(
        read_deliveries(connections, [*effects, *(it.message_id() for it in due)]),
        saga_deliveries(connections, focus.saga, focus.key, limit=_MOST_SHOWN // 2),
        _read_parked(parked, focus.key, own.keys() | effects.keys()),
        timer_rows(connections, bus, focus.saga, store, {*(it.id for it in due), *stored[:_MOST_SHOWN]}),
        stalled_since(connections, bus, SagaKey(focus.saga, focus.key)),
    )
    evidence = Evidence(parties, now, notes, page, rows)
    ours, earlier = _sort_entries(parties, own, page.entries if page else ())
    unsettled = [it for it in unsettled if _is_current(focus, it) and not evidence.is_outdated(it)]
    others = [*map(fates.parked, ours), *map(evidence.noted, unsettled)]
    for_focus = {it.message_id for it in others} - own.keys()
    others = [it for it in others if it.message_id not in own.keys() & effects.keys()]
    requests = {*own, *(it.message_id for it in unsettled if _is(focus, it.sender))}
    requests |= {
        it.message_id or ""
        for it in ours
        if any(r.relation == "sent_by" and r.saga == focus.saga for r in it.sagas)
    }
    incoming = [it for it in others if it.message_id not in requests]
    for it in incoming:
        evidence.note_failing(it)

    known = [fate for it in effects.values() for fate in evidence.fates_of(it)]
    sent = [it for it in known if it.message_id in own]
    present = [it for it in sent if _sent_by_present(parties, it.message_id)]
    queues = await _queues(connections, bus, focus.endpoint, present if focus.kept.closed_at is None else ())
    troubles = [it for it in (*present, *others) if it.state in UNSETTLED]
    timers = [timer for it in timers if (timer := with_state(it, evidence, others))]
    told = {it.entry for it in ours if it.told}
    whole = len(own) <= _MOST_SENT and all(
        it.version == 1 for it in focus.entries[:1] if len(focus.entries) == ENTRIES
    )
    messages = Messages(
        sent=[_with_queue(connections, it, queues) for it in sent],
        failing=[it for it in troubles if it.entry is None][:_MOST_SHOWN],
        timers=timers,
        timeouts=timeouts_asked(focus, timers, _MOST_SENT),
        own_entries=[it.entry for it in ours[:_MOST_SHOWN]],
        earlier_entries=[it.entry for it in earlier[:_MOST_SHOWN]],
        conversation=conversation(parties, known, incoming, for_focus - requests, complete=whole),
        stalled_since=stalled,
    )
    untold = [it for it in troubles if it.entry not in told]
    sentence = waiting_for(focus, present, untold, timers, queues, now, own_words, stalled)
    return Course(sentence, page and _shown(page, focus, [*ours, *earlier]), problem, messages, parties)


def _sent_by(saga: Party) -> dict[str, SentEffect]:
    """The record's effects are all that there is of a saga that keeps no history."""
    sent = {effect.id: effect for _, effect in saga.sent()}
    for it in (it for it in saga.kept.effects if it.kind in MESSAGE_KINDS):
        due_at = None if it.due_at is None else from_millis(it.due_at)
        sent.setdefault(it.id, SentEffect(it.id, it.kind, it.type, it.to, None, due_at))
    return sent


async def _read_parked(
    parked: PoisonQueues | None, key: str, ids: Collection[str]
) -> tuple[PoisonPage | None, str | None]:
    if parked is None:
        return None, "The poison queue was not read."
    with_key = Selection(related_key=key)
    try:
        async with asyncio.timeout(_PATIENCE_SECONDS):
            page = await parked.find(with_key, limit=_MOST_SHOWN)
            by_id = (await parked.with_ids(ids)).entries if ids else []
    except (ServiceBusError, TimeoutError) as error:
        return None, redact(str(error)) or parked.too_slow()
    entries = list({it.entry: it for it in (*page.entries, *by_id)}.values())
    return replace(
        page, entries=entries, total=page.total + sum(not with_key.matches(it) for it in by_id)
    ), None


def _shown(page: PoisonPage, saga: Party, own: Sequence[Poisoned]) -> PoisonPage:
    """Leave out the entries that were read only for the sake of the other sagas."""
    has_key = Selection(related_key=saga.key).matches
    entries = list({it.entry: it for it in (*own, *filter(has_key, page.entries))}.values())
    return replace(page, entries=entries[:_MOST_SHOWN], total=page.total - len(page.entries) + len(entries))


def _is(saga: Party, ref: SagaRef | None) -> bool:
    return ref is not None and (ref.saga, ref.key) == (saga.saga, saga.key)


def _sent_by_present(parties: Parties, id: str) -> bool:
    """Say whether the saga that sent this under the key is the one that has the key now."""
    sender = parties.senders.get(id)
    return sender is None or sender[1].generation == parties.focus.kept.generation


def _is_current(saga: Party, note: Delivery) -> bool:
    if note.timer and all(it.id != note.timer for it in saga.kept.timeouts):
        return False
    if instance := next(it.instance for it in (note.saga, note.sender) if it and _is(saga, it)):
        return instance == saga.kept.instance
    # One that is still under way will reach whichever saga has the key.
    return note.state != "parked" or to_millis(note.at) >= saga.kept.created_at


def _sort_entries(
    parties: Parties, own: Collection[str], entries: Iterable[Poisoned]
) -> tuple[list[Poisoned], list[Poisoned]]:
    """Give the entries of the present instance, and those from before it."""
    focus, ours, earlier = parties.focus, list[Poisoned](), list[Poisoned]()
    for entry in entries:
        related = next((it for it in entry.sagas if (it.saga, it.key) == (focus.saga, focus.key)), None)
        if entry.message_id in own:
            is_earlier = not _sent_by_present(parties, entry.message_id or "")
        elif related is None:
            continue
        elif related.instance is not None:
            is_earlier = related.instance != focus.kept.instance
        else:
            # A message that never reached a saga may just have been early for the key's first.
            reached = related.relation == "failed_in" and entry.error_type != SagaNotFoundError.__name__
            before = (time := entry.failure_time()) is not None and to_millis(time) < focus.kept.created_at
            is_earlier = before and (reached or focus.kept.generation > 1)
        (earlier if is_earlier else ours).append(entry)
    return ours, earlier


async def _queues(
    connections: Connections, bus: Bus, source: str, sent: Iterable[MessageFate]
) -> dict[str, str]:
    since = {it.endpoint: it.at for it in sent if it.state in _WITHOUT_NEWS and it.endpoint and it.at}
    asked = list(since)[:_QUEUES_ASKED]
    clauses = await asyncio.gather(*(about_queue(connections, bus, source, it, since[it]) for it in asked))
    return {name: clause for name, clause in zip(asked, clauses, strict=True) if clause}


def _with_queue(connections: Connections, it: MessageFate, queues: dict[str, str]) -> MessageFate:
    if it.state not in _WITHOUT_NEWS or it.endpoint is None or it.endpoint not in queues:
        return it
    text = f"{it.text} Now {queues[it.endpoint]}."
    if not keeps_notes(connections, it.endpoint):
        shown = any(bus.name == it.endpoint for bus in connections.buses)
        why = "has no store" if shown else "is not among the buses that are read here"
        text += f" Retries may not show, since {it.endpoint} {why}."
    return replace(it, text=text)
