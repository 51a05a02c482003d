"""The engine's one entry. It lines inputs up by saga, and decides again those whose save failed.

- Each key has a lane while it has work. Inputs are in order within a lane, and lanes run concurrently.
- A batch is taken from its lane before the load, or an input could be judged by a state older than itself.
- A lost save is decided again here a few times. After that the retry policy gets the error.
- Each worker has its own lanes, and so do direct calls. So a call never waits for a handler, which may be
  the one that made it. The concurrency token settles their races.
"""

import asyncio
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial

from msgspec.structs import replace

from servicebus.engine.commit import Committer, unused_context
from servicebus.engine.definition import Transition
from servicebus.engine.inputs import BatchResult, Input, InputResult
from servicebus.engine.outbox import Outbox
from servicebus.engine.retention import Retention
from servicebus.engine.storage import Storage
from servicebus.engine.sweeper import Sweeper
from servicebus.errors import ConcurrencyError, DuplicateSagaError, UnavailableError
from servicebus.logs import get_logger
from servicebus.pipeline.functions import being_cancelled
from servicebus.pipeline.incoming import HandlerResult
from servicebus.pipeline.retry import conflict_delay, pause_after_lost_save
from servicebus.pipeline.runtime import Runtime
from servicebus.telemetry import metrics

log = get_logger(__name__)

_CONFLICTS_IN_PROCESS = 8


@dataclass(slots=True)
class _PendingInput:
    input: Input
    conflicts_left: int
    alone: bool
    """Whether it must have a batch to itself."""
    result: asyncio.Future[InputResult] = field(default_factory=asyncio.Future)
    lost_saves: int = 0
    in_doubt: Transition | None = None
    """The transition whose save got no answer."""


@dataclass(slots=True)
class _PendingJob:
    """Upkeep of one record, which should not race this process's own saves."""

    work: Callable[[], Awaitable[None]]
    result: asyncio.Future[InputResult] = field(default_factory=asyncio.Future)


