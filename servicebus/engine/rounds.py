"""One round of a lane: load once, decide the waiting messages in order, save once.

No verdict leaves a round before its save is confirmed, since each may rest on the unsaved ones before it.
"""

import asyncio
import contextvars
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal

from structlog.contextvars import bind_contextvars

from servicebus.engine.clocks import clock_is_right
from servicebus.engine.definition import SagaState, Step, Transition
from servicebus.engine.draft import Draft
from servicebus.engine.history import History
from servicebus.engine.links import link_effect, links_of
from servicebus.engine.outbox import STRANDED_AFTER_MS, Outbox
from servicebus.engine.retention import Retention
from servicebus.engine.storage import Storage
from servicebus.errors import ConcurrencyError, SagaNotFoundError, UnavailableError
from servicebus.messages.identity import SagaAddress
from servicebus.messages.outgoing import Outgoing
from servicebus.pipeline.drops import Drop
from servicebus.pipeline.incoming import Incoming
from servicebus.pipeline.runtime import Runtime
from servicebus.ports.clock import to_millis
from servicebus.telemetry import metrics

INLINE_MARKS = 64
# With one more handler's output and the state, this still fits MongoDB's 16 MB document.
_HEAVY_BYTES = 2 * 1024 * 1024
# Earlier messages wait for the shared save, so slow handlers end a round early.
_LONGEST_ROUND_MS = 50

_STATUS = "servicebus.saga.status"

_lane_is_used = contextvars.ContextVar("servicebus_lane_is_used", default=False)


@dataclass(slots=True)
class Verdict:
    effects: Sequence[Outgoing] = ()
    dropped: Drop | None = None
    dead_timeouts: Collection[str] = ()
    delete: bool = False
    duplicate: bool = False
    transition: Transition | None = None
    """If the input was applied."""


@dataclass(slots=True)
class Turn:
    step: Step
    incoming: Incoming
    mark: str
    instance: str | None
    """The only instance that it is meant for."""
    conflicts_left: int
    verdict: asyncio.Future[Verdict | BaseException] = field(default_factory=asyncio.Future)
    ran: bool = False
    """Whether the round under way has run its handler."""
    transition: Transition | None = None
    """What its latest run came to."""
    in_doubt: Transition | None = None
    """The one whose save got no answer."""
    alone: bool = False
    span: Any = None
    """Of its delivery, since a lane's task serves many traces."""


