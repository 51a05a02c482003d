"""An I/O thread owns one AMQP connection, and carries the traffic between it and the event loop.

Jobs go to the thread and reports come back, both in order and with one wake-up for each batch. The thread
keeps the heartbeats going however long the loop is busy. It connects when a job needs a connection.
"""

import asyncio
import contextlib
import contextvars
import math
import os
import socket
import threading
from collections import deque
from collections.abc import Callable
from time import monotonic
from typing import Any, Generic, Protocol, TypeVar

import tenacity
from amqp.exceptions import AMQPError, ChannelError

from servicebus.errors import BrokerUnavailableError, ConfigurationError, ServiceBusError, UsageError
from servicebus.logs import get_logger
from servicebus.transports.rabbitmq.connection import AmqpConnection
from servicebus.transports.rabbitmq.dialing import dial, reason_of
from servicebus.transports.rabbitmq.settings import Settings
from servicebus.transports.rabbitmq.topology import at_queue_limit

Result = TypeVar("Result")

log = get_logger("servicebus.rabbitmq")

_RECONNECT_ATTEMPTS = 4


class Job(Protocol):
    """Both methods are called on the I/O thread."""

    def run(self, broker: AmqpConnection) -> None: ...

    def fail(self, error: Exception) -> None: ...


class IoThread:
    def __init__(self, settings: Settings, purpose: str, *, admitted: bool = False) -> None:
        """`admitted` says that the broker has taken this login before, so that a refusal is an outage."""
        self.settings = settings
        self.started = False
        """Once a worker has passed its checks, a refused request is an outage too."""
        self.reconnected_at = -math.inf
        self._admitted = admitted
        self.loop = asyncio.get_running_loop()
        self._purpose = purpose
        self._pid = os.getpid()
        self._jobs: deque[Job] = deque()
        self._chores: deque[Callable[[], None]] = deque()
        self._reports: list[tuple[Callable[..., object], tuple[Any, ...]]] = []
        self._wake_due = False
        self._closing = threading.Event()
        self._ended: asyncio.Future[None] = self.loop.create_future()
        self._waker: socket.socket | None = None
        self._broker: AmqpConnection | None = None
        self._address: int | None = None

    # On the event loop.

    @property
    def inherited(self) -> bool:
        """A forked child inherits a copy, whose sockets are the parent's."""
        return os.getpid() != self._pid

    def submit(self, job: Job) -> None:
        if self.inherited:
            raise UsageError("This RabbitMQ connection was opened before a fork. Open one in this process.")
        if self._closing.is_set():
            raise UsageError("This RabbitMQ connection is closed. Use it inside its `async with` block.")
        if self._waker is None:
            self._waker, woken = socket.socketpair()
            self._waker.setblocking(False)
            name = f"servicebus-rabbitmq-{self._purpose}"
            threading.Thread(target=self._work, args=(woken,), name=name, daemon=True).start()
        self._jobs.append(job)
        self._wake_soon()

    def call(self, function: Callable[[AmqpConnection], Result]) -> asyncio.Future[Result]:
        """Run the function on the thread, once there is a connection."""
        call = _Call(self, function)
        self.submit(call)
        return call.future

    def add_chore(self, job: Callable[[], None]) -> None:
        """Run this on the thread, ahead of any job. No connection is opened for it."""
        if not (self.inherited or self.loop.is_closed()):
            self._chores.append(job)
            self._wake_soon()

    async def finish_chore(self, job: Callable[[], None]) -> None:
        """Add a chore, and wait for it. Without a connection there is nothing to wait for."""
        if self.inherited or self._closing.is_set():
            return
        done: asyncio.Future[None] = self.loop.create_future()

        def run() -> None:
            try:
                with contextlib.suppress(ChannelError):
                    job()
            finally:
                self.report(settle, done, None)

        self.add_chore(run)
        if self._broker is not None:
            await done

    async def aclose(self) -> None:
        if self.inherited:
            return
        self._closing.set()
        if self._waker is not None:
            self._wake()  # closing alone would not do, if a forked child has a copy
            self._waker.close()
            await asyncio.shield(self._ended)

    def _wake_soon(self) -> None:
        if not self._wake_due:
            self._wake_due = True
            self.loop.call_soon(self._wake)

    def _wake(self) -> None:
        self._wake_due = False
        if self._waker is not None:
            with contextlib.suppress(OSError):  # it is awake already, or has ended
                self._waker.send(b"!")

    # On the I/O thread.

    def report(self, function: Callable[..., object], *arguments: object) -> None:
        """Call the function on the event loop."""
        self._reports.append((function, arguments))

    def submit_again(self, job: Job) -> None:
        self._jobs.append(job)

    def lost(self, error: Exception) -> BrokerUnavailableError:
        return BrokerUnavailableError(
            f"RabbitMQ at {self.settings.where} was interrupted: {reason_of(error)}. Try again."
        )

    def _send_reports(self) -> None:
        if self._reports:
            reports, self._reports = self._reports, []
            try:
                self.loop.call_soon_threadsafe(_deliver, reports, context=contextvars.Context())
            except RuntimeError:  # the loop has closed, so nobody is left to use the connection
                self._closing.set()

    def _work(self, woken: socket.socket) -> None:
        with woken:
            while not self._closing.is_set():
                try:
                    self._run_jobs()
                    if self._closing.is_set():
                        break
                    if self._broker is not None:
                        self._broker.poll(waker=woken)
                    elif not self._chores:
                        self._send_reports()
                        woken.recv(4096)
                except Exception as error:
                    self._drop(error)
            self._shut_down()

    def _run_jobs(self) -> None:
        self._run_chores()
        while self._jobs:
            if self._broker is None and not self._connect():
                return
            assert self._broker is not None
            job = self._jobs.popleft()
            try:
                job.run(self._broker)
            except ServiceBusError as error:
                job.fail(error)
            except ChannelError as error:
                job.fail(self._refused(error))
            except Exception as error:
                job.fail(self.lost(error))
                self._drop(error)
            self._run_chores()

    def _run_chores(self) -> None:
        while self._chores:
            self._chores.popleft()()

    def _refused(self, error: ChannelError) -> Exception:
        if error.reply_code not in (403, 405, 406):
            return self.lost(error)
        reason = reason_of(error)
        remedy = "Check that name, and the user's permissions."
        if at_queue_limit(reason):
            remedy = "Raise the virtual host's max-queues, or delete queues."
        kind = BrokerUnavailableError if self.started else ConfigurationError
        return kind(f"RabbitMQ refused a request: {reason}. {remedy}")

    def _connect(self) -> bool:
        """A first connection fails at once, so that a wrong URL does. Later ones ride out a blip."""
        self._run_chores()
        self._send_reports()
        again = self._address is not None
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(BrokerUnavailableError),
            wait=tenacity.wait_random_exponential(multiplier=0.2),
            stop=tenacity.stop_after_attempt(_RECONNECT_ATTEMPTS if again else 1)
            | tenacity.stop_after_delay(self.settings.connect_timeout)
            | tenacity.stop_when_event_set(self._closing),
            reraise=True,
        )
        # The address that was in use is the likeliest to be down, so it goes last.
        first = 0 if self._address is None else self._address + 1
        try:
            connection, self._address = retrying(dial, self.settings, self._purpose, first)
        except Exception as error:
            if self._admitted and isinstance(error, ConfigurationError):
                error = BrokerUnavailableError(str(error))
            self._fail_jobs(error if isinstance(error, ServiceBusError) else self.lost(error))
            return False
        self._admitted = True
        self._broker = AmqpConnection(
            connection, reply_timeout=self.settings.reply_timeout, before_waiting=self._send_reports
        )
        if again:
            self.reconnected_at = monotonic()
            address = self.settings.addresses[self._address].netloc
            log.info("Reconnected to RabbitMQ", broker=address, purpose=self._purpose)
        return True

    def _fail_jobs(self, error: Exception) -> None:
        while self._jobs:
            # One each, because an exception gathers the traceback of everyone who awaits it.
            self._jobs.popleft().fail(type(error)(*error.args))

    def _drop(self, error: Exception) -> None:
        broker, self._broker = self._broker, None
        if broker is not None:
            broker.abandon(error)
        if not self._closing.is_set():
            log.warning(
                "Lost the connection to RabbitMQ",
                reason=reason_of(error),
                purpose=self._purpose,
                exc_info=not isinstance(error, OSError | AMQPError),
            )

    def _shut_down(self) -> None:
        closed = BrokerUnavailableError("The connection to RabbitMQ was closed before the broker answered.")
        try:
            if self._broker is not None:
                self._broker.error = ConnectionAbortedError("the connection was closed from this end")
                with contextlib.suppress(OSError, AMQPError):
                    self._run_chores()
                    self._broker.close()
                self._drop(closed)
        finally:
            self._run_chores()
            self._fail_jobs(closed)
            self.report(settle, self._ended, None)
            self._send_reports()


def settle(future: asyncio.Future[Any], outcome: object) -> None:
    if future.done():
        return
    if isinstance(outcome, Exception):
        future.set_exception(outcome)
    else:
        future.set_result(outcome)


def _deliver(reports: list[tuple[Callable[..., object], tuple[Any, ...]]]) -> None:
    for function, arguments in reports:
        function(*arguments)


class _Call(Generic[Result]):
    def __init__(self, io: IoThread, function: Callable[[AmqpConnection], Result]) -> None:
        self._io = io
        self._function = function
        self.future: asyncio.Future[Result] = io.loop.create_future()

    def run(self, broker: AmqpConnection) -> None:
        if not self.future.cancelled():
            self._io.report(settle, self.future, self._function(broker))

    def fail(self, error: Exception) -> None:
        self._io.report(settle, self.future, error)
