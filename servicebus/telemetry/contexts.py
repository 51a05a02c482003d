"""A message is a unit of work: the context variables that its code sets belong to it alone."""

import asyncio
import sys
from collections.abc import Awaitable, Callable, Generator
from concurrent.futures import Executor, Future
from contextvars import Context
from importlib import import_module
from typing import Any, TypeVar

from servicebus.telemetry import sentry

T = TypeVar("T")

_UNSET = object()


def branch(parent: Context, *, new_unit: bool = False) -> Context:
    """Give a context that begins as its parent is, and whose changes never reach it."""
    context = parent.copy()
    if sentry.SDK in sys.modules and sentry.in_use():  # The first test spares most programs a call.
        context.run(sentry.fork_scopes, new_unit)
    return context


def adopt(context: Context) -> None:
    """Take on what was set in a copy of this context, as if its code had run here."""
    for variable, value in context.items():
        if variable.get(_UNSET) is not value:
            variable.set(value)


def django_is_set_up() -> bool:
    settings = getattr(sys.modules.get("django.conf"), "settings", None)
    return settings is not None and bool(settings.configured)


def run_in_thread(threads: Executor, context: Context, call: Callable[[], T]) -> asyncio.Future[T]:
    if not django_is_set_up():
        return asyncio.get_running_loop().run_in_executor(threads, context.run, call)

    # Django's language and time zone are in variables that only asgiref can move to another thread.
    def contained() -> Future[T]:
        # Or else the handler's `async_to_sync` would run on our loop, where one blocking call stops all.
        asgiref.SyncToAsync.threadlocal.main_event_loop = None
        result: Future[T] = Future()
        try:
            result.set_result(call())
        except BaseException as error:  # A task would let SystemExit end the event loop.
            result.set_exception(error)
        return result

    def tell(task: asyncio.Task[Future[T]]) -> None:
        if task.cancelled() or ended.cancelled():
            ended.cancel()
        elif error := task.exception() or task.result().exception():
            ended.set_exception(error)
        else:
            ended.set_result(task.result().result())

    ended: asyncio.Future[T] = asyncio.Future()
    work = import_module("asgiref.sync").sync_to_async(contained, thread_sensitive=False, executor=threads)()
    asyncio.create_task(work, context=context).add_done_callback(tell)
    return ended


class Within(Generator[Any, Any, T]):
    """This awaits work in another context. It needs no task, and so no turn of the event loop."""

    __slots__ = ("_run", "_steps", "work")

    def __init__(self, context: Context, work: Awaitable[T]) -> None:
        self.work = work
        self._run = context.run
        self._steps = work.__await__()

    def __await__(self) -> Generator[Any, Any, T]:
        return self

    def __next__(self) -> Any:
        return self._run(next, self._steps)

    def send(self, value: Any, /) -> Any:
        return self._run(self._steps.send, value)

    def throw(self, *error: Any) -> Any:
        return self._run(self._steps.throw, *error)

    def close(self) -> None:
        self._run(self._steps.close)
