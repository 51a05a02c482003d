"""The library's logger: structlog in front of `logging`, so the application decides what is shown."""

import logging
from contextvars import Context, ContextVar

import structlog

# Nobody names this logger, so it is disabled only when all that exist are.
_witness = logging.getLogger("servicebus._witness")
_loggers = [_witness]


def _variable(name: str) -> ContextVar[str]:
    """Give structlog's own variable for a name. Setting it is several times cheaper than binding by name."""
    return Context().run(structlog.contextvars.bind_contextvars, **{name: ""})[name].var


_MESSAGE_ID, _MESSAGE_TYPE = _variable("message_id"), _variable("message_type")
_SAGA, _SAGA_KEY = _variable("saga"), _variable("saga_key")


def bind_message(id: str, type_name: str) -> None:
    _MESSAGE_ID.set(id)
    _MESSAGE_TYPE.set(type_name)


def bind_saga(data_type: str, key: str) -> None:
    _SAGA.set(data_type)
    _SAGA_KEY.set(key)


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
