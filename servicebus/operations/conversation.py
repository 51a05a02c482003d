"""The messages around one saga, as the lanes and arrows of a sequence diagram."""

from collections.abc import Collection, Iterator, Sequence
from datetime import datetime
from typing import Final, NamedTuple

import msgspec

from servicebus.messages import headers as h
from servicebus.operations.fates import FateState, MessageFate
from servicebus.operations.parties import Parties, Party

_MOST_LANES: Final = 6
_MOST_ARROWS: Final = 60


class Lane(msgspec.Struct, frozen=True):
    """A saga, with its `key`; or several of one type, without; or an endpoint, with no `saga`."""

    name: str
    saga: str | None = None
    key: str | None = None


class Arrow(msgspec.Struct):
    """`source` and `target` are places in `lanes`. Like messages in a row share an arrow."""

    source: int
    target: int
    type: str
    state: FateState
    at: datetime
    count: int
    message_id: str
    """That of the first."""


class Conversation(msgspec.Struct, frozen=True):
    """Oldest first. Unless it is `complete`, only the latest and nearest messages are here."""

    lanes: list[Lane]
    arrows: list[Arrow]
    complete: bool


class _Message(NamedTuple):
    id: str
    source: Party | str
    target: Party | str
    type: str
    state: FateState
    at: datetime
    follows: str | None
    """The id of the message whose handler made it."""


def conversation(
    parties: Parties,
    fates: Sequence[MessageFate],
    failing: Sequence[MessageFate],
    for_focus: Collection[str],
    *,
    complete: bool,
) -> Conversation:
    """`fates` are of the messages that the sagas sent, and `failing` of those that are for the focus.

    `for_focus` has the ids of all that are held up on their way to the focus, whoever sent them.
    """
    by_id: dict[str, list[MessageFate]] = {}
    for fate in fates:
        by_id.setdefault(fate.message_id, []).append(fate)
    instances = parties.instances()
    messages = [it for party, number in instances for it in _messages_of(parties, party, number, by_id)]
    messages = [
        it._replace(target=parties.focus)
        if it.id in for_focus and it.target == parties.focus.endpoint
        else it
        for it in messages
    ]
    for fate in (it for it in failing if it.message_id not in by_id):
        focus, id = parties.focus, fate.message_id
        cause = parties.cause_of(focus, id, fate.type, None)
        source = cause.endpoint if cause else focus if id in parties.senders else "(outside)"
        if fate.at is not None:
            messages.append(
                _Message(id, source, focus, fate.type, fate.state, fate.at, cause and cause.message_id)
            )
    rows: list[tuple[Lane, Lane, _Message, int]] = []
    sagas = {party for party, _ in instances}
    for it in _in_order(messages):
        ends = _lane(it.source, parties.focus, sagas), _lane(it.target, parties.focus, sagas)
        if rows and rows[-1][:2] == ends and (rows[-1][2].type, rows[-1][2].state) == (it.type, it.state):
            rows[-1] = (*rows[-1][:3], rows[-1][3] + 1)
        else:
            rows.append((*ends, it, 1))
    complete = complete and parties.complete and len(rows) <= _MOST_ARROWS
    rows = rows[-_MOST_ARROWS:]
    lanes = list(dict.fromkeys(lane for row in rows for lane in row[:2]))
    if len(lanes) > _MOST_LANES:
        own = _lane(parties.focus, parties.focus, sagas)
        kept = [own, *(it for it in lanes if it != own)][: _MOST_LANES - 1]
        lanes = [*(it for it in lanes if it in kept), Lane("(others)")]
    place = {lane: index for index, lane in enumerate(lanes)}
    last = len(lanes) - 1
    arrows = [
        Arrow(place.get(source, last), place.get(target, last), it.type, it.state, it.at, count, it.id)
        for source, target, it, count in rows
    ]
    return Conversation(lanes, arrows, complete)


def _messages_of(
    parties: Parties, party: Party, generation: int, fates: dict[str, list[MessageFate]]
) -> Iterator[_Message]:
    for entry in party.entries:
        id, sender = entry.message_id, parties.senders.get(entry.message_id)
        if entry.generation != generation or (party, entry) not in parties.arrivals[id]:
            continue
        if sender is None:
            source = entry.headers.get(h.SOURCE)
            cause = parties.cause_of(party, id, entry.message_type, source)
            follows = cause and cause.message_id
            yield _Message(id, source or "(outside)", party, entry.message_type, "handled", entry.at, follows)
        elif any(it.id == id and it.kind != "message" for it in sender[1].effects):
            yield _Message(
                id, sender[0], party, entry.message_type, "handled", entry.at, sender[1].message_id
            )
    for entry, effect in reversed(list(party.sent())):
        if entry.generation != generation:
            continue
        arrivals = parties.arrivals.get(effect.id, [])
        ends: list[tuple[Party | str, FateState]] = [
            (it.party, "handled") for it in arrivals if effect.kind == "message" or it.entry is None
        ]
        ends += [
            (it.endpoint or "(published)", it.state) for it in fates.get(effect.id, ()) if it.reached is None
        ]
        for target, state in ends or ([] if arrivals else [(effect.to or "(published)", "sent")]):
            yield _Message(effect.id, party, target, effect.type, state, entry.at, entry.message_id)


def _in_order(messages: list[_Message]) -> list[_Message]:
    """Machines' clocks differ, so a message is never put before the one that it follows."""
    by_id, places = {it.id: it for it in messages}, dict[str, tuple[datetime, int]]()
    for message in messages:
        chain: dict[str, _Message] = {}
        it: _Message | None = message
        while it is not None and it.id not in places and it.id not in chain:
            chain[it.id], it = it, by_id.get(it.follows or "")
        for link in reversed(chain.values()):
            at, depth = places.get(link.follows or "", (link.at, -1))
            places[link.id] = max(at, link.at), depth + 1
    return sorted(messages, key=lambda it: places[it.id])


def _lane(end: Party | str, focus: Party, sagas: set[Party]) -> Lane:
    if isinstance(end, str):
        return Lane(end)
    if end.internal:
        return Lane(end.endpoint)
    alike = sum(it.saga == end.saga and it is not focus for it in sagas)
    if end is focus or alike <= 1:
        return Lane(f"{end.saga} {end.key}", end.saga, end.key)
    return Lane(f"{end.saga} ({alike} sagas)", end.saga)
