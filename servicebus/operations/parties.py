"""Which sagas exchanged messages with one saga, and which message led to which.

Keys are only candidates. A tie counts once both histories, or a saga's marks, have the same message id.
"""

from collections import defaultdict
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any, Final, NamedTuple

import msgspec

from servicebus.bus import view_of
from servicebus.engine.definition import Step
from servicebus.errors import InvalidMessageError, ServiceBusError, StoredFormatError
from servicebus.formats.record import Bookkeeping, side_type
from servicebus.messages import headers as h
from servicebus.messages.envelope import Envelope
from servicebus.messages.identity import SagaAddress, effect_id, key_text, mark_of
from servicebus.operations.connections import Connections
from servicebus.operations.definitions import RegisteredSaga
from servicebus.operations.history import SentEffect, Transition, load, timeline_of
from servicebus.pipeline.incoming import Incoming
from servicebus.ports.store import IHousekeeping, ISagaStore, SagaKey

MESSAGE_KINDS: Final = ("message", "delayed", "command")
ENTRIES: Final = 50
_MOST_READS: Final = 100
_MOST_PARTIES: Final = 20
_MESSAGES_OF_A_PARTY: Final = 100
_VALUES_TRIED: Final = 4
_PLACES_TRIED: Final = 4


@dataclass(slots=True, eq=False)
class Party:
    """A saga, and a page of its history, oldest first."""

    saga: str
    key: str
    endpoint: str
    kept: Bookkeeping
    entries: list[Transition]
    internal: bool = False
    """Whether the bus made it, to keep the marks of a handler or a workflow's step."""

    def sent(self) -> Iterator[tuple[Transition, SentEffect]]:
        """Give its messages, newest first."""
        for entry in reversed(self.entries):
            yield from ((entry, it) for it in entry.effects if it.kind in MESSAGE_KINDS)


class Arrival(NamedTuple):
    party: Party
    entry: Transition | None
    """It is None if only the saga's marks tell."""


class Cause(NamedTuple):
    """A plain handler made a message while it handled this one."""

    message_id: str
    endpoint: str
    handler: str


async def read_party(
    store: ISagaStore, saga: str, key: str, endpoint: str, before: str | None = None
) -> Party | None:
    fields, kept = await load(store, saga, key)
    if kept is None:
        return None
    party = Party(saga, key, endpoint, kept, [])
    with suppress(StoredFormatError):  # The history's own page says so.
        party.entries = (await timeline_of(store, saga, key, fields, kept, ENTRIES, before)).entries[::-1]
    return party


