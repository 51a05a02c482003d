"""The engine's one entry. It lines inputs up by saga, and decides again those whose save failed.

- Each key has a lane while it has work. Inputs are in order within a lane, and lanes run concurrently.
- A batch is taken from its lane before the load, or an input could be judged by a state older than itself.
- A lost save is decided again here a few times. After that the retry policy gets the error.
- Each worker has its own lanes, and so do direct calls. So a call never waits for a handler, which may be
  the one that made it. The concurrency token settles their races.
"""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable
from datetime import datetime, timedelta
from functools import partial

from msgspec.structs import replace

from servicebus.engine.commit import Committer, unused_task
from servicebus.engine.definition import Transition
from servicebus.engine.inputs import BatchResult, Input, InputResult
from servicebus.engine.lanes import Lane, PendingInput, PendingJob
from servicebus.engine.outbox import Outbox
from servicebus.engine.retention import Retention
from servicebus.engine.spacing import Spacing
from servicebus.engine.storage import Storage
from servicebus.engine.sweeper import Sweeper
from servicebus.errors import ConcurrencyError, DuplicateSagaError, UnavailableError
from servicebus.logs import get_logger
from servicebus.pipeline.groups import as_failure
from servicebus.pipeline.incoming import HandlerResult
from servicebus.pipeline.lines import PutOff
from servicebus.pipeline.retry import conflict_delay, pause_after_lost_save
from servicebus.pipeline.runtime import Runtime
from servicebus.telemetry import metrics

log = get_logger(__name__)

_CONFLICTS_IN_PROCESS = 8
_SHORT_BATCH = 8


