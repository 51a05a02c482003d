"""The library's logger: structlog in front of `logging`, so the application decides what is shown."""

import logging

import structlog

# Nobody names this logger, so it is disabled only when all that exist are.
_witness = logging.getLogger("servicebus._witness")
_loggers = [_witness]


def get_logger(name: str) -> structlog.stdlib.BoundLogger:
    _loggers.append(logging.getLogger(name))
    return structlog.stdlib.BoundLogger(
        logging.getLogger(name),
        processors=[
            _stay_enabled,
            structlog.stdlib.filter_by_level,
            structlog.contextvars.merge_contextvars,
            _rename_reserved,
            structlog.stdlib.render_to_log_kwargs,
        ],
        context={},
    )


def _stay_enabled(_: object, __: str, event: structlog.typing.EventDict) -> structlog.typing.EventDict:
    # By default `dictConfig` and `fileConfig` disable every logger there is. That is no choice about ours.
    if _witness.disabled:
        for logger in reversed(_loggers):
            logger.disabled = False
    return event


_RESERVED = {*vars(logging.makeLogRecord({})), "message", "asctime"} - {"exc_info", "stack_info"}


def _rename_reserved(_: object, __: str, event: structlog.typing.EventDict) -> structlog.typing.EventDict:
    # A handler may bind any name to the log context, and `logging` raises on its own attribute names.
    return {f"{key}_" if key in _RESERVED else key: value for key, value in event.items()}
