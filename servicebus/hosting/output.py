"""A process's log: everything that goes through `logging` or structlog, as text or as JSON lines."""

import json
import logging
import math
import re
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from enum import StrEnum
from functools import partial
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
        structlog.processors.TimeStamper(fmt="iso"),
    ]
    render: list[Processor] = [
        structlog.processors.format_exc_info,
        lambda _, __, event: _cleaned(event, 0),
        _TextRenderer() if as_text else lambda _, __, event: json.dumps(event),
    ]
    # The application may replace any one of these three, and the others must still work.
    structlog.configure(
        processors=[structlog.stdlib.PositionalArgumentsFormatter(), partial(_pass_on, common, render)],
        logger_factory=structlog.stdlib.LoggerFactory(),
        wrapper_class=structlog.stdlib.BoundLogger,
    )
    handler = _Handler()
    handler.setFormatter(
        structlog.stdlib.ProcessorFormatter(
            foreign_pre_chain=[structlog.stdlib.ExtraAdder()],
            processors=[
                *common,
                structlog.stdlib.add_logger_name,
                _add_pid,
                structlog.stdlib.ProcessorFormatter.remove_processors_meta,
                *render,
            ],
        )
    )
    # A configuration that sets only the root's level takes its handlers away.
    logging.lastResort = handler
    logging.basicConfig(handlers=[handler], level=level.upper(), force=True)
    logging.captureWarnings(True)
    for name in _QUIET:
        logging.getLogger(name).setLevel(max(logging.WARNING, logging.root.level))
    sys.excepthook = _log_uncaught
    threading.excepthook = lambda args: _log_uncaught(args.exc_type, args.exc_value, args.exc_traceback)


def _pass_on(
    common: Sequence[Processor], render: Sequence[Processor], logger: Any, method: str, event: Any
) -> Any:
    """End structlog's processors with what its logger takes: a record for `logging`, or else a line."""
    if not isinstance(logger, logging.Logger):
        for process in (*common, *render):
            event = process(logger, method, event)
        return event
    structlog.stdlib.filter_by_level(logger, method, event)
    for process in common:
        event = process(logger, method, event)
    arguments, options = structlog.stdlib.ProcessorFormatter.wrap_for_formatter(logger, method, event)
    # A formatter of the application's finds the traceback only on the record.
    return arguments, {**options, "exc_info": event.get("exc_info")}


def _path_of(logger: logging.Logger | None) -> Iterator[logging.Logger]:
    while logger is not None:
        yield logger
        logger = logger.parent if logger.propagate else None


class _Handler(logging.StreamHandler):  # type: ignore[type-arg]
    def filter(self, record: logging.LogRecord) -> bool:
        """Leave a record to a handler of the application's that prints it too."""
        path = list(_path_of(logging.getLogger(record.name)))
        # Of a logger that was cut off from the root, Python's own last resort shows only this much.
        if path[-1] is not logging.root and record.levelno < logging.WARNING:
            return False
        return bool(super().filter(record)) and not any(
            other is not self
            and getattr(other, "stream", None) in (sys.stderr, sys.stdout)
            and record.levelno >= other.level
            and other.filter(record)
            for logger in path
            for other in logger.handlers
        )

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
        event.pop("logger", None)
        stack = str(event.pop("exception", ""))
        fields = {
            printable(name): printable(value) if isinstance(value, str) else value
            for name, value in event.items()
        }
        # Indented, so that a line break in an error's text cannot pass for a log line.
        below = [f"    {printable(line)}" for line in stack.split("\n") if line]
        return "\n".join([self._render(logger, method, fields), *below])
