"""A message is a unit of work: the context variables that its code sets belong to it alone."""

import sys
from collections.abc import Awaitable, Generator
from contextvars import Context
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
