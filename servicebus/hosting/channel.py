"""What a supervisor and its workers tell each other, on three pipes.

The supervisor writes `Settings` once and keeps that pipe open: its end is how a worker learns that the
supervisor has died. The worker writes a `Report` every second from its event loop, so silence means that the
loop is stuck. Both are lines of JSON. A byte on the third pipe asks for a report with the stores' gauges.
"""

import os
import select
from contextlib import suppress
from enum import StrEnum
from typing import Final

import msgspec

from servicebus.hosting.output import LogFormat, LogLevel
from servicebus.telemetry.health import Health
from servicebus.telemetry.tally import Series

REPORT_SECONDS: Final = 1.0
CUT_SHORT: Final = 70
"""The exit code of a worker that stopped while a handler's thread was still running."""


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    """These go through the pipe, because any user of the machine can read a command line."""

    target: str
    workers: int = 1
    transport: str | None = None
    store: str | None = None
    log_level: LogLevel = LogLevel.INFO
    log_format: LogFormat = LogFormat.AUTO
    watched: bool = False
    """Whether there is a health port. Without one, nobody would see metrics or health checks."""
    django_path: list[str] | None = None
    """Under `manage.py`, this is its import path, and the worker sets Django up too."""


class Cause(StrEnum):
    IMPORT = "import"
    CONFIGURATION = "configuration"
    UNAVAILABLE = "unavailable"
    UNEXPECTED = "unexpected"


class Fault(msgspec.Struct, frozen=True):
    """A fault says why a worker is about to exit."""

    cause: Cause
    text: str


class Report(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Each report replaces the last, but for its metrics."""

    ready: bool = False
    shutdown_seconds: float = 0.0
    fault: Fault | None = None
    checks: dict[str, Health] = {}
    counts: list[Series] = []
    """Since the last report."""
    gauges: list[Series] | None = None
    """Only when they were asked for."""
    stalled: list[Series] = []
    """The watchdog's gauges, which are this worker's own."""


def encode(value: Settings | Report) -> bytes:
    return msgspec.json.encode(value) + b"\n"


class Reporter:
    """The worker's end of the reports. A supervisor that does not read them must not hold up its work."""

    def __init__(self, pipe: int) -> None:
        os.set_blocking(pipe, False)
        self._pipe = pipe
        self._unsent = bytearray()

    def send(self, report: Report) -> None:
        self._unsent += encode(report)
        self._write(REPORT_SECONDS)

    def caught_up(self) -> bool:
        """Ask before making a report, so that they do not pile up."""
        self._write(0)
        return not self._unsent

    def _write(self, patience: float) -> None:
        while self._unsent and select.select([], [self._pipe], [], patience)[1]:
            with suppress(BlockingIOError):
                del self._unsent[: os.write(self._pipe, self._unsent)]
