"""A process's log: everything that goes through `logging` or structlog, as text or as JSON lines."""

import json
import logging
import math
import re
import sys
import threading
from collections.abc import Mapping
from enum import StrEnum
from types import TracebackType
from typing import Any

import structlog
from structlog.typing import EventDict, Processor

from servicebus.drivers.urls import redact
from servicebus.logs import get_logger

# Control characters, line separators, the marks that reorder text, and halves of surrogate pairs.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_SECRET_NAME = re.compile(r"(?i)(password|passwd|secret)$")
_DEEPEST = 8
# At debug level the drivers log whole commands and frames, with users' data in them.
_QUIET = ("amqp", "kombu", "psycopg", "pymongo", "redis", "watchfiles")

log = get_logger(__name__)


class LogFormat(StrEnum):
    AUTO = "auto"
    TEXT = "text"
    JSON = "json"


class LogLevel(StrEnum):
    DEBUG = "debug"
    INFO = "info"
    WARNING = "warning"
    ERROR = "error"


def printable(text: str) -> str:
    """Make one line that a terminal shows as it is, with no password."""
    return _UNPRINTABLE.sub(lambda found: found[0].encode("unicode_escape").decode(), redact(text))


def configure_logging(level: LogLevel, log_format: LogFormat) -> None:
    """Send this process's logs, warnings and uncaught errors to standard error."""
    as_text = sys.stderr.isatty() if log_format is LogFormat.AUTO else log_format is LogFormat.TEXT
    common: list[Processor] = [
        structlog.contextvars.merge_contextvars,
        structlog.stdlib.add_log_level,
        structlog.stdlib.add_logger_name,
        structlog.processors.TimeStamper(fmt="iso"),
    ]
    structlog.configure(
        processors=[
            structlog.stdlib.filter_by_level,
            structlog.stdlib.PositionalArgumentsFormatter(),
            *common,
            structlog.stdlib.ProcessorFormatter.wrap_for_formatter,
        ],
        logger_factory=structlog.stdlib.LoggerFactory(),
        wrapper_class=structlog.stdlib.BoundLogger,
    )
    handler = _Handler()
    handler.setFormatter(
        structlog.stdlib.ProcessorFormatter(
            foreign_pre_chain=[structlog.stdlib.ExtraAdder(), *common],
            processors=[
                _add_pid,
                structlog.stdlib.ProcessorFormatter.remove_processors_meta,
                structlog.processors.format_exc_info,
                lambda _, __, event: _cleaned(event, 0),
                _TextRenderer() if as_text else lambda _, __, event: json.dumps(event),
            ],
        )
    )
    logging.basicConfig(handlers=[handler], level=level.upper(), force=True)
    logging.captureWarnings(True)
    for name in _QUIET:
        logging.getLogger(name).setLevel(max(logging.WARNING, logging.root.level))
    sys.excepthook = _log_uncaught
    threading.excepthook = lambda args: _log_uncaught(args.exc_type, args.exc_value, args.exc_traceback)


class _Handler(logging.StreamHandler):  # type: ignore[type-arg]
    def handleError(self, record: logging.LogRecord) -> None:
        # The standard report prints the call's arguments, past the redaction.
        if record.name != __name__:
            log.error(
                "A log call failed", place=f"{record.pathname}:{record.lineno}", error=str(sys.exception())
            )


def _log_uncaught(kind: type[BaseException], error: BaseException | None, _: TracebackType | None) -> None:
    if kind is not SystemExit:
        log.error("Uncaught error", exc_info=error)


def _add_pid(_: object, __: str, event: EventDict) -> EventDict:
    event.setdefault("pid", event["_record"].process)
    return event


def _cleaned(value: object, depth: int) -> Any:
    """Make plain JSON with no password. Redacting the rendered line instead could break its quoting."""
    if value is None or isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    if isinstance(value, Mapping) and depth < _DEEPEST:
        return {
            redact(str(name)): "***" if _SECRET_NAME.search(str(name)) else _cleaned(item, depth + 1)
            for name, item in value.items()
        }
    if isinstance(value, list | tuple) and depth < _DEEPEST:
        return [_cleaned(item, depth + 1) for item in value]
    return redact(str(value))


class _TextRenderer:
    def __init__(self) -> None:
        self._render = structlog.dev.ConsoleRenderer(colors=sys.stderr.isatty(), sort_keys=False)

    def __call__(self, logger: object, method: str, event: EventDict) -> str:
        del event["logger"]
        stack = str(event.pop("exception", ""))
        fields = {
            printable(name): printable(value) if isinstance(value, str) else value
            for name, value in event.items()
        }
        # Indented, so that a line break in an error's text cannot pass for a log line.
        below = [f"    {printable(line)}" for line in stack.split("\n") if line]
        return "\n".join([self._render(logger, method, fields), *below])
