"""A blocking driver's transaction belongs to one thread, so all of it runs there: begin, handler and save."""

import asyncio
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import partial
from queue import SimpleQueue
from typing import Any, Final, TypeVar

from servicebus.pipeline.admission import Place

T = TypeVar("T")

_LET_GO_SECONDS: Final = 1.0


class _PinnedThread(Executor):
    def __init__(self) -> None:
        self.calls: SimpleQueue[tuple[Future[Any], Callable[[], object]] | None] = SimpleQueue()

    def submit(self, function: Callable[..., T], /, *arguments: Any, **options: Any) -> Future[T]:
        result: Future[T] = Future()
        self.calls.put((result, partial(function, *arguments, **options)))
        return result

    def serve(self) -> object:
        while (next_call := self.calls.get()) is not None:
            result, call = next_call
            if result.set_running_or_notify_cancel():
                try:
                    result.set_result(call())
                except BaseException as error:
                    result.set_exception(error)
        return None


@asynccontextmanager
async def pinned(threads: Executor, place: Place | None) -> AsyncIterator[Executor]:
    """Keep one of the threads for the block. It runs what it is given in order, even after the block."""
    if not isinstance(threads, ThreadPoolExecutor):
        yield threads  # It is a test's own thread, and there is only one.
        return
    thread = _PinnedThread()
    ended = asyncio.get_running_loop().run_in_executor(threads, thread.serve)
    if place is not None:
        place.thread = ended
    try:
        yield thread
    finally:
        thread.calls.put(None)
        # It ends at once, unless a handler that has timed out still runs in it.
        await asyncio.wait([ended], timeout=_LET_GO_SECONDS)
