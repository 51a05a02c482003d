"""Sending from synchronous code."""

import asyncio
import atexit
import contextvars
import os
import threading
from collections.abc import Callable, Coroutine, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from datetime import timedelta
from typing import Any
from uuid import UUID

from servicebus.endpoint.outbox import AT_ONCE, Caller, OutboxSender, run_here
from servicebus.endpoint.session import Session
from servicebus.endpoint.shared import SharedSession
from servicebus.pipeline.context import refuse_inside_handler
from servicebus.telemetry.recorder import with_trace


class _Background:
    """One process's thread, event loop and connection. None of them starts before it is needed."""

    def __init__(self, endpoint: str, connect: Callable[[], AbstractAsyncContextManager[Session]]) -> None:
        self._shared = SharedSession(endpoint, connect)
        self._lock = threading.Lock()
        self._running: tuple[asyncio.AbstractEventLoop, threading.Thread] | None = None
        self._calls: set[asyncio.Task[Any]] = set()
        self._held = False

    def call(self, work: Callable[[Session], Coroutine[Any, Any, None]]) -> None:
        with self._lock:
            if self._running is None:
                loop = asyncio.new_event_loop()
                self._running = (
                    loop,
                    threading.Thread(target=loop.run_forever, name="servicebus-sender", daemon=True),
                )
                self._running[1].start()
            # In a context of its own, so that the connection does not keep the first caller's.
            result = contextvars.Context().run(
                asyncio.run_coroutine_threadsafe, self._do(work), self._running[0]
            )
        result.result()

    def close(self) -> None:
        with self._lock:
            if self._running is None:
                return
            (loop, thread), self._running = self._running, None
            try:
                asyncio.run_coroutine_threadsafe(self._disconnect(), loop).result()
            finally:
                loop.call_soon_threadsafe(loop.stop)
                thread.join()
                loop.close()

    async def _do(self, work: Callable[[Session], Coroutine[Any, Any, None]]) -> None:
        if (task := asyncio.current_task()) is not None:
            self._calls.add(task)
            task.add_done_callback(self._calls.discard)
        session = await self._shared.enter()
        try:
            await work(session)
        finally:
            # The first call's hold is what keeps the connection open until `close`.
            if self._held or getattr(session.adapters.transport, "_connects_for_each_send", False):
                await self._shared.leave()
            else:
                self._held = True

    async def _disconnect(self) -> None:
        if self._calls:
            await asyncio.wait(self._calls)
        if self._held:
            self._held = False
            await self._shared.leave()


class BlockingSender:
    """`send` and `publish` that block. It connects at the first call, and again in each forked child."""

    def __init__(
        self, endpoint: str, connect: Callable[[], AbstractAsyncContextManager[Session]], outbox: OutboxSender
    ) -> None:
        self._endpoint = endpoint
        self._outbox = outbox
        self._connect = connect
        self._by_pid: dict[int, _Background] = {}

    def send(
        self,
        message: object,
        *,
        to: str | Sequence[str] | None = None,
        then: Sequence[str] | None = None,
        after: timedelta | None = None,
        message_id: str | UUID | None = None,
        headers: Mapping[str, str] | None = None,
        transaction: object = AT_ONCE,
        immediate: bool = False,
    ) -> None:
        """Send as `Bus.send` does, and block until the broker has the message."""
        if not immediate:
            refuse_inside_handler("send")
        if transaction is not AT_ONCE:
            caller = Caller(transaction, blocking=True)
            run_here(self._outbox.send(caller, message, to, then, after, message_id, headers))
            return
        headers = with_trace(headers)  # Here, since the sending thread does not see the caller's span.
        self._background().call(lambda session: session.send(message, to, then, after, message_id, headers))

    def publish(
        self,
        message: object,
        *,
        message_id: str | UUID | None = None,
        headers: Mapping[str, str] | None = None,
        transaction: object = AT_ONCE,
        immediate: bool = False,
    ) -> None:
        """Publish as `Bus.publish` does, and block until the broker has the message."""
        if not immediate:
            refuse_inside_handler("publish")
        if transaction is not AT_ONCE:
            run_here(self._outbox.publish(Caller(transaction, blocking=True), message, message_id, headers))
            return
        headers = with_trace(headers)
        self._background().call(lambda session: session.publish(message, message_id, headers))

    def close(self) -> None:
        """Disconnect, as happens by itself at exit. A later call connects again."""
        if (background := self._by_pid.get(os.getpid())) is not None:
            background.close()

    def _background(self) -> _Background:
        if (pid := os.getpid()) not in self._by_pid:
            self._by_pid.setdefault(pid, _Background(self._endpoint, self._connect))
            atexit.register(self.close)
        return self._by_pid[pid]
