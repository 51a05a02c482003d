"""Weighing what the poison queue, the notes, the histories and the timeout store say of a message."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from typing import Any, Final, NamedTuple

from servicebus.engine.outbox import STRANDED_AFTER_MS
from servicebus.errors import StoredFormatError
from servicebus.formats.notices import NOTICE
from servicebus.formats.timers import read_payload
from servicebus.messages import headers as h
from servicebus.messages.identity import SagaAddress, mark_of
from servicebus.operations import fates
from servicebus.operations.deliveries import Delivery, SagaRef
from servicebus.operations.fates import FateState, MessageFate, utc
from servicebus.operations.history import SentEffect, Transition
from servicebus.operations.parked import Poisoned, PoisonPage
from servicebus.operations.parties import Arrival, Parties, Party
from servicebus.ports.clock import from_millis
from servicebus.ports.store import TimeoutRecord

STRANDED: Final = timedelta(milliseconds=STRANDED_AFTER_MS)
_FRESH: Final = timedelta(seconds=2)


class _Answer(NamedTuple):
    endpoint: str
    handler: str | None
    type: str


class Evidence:
    def __init__(
        self,
        parties: Parties,
        now: datetime,
        notes: Mapping[str, Sequence[Delivery]],
        page: PoisonPage | None,
        rows: Mapping[str, TimeoutRecord | None],
    ) -> None:
        self.now = now
        self.notes = notes
        self.rows = rows
        self.focus = parties.focus
        self._parties = parties
        self._all_parked = bool(
            page and not (page.stale or page.unindexed) and page.total <= len(page.entries)
        )
        self._entries: dict[str | None, list[Poisoned]] = {}
        for entry in page.entries if page else ():
            self._entries.setdefault(entry.message_id, []).append(entry)
        self._answers: dict[str, list[_Answer]] = {}
        self._traced: set[str] = set()
        for party in dict.fromkeys(party for party, _ in parties.instances()):
            for transition in party.entries:
                self._note_answer(party, transition)

    def note_failing(self, it: MessageFate) -> None:
        """A reply that fails still shows that its request was answered."""
        if cause := self._parties.cause_of(self.focus, it.message_id, it.type, None):
            answer = _Answer(cause.endpoint, cause.handler, f"{it.type}, which has not been applied")
            self._answers.setdefault(cause.message_id, []).append(answer)

    def is_outdated(self, note: Delivery) -> bool:
        """Say whether the poison queue or a saga knows better than this note."""
        id = note.message_id
        later = [(it.queue, it.handler) for it in self._entries.get(id, ())]
        later += [(it.endpoint, it.handler) for it in self._answers.get(id, ())]
        if any(
            at == note.endpoint and (None in (by, note.handler) or by == note.handler) for at, by in later
        ):
            return True
        takers = [it.party for it in self._parties.arrivals.get(id, ())]
        takers += [self.focus] if mark_of(id, note.type) in self.focus.kept.marks else []
        return any(
            note.saga.saga == it.saga if note.saga else (note.endpoint, note.handler) == (it.endpoint, None)
            for it in takers
        )

    def noted(self, note: Delivery) -> MessageFate:
        return fates.noted(note, left_poison_queue=self._all_parked and self.now - note.at > _FRESH)

    def fates_of(self, effect: SentEffect) -> list[MessageFate]:
        found = [fates.parked(it) for it in self._entries.get(effect.id, ())]
        notes = self.notes.get(effect.id, ())
        # A send is in one queue at a time, although it moves if its endpoint is retired.
        notes = [it for it in notes if effect.to is None or it.endpoint == notes[0].endpoint]
        found += (self.noted(it) for it in notes if not self.is_outdated(it))
        answers = {(it.endpoint, it.handler): it.type for it in self._answers.get(effect.id, ())}
        for arrival in self._parties.arrivals.get(effect.id, ()):
            handler = None if arrival.entry is None else arrival.entry.handler
            found.append(_reached(effect, arrival, answers.pop((arrival.party.endpoint, handler), None)))
        for (endpoint, _), type in answers.items():
            found.append(
                _fate(effect, "answered", f"It was answered by {endpoint} with {type}.", endpoint=endpoint)
            )
        return found or [self._without_news(effect)]

    def of_row(self, row: TimeoutRecord) -> tuple[FateState, str]:
        due = utc(row.due_at)
        with suppress(StoredFormatError):
            if failure := read_payload(row.payload).headers.get("CommandFailure"):
                tense = "is" if row.due_at > self.now else "was due"
                return (
                    "retrying",
                    f"It was not taken by its sink ({failure}), and its next try {tense} at {due}.",
                )
        if row.due_at > self.now:
            return "scheduled", f"It is due at {due}."
        taken = (
            "has been taken by a worker that has not finished it"
            if row.claims
            else "has not been taken by any worker"
        )
        return "due", f"It was due at {due}, and {taken}."

    def _without_news(self, effect: SentEffect) -> MessageFate:
        sender, entry = self._parties.senders.get(effect.id) or (self.focus, None)
        at = entry and entry.at
        if (row := self.rows.get(effect.id)) is not None:
            return _fate(effect, *self.of_row(row), at=at)
        later = sender.entries[sender.entries.index(entry) + 1 :] if entry and effect.to else []
        heard = next((it for it in later if self._may_answer(it, effect)), None)
        if heard is not None:
            text = f"It may have been answered, since {heard.message_type} has come from {effect.to}."
            return _fate(effect, "unknown", text, at=heard.at)
        if saved := next(
            (from_millis(it.created_at) for it in sender.kept.effects if it.id == effect.id), None
        ):
            if self.now - saved > STRANDED:
                text = f"It was saved at {utc(saved)}, and is not known to have been sent."
            else:
                text = "It has just been saved, and may have been sent already."
            return _fate(effect, "saved", text, at=saved)
        if effect.due_at is not None and effect.due_at > self.now:
            return _fate(effect, "scheduled", f"It is due at {utc(effect.due_at)}.", at=at)
        if effect.kind != "message" and effect.id not in self.rows:
            return _fate(effect, "unknown", "It is due, and may or may not have left the store.", at=at)
        if effect.kind == "command":
            return _fate(effect, "sent", "It has left the store, with no news since.", endpoint=None, at=at)
        return _fate(
            effect, "sent", f"It was {'sent' if effect.to else 'published'}, with no news since.", at=at
        )

    def _may_answer(self, entry: Transition, effect: SentEffect) -> bool:
        """Say whether this reply came from where the message went, and cannot be traced to any request."""
        is_reply = h.RESPONSE_ID in entry.headers and entry.headers.get(h.SOURCE) == effect.to
        return is_reply and entry.message_id not in self._traced and not entry.message_type.startswith(NOTICE)

    def _note_answer(self, party: Party, entry: Transition) -> None:
        parties, type, source = self._parties, entry.message_type, entry.headers.get(h.SOURCE)
        if sender := parties.senders.get(entry.message_id):
            other, cause = sender
            if other is party or parties.senders.get(cause.message_id, (None,))[0] is not party:
                return
            request, answer = cause.message_id, _Answer(other.endpoint, cause.handler, type)
        elif found := parties.cause_of(party, entry.message_id, type, source):
            request, answer = found.message_id, _Answer(found.endpoint, found.handler, type)
        elif source and (only := _only_request(party, entry, source)):
            request, answer = only, _Answer(source, None, type)
        else:
            return
        self._traced.add(entry.message_id)
        self._answers.setdefault(request, []).append(answer)


def _only_request(party: Party, reply: Transition, source: str) -> str | None:
    """A reply names its saga and not its request, so it tells which only if there was just one."""
    if SagaAddress.parse(reply.headers.get(h.RESPONSE_ID)) is None or reply.message_type.startswith(NOTICE):
        return None
    before = [it for it in party.entries if it.generation == reply.generation and it.version < reply.version]
    if len(before) < reply.version - 1 or any(it.trimmed for it in before):
        return None
    sent = [effect for it in before for effect in it.effects if effect.kind == "message"]
    asked = [it.id for it in sent if it.to in (None, source)]
    return asked[0] if len(asked) == 1 else None


def _reached(effect: SentEffect, arrival: Arrival, answer: str | None) -> MessageFate:
    party, entry = arrival
    return _fate(
        effect,
        "answered" if answer else "handled",
        f"It reached {party.saga} {party.key}" + (f", which answered with {answer}." if answer else "."),
        endpoint=party.endpoint,
        reached=SagaRef(party.saga, party.key),
        at=entry and entry.at,
    )


def _fate(effect: SentEffect, state: FateState, text: str, **more: Any) -> MessageFate:
    fields: dict[str, Any] = {"endpoint": effect.to} | more
    return MessageFate(message_id=effect.id, type=effect.type, state=state, text=text, **fields)