class SagaRunner:
    """Runs all the sagas of one type on one connection, for messages and direct calls alike."""

    def __init__(self, storage: Storage, runtime: Runtime) -> None:
        self.storage = storage
        self.outbox = Outbox(storage, runtime)
        self.retention = Retention(storage, runtime)
        self.sweeper = Sweeper(storage, self.outbox, runtime.clock, self._in_lane)
        self.link_being_read: asyncio.Future[None] | None = None
        """The latest message that has yet to find its lane. Later ones wait for it, to keep their order."""
        self._runtime = runtime
        self._ordered = not storage.definition.style.description.internal
        self._committer = Committer(storage, self.outbox, self.retention, runtime)
        self._spacing = Spacing()
        self._lanes: defaultdict[int, dict[str, Lane]] = defaultdict(dict)
        """The lanes by the `id` of their runtime, and then by key."""

    def submit(self, key: str, input: Input, conflicts_left: int) -> Awaitable[HandlerResult]:
        """Join the key's lane now. The result comes once the input is saved and its effects are out."""
        pending = PendingInput(input, conflicts_left, input.step.transactional)
        if self._ordered:
            input.incoming.saga = self.storage.data_type, key
        lane = self._lanes[id(input.runtime)].get(key)
        if lane is not None and (lane.stuck or lane.limit is not None) and lane.turns_away_input(input):
            pending.result.set_exception(lane.put_off())
        else:
            self._join(key, pending, input.runtime)
        return self._report(key, pending)

    async def call(self, key: str, input: Input) -> Transition | None:
        """Apply an input that no queue will bring back, so its conflicts are all retried here."""
        runtime, conflicts, in_doubt = self._runtime, 0, None
        attempts = (input.step.retry or runtime.retry).conflict_attempts
        while True:
            alone = input.step.transactional
            pending = PendingInput(input, attempts - conflicts, alone, in_doubt=in_doubt, is_call=True)
            self._join(key, pending, input.runtime)
            report = await self._report(key, pending)
            if report.after_ack is not None:
                await report.after_ack()
            if report.error is None:
                return pending.result.result().transition
            conflicts, in_doubt = conflicts + report.lost_saves + 1, pending.in_doubt
            if not isinstance(report.error, ConcurrencyError | DuplicateSagaError) or conflicts >= attempts:
                raise report.error
            await runtime.clock.sleep(conflict_delay(conflicts, runtime.random.random()).total_seconds())

    def lanes_of(self, runtime: Runtime) -> Iterable[Lane]:
        return self._lanes.get(id(runtime), {}).values()

    def abandon(self, runtime: Runtime) -> None:
        """Cancel the inputs of a worker that is stopping, or the calls of a connection that is closing."""
        for lane in self._lanes.pop(id(runtime), {}).values():
            lane.task.cancel()
            lane.cancel_work()

    async def _report(self, key: str, pending: PendingInput) -> HandlerResult:
        try:
            result = await pending.result
            if result.error is not None:
                raise result.error
            await self._committer.send(key, result)
        except Exception as error:
            return HandlerResult(error, key, pending.lost_saves, saga_type=self.storage.data_type)
        return HandlerResult(None, key, 0, partial(self._delete, key) if result.deletes else None)

    def _join(self, key: str, pending: PendingInput | PendingJob, runtime: Runtime) -> None:
        lanes = self._lanes[id(runtime)]
        if (lane := lanes.get(key)) is None:
            lane = lanes[key] = Lane(
                self.storage.data_type, True, key=key, storage=self.storage, outages=runtime.outages
            )
            work, context = self._serve(key, lanes, runtime), runtime.context.copy()
            lane.task = pending.result.get_loop().create_task(work, context=context)
        lane.waiting.append(pending)

    async def _serve(self, key: str, lanes: dict[str, Lane], runtime: Runtime) -> None:
        unused_task.set(runtime)
        lane = lanes[key]
        try:
            if self._spacing.spread and lane.waiting and _is_reply(lane.waiting[0]):
                wait = self._spacing.before_reply(runtime.clock.now(), runtime.random.random())
                await runtime.clock.sleep(wait.total_seconds())
            while lane.waiting:
                if isinstance(job := lane.waiting[0], PendingJob):
                    lane.job = job
                    lane.waiting.popleft()
                    await _run_job(job)
                elif batch := _take_batch(lane):
                    began = runtime.clock.now()
                    try:
                        done = await self._commit(key, batch)
                    except BaseException as error:
                        if self._lanes.get(id(runtime)) is lanes:
                            lane.task.uncancel()  # This is no stop, so a handler cancelled its own task.
                        # Only a task's outermost frame sees a GeneratorExit that came through a future.
                        done = BatchResult((), as_failure(error, f"The code of {self.storage.data_type}"))
                    if pause := self._end_batch(lane, done, began):
                        await runtime.clock.sleep(pause.total_seconds())
        except BaseException:
            lane.cancel_work()
            raise
        finally:
            del lanes[key]

    async def _commit(self, key: str, batch: list[PendingInput]) -> BatchResult:
        try:
            return await self._try_commit(key, batch)
        except UnavailableError:
            return await self._runtime.outages.wait_out(partial(self._try_commit, key, batch))

    def _end_batch(self, lane: Lane, done: BatchResult, began: datetime) -> timedelta | None:
        """Answer the batch, line up again what is left of it, and give the pause before the next."""
        batch, lane.batch = lane.batch, []
        lost = isinstance(done.error, ConcurrencyError)
        if (lost or self._spacing.spread) and not lane.tried and _is_reply(batch[0]):
            self._spacing.note_reply(began, self._runtime.clock.now(), lost=lost)
        lane.tried = True
        if done.error is None:
            again = self._answer(batch, done)
            lane.succeeded = lane.succeeded or any(result.error is None for result in done.results)
        else:
            again = self._answer_failure(batch, done)
        lane.waiting.extendleft(reversed(again))
        if not again or not lost:
            return None
        # A long batch would keep losing to a busy rival. One input can win, and risks little.
        # A short one stays whole at first, since each further save is one more race.
        first = again[0]
        first.alone = first.alone or len(lane.waiting) > _SHORT_BATCH or first.lost_saves > 2
        jitter, now = self._runtime.random.random(), self._runtime.clock.now()
        pause = pause_after_lost_save(first.lost_saves, jitter, now - began, len(lane.waiting))
        return self._spacing.to_the_beat(now, pause) if _is_reply(first) else pause

    async def _try_commit(self, key: str, batch: list[PendingInput]) -> BatchResult:
        done = await self._committer.commit_batch(key, [pending.input for pending in batch])
        if isinstance(done.error, UnavailableError):
            # The save may have happened. The next load shows its marks if so.
            for pending, result in zip(batch, done.results, strict=False):
                pending.in_doubt = result.transition or pending.in_doubt
            raise done.error
        return done

    def _answer(self, batch: list[PendingInput], done: BatchResult) -> list[PendingInput]:
        """Give each input its result, and give back those that the batch did not reach."""
        for pending, result in zip(batch, done.results, strict=False):
            if result.duplicate and pending.in_doubt is not None:
                # The mark is this input's own, and no repeat's.
                result = replace(result, duplicate=False, transition=pending.in_doubt)
            _finish(pending, result)
        return batch[len(done.results) :]

    def _answer_failure(self, batch: list[PendingInput], done: BatchResult) -> list[PendingInput]:
        """Fail the inputs that the retry policy must see, and give back those to be decided again here."""
        error, ran = done.error, {place for place, result in enumerate(done.results) if result.ran}
        if conflict := isinstance(error, ConcurrencyError | DuplicateSagaError) and bool(ran):
            self._runtime.telemetry.count(metrics.CONFLICTS, self.storage.data_type)
        again = []
        for place, pending in enumerate(batch):
            if conflict and place not in ran:
                retry = True  # An input that was not run has lost nothing.
            elif isinstance(error, ConcurrencyError):
                retry = pending.lost_saves < min(_CONFLICTS_IN_PROCESS, pending.conflicts_left - 1)
                pending.lost_saves += retry
            elif isinstance(error, DuplicateSagaError | UnavailableError | PutOff):
                retry = False
            else:
                # One input may be what the store cannot take, and the others should not share its fate.
                retry = pending.alone = len(batch) > 1
            if retry:
                again.append(pending)
            else:
                _finish(pending, InputResult(error=error))
        return again

    async def _in_lane(self, key: str, work: Callable[[], Awaitable[None]]) -> None:
        job = PendingJob(work)
        if busy := [lanes[key] for lanes in self._lanes.values() if key in lanes]:
            if busy[-1].stuck:
                return
            busy[-1].waiting.append(job)
        else:
            self._join(key, job, self._runtime)
        if (error := (await job.result).error) is not None:
            raise error

    async def _delete(self, key: str) -> None:
        try:
            await self._in_lane(key, partial(self.retention.delete_if_closed, key, self.outbox))
        except Exception as error:
            log.warning("An ended saga could not be deleted", saga_key=key, exc_info=error)


async def _run_job(job: PendingJob) -> None:
    try:
        await job.work()
    except Exception as error:
        _finish(job, InputResult(error=error))
    else:
        _finish(job, InputResult())


def _is_reply(pending: PendingInput | PendingJob) -> bool:
    return isinstance(pending, PendingInput) and pending.input.step.kind == "reply"


def _take_batch(lane: Lane) -> list[PendingInput]:
    batch = lane.batch = []
    while lane.waiting and isinstance(pending := lane.waiting[0], PendingInput):
        if batch and (pending.alone or batch[0].alone):
            break
        lane.waiting.popleft()
        if not pending.result.done():
            batch.append(pending)
    return batch


def _finish(pending: PendingInput | PendingJob, result: InputResult) -> None:
    if not pending.result.done():
        pending.result.set_result(result)