class Rounds:
    def __init__(self, storage: Storage, outbox: Outbox, retention: Retention, runtime: Runtime) -> None:
        self._history = History(storage.store, storage.data_type)
        self._retention = retention
        self._storage = storage
        self._outbox = outbox
        self._runtime = runtime
        self._clean_context = contextvars.copy_context()

    async def play(self, key: str, turns: Sequence[Turn]) -> list[Verdict | Exception]:
        """Verdicts for the first few turns, at least one. If it raises, nothing has been decided."""
        loaded = await self._storage.load(key)
        if loaded and loaded.bookkeeping and loaded.bookkeeping.expired:
            await self._retention.remove(key, loaded.bookkeeping, loaded.token)
            loaded = None
        await clock_is_right(self._runtime.clock)  # If not, it now gives the server's time.
        loaded_at = to_millis(self._runtime.clock.now())
        draft = Draft(loaded, self._runtime.random, loaded_at)
        if loaded is None and self._storage.definition.minds_reuse:
            draft.key_reused = await self._retention.any_expired()
        shed = await self._shed_effects(key, draft, loaded_at) if draft.books.effects else ()
        applied = await self._applied(draft, turns)
        if turns[0].step.transactional and turns[0].mark not in applied:
            verdicts = await self._play_in_transaction(key, draft, turns[0], applied)
        else:
            verdicts = await self._decide_each(key, draft, turns, applied)
            if draft.changed:
                await self._spill(draft)
                await self._save(key, draft)
        if draft.changed:
            self._outbox.cleared(key, shed)
        if draft.closed and self._storage.deletes_on_completion:
            _send_all_and_delete(draft, verdicts)
        return verdicts

    async def _play_in_transaction(
        self, key: str, draft: Draft, turn: Turn, applied: set[str]
    ) -> list[Verdict | Exception]:
        """Such a turn has its round to itself, so that its failure rolls back nobody else's work."""
        assert self._storage.transactions is not None
        await self._spill(draft)
        try:
            async with self._storage.transactions.transaction() as turn.incoming.transaction:
                verdict = await self._decide(key, draft, turn, self._runtime.clock.now(), applied)
                if draft.changed:
                    await self._save(key, draft)
        finally:
            turn.incoming.transaction = None
        return [verdict]

    async def _decide_each(
        self, key: str, draft: Draft, turns: Sequence[Turn], applied: set[str]
    ) -> list[Verdict | Exception]:
        # Read anew: what came before can wait out an outage, and timeouts and retention count from here.
        now = self._runtime.clock.now()
        began = to_millis(now)
        verdicts: list[Verdict | Exception] = []
        for turn in turns:
            if verdicts:
                now = self._runtime.clock.now()
                if draft.weight > _HEAVY_BYTES or to_millis(now) - began > _LONGEST_ROUND_MS:
                    break
            if turn.mark in applied:
                unsent = self._outbox.unconfirmed(draft.effects_of(turn.mark))
                verdicts.append(Verdict(unsent, duplicate=True))
                continue
            try:
                verdicts.append(await self._decide(key, draft, turn, now, applied))
            except Exception as error:
                verdicts.append(error)
        return verdicts

    async def _shed_effects(self, key: str, draft: Draft, now: int) -> Collection[str]:
        """Leave out of the next save the effects that are carried out, and give their ids."""
        stored = draft.books.effects
        draft.keep_effects(self._outbox.unconfirmed(stored))
        unsent = draft.books.effects
        if unsent and (draft.weight > _HEAVY_BYTES or now - unsent[0].created_at > STRANDED_AFTER_MS):
            try:
                await self._outbox.carry_out(key, unsent)
            except UnavailableError:
                raise
            except Exception:
                # It holds up no message. It stays in the record for the sweeper, which logs its failure.
                draft.keep_effects(self._outbox.unconfirmed(unsent))
            else:
                draft.keep_effects([])
        return {effect.id for effect in stored}.difference(effect.id for effect in draft.books.effects)

    async def _applied(self, draft: Draft, turns: Sequence[Turn]) -> set[str]:
        applied = set(draft.books.marks)
        # After the record, never beside it: a mark moving between the two reads would be missed in both.
        if draft.books.spilled and (housekeeping := self._storage.housekeeping) is not None:
            unknown = [turn.mark for turn in turns if turn.mark not in applied]
            if unknown:
                applied.update(await housekeeping.find_marks(draft.books.id, unknown))
        return applied

    async def _decide(self, key: str, draft: Draft, turn: Turn, now: datetime, applied: set[str]) -> Verdict:
        storage = self._storage
        admission = self._admit(key, draft, turn)
        if isinstance(admission, Verdict):
            return admission
        starts = admission == "start"
        state = self._new_state(key, draft, now) if starts else self._state(key, draft, turn, now)
        turn.ran = True
        if _lane_is_used.get():
            # A context variable that one handler set, such as its tenant, must not reach the next.
            transition = await asyncio.create_task(self._run(turn, state), context=self._clean_context.copy())
        else:
            _lane_is_used.set(True)
            transition = await self._run(turn, state)
        if transition is None:
            return Verdict(dropped=Drop.TIMEOUT_CANCELLED if turn.step.kind == "timeout" else None)
        millis = to_millis(now)
        if starts:
            for link in links_of(storage.data_type, key, draft.books):
                transition.effects.append(link_effect(link, self._runtime.endpoint, millis, undo=True))
            draft.begin_instance(millis)
        before = draft.fields
        dead = draft.apply(turn.mark, transition, storage.definition.version, storage.keep_completed, millis)
        if storage.definition.history:
            draft.record(transition.stages_of(turn.step), before, turn.incoming, now, starts=starts)
        if transition.marked:
            applied.add(turn.mark)
        turn.transition = transition
        dead = [id for id in dead if id != turn.incoming.id]
        return Verdict(transition.effects, dead_timeouts=dead, transition=transition)

    def _new_state(self, key: str, draft: Draft, now: datetime) -> SagaState:
        address = SagaAddress(draft.next_instance, self._storage.data_type, key)
        return SagaState(address, {}, None, False, (), now, key_reused=draft.key_reused)

    def _state(self, key: str, draft: Draft, turn: Turn, now: datetime) -> SagaState:
        books = draft.books
        return SagaState(
            SagaAddress(books.instance, self._storage.data_type, key),
            self._storage.upgraded(key, draft.fields, books.state_version),
            books.status,
            draft.closed,
            [timeout for timeout in books.timeouts if timeout.id != turn.incoming.id],
            now,
            books.links,
            books.revision,
            books.notes,
        )

    async def _run(self, turn: Turn, state: SagaState) -> Transition | None:
        incoming, (instance, data_type, key) = turn.incoming, state.address
        bind_contextvars(
            message_id=incoming.id, message_type=incoming.codec.name, saga=data_type, saga_key=key
        )
        telemetry = self._runtime.telemetry
        if (tracer := telemetry.tracer) is None:
            return await turn.step.decide(incoming, state, self._runtime)
        about = {
            metrics.SAGA: data_type,
            "servicebus.saga.key": key,
            "servicebus.saga.instance": instance,
            "servicebus.handler": turn.step.name,
        }
        with telemetry.span("saga.handle", about, parent=turn.span):
            tracer.note("state.before", {_STATUS: state.status or "pending"})
            transition = await turn.step.decide(incoming, state, self._runtime)
            tracer.note("state.after", {_STATUS: transition.status if transition else state.status})
            return transition

    def _admit(self, key: str, draft: Draft, turn: Turn) -> Literal["start", "apply"] | Verdict:
        step = turn.step
        if step.kind == "timeout":
            live = any(timeout.id == turn.incoming.id for timeout in draft.books.timeouts)
            return "apply" if live else Verdict(dropped=Drop.TIMEOUT_CANCELLED)
        if turn.instance is not None and (not draft.exists or turn.instance != draft.books.instance):
            if step.linked_by is not None:
                return missing(step, self._storage.data_type, step.key_in(turn.incoming))
            return self._instance_is_gone(key, draft, step, turn.instance)
        if not draft.exists:
            return "start" if step.when_missing == "start" else missing(step, self._storage.data_type, key)
        if not draft.closed or step.when_closed == "apply":
            return "apply"
        return "start" if step.when_closed == "restart" else Verdict(dropped=Drop.SAGA_ENDED)

    def _instance_is_gone(self, key: str, draft: Draft, step: Step, instance: str) -> Verdict:
        """A reply is let go only if its saga is known to have ended. A restore loses open sagas too."""
        if step.when_closed != "apply":
            if self._storage.deletes_on_completion or draft.came_after(instance):
                return Verdict(dropped=Drop.SAGA_ENDED)
            if step.when_missing == "discard":
                return Verdict(dropped=Drop.NO_SAGA)
        raise SagaNotFoundError(
            f"The instance of saga {self._storage.data_type} {key!r} that this reply is for is gone: it has "
            "expired, its key was reused, or the store was restored from before its start. Settle it by "
            "hand. If replies can come this late, raise keep_completed.",
            may_be_early=False,
        )

    async def _spill(self, draft: Draft) -> None:
        """Before the save that drops them, and only marks and history that an earlier save made true."""
        if draft.saved_history:
            # Together, so that they share a round trip.
            await asyncio.gather(self._spill_marks(draft), self._spill_history(draft))
        elif draft.saved_marks >= INLINE_MARKS:
            await self._spill_marks(draft)

    async def _spill_marks(self, draft: Draft) -> None:
        if draft.saved_marks >= INLINE_MARKS and (housekeeping := self._storage.housekeeping) is not None:
            await housekeeping.add_marks(draft.books.id, draft.books.marks[: draft.saved_marks])
            draft.drop_saved_marks()

    async def _spill_history(self, draft: Draft) -> None:
        entries = draft.books.history[: draft.saved_history]
        draft.drop_paged_history(await self._history.write_page(draft.books, entries))

    async def _save(self, key: str, draft: Draft) -> None:
        storage = self._storage
        if draft.token is None:
            await storage.store.insert(storage.data_type, draft.document(key))
            return
        try:
            await storage.store.update(storage.data_type, draft.document(key), draft.token)
        except ConcurrencyError:
            if draft.saved_history and draft.may_expire:
                await self._retention.remove_orphans(key, draft.books)
            raise


def missing(step: Step, data_type: str, key: str) -> Verdict:
    """What becomes of a message that finds no saga and cannot start one."""
    if step.when_missing == "discard":
        return Verdict(dropped=Drop.NO_SAGA)
    if step.kind == "call":
        raise SagaNotFoundError.of(data_type, key)
    raise SagaNotFoundError(
        f"There is no saga {data_type} {key!r}, and {step.codec.name} cannot start one. "
        "Check the key, and whether the message that starts the saga was sent."
        if step.linked_by is None
        else f"No saga {data_type} is linked to {step.linked_by} {key!r}. "
        "Check the value, and that a handler gives it to context.link.",
        may_be_early=step.when_missing == "retry",
    )


def _send_all_and_delete(draft: Draft, verdicts: Sequence[Verdict | Exception]) -> None:
    """The last message answers for all that the record still holds, since the record goes with it."""
    for verdict in reversed(verdicts):
        if isinstance(verdict, Verdict):
            others = {
                e.id for v in verdicts if isinstance(v, Verdict) and v is not verdict for e in v.effects
            }
            verdict.effects = [effect for effect in draft.books.effects if effect.id not in others]
            verdict.delete = True
            return
