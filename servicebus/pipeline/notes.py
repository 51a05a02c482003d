"""A worker's notes on the messages that leave the usual path, from which tools learn what became of them.

A note waits in memory until a background job writes it, so no message waits or fails for its sake, and it
may be lost. The message's next copy gets the header `DeliveryNoted`, and only such a one has its end noted.
"""

import asyncio
from contextlib import suppress
from datetime import timedelta
from itertools import islice
from typing import Any, Final

from servicebus.drivers.urls import redact
from servicebus.errors import InvalidMessageError, Postpone
from servicebus.formats.deliveries import Note, NotedSaga, State, digest
from servicebus.messages import headers as h
from servicebus.messages.envelope import Envelope
from servicebus.messages.identity import SagaAddress
from servicebus.pipeline.drops import Drop, drops_heard
from servicebus.pipeline.incoming import Handled, Proceed, Received
from servicebus.pipeline.lines import PutOff
from servicebus.pipeline.matching import handled_by
from servicebus.pipeline.note_store import NoteUpdate
from servicebus.pipeline.poison import Failure, PoisonedMessage, reason_of
from servicebus.pipeline.retry import Retry
from servicebus.pipeline.waiting import MustWait
from servicebus.ports.clock import IClock, to_millis

_MOST_UNWRITTEN: Final = 20_000
_NEWS_OF_ONE_MESSAGE: Final = 16
_TEXT: Final = 500
_HOLD: Final = "hold:"
# Of a large backlog only some are noted: this many at once, and then one in each of these intervals.
_HOLDS_AT_ONCE: Final = 500
_HOLD_INTERVAL_MS: Final = 100


