"""Blocking calls get a thread of their own, since a handler's hung calls can fill the event loop's pool."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self, TypeVarTuple

from servicebus.drivers.batching import Result
from servicebus.drivers.threads import in_thread

Arguments = TypeVarTuple("Arguments")


class OwnThread:
    """It runs its calls in order, and each to its end, even if the caller is cancelled."""

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(1, thread_name_prefix="servicebus-sqlite-call")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._executor.shutdown(wait=False)

    async def run(self, call: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result:
        return await _outcome_of(self._executor.submit(call, *arguments))


async def on_own_thread(call: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result:
    return await _outcome_of(in_thread("servicebus-sqlite-call", lambda: call(*arguments)))


async def _outcome_of(call: Future[Result]) -> Result:
    outcome = asyncio.wrap_future(call)
    # Nobody is left to hear the error of a call whose caller was cancelled.
    outcome.add_done_callback(lambda done: done.cancelled() or done.exception())
    await asyncio.wait([outcome])
    return outcome.result()
