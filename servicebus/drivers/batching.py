"""Concurrent calls share one round trip."""

import asyncio
import concurrent.futures
import contextvars
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any, Generic, TypeAlias, TypeVar

Call = TypeVar("Call")
Result = TypeVar("Result")
Verdict: TypeAlias = asyncio.Future[Any] | concurrent.futures.Future[Any]


class Batcher(Generic[Call, Result]):
    """Calls that come during a round trip share the next one. Nothing waits on a timer.

    `run` gives one verdict per call, in order: a result, or an exception for that call alone. If it raises,
    every call of the batch gets the error.

    With `verdicts_per_turn`, only so many callers are woken in each turn of the event loop. What the first
    ones ask of a server is then under way while the rest still work. Woken together, they would all move in
    step, and the program and its servers would take turns to be idle.
    """

    def __init__(
        self,
        run: Callable[[Sequence[Call]], Awaitable[Sequence[Result | Exception]]],
        *,
        name: str,
        max_size: int = 1000,
        verdicts_per_turn: int | None = None,
    ) -> None:
        self._run = run
        self._name = name
        self._max_size = max_size
        self._verdicts_per_turn = verdicts_per_turn or max_size
        self._waiting: deque[tuple[Call, asyncio.Future[Result]]] = deque()
        self._task: asyncio.Task[None] | None = None

    def submit(self, call: Call) -> asyncio.Future[Result]:
        loop = asyncio.get_running_loop()
        verdict: asyncio.Future[Result] = loop.create_future()
        self._waiting.append((call, verdict))
        if self._task is None:
            # A fresh context, or the task would log under the message that happened to start it.
            self._task = loop.create_task(self._work(), name=self._name, context=contextvars.Context())
        return verdict

    async def drain(self) -> None:
        """Wait until every call submitted so far has its verdict."""
        if self._task is not None:
            await asyncio.wait([self._task])

    async def _work(self) -> None:
        batch: list[tuple[Call, asyncio.Future[Result]]] = []
        try:
            while self._waiting:
                batch = [self._waiting.popleft() for _ in range(min(len(self._waiting), self._max_size))]
                await self._settle(batch)
        finally:
            self._task = None
            for _, verdict in (*batch, *self._waiting):
                verdict.cancel()
            self._waiting.clear()

    async def _settle(self, batch: list[tuple[Call, asyncio.Future[Result]]]) -> None:
        try:
            outcomes = await self._run([call for call, _ in batch])
        except Exception as error:
            outcomes = [error] * len(batch)
        verdicts = list(zip((verdict for _, verdict in batch), outcomes, strict=True))
        for start in range(0, len(verdicts), self._verdicts_per_turn):
            if start:
                await asyncio.sleep(0)
            resolve(verdicts[start : start + self._verdicts_per_turn])


def resolve(outcomes: Iterable[tuple[Verdict, object]]) -> None:
    """Give each caller that still waits its result, or its exception."""
    for verdict, outcome in outcomes:
        if verdict.done():
            continue
        if isinstance(outcome, Exception):
            verdict.set_exception(outcome)
        else:
            verdict.set_result(outcome)
