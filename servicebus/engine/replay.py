"""Running a recorded history through today's definition. Nothing is saved or sent."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, Literal

import msgspec

from servicebus.engine.definition import SagaState, Step, Transition
from servicebus.engine.draft import drop_dead_timeouts, stages_of
from servicebus.engine.history import HistoryEntry
from servicebus.engine.pages import Pages
from servicebus.engine.storage import Storage
from servicebus.errors import StoredFormatError, TerminalError, UsageError
from servicebus.formats.history import Effect
from servicebus.formats.journal import Stage
from servicebus.formats.links import link_of
from servicebus.formats.live_timeouts import LiveTimeouts
from servicebus.formats.record import Fields
from servicebus.messages import headers as h
from servicebus.messages.codec import MessageCodec, message_codec
from servicebus.messages.envelope import Envelope
from servicebus.messages.identity import SagaAddress
from servicebus.messages.lineage import descendants
from servicebus.messages.names import type_name
from servicebus.messages.outgoing import Outgoing
from servicebus.pipeline.incoming import Incoming
from servicebus.pipeline.poison import reason_of
from servicebus.pipeline.runtime import Runtime


@dataclass(frozen=True, slots=True)
class Difference:
    """Where today's definition first departs from what was recorded."""

    entry: HistoryEntry
    what: Literal["handler", "error", "status", "state", "effects"]
    recorded: object
    replayed: object

    def __str__(self) -> str:
        return (
            f"At version {self.entry.version} ({self.entry.message_type}), the {self.what} was "
            f"{self.recorded!r} and is now {self.replayed!r}."
        )


async def replay(storage: Storage, history: Sequence[HistoryEntry], runtime: Runtime) -> Difference | None:
    """Replay the history's last instance, and give the first difference."""
    entries = _whole_instance(history)
    first = entries[0]
    address = SagaAddress(first.instance, storage.data_type, first.key)
    state = SagaState(address, {}, None, False, LiveTimeouts(), first.at, key_reused=first._stored.key_reused)
    state.pages = Pages(storage.store, storage.data_type, first.key)
    for recorded in _by_input(entries):
        entry = recorded[0]
        if (found := _step_for(storage, entry)) is None:
            return Difference(entry, "handler", entry.handler, None)
        step, reader = found
        if step.transactional:
            raise UsageError(
                f"{step.name} writes in the store's transaction, so it cannot run without saving. "
                "Replay the entries before its first, or test it on a Harness with transaction=."
            )
        if not _would_run(step, state):
            return Difference(entry, "handler", entry.handler, None)
        state.now = entry.at
        state.timeouts.cancel(entry.message_id)
        try:
            transition = await step.decide(_incoming(entry, step, reader), state, runtime)
        except Exception as error:
            return Difference(entry, "error", entry.error, f"{type(error).__name__}: {reason_of(error)}")
        if transition is None:
            return Difference(entry, "handler", entry.handler, None)
        drop_dead_timeouts(transition)
        for old, new in zip_longest(recorded, stages_of(transition, step)):
            if old is None or new is None:
                return Difference(old or recorded[-1], "handler", old and old.handler, new and new.handler)
            if (difference := _compare(storage, old, new)) is not None:
                return difference
        state = _after(state, transition)
    return None


def _whole_instance(history: Sequence[HistoryEntry]) -> list[HistoryEntry]:
    entries = [entry for entry in history if entry.instance == history[-1].instance]
    versions = [entry.version for entry in entries]
    if not entries or not entries[0]._stored.starts or versions != list(range(1, len(entries) + 1)):
        raise UsageError(
            "This history lacks some of its saga's transitions, so it cannot be replayed. "
            "Pass all of it, oldest first, from a saga that has had history on since it began."
        )
    if any(entry.body is None or entry.after is None for entry in entries):
        raise UsageError(
            "A message or a change of state in this history was too large to keep, so it cannot be replayed. "
            "Replay another saga's."
        )
    return entries


def _by_input(entries: Sequence[HistoryEntry]) -> Iterator[Sequence[HistoryEntry]]:
    starts = [index for index, entry in enumerate(entries) if not entry._stored.follows]
    return (entries[start:end] for start, end in zip(starts, [*starts[1:], None], strict=True))


def _step_for(storage: Storage, entry: HistoryEntry) -> tuple[Step, MessageCodec[Any]] | None:
    definition = storage.definition
    if (call := definition.calls.get(entry.handler)) is not None:
        return call, call.codec
    for step in sorted(definition.steps, key=lambda step: step.name != entry.handler):
        for cls in (step.codec.hint, *descendants(step.codec.type)):
            if type_name(cls) == entry.message_type:
                return step, message_codec(cls)
    return None


def _would_run(step: Step, state: SagaState) -> bool:
    if state.status is None:
        return step.when_missing == "start"
    if step.kind == "timeout":
        # By type, since the ids differ if the saga or its endpoint has been renamed.
        return any(timeout.type == step.codec.name for timeout in state.timeouts)
    return not state.closed or step.when_closed == "apply"


def _incoming(entry: HistoryEntry, step: Step, reader: MessageCodec[Any]) -> Incoming:
    headers = {**entry.headers, h.MESSAGE_ID: entry.message_id, h.TYPE_NAME: entry.message_type}
    if entry.attempt > 1:
        headers[h.RETRY_COUNT] = str(entry.attempt - 1)
    return Incoming(
        Envelope((entry.body or "").encode(), headers), entry.message_id, step.codec, None, reader
    )


def _compare(storage: Storage, entry: HistoryEntry, stage: Stage) -> Difference | None:
    if entry.error != stage.error:
        return Difference(entry, "error", entry.error, stage.error)
    if entry.status != stage.status:
        return Difference(entry, "status", entry.status, stage.status)
    fields: Fields = storage.upgraded(entry.key, entry.after or {}, entry._stored.state_version)
    # As typed data too, so that a new field with a default is no difference.
    if fields != stage.fields:
        old, new = _typed(storage, fields, entry.key), _typed(storage, stage.fields, entry.key)
        if old != new:
            return Difference(entry, "state", old, new)
    # The engine adds an unlink when a key is reused.
    recorded = [effect for effect in entry.effects if effect.kind != "unlink"]
    replayed = stage.effects[: len(recorded)] if entry.trimmed else stage.effects
    for was, now in zip_longest(recorded, replayed):
        if _gist(was, entry.trimmed) != _gist(now, entry.trimmed):
            return Difference(entry, "effects", was, now and Effect.of(now))
    return None


def _gist(effect: Effect | Outgoing | None, trimmed: bool) -> object:
    if effect is None:
        return None
    body = None if trimmed else msgspec.json.decode(effect.body or "{}")
    return effect.kind, effect.type, effect.to, effect.due_at, body


def _typed(storage: Storage, fields: Fields, key: str) -> object:
    try:
        return storage.definition.read(fields, key)
    except (TerminalError, StoredFormatError):
        return fields


def _after(state: SagaState, transition: Transition) -> SagaState:
    links = [link_of(effect) for effect in transition.effects if effect.kind == "link"]
    return SagaState(
        state.address,
        transition.fields,
        transition.status,
        transition.closed,
        transition.timeouts,
        state.now,
        [*state.links, *((link.name, link.value) for link in links)],
        state.revision + max(len(transition.stages), 1),
        state.notes if transition.notes is None else transition.notes,
        pages=state.pages,
    )
