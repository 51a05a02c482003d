"""What a supervisor and its workers tell each other, on three pipes.

The supervisor writes `Settings` once and keeps that pipe open: its end is how a worker learns that the
supervisor has died. The worker writes a `Report` every second from its event loop, so silence means that the
loop is stuck. Both are lines of JSON. A byte on the third pipe asks for a report with the stores' gauges.
"""

from enum import StrEnum
from typing import Final

import msgspec

from servicebus.hosting.output import LogFormat, LogLevel
from servicebus.telemetry.health import Health
from servicebus.telemetry.tally import Series

REPORT_SECONDS: Final = 1.0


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


def encode(value: Settings | Report) -> bytes:
    return msgspec.json.encode(value) + b"\n"