@dataclass(slots=True)
class _Lane:
    waiting: deque[_PendingInput | _PendingJob] = field(default_factory=deque)
    batch: list[_PendingInput] = field(default_factory=list)
    task: asyncio.Task[None] = field(init=False)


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
        self._committer = Committer(storage, self.outbox, self.retention, runtime)
        self._lanes: defaultdict[int, dict[str, _Lane]] = defaultdict(dict)
        """The lanes by the `id` of their runtime, and then by key."""

    def submit(self, key: str, input: Input, conflicts_left: int) -> Awaitable[HandlerResult]:
        """Join the key's lane now. The result comes once the input is saved and its effects are out."""
        pending = _PendingInput(input, conflicts_left, input.step.transactional)
        self._join(key, pending, input.runtime)
        return self._report(key, pending)

    async def call(self, key: str, input: Input) -> Transition | None:
        """Apply an input that no queue will bring back, so its conflicts are all retried here."""
        runtime, conflicts, in_doubt = self._runtime, 0, None
        attempts = (input.step.retry or runtime.retry).conflict_attempts
        while True:
            pending = _PendingInput(input, attempts - conflicts, input.step.transactional, in_doubt=in_doubt)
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

    def abandon(self, runtime: Runtime) -> None:
        """Cancel the inputs of a worker that is stopping, or the calls of a connection that is closing."""
        for lane in self._lanes.pop(id(runtime), {}).values():
            lane.task.cancel()
            _cancel_work(lane)

    async def _report(self, key: str, pending: _PendingInput) -> HandlerResult:
        result = await pending.result
        try:
            if result.error is not None:
                raise result.error
            await self._committer.send(key, result)
        except Exception as error:
            return HandlerResult(error, key, pending.lost_saves)
        return HandlerResult(None, key, 0, partial(self._delete, key) if result.deletes else None)

    def _join(self, key: str, pending: _PendingInput | _PendingJob, runtime: Runtime) -> None:
        lanes = self._lanes[id(runtime)]
        if (lane := lanes.get(key)) is None:
            lane = lanes[key] = _Lane()
            work, context = self._serve(key, lanes, runtime), runtime.context.copy()
            lane.task = asyncio.get_running_loop().create_task(work, context=context)
        lane.waiting.append(pending)

    async def _serve(self, key: str, lanes: dict[str, _Lane], runtime: Runtime) -> None:
        unused_context.set(runtime)
        lane = lanes[key]
        try:
            while lane.waiting:
                if isinstance(job := lane.waiting[0], _PendingJob):
                    await _run_job(job)
                    lane.waiting.popleft()
                elif batch := _take_batch(lane):
                    await self._commit(key, lane, batch)
        finally:
            del lanes[key]
            # Work is left only after a cancellation. If that was no stop, its deliveries must end the worker.
            _cancel_work(lane)

    async def _commit(self, key: str, lane: _Lane, batch: list[_PendingInput]) -> None:
        clock, outages = self._runtime.clock, self._runtime.outages
        began = clock.now()
        try:
            try:
                done = await self._try_commit(key, batch)
            except UnavailableError:
                done = await outages.wait_out(partial(self._try_commit, key, batch))
        except BaseException as error:
            # Even an exit or a failed pytest check must reach the inputs, or they would wait for ever.
            if isinstance(error, GeneratorExit) or being_cancelled():
                raise
            done = BatchResult((), error)
        again = self._answer(batch, done) if done.error is None else self._answer_failure(batch, done)
        lane.batch = []
        lane.waiting.extendleft(reversed(again))
        if again and isinstance(done.error, ConcurrencyError):
            # A long batch would keep losing to a busy rival. One input can win, and risks little.
            again[0].alone = True
            pause = pause_after_lost_save(
                again[0].lost_saves, self._runtime.random.random(), clock.now() - began
            )
            await clock.sleep(pause.total_seconds())

    async def _try_commit(self, key: str, batch: list[_PendingInput]) -> BatchResult:
        done = await self._committer.commit_batch(key, [pending.input for pending in batch])
        if isinstance(done.error, UnavailableError):
            # The save may have happened. The next load shows its marks if so.
            for pending, result in zip(batch, done.results, strict=False):
                pending.in_doubt = result.transition or pending.in_doubt
            raise done.error
        return done

    def _answer(self, batch: list[_PendingInput], done: BatchResult) -> list[_PendingInput]:
        """Give each input its result, and give back those that the batch did not reach."""
        for pending, result in zip(batch, done.results, strict=False):
            if result.duplicate and pending.in_doubt is not None:
                # The mark is this input's own, and no repeat's.
                result = replace(result, duplicate=False, transition=pending.in_doubt)
            _finish(pending, result)
        return batch[len(done.results) :]

    def _answer_failure(self, batch: list[_PendingInput], done: BatchResult) -> list[_PendingInput]:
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
            elif isinstance(error, DuplicateSagaError | UnavailableError) or not isinstance(error, Exception):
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
        job = _PendingJob(work)
        if busy := [lanes[key] for lanes in self._lanes.values() if key in lanes]:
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


def _take_batch(lane: _Lane) -> list[_PendingInput]:
    batch = lane.batch = []
    while lane.waiting and isinstance(pending := lane.waiting[0], _PendingInput):
        if batch and (pending.alone or batch[0].alone):
            break
        lane.waiting.popleft()
        if not pending.result.done():
            batch.append(pending)
    return batch


async def _run_job(job: _PendingJob) -> None:
    try:
        await job.work()
    except Exception as error:
        _finish(job, InputResult(error=error))
    else:
        _finish(job, InputResult())


def _finish(pending: _PendingInput | _PendingJob, result: InputResult) -> None:
    if not pending.result.done():
        pending.result.set_result(result)


def _cancel_work(lane: _Lane) -> None:
    """Upkeep is only skipped, since it may be another worker's, and comes round again."""
    for pending in (*lane.batch, *lane.waiting):
        if isinstance(pending, _PendingJob):
            _finish(pending, InputResult())
        else:
            pending.result.cancel()
