"""The threads in which a worker process runs users' code. Nothing can cancel one, so they are followed."""

import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import ContextVar
from typing import Any, TypeVar

from servicebus.endpoint.django_connections import HandlerThreads

T = TypeVar("T")

running_check: ContextVar[str | None] = ContextVar("running_check", default=None)
"""The name of the health check that this task runs."""

_SHOWN_FRAMES = 5


class LoopThreads(HandlerThreads):
    """The event loop's default pool, which `asyncio.to_thread` uses. It knows whom each call is for."""

    def __init__(self) -> None:
        super().__init__(thread_name_prefix="asyncio")
        self._checks: dict[int, str | None] = {}
        """For each thread that is in a call, the health check that made it, or None."""

    def submit(self, function: Callable[..., T], /, *arguments: Any, **options: Any) -> Future[T]:
        check = running_check.get()

        def call() -> T:
            self._checks[threading.get_ident()] = check
            try:
                return function(*arguments, **options)
            finally:
                del self._checks[threading.get_ident()]

        return super().submit(call)

    def held_by(self, check: str | None) -> list[int]:
        return [thread for thread, owner in self._checks.copy().items() if owner == check]


def unfinished_handlers(endpoint: str, loop_threads: LoopThreads) -> list[str]:
    """Say where each thread of a handler is. Ask only after the bus has stopped, when idle ones are gone."""
    pooled = [it.ident for it in threading.enumerate() if it.name.startswith(f"servicebus-{endpoint}_")]
    busy = {*pooled, *loop_threads.held_by(None)}
    return [
        " > ".join(
            f"{it.name} ({it.filename}:{it.lineno})" for it in traceback.extract_stack(frame, _SHOWN_FRAMES)
        )
        for thread, frame in sys._current_frames().items()  # noqa: SLF001
        if thread in busy
    ]