class PendingNotes:
    def __init__(self, endpoint: str, clock: IClock) -> None:
        self.kept = False
        """Whether a worker writes them. An endpoint that has no shared store keeps none."""
        self.unwritten: dict[str, list[NoteUpdate]] = {}
        self.added = asyncio.Event()
        self._endpoint = endpoint
        self._clock = clock
        self._holds_until = 0

    def retrying(self, copy: Envelope, failure: Failure, retry: Retry) -> Envelope:
        """Give the copy that is to come again."""
        error = failure.error
        if not self.kept or h.CONFLICT_COUNT in retry.counts:
            return copy
        if isinstance(error, PutOff):
            # A stop puts messages off with no delay, and the next worker takes them at once.
            return self._held(copy, failure, "It waits behind other work.") if retry.delay else copy
        postponed = isinstance(error, Postpone)
        note = self._note(
            "postponed" if postponed else "retrying",
            copy,
            failure,
            error_type=None if postponed else type(error).__name__,
            reason=reason_of(error),
            next_try=to_millis(self._clock.now()) + retry.delay // timedelta(milliseconds=1),
        )
        return self._marked(copy, note, "true")

    def waiting(self, copy: Envelope, failure: Failure, wait: MustWait) -> Envelope:
        """Give the copy that is to go on a waiting list."""
        cause = "" if wait.where.kind == "limit" else "end of the pause of the "
        return self._held(copy, failure, f"It waits for the {cause}{wait.where.describe()}.")

    def parked(self, copy: Envelope, failure: Failure, *, unsent: bool) -> None:
        if self.kept:
            entry = PoisonedMessage(copy)
            details = {"error_type": entry.error_type, "reason": entry.reason, "attempt": entry.attempts}
            note = self._note("parked", copy, failure, endpoint=entry.queue, unsent=unsent, **details)
            self._add(copy, NoteUpdate(note, others_than(copy)))

    async def note_end(self, proceed: Proceed, message: Received) -> Handled:
        """This step is for the messages that have a note."""
        envelope, drops = message.envelope, list[Drop]()
        drops_heard.set(drops)
        handled = await proceed(message)
        failed = [it.failure.handler for it in handled.failed]
        if self.kept and None not in failed:
            state: State = "dropped" if drops else "handled"
            reason = f"It was skipped, because {drops[0].value[1]}." if drops else None
            note = self._note(state, envelope, None, reason=reason, attempt=envelope.count(h.RETRY_COUNT) + 1)
            was_held = (envelope.text(h.NOTED) or "").startswith(_HOLD)
            if was_held and all(it.note.state == "held" for it in self.unwritten.get(message.id, ())):
                self.unwritten.pop(message.id, None)
            self._add(envelope, NoteUpdate(note, [*others_than(envelope), *failed], was_held or bool(failed)))
        return handled

    def take(self, most: int) -> dict[str, list[NoteUpdate]]:
        return {id: self.unwritten.pop(id) for id in list(islice(self.unwritten, most))}

    def put_back(self, taken: dict[str, list[NoteUpdate]]) -> None:
        for id, news in taken.items():
            self._keep(id, news + self.unwritten.get(id, []))

    def _held(self, copy: Envelope, failure: Failure, reason: str) -> Envelope:
        mark, now = _HOLD + digest(reason)[:8], to_millis(self._clock.now())
        if not self.kept or copy.headers.get(h.NOTED) == mark:
            return copy
        if self._holds_until > now + _HOLDS_AT_ONCE * _HOLD_INTERVAL_MS:
            return copy
        self._holds_until = max(self._holds_until, now) + _HOLD_INTERVAL_MS
        return self._marked(copy, self._note("held", copy, failure, reason=reason), mark)

    def _marked(self, copy: Envelope, note: Note, mark: str) -> Envelope:
        self._add(copy, NoteUpdate(note, others_than(copy)))
        return copy.with_headers({h.NOTED: mark})

    def _add(self, envelope: Envelope, news: NoteUpdate) -> None:
        id = envelope.message_id
        if id and (id in self.unwritten or len(self.unwritten) < _MOST_UNWRITTEN):
            self._keep(id, [*self.unwritten.get(id, ()), news])
            self.added.set()

    def _keep(self, id: str, news: list[NoteUpdate]) -> None:
        """While the store is down, a message must not cost more memory with each attempt."""
        *earlier, latest = news[-_NEWS_OF_ONE_MESSAGE:]
        self.unwritten[id] = [*(it for it in earlier if not latest.outdates(it)), latest]

    def _note(self, state: State, envelope: Envelope, failure: Failure | None, **details: Any) -> Note:
        unsent = h.UNDELIVERED in envelope.headers
        endpoint = (unsent and envelope.text(h.DESTINATION)) or self._endpoint
        known = {"endpoint": endpoint, "unsent": unsent, "attempt": envelope.count(h.RETRY_COUNT)}
        if failure is not None:
            known["handler"] = failure.handler
            if failure.saga_type and failure.saga_key and addressee(envelope) is None:
                known["saga"] = NotedSaga(failure.saga_type, failure.saga_key)
        return note_on(envelope, state, to_millis(self._clock.now()), **known | details)


def note_on(envelope: Envelope, state: State, at: int, **details: Any) -> Note:
    """Make a note from what the headers say, and the details."""
    saga, sender = addressee(envelope), _saga_at(envelope.text(h.REQUEST_ID))
    is_timeout = h.SAGA_TIMEOUT in envelope.headers
    fields: dict[str, Any] = {
        "type": envelope.type_name or "",
        "saga": saga,
        # Other clients copy a request's headers to their reply.
        "sender": None if sender == saga else sender,
        "timer": (envelope.text(h.TICK_OF) or envelope.message_id) if is_timeout else None,
    } | details
    texts: dict[str, Any] = {name: _short(it) for name, it in fields.items() if isinstance(it, str)}
    return Note(state=state, at=at, **fields | texts)


def addressee(envelope: Envelope) -> NotedSaga | None:
    return _saga_at(envelope.text(h.SAGA_TIMEOUT) or envelope.text(h.RESPONSE_ID))


def others_than(copy: Envelope) -> list[str]:
    """Give the handlers that this copy is not for."""
    with suppress(InvalidMessageError):
        return list(handled_by(copy))
    return []


def _saga_at(text: str | None) -> NotedSaga | None:
    address = SagaAddress.parse(text)
    return address and NotedSaga(address.data_type, address.key, address.instance)


def _short(text: str) -> str:
    return redact(text[: 4 * _TEXT])[:_TEXT].encode(errors="backslashreplace").decode()
