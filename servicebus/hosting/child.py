"""A worker process, as its supervisor sees it."""

import asyncio
import os
import signal
import sys
import time
import uuid
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager, suppress

import msgspec

from servicebus.hosting.channel import CUT_SHORT, Report, Settings, encode
from servicebus.hosting.metrics import Totals
from servicebus.logs import get_logger

_RESOURCE = "OTEL_RESOURCE_ATTRIBUTES"
_INSTANCE = "service.instance.id"
_DYING_SECONDS = 5.0

log = get_logger(__name__)


class Child:
    def __init__(
        self,
        process: asyncio.subprocess.Process,
        reports: int,
        asks: int,
        on_ready: Callable[["Child"], None],
        totals: Totals,
    ) -> None:
        self._process = process
        self._reports = reports
        self._asks = asks
        self._on_ready = on_ready
        self._totals = totals
        self._unread = b""
        self.report: Report | None = None
        """None until the worker has imported the bus."""
        self.heard_at = time.monotonic()
        self.ready_at: float | None = None

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def running(self) -> bool:
        return self._process.returncode is None

    @property
    def cut_threads_short(self) -> bool:
        return self._process.returncode == CUT_SHORT

    @property
    def ending(self) -> str:
        code = self._process.returncode or 0
        return f"exit code {code}" if code >= 0 else f"signal {-code} ({signal.strsignal(-code)})"

    async def wait(self) -> None:
        await self._process.wait()
        self.read_reports()

    def drain(self) -> None:
        if self.running:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGTERM)

    def kill(self) -> None:
        """End the worker and every process that its handlers started."""
        # macOS refuses to signal a group that holds only zombies.
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)

    def ask_for_gauges(self) -> None:
        with suppress(BlockingIOError, BrokenPipeError):
            os.write(self._asks, b"?")

    def read_reports(self) -> None:
        with suppress(BlockingIOError):
            while data := os.read(self._reports, 65536):
                *lines, self._unread = (self._unread + data).split(b"\n")
                for line in lines:
                    self._accept(msgspec.json.decode(line, type=Report))
            asyncio.get_running_loop().remove_reader(self._reports)

    def _accept(self, report: Report) -> None:
        self.report, self.heard_at = report, time.monotonic()
        self._totals.hear(report)
        if report.ready and self.ready_at is None:
            self.ready_at = self.heard_at
            self._on_ready(self)


@asynccontextmanager
async def spawn(
    settings: Settings, on_ready: Callable[[Child], None], totals: Totals
) -> AsyncIterator[Child]:
    """Start a worker. Nothing of it outlives the block."""
    loop = asyncio.get_running_loop()
    with ExitStack() as ours:
        with ExitStack() as theirs:
            their_lifeline, lifeline = _pipe(reader=theirs, writer=ours)
            reports, their_reports = _pipe(reader=ours, writer=theirs)
            their_asks, asks = _pipe(reader=theirs, writer=ours)
            os.write(lifeline, encode(settings))
            # In a session of its own, Ctrl-C reaches only the supervisor, which decides what it means.
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-u", "-m", "servicebus.hosting.worker"),
                *(str(their_lifeline), str(their_reports), str(their_asks)),
                pass_fds=(their_lifeline, their_reports, their_asks),
                start_new_session=True,
                env={**os.environ, _RESOURCE: _own_resource()} if settings.workers > 1 else None,
            )
        child = Child(process, reports, asks, on_ready, totals)
        os.set_blocking(reports, False)
        os.set_blocking(asks, False)
        loop.add_reader(reports, child.read_reports)
        try:
            yield child
        finally:
            loop.remove_reader(reports)
            child.kill()
            # Even a killed process stays while it waits for a disk that has hung.
            try:
                await asyncio.wait_for(process.wait(), _DYING_SECONDS)
            except TimeoutError:
                log.error("Worker was killed and has not ended; going on without it", pid=child.pid)


def _own_resource() -> str:
    """OpenTelemetry's resource for one of several workers. Under one id, their counters overwrite each other.

    It goes in the environment because `opentelemetry-instrument` sets the SDK up before any of our code runs.
    """
    pairs = (item.partition("=") for item in os.environ.get(_RESOURCE, "").split(","))
    attributes = {name.strip(): value.strip() for name, equals, value in pairs if equals}
    shared, own = attributes.get(_INSTANCE), uuid.uuid4()
    attributes[_INSTANCE] = f"{shared}-{own.hex[:8]}" if shared else str(own)
    return ",".join(f"{name}={value}" for name, value in attributes.items())


def _pipe(*, reader: ExitStack, writer: ExitStack) -> tuple[int, int]:
    reading, writing = os.pipe()
    reader.callback(os.close, reading)
    writer.callback(os.close, writing)
    return reading, writing
