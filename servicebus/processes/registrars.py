"""A process's `starts_with` and the like, typed so that a type checker finds a wrong handler."""

from collections.abc import Awaitable, Callable
from datetime import timedelta
from typing import Generic, Literal, TypeAlias, TypedDict, TypeVar, Unpack, overload

from servicebus.engine.definition import OnMissing
from servicebus.errors import ConfigurationError
from servicebus.pipeline.limit import Limit
from servicebus.pipeline.retry import RetryPolicy
from servicebus.processes.context import ProcessContext
from servicebus.processes.data import Data, Message, ProcessHandler
from servicebus.processes.steps import Correlation

Function: TypeAlias = Callable[[Message, Data, ProcessContext], Awaitable[None]]
Role: TypeAlias = Literal[
    "starts_with", "handles", "on_timeout", "on_reply", "on_failure", "on_gather", "on_cancel"
]
Takes = TypeVar("Takes")


class Options(TypedDict, total=False):
    correlate_by: Correlation
    """The message's field that holds the key, or a function that finds it."""
    linked_by: str
    """Find the saga by this second key. Its value is in the field of that name, or as `correlate_by` says."""
    on_missing: OnMissing
    after_complete: bool
    """Run the handler even if the saga has completed."""
    retry: RetryPolicy
    timeout: timedelta
    """One run may take this long at most."""
    transactional: bool
    """Run it inside a transaction of the store, which is `context.transaction`."""
    limit: Limit


_USUAL = {"retry", "timeout", "transactional", "limit"}
_ALLOWED: dict[Role, set[str]] = {
    "starts_with": {"correlate_by", "after_complete", *_USUAL},
    "handles": set(Options.__annotations__),
    "on_timeout": _USUAL,
    "on_reply": set(Options.__annotations__),
    "on_failure": {"after_complete", *_USUAL},
    "on_gather": _USUAL,
    "on_cancel": {"timeout", "transactional"},
}


def check_options(role: Role, handler: str, options: Options) -> None:
    if unknown := sorted(options.keys() - _ALLOWED[role]):
        raise ConfigurationError(
            f"{role} has no option {unknown[0]}, which {handler} was given. "
            f"It takes {', '.join(sorted(_ALLOWED[role]))}."
        )


class _Registering:
    def __init__(self, register: Callable[[object, Options], None], **options: Unpack[Options]) -> None:
        self._register = register
        self._options = options

    def _call(self, handler: object, options: Options) -> object:
        options = self._options | options
        if handler is None:
            return type(self)(self._register, **options)
        self._register(handler, options)
        return handler


class Registrar(_Registering, Generic[Data]):
    """Call it with a handler, or use it as a decorator with or without options."""

    @overload
    def __call__(
        self, handler: ProcessHandler[Data, Message], /, **options: Unpack[Options]
    ) -> ProcessHandler[Data, Message]: ...
    @overload
    def __call__(
        self, handler: Function[Message, Data], /, **options: Unpack[Options]
    ) -> Function[Message, Data]: ...
    @overload
    def __call__(self, /, **options: Unpack[Options]) -> "Registrar[Data]": ...
    def __call__(self, handler: object = None, /, **options: Unpack[Options]) -> object:
        return self._call(handler, options)


class RegistrarOf(_Registering, Generic[Data, Takes]):
    """As `Registrar`, for handlers that are given a `Takes` in place of a message."""

    @overload
    def __call__(
        self, handler: ProcessHandler[Data, Takes], /, **options: Unpack[Options]
    ) -> ProcessHandler[Data, Takes]: ...
    @overload
    def __call__(
        self, handler: Function[Takes, Data], /, **options: Unpack[Options]
    ) -> Function[Takes, Data]: ...
    @overload
    def __call__(self, /, **options: Unpack[Options]) -> "RegistrarOf[Data, Takes]": ...
    def __call__(self, handler: object = None, /, **options: Unpack[Options]) -> object:
        return self._call(handler, options)