class Parties:
    def __init__(self, connections: Connections, focus: Party) -> None:
        self.focus = focus
        self.senders: dict[str, tuple[Party, Transition]] = {}
        self.arrivals: defaultdict[str, list[Arrival]] = defaultdict(list)
        self.complete = True
        """Whether every candidate was read."""
        self._connections = connections
        self._catalog = list(connections.catalog)
        self._read: dict[SagaKey, Party | None] = {SagaKey(focus.saga, focus.key): focus}
        self._handlers = [
            (bus.name, it.function.name, it.codec.name)
            for bus in connections.buses
            for it in view_of(bus).registry.handlers
        ]
        self._causes: dict[str, Cause | None] = {}
        self._add(focus)

    async def explore(self, likely: Iterable[SagaKey]) -> None:
        """Follow the messages outwards from the focus, within a bound on the reads."""
        for data_type, key in islice(likely, _MOST_PARTIES):
            if saga := next((it for it in self._catalog if it.data_type == data_type), None):
                await self._party(saga, key)
        reached = [self.focus]
        for party in reached:
            for entry, effect in islice(party.sent(), _MESSAGES_OF_A_PARTY):
                await self._find_receivers(party, entry, effect)
            for entry in reversed(party.entries):
                await self._find_sender(party, entry)
            new = [it for it in dict.fromkeys(it for _, it in self.neighbours(party)) if it not in reached]
            self.complete &= len(reached) + len(new) <= _MOST_PARTIES
            reached += new[: _MOST_PARTIES - len(reached)]

    def neighbours(self, party: Party) -> Iterator[tuple[bool, Party]]:
        """Give True with each saga that took a message of this one, and False with each that sent it one."""
        for _, effect in party.sent():
            yield from ((True, it.party) for it in self.arrivals.get(effect.id, ()) if it.party is not party)
        for entry in party.entries:
            if (sender := self.senders.get(entry.message_id)) and sender[0] is not party:
                yield False, sender[0]

    def instances(self) -> list[tuple[Party, int]]:
        """Give each saga that the focus has to do with, and its generation. A reused key has several."""
        found = [(self.focus, self.focus.kept.generation)]
        for party, generation in found:
            for entry in (it for it in party.entries if it.generation == generation):
                ends = [it for effect in entry.effects for it in self.arrivals.get(effect.id, ())]
                for other, at in filter(None, (*ends, self.senders.get(entry.message_id))):
                    instance = other, at.generation if at else other.kept.generation
                    if other is not self.focus and instance not in found:
                        found.append(instance)
        return found

    def cause_of(self, party: Party, id: str, type: str, source: str | None) -> Cause | None:
        """A handler's message has an id that is made from the id of the message that it was handling."""
        if id not in self._causes:
            handlers = [it for it in self._handlers if source in (None, it[0])]
            found = (
                Cause(effect.id, endpoint, name)
                for _, effect in islice(party.sent(), _MESSAGES_OF_A_PARTY if handlers else 0)
                for endpoint, name, takes in handlers
                if takes == effect.type and effect.to in (None, endpoint)
                for place in range(_PLACES_TRIED)
                if effect_id(endpoint, name, effect.id, takes, type, place) == id
            )
            self._causes[id] = next(found, None)
        return self._causes[id]

    def _add(self, party: Party) -> None:
        for entry in party.entries:
            self.senders |= {it.id: (party, entry) for it in entry.effects}
            if not any(it.party is party for it in self.arrivals[entry.message_id]):
                self.arrivals[entry.message_id].append(Arrival(party, entry))

    async def _party(self, saga: RegisteredSaga, key: str) -> Party | None:
        if (name := SagaKey(saga.data_type, key)) not in self._read:
            if len(self._read) > _MOST_READS:
                self.complete = False
                return None
            self._read[name] = None
            # It may not be there, and another store's outage must not hide the focus.
            with suppress(ServiceBusError):
                async with self._connections.opened(saga.store) as store:
                    if party := await read_party(store, *name, saga.bus.name):
                        self._read[name], party.internal = party, saga.style.internal
                        self._add(party)
        return self._read[name]

    async def _find_receivers(self, sender: Party, entry: Transition, effect: SentEffect) -> None:
        for saga in (it for it in self._catalog if effect.to in (None, it.bus.name)):
            step = next((it for it in saga.definition.steps if it.codec.name == effect.type), None)
            if step is None or (effect.to and self.arrivals.get(effect.id)):
                continue
            async for key in self._keys_for(saga, step, sender, entry, effect):
                party = await self._party(saga, key)
                if any(it.party.saga == saga.data_type for it in self.arrivals.get(effect.id, ())):
                    break
                if party and await self._has_mark(saga, party, mark_of(effect.id, effect.type)):
                    self.arrivals[effect.id].append(Arrival(party, None))
                    break

    async def _keys_for(
        self, saga: RegisteredSaga, step: Step, sender: Party, entry: Transition, effect: SentEffect
    ) -> AsyncIterator[str]:
        asker = SagaAddress.parse(entry.headers.get(h.REQUEST_ID))
        if asker and asker.data_type == saga.data_type:
            yield asker.key
        if (key := _key_in(step, effect.body)) is None:
            # The key may have been in a header, which the history does not keep.
            for key in (sender.key, *_values_in(effect.body)):
                yield key
        elif step.linked_by is None:
            yield key
        elif linked := await self._linked(saga, step.linked_by, key):
            yield linked

    async def _find_sender(self, party: Party, entry: Transition) -> None:
        asker = SagaAddress.parse(entry.headers.get(h.REQUEST_ID))
        source = entry.headers.get(h.SOURCE)
        if entry.message_id in self.senders or self.cause_of(
            party, entry.message_id, entry.message_type, source
        ):
            return
        sagas = [it for it in self._catalog if it.bus.name == source]
        if asker and asker[1:] != (party.saga, party.key):
            candidates = [(it, asker.key) for it in sagas if it.data_type == asker.data_type]
        else:
            candidates = [(it, key) for key in (party.key, *_values_in(entry.body)) for it in sagas]
        for saga, key in candidates:
            if entry.message_id not in self.senders:
                await self._party(saga, key)

    async def _has_mark(self, saga: RegisteredSaga, party: Party, mark: str) -> bool:
        if mark in party.kept.marks:
            return True
        with suppress(ServiceBusError):
            async with self._connections.opened(saga.store) as store:
                if party.kept.spilled and isinstance(store, IHousekeeping):
                    return bool(await store.find_marks(party.kept.id, [mark]))
        return False

    async def _linked(self, saga: RegisteredSaga, name: str, value: str) -> str | None:
        with suppress(ServiceBusError):
            async with self._connections.opened(saga.store) as store:
                found = await store.find_by_correlation_id(
                    side_type("link", f"{saga.data_type}:{name}"), value
                )
                return None if found is None else str(found.data["key"])
        return None


def _key_in(step: Step, body: str | None) -> str | None:
    # The function that finds a key may be the user's, and may raise anything.
    with suppress(Exception):
        if step.key_of is not None and body is not None:
            return step.key_of(Incoming(Envelope(body.encode(), {}), "", step.codec))
    return None


def _values_in(body: str | None) -> list[str]:
    """Give the first values of a body that could be a saga's key."""
    keys = []
    with suppress(msgspec.DecodeError, RecursionError):
        for value in msgspec.json.decode(body or "{}", type=dict[str, Any]).values():
            with suppress(InvalidMessageError):
                keys.append(key_text(value, "A key"))
    return keys[:_VALUES_TRIED]
