"""The engine's one entry: apply a message to a saga, once."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from servicebus.engine.definition import Step
from servicebus.engine.lanes import Lanes
from servicebus.engine.outbox import Outbox
from servicebus.engine.retention import Retention
from servicebus.engine.rounds import Rounds, Turn, Verdict
from servicebus.engine.storage import Storage
from servicebus.errors import ConcurrencyError, DuplicateSagaError, UnavailableError
from servicebus.logs import get_logger
from servicebus.messages.identity import SagaAddress
from servicebus.pipeline.drops import record_drop
from servicebus.pipeline.functions import being_cancelled
from servicebus.pipeline.incoming import Incoming
from servicebus.pipeline.retry import conflict_delay, pause_after_lost_save
from servicebus.pipeline.runtime import Runtime
from servicebus.telemetry import metrics
from servicebus.telemetry.probes import watch_effects, watch_open

log = get_logger(__name__)

_CONFLICTS_IN_PROCESS = 8


@dataclass(slots=True)
class _Chore:
    """Upkeep of one record, which should not race this worker's own saves."""

    work: Callable[[], Awaitable[None]]
    verdict: asyncio.Future[Exception | None] = field(default_factory=asyncio.Future)


class SagaRunner:
    """Runs all the sagas of one type in one worker."""

    def __init__(self, storage: Storage, runtime: Runtime) -> None:
        self.storage = storage
        self.outbox = Outbox(storage, runtime)
        self.lanes: Lanes[Turn | _Chore] = Lanes(self._serve)
        self.retention = Retention(storage, runtime)
        self.runtime = runtime
        self._rounds = Rounds(storage, self.outbox, self.retention, runtime)
        self.last_to_find_its_key: asyncio.Future[None] | None = None
        """Set while a message's link is being read. Later messages wait for it, to keep their order."""
        for counter in (metrics.CONFLICTS, metrics.DUPLICATES):
            runtime.telemetry.count(counter, storage.data_type, amount=0)

    def watch_gauges(self) -> None:
        storage, telemetry, clock = self.storage, self.runtime.telemetry, self.runtime.clock
        watch_effects(telemetry, storage.store, storage.data_type, clock)
        watch_open(telemetry, storage.store, storage.data_type, storage.definition.open_statuses)
        if (gauges := storage.definition.gauges) is not None:
            telemetry.watch(partial(gauges, storage.store, storage.data_type, clock))

    def submit(self, key: str, turn: Turn) -> Callable[[], Awaitable[None]]:
        """Join the key's lane now. The result finishes once the turn is saved and its effects are out."""
        turn.span = self.runtime.telemetry.current_span()
        self.lanes.join(key, turn)
        return partial(self._finish, key, turn)

    async def call(self, key: str, step: Step, incoming: Incoming, mark: str) -> Verdict:
        """`submit`, for an input that no queue will bring back. So it settles its own conflicts."""
        runtime, conflicts, in_doubt = self.runtime, 0, None
        attempts = (step.retry or runtime.retry).conflict_attempts
        while True:
            turn = Turn(step, incoming, mark, None, attempts - conflicts, alone=step.transactional)
            turn.in_doubt = in_doubt
            try:
                await self.submit(key, turn)()
            except (ConcurrencyError, DuplicateSagaError):
                in_doubt = turn.in_doubt
                conflicts, incoming.lost_saves = conflicts + incoming.lost_saves + 1, 0
                if conflicts >= attempts:
                    raise
                await runtime.clock.sleep(conflict_delay(conflicts, runtime.random.random()).total_seconds())
                continue
            if incoming.after_ack is not None:
                await incoming.after_ack()
            verdict = turn.verdict.result()
            assert isinstance(verdict, Verdict)
            return verdict

    async def in_lane(self, key: str, work: Callable[[], Awaitable[None]]) -> None:
        chore = _Chore(work)
        self.lanes.join(key, chore)
        if (error := await chore.verdict) is not None:
            raise error

    async def follow_link(self, name: str, value: str) -> SagaAddress | None:
        return await self.runtime.outages.patiently(partial(self.outbox.links.find, name, value))

    async def _finish(self, key: str, turn: Turn) -> None:
        verdict = await turn.verdict
        if isinstance(verdict, BaseException):
            raise verdict
        if verdict.duplicate and turn.in_doubt is not None:
            verdict.transition = turn.in_doubt  # The mark is this turn's own, and no repeat's.
        elif verdict.duplicate:
            self.runtime.telemetry.count(metrics.DUPLICATES, self.storage.data_type)
        if verdict.dropped is not None:
            record_drop(self.runtime.telemetry, verdict.dropped, saga=self.storage.data_type, saga_key=key)
        if verdict.effects:
            await self.outbox.carry_out(key, verdict.effects)
        if verdict.dead_timeouts:
            await self.outbox.forget_timeouts(verdict.dead_timeouts)
        if verdict.delete:
            turn.incoming.after_ack = partial(self._delete, key)
        if verdict.transition is not None and verdict.transition.saved is not None:
            verdict.transition.saved()

    async def _serve(self, key: str, lane: deque[Turn | _Chore]) -> None:
        if isinstance(chore := lane[0], _Chore):
            lane.popleft()
            error = None
            try:
                await chore.work()
            except Exception as failure:
                error = failure
            if not chore.verdict.done():
                chore.verdict.set_result(error)
            return
        # Taken before the load, or a message could be judged by a state older than itself.
        turns = _take_turns(lane)
        if not turns:
            return
        clock = self.runtime.clock
        began = clock.now()
        try:
            verdicts = await self._play(key, turns)
        except BaseException as error:
            # Even an exit or a failed pytest check must reach the turns, or they would wait for ever.
            if isinstance(error, GeneratorExit):
                raise
            if being_cancelled():
                # If this is no stop, their deliveries must end the worker, and not wait for ever.
                for turn in (*turns, *(it for it in lane if isinstance(it, Turn))):
                    turn.verdict.cancel()
                raise
            again = self._after_failed_round(turns, error)
            lane.extendleft(reversed(again))
            if again and isinstance(error, ConcurrencyError):
                # A long round would keep losing to a busy rival. One message can win, and risks little.
                again[0].alone = True
                lost_saves, jitter = again[0].incoming.lost_saves, self.runtime.random.random()
                pause = pause_after_lost_save(lost_saves, jitter, wasted=clock.now() - began)
                await clock.sleep(pause.total_seconds())
            return
        for turn, verdict in zip(turns, verdicts, strict=False):
            _settle(turn, verdict)
        lane.extendleft(reversed(turns[len(verdicts) :]))

    async def _play(self, key: str, turns: Sequence[Turn]) -> list[Verdict | Exception]:
        try:
            return await self._play_once(key, turns)
        except UnavailableError:
            return await self.runtime.outages.wait_out(partial(self._play_once, key, turns))

    async def _play_once(self, key: str, turns: Sequence[Turn]) -> list[Verdict | Exception]:
        try:
            return await self._rounds.play(key, turns)
        except UnavailableError:
            # The save may have happened. The next load shows its marks if so.
            for turn in turns:
                turn.in_doubt = turn.transition or turn.in_doubt
            raise

    def _after_failed_round(self, turns: list[Turn], error: BaseException) -> list[Turn]:
        """Fail the turns that the retry policy must see, and give those to be decided again here."""
        # A round that ended early lost nothing of the turns that it never reached.
        conflict = isinstance(error, ConcurrencyError | DuplicateSagaError) and any(it.ran for it in turns)
        if conflict:
            self.runtime.telemetry.count(metrics.CONFLICTS, self.storage.data_type)
        again = []
        for turn in turns:
            if conflict and not turn.ran:
                retry = True
            elif isinstance(error, ConcurrencyError):
                retry = turn.incoming.lost_saves < min(_CONFLICTS_IN_PROCESS, turn.conflicts_left - 1)
                turn.incoming.lost_saves += retry
            elif isinstance(error, DuplicateSagaError | UnavailableError) or not isinstance(error, Exception):
                retry = False
            else:
                # One message may be what the store cannot take, and the others should not share its fate.
                retry = turn.alone = len(turns) > 1
            turn.ran, turn.transition = False, None
            if retry:
                again.append(turn)
            else:
                _settle(turn, error)
        return again

    async def _delete(self, key: str) -> None:
        async def delete_if_closed() -> None:
            loaded = await self.storage.load(key)
            if loaded and loaded.bookkeeping and loaded.bookkeeping.closed_at is not None:
                await self.outbox.carry_out(key, self.outbox.unconfirmed(loaded.bookkeeping.effects))
                await self.retention.remove_parts(key, loaded.bookkeeping)
                await self.storage.store.delete(self.storage.data_type, key)
                self.retention.count_drops(key, loaded.bookkeeping)
                self.outbox.uncleared.pop(key, None)

        try:
            await self.in_lane(key, delete_if_closed)
        except Exception as error:
            log.warning("An ended saga could not be deleted", saga_key=key, exc_info=error)


def _take_turns(lane: deque[Turn | _Chore]) -> list[Turn]:
    turns: list[Turn] = []
    while lane and isinstance(turn := lane[0], Turn) and not (turns and (turn.alone or turns[0].alone)):
        lane.popleft()
        if not turn.verdict.done():
            turns.append(turn)
    return turns


def _settle(turn: Turn, verdict: Verdict | BaseException) -> None:
    if not turn.verdict.done():
        turn.verdict.set_result(verdict)
