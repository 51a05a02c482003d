"""Sending from synchronous code."""

import asyncio
import atexit
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, suppress
from contextvars import Context
from datetime import timedelta
from typing import Any, NamedTuple
from uuid import UUID

from servicebus.drivers.threads import in_thread, new_queue, run_loop, wait_for
from servicebus.endpoint.composing import compose_publish, compose_send
from servicebus.endpoint.outbox import AT_ONCE, Caller, OutboxSender, run_here
from servicebus.endpoint.session import Session
from servicebus.endpoint.shared import SharedSession
from servicebus.errors import UnavailableError
from servicebus.messages.envelope import Envelope
from servicebus.pipeline.context import refuse_inside_handler


class _Running(NamedTuple):
    loop: asyncio.AbstractEventLoop
    closing: asyncio.Event
    ended: Future[None]


class _Background:
    """One process's thread, event loop and connection. None of them starts before it is needed."""

    def __init__(self, endpoint: str, connect: Callable[[], AbstractAsyncContextManager[Session]]) -> None:
        self._shared = SharedSession(endpoint, connect)
        self._lock = threading.Lock()
        self._running: _Running | None = None
        self._calls: set[asyncio.Task[Any]] = set()
        self._held = False

    def post(self, envelopes: list[Envelope]) -> None:
        with self._lock:
            running = self._running = self._running or self._start()
            # In a context of its own, so that the connection does not keep the first caller's.
            posted = Context().run(asyncio.run_coroutine_threadsafe, self._post(envelopes), running.loop)
        wait_for(posted)

    def close(self) -> None:
        with self._lock:
            running, self._running = self._running, None
            if running is not None:
                running.loop.call_soon_threadsafe(running.closing.set)
                wait_for(running.ended)

    def _start(self) -> _Running:
        loops, closing = new_queue(), asyncio.Event()

        async def serve() -> None:
            loops.put(asyncio.get_running_loop())
            await closing.wait()
            await self._disconnect()

        ended = in_thread("servicebus-sender", lambda: run_loop(serve()))
        ended.add_done_callback(lambda _: loops.put(None))
        if (loop := loops.get()) is None:
            ended.result()  # It raises what kept the loop from starting.
        return _Running(loop, closing, ended)

    async def _post(self, envelopes: list[Envelope]) -> None:
        if (task := asyncio.current_task()) is not None:
            self._calls.add(task)
            task.add_done_callback(self._calls.discard)
        session = await self._shared.enter()
        try:
            await session.sender.post_each(envelopes)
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
        # It is composed here, so that outgoing middleware sees the caller's variables and span.
        messages = self._outbox.compose(compose_send, (message, to, then, after, message_id, headers))
        self._background().post([outgoing.envelope() for outgoing in messages])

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
        for outgoing in self._outbox.compose(compose_publish, (message, message_id, headers)):
            self._background().post(outgoing.envelopes())

    def close(self) -> None:
        """Disconnect, as happens by itself at exit. A later call connects again."""
        if (background := self._by_pid.get(os.getpid())) is not None:
            background.close()

    def _close_at_exit(self) -> None:
        # Each send has had its answer, so nothing is lost if the broker is gone by now.
        with suppress(UnavailableError):
            self.close()

    def _background(self) -> _Background:
        if (pid := os.getpid()) not in self._by_pid:
            self._by_pid.setdefault(pid, _Background(self._endpoint, self._connect))
            atexit.register(self._close_at_exit)
        return self._by_pid[pid]
