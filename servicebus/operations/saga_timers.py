"""The true state of a saga's timeouts and delayed messages."""

from collections.abc import Sequence
from datetime import datetime
from itertools import islice
from typing import Literal

import msgspec
from msgspec.structs import replace

from servicebus.messages.identity import effect_id
from servicebus.operations.evidence import Evidence
from servicebus.operations.fates import FateState, MessageFate, utc
from servicebus.operations.parties import Party
from servicebus.ports.clock import from_millis, to_millis


class SagaTimer(msgspec.Struct, frozen=True):
    """A timeout that its saga still expects, or a delayed message that has not left."""

    id: str
    kind: Literal["timeout", "delayed"]
    type: str
    name: str | None
    due_at: datetime
    recurs: str | None = None
    state: FateState = "scheduled"
    text: str = ""

    def message_id(self) -> str:
        return effect_id(self.id, to_millis(self.due_at)) if self.recurs else self.id


def timers_of(saga: Party, now: datetime, limit: int) -> list[SagaTimer]:
    """Give the nearest, in the order in which they are due."""
    kept = saga.kept
    timers = [
        SagaTimer(it.id, "timeout", it.type, it.name, from_millis(it.due_at), it.recurs)
        for it in kept.timeouts
    ]
    delayed = {id: SagaTimer(id, "delayed", "message", None, from_millis(at)) for id, at in kept.delayed}
    # The record forgets a delayed message that is due, although it may not have left.
    for _, it in saga.sent():
        if it.kind == "delayed" and it.due_at is not None:
            delayed[it.id] = SagaTimer(it.id, "delayed", it.type, None, it.due_at)
    timers.sort(key=lambda it: it.due_at)
    nearest = sorted(delayed.values(), key=lambda it: abs(it.due_at - now))
    return sorted(timers[:limit] + nearest[:limit], key=lambda it: it.due_at)


def with_state(timer: SagaTimer, evidence: Evidence, failing: Sequence[MessageFate]) -> SagaTimer | None:
    """Give None for a delayed message that has left."""
    due, id = utc(timer.due_at), timer.message_id()
    if timer.due_at > evidence.now:
        return replace(timer, text=f"It is due at {due}.")
    if timer.kind == "timeout":
        news = [it for it in failing if it.message_id == id]
        news += (evidence.noted(it) for it in evidence.notes.get(id, ()) if it.state != "handled")
        if news:
            return replace(timer, state=news[0].state, text=news[0].text)
    if (row := evidence.rows.get(timer.id)) is not None:
        state, text = evidence.of_row(row)
        return replace(timer, state=state, text=text)
    if any(it.id == timer.id for it in evidence.focus.kept.effects):
        return replace(timer, state="saved", text=f"It was due at {due}, and is not known to have been set.")
    if timer.kind == "delayed":
        return None
    left = "has left the store" if timer.id in evidence.rows else "has not been applied"
    return replace(timer, state="unknown", text=f"It was due at {due}, and {left}, with no news since.")


def timeouts_asked(saga: Party, timers: Sequence[SagaTimer], limit: int) -> list[MessageFate]:
    """Say what became of each timeout in the saga's history, newest first."""
    shown, live = {it.id: it for it in timers}, {it.id for it in saga.kept.timeouts}
    applied = {it.message_id for it in saga.entries}
    asked = (it for entry in reversed(saga.entries) for it in entry.effects if it.kind == "timeout")
    found = []
    for it in islice(asked, limit):
        state: FateState
        if it.id in shown:
            state, text = shown[it.id].state, shown[it.id].text
        elif it.id in live:
            continue
        elif it.id in applied:
            state, text = "handled", "It fired, and was applied."
        else:
            state, text = "ended", "It is no longer expected."
        found.append(MessageFate(message_id=it.id, type=it.type, endpoint=it.to, state=state, text=text))
    return found
