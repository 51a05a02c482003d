"""How inputs change one saga: load, decide, save, send.

- The new state, the marks of the inputs and their effects are saved in one write, under the load's token.
- An input whose mark is already saved is a duplicate. It runs no handler, but its unsent effects are sent.
- Inputs may share a save. No result leaves before that is confirmed, since each rests on those before it.
- Only saved effects are sent.
- Old marks go to side rows before the save that drops them, and are read after the record.
"""

import asyncio
from collections.abc import Collection, Sequence
from contextlib import AsyncExitStack
from contextvars import ContextVar
from datetime import datetime

from msgspec.structs import replace

from servicebus.engine.definition import SagaState, Transition
from servicebus.engine.draft import Draft
from servicebus.engine.history import History, was_erased
from servicebus.engine.inputs import BatchResult, Input, InputResult
from servicebus.engine.outbox import STRANDED_AFTER_MS, Outbox
from servicebus.engine.pages import page_deadline
from servicebus.engine.retention import Retention
from servicebus.engine.storage import Storage
from servicebus.errors import SagaNotFoundError, UnavailableError
from servicebus.logs import bind_message, bind_saga
from servicebus.pipeline.admission import Place
from servicebus.pipeline.drops import Drop, record_drop
from servicebus.pipeline.groups import as_failure
from servicebus.pipeline.permits import PermitNeeded
from servicebus.pipeline.pinning import pinned
from servicebus.pipeline.runtime import Runtime
from servicebus.ports.clock import to_millis
from servicebus.telemetry import metrics
from servicebus.telemetry.contexts import Within, branch
from servicebus.timers.clock import clock_is_right

INLINE_MARKS = 64
# With one more handler's output and the state, this still fits MongoDB's 16 MB document.
_HEAVY_BYTES = 2 * 1024 * 1024
# Earlier inputs wait for the shared save, so slow handlers end a batch early.
_LONGEST_BATCH_MS = 50
# Each save writes all of a saga's timers, so a saga with many needs longer batches to share that cost.
_TIMERS_PER_MS = 20
_STATUS = "servicebus.saga.status"

unused_task: ContextVar[Runtime | None] = ContextVar("servicebus_unused_task", default=None)
"""The runtime whose lane this task serves, until a handler has run in it."""


