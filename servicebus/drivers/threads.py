"""Threads that stay real when gevent has patched the standard library, and that work while Python exits.

Under gevent a `threading.Thread` is a greenlet. An event loop in one would count as running in all the others
of its real thread, and Django would refuse their queries.
"""

import asyncio
import importlib
import queue
import sys
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from contextvars import Context
from functools import partial
from typing import Any, TypeVar

T = TypeVar("T")


def _gevent() -> Any:
    """Give gevent if it has replaced threads, and otherwise None."""
    monkey = sys.modules.get("gevent.monkey")
    return sys.modules["gevent"] if monkey and monkey.is_module_patched("threading") else None


class ThreadResult(Future[T]):
    thread: threading.Thread | None = None
    """Under gevent there is none."""

    def join(self) -> None:
        """The result comes a moment before the thread ends. Wait for that too."""
        if self.thread is not None:
            self.thread.join()


def in_thread(name: str, work: Callable[[], T]) -> ThreadResult[T]:
    """Do the work in a new daemon thread, which keeps no variable of the request that needed it."""
    future = ThreadResult[T]()
    future.set_running_or_notify_cancel()
    gevent = _gevent()

    def run() -> None:
        try:
            try:
                result = work()
            finally:
                # Before anyone hears of the end: Python crashes if it exits while a thread is in a greenlet.
                if gevent is not None:
                    gevent.get_hub().destroy(destroy_loop=True)
        except BaseException as error:
            future.set_exception(error)
        else:
            future.set_result(result)

    if gevent is None:
        future.thread = threading.Thread(target=run, name=name, daemon=True)
        Context().run(future.thread.start)
    else:
        gevent.monkey.get_original("_thread", "start_new_thread")(run, ())
    return future


def new_queue() -> "queue.SimpleQueue[Any]":
    """Give a queue between real threads. A wait for it holds up all the greenlets of its thread."""
    gevent = _gevent()
    kind = queue.SimpleQueue if gevent is None else gevent.monkey.get_original("queue", "SimpleQueue")
    return kind()


def wait_for(future: Future[T]) -> T:
    """Give the result of another thread's work. This thread's other greenlets run meanwhile."""
    if (gevent := _gevent()) is not None:
        # A patched lock is no safe way to wake a greenlet from another thread, but this watcher is.
        done, watcher = importlib.import_module("gevent.event").Event(), gevent.get_hub().loop.async_()
        watcher.start(lambda: (watcher.close(), done.set()))
        future.add_done_callback(lambda _: watcher.send())
        done.wait()
    return future.result()


class _ThreadPerCall(ThreadPoolExecutor):
    """A pool refuses work once the main thread has ended, although other threads may still want to send."""

    def submit(self, function: Callable[..., T], /, *arguments: Any, **options: Any) -> Future[T]:
        return in_thread("servicebus-call", partial(function, *arguments, **options))


def run_loop(work: Coroutine[Any, Any, T]) -> T:
    """Run the work on an event loop of its own, in a thread from `in_thread`."""
    # Not `asyncio.run`, which starts a thread as it ends. Python 3.12 refuses that at exit.
    with closing(asyncio.new_event_loop()) as loop:
        loop.set_default_executor(_ThreadPerCall())
        try:
            return loop.run_until_complete(work)
        finally:
            for task in (left := asyncio.all_tasks(loop)):
                task.cancel()
            if left:
                loop.run_until_complete(asyncio.wait(left))