class Committer:
    """Commits the inputs of one type of saga."""

    def __init__(self, storage: Storage, outbox: Outbox, retention: Retention, runtime: Runtime) -> None:
        self._history = History(storage.store, storage.data_type)
        self._retention = retention
        self._storage = storage
        self._outbox = outbox
        self._runtime = runtime

    async def commit_batch(self, key: str, inputs: Sequence[Input]) -> BatchResult:
        """Load, decide and save the first few inputs, at least one. The caller then calls `send` for each."""
        try:
            draft = await self._load(key, inputs)
        except Exception as error:
            return BatchResult((), error)
        if inputs[0].step.transactional and draft.applied.isdisjoint((inputs[0].mark, inputs[0].second_mark)):
            results, failure = await self._decide_and_save_in_transaction(draft, inputs[0])
        else:
            results = await self._decide_each(draft, inputs)
            failure = await self._try_to_save(draft)
        if failure is not None and draft.saved_history:
            failure = await self._remove_lost_page(draft, failure)
        if failure is None and draft.changed:
            self._outbox.cleared(key, draft.shed_effects)
        if failure is None and draft.closed and self._storage.deletes_on_completion:
            results = _send_all_and_delete(draft, results)
        return BatchResult(results, failure)

    # Load

    async def _load(self, key: str, inputs: Sequence[Input]) -> Draft:
        storage, clock = self._storage, self._runtime.clock
        loaded = await storage.load(key)
        if loaded and loaded.bookkeeping and loaded.bookkeeping.expired:
            await self._retention.remove(key, loaded.bookkeeping, loaded.token)
            loaded = None
        await clock_is_right(clock)  # If it is not, it gives the server's time from here on.
        now = to_millis(clock.now())
        draft = Draft(storage, key, loaded, self._runtime.random, now)
        if loaded is None and storage.definition.style.tracks_key_reuse:
            draft.key_reused = await self._retention.any_expired()
        if draft.bookkeeping.effects:
            await self._shed_effects(draft, now)
        # This is read after the record, never beside it: a mark on the move would be missed in both.
        if draft.bookkeeping.spilled and storage.housekeeping is not None:
            unknown = [it.mark for it in inputs if it.mark not in draft.applied]
            unknown += [it.second_mark for it in inputs if it.second_mark is not None]
            if unknown:
                draft.applied.update(await storage.housekeeping.find_marks(draft.bookkeeping.id, unknown))
        return draft

    async def _shed_effects(self, draft: Draft, now: int) -> None:
        """Leave out of the next save the effects that have been carried out."""
        unsent = self._outbox.unconfirmed(draft.bookkeeping.effects)
        draft.keep_effects(unsent)
        if unsent and (draft.weight > _HEAVY_BYTES or now - unsent[0].created_at > STRANDED_AFTER_MS):
            try:
                await self._outbox.carry_out(draft.key, unsent)
            except UnavailableError:
                raise
            except Exception:
                # It holds up no message. It stays in the record for the sweeper, which logs its failure.
                draft.keep_effects(self._outbox.unconfirmed(unsent))
            else:
                draft.keep_effects([])

    # Decide

    async def _decide_each(self, draft: Draft, inputs: Sequence[Input]) -> list[InputResult]:
        # The load may have waited out an outage, and timeouts and retention count from here.
        now = self._runtime.clock.now()
        began, timers = to_millis(now), len(draft.bookkeeping.timeouts) + len(draft.bookkeeping.delayed)
        longest = min(max(_LONGEST_BATCH_MS, timers // _TIMERS_PER_MS), 10 * _LONGEST_BATCH_MS)
        results: list[InputResult] = []
        for input in inputs:
            if input.incoming.put_off:
                break
            if results:
                now = self._runtime.clock.now()
                if draft.weight > _HEAVY_BYTES or to_millis(now) - began > longest:
                    break
            if input.mark in draft.applied or input.second_mark in draft.applied:
                unsent = self._outbox.unconfirmed(draft.effects_of(input.mark))
                results.append(InputResult(duplicate=True, effects=unsent))
            else:
                results.append(await self._decide(draft, input, now))
        return results

    async def _decide(self, draft: Draft, input: Input, now: datetime) -> InputResult:
        ran = False
        try:
            state = draft.state_for(input, now)
            if isinstance(state, Drop):
                return InputResult(dropped=state)
            ran = True
            # A context variable that one handler set, such as its tenant, must not reach the next.
            context = input.incoming.context = branch(input.context)
            if unused_task.get() is input.runtime:
                unused_task.set(None)
                transition = await Within(context, self._run_handler(input, state))
            else:
                transition = await asyncio.create_task(self._run_handler(input, state), context=context)
            return draft.apply(input, state, transition)
        except Exception as error:
            if not ran and isinstance(error, SagaNotFoundError):
                return await self._drop_if_erased(draft, input, error)
            return InputResult(ran=ran, error=error)

    async def _drop_if_erased(self, draft: Draft, input: Input, error: Exception) -> InputResult:
        """A reply to an instance that was erased before its key was reused must not be parked."""
        id, _, generation = (input.instance or "").rpartition("-")
        try:
            if id == draft.bookkeeping.id and generation.isdecimal():
                number = int(generation[:18])
                if await was_erased(self._storage, draft.bookkeeping, "generation", number):
                    return InputResult(dropped=Drop.SAGA_ENDED)
        except Exception as failure:
            error = failure
        return InputResult(error=error)

    async def _run_handler(self, input: Input, state: SagaState) -> Transition | None:
        incoming, (_, data_type, key) = input.incoming, state.address
        bind_message(incoming.id, incoming.codec.name)
        bind_saga(data_type, key)
        telemetry = self._runtime.telemetry
        try:
            if telemetry.tracer is None:
                return await input.step.decide(incoming, state, input.runtime)
            return await self._run_handler_in_span(input, state)
        except BaseException as error:
            if isinstance(error, Exception):
                raise
            raise as_failure(error, input.step.name) from error

    async def _run_handler_in_span(self, input: Input, state: SagaState) -> Transition | None:
        incoming, (instance, data_type, key) = input.incoming, state.address
        telemetry = self._runtime.telemetry
        tracer = telemetry.tracer
        assert tracer is not None
        about = {
            metrics.SAGA: data_type,
            "servicebus.saga.key": key,
            "servicebus.saga.instance": instance,
            "servicebus.handler": input.step.name,
        }
        with telemetry.span("saga.handle", about, parent=input.span):
            tracer.note("state.before", {_STATUS: state.status or "pending"})
            transition = await input.step.decide(incoming, state, input.runtime)
            tracer.note("state.after", {_STATUS: transition.status if transition else state.status})
            return transition

    async def _decide_and_save_in_transaction(
        self, draft: Draft, input: Input
    ) -> tuple[list[InputResult], Exception | None]:
        """Such an input has its batch to itself, so that its failure rolls back nobody else's work."""
        incoming = input.incoming
        results: list[InputResult] = []

        async def in_transaction() -> None:
            async with AsyncExitStack() as stack:
                incoming.transaction = await self._begin(input, stack)
                results[:] = [result := await self._decide(draft, input, self._runtime.clock.now())]
                if result.error is not None:
                    raise result.error
                if draft.changed:
                    await self._save(draft, in_transaction=True)

        try:
            await self._spill(draft)
            try:
                await in_transaction()
            except PermitNeeded as needed:
                permit = needed.permit
            else:
                return results, None
            async with permit:
                incoming.has_permit = True
                await in_transaction()
        except Exception as error:
            return results, error
        finally:
            incoming.transaction, incoming.thread, incoming.has_permit = None, None, False
        return results, None

    async def _begin(self, input: Input, stack: AsyncExitStack) -> object:
        """Wait for a place, and begin a transaction that ends with the stack."""
        storage, admission, incoming = self._storage, input.runtime.admission, input.incoming
        name, enter = input.step.name, stack.enter_async_context
        if admission is not None:
            await enter(admission.transaction(storage.store, name, incoming))
        if not input.step.blocks:
            assert storage.transactions is not None
            return await enter(storage.transactions.transaction())
        assert storage.blocking_transactions is not None
        place = None if admission is None else await enter(Place(admission.threads, name, incoming))
        incoming.thread = thread = await enter(pinned(input.runtime.threads, place))
        begin = storage.blocking_transactions._blocking_transaction
        return await enter(begin(thread, lambda: incoming.context or input.context))

    # Save

    async def _try_to_save(self, draft: Draft) -> Exception | None:
        try:
            if draft.changed:
                await self._spill(draft)
                await self._save(draft)
        except Exception as error:
            return error
        return None

    async def _spill(self, draft: Draft) -> None:
        """Move old marks and history to side rows. Only those that an earlier save made true may go."""
        if draft.saved_history:
            # They go together, so that they share a round trip.
            await asyncio.gather(self._spill_marks(draft), self._spill_history(draft))
        elif draft.saved_marks >= INLINE_MARKS:
            await self._spill_marks(draft)

    async def _spill_marks(self, draft: Draft) -> None:
        if draft.saved_marks >= INLINE_MARKS and (housekeeping := self._storage.housekeeping) is not None:
            await housekeeping.add_marks(draft.bookkeeping.id, draft.bookkeeping.marks[: draft.saved_marks])
            draft.drop_saved_marks()

    async def _spill_history(self, draft: Draft) -> None:
        entries = draft.bookkeeping.history[: draft.saved_history]
        draft.drop_paged_history(await self._history.write_page(draft.bookkeeping, entries))

    async def _save(self, draft: Draft, *, in_transaction: bool = False) -> None:
        storage = self._storage
        if draft.pages is not None:
            deadline = page_deadline(draft.bookkeeping.updated_at, storage.keep_completed)
            await draft.pages.write(deadline, in_transaction=in_transaction)
        if draft.token is None:
            await storage.store.insert(storage.data_type, draft.document())
            return
        await storage.store.update(storage.data_type, draft.document(), draft.token)

    async def _remove_lost_page(self, draft: Draft, failure: Exception) -> Exception:
        """Give the batch's failure. This runs outside any transaction, which on SQLite it would wait for."""
        try:
            if not isinstance(failure, UnavailableError):
                await self._retention.remove_orphans(draft.key, draft.bookkeeping)
        except Exception as error:
            return error
        return failure

    # Send

    async def send(self, key: str, result: InputResult) -> None:
        """Carry out what a saved input asked for. This runs outside the lane, so the saga can go on."""
        telemetry, data_type = self._runtime.telemetry, self._storage.data_type
        if result.duplicate:
            telemetry.count(metrics.DUPLICATES, data_type)
        if result.dropped is not None:
            record_drop(telemetry, result.dropped, saga=data_type, saga_key=key)
        if result.effects:
            await self._outbox.carry_out(key, result.effects)
        if result.dead_timeouts:
            await self._outbox.forget_timeouts(result.dead_timeouts)
        if result.transition is not None and result.transition.saved is not None:
            result.transition.saved()


def _send_all_and_delete(draft: Draft, results: list[InputResult]) -> list[InputResult]:
    """The last sound input answers for all that the record still holds, since the record goes with it."""
    if sound := [place for place, result in enumerate(results) if result.error is None]:
        others: Collection[str] = {effect.id for place in sound[:-1] for effect in results[place].effects}
        rest = [effect for effect in draft.bookkeeping.effects if effect.id not in others]
        results[sound[-1]] = replace(results[sound[-1]], effects=rest, deletes=True)
    return results
